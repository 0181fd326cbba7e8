"""`ropebench decay`: how scores depend on distance, from the formulas alone or inside a model."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from ropebench.errors import UsageError
from ropebench.files import check_writable, claim, digest, slug, write_atomically
from ropebench.options import Listed, format_length, parse_length
from ropebench.report import style
from ropebench.results.records import RUN
from ropebench.rope.settings import CROPPED, parse_settings
from ropebench.tables import Section, markdown, write_csv

MAX_SETTINGS = 18
DEFAULT_MULTIPLE = 4


@dataclass(frozen=True)
class Decay:
    folder: Path
    curves: pd.DataFrame
    """All that the plots show, as in the folder's CSV file."""
    sections: list[Section]


def decay(
    *,
    methods: Listed = "none,ntk,yarn",
    bases: Listed | None = None,
    factors: Listed = "auto",
    length: str | int | None = None,
    trained_length: str | int | None = None,
    head_dim: int | None = None,
    correlation: float | None = None,
    model: str | Path | None = None,
    corpus: str | Path | None = None,
    field: str = "text",
    samples: int = 4,
    kernel: str = "auto",
    device: str | None = None,
    dtype: str | None = None,
    out: str | Path | None = None,
) -> Decay:
    """The options are those of the command. With no model this needs neither torch nor text."""
    settings = list(dict.fromkeys(parse_settings(methods, bases, factors)))
    if len(settings) > MAX_SETTINGS or CROPPED in settings:
        raise UsageError(f"decay draws up to {MAX_SETTINGS} settings, and crop, which changes no score, is not one.")
    size = None if length is None else parse_length(length, "--length")
    check_writable(Path("results" if out is None else out))
    if out is not None and Path(out, RUN).exists():
        raise UsageError(f"{out} holds a sweep, whose plots have the same names. Choose another --out.")
    if model is None:
        from ropebench.analysis import theory

        if corpus is not None:
            raise UsageError("--corpus needs --model. For the bundled one, write --model bundled.")
        geometry = theory.make_geometry(head_dim, trained_length)
        size = size or DEFAULT_MULTIPLE * geometry.trained_length
        name, picture = "decay", theory.picture(geometry, settings, size, correlation)
        subject = f"{geometry.rotary_dim}"
    else:
        from ropebench.analysis import measured
        from ropebench.evaluation.prepare import DataOptions, prepare
        from ropebench.models.loading import ModelOptions

        if head_dim is not None or correlation is not None:
            raise UsageError("--head-dim and --correlation describe an imagined model. Leave them out with --model.")
        options = ModelOptions(trained_length=trained_length, kernel=kernel, device=device, dtype=dtype)
        data = DataOptions(corpus=corpus, field=field, samples=samples)
        prepared = prepare(model, options, data, [setting.method.source() for setting in settings])
        loaded = prepared.backend.model
        size = size or DEFAULT_MULTIPLE * loaded.geometry.trained_length
        name, picture = "attention", measured.picture(prepared, settings, size, samples)
        subject = slug(loaded.name.rpartition("/")[2])
    curves, section, draw = picture
    mark = digest([section.title, [setting.label for setting in settings], correlation, samples])[:6]
    folder = Path("results", f"decay-{subject}-{format_length(size)}-{mark}") if out is None else Path(out)
    with claim(folder), style.paper():
        write_csv(folder / f"{name}.csv", curves)
        write_atomically(folder / f"{name}.md", markdown([section]))
        style.save(draw(), folder / name)
    return Decay(folder, curves, [section])
