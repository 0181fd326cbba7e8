"""Corpora as people keep them give the clean text, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import tarfile
import zipfile
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ropebench import UsageError
from ropebench.data import folders, records
from ropebench.data.records import find_field
from ropebench.data.sources import open_corpus, read_records
from ropebench.data.text_files import read_text

TEXT = '“A café,” she said; it "costs" €3 — naïve\tof you.\nSecond line.\n' * 40
TEXTS = [TEXT, "short", "long, " * 30_000]
RECORDS = [{"id": number, "Text": text} for number, text in enumerate(TEXTS)]


def named(source, *options, **keywords):
    return {each.name: "".join(each.pieces()) for each in open_corpus(source, *options, **keywords).documents()}


def read(source, *options, **keywords):
    return list(named(source, *options, **keywords).values())


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue().encode()


def columnar(writer, rows=RECORDS):
    content, sink = pa.Table.from_pylist(rows), io.BytesIO()
    with writer(sink, content.schema) as file:
        file.write_table(content)
    return sink.getvalue()


def zipped(files):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return sink.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return sink.getvalue()


COMPRESSIONS = {
    "gz": lambda data: gzip.compress(data, mtime=0),
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}


def formats(rows):
    cells = [list(rows[0]), *(row.values() for row in rows)]
    return {
        "jsonl": lines(rows),
        "json": json.dumps(rows).encode(),
        "pretty.json": json.dumps(rows, indent=2).encode(),
        "jq.json": "\n".join(json.dumps(row, indent=2) for row in rows).encode(),
        "csv": table(cells),
        "semicolons.csv": table(cells, delimiter=";"),
        "quoted.csv": table(cells, quoting=csv.QUOTE_ALL),
        "tsv": table(cells, delimiter="\t"),
        "titled.csv": table([["Exported by me, today", ""], [], cells[0], ["", ""], *cells[1:], []]),
        "parquet": columnar(pq.ParquetWriter, rows),
        "feather": columnar(pa.ipc.new_file, rows),
        "arrow": columnar(pa.ipc.new_stream, rows),
    }


FORMATS = formats(RECORDS)


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_record_format_under_any_name_and_compression(suffix):
    write({f"a.{suffix}": FORMATS[suffix], "shard-00000": FORMATS[suffix], "a.TXT": FORMATS[suffix]})
    write({"shard-00000.gz": gzip.compress(FORMATS[suffix]), "a.zip": zipped({"inner": FORMATS[suffix]})})
    for path in Path().iterdir():
        assert read(path) == TEXTS, path
        assert [record[find_field(record, "body", "TEXT")] for _, record in read_records(path)] == TEXTS


@pytest.mark.parametrize("suffix", COMPRESSIONS)
def test_compression_is_told_by_content(suffix):
    compress = COMPRESSIONS[suffix]
    write({f"a.jsonl.{suffix}": compress(FORMATS["jsonl"]), "b": compress(TEXT.encode()), f"c.{suffix}": "plain"})
    write({"d": compress(b"two ") + compress(b"frames"), "e": compress(tarred({"x": b"1" * 20_000, "y": b"2"}))})
    assert read(".") == [*TEXTS, TEXT, "plain", "two frames", "1" * 20_000, "2"]
    write({"cut": compress(TEXT.encode())[:-12]})
    with pytest.raises(UsageError, match="Cannot read cut"):
        read("cut")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_byte_order_mark_and_any_line_ending(encoding, newline):
    texts = {"a.txt": TEXT, "b.JSONL": f"\n{lines(RECORDS[:1]).decode()}  \n", "c.csv": FORMATS["csv"].decode()}
    for name, text in texts.items():
        Path(name).write_text("\ufeff" + text.replace("\r", ""), encoding, newline=newline)
    assert read(".") == read(".", encoding="cp1252") == [TEXT, TEXT, *TEXTS]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("gbk", "天下大势，分久必合。\n"), ("cp1251", "Счастливые семьи.\n"), ("cp1252", TEXT), ("utf-16-le", TEXT)],  # noqa: RUF001
    ids=range(4),
)
def test_other_encodings_are_named_and_never_guessed(encoding, text):
    write({"books/a.txt": text.encode(encoding)})
    assert read("books", encoding=encoding) == [text] == ["".join(read_text("books/a.txt", encoding))]
    for source in ("books", "books/a.txt"):
        with pytest.raises(UsageError, match="--encoding"):
            read(source)


def test_an_encoding_never_garbles_the_utf8_files_of_a_folder():
    write({"a.txt": TEXT.encode("cp1252"), "b.txt": "ASCII", "c.txt": TEXT})
    with pytest.raises(UsageError, match=r"c\.txt is UTF-8, which --encoding cp1252 would garble"):
        read(".", encoding="cp1252")
    assert read(["a.txt", "b.txt"], encoding="cp1252") == [TEXT, "ASCII"] and read("c.txt", encoding="utf8") == [TEXT]


def test_one_stray_byte_is_shown_and_its_file_is_not_passed_over():
    write({"a.txt": "fine", "b.txt": TEXT.encode() * 99 + b"un caf\xe9 noir"})
    with pytest.raises(UsageError, match=r"b\.txt is not valid UTF-8: it has the byte 0xe9 after '.*un caf'"):
        read(".")


@pytest.mark.parametrize("encoding", ["klingon", "hex", "", "a\0"])
def test_an_unknown_encoding_is_refused_at_once(encoding):
    with pytest.raises(UsageError, match="is unknown"):
        open_corpus(None, encoding=encoding)


@given(st.lists(st.text(st.characters(codec="utf-8")), min_size=1), st.sampled_from([None, 1]), st.integers(1, 30))
def test_json_reads_back_wherever_its_window_is_cut(tmp_path_factory, texts, indent, window):
    path = tmp_path_factory.mktemp("json") / "a.json"
    path.write_text(json.dumps([{"n": -1.5e10, "ok": False, "text": text} for text in texts], indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "PIECE", window)
        assert read(path) == texts


def test_a_json_array_is_read_only_as_far_as_needed():
    write({"a.json": "[" + '{"text": "a"},' * 99_999 + "broken"})
    assert [each.name for each in islice(open_corpus("a.json").documents(), 2)] == ["a.json:1", "a.json:2"]


def test_records_are_named_by_their_lines():
    write({"a.jsonl": '\n{"text": "a"}\n\n\ufeff{"text": "b"}{"text": null}\n', "b": '["c", "d"]'})
    assert named(".") == {"a.jsonl:2": "a", "a.jsonl:4": "b", "a.jsonl:5": "", "b:1": "c", "b:2": "d"}
    assert next(read_records("a.jsonl")) == ("a.jsonl, line 2", {"text": "a"})


def test_chats():
    plain = {"messages": [{"role": "user", "content": "Hi?"}, {"role": "assistant", "content": "Yes."}]}
    share_gpt = {"conversations": [{"from": "human", "value": "Hi?"}, {"from": "gpt", "value": "Yes."}]}
    parts = [{"type": "image"}, {"type": "text", "text": "Hi?"}]
    mixed = {"Messages": [{"content": parts}, {"content": None, "tool_calls": []}, {"content": "Yes."}]}
    write({"a": lines([plain, share_gpt, mixed]), "b": columnar(pq.ParquetWriter, [plain])})
    write({"c.csv": table([["messages"], [json.dumps(plain["messages"])]])})
    assert read(".") == ["Hi?\n\nYes."] * 5
    write({"d": lines([{"chosen": plain["messages"]}])})
    assert read("d", "chosen") == ["Hi?\n\nYes."]


@pytest.mark.parametrize(
    "content",
    [
        'sep=;\nid;BODY\n1;"""Well"", said he, no"\n2;two\n',
        'id\tbody\n1\t"Well", said he, no\n2\ttwo\n',
        'body\n"""Well"", said he, no"\n\ntwo\n',
        'id, body, score\n1, """Well"", said he, no", 1\n2, two, 2\nTotal, , 3\n',
        'Body\n\n,id, body \n0,1,"""Well"", said he, no"\n,,\n,id, body \n1,2,two\n',
    ],
)
def test_tables_as_people_save_them(content):
    write({"a.csv": content})
    assert read("a.csv", "body") == ['"Well", said he, no', "two"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "{ A story that starts with a brace }\nand goes on.\n"),
        ("a", '{"text": "a"}\nThat is a record, and this is prose.\n'),
        ("a.txt", "[1] A footnote.\n[2] Another.\n"),
        ("a.toml", '["a b"]\nc = 1\n'),
        ("a.txt", "Well, text, then\nYes, quite, so\nNo, not, so\nOh, dear, me\n"),
        ("a.txt", "<Chapter One>\n" + TEXT),
        ("a.md", '<p align="center"><b>Title</b></p>\n\nProse.\n'),
        ("a.c", "#include <stdio.h>\nint f(int a,int b);\n"),
        ("a.py", 'PAGE = "<html><p>a</p></html>"\n'),
        ("a.txt", "PAR1 is a receptor. BZh9 is not.\n"),
    ],
)
def test_prose_and_code_stay_text(name, text):
    write({name: text})
    assert read(name) == [text]


