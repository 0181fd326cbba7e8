import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ropebench import UsageError
from ropebench.data import sources, text_files
from ropebench.data.document import Document
from ropebench.data.held_out import split_corpus, unseen
from ropebench.data.samples import draw_samples
from ropebench.data.sources import open_corpus

TEXT = "“A café,” she said, “costs €3 — naïve of you.”\nSecond line.\n" * 40


def read(source, field="text"):
    return ["".join(document.pieces()) for document in open_corpus(source, field).documents()]


def as_bytes(text):
    return list(text.encode())


def documents(*texts):
    return [Document(f"doc{index}", lambda text=text: [text]) for index, text in enumerate(texts)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_and_json_lines_as_people_save_them(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_text(TEXT, encoding, newline=newline)
    record = json.dumps({"Text": TEXT}, ensure_ascii=False)
    (tmp_path / "b.JSONL").write_text(f"\n{record}\n  \n{record}", encoding, newline=newline)
    (tmp_path / "c.jsonl.gz").write_bytes(gzip.compress((tmp_path / "b.JSONL").read_bytes()))
    assert read(tmp_path) == [TEXT] * 5


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1), st.integers(4, 40))
def test_any_utf8_reads_back_wherever_its_head_is_cut(tmp_path_factory, text, head):
    path = tmp_path_factory.mktemp("text") / "a.txt"
    path.write_text(text * 9, "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "HEAD_BYTES", head)
        assert read(path) == [text * 9]


def test_a_folder_is_read_in_path_order_without_hidden_or_binary_files(tmp_path):
    (tmp_path / "a").mkdir()
    for name, content in {
        "b.md": b"3",
        "a/z.txt": b"2",
        "a/y.txt": b"1",
        ".x": b"no",
        "c.png": b"\x89PNG\0\0",
        "e": b"",
    }.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert read(tmp_path) == ["1", "2", "3"]


def test_parquet_and_data_sets(tmp_path):
    datasets = pytest.importorskip("datasets")
    test, train = (datasets.Dataset.from_dict({"body": rows}) for rows in ([TEXT, "b"], ["c"]))
    test.to_parquet(tmp_path / "hub" / "test.parquet")
    train.to_parquet(tmp_path / "hub" / "train.parquet")
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "saved")
    for source in ("hub/test.parquet", "hf:hub", "saved"):
        assert read(source, "body") == [TEXT, "b"]
        with pytest.raises(UsageError, match=r"no field 'text'.*body"):
            read(source)
    assert read("hf:hub@train", "body") == ["c"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", bytes(range(256)), "is binary"),
        ("a.txt", b"a" * (1 << 21) + b"\xe9 ", "Save it as UTF-8"),
        ("a.txt", "naïve café €".encode()[:-1], "cut short"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"body": "a"}', "line 1 has no field 'text'. Choose one with --field: body"),
        ("a.jsonl", b'{"text": 3}', "holds int"),
        ("a.jsonl", b'["a"]', "not an object"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}')[:-9], "Cannot read"),
        ("a.parquet", b"not parquet", "as Parquet"),
    ],
    ids=range(10),
)
def test_bad_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read(name)


def test_a_mistyped_path_is_not_taken_for_a_data_set():
    with pytest.raises(UsageError, match="no such file"):
        read("books/missing.txt")


def test_short_documents_are_counted_and_never_scored():
    corpus = documents("a" * 10, "b" * 100, "c" * 1000)
    samples, report = draw_samples(corpus, as_bytes, 64, 4)
    assert [sample.document for sample in samples] == ["doc1", "doc2", "doc2", "doc2"]
    assert "2 used, 1 too short" in report
    assert "holds no more" in draw_samples(corpus, as_bytes, 600, 2)[1]
    with pytest.raises(UsageError, match="has 1,000"):
        draw_samples(corpus, as_bytes, 2048, 4)


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=5), st.integers(1, 700), st.integers(1, 9))
def test_samples_are_those_of_whole_documents(bundled, sizes, span, count):
    texts = [(TEXT * 2)[start : start + size] for start, size in enumerate([*sizes, 4000])]
    whole = [bundled.encode(text) for text in texts]
    spans = [ids[i * span : (i + 1) * span] for i in range(count) for ids in whole if len(ids) >= (i + 1) * span]
    samples, _ = draw_samples(documents(*texts), bundled.encode, span, count)
    assert [sample.tokens.tolist() for sample in samples] == spans[:count]


def test_an_endless_corpus_is_read_only_as_far_as_needed():
    from itertools import repeat

    samples, _ = draw_samples(repeat(Document("endless", lambda: repeat(TEXT))), as_bytes, 5000, 3)
    assert [bytes(sample.tokens.tolist()) for sample in samples] == [(TEXT * 3).encode()[:5000]] * 3


def test_the_default_corpus_keeps_its_held_out_packages_apart():
    corpus = open_corpus(None)
    trained, held_out = set(split_corpus(corpus, {})[0]), list(unseen(corpus, []))
    assert tuple(document.name for document in held_out) == sources.HELD_OUT
    assert not {piece for document in held_out for piece in document.pieces() if len(piece) > 200} & trained


@pytest.mark.parametrize("count", [1, 2, 10])
def test_a_users_corpus_is_split_by_content_not_by_name(tmp_path, count):
    texts = [" ".join(f"d{index}w{word}" for word in range(900)) for index in range(count)]
    for index, text in enumerate(texts):
        (tmp_path / f"{index}.txt").write_text(text)
    pieces, trained_on = split_corpus(open_corpus(tmp_path), {})
    (tmp_path / "0.txt").rename(tmp_path / "renamed.txt")
    held = ["".join(document.pieces()) for document in unseen(open_corpus(tmp_path), [{"trained_on": trained_on}])]
    assert held
    assert sum(map(len, pieces + held)) == sum(map(len, texts))
    assert not any(text[-50:] in "".join(pieces) for text in held)
