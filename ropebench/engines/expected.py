"""The losses that `verify` expects of each setting: those that the sweep kept, or else computed once and kept."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ropebench.data.held_out import unseen
from ropebench.data.sources import open_corpus
from ropebench.engines.matching import Losses
from ropebench.errors import UsageError
from ropebench.evaluation.plan import operations
from ropebench.files import digest, rounded
from ropebench.models.backend import Backend, Probe
from ropebench.models.configs import BUNDLED_NAME
from ropebench.options import format_number
from ropebench.results.excerpt import (
    FOLDER,
    KEPT_LOSSES,
    Excerpt,
    load_excerpt,
    make_excerpt,
    private_path,
    public_path,
    save_excerpt,
)
from ropebench.results.model_results import ModelResults
from ropebench.results.records import CROP, PUBLISHED, Cell, ModelInfo
from ropebench.rope.catalog import METHODS, parse_method
from ropebench.rope.encoding import Encoding
from ropebench.tasks.text import SHORT_TEXT
from ropebench.terminal import log

# A pass of this many operations takes some seconds on a CPU. Larger ones are never run unasked to name a difference.
SMALL_PASS = 1e12
MOST_CHARACTERS_PER_TOKEN = 16


@dataclass(frozen=True)
class Candidate:
    """A setting that a server might be running."""

    name: str
    long: Encoding
    short: Encoding


def name_of(cell: Cell) -> str:
    """A cell's label, with the factor that `auto` stood for."""
    takes_factor = getattr(METHODS.get(cell.method.partition(":")[0]), "takes_factor", False)
    if cell.fixed_factor or not takes_factor or "#" in cell.setting or cell.setting in (PUBLISHED, CROP):
        return cell.setting
    return cell.setting.replace(cell.method, f"{cell.method} x{format_number(round(cell.factor, 4))}", 1)


