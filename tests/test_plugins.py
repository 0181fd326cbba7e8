import sys
from pathlib import Path

import pytest

from ropebench import UsageError
from ropebench.plugins import load_plugin
from ropebench.rope.catalog import METHODS
from ropebench.tasks.catalog import TASKS, parse_tasks

PLUGIN = """from __future__ import annotations
import ropebench

@ropebench.register("tail")
class Tail(ropebench.Task):  # Résumé
    count: int = 4
    twice: bool = False

    def probe(self, sample, length):
        return ropebench.Probe(self.window(sample, length), [range(length - self.count, length)])
"""


@pytest.fixture(autouse=True)
def _restored(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    TASKS.pop("tail", None)
    METHODS.pop("slower", None)


METHOD = """import ropebench

@ropebench.register("slower")
class Slower(ropebench.Method):
    def scale(self, geometry, factor, length):
        return ropebench.Encoding(geometry.frequencies / factor)
"""


def test_generate_takes_a_plugin_and_a_file_in_any_encoding(cli):
    Path("mine.py").write_text(METHOD)
    Path("prompt.txt").write_text("# Résumé\ndef", "cp1252")
    mine = "--plugin mine.py --method slower --file prompt.txt --encoding cp1252".split()  # noqa: SIM905
    built_in = ["# Résumé\ndef", "--method", "linear"]
    ours, theirs = (cli("generate", *words, "--factor", 8, "--new-tokens", 8)[:2] for words in (mine, built_in))
    assert ours == theirs and ours[0] == 0


def test_a_task_from_a_file_takes_options_under_one_spelling(bundled, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("mine.py").write_text(PLUGIN, encoding="utf-8-sig", newline="\r\n")
    load_plugin("~/mine.py")
    specs = parse_tasks("tail:twice=TRUE:count=1k, needle, Tail:count=4, tail, text")
    assert [spec.name for spec in specs] == ["text", "needle", "tail:count=1024:twice=true", "tail"]
    changed, plain = (spec.build(bundled, 0, 1) for spec in specs[2:])
    assert (changed.count, changed.twice, plain.count) == (1024, True, 4)
    assert changed.metrics()[0].name != plain.metrics()[0].name == "tail_accuracy"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\nimport no_such_module", r"mine.py, line 2. ModuleNotFoundError"),
        ("def (", r"SyntaxError.*line 1"),
        ("raise SystemExit(0)", "line 1. SystemExit"),
        (PLUGIN.replace('"tail"', '"text"'), "line 4. The name text is built in"),
        (PLUGIN.replace('("tail")', ""), "cannot name a method or task"),
        (PLUGIN.replace("def probe", "def prob"), "must define probe"),
        (PLUGIN.replace("twice", "seed"), "has the field seed"),
    ],
    ids=range(7),
)
def test_a_faulty_plugin_is_named_with_its_line(source, message):
    Path("mine.py").write_text(source, encoding="utf-8")
    with pytest.raises(UsageError, match=message):
        load_plugin("mine.py")


@pytest.mark.parametrize(
    ("listed", "message"), [("", "at least one"), ("nedle", "Did you mean 'needle'"), ("text:seed=1", "no options")]
)
def test_a_mistaken_task_is_refused_with_no_model(listed, message):
    with pytest.raises(UsageError, match=message):
        parse_tasks(listed)
