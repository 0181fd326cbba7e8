"""Samples are distinct, and hold no text that was trained or searched on."""

import gc
import hashlib
import json
import random
import textwrap
import weakref
from itertools import count
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ropebench
from ropebench import UsageError
from ropebench.data import fingerprints, held_out, sources
from ropebench.data.held_out import held_out_samples, split_corpus
from ropebench.data.samples import Document
from ropebench.data.sources import Corpus, open_corpus
from ropebench.factor_search.splits import draw_splits
from tests.helpers import TINY, write_books


def prose(seed, characters=6000):
    """Text in which no run of a few words comes twice."""
    letters = random.Random(seed).choices("abcdefghijklmnopqrstuvwxyzé     \n", k=characters)
    return "".join(letters)


BOOKS = [prose(number) for number in range(12)]
HEADER, LICENCE = prose("header", 4500), prose("licence", 3000)


def as_bytes(text):
    return list(text.encode())


def corpus_of(*texts, pack=False, piece=1000):
    def documents():
        for index, text in enumerate(texts):
            yield Document(
                f"doc{index}", lambda text=text: (text[at : at + piece] for at in range(0, len(text), piece))
            )

    return Corpus("books", documents, pack)


def draw(corpus, records=(), span=500, count=999):
    return held_out_samples(corpus, as_bytes, span, count, records)[0]


def text_of(sample):
    return bytes(sample.tokens.tolist()).decode(errors="ignore")


def train_on(*texts, parent=None):
    pieces, record = split_corpus(corpus_of(*texts), parent or {})
    return "".join(pieces), json.loads(json.dumps(record))


def overlapping(samples, text, run=24):
    """The samples that share a run of letters with the text, found by plain search."""
    known = "".join(text.split())
    runs = {known[at : at + run] for at in range(len(known))}
    squeezed = {sample: "".join(text_of(sample).split()) for sample in samples}
    return [s for s, own in squeezed.items() if any(own[at : at + run] in runs for at in range(len(own) - run + 1))]


def test_short_documents_are_counted_and_never_scored():
    corpus = corpus_of("a" * 10, BOOKS[0][:90], "c" + BOOKS[1].replace("é", "e")[:999])
    samples, report = held_out_samples(corpus, as_bytes, 64, 4)
    assert [sample.document for sample in samples] == ["doc1", "doc2", "doc2", "doc2"]
    assert report == "4 x 64 tokens. Documents: 2 used, 1 too short. Used: doc1, doc2."
    assert "holds no more" in held_out_samples(corpus, as_bytes, 600, 2)[1]
    with pytest.raises(UsageError, match=r"has 1,000.*--pack"):
        draw(corpus, span=2048)


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=5), st.integers(8, 700), st.integers(1, 9))
def test_samples_are_those_of_whole_documents(bundled, sizes, span, count):
    texts = [BOOKS[index][:size] for index, size in enumerate([*sizes, 4000])]
    whole = [bundled.encode(text) for text in texts]
    spans = [ids[i * span : (i + 1) * span] for i in range(count) for ids in whole if len(ids) >= (i + 1) * span]
    samples, _ = held_out_samples(corpus_of(*texts), bundled.encode, span, count)
    assert [sample.tokens.tolist() for sample in samples] == spans[:count]


@pytest.mark.parametrize("trained", [False, True])
def test_an_endless_corpus_is_read_only_as_far_as_needed(trained):
    def documents():
        return (Document(f"doc{n}", lambda n=n: (prose(f"{n} {piece}") for piece in count())) for n in count())

    samples = draw(Corpus("endless", documents), [train_on(*BOOKS)[1]] if trained else [], 5000, 3)
    assert [sample.tokens.tolist() for sample in samples] == [as_bytes(prose(f"{n} 0"))[:5000] for n in range(3)]


def test_copies_and_identical_spans_are_one_sample():
    book = BOOKS[0]
    copies = corpus_of(*[book] * 4, "A title\n" + book, textwrap.fill(book, 50))
    samples, report = held_out_samples(copies, as_bytes, 5000, 6)
    assert len(samples) == 1 and "1 used, 0 too short, 5 left out as copies" in report
    assert {sample.document for sample in draw(copies)} == {"doc0"}
    assert len(draw(corpus_of("ab" * 99_999))) == 1


