"""Every command in the manual's code blocks, in its page's order, made small. test_ranks.py covers torchrun itself."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, random_model, write_books, write_text

SHORT = "--trained-length 256 --samples 1 --device cpu"
SMALLER = {
    "sweep --tasks": "--lengths 1k --trained-length 512 --samples 1 --device cpu",
    "sweep": f"--lengths 256,512 {SHORT}",
    "search": f"--length 512 --budget 10 --start yarn --factors 2 {SHORT}",
    "recommend": f"--length 512 {SHORT}",
    "decay --model": f"--length 512 {SHORT}",
    "export results/mine": "--length 512",
    "extend": f"--length 512 --steps 2 --methods yarn --tasks text {SHORT}",
    "export long": "--length 512",
    "train": "--length 256 --steps 2 --batch 1 --jobs 1 --corpus long-prompt.txt --device cpu",
    "generate": "--new-tokens 2",
    "kernel-bench": "--work rotation --lengths 64 --head-dims 64 --heads 4 --dtypes float32 --device cpu",
}
DOWNLOADS = r"EleutherAI/pythia-70m|HuggingFaceTB/SmolLM2-135M(-Instruct)?"


def overridden(command, options):
    for name in re.findall(r"--[\w-]+", options):
        command = re.sub(rf" {name} \S+", "", command)
    return shlex.split(f"{command} {options}")


def commands(page):
    blocks = "".join(
        re.findall(r"^```(?:sh)?\n(.*?)^```$|^```\w+\n.*?^```$", page.read_text(), re.DOTALL | re.MULTILINE)
    )
    found = re.findall(r"(?:^|-m )ropebench (.*?) *(?:#.*)?$", blocks, re.MULTILINE)
    return [command for command in found if not re.search(r"--url|--to gguf", command)]  # See test_real_servers.py.


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if commands(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_run(page, cli, monkeypatch):
    monkeypatch.setattr("ropebench.kernel_bench.rotation_cases.compiled", lambda function: function)  # It is slow.
    random_model(Path("llama"), "llama", max_position_embeddings=256)
    write_books(Path("books"), 4)
    write_text(Path("long-prompt.txt"), 300)
    Path("questions.jsonl").write_text('{"question": "When?", "answer": "1821", "context": "In 1821."}\n')
    for command in commands(page):
        for published in re.findall(r"results/published/[\w-]+", command):
            shutil.copytree(ROOT / published, published, dirs_exist_ok=True)
        smaller = next((words for start, words in SMALLER.items() if command.startswith(start)), "")
        status, _, errors = cli(*overridden(re.sub(DOWNLOADS, "llama", command), smaller))
        assert status == 0, f"{command}\n{errors}"
