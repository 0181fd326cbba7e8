"""A Transformers checkpoint as a `Model` and a backend."""

from dataclasses import replace
from typing import Any, cast

import torch
from tokenizers import Tokenizer

from ropebench.errors import UsageError, require
from ropebench.files import digest, evolve, read_json
from ropebench.models import configs, gguf_files, memory, precision
from ropebench.models.local import LocalBackend
from ropebench.models.model import Model, fingerprint
from ropebench.models.sources import Source
from ropebench.models.weights import PURPOSE, load_weights, loading, weight_bytes
from ropebench.results.model_config import ModelConfig
from ropebench.terminal import log

KEPT_FIELDS = (
    "model_type",
    "hidden_size",
    "vocab_size",
    "num_hidden_layers",
    "num_attention_heads",
    "rope_parameters",
)
LENGTH_KEYS = ("max_sequence_length", "seq_length", "max_seq_len", "n_positions", "model_max_length")


def describe(found: Source, trained_length: int | None) -> Model:
    resolved = configs.resolve(found.config, found.name)
    text = resolved.text
    if not resolved.known:
        raise UsageError(
            f"Transformers does not know the model type of {found.name}, and a model's own code is never run."
        )
    if resolved.misplaced:
        raise UsageError(f"The {resolved.misplaced} of {found.name} has no effect: it belongs inside text_config.")
    if trained_length is None and (doubt := resolved.trained_length_doubt()):
        raise UsageError(f"The trained length of {found.name} is in doubt. {doubt} Give it with --trained-length.")
    wrapper = load_tokenizer(found)
    tokenizer = Tokenizer.from_str(wrapper.backend_tokenizer.to_str())
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # A special token's spelling in a document is only text.
    plain = tokenizer.encode(precision.TEXT, add_special_tokens=False).ids
    if len(set(plain)) < 2 or max(plain) >= text.vocab_size:
        raise UsageError(f"{found.name} has no tokenizer that fits its weights. Put its tokenizer.json beside them.")
    quantized = found.config.get("quantization_config") or resolved.written.get("quantization_config")
    config = ModelConfig(
        **{key: value for key in KEPT_FIELDS if (value := getattr(text, key, None)) is not None},
        max_position_embeddings=resolved.swept.claimed_length,
        nested=text is not resolved.config,
        layout="half",
        original_max_position_embeddings=getattr(text, "original_max_position_embeddings", None),
        length_keys={key: value for key in LENGTH_KEYS if isinstance(value := resolved.written.get(key), int)},
        unstated_head_dim=text.hidden_size // text.num_attention_heads
        if vars(text).get("head_dim", 0) is None
        else None,
        format=found.format,
        base_model=found.base_model,
        revision=found.revision,
        commit=found.commit,
        quantization=gguf_files.quantization(found.gguf) if found.gguf else _quantization(quantized),
    )
    template = wrapper.chat_template
    return Model(
        name=found.name,
        source=found.location,
        geometry=resolved.swept.geometry,
        published=resolved.swept,
        tokenizer=tokenizer,
        config=config,
        fingerprint=digest(found.config),
        bos=added_bos(wrapper),
        stop_tokens=_stop_tokens(found, resolved, wrapper),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        special_tokens={name: token for name, token in wrapper.special_tokens_map.items() if isinstance(token, str)},
    )


def load_tokenizer(found: Source) -> Any:
    transformers = require("transformers", PURPOSE)
    if (folder := found.tokenizer_folder) is None:
        raise UsageError(f"{found.name} has no tokenizer. Put its tokenizer.json beside its weights.")
    with loading(f"the tokenizer of {found.name}"):
        config = configs.resolve(found.config, found.name).config
        options = {"gguf_file": found.gguf.name} if found.gguf else {"config": config}
        wrapper = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
    if not hasattr(wrapper, "backend_tokenizer"):
        raise UsageError(f"{found.name} has a tokenizer of a kind that is not read. Put a tokenizer.json beside it.")
    return wrapper


def added_bos(tokenizer: Any) -> int | None:
    """The token that a Transformers tokenizer puts before a text, if it puts one."""
    marked, plain = (tokenizer(precision.TEXT, add_special_tokens=special).input_ids for special in (True, False))
    return marked[0] if marked[:1] != plain[:1] else None


def _quantization(stated: Any) -> str | None:
    return str(stated.get("quant_method", "bitsandbytes")) if stated and isinstance(stated, dict) else None


def _stop_tokens(found: Source, resolved: configs.HFConfig, tokenizer: Any) -> tuple[int, ...]:
    file = found.folder / "generation_config.json"
    stated = read_json(file).get("eos_token_id") if file.is_file() and not found.gguf else None
    if stated is None:  # A chat model ends its turn with the tokenizer's EOS, which its config may not list.
        ends = getattr(resolved.text, "eos_token_id", None), tokenizer.eos_token_id if tokenizer.chat_template else None
        stated = [token for end in ends if end is not None for token in (end if isinstance(end, list) else [end])]
    return tuple(dict.fromkeys(stated)) if isinstance(stated, list) else (stated,)


def load(found: Source, model: Model, device: torch.device, dtype: torch.dtype | None) -> LocalBackend:
    """With no `dtype`, in that of the checkpoint, or in float32 if that one changes the model's predictions."""
    resolved, exact = configs.resolve(found.config, found.name), None
    model = replace(model, fingerprint=fingerprint(found.deciding_files()))
    with loading(found.name):
        small = memory.fits_in_float32(weight_bytes(found, torch.float32), device)
    packed = model.config.quantization and not found.gguf
    if small and dtype in (torch.float16, torch.bfloat16) and dtype != resolved.config.dtype and not packed:
        # The weights themselves will be rounded, and only those that are stored can show what that costs.
        exact = precision.predictions(_open(found, resolved, model, device, torch.float32))
    backend = _open(found, configs.resolve(found.config, found.name), model, device, dtype)
    network = cast(Any, backend.network).model
    if backend.dtype.itemsize > 2 or precision.stays_quantized(network):
        return backend
    if exact is None:
        with precision.in_float32(network):
            exact = precision.predictions(backend)
    rounding = precision.Rounding.measure(backend, exact)
    if dtype is None and small and rounding.divergence > precision.NOTICEABLE:
        log(f"{rounding.describe(backend)} It will run in float32.")
        network.float()
        return replace(backend, dtype=torch.float32)
    rounding.check(backend)
    return backend


def _open(
    found: Source, resolved: configs.HFConfig, model: Model, device: torch.device, dtype: torch.dtype | None
) -> LocalBackend:
    from ropebench.models.adapter import OwnAttention
    from ropebench.models.equivalence import CHECKED_TOKENS, adapt

    network = load_weights(found, resolved, model, device, dtype)
    with configs.quiet(require("transformers", PURPOSE)):
        adapter = adapt(network, resolved, precision.sample_tokens(model, CHECKED_TOKENS, device), found.name)
    config = evolve(model.config, layout=adapter.layout)
    if isinstance(adapter, OwnAttention):
        config = evolve(config, attention="transformers", attention_reason=adapter.reason)
    return LocalBackend(
        replace(model, config=config), adapter, device, network.dtype, takes_padding=adapter.takes_padding
    )
