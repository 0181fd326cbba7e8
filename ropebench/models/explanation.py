"""`ropebench explain`: what a config does about position, in plain words, from the config alone."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ropebench.models import configs, sources
from ropebench.options import format_number, parse_length
from ropebench.rope.config import METHOD_NAMES, RopeConfig
from ropebench.rope.decay import critical_dimension

COMMON_KEYS = {"type", "rope_type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
COMMON_KEYS |= {"llama_4_scaling_beta", "mrope_section", "mrope_interleaved", "max_position_embeddings"}
KEYS = {
    "default": set(),
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor"},
}
BASE_KEYS = ("rope_theta", "rotary_emb_base")


def explain(source: str | Path, length: str | int | None = None) -> list[dict[str, Any]]:
    """One object for each kind of layer, at `length` (by default, the longest that the config claims)."""
    at = None if length is None else parse_length(length, "--length")
    resolved = configs.resolve(_read(source), source)
    return [_describe(resolved, layer, at or layer.claimed_length) for layer in resolved.layers]


def _read(source: str | Path) -> dict[str, Any]:
    path = configs.local_path(source)
    is_json = path and path.is_file() and path.suffix.lower() != configs.GGUF
    return configs.read_config(path) if path and is_json else sources.locate(source, weights=False).config


def _describe(resolved: configs.HFConfig, layer: RopeConfig, length: int) -> dict[str, Any]:
    encoding = layer.encoding(length)
    turning = sum(frequency > 0 for frequency in encoding.frequencies)
    return {
        "layer_type": layer.layer_type if len(resolved.layers) > 1 else None,
        "method": METHOD_NAMES[layer.kind],
        "rotary_dim": layer.rotary_dim,
        "base": layer.geometry.base,
        "trained_length": layer.trained_length,
        "attention_factor": encoding.attention_factor,
        "frequencies": list(encoding.frequencies),
        "length": length,
        "claimed_length": layer.claimed_length,
        "factor": layer.factor,
        "softmax_multiplier": layer.softmax_multiplier,
        "pairs_with_a_full_turn": min(turning, critical_dimension(layer.geometry) // 2),
        "warnings": list(_warnings(resolved, layer, length)),
    }


def _warnings(resolved: configs.HFConfig, layer: RopeConfig, length: int) -> Iterator[str]:
    written, parameters, kind = resolved.written, layer.parameters, layer.kind
    trained, claimed, reach = layer.trained_length, layer.claimed_length, round(layer.trained_length * layer.factor)
    if not resolved.known:
        yield "Transformers does not know this model type. It was read as a Llama; its own code may differ."
    if written.get("rope_scaling") and written.get("rope_parameters") not in (None, written["rope_scaling"]):
        yield "The config has both rope_scaling and rope_parameters. Transformers lets rope_scaling win; keep one."
    if ignored := sorted(parameters.keys() - COMMON_KEYS - KEYS.get(kind, {"factor"})):
        consequence = " No rope_type names a scaling, so scaling is off." if kind == "default" else ""
        yield f"Transformers ignores {', '.join(ignored)} under rope_type {kind}.{consequence}"
    if layer is not resolved.swept:
        return
    stated = {
        block[key] for block in (written, *configs.written_blocks(written)) for key in BASE_KEYS if block.get(key)
    }
    if not stated and written.get("rope_parameters"):
        yield f"rope_parameters has no rope_theta, so the base fell back to {format_number(layer.geometry.base)}."
    if written.get("rope_theta") not in (None, layer.geometry.base):
        yield f"The top-level rope_theta, {written['rope_theta']}, is ignored: the one among the RoPE parameters wins."
    if kind not in ("default", "proportional", "dynamic") and layer.factor <= 1:
        yield f"The factor is {format_number(layer.factor)}, so this scaling extends nothing."
    if kind == "yarn" and not any(
        "original_max_position_embeddings" in b for b in (written, *configs.written_blocks(written))
    ):
        yield f"There is no original_max_position_embeddings, so YaRN takes {claimed:,} for the trained length."
    if kind == "yarn" and claimed < reach:
        yield f"The factor reaches {reach:,}, but max_position_embeddings is {claimed:,}, and servers stop there."
    if kind == "dynamic":
        if trained < claimed:
            yield f"Scaling starts at max_position_embeddings ({claimed:,}), so it is off past the trained length."
    elif kind in ("default", "linear", "yarn") and claimed > reach:
        yield f"It claims {claimed:,} tokens, but training and scaling cover only {reach:,}."
    elif length > max(claimed, reach):
        yield f"{length:,} tokens is beyond the {max(claimed, reach):,} that this config covers."


def sentences(layer: dict[str, Any]) -> list[str]:
    """One of `explain`'s objects, in words."""
    method, factor, frequencies = layer["method"], format_number(layer["factor"]), layer["frequencies"]
    pairs, turning, complete = len(frequencies), sum(f > 0 for f in frequencies), layer["pairs_with_a_full_turn"]
    trained, claimed = layer["trained_length"], layer["claimed_length"]
    scaling = {
        "none": "Scaling is off.",
        "p-rope": f"Only the fastest {turning} pairs rotate (p-rope), with factor {factor}.",
        "dynamic-ntk": f"Scaling is dynamic-ntk, with factor {factor}. It acts only past {claimed:,} tokens.",
        "longrope": f"Scaling is on: longrope, with one table up to {trained:,} tokens and another beyond.",
    }.get(method, f"Scaling is on: {method}, with factor {factor}, at every length.")
    lines = [
        scaling,
        f"{2 * pairs} dimensions of each head are rotary ({pairs} pairs), with base {format_number(layer['base'])}.",
        f"The trained length is {trained:,} tokens, and the config claims {claimed:,}.",
        f"At {layer['length']:,} tokens, the attention factor on cos and sin is {layer['attention_factor']:.7g}.",
    ]
    if layer["softmax_multiplier"] != 1:
        lines.append(f"Apart from that, the softmax scale is multiplied by {layer['softmax_multiplier']:.7g}.")
    if complete < turning:
        lines.append(
            f"Pairs {complete} to {turning - 1} never complete a turn in training. Longer inputs turn them further."
        )
    else:
        lines.append("Every rotating pair completes a turn in training.")
    return lines + ([f"Check: {warning}" for warning in layer["warnings"]] or ["Nothing looks mistaken."])
