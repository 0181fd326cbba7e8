"""`ropebench decay`: how scores depend on distance, from the formulas alone or inside a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from ropebench import outputs
from ropebench.errors import UsageError
from ropebench.files import check_writable, digest, slug, write_atomically
from ropebench.options import Listed, format_length, parse_length
from ropebench.report import style
from ropebench.results.records import RUN
from ropebench.rope.settings import CROPPED, parse_settings
from ropebench.tables import Section, markdown, write_csv

MAX_SETTINGS = 18
DEFAULT_MULTIPLE = 4
KINDS = ("csv", "md", "png", "svg")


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
    corpus: str | Path | Sequence[str | Path] | None = None,
    field: str = "text",
    encoding: str | None = None,
    pack: bool = False,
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
    name, out = "decay" if model is None else "attention", outputs.folder_option(out)
    asked = [length, trained_length, head_dim, correlation, model, corpus, field, encoding, pack, samples, dtype]
    job, files = digest([name, *map(str, asked), *(s.label for s in settings)]), [f"{name}.{kind}" for kind in KINDS]
    check_writable(out or Path("results"))
    if out and (out / RUN).exists():
        raise UsageError(f"{out} holds a sweep, whose plots have the same names. Choose another --out.")
    if out:
        outputs.check(out, job, files)
    if model is None:
        from ropebench.analysis import theory

        if corpus is not None:
            raise UsageError("--corpus needs --model. For the bundled one, write --model bundled.")
        geometry = theory.make_geometry(head_dim, trained_length)
        size = size or DEFAULT_MULTIPLE * geometry.trained_length
        picture = theory.picture(geometry, settings, size, correlation)
        subject = f"{geometry.rotary_dim}"
    else:
        from ropebench.analysis import measured
        from ropebench.evaluation.prepare import DataOptions, prepare
        from ropebench.models.loading import ModelOptions

        if head_dim is not None or correlation is not None:
            raise UsageError("--head-dim and --correlation describe an imagined model. Leave them out with --model.")
        options = ModelOptions(trained_length=trained_length, kernel=kernel, device=device, dtype=dtype)
        data = DataOptions(corpus=corpus, field=field, encoding=encoding, pack=pack, samples=samples)
        prepared = prepare(model, options, data, [setting.method.source() for setting in settings])
        loaded = prepared.backend.model
        size = size or DEFAULT_MULTIPLE * loaded.geometry.trained_length
        picture = measured.picture(prepared, settings, size, samples)
        subject = slug(loaded.name.rpartition("/")[2])
    curves, section, draw = picture
    folder = out or Path("results", f"decay-{subject}-{format_length(size)}-{job[:6]}")
    with outputs.claim(folder, job, files), style.paper():
        write_csv(folder / f"{name}.csv", curves)
        write_atomically(folder / f"{name}.md", markdown([section]))
        style.save(draw(), folder / name)
    return Decay(folder, curves, [section])
