"""A command replaces only what it wrote for the same job, and options and paths mean what they say."""

import json
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import SMALL, SMALL_FLAGS, write_books, write_json
from hypothesis import given
from hypothesis import strategies as st

import ropebench
from ropebench import UsageError
from ropebench.models.configs import BUNDLED
from ropebench.options import parse_base, parse_factor, parse_lengths
from ropebench.rope.settings import parse_settings
from ropebench.tasks.catalog import parse_tasks

TEXT_ONLY = SMALL | {"methods": "none", "tasks": "text"}
SEARCH = {
    "length": 512,
    "trained_length": 256,
    "budget": 12,
    "samples": 1,
    "start": "yarn",
    "factors": 2,
    "device": "cpu",
}
DECAY = {"head_dim": 8, "trained_length": 64}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def assert_refused(work, folder, name):
    before = contents(folder)
    with pytest.raises(UsageError, match=name):
        work()
    assert contents(folder) == before


def mine(name):
    Path("x").mkdir(exist_ok=True)
    Path("x", name).write_text('{"mine": 1}')


@pytest.mark.parametrize("name", ["summary.csv", "summary.md", "verdict.csv", "run.json", "cells"])
def test_a_sweep_replaces_no_file_of_the_users(name, passes):
    mine(name)
    assert_refused(lambda: ropebench.sweep(**TEXT_ONLY, out="x"), "x", name)
    assert passes == []


@pytest.mark.parametrize("name", ["search.json", "search.png", "best.json", "journal.json", "recommend.json"])
def test_nor_does_a_search(name, passes):
    mine(name)
    assert_refused(lambda: ropebench.search(**SEARCH, out="x"), "x", name)
    assert passes == []


def test_nor_does_plot_whether_the_file_came_before_or_after():
    ropebench.sweep(**TEXT_ONLY, out="x")
    for name in ("report.html", "overview.png", "summary.tex"):
        mine(name)
        assert_refused(lambda: ropebench.plot("x"), "x", name)
        Path("x", name).unlink()
    written = ropebench.plot("x")
    Path("x/.ropebench.json").unlink()  # As `cp x/* y` leaves it behind.
    assert ropebench.plot("x") == written
    with Path("x/report.html").open("a") as page:
        page.write("My notes.")
    assert_refused(lambda: ropebench.plot("x"), "x", "report.html has been changed")


def test_decay_replaces_only_its_own_files_of_the_same_settings():
    mine("decay.md")
    assert_refused(lambda: ropebench.decay(**DECAY, out="x"), "x", "decay.md")
    for _ in range(2):
        ropebench.decay(**DECAY, out="y")
    assert_refused(lambda: ropebench.decay(**DECAY, methods="linear", out="y"), "y", "another job")
    ropebench.sweep(**TEXT_ONLY, out="y")
    assert_refused(lambda: ropebench.plot("y"), "y", "decay.png")


def test_a_tilde_is_the_home_folder(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "home"))
    assert cli("sweep", *SMALL_FLAGS, "--tasks=text", "--out=~/run")[0] == 0
    assert cli("decay", "--head-dim=8", "--trained-length=64", "--out=~/decay")[0] == 0
    assert cli("compare", "~/run", "yarn", "ntk")[0] == cli("export", "~/run", "--length=512", "--to=vllm")[0] == 0
    assert [path.name for path in Path().iterdir()] == ["home"]


def test_what_a_search_prints_runs_as_printed_and_its_folder_can_be_copied(cli, passes):
    shutil.copytree(BUNDLED, "my model")
    write_books(Path("my books"), 6)
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in SEARCH.items()]
    status, _, messages = cli("search", *flags, "--model", "my model", "--corpus", "my books", "--out", "a search")
    sweep, export = (line.partition("ropebench ")[2] for line in messages.splitlines()[-2:])
    assert status == 0 and cli(*shlex.split(export))[0] == 0
    status, table, _ = cli(*shlex.split(sweep), "--samples=1")
    assert status == 0 and "my model on my books" in table
    shutil.copytree("a search", "copy")
    passes.clear()
    table = ropebench.search(**SEARCH, model="my model", corpus="my books", out="copy").summary
    assert passes == [] and table.setting.nunique() == pd.read_csv("a search/summary.csv").setting.nunique()


def test_no_path_of_a_table_reaches_the_report_or_the_plots(tmp_path):
    table = write_json(tmp_path / "table.json", {"long_factor": [2] * 32})
    ropebench.sweep(**TEXT_ONLY | {"methods": f"longrope:file={table}"}, out="x")
    shown = [path.read_text() for path in ropebench.plot("x") if path.suffix in (".html", ".svg", ".tex")]
    assert any("file=table.json" in text for text in shown) and not any(tmp_path.name in text for text in shown)


def test_repeated_lists_add_up_and_other_repeated_options_are_refused(cli):
    first, second = write_books(Path("a"), 1), write_books(Path("b"), 2)
    repeated = ["--methods", "ntk", "--methods=linear", "--lengths=256", "--lengths", 512, "--bases=1e4", "--bases=1e5"]
    rest = ["--corpus", first, "--corpus", second, "--tasks=text", "--samples=2", "--samples=2", "--trained-length=256"]
    assert cli("sweep", *repeated, *rest, "--out=x")[0] == 0
    rows = pd.read_csv("x/summary.csv")
    assert [set(rows[name]) for name in ("method", "length", "base")] == [
        {"none", "crop", "ntk", "linear"},
        {256, 512},
        {1e4, 1e5},
    ]
    assert json.loads(Path("x/run.json").read_text())["settings"]["corpus"] == "a+b"
    status, _, message = cli("sweep", "--samples=2", "--samples=3")
    assert status == 2 and "--samples takes one value, but was given 2 and 3" in message


@pytest.mark.parametrize(
    ("text", "meant"),
    [("8,192", 8192), ("2k,32,768", 32768), ("4,096..16,384", 4096), ("100,000", 100000), ("1,048,576", 1048)],
)
def test_a_comma_between_thousands_is_asked_about(text, meant):
    with pytest.raises(UsageError, match=f"do you mean {meant}"):
        parse_lengths(text)


@pytest.mark.parametrize("text", ["256,512", "128,256,512", "64,128", "8, 192", "1024,2048", "384,768,1k"])
def test_a_comma_between_lengths_is_not(text):
    assert len(parse_lengths(text)) == text.count(",") + 1


PIECES = [*"0128.,:=-+ekKm_ #²٣", "..", "1e308", "1e-320", "nan", "inf", "auto", "yarn", "rerope", "longrope", "file"]
PIECES += ["beta_fast", "window", "logn", "true", "ruler", "tasks", "qa", "text", "9" * 30, "\0"]


@given(st.lists(st.sampled_from(PIECES), max_size=9).map("".join) | st.text(max_size=12))
@pytest.mark.parametrize(
    "parse",
    [
        parse_lengths,
        parse_tasks,
        lambda x: parse_base(x, "b"),
        lambda x: parse_factor(x, "f"),
        lambda x: parse_settings(x, None, "2"),
    ],
)
def test_any_option_gives_a_value_or_one_message(parse, text):
    try:
        assert parse(text) != []
    except UsageError as error:
        assert len(str(error)) > 10
