"""What the upstream channel can provide. Each question is put to the solver once."""

import re
from dataclasses import dataclass

from rattler import RepoDataRecord

from apex_channel.net.solver import Machine, Solver, Unsolvable
from apex_channel.util.memo import Memo
from apex_channel.util.platforms import NATIVE

PYTORCH = "pytorch"

# The download size of each package, by <name>-<version>-<build>.
Downloads = dict[str, int]
# The Python minors that are listed for each PyTorch minor and flavour.
Listing = dict[tuple[str, str], set[str]]


@dataclass(frozen=True)
class Solution:
    obstacle: str | None  # The solver's reason, where there is no solution.
    downloads: Downloads
    python: str | None  # The minor that the solver chose, if the environment has a Python.


class Upstream:
    def __init__(self, solver: Solver, memo: Memo) -> None:
        self.machine = solver.machine
        self._solver = solver
        self._memo = memo

    def solve(self, specs: list[str], machine: Machine, platform: str = NATIVE) -> Solution:
        if not specs:
            return Solution(None, {}, None)
        specs = sorted(set(specs))
        key = self._key("solve", specs, sorted(map(str, machine)), platform)
        return Solution(*self._memo.recall(key, lambda: self._solve(specs, machine, platform)))

    def pytorch_builds(self, platform: str) -> Listing:
        listing: Listing = {}
        key = self._key("list", platform)
        for minor, flavour, python in self._memo.recall(key, lambda: self._list(platform)):
            listing.setdefault((minor, flavour), set()).update([python] if python else [])
        return listing

    def _key(self, *question: object) -> object:
        return [[mirror.url for mirror in self._solver.network.mirrors], NATIVE, *question]

    def _solve(
        self, specs: list[str], machine: Machine, platform: str
    ) -> tuple[str | None, Downloads, str | None]:
        try:
            records = self._solver.solve(specs, machine, platform=platform)
        except Unsolvable as error:
            return str(error), {}, None
        return None, downloads_of(records), python_of(records)

    def _list(self, platform: str) -> list[tuple[str, str, str]]:
        found = set()
        for record in self._solver.records(PYTORCH, platform):
            if flavour := re.match(r"cpu|[a-z]+[0-9]+", record.build):
                tag = re.search(r"py([0-9])([0-9]+)", record.build)
                minor = _minor(record)
                found.add((minor, flavour[0], f"{tag[1]}.{tag[2]}" if tag else ""))
        return sorted(found)


def python_of(records: list[RepoDataRecord]) -> str | None:
    """The minor of an environment's Python, if it has one."""
    return next((_minor(one) for one in records if one.name.normalized == "python"), None)


def _minor(record: RepoDataRecord) -> str:
    return ".".join(map(str, record.version.as_major_minor() or ()))


def downloads_of(records: list[RepoDataRecord]) -> Downloads:
    return {f"{r.name.normalized}-{r.version}-{r.build}": r.size or 0 for r in records}
