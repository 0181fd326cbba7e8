"""The ways to write a measured setting as config overrides, each proved exact before it is offered."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ropebench.models.configs import OWN_MODEL_TYPE
from ropebench.results.records import CROP, PUBLISHED, Cell, ModelInfo
from ropebench.rope.catalog import METHODS, parse_method
from ropebench.rope.config import RopeConfig, candidates, same_table
from ropebench.rope.method import Method

# Keys that describe the model and not its scaling, so every form keeps them.
MODEL_KEYS = (
    "partial_rotary_factor",
    "llama_4_scaling_beta",
    "mrope_section",
    "mrope_interleaved",
    "interleaved",
    "xdrope_section",
)
# Architectures that take only some kinds of scaling.
ROPE_TYPES = dict.fromkeys(("phi3", "phi4_multimodal"), ("default", "longrope")) | dict.fromkeys(
    ("cosmos3_edge_text", "ernie4_5_vl_moe_text", "recurrent_gemma"), ("default",)
)


@dataclass(frozen=True)
class RopeExport:
    rope: RopeConfig
    static: bool
    """Whether short and long inputs get the same table."""
    shipped: bool


def exact_forms(info: ModelInfo, cell: Cell) -> Iterator[RopeExport]:
    """The plainest first. Each gives the measured encoding both at the cell's length and at the reference's."""
    if cell.setting == CROP or info.config.model_type == OWN_MODEL_TYPE:
        return
    shipped = info.published
    encoding, short = cell.encoding, cell.short_encoding
    geometry = replace(info.geometry, base=cell.base)
    trained = geometry.trained_length
    kept = {key: value for key, value in shipped.parameters.items() if key in MODEL_KEYS}
    if shipped.kind == "proportional":  # Under any other type, this key would narrow the table.
        kept.pop("partial_rotary_factor", None)
    pinned = {}
    if "llama_4_scaling_beta" in kept:  # That scaling of the queries reads the original length, so it must stay.
        pinned["original_max_position_embeddings"] = trained = shipped.trained_length
    forms = candidates(_method(cell), geometry, cell.factor, encoding, short) if info.config.rope_parameters else ()
    ropes = [shipped] if cell.setting == PUBLISHED else []
    ropes += [replace(shipped, parameters=kept | form | pinned, trained_length=trained) for form in forms]
    for rope in ropes:
        is_shipped = rope is shipped
        # Under `dynamic`, max_position_embeddings is the threshold, and raising it would turn the scaling off.
        if rope.kind != "dynamic":
            rope = replace(rope, claimed_length=max(shipped.claimed_length, cell.length))
        elif not is_shipped:
            rope = replace(rope, claimed_length=trained)
        at_length, at_reference = rope.encoding(cell.length), rope.encoding(info.reference_length)
        if same_table(encoding, at_length) and same_table(short, at_reference):
            yield RopeExport(rope, at_length == at_reference and rope.kind != "dynamic", is_shipped)


def _method(cell: Cell) -> Method | None:
    """None for a user's own, which this process may not know. Its table can still be written out."""
    return parse_method(cell.method) if cell.method.partition(":")[0] in METHODS else None


def config_overrides(info: ModelInfo, form: RopeExport, extra: dict[str, Any]) -> str | None:
    config, rope = info.config, form.rope
    if rope.kind not in ROPE_TYPES.get(config.model_type, [rope.kind]):
        return None
    parameters = rope.parameters | extra
    if config.model_type == "phimoe" and rope.kind != "default":
        # It keeps to its table for short inputs, and takes the attention factor from keys of its own.
        short, long = rope.encoding(1), rope.encoding(rope.claimed_length + 1)
        if short.frequencies != long.frequencies:
            return None
        parameters |= {"short_mscale": short.attention_factor, "long_mscale": long.attention_factor}
        parameters.setdefault("original_max_position_embeddings", rope.trained_length)
    if rope.layer_type:
        parameters = config.rope_parameters | {rope.layer_type: parameters}
    fields: dict[str, Any] = {"rope_parameters": parameters} if config.rope_parameters else {}  # GPT-J has none.
    fields |= {"max_position_embeddings": rope.claimed_length}
    fields |= {key: max(length, rope.claimed_length) for key, length in config.length_keys.items()}
    if config.unstated_head_dim and rope.kind != "default":  # Transformers' scaling fails on a null one.
        fields["head_dim"] = config.unstated_head_dim
    if info.published.kind == "proportional" and rope.kind == "longrope":  # Its validation reads one head size.
        fields["allow_global_per_layer_attribute_access"] = True
    if config.original_max_position_embeddings:  # A top-level one wins over that among the parameters.
        fields["original_max_position_embeddings"] = rope.trained_length
    return json.dumps({"text_config": fields} if config.nested else fields)


def transformers(info: ModelInfo, form: RopeExport, length: int) -> str | None:
    return config_overrides(info, form, {})
