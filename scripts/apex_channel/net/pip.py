"""Runs pip, so that the user's indexes, logins and constraints all apply."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.version import Version

from apex_channel.net.mirror import redact
from apex_channel.net.network import Network
from apex_channel.util.errors import UnavailableError
from apex_channel.util.files import scratch_folder
from apex_channel.util.memo import Memo
from apex_channel.util.processes import ask, plain_variables, run_logged

PIP = (sys.executable, "-m", "pip")
UNREACHABLE = re.compile(r"Retry\(total=0|Could not fetch URL|401 Error")
# pip's cache would keep gigabytes that `clean` cannot free, and no sdist may run its code here.
INSTALLING = ("--no-cache-dir", "--only-binary=:all:", "--progress-bar=off", "--no-compile")
PIP_REMEDY = "Check the network, the disk, and the index and constraints in `pip config list`."


@dataclass(frozen=True)
class Torch:
    """One build of one release."""

    version: Version  # 2.16.0, or 2.9.1+rocm6.3. PyPI's have no local part, and are for CUDA.
    python: str  # The minor that it is installed for.
    index: str | None = None  # None for those that pip is configured with.

    @property
    def minor(self) -> str:
        return f"{self.version.major}.{self.version.minor}"

    @property
    def arguments(self) -> list[str]:
        # With ==, 2.13.0 would also match 2.13.0+cpu.
        return [*_index_option(self.index), f"torch==={self.version}"]


class Pip:
    def __init__(self, network: Network, memo: Memo | None = None) -> None:
        self._memo, self._fresh = memo or Memo(), Memo()
        self._variables = plain_variables() | network.variables()
        del self._variables["PYTHONNOUSERSITE"]  # The driver's own pip may be there.
        self._variables |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1"}
        # Everything goes into an environment that is not the running one.
        self._variables |= {"PIP_REQUIRE_VIRTUALENV": "0", "PIP_USER": "0"}

    def torches(self, pythons: Sequence[str], index: str | None, minors: set[str]) -> list[Torch]:
        """The releases that have a wheel for each of these Pythons on this machine.

        An earlier run's list is not trusted if it is empty or lacks one of `minors`, which may have
        been released since.
        """
        key = ["torches", self._settings, pythons, index]
        known = [Torch(Version(one), python, index) for one, python in self._memo.get(key) or []]
        if known and minors <= {torch.minor for torch in known}:
            return known
        asked = ([one, python] for python in pythons for one in self._list(python, index))
        self._memo.put(key, pairs := self._fresh.recall(key, lambda: list(asked)))
        return [Torch(Version(one), python, index) for one, python in pairs]

    def install(self, prefix: Path, arguments: Iterable[str], log: Path | None) -> None:
        """By a conda environment's own pip, since the driver's does not run on every Python.

        A folder that does not hold a Python is filled as a --target.
        """
        prefix.mkdir(exist_ok=True)
        python, is_conda = prefix / "bin" / "python", (prefix / "conda-meta").is_dir()
        pip = [str(python), "-s", "-m", "pip"] if is_conda else [*PIP, f"--python={python}"]
        if not is_conda and not python.exists():
            pip, arguments = [*PIP], [f"--target={prefix}", *arguments]
        with scratch_folder(prefix) as scratch:  # /tmp is often too small for PyTorch.
            variables = self._variables | {"TMPDIR": str(scratch)}
            command = [*pip, "install", *INSTALLING, *arguments]
            if status := run_logged(command, log, Path.cwd(), variables):
                raise UnavailableError(f"pip ended with status {status}. {PIP_REMEDY}")

    @cached_property
    def _settings(self) -> str:
        """They may hold a password, and only a hash of a key is stored."""
        return ask([*PIP, "config", "list"], self._variables).stdout

    def _list(self, python: str, index: str | None) -> list[str]:
        command = [*PIP, "index", "versions", "--json", "--only-binary=:all:"]
        command += [f"--python-version={python}", *_index_option(index), "torch"]
        answer = ask(command, self._variables)
        # pip passes over an index that it cannot reach, with only a warning.
        if not UNREACHABLE.search(answer.stdout + answer.stderr):
            if answer.returncode == 0:
                versions = json.loads(answer.stdout)["versions"]
                return [one for one in versions if not Version(one).is_prerelease]
            if "No matching distribution" in answer.stderr:
                return []
        said = redact("\n".join(answer.stderr.strip().splitlines()[-3:]))
        raise UnavailableError(f"pip cannot list the releases of torch. {PIP_REMEDY}\n{said}")


def _index_option(index: str | None) -> list[str]:
    return [f"--index-url={index}"] if index else []
