"""Imports point one way, and a task is one class."""

import ast
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT, SMALL

import ropebench
from ropebench.tasks.catalog import TASKS

# Each may import those before it.
ORDER = [
    *("errors", "terminal", "files", "outputs", "options", "tables", "distributed"),
    *("rope", "kernels", "data", "results", "models", "tasks", "evaluation", "engines", "report"),
    *("factor_search", "training", "analysis", "kernel_bench", "plotting", "plugins", "cli"),
]
PACKAGE = ROOT / "ropebench"


@pytest.mark.parametrize("name", ORDER)
def test_a_package_imports_only_those_before_it(name):
    paths = list((PACKAGE / name).rglob("*.py")) or [PACKAGE / f"{name}.py"]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
    modules = [f"{n.module}.{alias.name}" for n in nodes if isinstance(n, ast.ImportFrom) for alias in n.names]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported = {module.split(".")[1] for module in modules if module.startswith("ropebench.")}
    assert imported - {"__version__"} <= set(ORDER[: ORDER.index(name) + 1])


def test_the_order_names_every_package_and_every_public_name_is_listed():
    assert {path.stem for path in PACKAGE.iterdir() if path.name[0] != "_" and path.suffix != ".typed"} == set(ORDER)
    assert all(getattr(ropebench, name) for name in dir(ropebench)) and "sweep" in dir(ropebench)


def test_a_task_with_its_own_metric_shows_in_the_table_the_plots_and_the_verdict(monkeypatch):
    class Stamina(ropebench.Task):
        def probe(self, sample, length):
            return ropebench.Probe(self.window(sample, length), [[length - 1]])

        def metrics(self):
            return [ropebench.Metric("stamina", "score", about="a number that falls with the length")]

        def score(self, sample, request, response):
            return {"stamina": (1024 / len(request.tokens), 1)}

    with monkeypatch.context() as patch:
        patch.setitem(TASKS, "stamina", Stamina)
        ropebench.sweep(**SMALL | {"samples": 3}, methods="none", tasks="text,stamina", out="run")
    ropebench.plot("run")  # Without the task's code.
    assert pd.read_csv("run/summary.csv").query("metric == 'stamina' and setting == 'none'").value.tolist() == [4, 2]
    assert all("stamina" in Path("run", name).read_text() for name in ("summary.md", "overview.svg", "report.html"))
    assert "Effective length: none 256;" in Path("run/summary.md").read_text()
