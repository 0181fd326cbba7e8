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
MODEL_KEYS = ("partial_rotary_factor", "llama_4_scaling_beta", "mrope_section", "mrope_interleaved")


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
    if "llama_4_scaling_beta" in kept:  # That scaling of the queries reads the original length.
        kept["original_max_position_embeddings"] = shipped.trained_length
    forms = candidates(_method(cell), geometry, cell.factor, encoding, short)
    ropes = [shipped] if cell.setting == PUBLISHED else []
    ropes += [replace(shipped, parameters=kept | form, trained_length=trained) for form in forms]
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
    if config.model_type == "phi3" and rope.kind not in ("default", "longrope"):
        return None
    parameters = rope.parameters | extra
    if rope.layer_type:
        parameters = config.rope_parameters | {rope.layer_type: parameters}
    fields = {"rope_parameters": parameters, "max_position_embeddings": rope.claimed_length}
    if config.original_max_position_embeddings:  # A top-level one wins over that among the parameters.
        fields["original_max_position_embeddings"] = rope.trained_length
    return json.dumps({"text_config": fields} if config.nested else fields)


def transformers(info: ModelInfo, form: RopeExport, length: int) -> str | None:
    return config_overrides(info, form, {})