def test_documents_that_share_a_header_are_distinct():
    samples = draw(corpus_of(*(HEADER + f"Book {n} goes on. " * 99 for n in range(12))), count=12)
    assert len({sample.document for sample in samples}) == len({sample.hash for sample in samples}) == 12


def test_a_larger_count_goes_on_from_the_last_and_keeps_nothing_alive():
    class Model:
        calls = 0

        def encode(self, text):
            self.calls += 1
            return as_bytes(text)

    model, corpus = Model(), corpus_of(*BOOKS)
    rounds = [held_out_samples(corpus, model.encode, 500, size, [{}])[0] for size in (3, 6, 12, 3)]
    assert model.calls == 12
    expected = [sample.hash for sample in draw(corpus_of(*BOOKS), count=12)]
    assert [[sample.hash for sample in each] for each in rounds] == [expected[:size] for size in (3, 6, 12, 3)]
    assert held_out_samples(corpus, lambda text: as_bytes(text.upper()), 500, 1)[0][0].hash != expected[0]
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


def test_no_file_stays_open_between_samples():
    Path("books").mkdir()
    for number in range(30):
        Path("books", f"{number}").write_text(prose(f"other {number}") + BOOKS[1] + prose(number + 99, 70_000), "utf-8")
    corpus, before = open_corpus("books"), psutil.Process().num_fds()
    assert len(draw(corpus, [train_on(*BOOKS)[1]], count=60)) == 60
    assert psutil.Process().num_fds() <= before + 1


def test_packing_joins_short_documents_once_each_and_leaves_long_ones():
    notes = [prose(number, 98).replace("é", "e") for number in range(100, 112)]
    samples = draw(corpus_of(*notes[:2], notes[0], BOOKS[0][:600], *notes[2:], pack=True))
    assert [sample.document for sample in samples] == ["doc3", "doc0 to doc6", "doc7 to doc11"]
    assert [text_of(sample) for sample in samples[1:]] == ["\n\n".join([*notes[n : n + 5], ""]) for n in (0, 5)]
    with pytest.raises(UsageError, match="Even packed together, the 12 documents have 1,200 tokens"):
        draw(corpus_of(*notes, pack=True), span=2000)


@pytest.mark.parametrize("size", [40, 300])
def test_packs_hold_no_trained_or_searched_document(size):
    notes = [prose(number, size) for number in range(100, 900)]
    text, record = train_on(*notes)
    samples = draw(corpus_of(*notes, pack=True), [record])
    assert len(samples) >= 7 and not overlapping(samples, text)
    splits = draw_splits(corpus_of(*notes, pack=True), as_bytes, 500, 6)
    samples = draw(corpus_of(*reversed(notes), pack=True), [splits.record])
    assert len(samples) >= 7 and not overlapping(samples, "".join(map(text_of, splits.train + splits.validation)))


SWEPT = {
    "the same": BOOKS,
    "joined": ["\n".join(BOOKS)],
    "joined in reverse": ["\n".join(reversed(BOOKS))],
    "titled": [f"Title {number}\n{book}" for number, book in enumerate(BOOKS)],
    "wrapped": [textwrap.fill(book, 40).replace("\n", "\r\n") for book in BOOKS],
    "chapters": [book[at : at + 1500] for book in BOOKS for at in range(0, 6000, 1500)],
    "edited": ["~".join(book[at : at + 700] for at in range(0, 6000, 700)) for book in BOOKS],
    "with a header and a licence": [HEADER + book + LICENCE for book in BOOKS],
}


@pytest.mark.parametrize("swept", SWEPT)
@pytest.mark.parametrize("trained", ["the same", "joined", "chapters", "with a header and a licence"])
def test_trained_text_is_found_wherever_it_lies_and_the_rest_is_used(trained, swept):
    text, record = train_on(*SWEPT[trained])
    samples, report = held_out_samples(corpus_of(*SWEPT[swept]), as_bytes, 500, 999, [record])
    assert len(samples) >= 10 and not overlapping(samples, text)
    assert "trained or searched on is left out" in report


