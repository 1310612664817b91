"""Asks pip for PyTorch, so that the user's indexes, logins and constraints all apply."""

import json
import re
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from apex_channel.net.mirror import redact
from apex_channel.net.network import Network
from apex_channel.testing.runner import plain_variables
from apex_channel.util.errors import UnavailableError
from apex_channel.util.files import scratch_folder
from apex_channel.util.memo import Memo
from apex_channel.util.processes import run_logged
from apex_channel.util.versions import Version, minor_release, numbers

PIP = (sys.executable, "-m", "pip")
RELEASE = re.compile(r"[0-9]+(\.[0-9]+)+(\.post[0-9]+)?(\+[a-z0-9.]+)?")
UNREACHABLE = re.compile(r"Retry\(total=0|Could not fetch URL|401 Error")
# pip's cache would keep gigabytes that `clean` cannot free, and no sdist may run its code here.
FETCHING = ("--no-cache-dir", "--only-binary=:all:", "--progress-bar=off")
PIP_REMEDY = "Check the network, the disk, and the index and constraints in `pip config list`."


@dataclass(frozen=True)
class Torch:
    """One build of one release."""

    version: str  # 2.16.0, or 2.9.1+rocm6.3
    python: str  # The minor that it is installed for.
    index: str | None = None  # None for those that pip is configured with.

    @property
    def minor(self) -> str:
        return minor_release(self.version)

    @property
    def release(self) -> Version:
        return numbers(self.version.partition("+")[0])

    @property
    def flavour(self) -> str:
        """Empty on PyPI, whose builds are for CUDA."""
        return self.version.partition("+")[2]

    @property
    def arguments(self) -> list[str]:
        # With ==, 2.13.0 would also match 2.13.0+cpu.
        return [*_index_option(self.index), f"torch==={self.version}"]


class Pip:
    def __init__(self, network: Network, memo: Memo) -> None:
        self._memo, self._fresh = memo, Memo()
        self._variables = plain_variables() | network.variables()
        del self._variables["PYTHONNOUSERSITE"]  # The driver's own pip may be there.
        self._variables |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1"}
        # Everything goes into a venv that is not the running one.
        self._variables |= {"PIP_REQUIRE_VIRTUALENV": "0", "PIP_USER": "0"}

    def torches(
        self, pythons: Sequence[str], index: str | None, minors: Iterable[str]
    ) -> list[Torch]:
        """The releases that have a wheel for each of these Pythons on this machine.

        An earlier run's list is not trusted if it is empty or lacks one of `minors`, which may have
        been released since.
        """
        key = ["torches", self._settings, pythons, index]
        pairs = self._memo.get(key)
        if not pairs or not {minor_release(version) for version, _ in pairs}.issuperset(minors):
            pairs = self._fresh.recall(
                key, lambda: [[one, py] for py in pythons for one in self._list(py, index)]
            )
            self._memo.put(key, pairs)
        return [Torch(version, python, index) for version, python in pairs]

    def install(self, venv: Path, arguments: Iterable[str], log: Path) -> None:
        python = f"--python={venv / 'bin' / 'python'}"
        command = [*PIP, python, "install", "--no-compile", *FETCHING, *arguments]
        # /tmp is often too small for PyTorch.
        with scratch_folder(venv) as scratch:
            variables = self._variables | {"TMPDIR": str(scratch)}
            if status := run_logged(command, log, Path.cwd(), variables):
                raise UnavailableError(f"pip ended with status {status}. {PIP_REMEDY}")

    @cached_property
    def _settings(self) -> str:
        """They may hold a password, and only a hash of a key is stored."""
        return self._ask("config", "list").stdout

    def _list(self, python: str, index: str | None) -> list[str]:
        options = ["--json", "--only-binary=:all:", f"--python-version={python}"]
        answer = self._ask("index", "versions", *options, *_index_option(index), "torch")
        # pip passes over an index that it cannot reach, with only a warning.
        if not UNREACHABLE.search(answer.stdout + answer.stderr):
            if answer.returncode == 0:
                return list(filter(RELEASE.fullmatch, json.loads(answer.stdout)["versions"]))
            if "No matching distribution" in answer.stderr:
                return []
        said = redact("\n".join(answer.stderr.strip().splitlines()[-3:]))
        raise UnavailableError(f"pip cannot list the releases of torch. {PIP_REMEDY}\n{said}")

    def _ask(self, *arguments: str) -> "subprocess.CompletedProcess[str]":
        return subprocess.run(
            [*PIP, *arguments],
            env=self._variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )


def _index_option(index: str | None) -> list[str]:
    return [f"--index-url={index}"] if index else []
