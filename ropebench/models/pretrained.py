"""Loading a checkpoint through Transformers: safetensors only, and never the checkpoint's own code."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import nn

from ropebench.errors import UsageError, require
from ropebench.kernels.matmul import Linear
from ropebench.models import configs, memory
from ropebench.models.local import LocalBackend
from ropebench.models.model import Model, fingerprint
from ropebench.results.model_config import ModelConfig

DOWNLOADED = ["*.json", "model*.safetensors", "*.txt", "tokenizer.model"]
KEPT_FIELDS = (
    "model_type",
    "hidden_size",
    "vocab_size",
    "num_hidden_layers",
    "max_position_embeddings",
    "rope_parameters",
)
CHECK_TEXT = (
    "The keeper climbed the stairs at dusk, as he had for thirty years, and lit the lamp. From the gallery he counted "
    "four boats coming home, though five had gone out that morning. He wrote the number in his book, trimmed the wick, "
    "and counted again: four boats coming home, though five had gone out. Then he climbed down to ring the bell."
)


def load(
    source: str | Path, name: str, raw: dict[str, Any], device: torch.device, dtype: torch.dtype | None
) -> LocalBackend:
    resolved = configs.resolve(raw, source)
    if not resolved.known:
        raise UsageError(f"Transformers does not know the model type of {source}, and a model's own code is never run.")
    transformers = require("transformers", "Loading this model")
    from ropebench.models.adapter import CHECKED_TOKENS, Adapter

    folder = configs.local_path(source)
    if folder is None:
        with configs.fetching(source) as hub:
            folder = Path(hub.snapshot_download(str(source), allow_patterns=DOWNLOADED))
    weights = list(folder.glob("model*.safetensors"))
    if not weights:
        raise UsageError(f"{source} has no model.safetensors. Pickled weights are never loaded; convert them first.")
    try:
        rooms = memory.spread(str(source), memory.weight_bytes(weights, dtype), device)
        if rooms:
            require("accelerate", "Spreading a model over several GPUs")
        options: dict[str, Any] = {"device_map": "balanced", "max_memory": rooms} if rooms else {}
        options |= {"dtype": dtype or "auto", "use_safetensors": True, "output_loading_info": True}
        with configs.quiet(transformers):
            wrapper = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            tokenizer = Tokenizer.from_str(wrapper.backend_tokenizer.to_str())
            network, report = transformers.AutoModelForCausalLM.from_pretrained(
                folder, trust_remote_code=False, **options
            )
    except UsageError:
        raise
    except Exception as error:  # A damaged file can fail in any of several libraries.
        raise UsageError(f"Cannot load {source}: {str(error).strip().partition(chr(10))[0]}") from error
    if report["missing_keys"]:  # Transformers would fill them in at random.
        raise UsageError(
            f"The weights of {source} lack {min(report['missing_keys'])}. It is not a whole language model."
        )
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # A special token's spelling in a document is only text.
    with_special, plain = wrapper(CHECK_TEXT).input_ids, tokenizer.encode(CHECK_TEXT, add_special_tokens=False).ids
    if not plain or max(plain) >= resolved.text.vocab_size:
        raise UsageError(f"{source} has no tokenizer that fits its weights. Put its tokenizer.json beside them.")

    network = (network if rooms else network.to(device)).eval().requires_grad_(False)
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
    adapter = Adapter(network, resolved, torch.tensor([with_special[:CHECKED_TOKENS]], device=device), str(source))
    text, stops = resolved.text, network.generation_config.eos_token_id
    config = ModelConfig(
        **{key: getattr(text, key) for key in KEPT_FIELDS},
        nested=text is not resolved.config,
        layout=adapter.layout,
        original_max_position_embeddings=getattr(text, "original_max_position_embeddings", None),
    )
    model = Model(
        name=name,
        source=str(source),
        geometry=resolved.swept.geometry,
        published=resolved.swept,
        tokenizer=tokenizer,
        config=config,
        fingerprint=fingerprint([*weights, folder / configs.CONFIG]),
        bos=with_special[0] if with_special[0] != plain[0] else None,
        stop_tokens=() if stops is None else tuple(stops) if isinstance(stops, list) else (stops,),
    )
    return LocalBackend(model, adapter, device, network.dtype)
