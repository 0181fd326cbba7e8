"""`ropebench explain`: what a config does about position, in plain words, from the config alone."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ropebench.errors import UsageError
from ropebench.models import configs, sources
from ropebench.models.model import unused_bos
from ropebench.options import format_number, parse_length
from ropebench.rope.config import METHOD_NAMES, RopeConfig, same_in_float32
from ropebench.rope.decay import critical_dimension

COMMON_KEYS = {"type", "rope_type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
COMMON_KEYS |= {"llama_4_scaling_beta", "mrope_section", "mrope_interleaved", "max_position_embeddings"}
COMMON_KEYS |= {"interleaved", "xdrope_section", "short_mscale", "long_mscale"}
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
    path = configs.local_path(source)
    if path and path.is_file() and path.suffix.lower() != configs.GGUF:
        resolved, of_tokenizer = configs.resolve(configs.read_config(path), source), []
    else:
        found = sources.locate(source, weights=False)
        resolved = configs.resolve(found.config, source)
        of_tokenizer = _tokenizer_warnings(found)
    return [_describe(resolved, layer, at or layer.claimed_length, of_tokenizer) for layer in resolved.layers]


def _tokenizer_warnings(found: sources.Source) -> list[str]:
    from ropebench.models.pretrained import added_bos, load_tokenizer

    if found.tokenizer_folder is None:
        return []
    try:
        tokenizer = load_tokenizer(found)
    except UsageError as error:
        return [str(error)]
    return [unused_bos(tokenizer.bos_token)] if tokenizer.bos_token and added_bos(tokenizer) is None else []


def _describe(resolved: configs.HFConfig, layer: RopeConfig, length: int, of_tokenizer: list[str]) -> dict[str, Any]:
    encoding, own, warnings = (
        layer.encoding(length),
        resolved.own_table(layer, length),
        [*_warnings(resolved, layer, length)],
    )
    # Where the two agree, ours has more digits: the module works in float32.
    if own and not same_in_float32(own, encoding):
        encoding = own
        warnings.append("Its rotary module does not follow its RoPE parameters. The table here is the module's.")
    if layer is resolved.swept:
        warnings += [*_model_warnings(resolved), *of_tokenizer]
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
        "layers_without_positions": resolved.layers_without_positions() if layer is resolved.swept else [],
        "warnings": warnings,
    }


def _model_warnings(resolved: configs.HFConfig) -> Iterator[str]:
    if resolved.misplaced:
        yield f"The top-level {resolved.misplaced} has no effect. That block belongs inside text_config."
    if doubt := resolved.trained_length_doubt():
        yield f"{doubt} A sweep will ask for --trained-length."
    if resolved.written.get("dual_chunk_attention_config"):
        yield (
            "Its dual_chunk_attention_config is run by neither Transformers, vLLM (since 0.11) nor SGLang 1.0. "
            "They attend as usual, so its longest lengths are not covered."
        )
    stated = next(
        (block["long_factor"] for block in configs.written_blocks(resolved.written) if "long_factor" in block), None
    )
    if stated and stated != resolved.swept.parameters.get("long_factor", stated):
        yield "Transformers runs this architecture with short_factor at every length, and never with long_factor."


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
    in_use = {each.geometry.base for each in resolved.layers}
    raised = any("alpha" in block for block in configs.written_blocks(written)) and "alpha" not in parameters
    if written.get("rope_theta") not in (None, *in_use) and not raised:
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
    if without := layer["layers_without_positions"]:
        lines.append(f"These layers have no positions, and no method changes them: {', '.join(map(str, without))}.")
    if complete < turning:
        lines.append(
            f"Pairs {complete} to {turning - 1} never complete a turn in training. Longer inputs turn them further."
        )
    else:
        lines.append("Every rotating pair completes a turn in training.")
    return lines + ([f"Check: {warning}" for warning in layer["warnings"]] or ["Nothing looks mistaken."])
