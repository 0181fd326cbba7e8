"""How soon samples are drawn from a small corpus and a large one, with the check for trained text on.

python -m benchmarks.large_corpus [GIGABYTES]

The corpora are written to a temporary folder, one at a time. Each starts with the million characters that the model is
taken to be trained on, so the check has text to find. Times are CPU seconds.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import chain, cycle, islice
from pathlib import Path
from statistics import median

import numpy as np
from tokenizers import Tokenizer

from ropebench.data.held_out import MAX_CHARACTERS, held_out_samples, split_corpus
from ropebench.data.samples import Document
from ropebench.data.sources import Corpus, open_corpus
from ropebench.models.configs import BUNDLED

SPAN, SAMPLES, REPEATS = 32_768, 6, 5
DOCUMENT_CHARACTERS, SMALL_DOCUMENTS, TRAINED_DOCUMENTS = 100_000, 100, 10
LETTERS = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz      ", np.uint8)
# For each format: how a file starts, a document in it, and how it ends.
FORMATS: dict[str, tuple[str, Callable[[str], str], str]] = {
    "text": ("", lambda text: text, ""),
    "JSON Lines": ("", lambda text: f'{{"text": "{text}"}}\n', ""),
    "JSON array": ("[", lambda text: f'{{"text": "{text}"}},', '{"text": ""}]'),
    "CSV": ("id,text\n", lambda text: f"0,{text}\n", ""),
}


def documents(count: int, characters: int = DOCUMENT_CHARACTERS, seed: int = 0) -> Iterator[str]:
    generator = np.random.default_rng(seed)
    for _ in range(count):
        yield LETTERS[generator.integers(len(LETTERS), size=characters, dtype=np.uint8)].tobytes().decode()


def training_record(texts: Iterator[str]) -> dict:
    corpus = Corpus("trained", lambda: (Document("", lambda text=text: [text]) for text in texts))
    return split_corpus(corpus, {})[1]


def main() -> None:
    gigabytes = float(sys.argv[1]) if len(sys.argv) > 1 else 10
    tokenizer, small = Tokenizer.from_file(str(BUNDLED / "tokenizer.json")), list(documents(SMALL_DOCUMENTS))
    trained = small[:TRAINED_DOCUMENTS]

    def seconds(path: Path, records: list[dict]) -> float:
        started = time.process_time()
        held_out_samples(open_corpus(path), lambda text: tokenizer.encode(text).ids, SPAN, SAMPLES, records)
        return time.process_time() - started

    more = documents((MAX_CHARACTERS - len(trained) * DOCUMENT_CHARACTERS) // 4000, 4000, seed=1)
    records = {"no check": {}, "1M trained": training_record(iter(trained))}
    records["2^30 trained"] = training_record(chain(trained, more))
    print(", ".join(f"{name}: a record of {len(json.dumps(record)):,} bytes" for name, record in records.items()))
    for name, (opening, format_document, closing) in FORMATS.items():
        for count in (SMALL_DOCUMENTS, round(gigabytes * 1e9 / DOCUMENT_CHARACTERS)):
            with tempfile.TemporaryDirectory() as folder:
                with (path := Path(folder, "corpus")).open("w") as file:
                    file.writelines(chain([opening], islice(cycle(map(format_document, small)), count), [closing]))
                times = {key: median(seconds(path, [each]) for _ in range(REPEATS)) for key, each in records.items()}
                cells = ", ".join(f"{key} {value:.2f} s" for key, value in times.items())
                print(f"{name}, {path.stat().st_size / 1e6:,.0f} MB: {cells}", flush=True)


if __name__ == "__main__":
    main()