NOTEBOOK = json.dumps({"cells": [{"source": ["a"]}], "nbformat": 4}, indent=1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n<!DOCTYPE HTML><title>a</title>", "markup"),
        ("<!-- saved -->\n<div><p>Some prose.</p></div>\n", "markup"),
        ("<book><p>" + "Prose. " * 999 + "</p></book>", "markup"),
        ('<?xml version="1.0"?>\n<a>b', "markup"),
        (r"{\rtf1\ansi Prose.}", "markup"),
        ("%PDF-1.4\n1 0 obj\n(Prose) Tj\n", "PDF"),
        (NOTEBOOK, "notebook"),
        (zipped({"[Content_Types].xml": b"<a/>", "notes": b"a"}), "office file"),
        (zipped({"mimetype": b"application/epub+zip"}), "e-book"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0", "binary"),
    ],
    ids=range(10),
)
@pytest.mark.parametrize("name", ["saved", "saved.txt"])
def test_markup_and_binary_files_are_refused_alone_and_named_among_others(capsys, name, content, message):
    write({name: content, "z.txt": "prose"})
    with pytest.raises(UsageError, match=message):
        read(name)
    assert read(".") == ["prose"]
    assert f"Left out: {name} is" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", "naïve café €".encode()[:-1], "cut short"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "line 3 is not valid JSON"),
        ("a", b'{"text": "a\n{"text": "b"}\n', "line 1 is not valid JSON"),
        ("a.jsonl", b'{"body": "a"}', "line 1 has no field 'text'. Choose one with --field: body"),
        ("a.jsonl", b'{"text": 3}', "holds int"),
        ("a.jsonl", b'{"text": [{"start": 3}]}', "holds list"),
        ("a.jsonl", b'{"text": ["split", "words"]}', "holds list"),
        ("a.jsonl", b"3", "not an object"),
        ("a.json", b'[{"text": "a"},', "no closing bracket"),
        ("a.jsonl", b'{"text":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deeply"),
        ("a", b'{"text":' * 100_000, "nested too deeply"),
        ("a.csv", b"id,body\n1,a\n", "no field 'text'. Choose one with --field: id, body"),
        ("a.dat", b"id,body\n1,a\n2,b\n", "no field 'text'"),
        ("a.csv", b"id,text\n1,a, b\n", "row 1 has 3 cells, and the header has 2"),
        ("a.csv", b'id,text\n1,"a\n', "Cannot read a.csv"),
        ("a.parquet", b"not parquet", "as Parquet"),
        ("a.parquet", FORMATS["parquet"][:-9], "as Parquet"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.zip", zipped({"a.pdf": b"%PDF-"}), "no file to read. a.zip/a.pdf is a PDF"),
    ],
    ids=range(20),
)
def test_bad_files(name, content, message):
    write({name: content})
    with pytest.raises(UsageError, match=message):
        read(name)


