"""Perplexity on the tokens that need the far context. They are among those that `text` scores, so one pass serves both.

Keys are found on the whole span, without the model under test, so every setting and length meets the same ones.
"""

import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers.decoders import DecodeStream

from ropebench.data.samples import Sample
from ropebench.distributed import on_rank_zero
from ropebench.errors import UsageError
from ropebench.files import digest, read_record, record, write_json
from ropebench.models import sources
from ropebench.models.backend import Probe, window
from ropebench.models.model import Model, Tokens, fingerprint
from ropebench.results.records import Metric
from ropebench.rope.catalog import format_method, parse_method
from ropebench.rope.settings import parse_setting
from ropebench.tasks.task import Task
from ropebench.terminal import log

if TYPE_CHECKING:
    from ropebench.models.loading import ModelOptions
    from ropebench.models.local import LocalBackend

KEY_FOLDER = "key-tokens"
# A repeated phrase is a key token and these many before it.
CUE = 3
# LongPPL (Fang et al. 2025): the short context, the nats that the long one must save, and the loss that may remain.
SHORT_CONTEXT, MIN_GAIN, MAX_LOSS = 4096, 2, 2
# Tokens share their short context in blocks of a quarter of its length, as there.
BLOCKS_PER_CONTEXT = 4


@record
class StoredKeys:
    keys: list[int]
    """Positions in the sample."""


