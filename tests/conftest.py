import os

import pytest
import torch
from hypothesis import settings

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def _with_a_cache_of_its_own(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process, and return (status, stdout, stderr)."""
    from ropebench.cli import main

    def run(*words):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["ropebench", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def backend():
    from helpers import load_model

    return load_model(None, torch.device("cpu"), torch.float32)


@pytest.fixture(scope="session")
def bundled(backend):
    return backend.model


@pytest.fixture
def passes(monkeypatch):
    """A list that gains the input's length at each forward pass of a sweep."""
    from ropebench.models.local import LocalBackend

    lengths, score = [], LocalBackend.score
    monkeypatch.setattr(LocalBackend, "score", lambda self, *args: lengths.append(len(args[0])) or score(self, *args))
    return lengths
