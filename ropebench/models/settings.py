"""A setting: a method, with the base and factor that it runs at."""

from dataclasses import dataclass, replace

from ropebench.errors import UsageError
from ropebench.models.model import Model
from ropebench.options import Listed, format_number, parse_base, parse_factor, split
from ropebench.rope.catalog import parse_method, spell_method
from ropebench.rope.encoding import Encoding
from ropebench.rope.geometry import Geometry
from ropebench.rope.method import Method
from ropebench.rope.scaling import Crop, Unscaled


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
            spell_method(self.method),
            self.method.source_hash() and f"#{self.method.source_hash()[:6]}",
            self.factor and f"x{format_number(self.factor)}",
            self.base and f"base={format_number(self.base)}",
        )
        return " ".join(part for part in parts if part)

    def geometry(self, model: Model) -> Geometry:
        return replace(model.geometry, base=self.base) if self.base else model.geometry

    def visible(self, model: Model, length: int) -> int:
        """How many of an input's last tokens the model is shown."""
        return min(length, model.geometry.trained_length) if self == CROP else length

    def encoding(self, model: Model, length: int, chosen_for: int | None = None) -> Encoding:
        """The encoding of an input of this length, with the factor that suits the length `chosen_for`."""
        if self in CONTROLS:
            return model.published.encoding(length)
        geometry = self.geometry(model)
        factor = self.method.resolve_factor(geometry, chosen_for or length, self.factor)
        return self.method.encode(geometry, length, factor)

    def canonical(self, model: Model) -> "Setting":
        """Without a base that is the model's own anyway, unless that is what removes its shipped scaling."""
        plain, far_out = replace(self, base=None), 2 * model.geometry.trained_length
        same = self.base == model.geometry.base and plain.encoding(model, far_out) == self.encoding(model, far_out)
        return plain if same else self


PUBLISHED, CROP = CONTROLS = Setting(Unscaled()), Setting(Crop())


def parse_settings(methods: Listed, bases: Listed | None, factors: Listed) -> list[Setting]:
    """Every method at every base and factor."""
    names, factor_list = split(methods), [parse_factor(text, "--factors") for text in split(factors)]
    base_list = [None] if bases is None else [parse_base(text, "--bases") for text in split(bases)]
    if not (names and base_list and factor_list):
        raise UsageError("--methods, --bases and --factors each need at least one value.")
    return [
        CROP if isinstance(method, Crop) else Setting(method, base, factor if method.takes_factor else None)
        for method in map(parse_method, names)
        for base in base_list
        for factor in factor_list
    ]


def parse_setting(method: str, base: str | float | None, factor: str | float) -> Setting:
    return parse_settings([method], None if base is None else [base], [factor])[0]
