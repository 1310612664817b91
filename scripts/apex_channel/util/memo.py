"""Remembers JSON values on disk, by a hash of everything that they depend on."""

import hashlib
import json
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from apex_channel.util.files import OWNER_ONLY, replacing

FORMAT = 1


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class Memo:
    """An entry that is old, damaged or of another format counts as absent.

    With no folder, the values last as long as the object. Safe to use from several threads.
    """

    def __init__(self, folder: Path | None = None, max_age: float = math.inf) -> None:
        self._folder = folder
        self._max_age = max_age
        self._values: dict[str, Any] = {}
        self._locks: dict[str, threading.Lock] = {}

    def get(self, key: object) -> Any:
        """The value, or None."""
        name = fingerprint(key)
        if name not in self._values and self._folder:
            with suppress(OSError, ValueError, KeyError, TypeError):
                entry = json.loads((self._folder / f"{name}.json").read_bytes())
                if entry["format"] == FORMAT and 0 <= time.time() - entry["time"] < self._max_age:
                    self._values[name] = entry["value"]
        return self._values.get(name)

    def put(self, key: object, value: object) -> None:
        name = fingerprint(key)
        self._values[name] = value
        if self._folder:
            entry = {"format": FORMAT, "time": time.time(), "value": value}
            # A folder that cannot be written costs time, and nothing else.
            with suppress(OSError), replacing(self._folder / f"{name}.json", OWNER_ONLY) as file:
                file.write(json.dumps(entry).encode())

    def recall(self, key: object, compute: Callable[[], object]) -> Any:
        """The value, which is computed if absent: once, however many threads ask."""
        with self._locks.setdefault(fingerprint(key), threading.Lock()):
            if self.get(key) is None:
                self.put(key, compute())
            return self.get(key)