@given(
    st.lists(st.tuples(st.booleans(), st.integers(700, 3000)), min_size=1, max_size=8),
    st.integers(50, 600),
    st.integers(100, 9000),
    st.sampled_from([99, 999]),
)
def test_any_mixture_gives_its_unseen_text_and_no_other(parts, span, piece, budget):
    record = {"fingerprints": {"windows": fingerprints.fingerprint(BOOKS[:4], budget)}}
    texts = [(BOOKS[n % 4] if seen else prose(99 + n))[n * 300 :][:size] for n, (seen, size) in enumerate(parts)]
    samples = draw(corpus_of("".join(texts) + BOOKS[11], piece=piece), [record], span)
    assert not overlapping(samples, "".join(BOOKS[:4]))
    fresh = [size for seen, size in [*parts, (False, 6000)] if not seen]
    assert len(samples) * span >= sum(size - span - 700 for size in fresh)


def test_twelve_books_that_share_a_header_are_twelve_documents():
    books = [HEADER + book for book in BOOKS]
    text, record = train_on(*books)
    assert text == "".join(books[1:8] + books[9:])
    assert [sample.document for sample in draw(corpus_of(*books), [record], 5000)] == ["doc0", "doc8"]


def test_a_notice_that_recurs_within_documents_does_not_break_long_spans():
    books = ["".join(LICENCE[:700] + prose(f"{book} {file}", 4000) for file in range(9)) for book in range(3)]
    assert [sample.document for sample in draw(corpus_of(*books), [train_on(*books)[1]], 32_768)] == ["doc0"]


@pytest.mark.parametrize("size", [6000, 80_000])
def test_a_file_that_is_appended_to_and_trained_on_again(size):
    short, long = prose("file", size), prose("file", 2 * size)
    _, first = train_on(short)
    text, second = train_on(long, parent=first)
    _, third = train_on(short, parent=second)
    for records in ([second], [third], [second, first], [first, second]):
        samples = draw(corpus_of(long), records)
        assert text_of(samples[0])[:99] == long[len(text) :][:99]
    assert max(third["trained_on"].values()) == len(text) == 2 * size * 7 // 8


def test_copies_of_one_file_keep_its_end_back():
    text, record = train_on(*[BOOKS[0]] * 6)
    assert text == BOOKS[0][:5250] and len(draw(corpus_of(BOOKS[0]), [record])) == 1


def test_the_held_out_ends_of_two_copies_are_one_document():
    book = prose("book", 60_000)
    assert {sample.document for sample in draw(corpus_of(book, "Title\n" + book), [train_on(book)[1]])} == {"doc0"}


def test_nothing_left_is_said_so():
    for text in (BOOKS[1], "Title\n" + BOOKS[1]):
        with pytest.raises(UsageError, match="was not trained or searched on"):
            draw(corpus_of(text), [train_on(*BOOKS)[1]])


def test_the_record_stays_small_and_still_finds_the_text(monkeypatch):
    monkeypatch.setattr(held_out, "TRAINING_FINGERPRINTS", 100)
    text, record = train_on(*BOOKS)
    assert len(json.dumps(record)) < 1000
    samples = draw(corpus_of("".join(BOOKS)), [record])
    assert samples and not overlapping(samples, text)


def test_stored_fingerprints_keep_their_meaning():
    state = 0
    for at in range(0, 64, 8):
        state = (state ^ int.from_bytes((b"abcd" + bytes(60))[at : at + 8], "little")) * 0x9E3779B97F4A7C15 % 2**64
        state ^= state >> 32
    assert fingerprints.window_hashes("A b\r\ncd").tolist() == [state >> 16]
    assert fingerprints.fingerprint(["A b\r\ncd"], 1) == {"128": "iCsOsg8I"}


def test_records_of_release_0_2_still_protect_their_documents():
    first, second, third, fourth = (hashlib.sha256(book[:4096].encode()).hexdigest()[:16] for book in BOOKS[:4])
    old = {"trained_on": {first: -1, second: 3000}}
    records = [old, {}, {"trained_on": {first: 9, second: 9}}, {"searched_on": {third: 0, fourth: 600}}]
    samples = draw(corpus_of(*BOOKS[:4]), records)
    assert [sample.document for sample in samples] == ["doc1", "doc3"] + ["doc1"] * 5
    assert samples[0].tokens.tolist() == as_bytes(BOOKS[1][3000:])[:500]
    assert train_on(*BOOKS[4:], parent=old)[1]["trained_on"] == old["trained_on"]


