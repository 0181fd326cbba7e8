"""Three sets of samples that share no text and no needle: train, validation and test."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ropebench.data import sources
from ropebench.data.held_out import Record, Seen, Unseen, held_out_samples, search_record
from ropebench.data.samples import Document, Encode, Sample, Sampler
from ropebench.data.sources import Corpus
from ropebench.errors import UsageError

TRAIN_SAMPLES, VALIDATION_SAMPLES = 24, 4
# Needles depend on a sample's index. A sweep's run from 0 to 9,999.
VALIDATION_INDEX, TRAIN_INDEX = 1 << 20, 1 << 21
GENEROUS_CHARACTERS_PER_TOKEN = 6


@dataclass(frozen=True)
class Splits:
    train: list[Sample]
    validation: list[Sample]
    test: list[Sample]
    """Those that a sweep of the searched table draws."""
    record: dict[str, Any]
    """What best.json notes of the text that the search read."""

    def __str__(self) -> str:
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        counts = (f"{name} {len(its)} from {len({s.document for s in its})}" for name, its in splits.items())
        return f"Samples and their documents: {', '.join(counts)}."


def draw_splits(corpus: Corpus, encode: Encode, length: int, count: int, records: Sequence[Record] = ()) -> Splits:
    """`records` tell what the model and the starting tables have read, which the test set must avoid too.

    The first `count` documents, or half of them if that is fewer, are left for the test set.
    """
    unseen = Unseen(corpus, Seen.of([record for record in records if "searched_on" not in record]), length)
    if corpus.is_default:
        validation, train = _share(sources.default_training_documents())
    else:
        validation, train = _set_aside(unseen, encode, count)
    hashes, texts = set[str](), list[str]()

    def draw(documents: list[Document], size: int, first: int) -> list[Sample]:
        sampler = Sampler(documents, encode, length, stretches=unseen.stretches, hashes=hashes)
        samples = unseen.take(sampler, size)
        for (name, _), text in sampler.texts.items():
            # Another pack may join the same documents differently, so each is recorded alone.
            texts.extend(document.pieces() if (document := sampler.used.get(name)) and document.packed else [text])
        return [replace(sample, index=first + sample.index) for sample in samples]

    validation_samples = draw(validation, VALIDATION_SAMPLES, VALIDATION_INDEX)
    train_samples = draw(train, TRAIN_SAMPLES, TRAIN_INDEX)
    # Sweeps of the default corpus never read its training text, so there is nothing to record.
    record = search_record([], [], records) if corpus.is_default else search_record(train + validation, texts, records)
    test, _ = held_out_samples(corpus, encode, length, count, [*records, record])
    return Splits(train_samples, validation_samples, test, record)


def _share(documents: list[Document]) -> tuple[list[Document], list[Document]]:
    """Every third document for validation, and the others for training."""
    return documents[::3], [document for number, document in enumerate(documents) if number % 3]


def _set_aside(unseen: Unseen, encode: Encode, count: int) -> tuple[list[Document], list[Document]]:
    """The text for validation and for training. What a sweep reads first is left for the test set."""
    sampler, length = unseen.sampler(encode), unseen.span
    unseen.take(sampler, count + max(count, TRAIN_SAMPLES + VALIDATION_SAMPLES))
    long = list(sampler.used.values())
    if len(long) >= 3:
        return _share(long[min(count, len(long) // 2) :])
    # Too few documents to share out, so each is cut in three.
    validation, train = [], []
    size = 3 * max(count, TRAIN_SAMPLES) * length * GENEROUS_CHARACTERS_PER_TOKEN
    for document in long:
        text = next(unseen.stretches(document, size)).text
        third = len(text) // 3
        if all(len(encode(text[n * third :][: min(third, 16 * length)])) >= length for n in range(3)):
            validation.append(document.part(document.start + third, document.start + 2 * third))
            train.append(document.part(document.start + 2 * third, None))
    if not train:
        raise UsageError(
            f"The train, validation and test sets need separate text: three documents of {length:,} tokens, or one of "
            f"well over {3 * length:,}. {unseen.corpus.name} has {len(long)} of the first kind and none of the second."
        )
    return validation, train
