"""What earlier releases wrote and documented. tests/released/ holds their files, which are never written again.

They are those of 0.2.0 (670517d), except for format-2-search, which is of 0.3.0 (89250a0).
"""

import json
import math
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT, write_books

import ropebench
from ropebench import Encoding
from ropebench.results.records import load_run
from ropebench.results.summary import summarise

RELEASED = ROOT / "tests" / "released"
SWEEP = {"methods": "yarn", "lengths": "512,1k", "trained_length": 512, "samples": 3, "device": "cpu"}
SEARCH = {"length": 512, "trained_length": 256, "samples": 2, "start": "yarn", "factors": 2, "budget": 24}


def copy(name):
    return Path(shutil.copytree(RELEASED / name, name))


def assert_same_values(table, name, **tolerance):
    index = ["setting", "length", "metric"]
    old = pd.read_csv(RELEASED / name / "summary.csv").set_index(index)[["factor", "value", "samples", "status"]]
    pd.testing.assert_frame_equal(
        table.set_index(index).loc[old.index, old.columns], old, check_dtype=False, **tolerance
    )


def test_the_manuals_python_examples_run(capsys):
    exec((RELEASED / "python_examples.txt").read_text(), {})
    assert "vllm serve" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["sweep", "search", "checkpoint-sweep", "format-2-search"])
def test_a_run_folder_opens_with_the_same_values(name):
    assert_same_values(summarise(load_run(copy(name))), name)
    assert Path(name, "report.html") in ropebench.plot(name)
    assert_same_values(pd.read_csv(Path(name, "summary.csv")), name)
    assert len(pd.read_csv(Path(name, "verdict.csv"))) == len(load_run(Path(name)).cells)


def test_its_sweep_is_repeated_with_no_pass_and_then_extended(passes):
    assert_same_values(ropebench.sweep(**SWEEP, out=copy("sweep")), "sweep")
    assert passes == []
    extended = ropebench.sweep(**SWEEP | {"methods": "ntk"}, out="sweep")
    assert_same_values(extended, "sweep")
    assert len(passes) == 3 * 3 and "ntk" in set(extended.setting)


def test_its_folder_is_found_and_extended_under_its_own_targets_and_needles(passes):
    """0.2.0 scored 512 tokens and 8 needles at 2k, and named the folder after its settings."""
    folder = Path(shutil.copytree(RELEASED / "default-name", "results"))
    (name,) = (path.name for path in folder.iterdir())
    table = ropebench.sweep(methods="none", lengths="2k", samples=2, device="cpu")
    assert Path(table.attrs["folder"]).name == name and len(passes) == 2 and set(table.samples) == {2}
    assert (load_run(folder / name).header.settings.targets, load_run(folder / name).header.settings.needles) == (
        512,
        8,
    )


def test_its_passkeys_are_kept_apart_when_the_task_runs_again():
    table = ropebench.sweep(**SWEEP, tasks="passkey", out=copy("sweep"))
    assert {"passkey", "passkey_nll"} < set(table.metric)
    old = table[~table.metric.isin(["passkey", "passkey_nll"])]
    assert_same_values(old.assign(metric=old.metric.str.replace("passkey-0.2", "passkey")), "sweep")


def test_its_search_is_repeated_with_the_same_table_and_exports(passes):
    write_books(Path("books"), 6)
    result = ropebench.search(**SEARCH, corpus="books", device="cpu", out=copy("search"))
    old, new = (json.loads(path.read_text()) for path in (RELEASED / "search" / "best.json", result.table))
    assert new["long_factor"] == pytest.approx(old["long_factor"], rel=1e-3)
    assert new.keys() == old.keys()
    # Format 1's journal holds only hashes of unrounded frequencies, whose last bits differ between processors.
    run = load_run(RELEASED / "search")
    frequencies = tuple(run.header.models["bundled"].geometry.frequencies)
    assert (passes == []) == (frequencies == run.cells["bundled", "none", 256].encoding.frequencies)
    assert json.loads(ropebench.export(result.table, 512, "transformers").text)["rope_parameters"]["long_factor"]


def test_a_search_of_format_2_is_repeated_with_no_pass(passes):
    options = {"samples": 2, "start": "yarn", "factors": 2, "budget": 12, "device": "cpu"}
    table = ropebench.search(length=4352, out=copy("format-2-search"), **options).table
    assert passes == [] and table.read_bytes() == (RELEASED / "format-2-search" / "best.json").read_bytes()


def test_its_checkpoint_gives_the_same_values():
    options = {"methods": "yarn", "lengths": "64,128", "tasks": "text", "samples": 2, "device": "cpu"}
    table = ropebench.sweep(model=copy("checkpoint"), corpus=write_books(Path("books"), 6), **options)
    assert_same_values(table, "checkpoint-sweep", rtol=1e-4, atol=1e-5)


def test_a_key_does_not_depend_on_the_last_bit_of_a_frequency(passes, monkeypatch):
    """NumPy's powers differ in that bit between processors."""
    ropebench.sweep(**SWEEP, tasks="text", out="here")
    finish = Encoding.__post_init__

    def one_bit_off(encoding):
        finish(encoding)
        object.__setattr__(encoding, "frequencies", tuple(math.nextafter(x, 2) for x in encoding.frequencies))

    keys = [{key for cell in load_run(Path("here")).cells.values() for key, _ in cell.responses()}]
    monkeypatch.setattr(Encoding, "__post_init__", one_bit_off)
    ropebench.sweep(**SWEEP, tasks="text", out="there")
    assert {key for cell in load_run(Path("there")).cells.values() for key, _ in cell.responses()} == keys[0]