class Expected:
    """Two inputs are compared: one of the measured length, and one of the reference's, which every cell has scored."""

    def __init__(self, folder: Path, results: ModelResults, info: ModelInfo, cell: Cell, dtype: str) -> None:
        self.folder, self.results, self.info, self.cell, self.dtype = folder, results, info, cell, dtype
        self.chosen = Candidate(name_of(cell), cell.encoding, cell.short_encoding)
        self.lengths = sorted({cell.length, min(cell.length, results.info.reference_length)}, reverse=True)

    @cached_property
    def excerpt(self) -> Excerpt:
        stored = load_excerpt(self._path)
        return stored if stored and len(stored.ids) >= self.cell.length else self._new_excerpt()

    @cached_property
    def _path(self) -> Path:
        """A private excerpt lies in the cache, unless its owner has copied it into the run folder."""
        public = public_path(self.folder, self.info.hash)
        private = [private_path(self.info.hash, sample.hash) for sample in self.info.samples[:1]]
        places = (place for path in private for place in (public.with_name(path.name), path))
        return next(filter(os.path.isfile, places), public)

    def known(self) -> dict[str, Losses]:
        """By the setting's name. The chosen one is among them, computed if need be."""
        found = self._kept()
        if len(found.get(self.chosen.name, ())) < len(self.lengths):
            log("The run folder holds no losses of single tokens for this setting. They are computed once, and kept.")
            self.compute([self.chosen, self._neighbours[0]])
            found = self._kept()
        return found

    def missing_neighbours(self) -> list[Candidate]:
        """The likely mistakes whose losses are not at hand."""
        found = self._kept()
        return [each for each in self._neighbours if len(found.get(each.name, ())) < len(self.lengths)]

    @property
    def is_cheap(self) -> bool:
        """Whether the weights are on this machine, and a pass is small."""
        is_here = self.info.source == BUNDLED_NAME or Path(self.info.source).exists()
        return is_here and operations(self.info.config, self.cell.length) <= SMALL_PASS

    def compute(self, candidates: Iterable[Candidate]) -> None:
        excerpt = self.excerpt
        for candidate in candidates:
            for length, encoding in self._inputs(candidate).items():
                if (key := _key(length, encoding)) not in excerpt.computed:
                    positions = np.arange(max(length // 2, length - KEPT_LOSSES), length)
                    probe = Probe(np.array(excerpt.window(length)), list(positions[:, None]))
                    response, _ = self._backend.answer(probe, encoding)
                    if isinstance(response, str):
                        raise UsageError(f"The losses of {candidate.name} cannot be computed here: {response}.")
                    excerpt.computed[key] = [round(loss, 4) for loss in response.loss]
        save_excerpt(self._path, excerpt)

    def _inputs(self, candidate: Candidate) -> dict[int, Encoding]:
        return dict(zip(self.lengths, (candidate.long, candidate.short), strict=False))

    def _kept(self) -> dict[str, Losses]:
        found: dict[str, Losses] = {}
        for cell in self._own_cells:
            for task, length in (("text", cell.length), (SHORT_TEXT, self.results.info.reference_length)):
                first = next(iter(cell.results.get(task, ())), None)
                if length in self.lengths and first and first.response.token_losses:
                    found.setdefault(name_of(cell), {}).setdefault(length, np.array(first.response.token_losses))
        for candidate in (self.chosen, *self._neighbours):
            for length, encoding in self._inputs(candidate).items():
                if losses := self.excerpt.computed.get(_key(length, encoding)):
                    found.setdefault(candidate.name, {}).setdefault(length, np.array(losses))
        return found

    @property
    def _own_cells(self) -> list[Cell]:
        """Those that scored this excerpt on these weights. Of those with one name, the verified length's is first."""
        if not self.info.samples or self.excerpt.sample != self.info.samples[0].hash:
            return []
        own = [cell for cell in self.results.cells if self.results.exportable(cell)[0].hash == self.info.hash]
        return sorted(own, key=lambda cell: cell.length != self.cell.length)

    @cached_property
    def _neighbours(self) -> list[Candidate]:
        """First no change at all, then another factor, another method, and a lost attention factor."""
        cell, chosen, geometry = self.cell, self.chosen, self.info.geometry
        short = self.lengths[-1]
        found = [Candidate(PUBLISHED, self.info.published.encoding(cell.length), self.info.published.encoding(short))]
        scales = name_of(cell) != cell.setting or cell.fixed_factor
        factor = cell.factor if scales else max(1, cell.length / geometry.trained_length)
        same = cell.method if scales and cell.base == geometry.base else "yarn"
        tried = [(same, factor / 2), (same, factor * 2), ("yarn", factor), ("linear", factor), ("ntk", factor)]
        for name, each in tried:
            if each > 1 and name.partition(":")[0] in METHODS:
                long, at_short = (parse_method(name).encode(geometry, size, each) for size in (cell.length, short))
                found.append(Candidate(f"{name} x{format_number(round(each, 4))}", long, at_short))
        if chosen.long.attention_factor != 1:
            long, at_short = (replace(encoding, attention_factor=1) for encoding in (chosen.long, chosen.short))
            found.append(Candidate(f"{chosen.name} without its attention factor", long, at_short))
        return found

    @cached_property
    def _backend(self) -> Backend:
        from ropebench.models.loading import ModelOptions, open_model  # Only here is torch needed.

        try:
            backend = open_model(self.info.source, ModelOptions(dtype=self.info.dtype or self.dtype))
        except UsageError as error:
            advice = "Run verify once where the weights are, and it will keep what it needs."
            for sample in self.info.samples[:1]:
                name = private_path(self.info.hash, sample.hash).name
                advice += f" If the sweep read your own text, copy .cache/ropebench/verify/{name} from that machine"
                advice += f" into {self.folder / FOLDER}."
            raise UsageError(f"{error} {advice}") from error
        if backend.model.fingerprint != self.info.hash:
            raise UsageError(f"{self.info.source} no longer holds the weights that were measured. Sweep it again.")
        return backend

    def _new_excerpt(self) -> Excerpt:
        """For a run that kept none. Any text tells settings apart, so this is the default corpus's."""
        model, ids, length = self._backend.model, list[int](), self.cell.length
        for document in unseen(open_corpus(None), []):
            ids += model.encode(document.opening(MOST_CHARACTERS_PER_TOKEN * (length - len(ids))))
            if len(ids) >= length:
                break
        return make_excerpt("", np.resize(ids, length).tolist(), model.tokenizer, model.bos)


def _key(length: int, encoding: Encoding) -> str:
    return digest([length, rounded(encoding)])