def test_limits(monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 100_000)
    nested = b"a"
    for _ in range(9):
        nested = gzip.compress(nested)
    write({"a.jsonl": FORMATS["jsonl"], "nested": nested})
    os.mkfifo("pipe")
    for name, message in {"a.jsonl": "line 3: a record has at most", "nested": "more than 8", "pipe": "once"}.items():
        with pytest.raises(UsageError, match=message):
            read(name)


FOLDER = {"b.md": b"3", "a/z.txt": b"2", "a/y.txt": b"1", "license.py": b"4", "notice-0001.txt": b"5"}
CLUTTER = {".x": b"no", "c.png": b"\x89PNG\0\0", "e": b"", "__MACOSX/a": b"no", "index.tsv": b"file\ttitle\nb.md\tB\n"}
CLUTTER |= dict.fromkeys(["README.md", "LICENSE", "a/Licence.txt", "LICENSE-MIT", "COPYING", "dataset_card.md"], b"no")
NAMED = {"a/y.txt": "1", "a/z.txt": "2", "b.md": "3", "license.py": "4", "notice-0001.txt": "5"}


def test_a_folder_is_read_in_path_order_and_what_is_left_out_is_named_once(capsys):
    write(FOLDER | CLUTTER)
    Path("a/loop").symlink_to(Path.cwd())
    corpus = open_corpus(".")
    for _ in range(2):
        assert [(each.name, each.opening(9)) for each in corpus.documents()] == list(NAMED.items())
    log = capsys.readouterr().err
    assert [log.count(f"Left out: {name}") for name in ("README.md", "c.png", "index.tsv")] == [1, 1, 1]
    assert read("README.md") == ["no"]


@pytest.mark.parametrize("archive", [zipped, tarred, lambda files: gzip.compress(tarred(files))])
def test_an_archive_reads_as_its_folder_does(archive):
    write({"books": archive(FOLDER | CLUTTER)})
    assert list(named("books").items()) == [(f"books/{name}", text) for name, text in NAMED.items()]


