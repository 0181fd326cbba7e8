"""Every evaluation of a search, by a hash of its inputs.

The strategies are deterministic, so resuming is running again: all that was done before is answered from here.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ropebench.errors import UsageError
from ropebench.files import digest, read_record, record, rounded, write_json
from ropebench.results.records import JOURNAL

SECONDS_BETWEEN_SAVES = 2
# The file is written whole, so it is written less often as it grows.
SECONDS_PER_ENTRY = 1e-4


@record
class _Stored:
    settings: dict[str, Any]
    entries: dict[str, list[Any]]
    """For each key: the value, and the seconds that it took."""


def _read(folder: Path) -> _Stored | None:
    advice = "Delete it to search from the start, or choose another --out."
    return read_record(folder / JOURNAL, _Stored, advice) if (folder / JOURNAL).exists() else None


def stored_settings(folder: Path) -> dict[str, Any]:
    return stored.settings if (stored := _read(folder)) else {}


class EvalCache:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.path, self._stored, self._saved = (
            folder / JOURNAL,
            _read(folder) or _Stored(settings, {}),
            time.monotonic(),
        )
        for key, value in settings.items():
            if digest(self._stored.settings.get(key)) != digest(value):
                raise UsageError(f"{folder} holds a search with another {key}. Choose another --out.")

    def recall(self, inputs: object, compute: Callable[[], Any]) -> list[Any]:
        """The value, and the seconds that it took when it was computed."""
        entries, exact = self._stored.entries, digest(inputs)  # Format 1 did not round.
        if (key := exact if exact in entries else digest(rounded(inputs))) not in entries:
            started = time.perf_counter()
            entries[key] = [compute(), time.perf_counter() - started]
            if time.monotonic() - self._saved >= SECONDS_BETWEEN_SAVES + SECONDS_PER_ENTRY * len(entries):
                self.save()
        return entries[key]

    def save(self) -> None:
        write_json(self.path, self._stored, indent=None)
        self._saved = time.monotonic()
