"""A setting: a method, with the base and factor that it runs at."""

from dataclasses import dataclass, replace
from typing import Protocol

from ropebench.errors import UsageError
from ropebench.files import digest
from ropebench.options import Listed, format_number, parse_base, parse_factor, split
from ropebench.rope.catalog import format_method, parse_method
from ropebench.rope.config import RopeConfig
from ropebench.rope.encoding import Encoding
from ropebench.rope.geometry import Geometry, ModelGeometry
from ropebench.rope.method import Method
from ropebench.rope.scaling import Crop, Unscaled

# The statuses of cells that no pass could fill.
NOT_APPLICABLE, NO_POSITIONS = "not-applicable", "beyond-learned-positions"
# For a method that remaps positions, on a model whose attention ours cannot stand in for. The model's record says why.
TABLES_ONLY = "model-takes-only-tables"


class Positional(Protocol):
    """What a setting needs to know of a loaded model."""

    @property
    def geometry(self) -> Geometry: ...
    @property
    def published(self) -> RopeConfig: ...
    @property
    def layers(self) -> int: ...
    @property
    def heads(self) -> int: ...
    @property
    def rotates(self) -> bool: ...
    @property
    def position_limit(self) -> int | None: ...
    @property
    def tables_only(self) -> bool: ...
    def adapt(self, encoding: Encoding) -> Encoding: ...


@dataclass(frozen=True)
class Setting:
    method: Method
    base: float | None = None
    """None keeps the model's own."""
    factor: float | None = None
    """None is `auto`."""

    @property
    def label(self) -> str:
        parts = (
            format_method(self.method),
            f"#{digest(self.method.source())[:6]}" if self.method.source() else "",
            self.factor and f"x{format_number(self.factor)}",
            self.base and f"base={format_number(self.base)}",
        )
        return " ".join(part for part in parts if part)

    def rebased(self, geometry: Geometry) -> Geometry:
        return replace(geometry, base=self.base) if self.base else geometry

    def unsupported_reason(self, model: Positional, length: int) -> str | None:
        """The status of a cell in which this model cannot run this setting, or None if it can."""
        if not model.rotates and (self.base or not isinstance(self.method, Unscaled)):
            return NOT_APPLICABLE
        if model.tables_only and not self.encoding(model, length).is_table:
            return TABLES_ONLY
        return NO_POSITIONS if self.visible(model, length) > (model.position_limit or length) else None

    def visible(self, model: Positional, length: int) -> int:
        """How many of an input's last tokens the model is shown."""
        return min(length, model.geometry.trained_length) if self == CROPPED else length

    def table(self, model: Positional, length: int, chosen_for: int | None = None) -> Encoding:
        """A plain RoPE model's encoding of an input of this length, with the factor that suits `chosen_for`."""
        if self in CONTROLS:
            return model.published.encoding(length)
        geometry = ModelGeometry(**vars(self.rebased(model.geometry)), layers=model.layers, heads=model.heads)
        factor = self.method.resolve_factor(geometry, chosen_for or length, self.factor)
        return self.method.encode(geometry, length, factor)

    def encoding(self, model: Positional, length: int, chosen_for: int | None = None) -> Encoding:
        return model.adapt(self.table(model, length, chosen_for))

    def canonical(self, model: Positional) -> "Setting":
        """Without a base that is the model's own anyway, unless that is what removes its shipped scaling."""
        if self.base is None or not model.rotates:
            return self
        plain, far_out = replace(self, base=None), 2 * model.geometry.trained_length
        same = self.base == model.geometry.base and plain.encoding(model, far_out) == self.encoding(model, far_out)
        return plain if same else self


AS_PUBLISHED, CROPPED = CONTROLS = Setting(Unscaled()), Setting(Crop())


def parse_settings(methods: Listed, bases: Listed | None, factors: Listed) -> list[Setting]:
    """Every method at every base and factor."""
    names, factor_list = split(methods), [parse_factor(text, "--factors") for text in split(factors)]
    base_list = [None] if bases is None else [parse_base(text, "--bases") for text in split(bases)]
    if not (names and base_list and factor_list):
        raise UsageError("--methods, --bases and --factors each need at least one value.")
    return [
        CROPPED if isinstance(method, Crop) else Setting(method, base, factor if method.takes_factor else None)
        for method in map(parse_method, names)
        for base in base_list
        for factor in factor_list
    ]


def parse_setting(method: str, base: str | float | None, factor: str | float) -> Setting:
    return parse_settings([method], None if base is None else [base], [factor])[0]
