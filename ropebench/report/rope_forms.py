"""The ways to write a measured setting as `rope_parameters`, each proved exact before it is offered."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ropebench.report.grid import Grid
from ropebench.rope import scaling
from ropebench.rope.catalog import parse_method
from ropebench.rope.encoding import Encoding
from ropebench.rope.published import Published
from ropebench.runs import CROP, PUBLISHED, Cell

# Keys that describe the model and not its scaling, so every form keeps them.
MODEL_KEYS = ("partial_rotary_factor", "llama_4_scaling_beta", "mrope_section", "mrope_interleaved")


@dataclass(frozen=True)
class Form:
    rope: Published
    static: bool
    """Whether short and long inputs get the same table."""
    shipped: bool


def _same(ours: Encoding, theirs: Encoding) -> bool:
    first, second = [(*encoding.frequencies, encoding.attention_factor) for encoding in (ours, theirs)]
    return not (ours.far or ours.logn_length) and bool(np.allclose(first, second, rtol=1e-9, atol=0))


def exact_forms(grid: Grid, cell: Cell) -> Iterator[Form]:
    """The plainest first. Each gives the measured encoding both at the cell's length and at the reference's."""
    if cell.setting == CROP:
        return
    shipped = Published(**grid.entry["published"])
    encoding, short = Encoding.from_dict(cell.encoding), Encoding.from_dict(cell.short_encoding)
    trained = grid.geometry.trained_length
    kept = {key: value for key, value in shipped.parameters.items() if key in MODEL_KEYS}
    if "llama_4_scaling_beta" in kept:  # That scaling of the queries reads the original length.
        kept["original_max_position_embeddings"] = shipped.trained_length
    candidates = [shipped] if cell.setting == PUBLISHED else []
    candidates += [replace(shipped, parameters=kept | form, trained_length=trained) for form in _candidates(grid, cell)]
    for rope in candidates:
        is_shipped = rope is shipped
        # Under `dynamic`, max_position_embeddings is the threshold, and raising it would turn the scaling off.
        if rope.kind != "dynamic":
            rope = replace(rope, claimed_length=max(shipped.claimed_length, cell.length))
        elif not is_shipped:
            rope = replace(rope, claimed_length=trained)
        at_length, at_reference = rope.encoding(cell.length), rope.encoding(grid.entry["reference_length"])
        if _same(encoding, at_length) and _same(short, at_reference):
            yield Form(rope, at_length == at_reference and rope.kind != "dynamic", is_shipped)


def _candidates(grid: Grid, cell: Cell) -> Iterator[dict[str, Any]]:
    geometry, method = replace(grid.geometry, base=cell.base), parse_method(cell.method)
    encoding, short = Encoding.from_dict(cell.encoding), Encoding.from_dict(cell.short_encoding)
    scaled = {"rope_theta": cell.base, "factor": cell.factor}
    ramped = scaled | {"original_max_position_embeddings": geometry.trained_length}
    yield {
        "rope_type": "default",
        "rope_theta": method.base(geometry, cell.factor) if type(method) is scaling.Ntk else cell.base,
    }
    if isinstance(method, scaling.Linear):
        yield {"rope_type": "linear", **scaled}
    if isinstance(method, scaling.DynamicNtk):
        yield {"rope_type": "dynamic", **scaled}
    if isinstance(method, scaling.NtkByParts):
        yield {"rope_type": "llama3", **ramped, "low_freq_factor": method.low, "high_freq_factor": method.high}
    if isinstance(method, scaling.Yarn):
        options = {key: getattr(method, key) for key in ("beta_fast", "beta_slow", "truncate")}
        yield {"rope_type": "yarn", **ramped, **options, "attention_factor": encoding.attention_factor}
    # Any table at all fits longrope. A method whose table follows the length is not a table, though.
    if not isinstance(method, scaling.DynamicNtk):
        short_factor, long_factor = ((geometry.frequencies / e.frequencies).tolist() for e in (short, encoding))
        tables = {"short_factor": short_factor, "long_factor": long_factor}
        yield {"rope_type": "longrope", **ramped, "attention_factor": encoding.attention_factor, **tables}
