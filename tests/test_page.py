"""report.html and the LaTeX tables, and names that could be taken for something other than text."""

import json
import os
import re
import shlex
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest
from helpers import SMALL, write_books

import ropebench
from ropebench import tables
from ropebench.models.configs import BUNDLED

NAME = "=<script>$x_$[red]\"'&"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    model, corpus = shutil.copytree(BUNDLED, folder / NAME), write_books(folder / f"{NAME}.txt", 8)
    ropebench.sweep(**SMALL | {"samples": 8}, model=model, corpus=corpus, out=folder / "run")
    ropebench.plot(folder / "run")
    return folder / "run"


def test_the_page_is_whole_and_stands_alone(run):
    page = Page(run / "report.html")
    text, sources = " ".join(page.text), [given["src"] for tag, given in page.tags if tag == "img"]
    assert all(part in text for part in ("Effective length", "vllm serve MODEL_DIR", "Protocol", "Provenance", "torch"))
    assert len(sources) == 6 and all(source.startswith("data:") for source in sources)
    assert not {"script", "link", "a", "iframe"} & {tag for tag, _ in page.tags}
    assert f"{NAME} on {NAME}.txt" in text and str(run.parent) not in text


def test_an_odd_name_stays_text_in_the_csv_the_commands_and_latex(run):
    assert set(pd.read_csv(run / "summary.csv").model) == {f"'{NAME}"}
    assert shlex.split(ropebench.export(run, 512, "vllm").text)[2] == str(run.parent / NAME)
    assert r"=\textless{}script\textgreater{}\$x\_\${[}red{]}" in (run / "summary.tex").read_text()


def test_latex_leaves_no_special_character_active():
    cell = "\\input{x} 5% #1 a&b ~ ^ _"
    (row,) = (
        line
        for line in tables.latex([tables.Section("t", [pd.DataFrame({"a": [cell], "b": [1]})])]).splitlines()
        if "input" in line
    )
    assert re.sub(r"\\[a-z]+\{\}|\\[&%$#_{}]", "", row) == r"inputx 5 1 ab    & 1 \\"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_it_at_phone_width_with_no_sideways_scrolling(run):
    # The frame gives an exact width, and its parent reads the result.
    script = """onload = () => { const page = frames[0].document; document.body.textContent = JSON.stringify({
        width: page.documentElement.scrollWidth, scripts: page.scripts.length,
        broken: [...page.images].filter(image => !image.naturalWidth).length }) }"""
    frame = '<iframe src="report.html" style="width: 375px; height: 700px; border: 0"></iframe>'
    (run / "phone.html").write_text(f"<body>{frame}<script>{script}</script>")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-sync"]
    flags += ["disable-component-update", "allow-file-access-from-files", "dump-dom", f"user-data-dir={Path.cwd()}"]
    flags += ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags), (run / "phone.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(re.search(r"<body>(.*)</body>", shown)[1])
    assert seen["width"] <= 375 and (seen["scripts"], seen["broken"]) == (0, 0)
