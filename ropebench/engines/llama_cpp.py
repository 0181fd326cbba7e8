"""A setting in llama.cpp's terms: as flags of its server, or as the keys and tensors of a GGUF file.

It multiplies cos and sin by `attn_factor`, and under YaRN by YaRN's own factor as well.
"""

import math
from dataclasses import dataclass, field

from ropebench.engines.architectures import GGUF
from ropebench.engines.overrides import RopeExport
from ropebench.options import format_number
from ropebench.results.records import ModelInfo
from ropebench.rope.config import RopeConfig, yarn_scale

# YaRN's defaults. Flags can change them, but few architectures read them from a file.
BETAS = {"beta_fast": 32, "beta_slow": 1}
SCALING_TYPES = {"default": "none", "linear": "linear", "yarn": "yarn"}


@dataclass(frozen=True)
class GGUFChanges:
    architecture: str
    keys: dict[str, str | int | float]
    """Without the architecture's prefix."""
    tensors: dict[str, list[float]] = field(default_factory=dict)


def flags(info: ModelInfo, form: RopeExport, context: int) -> list[str] | None:
    """For a file as llama.cpp's converter writes it. None if no flags give the setting exactly."""
    architecture, rope, shipped = GGUF[info.config.model_type], form.rope, info.published.kind
    if not form.static or not _spares_other_layers(info, rope, context):
        return None
    words: dict[str, object] = {"-c": context}
    overrides = {}
    # The server would cap the context at the file's own.
    if context > min([info.config.max_position_embeddings, *info.config.length_keys.values()]):
        overrides["context_length"] = f"int:{context}"
    if shipped in ("llama3", "longrope"):
        # These are tensors in the file, which no flag removes. The converter writes LongRoPE's for Phi-3 alone.
        if not (form.shipped and architecture.tables and (shipped == "longrope") == (architecture.name == "phi3")):
            return None
        if shipped == "longrope":
            overrides["rope.scaling.attn_factor"] = f"float:{rope.encoding(context).attention_factor:.9g}"
    elif not (form.shipped and shipped == "default"):
        if not (architecture.takes_flags and _is_built_in(rope)):
            return None
        words["--rope-scaling"] = SCALING_TYPES[rope.kind]
        words |= {"--rope-freq-base": format_number(rope.geometry.base), "--rope-scale": format_number(rope.factor)}
        if rope.kind == "yarn":
            words["--yarn-orig-ctx"] = rope.trained_length
            words |= {f"--yarn-{key.replace('_', '-')}": format_number(value) for key, value in _betas(rope).items()}
            if architecture.name == "mistral3":  # Otherwise this key cancels the attention factor.
                overrides["rope.scaling.yarn_log_multiplier"] = "float:0"
        if not math.isclose(attn_factor := _attn_factor(rope, context), 1):
            overrides["rope.scaling.attn_factor"] = f"float:{attn_factor:.9g}"
    if overrides:
        words["--override-kv"] = ",".join(f"{architecture.name}.{key}={value}" for key, value in overrides.items())
    return [str(word) for pair in words.items() for word in pair]


def gguf_changes(info: ModelInfo, form: RopeExport, context: int) -> GGUFChanges | None:
    """What a file needs, once its own scaling is taken out, to run the setting with no flag."""
    architecture, rope = GGUF[info.config.model_type], form.rope
    if not form.static or not _spares_other_layers(info, rope, context):
        return None
    keys: dict[str, str | int | float] = {"context_length": context, "rope.freq_base": rope.geometry.base}
    # Ministral 3's scaling of the queries reads the original length too, so there it must stay.
    moves_length = architecture.name == "mistral3" and rope.trained_length != info.published.trained_length
    if _is_built_in(rope) and (rope.kind != "yarn" or (_betas(rope) == BETAS and not moves_length)):
        keys |= {"rope.scaling.type": SCALING_TYPES[rope.kind], "rope.scaling.factor": rope.factor}
        if rope.kind == "yarn":
            keys["rope.scaling.original_context_length"] = rope.trained_length
        return GGUFChanges(architecture.name, keys | {"rope.scaling.attn_factor": _attn_factor(rope, context)})
    encoding = rope.encoding(context)
    if not architecture.tables or min(encoding.frequencies) <= 0:
        return None
    keys |= {"rope.scaling.type": "none", "rope.scaling.attn_factor": encoding.attention_factor}
    divisors = (rope.geometry.frequencies / encoding.frequencies).tolist()
    return GGUFChanges(architecture.name, keys, dict.fromkeys(architecture.tables, divisors))


def _is_built_in(rope: RopeConfig) -> bool:
    return rope.kind in SCALING_TYPES and rope.parameters.get("truncate", True)


def _betas(rope: RopeConfig) -> dict[str, float]:
    return {key: rope.parameters.get(key) or default for key, default in BETAS.items()}


def _attn_factor(rope: RopeConfig, context: int) -> float:
    return rope.encoding(context).attention_factor / (yarn_scale(rope.factor) if rope.kind == "yarn" else 1)


def _spares_other_layers(info: ModelInfo, rope: RopeConfig, context: int) -> bool:
    """A setting acts on the full-attention layers alone, where a model's sliding ones have their own table."""
    if not rope.layer_type:
        return True
    if info.config.model_type == "olmo3":  # Its sliding layers take no scaling, but they share the base.
        return rope.geometry.base == info.published.geometry.base
    return math.isclose(_attn_factor(rope, context), 1)
