"""What a `train` command asks for: new models over positions, bases and seeds, or one checkpoint's fine-tunings."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ropebench.errors import UsageError
from ropebench.files import read_json, slug
from ropebench.models import checkpoint, configs
from ropebench.models.model import fingerprint
from ropebench.models.positions import Position, parse_position
from ropebench.models.small import Shape
from ropebench.options import Listed, format_length, format_number, parse_base, split
from ropebench.results.training import TRAINING, describe_training
from ropebench.rope import config
from ropebench.rope.catalog import format_method
from ropebench.rope.config import RopeConfig
from ropebench.rope.scaling import Crop, Unscaled
from ropebench.rope.settings import Setting, parse_settings

DEFAULT_BASE = 1e4


@dataclass(frozen=True)
class Variant:
    """What sets a model apart from the rest of its grid, but for the seed."""

    name: str
    settings: dict[str, Any]
    options: dict[str, object]
    rope: RopeConfig
    start: Path | tuple[Shape, Position]


def command(options: dict[str, object]) -> str:
    words = (word for key, value in options.items() if value is not None for word in (f"--{key}", value))
    return shlex.join(["ropebench", "train", *map(str, words)])


def new_models(shape: Shape, length: int, positions: Listed, bases: Listed) -> Iterator[Variant]:
    """Each position at each base. One that has no base comes once."""
    base_list = list(dict.fromkeys(parse_base(text, "--base") for text in split(bases)))
    for position in dict.fromkeys(map(parse_position, split(positions))):
        for base in base_list if position.takes_base else [None]:
            plain, spelt = position == Position(), base and format_number(base)
            rope = RopeConfig(
                {"rope_type": "default", "rope_theta": base or DEFAULT_BASE}, shape.head_dim, length, length
            )
            settings = {"shape": asdict(shape), "base": base} | ({} if plain else {"position": position.label})
            options: dict[str, object] = {"position": None if plain else position.label, "base": spelt}
            yield Variant(slug(f"{position.label} {spelt or ''}"), settings, options, rope, (shape, position))


class Parent:
    """A checkpoint to fine-tune."""

    def __init__(self, source: str | Path) -> None:
        folder = configs.local_path(source)
        config = configs.read_config(folder) if folder and folder.is_dir() else {}
        training = describe_training(folder) if folder and checkpoint.is_native(config) else None
        if folder is None or training is None:
            raise UsageError(
                f"--from takes `bundled` or a folder that `ropebench train` wrote, and {source} is neither."
            )
        self.source, self.folder, self.checkpoint = str(source), folder, checkpoint.load(folder)
        self.record = read_json(folder / TRAINING)
        self.identity = {"recipe": training.recipe, "recipe_id": training.recipe_id}
        self.identity["weights"] = fingerprint([folder / checkpoint.weights_file(config), folder / configs.CONFIG])

    def fine_tunings(self, length: int, methods: Listed, bases: Listed | None, factors: Listed) -> Iterator[Variant]:
        positions = self.checkpoint.network.positions
        if length > (positions.limit or length):
            raise UsageError(
                f"{self.source} has learned positions, and none past {format_length(positions.limit or 0)}."
            )
        for setting in dict.fromkeys(parse_settings(methods, bases, factors)):
            if not positions.position.rotates and setting != Setting(Unscaled()):
                raise UsageError(f"{self.source} has no rotary table for {setting.label} to scale. Use --method none.")
            geometry = setting.rebased(self.checkpoint.rope.geometry)
            factor = setting.method.resolve_factor(geometry, length, setting.factor)
            fixed = Setting(setting.method, setting.base, factor if setting.method.takes_factor else None)
            base = self.record["settings"]["base"]
            settings = {"from": self.identity, "base": base, "position": positions.position.label}
            options: dict[str, object] = {"from": self.source, "method": format_method(setting.method)}
            options |= {
                "factor": fixed.factor and format_number(factor),
                "base": fixed.base and format_number(fixed.base),
            }
            settings |= {"scaling": fixed.label, "length": length}
            yield Variant(slug(fixed.label), settings, options, self._scaled(fixed, factor, length), self.folder)

    def _scaled(self, setting: Setting, factor: float, length: int) -> RopeConfig:
        """The setting as a config records it."""
        shipped = self.checkpoint.rope
        if setting == Setting(Unscaled()) and shipped.kind != "default":
            kept = "original_max_position_embeddings" in shipped.parameters
            return RopeConfig(
                shipped.parameters, shipped.rotary_dim, shipped.trained_length if kept else length, length
            )
        geometry = setting.rebased(shipped.geometry)
        long, short = (setting.method.encode(geometry, size, factor) for size in (length, geometry.trained_length))
        for form in config.candidates(setting.method, geometry, factor, long, short):
            rope = RopeConfig(form, geometry.rotary_dim, form.get("original_max_position_embeddings", length), length)
            if (
                long == short
                and config.same_table(long, rope.encoding(length))
                and not isinstance(setting.method, Crop)
            ):
                return rope
        raise UsageError(
            f"A checkpoint cannot record {setting.label}, which is not one fixed table of frequencies. "
            "Fine-tune under a method that is, such as linear, ntk or yarn."
        )
