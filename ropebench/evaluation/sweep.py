"""`ropebench sweep`: methods x bases x factors x lengths, into a run folder."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from ropebench import outputs
from ropebench.data.samples import Sample
from ropebench.distributed import on_rank_zero, world
from ropebench.errors import UsageError
from ropebench.evaluation.folder import RunFolder, known_servers
from ropebench.evaluation.plan import plan_cells
from ropebench.evaluation.prepare import DataOptions, Sampling, prepare, prepare_served
from ropebench.evaluation.rounds import CHECKPOINT_SHARE, FIRST_ROUND, LATER_SHARE, Budget, deadline_after, measure
from ropebench.evaluation.transcripts import write_transcripts
from ropebench.files import check_writable
from ropebench.models.backend import Backend
from ropebench.models.loading import ModelOptions, describe_model, find_models, open_model, training_record
from ropebench.models.server import open_server
from ropebench.models.server_apis import connect
from ropebench.options import Listed, parse_length, parse_lengths
from ropebench.results.records import SAMPLES, SERVED
from ropebench.rope.settings import Setting, parse_settings
from ropebench.tasks.catalog import TaskSpec, parse_tasks
from ropebench.tasks.needle import DEPTHS
from ropebench.terminal import log

MAX_CELLS = 100_000
DEFAULT_METHODS = "ntk,yarn"

Source = str | Path


def sweep(
    *,
    model: Source | Sequence[Source] | None = None,
    corpus: Source | Sequence[Source] | None = None,
    field: str = "text",
    encoding: str | None = None,
    pack: bool = False,
    methods: Listed | None = None,
    lengths: Listed = "2k..32k",
    bases: Listed | None = None,
    factors: Listed = "auto",
    tasks: Listed = "text,needle",
    samples: int | None = None,
    minutes: float | None = None,
    targets: str | int | None = None,
    needles: int | None = None,
    span: str | int | None = None,
    no_chat: bool = False,
    log_samples: bool = False,
    against: Mapping[str, Source] | None = None,
    url: str | None = None,
    served_model: str | None = None,
    trained_length: str | int | None = None,
    kernel: str = "auto",
    device: str | None = None,
    dtype: str | None = None,
    seed: int = 0,
    out: Source | None = None,
) -> pd.DataFrame:
    """Compute what the run folder lacks, and return its whole summary. `attrs["folder"]` names the folder.

    The options are those of the command. Lists may be strings with commas, or Python sequences. `against` adds, by
    label, checkpoints with the model's tokenizer. Each is one more setting, judged against the model's reference.
    So is the server at `url`. Given a `url` and no `methods`, no weights are loaded, and it is its own reference.
    """
    deadline, sizes, guests = deadline_after(minutes), parse_lengths(lengths), against or {}
    sources, server_alone = find_models(model), url is not None and methods is None
    if server_alone and (bases is not None or factors != "auto" or guests):
        raise UsageError("A server runs the setting that it was started with. To measure others too, give --methods.")
    if url is not None and (len(sources) > 1 or world.size > 1):
        raise UsageError("--url goes with one --model, in one process.")
    if url is None and served_model is not None:
        raise UsageError("--served-model chooses among the models of a server. Give its --url.")
    settings = [] if server_alone else parse_settings(DEFAULT_METHODS if methods is None else methods, bases, factors)
    given = {"targets": None if targets is None else parse_length(targets, "--targets"), "needles": needles}
    job = _Sweep(
        settings=settings,
        lengths=sizes,
        span=sizes[-1] if span is None else parse_length(span, "--span"),
        tasks=parse_tasks(tasks),
        given={name: value for name, value in given.items() if value is not None},
        chat=not no_chat,
        log_samples=log_samples,
        guests=guests,
        options=ModelOptions(trained_length=trained_length, kernel=kernel, device=device, dtype=dtype),
        data=DataOptions(corpus=corpus, field=field, encoding=encoding, pack=pack, samples=samples, seed=seed),
        # One table stands on one text, so what any of the models has read is left out for all.
        records=[*map(training_record, [*sources, *guests.values()]), *(s.method.source() for s in settings)],
    )
    out = outputs.folder_option(out)
    on_rank_zero(partial(check_writable, out or Path("results")))
    files = [SAMPLES] if log_samples else []
    if url is None:
        with RunFolder(out, files=files) as folder:
            for number, source in enumerate(sources):
                now = time.monotonic()  # The models share what time is left.
                share = deadline if deadline == math.inf else now + (deadline - now) / (len(sources) - number)
                job.run(prepare(source, job.options, job.data, job.records), {}, folder, share)
        return on_rank_zero(lambda: folder.summary)
    with connect(url, served_model) as server:
        served = open_server(server, describe_model(sources[0], trained_length), job.span, known_servers(out))
        log(served.model.introduction(f"served by {server.engine}"))
        with RunFolder(out, SERVED, served.info, files) as folder:
            if server_alone:
                job.run(prepare_served(served, job.data, job.records), {}, folder, deadline)
            else:
                job.run(prepare(sources[0], job.options, job.data, job.records), {SERVED: served}, folder, deadline)
    return folder.summary


@dataclass(frozen=True, kw_only=True)
class _Sweep:
    settings: list[Setting]
    lengths: list[int]
    span: int
    tasks: list[TaskSpec]
    given: dict[str, int]
    """Those of `targets` and `needles` that the user named."""
    chat: bool
    log_samples: bool
    guests: Mapping[str, Source]
    options: ModelOptions
    data: DataOptions
    records: list[dict[str, Any]]

    def __post_init__(self) -> None:
        if self.span < (longest := self.lengths[-1]):
            raise UsageError(
                f"--span {self.span} is shorter than the longest length, {longest}. Raise it, or leave it out."
            )
        if (cells := len(self.settings) * len(self.lengths)) > MAX_CELLS:
            raise UsageError(f"That is {cells:,} cells, and the limit is {MAX_CELLS:,}. Split the sweep.")
        if (needles := self.given.get("needles", DEPTHS)) % DEPTHS or not 0 < needles <= self.span:
            raise UsageError(f"--needles must be a multiple of {DEPTHS} that fits the input, not {needles}.")

    def run(self, prepared: Sampling, servers: dict[str, Backend], folder: RunFolder, deadline: float) -> None:
        backend, first = prepared.backend, self.data.samples or FIRST_ROUND
        guests = {label: open_model(guest, self.options) for label, guest in self.guests.items()} | servers
        sampler = prepared.sampler(self.span, first)
        config = prepared.config(self.span, self.lengths[0], self.data.seed)
        config = folder.settle(backend.model, sampler(first), config, self.given)
        tasks = [
            spec.build(backend.model, config.seed, config.targets, needles=config.needles, chat=self.chat)
            for spec in self.tasks
        ]
        plan = plan_cells(backend, self.settings, self.lengths, tasks, sampler(first), guests)
        path = folder.enter(backend, sampler(first), config, tasks, guests, public_text=prepared.corpus.is_default)

        def draw(count: int) -> list[Sample]:
            for task in tasks:
                task.prepare(sampler(count), path, self.options)
            return sampler(count)

        budget = Budget(self.data.samples, deadline, later_share=CHECKPOINT_SHARE if self.guests else LATER_SHARE)
        measure(folder, plan, sampler, budget, prepare=draw)
        if self.log_samples and folder.run:
            write_transcripts(folder.run, plan, draw)
