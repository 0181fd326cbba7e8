import re
from pathlib import Path

import pandas as pd
import pytest
import sympy

import ropebench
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


def test_a_published_cell_computed_again_has_its_keys_and_its_numbers():
    published = load_run(ROOT / "results" / "published" / "default")
    if published.header.machines[0].versions["sympy"] != sympy.__version__:
        pytest.skip("another SymPy gives other samples")
    protocol = {"targets": published.header.settings.targets, "needles": published.header.settings.needles}
    ropebench.sweep(methods="yarn", lengths="4k", span="32k", samples=2, **protocol, device="cpu", out="run")
    old, new = (run.cells["bundled", "yarn", 4096] for run in (published, load_run(Path("run"))))
    assert new.results.keys() == old.results.keys()
    for task, results in new.results.items():
        for result, expected in zip(results, old.results[task], strict=False):
            assert result.response.loss == pytest.approx(expected.response.loss, rel=1e-3, abs=1e-3)
            assert result.response.hits == pytest.approx(expected.response.hits, abs=1)