@dataclass(frozen=True, eq=False, kw_only=True)
class KeyTokens(Task):
    evaluator: str | None = None
    """The model that finds the keys. With none, they are repeats of far phrases."""
    method: str = "none"
    """The method that the evaluator runs under."""
    short: int | None = None
    """How far back the near context reaches."""
    found: dict[str, Tokens] = field(default_factory=dict, repr=False)
    """The keys of each sample, by its hash."""

    @classmethod
    def variants(cls, options: dict[str, Any]) -> dict[str, dict[str, Any]]:
        if "evaluator" not in options:
            if "method" in options:
                raise UsageError("key-tokens:method= is the evaluator's method. Give evaluator= too.")
            return super().variants(options)
        source = sources.locate(options["evaluator"], weights=False)
        method = format_method(parse_method(options.get("method", "none")))
        named = options | {"evaluator": source.name, "method": method}
        mark = f" #{(source.commit or fingerprint(source.deciding_files()))[:6]}"
        if options.get("short") == SHORT_CONTEXT:
            named["short"] = None
        (spelling,) = super().variants(named)
        return {spelling + mark: options}

    def metrics(self) -> list[Metric]:
        suffix = re.findall(r"[a-z0-9]+", self.name.partition(":")[2].replace("evaluator=", "").lower())
        if self.evaluator:
            name, keys = "longppl", "that an evaluator model predicts only with the far context"
        else:
            name, keys = "far_repeat_perplexity", "that continue a phrase which was last seen in the far context"
        return [Metric("_".join([name, *suffix]), "perplexity", about=f"the perplexity on the tokens {keys}")]

    def minimum_length(self, sample: Sample) -> int:
        return self.targets + 1

    def probe(self, sample: Sample, length: int) -> Probe:
        span, trained = len(sample.tokens), self.model.geometry.trained_length
        if self.evaluator is None and sample.hash not in self.found:
            near = self.short or (trained if trained < span else span // 2)
            self.found[sample.hash] = far_repeats(sample.tokens, self.targets, near)
        return Probe(self.window(sample, length), [self.found[sample.hash] - span + length])

    def prepare(self, samples: list[Sample], folder: Path, options: "ModelOptions") -> None:
        span, short = len(samples[0].tokens), self.short or (SHORT_CONTEXT if self.evaluator else 0)
        if short >= span:
            raise UsageError(
                f"No token is a key, since the near context of {short:,} tokens covers the whole span of {span:,}. "
                "Use longer --lengths, or a lower key-tokens:short=."
            )
        if self.evaluator and (new := [sample for sample in samples if sample.hash not in self.found]):
            keys = on_rank_zero(partial(self._evaluated, new, folder / KEY_FOLDER, options))
            for sample, its in zip(new, keys, strict=True):
                self.found[sample.hash] = np.array(its, dtype=np.int64)

    def _evaluated(self, samples: list[Sample], folder: Path, options: "ModelOptions") -> list[list[int]]:
        """The run folder keeps the keys, so that later commands need no evaluator, and rounding cannot change them."""
        from ropebench.models.loading import ModelOptions, open_model

        paths = [folder / f"{digest([self.name, self.model.fingerprint, each.hash])[:16]}.json" for each in samples]
        if missing := {path: sample for path, sample in zip(paths, samples, strict=True) if not path.exists()}:
            backend = open_model(self.evaluator, ModelOptions(device=options.device, dtype=options.dtype))
            evaluator = Evaluator(backend, self.method, self.short or SHORT_CONTEXT)
            log(f"{backend.model.name} is finding the key tokens of {len(missing)} samples.")
            if evaluator.reach < len(samples[0].tokens):
                log(f"It reads only the last {evaluator.reach:,} tokens of each, unless key-tokens:method= extends it.")
            folder.mkdir(exist_ok=True)
            for path, sample in missing.items():
                write_json(path, StoredKeys(evaluator.keys(self.model, sample.tokens, self.targets)), indent=None)
        return [read_record(path, StoredKeys, "Delete it, and repeat the sweep.").keys for path in paths]


def far_repeats(tokens: Tokens, targets: int, near: int) -> Tokens:
    """Of the last positions, those that continue a phrase as it went on more than `near` tokens earlier.

    The near context must give no hint: nowhere in it does the token follow the same token as here.
    """
    ids, first = tokens.tolist(), len(tokens) - targets
    phrases, last_pair, keys = set[tuple[int, ...]](), dict[tuple[int, int], int](), []
    for place in range(1, len(ids)):
        phrase, pair = tuple(ids[max(0, place - CUE) : place + 1]), (ids[place - 1], ids[place])
        if place >= first and phrase in phrases and place - last_pair[pair] > near:
            keys.append(place)
        phrases.add(phrase)
        last_pair[pair] = place
    return np.array(keys, dtype=np.int64)


@dataclass(frozen=True)
class Evaluator:
    """LongPPL's choice of keys. They pass from its tokens to another model's as ranges of characters."""

    backend: "LocalBackend"
    method: str
    short: int

    @property
    def reach(self) -> int:
        return self.backend.model.config.max_position_embeddings if self.method == "none" else 1 << 62

    def keys(self, model: Model, tokens: Tokens, targets: int) -> list[int]:
        """The positions, of the last `targets`, whose tokens lie wholly within the evaluator's key tokens."""
        text, ranges = _decoded(model, tokens)
        first = len(tokens) - targets
        is_key = self._key_characters(text, ranges[first][0])
        return [place for place in range(first, len(tokens)) if is_key[slice(*ranges[place])].all()]

    def _key_characters(self, text: str, start: int) -> Any:
        if self.reach <= self.short:
            raise UsageError(
                f"The evaluator reads {self.reach:,} tokens, no more than the near context. Lower key-tokens:short=."
            )
        encoded, bos = self.backend.model.tokenizer.encode(text, add_special_tokens=False), self.backend.model.bos
        ids, offsets = np.array(encoded.ids)[-self.reach :], encoded.offsets[-self.reach :]
        scored = np.array([place for place in range(self.short, len(ids)) if offsets[place][1] > start], dtype=np.int64)
        is_key, size = np.zeros(len(text), dtype=bool), max(1, self.short // BLOCKS_PER_CONTEXT)
        if not len(scored):
            return is_key
        long_losses = self._losses(window(ids, len(ids), bos), scored)
        for low in range(0, len(scored), size):
            block, long = scored[low : low + size], long_losses[low : low + size]
            cut, stop = int(block[0]) - self.short, int(block[-1]) + 1
            short = self._losses(window(ids[:stop], stop - cut, bos), block - cut)
            for place in block[(short - long > MIN_GAIN) & (long < MAX_LOSS)]:
                # Some tokenizers leave a word's space out of its offsets.
                is_key[min(offsets[place][0], offsets[place - 1][1]) : offsets[place][1]] = True
        return is_key

    def _losses(self, tokens: Tokens, scored: Tokens) -> Any:
        model = self.backend.model
        encoding = parse_setting(self.method, None, "auto").encoding(model, len(tokens))
        response, _ = self.backend.answer(Probe(tokens, list(scored[:, None])), encoding)
        if isinstance(response, str):
            raise UsageError(f"The evaluator {model.name} cannot read {len(tokens):,} tokens: {response}.")
        return np.array(response.loss)


def _decoded(model: Model, tokens: Tokens) -> tuple[str, list[tuple[int, int]]]:
    """The text, and each token's range in it. Tokens that share a character share its range."""
    stream, pieces, ranges, end = DecodeStream(skip_special_tokens=False), [], list[tuple[int, int]](), 0
    for count, token in enumerate(tokens.tolist(), 1):
        piece = stream.step(model.tokenizer, token) or ("\ufffd" if count == len(tokens) else "")
        if piece:
            ranges += [(end, end + len(piece))] * (count - len(ranges))
            pieces.append(piece)
            end += len(piece)
    return "".join(pieces), ranges
