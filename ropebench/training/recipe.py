"""What is trained, and for how long."""

from dataclasses import dataclass, replace
from itertools import accumulate

from ropebench.errors import UsageError, choose
from ropebench.models.small import Shape

HEAD_DIM = 64
VOCABULARY = 2048
# At about this length, a token's attention costs as much as the rest of its pass.
ATTENTION_PARITY_LENGTH = 1500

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
class EchoDrill(Stage):
    """Random tokens, where each target is the token before the current one. Copying needs a head that looks there."""

    drill: str = "echo"


@dataclass(frozen=True)
class WordDrill(Stage):
    """Each row draws a few random words, and strings them together in random order.

    A pattern with a fixed period can be continued by counting positions. This can only be continued by looking up the
    current token, so it teaches the same skill under every position encoding.
    """

    drill: str = "words"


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

    def stage_at(self, step: int) -> Stage:
        ends = accumulate(stage.steps for stage in self.stages)
        return next(stage for stage, end in zip(self.stages, ends, strict=True) if step < end)

    def work(self, steps: int) -> float:
        """A number in proportion to the time that the first so many steps take."""
        total = 0.0
        for stage in self.stages:
            taken = min(steps, stage.steps)
            total += taken * stage.batch * stage.length * (1 + stage.length / ATTENTION_PARITY_LENGTH)
            steps -= taken
        return total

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
    # For comparing position encodings. Without RoPE's head start, each step towards copying has to be taught.
    "study": Recipe(
        (
            *(EchoDrill(100, 32, 32, None), EchoDrill(150, 256, 4, None), Stage(150, 32, 32, None)),
            *(WordDrill(300, 32, 32, None), WordDrill(100, 128, 8, None), WordDrill(100, 256, 4, None)),
            *(Stage(200, 128, 16, 0.6, even_distances=True), Stage(1000, 256, 8, 0.3, even_distances=True)),
        ),
        0.05,
    ),
}
FINE_TUNE = "fine-tune"
_FINE_TUNING = Recipe((Stage(200, 2048, 4, 0.2, even_distances=True),), 0.0, 0.002, 0.0012, decay_share=1.0)


def make_shape(size: str, key_heads: int | None, head_dim: int | None = None) -> Shape:
    layers, width = SIZES[choose("size", size, SIZES)]
    head_dim = HEAD_DIM if head_dim is None else head_dim
    if head_dim < 4 or width % head_dim:
        raise UsageError(
            f"--head-dim must be 4 or more, and divide this size's width of {width}; {head_dim} is not so."
        )
    heads = width // head_dim
    if key_heads is not None and (key_heads < 1 or heads % key_heads):
        raise UsageError(f"--key-heads must divide this size's {heads} query heads; {key_heads} does not.")
    return Shape(layers, width, 3 * width, heads, key_heads or heads, head_dim, VOCABULARY)


def make_recipe(
    preset: str, length: int, steps: int | None, batch: int | None = None, rate: float | None = None
) -> Recipe:
    """A preset that ends at `length`, keeping its tokens per step.

    It is stretched to `steps` in all, to `batch` rows in the last stage, and to Muon's `rate`, where those are given.
    """
    recipe = _FINE_TUNING if preset == FINE_TUNE else PRESETS[choose("preset", preset, PRESETS)]
    last = recipe.stages[-1]
    growth = batch * length / (last.batch * last.length) if batch else 1
    stages, planned, given = [], 0, 0
    for stage in recipe.stages:
        fitted = length if stage is last else min(length, stage.length)
        planned += stage.steps
        count = planned * (steps or recipe.steps) // recipe.steps - given
        given += count
        rows = max(1, round(stage.batch * stage.length * growth) // fitted)
        stages.append(replace(stage, steps=count, length=fitted, batch=rows))
    if rate:
        recipe = replace(recipe, matrix_rate=rate, other_rate=recipe.other_rate * rate / recipe.matrix_rate)
    return replace(recipe, stages=tuple(stages))
