"""Every evaluation of a search, by a hash of its inputs.

The strategies are deterministic, so resuming is running again: all that was done before is answered from here.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ropebench.errors import UsageError
from ropebench.files import digest, read_json, write_json

JOURNAL = "journal.json"
SECONDS_BETWEEN_SAVES = 2
# The file is written whole, so it is written less often as it grows.
SECONDS_PER_ENTRY = 1e-4


class EvalCache:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.path, self.settings = folder / JOURNAL, settings
        try:
            stored = read_json(self.path) if self.path.exists() else {"settings": settings, "entries": {}}
            changed = [key for key, value in settings.items() if digest(stored["settings"].get(key)) != digest(value)]
            self.entries = {key: (value, float(seconds)) for key, (value, seconds) in stored["entries"].items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{self.path} is damaged. Delete it to search from the start.") from error
        if changed:
            raise UsageError(f"{folder} holds a search with another {changed[0]}. Choose another --out.")
        self.save()

    def recall(self, inputs: object, compute: Callable[[], Any]) -> tuple[Any, float]:
        """The value, and the seconds that it took when it was computed."""
        if (key := digest(inputs)) not in self.entries:
            started = time.perf_counter()
            self.entries[key] = compute(), time.perf_counter() - started
            if time.monotonic() - self._saved >= SECONDS_BETWEEN_SAVES + SECONDS_PER_ENTRY * len(self.entries):
                self.save()
        return self.entries[key]

    def save(self) -> None:
        write_json(self.path, {"settings": self.settings, "entries": self.entries}, indent=None)
        self._saved = time.monotonic()
