"""GGUF files, which Transformers dequantizes. It leaves out their RoPE scaling, so that is read here."""

import copy
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Any

from ropebench.errors import UsageError, require
from ropebench.models import configs
from ropebench.rope.config import yarn_scale

PURPOSE = "Reading a GGUF file"
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
READ_KEYS = {"type", "factor", "attn_factor", "original_context_length", "yarn_beta_fast", "yarn_beta_slow"}


@lru_cache(maxsize=1)  # Parsing a large vocabulary takes seconds.
def _parsed(path: Path, modified: int) -> Any:
    return require("gguf", PURPOSE).GGUFReader(path)


def _reader(path: Path) -> Any:
    return _parsed(path.resolve(), path.stat().st_mtime_ns)


def _metadata(reader: Any, group: str) -> dict[str, Any]:
    prefix = f"{reader.fields['general.architecture'].contents()}.{group}"
    return {
        key.removeprefix(prefix): field.contents() for key, field in reader.fields.items() if key.startswith(prefix)
    }


def read_config(path: Path) -> dict[str, Any]:
    """The file's metadata, as a config.json would hold it."""
    return copy.deepcopy(_config(path.absolute(), path.stat().st_mtime_ns))


@lru_cache(maxsize=1)
def _config(path: Path, modified: int) -> dict[str, Any]:
    transformers = require("transformers", PURPOSE)
    require("gguf", PURPOSE)
    try:
        reader = _reader(path)
        with configs.quiet(transformers):
            config = transformers.PreTrainedConfig.get_config_dict(path.parent, gguf_file=path.name)[0]
    except Exception as error:  # A damaged file can fail in either library.
        raise UsageError(f"Cannot read {path} as a GGUF model: {configs.one_line(error)}") from error
    if "split.count" in reader.fields and reader.fields["split.count"].contents() > 1:
        raise UsageError(f"{path} is one part of a split GGUF. Join the parts with llama-gguf-split --merge.")
    config.pop("rope_scaling", None)
    if config["model_type"] == "llama" and any(tensor.name.endswith("attn_output.bias") for tensor in reader.tensors):
        config["attention_bias"] = True
    if scaling := _scaling(reader, path, config):
        config["rope_scaling"] = config.pop("rope_parameters", {}) | scaling
    return config


def _scaling(reader: Any, path: Path, config: dict[str, Any]) -> dict[str, Any]:
    """What llama.cpp would run."""
    stated = _metadata(reader, "rope.scaling.")
    kind, factor = stated.get("type", "linear"), stated.get("factor") or 1.0
    kind = "none" if factor == 1 else kind
    tensors = {tensor.name: tensor.data.tolist() for tensor in reader.tensors if tensor.name in ROPE_TENSORS}
    magnitude, original = stated.get("attn_factor", 1.0), stated.get("original_context_length")
    if unread := sorted(stated.keys() - READ_KEYS - {"finetuned"}):
        raise UsageError(f"{path} sets rope.scaling.{unread[0]}, which cannot be reproduced. Use the original model.")
    lengths = {"original_max_position_embeddings": original or config.get("max_position_embeddings")}
    if tensors and kind in ("none", "longrope"):
        one, short, long = map(tensors.get, ROPE_TENSORS)
        tables = {"short_factor": one or short, "long_factor": one or long}
        return {"rope_type": "longrope", "attention_factor": magnitude, **tables, **lengths}
    if not tensors and kind == "yarn":
        ramp = {f"beta_{end}": stated[key] for end in ("fast", "slow") if (key := f"yarn_beta_{end}") in stated}
        ramp |= {"truncate": False} if config["model_type"] == "gpt_oss" else {}
        return (
            {"rope_type": kind, "factor": factor, "attention_factor": magnitude * yarn_scale(factor)} | ramp | lengths
        )
    if not tensors and magnitude == 1 and kind in ("none", "linear"):
        return {"rope_type": kind, "factor": factor} if kind == "linear" else {}
    raise UsageError(f"{path} combines kinds of RoPE scaling that no Transformers config can state.")


def quantization(path: Path) -> str | None:
    """The type that holds the most weights, unless it is a plain float."""
    counts = Counter[str]()
    for tensor in _reader(path).tensors:
        counts[tensor.tensor_type.name] += tensor.n_elements
    name = max(counts, key=counts.__getitem__, default="F32")
    return None if name in ("F32", "F16", "BF16") else name


def parameter_count(path: Path) -> int:
    """Without the RoPE tables, and the extra layers that only speculative decoding runs."""
    reader = _reader(path)
    sizes = _metadata(reader, "")
    extra = range(sizes["block_count"] - sizes.get("nextn_predict_layers", 0), sizes["block_count"])
    skipped = (*ROPE_TENSORS, *(f"blk.{index}." for index in extra))
    return sum(int(tensor.n_elements) for tensor in reader.tensors if not tensor.name.startswith(skipped))
