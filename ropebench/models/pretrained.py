"""Loading a checkpoint through Transformers: whole or not at all, from no pickle, and never with its own code."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch
from tokenizers import Tokenizer
from torch import nn

from ropebench.errors import UsageError, require
from ropebench.files import digest, evolve, read_json
from ropebench.kernels.matmul import Linear
from ropebench.models import configs, gguf_files, memory, precision, sources
from ropebench.models.local import LocalBackend
from ropebench.models.model import Model, fingerprint
from ropebench.models.sources import Source
from ropebench.results.model_config import ModelConfig
from ropebench.terminal import log

PURPOSE = "Loading this model"
KEPT_FIELDS = (
    "model_type",
    "hidden_size",
    "vocab_size",
    "num_hidden_layers",
    "num_attention_heads",
    "rope_parameters",
)
LENGTH_KEYS = ("max_sequence_length", "seq_length", "max_seq_len", "n_positions", "model_max_length")
# Stored tensors that text never passes through: other modalities, other heads, speculative layers, and old buffers.
IDLE_WEIGHTS = re.compile(
    r"vision|visual|image|audio|speech|talker|projector|multi_modal|(^|\.)(mtp|v_head|value_head|score)[._]"
    r"|(inv_freq|_cached|masked_bias|causal_mask|\.(attn|attention)\.bias|position_ids|\.(k|v|kv)_scale)$"
)
TOWERS = re.compile("vision|visual|audio")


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
    with _loading(f"the tokenizer of {found.name}"):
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
    with _loading(found.name):
        small = memory.fits_in_float32(_weight_bytes(found, torch.float32), device)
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
    from ropebench.models.adapter import CHECKED_TOKENS, OwnAttention, adapt

    network = _load_weights(found, resolved, model, device, dtype)
    with configs.quiet(require("transformers", PURPOSE)):
        adapter = adapt(network, resolved, precision.sample_tokens(model, CHECKED_TOKENS, device), found.name)
    config = evolve(model.config, layout=adapter.layout)
    if isinstance(adapter, OwnAttention):
        config = evolve(config, attention="transformers", attention_reason=adapter.reason)
    return LocalBackend(
        replace(model, config=config), adapter, device, network.dtype, takes_padding=adapter.takes_padding
    )


def _weight_bytes(found: Source, dtype: torch.dtype | None) -> int:
    if found.gguf:
        return gguf_files.parameter_count(found.gguf) * (dtype or torch.float32).itemsize
    return memory.weight_bytes(found.weights(), dtype)


def _load_weights(
    found: Source, resolved: configs.HFConfig, model: Model, device: torch.device, dtype: torch.dtype | None
) -> Any:
    transformers = require("transformers", PURPOSE)
    if not found.weights():
        raise sources.no_safetensors(found.name)
    if model.config.quantization and not found.gguf:
        _check_quantization(found.name, model.config.quantization)
    with _loading(found.name), _without_adapter(found) as folder:
        if found.gguf:
            options = {"gguf_file": found.gguf.name, "quantization_config": _dequantizing(transformers)}
        else:
            options = {"use_safetensors": True}
        if rooms := memory.spread(found.name, _weight_bytes(found, dtype), device):
            require("accelerate", "Spreading a model over several GPUs")
            options |= {"device_map": "balanced", "max_memory": rooms}
        elif model.config.quantization and not found.gguf:  # Quantized weights cannot be moved afterwards.
            options |= {"device_map": device}
        network, report = _auto_class(transformers, resolved, found.name).from_pretrained(
            folder,
            config=resolved.config,
            dtype=dtype or "auto",
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # So that the report names them.
            **options,
        )
    _check_whole(found, network, report, resolved.text)
    if found.adapter:
        network = _apply_adapter(network, found.adapter, found.name)
    for name, module in network.named_modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
        elif isinstance(module, transformers.PreTrainedModel) and TOWERS.search(name.rpartition(".")[2]):
            for parameter in module.parameters():  # Text never reaches them, and a long input needs the memory.
                parameter.data = parameter.new_empty(0)
    return (network if "device_map" in options else network.to(device)).eval().requires_grad_(False)


def _dequantizing(transformers: Any) -> Any:
    """Otherwise newer Transformers would fetch kernels from the Hub, and run them."""
    return transformers.GgufConfig(dequantize=True) if hasattr(transformers, "GgufConfig") else None


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        with configs.quiet(require("transformers", PURPOSE)):
            yield
    except UsageError:
        raise
    except Exception as error:  # A damaged file can fail in any of several libraries.
        raise UsageError(f"Cannot load {what}: {configs.one_line(error)}") from error


@contextmanager
def _without_adapter(found: Source) -> Iterator[Path]:
    """The folder of the weights, less any adapter, which Transformers would load unchecked and even from a pickle."""
    if not (found.folder / sources.ADAPTER_CONFIG).exists():
        yield found.folder
        return
    with TemporaryDirectory() as links:
        for path in found.folder.iterdir():
            if path.name != sources.ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path.absolute())
        yield Path(links)


def _auto_class(transformers: Any, resolved: configs.HFConfig, name: str) -> Any:
    config = resolved.config
    if config.is_encoder_decoder:
        raise UsageError(f"{name} is an encoder-decoder, and only causal language models are measured.")
    # Emu3's class for text alone does not find the head of a whole checkpoint.
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and config.model_type != "emu3"
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not causal:
        return transformers.AutoModelForImageTextToText
    if not causal:
        raise UsageError(
            f"{name} is a {config.model_type}, which Transformers does not run as a causal language model."
        )
    return transformers.AutoModelForCausalLM


def _check_quantization(name: str, method: str) -> None:
    """Transformers loads the weights of a method that it does not know as if they were not quantized."""
    known = require("transformers.quantizers.auto", PURPOSE).AUTO_QUANTIZER_MAPPING
    if not any(key == method or key.startswith(f"{method}_") for key in known):
        raise UsageError(
            f"{name} is quantized with {method}, which Transformers cannot load. Use the original weights, "
            "or measure it on a server with --url."
        )


def _check_whole(found: Source, network: Any, report: dict[str, Any], text: Any) -> None:
    """Transformers fills in what is missing at random, and drops what it has no place for."""
    layers = getattr(text, "num_hidden_layers", 0)
    extra = range(layers, layers + (getattr(text, "num_nextn_predict_layers", 0) or 0))

    def needed(keys: Any) -> list[str]:
        speculative = tuple(f"layers.{index}." for index in extra)
        return sorted(key for key in keys if not IDLE_WEIGHTS.search(key) and not any(s in key for s in speculative))

    if missing := needed(report["missing_keys"]):
        raise UsageError(f"The weights of {found.name} lack {missing[0]}. It is not a whole language model.")
    if misshapen := needed(key for key, *_ in report["mismatched_keys"]):
        raise UsageError(f"The weights of {found.name} do not fit its config: {misshapen[0]} has another shape.")
    if unused := needed(report["unexpected_keys"]):
        cause = "Its config describes a smaller or another model."
        if "scale" in unused[0].rpartition(".")[2]:
            cause = "It is quantized in a way that its config does not declare to Transformers."
        raise UsageError(f"{found.name} has weights that would be left unused, such as {unused[0]}. {cause}")
    held = set(network.state_dict(keep_vars=True).values())  # Tied weights count once.
    if found.gguf and gguf_files.parameter_count(found.gguf) > sum(x.numel() for x in held):
        raise UsageError(f"{found.name} has tensors that Transformers would leave unused. Use the original model.")


def _apply_adapter(network: Any, folder: Path, name: str) -> Any:
    peft = require("peft", "Loading an adapter")
    with _loading(f"the adapter {name}"):
        settings = peft.PeftConfig.from_pretrained(str(folder))
        if settings.is_prompt_learning or getattr(settings, "alora_invocation_tokens", None):
            raise UsageError(f"{name} is an adapter that acts on the prompt, and only those on weights are measured.")
        settings.inference_mode = True
        wrapped = peft.PeftModel(network, settings)
        report = wrapped.load_adapter(str(folder), "default", torch_device="cpu")
        if unfit := [*report.unexpected_keys, *report.missing_keys]:
            raise UsageError(f"The adapter {name} does not fit its base model, as at {min(unfit)}.")
        # Added to 16-bit or quantized weights, a small update would be rounded away.
        exact = network.dtype == torch.float32 and not precision.stays_quantized(network)
        return wrapped.merge_and_unload() if exact else wrapped.get_base_model()
