"""Keeps the unpacked upstream packages within a budget, and checks that the disk holds it."""

import math
import os
import shutil
import threading
from collections.abc import Sequence
from pathlib import Path

from apex_channel.net.solver import cache_turn
from apex_channel.plan.upstream import Downloads
from apex_channel.util.errors import UnavailableError
from apex_channel.util.files import disk_usage, display
from apex_channel.util.resources import GB

CACHE_VARIABLE = "RATTLER_CACHE_DIR"
BUDGET = 20 * GB
# Unpacked, a CUDA PyTorch environment is 2.5 times its download, and small ones up to 5 times.
EXPANSION = 3
# Build folders, and the files that an environment copies or writes instead of linking.
WORKING_SPACE = GB // 10
WORKING_SHARE = 0.25


class PackageCache:
    """rattler's cache. Only one that the driver owns is bounded: a user's is never trimmed."""

    def __init__(self, folder: Path, is_own: bool, budget: float = BUDGET) -> None:
        self._packages = folder / "pkgs"
        self._is_own = is_own
        self._budget = budget if is_own else math.inf
        self._expected: tuple[Downloads, Sequence[Downloads]] = {}, []
        self._sizes: dict[str, int] = {}
        self._lock = threading.Lock()

    def reserve(self, steps: Sequence[Downloads], scratch: Path) -> None:
        """Fits the budget to the free space. Raises if the steps cannot run even one by one."""
        if not steps:
            return
        self._packages.mkdir(parents=True, exist_ok=True)
        largest = max(map(_unpacked, steps))
        working = WORKING_SPACE + largest * WORKING_SHARE
        if self._is_own:
            for partial in filter(Path.is_dir, self._packages.glob(".*")):  # Of a killed run.
                shutil.rmtree(partial, ignore_errors=True)
            held = sum(self._measure().values())
            growth = max(0, largest - held)
            room = shutil.disk_usage(self._packages).free + held - working
            self._budget = min(self._budget, room)
        else:
            everything = {name: size for step in steps for name, size in step.items()}
            present = set(os.listdir(self._packages))
            growth = _unpacked({n: size for n, size in everything.items() if n not in present})
        if scratch.stat().st_dev == self._packages.stat().st_dev:
            _require(self._packages, growth + working)
        else:  # Environments are then copies.
            _require(self._packages, growth)
            _require(scratch, largest + working)

    def holds(self, downloads: Downloads) -> bool:
        return _unpacked(downloads) <= self._budget

    def expect(self, now: Downloads, later: Sequence[Downloads]) -> None:
        """Notes what the running steps need, and what the waiting ones will, in their order."""
        self._expected = now, later

    def make_room(self) -> None:
        """Evicts until the running steps fit: what no step needs, then what is needed last."""
        if not self._is_own or not self._packages.is_dir():
            return
        with self._lock:
            if self._excess() <= 0:
                return
            with cache_turn(self._packages.parent):  # Linked environments outlive an eviction.
                excess, sizes = self._excess(), self._measure()
                now, later = self._expected
                next_use = {n: at for at, step in reversed(list(enumerate(later))) for n in step}
                for name in sorted(
                    sizes.keys() - now.keys(),
                    key=lambda name: (next_use.get(name, math.inf), sizes[name]),
                    reverse=True,
                ):
                    if excess > 0 and name not in self._expected[0]:
                        excess -= sizes[name]
                        self._evict(name)

    def _excess(self) -> float:
        sizes = self._measure()
        missing = {name: size for name, size in self._expected[0].items() if name not in sizes}
        return sum(sizes.values()) + _unpacked(missing) - self._budget

    def _measure(self) -> dict[str, int]:
        names = [p.name for p in self._packages.iterdir() if p.is_dir() and p.name[0] != "."]
        self._sizes = {n: self._sizes.get(n) or disk_usage(self._packages / n) for n in names}
        return self._sizes

    def _evict(self, name: str) -> None:
        # Renamed first, so that an interrupt leaves no half of a package under its name.
        doomed = (self._packages / name).rename(self._packages / f".{name}.evicted")
        (self._packages / f"{name}.lock").unlink(missing_ok=True)
        shutil.rmtree(doomed, ignore_errors=True)


def _unpacked(downloads: Downloads) -> int:
    return sum(downloads.values()) * EXPANSION


def _require(folder: Path, needed: float) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise UnavailableError(
            f"too little disk: this run needs about {needed / GB:.1f} GB in {display(folder)}, "
            f"and {free / GB:.1f} GB are free. Free some (the command `clean` helps), choose "
            "fewer variants with --only, or give --output a folder on a larger disk."
        )