@pytest.mark.parametrize(
    "record",
    [
        {"trained_on": [1]},
        {"searched_on": {"a": "b"}},
        {"fingerprints": 3},
        {"fingerprints": {"windows": {"128": "abc"}}},
        {"fingerprints": {"windows": {"0": ""}}},
    ],
)
def test_a_damaged_record_is_refused(record):
    with pytest.raises(UsageError, match="is damaged"):
        draw(corpus_of(*BOOKS), [record])


@pytest.mark.parametrize("searched", ["titled copies", "with a header and a licence", "joined", "both"])
def test_a_searchs_test_set_shares_no_text_with_the_others(searched):
    texts = SWEPT | {"titled copies": BOOKS + SWEPT["titled"], "both": SWEPT["joined in reverse"] + BOOKS}
    splits = draw_splits(corpus_of(*texts[searched]), as_bytes, 500, 6)
    read = "".join(map(text_of, splits.train + splits.validation))
    later = draw(corpus_of(*texts[searched]), [json.loads(json.dumps(splits.record))])
    assert [sample.hash for sample in later[:6]] == [sample.hash for sample in splits.test] and len(splits.test) == 6
    assert not overlapping(later + draw(corpus_of(*SWEPT["wrapped"]), [splits.record]), read)
    assert not {sample.hash for sample in splits.train} & {sample.hash for sample in splits.validation}


def test_release_0_2s_search_and_training_read_the_same_text(bundled):
    corpus = open_corpus(write_books(Path("books"), 6))
    splits = draw_splits(corpus, bundled.encode, 512, 2, [bundled.training])
    hashes = [sample.hash[:8] for sample in (splits.train[0], splits.validation[-1], *splits.test)]
    assert hashes == ["9c9f4edd", "b491cb4c", "1464ec40", "ab16cc9b"]
    assert splits.record["searched_on"] == dict.fromkeys(
        ["d73ae4bb1ae2f42f", "73b99b208288aca8", "6965e46c39d68391", "1609d5cd4052e8ec"], 0
    )
    assert hashlib.sha256("".join(split_corpus(corpus, {})[0]).encode()).hexdigest().startswith("8fe2be9b14bb0448")


def test_the_default_corpus_keeps_its_held_out_packages_apart():
    corpus = open_corpus(None)
    assert tuple(sample.document for sample in draw(corpus, count=8)) == sources.HELD_OUT
    kept = {piece for each in corpus.documents() if each.name in sources.HELD_OUT for piece in each.pieces()}
    assert not {piece for piece in split_corpus(corpus, {})[0] if len(piece) > 200} & kept


def test_the_bundled_models_training_text_is_found_under_its_own_path(bundled):
    sympy = Path(pytest.importorskip("sympy").__file__).parent
    corpus = open_corpus([sympy / "core" / "basic.py", sympy / "sets" / "fancysets.py"])
    assert draw(corpus, span=4000, count=1)[0].document == "basic.py"
    for record in (bundled.training, train_on(*BOOKS, parent=bundled.training)[1], {"searched_on": {}}):
        assert {sample.document for sample in draw(corpus, [record], 4000)} == {"fancysets.py"}


def test_a_sweep_of_books_avoids_the_joined_file_that_its_model_was_trained_on(capsys):
    Path("all.txt").write_text("".join(BOOKS), "cp1252")
    folder = ropebench.train(**TINY | {"steps": 1}, corpus="all.txt", encoding="cp1252")
    Path("books").mkdir()
    for number, book in enumerate(BOOKS):
        Path("books", f"{number:02}.txt").write_text(book, "utf-8")
    ropebench.sweep(model=folder, corpus="books", methods="yarn", lengths=64, tasks="text", samples=3, device="cpu")
    assert "Used: 10.txt, 11.txt." in capsys.readouterr().err


def test_training_can_take_only_a_part_of_an_endless_corpus():
    def documents():
        return (Document(f"doc{n}", lambda n=n: (prose(f"{n} {piece}") for piece in count())) for n in count())

    pieces, record = split_corpus(Corpus("endless", documents), {}, held_out_every=2, enough=8000)
    assert pieces == [prose(f"{n} 0")[:1000] for n in range(1, 16, 2)]
    assert not overlapping(draw(Corpus("endless", documents), [record], count=20), "".join(pieces))
    for enough, taken in ((1000, 1000), (9000, 3000)):
        pieces, record = split_corpus(corpus_of(BOOKS[0]), {}, held_out_every=2, enough=enough)
        assert pieces == [BOOKS[0][:taken]] and list(record["trained_on"].values()) == [taken]
