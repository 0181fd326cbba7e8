"""What is trained, and for how long."""

from dataclasses import dataclass, replace

from ropebench.errors import UsageError, choose
from ropebench.models.small import Shape

HEAD_DIM = 64
VOCABULARY = 2048

# name: (layers, width)
SIZES = {"tiny": (2, 64), "small": (4, 128), "medium": (6, 256), "large": (8, 512)}


@dataclass(frozen=True)
class Stage:
    steps: int
    length: int
    batch: int
    copied_share: float | None
    """The share of the text that is overwritten with repeated random runs. None is a pure copy drill."""
    even_distances: bool = False
    """Make every distance between a run and its copy equally likely. Two random places are seldom far apart."""


@dataclass(frozen=True)
class Recipe:
    stages: tuple[Stage, ...]
    weight_decay: float
    matrix_rate: float = 0.01
    other_rate: float = 0.006
    decay_share: float = 0.4

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    def rate_multiplier(self, step: int) -> float:
        return min(1.0, (self.steps - step) / (self.decay_share * self.steps))


# Copying forms on short drills, and then carries over to text at growing lengths.
_DRILL = Stage(250, 32, 64, None)
PRESETS = {
    "quick": Recipe((_DRILL, Stage(200, 128, 32, 0.6), Stage(300, 512, 8, 0.3), Stage(800, 2048, 2, 0.2)), 0.0),
    "standard": Recipe(
        (_DRILL, Stage(300, 128, 32, 0.6), Stage(1200, 512, 16, 0.3), Stage(2400, 2048, 4, 0.2, even_distances=True)),
        0.05,
    ),
}


def make_shape(size: str, key_heads: int | None) -> Shape:
    layers, width = SIZES[choose("size", size, SIZES)]
    heads = width // HEAD_DIM
    if key_heads is not None and (key_heads < 1 or heads % key_heads):
        raise UsageError(f"--key-heads must divide this size's {heads} query heads; {key_heads} does not.")
    return Shape(layers, width, 3 * width, heads, key_heads or heads, HEAD_DIM, VOCABULARY)


def make_recipe(preset: str, length: int, steps: int | None) -> Recipe:
    """A preset that ends at `length`, keeping its tokens per step, and stretched to `steps` in all if given."""
    recipe = PRESETS[choose("preset", preset, PRESETS)]
    stages, planned, given = [], 0, 0
    for stage in recipe.stages:
        fitted = length if stage is recipe.stages[-1] else min(length, stage.length)
        planned += stage.steps
        count = planned * (steps or recipe.steps) // recipe.steps - given
        given += count
        stages.append(replace(stage, steps=count, length=fitted, batch=max(1, stage.batch * stage.length // fitted)))
    return replace(recipe, stages=tuple(stages))