@pytest.mark.parametrize("suffix", ["gz", "zst"])
def test_large_members_of_a_tar_file_are_streamed(monkeypatch, suffix):
    monkeypatch.setattr(folders, "TAR_BATCH_BYTES", 1000)
    write({"a": COMPRESSIONS[suffix](tarred({"1": b"a", "2": FORMATS["jsonl"], "3": TEXT.encode()}))})
    assert read("a") == ["a", *TEXTS, TEXT]


@pytest.mark.parametrize("source", [".", "*", "**/*"])
def test_our_own_output_is_never_read(source):
    write({"a.txt": "1", "mine/summary.md": "2"})
    before = named(source)
    outputs = [".ropebench.json", "run.json cells/a.json", "training.json curve.csv", "decay.md decay.csv"]
    for number, names in enumerate([*outputs, "attention.md attention.csv", "kernels.json kernels.csv"]):
        write({f"results/{number}/{name}": "no" for name in [*names.split(), "summary.md"]})
    write({".ropebench.json": '{"files": ["notes.md"]}', "notes.md": "no", "summary.md": "no"})
    assert named(source) == before == {"a.txt": "1", "mine/summary.md": "2"}


def test_globs_the_home_folder_and_several_sources(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    write({"x/books/a.txt": "1", "x/books/b.md": "2", "y/books/a.txt": "3", "c[1].jsonl": '"4"'})
    assert named("~/*/books/*.txt") == {"x/books/a.txt": "1", "y/books/a.txt": "3"}
    assert named("x/**/*.md") == {"books/b.md": "2"}
    sources = ["x/books", Path("~/y/books"), "c[1].jsonl", "x/books"]
    assert named(sources) == {"books/a.txt": "1", "books/b.md": "2", "books (2)/a.txt": "3", "c[1].jsonl:1": "4"}
    assert open_corpus(sources).name == "books+books+c[1].jsonl"
    assert named(["x/books"]) == named("x/books") and open_corpus(["x/books"]).name == "books"
    assert open_corpus([]).is_default and open_corpus("sympy", pack=True).is_default
    with pytest.raises(UsageError, match="matches no text"):
        read("x/*.txt")


@pytest.mark.parametrize("source", ["books/missing.txt", "", "~nobody-at-all/a", "a" * 999, "a\0", "missing/*.txt"])
def test_a_mistyped_path_is_not_taken_for_a_data_set(source):
    with pytest.raises(UsageError, match="no such file"):
        open_corpus(source)


def test_data_sets():
    datasets = pytest.importorskip("datasets")
    test, train = (datasets.Dataset.from_dict({"body": rows}) for rows in ([TEXT, "b"], ["c"]))
    test.to_parquet("hub/test.parquet")
    train.to_parquet("hub/train.parquet")
    datasets.DatasetDict(train=train, test=test).save_to_disk("saved")
    for source in ("hf:hub", "saved"):
        assert named(source, "body") == {"test:1": TEXT, "test:2": "b"}
        with pytest.raises(UsageError, match=r"no field 'text'.*body"):
            read(source)
    assert read("hf:hub@train", "body") == ["c"]
    assert [record for _, record in read_records("saved/train")] == [{"body": "c"}]


@cache
def valid_files():
    files = list(formats([{"id": 1, "text": "a, b"}, {"id": 2, "text": "é\nc"}]).values())
    files += [zipped({"a": files[0], "é": b"b"}), tarred({"a": files[0]})[:1024], "text".encode("utf-16")]
    return files + [compress(files[0]) for compress in COMPRESSIONS.values()]


@st.composite
def damaged_files(draw):
    content = bytearray(draw(st.sampled_from(valid_files())))
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(content)))
        content[start : start + draw(st.sampled_from([0, 1, 1, 1, 9999]))] = draw(st.binary(max_size=1))
    return bytes(content)


JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["text", "messages", "content", "TEXT"]), inner),
)


@settings(max_examples=400)
@given(
    st.binary()
    | damaged_files()
    | JSON_VALUES.map(json.dumps).map(str.encode)
    | st.text('{}[]",;\t\r\n<>/text:').map(str.encode),
    st.sampled_from(["", ".txt", ".json", ".jsonl.gz", ".csv", ".tsv", ".parquet", ".zip", ".html"]),
    st.sampled_from([None, None, None, "gbk", "utf-16", "utf-7"]),
)
def test_any_bytes_under_any_name_give_text_or_one_message(tmp_path_factory, content, suffix, encoding):
    path = tmp_path_factory.getbasetemp() / f"any{suffix}"
    path.write_bytes(content)
    with suppress(UsageError):
        assert "".join(read(path, encoding=encoding)).encode() is not None
    with suppress(UsageError):
        assert all(isinstance(record, dict) for _, record in read_records(path, encoding))
