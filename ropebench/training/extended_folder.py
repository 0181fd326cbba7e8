"""The folder that `extend` writes: an ordinary checkpoint, how it was trained, and the run that checked it."""

import shutil
from pathlib import Path
from typing import Any

from ropebench.errors import UsageError
from ropebench.files import check_writable, read_json, write_json
from ropebench.models.configs import CONFIG
from ropebench.results.training import TRAINING, write_curve
from ropebench.rope.config import RopeConfig
from ropebench.training.student import Student
from ropebench.training.trainer import SNAPSHOT

CHECK, DRAFT, TOKENIZER_CONFIG = "check", ".draft", "tokenizer_config.json"
# The key of training.json that names the original. Only `extend` writes it.
ORIGINAL = "extended_from"
# What goes over from the original's folder unchanged.
COPIED = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("chat_template.*", "additional_chat_templates/*.jinja", "LICENSE*", "NOTICE*"),
)


def check_ours(folder: Path) -> None:
    """Refuse a folder that holds anything, unless `extend` began it."""
    check_writable(folder)
    if any(not path.name.startswith(".") for path in folder.glob("*")) and ORIGINAL not in _record(folder):
        raise UsageError(f"{folder} holds files that `ropebench extend` did not write. Choose another --out.")


def trained_steps(folder: Path, record: dict[str, Any], steps_given: bool) -> int | None:
    """The steps of this very run, or None if it is unfinished. A folder that holds another run is refused."""
    stored, ours, finished = _record(folder), record["settings"], (folder / CONFIG).exists()
    theirs = stored.get("settings", ours)
    if finished:  # Then --minutes is only for the check, and the default steps do not matter.
        ours = ours | {"seconds": theirs.get("seconds"), "steps": (ours if steps_given else theirs).get("steps")}
    if differing := [key for key in ours if ours[key] != theirs.get(key)]:
        names = {"from": "model", "seconds": "minutes", "scaling": "engine", "text": "corpus"}
        raise UsageError(
            f"{folder} holds a model that was extended with other settings "
            f"({', '.join(names.get(key, key.replace('_', ' ')) for key in differing)}). Choose another --out."
        )
    return stored.get("steps") if finished else None


def _record(folder: Path) -> dict[str, Any]:
    return read_json(folder / TRAINING) if (folder / TRAINING).is_file() else {}


def finish(
    folder: Path, student: Student, rope: RopeConfig, original: Path, record: dict[str, Any], curve: list[list[float]]
) -> None:
    draft = folder / DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    student.save(draft, rope)
    for path in (path for pattern in COPIED for path in original.glob(pattern) if path.is_file()):
        copy = draft / path.relative_to(original)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    if (draft / TOKENIZER_CONFIG).exists():  # Otherwise `truncation=True` would still cut at the old length.
        write_json(
            draft / TOKENIZER_CONFIG, read_json(draft / TOKENIZER_CONFIG) | {"model_max_length": rope.claimed_length}
        )
    write_curve(folder, curve)
    write_json(folder / TRAINING, record)
    # The config goes last: a folder that has one is complete.
    for path in sorted(filter(Path.is_file, draft.rglob("*")), key=lambda path: path.name == CONFIG):
        target = folder / path.relative_to(draft)
        target.parent.mkdir(exist_ok=True)
        path.replace(target)
    shutil.rmtree(draft)
    (folder / SNAPSHOT).unlink(missing_ok=True)
