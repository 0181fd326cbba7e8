"""Three sets of samples that share no text and no needle: to search on, to select on, and to report on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ropebench.data import sources
from ropebench.data.document import Document
from ropebench.data.held_out import Record, held_out_samples, searched_text, unseen
from ropebench.data.samples import Encode, Sample, draw_samples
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
        splits = {"search": self.train, "selection": self.validation, "report": self.test}
        counts = (f"{name} {len(its)} from {len({s.document for s in its})}" for name, its in splits.items())
        return f"Samples and their documents: {', '.join(counts)}."


def draw_splits(corpus: Corpus, encode: Encode, length: int, count: int, records: Sequence[Record] = ()) -> Splits:
    """`records` tell what the model and the starting tables have read, which the test set must avoid too."""
    if corpus.is_default:  # Sweeps never read these, so there is nothing to record.
        spare = [document for document in corpus.documents() if document.name not in sources.HELD_OUT]
        (validation, search), searched_on = _share(spare), {}
    else:
        validation, search = _set_aside(corpus, encode, length, count, [r for r in records if "searched_on" not in r])
        searched_on = {part.identity: part.start for part in (*search, *validation)}
    record = {"searched_on": searched_text([{"searched_on": searched_on}, *records])}
    report, _ = held_out_samples(corpus, encode, length, count, [*records, record])

    def draw(documents: list[Document], size: int, first: int) -> list[Sample]:
        drawn, _ = draw_samples(documents, encode, length, size)
        return [replace(sample, index=first + sample.index) for sample in drawn]

    splits = draw(search, TRAIN_SAMPLES, TRAIN_INDEX), draw(validation, VALIDATION_SAMPLES, VALIDATION_INDEX)
    return Splits(*splits, report, record)


def _share(documents: list[Document]) -> tuple[list[Document], list[Document]]:
    """Every third document for selection, and the others for search."""
    return documents[::3], [document for number, document in enumerate(documents) if number % 3]


def _set_aside(
    corpus: Corpus, encode: Encode, length: int, count: int, records: Sequence[Record]
) -> tuple[list[Document], list[Document]]:
    """The text for selection and for search. What a sweep reads first is left for the report."""
    read: dict[str, Document] = {}

    def reading() -> Iterator[Document]:
        identities = set()
        for document in unseen(corpus, records):
            if document.identity not in identities:  # A copy must not land in another set.
                identities.add(document.identity)
                yield read.setdefault(document.name, document)

    wanted = count + max(count, TRAIN_SAMPLES + VALIDATION_SAMPLES)
    long = [
        read[name] for name in dict.fromkeys(s.document for s in draw_samples(reading(), encode, length, wanted)[0])
    ]
    if len(long) >= 3:
        return _share(long[min(count, len(long) // 2) :])
    # Too few documents to share out, so each is cut in three.
    validation, search = [], []
    for document in long:
        text = document.opening(3 * max(count, TRAIN_SAMPLES) * length * GENEROUS_CHARACTERS_PER_TOKEN)
        third = len(text) // 3
        if all(len(encode(text[n * third :][: min(third, 16 * length)])) >= length for n in range(3)):
            validation.append(document.part(document.start + third, document.start + 2 * third))
            search.append(document.part(document.start + 2 * third, None))
    if not search:
        raise UsageError(
            f"Search, selection and the report need separate text: three documents of {length:,} tokens, or one of "
            f"well over {3 * length:,}. {corpus.name} has {len(long)} of the first kind and none of the second."
        )
    return validation, search
