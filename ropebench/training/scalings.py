"""The scaling that `extend` trains under, as the extended checkpoint's config states it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ropebench.rope import scaling
from ropebench.rope.config import RopeConfig
from ropebench.rope.encoding import Encoding
from ropebench.rope.geometry import Geometry

# Keys of `rope_parameters` that describe the model and not its scaling.
MODEL_KEYS = ("partial_rotary_factor",)
# rope_type: its name in training.json and the model card.
SCALINGS = {"longrope": "a learned table", "yarn": "YaRN", "default": "a larger base"}


def starting_points(published: RopeConfig, geometry: Geometry, length: int) -> Iterator[RopeConfig]:
    """The best first. Only the first, a table, is then learned; the others are for engines that run no table."""
    # A model that ships with scaling was trained under it, so YaRN stretches that further and does not replace it.
    is_scaled = published.kind not in ("default", "dynamic")
    reach = published.claimed_length if is_scaled else geometry.trained_length
    shipped = published.encoding(min(length, reach))
    yarn = scaling.Yarn().encode(replace(geometry, trained_length=reach), length, max(1, length / reach))
    frequencies = np.array(shipped.frequencies) * yarn.frequencies / geometry.frequencies
    kept = {key: value for key, value in published.parameters.items() if key in MODEL_KEYS}
    factor = length / geometry.trained_length
    stated = {
        "rope_theta": geometry.base,
        "factor": factor,
        "original_max_position_embeddings": geometry.trained_length,
    }
    table = replace(
        published,
        parameters=kept | {"rope_type": "longrope"} | stated,
        trained_length=geometry.trained_length,
        claimed_length=length,
    )
    yield with_table(table, Encoding(tuple(frequencies), shipped.attention_factor * yarn.attention_factor))
    if not is_scaled:
        yield replace(table, parameters=kept | {"rope_type": "yarn"} | stated)
        base = scaling.Ntk().base(geometry, factor)
        yield replace(table, parameters=kept | {"rope_type": "default", "rope_theta": base}, trained_length=length)


def with_table(rope: RopeConfig, encoding: Encoding) -> RopeConfig:
    """A `longrope` config with one table for all lengths, since servers fix theirs when they start."""
    factors = (rope.geometry.frequencies / encoding.frequencies).tolist()
    table = {"attention_factor": encoding.attention_factor, "short_factor": factors, "long_factor": factors}
    return replace(rope, parameters=rope.parameters | table)
