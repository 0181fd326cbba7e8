import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

from ropebench.results.records import load_run
from ropebench.results.summary import summarise

ROOT = Path(__file__).parents[1]
RUNS = sorted(path.parent for path in (ROOT / "results" / "published").rglob("run.json"))


def test_the_python_examples_run(capsys):
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)), {})
    assert "vllm serve" in capsys.readouterr().out


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("folder", RUNS, ids=lambda folder: folder.name)
def test_published_runs_open_and_give_their_summaries(folder):
    pd.testing.assert_frame_equal(summarise(load_run(folder)), pd.read_csv(folder / "summary.csv"), check_dtype=False)


def test_the_published_default_run_is_what_this_code_would_compute(cli, passes):
    published = shutil.copytree(ROOT / "results" / "published" / "default", "run")
    if load_run(Path(published)).header["machines"][0]["versions"]["sympy"] != pytest.importorskip("sympy").__version__:
        pytest.skip("another SymPy gives other samples")
    assert cli("sweep", "--device", "cpu", "--lengths", "2k", "--span", "32k", "--out", published)[0] == 0
    assert passes == []
