"""Solving and installing, by py-rattler."""

import asyncio
from collections.abc import Iterable, Sequence
from pathlib import Path

import rattler
from rattler.exceptions import GatewayError, InstallerError, SolverError

from apex_channel.errors import UnavailableError

UPSTREAM_CHANNEL = "conda-forge"

Machine = list[rattler.GenericVirtualPackage]


class Unsolvable(UnavailableError):
    """The message is the solver's reason."""


def this_machine() -> Machine:
    """What conda would see here, with CONDA_OVERRIDE_CUDA and its like applied."""
    overrides = rattler.VirtualPackageOverrides.from_env()
    return [package.into_generic() for package in rattler.VirtualPackage.detect(overrides)]


def with_cuda_driver(machine: Machine, version: str | None) -> Machine:
    """The same machine with a driver for that CUDA version, or with none."""
    others = [package for package in machine if not package.name.normalized.startswith("__cuda")]
    if version is None:
        return others
    name = rattler.PackageName("__cuda")
    return [*others, rattler.GenericVirtualPackage(name, rattler.Version(version), "0")]


class Solver:
    """Keeps the channels' indexes in memory from one request to the next."""

    def __init__(self) -> None:
        self.machine = this_machine()
        self.fingerprint = UPSTREAM_CHANNEL
        self._client = rattler.Client.default_client()
        self._gateway = rattler.Gateway(client=self._client)

    def solve(
        self, specs: Iterable[str], machine: Machine, first: Sequence[Path] = ()
    ) -> list[rattler.RepoDataRecord]:
        """Takes each package from the channel folders `first`, or else from upstream."""
        channels = [*(folder.as_uri() for folder in first), UPSTREAM_CHANNEL]
        # Given as text, a spec is parsed more strictly than the builder does it.
        parsed = [rattler.MatchSpec(spec) for spec in specs]
        request = rattler.solve(channels, parsed, self._gateway, virtual_packages=machine)
        try:
            return asyncio.run(request)
        except SolverError as error:
            reason = str(error).removeprefix("Cannot solve the request because of: ")
            raise Unsolvable(reason.strip()) from error
        except GatewayError as error:
            raise UnavailableError(
                f"cannot read the index of {UPSTREAM_CHANNEL}: {error}\n"
                "Check the network and proxy settings, then run again."
            ) from error

    def records(self, name: str) -> list[rattler.RepoDataRecord]:
        """Every build of a package that upstream lists for this platform."""
        platforms = [rattler.Platform.current()]
        request = self._gateway.query([UPSTREAM_CHANNEL], platforms, [name], recursive=False)
        return [record for found in asyncio.run(request) for record in found]

    def install(self, records: list[rattler.RepoDataRecord], prefix: Path) -> None:
        try:
            asyncio.run(rattler.install(records, prefix, client=self._client, show_progress=False))
        except InstallerError as error:
            raise UnavailableError(
                f"cannot install packages: {error}\n"
                "Check the network and the free disk space, then run again."
            ) from error
