"""Solving and installing, by py-rattler."""

import asyncio
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import rattler
from rattler.exceptions import GatewayError, InstallerError, SolverError
from rattler.package_streaming import download_to_path

from apex_channel.net.credentials import scrub
from apex_channel.net.network import UPSTREAM_CHANNEL, Access, Network
from apex_channel.util.errors import UnavailableError
from apex_channel.util.files import locked
from apex_channel.util.memo import Memo
from apex_channel.util.platforms import FOREIGN_GLIBC, NATIVE
from apex_channel.util.processes import POLL_SECONDS

Machine = list[rattler.GenericVirtualPackage]


class Unsolvable(UnavailableError):
    """The message is the solver's reason."""


def with_cuda_driver(machine: Machine, version: str | None) -> Machine:
    """The same machine with a driver for that CUDA version, or with none."""
    return _with(machine, "__cuda", version)


def _with(machine: Machine, name: str, version: str | None) -> Machine:
    others = [package for package in machine if not package.name.normalized.startswith(name)]
    if version is None:
        return others
    parts = rattler.PackageName(name), rattler.Version(version), "0"
    return [*others, rattler.GenericVirtualPackage(*parts)]


def cuda_driver(machine: Machine) -> str | None:
    """The CUDA version that its driver supports."""
    return next((str(one.version) for one in machine if one.name.normalized == "__cuda"), None)


def cache_folder() -> Path:
    """Where rattler keeps its downloads, by the variables as they are now."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("RATTLER_CACHE_DIR") or caches / "rattler" / "cache").absolute()


def _require_writable(part: str) -> None:
    """rattler reports a cache that it cannot write to as a failed download."""
    folder = cache_folder() / part
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        variable = "RATTLER_CACHE_DIR" if os.environ.get("RATTLER_CACHE_DIR") else "XDG_CACHE_HOME"
        raise UnavailableError(
            f"cannot write to the cache {folder}: {error.strerror}. Make it writable, or set "
            f"{variable} to a folder that is."
        ) from error


class Solver:
    """Keeps the channels' indexes in memory from one request to the next. Threads may share it."""

    def __init__(self, access: Access | None = None) -> None:
        # What conda would see here, with CONDA_OVERRIDE_CUDA and its like applied.
        found = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
        self.machine: Machine = [package.into_generic() for package in found]
        self.network = Network(access)
        self._config = self.network.client_config()
        self._connection = Memo()

    def solve(
        self,
        specs: Iterable[str],
        machine: Machine,
        first: Sequence[Path | str] = (),
        platform: str = NATIVE,
    ) -> list[rattler.RepoDataRecord]:
        """Takes each package from the channel folders or URLs `first`, or else from upstream."""
        channels = [one.as_uri() if isinstance(one, Path) else one for one in first]
        channels.append(self.network.channel)
        # Given as text, a spec is parsed more strictly than the builder does it.
        parsed = [rattler.MatchSpec(spec) for spec in specs]
        if platform != NATIVE:
            machine = _with(_with(machine, "__archspec", None), "__glibc", FOREIGN_GLIBC)
        subdirs: list[Any] = [platform, "noarch"]
        try:
            with self._reading() as gateway:
                asked = rattler.solve(channels, parsed, gateway, subdirs, virtual_packages=machine)
                return asyncio.run(asked)
        except SolverError as error:
            reason = str(error).removeprefix("Cannot solve the request because of: ")
            raise Unsolvable(reason.strip()) from error

    def records(self, name: str, platform: Any) -> list[rattler.RepoDataRecord]:
        """Every build of a package that upstream lists."""
        with self._reading() as gateway:
            request = gateway.query([self.network.channel], [platform], [name], recursive=False)
            return [record for found in asyncio.run(request) for record in found]

    def channel_records(self, url: str, *subdirs: Any) -> list[rattler.RepoDataRecord]:
        """All that a channel lists at this moment. Later solves see the same."""
        with self._reading(url) as gateway:
            gateway.clear_repodata_cache(url, clear_disk=True)
            names = [name.normalized for name in asyncio.run(gateway.names([url], subdirs))]
            request = gateway.query([url], subdirs, names, recursive=False)
            return [record for found in asyncio.run(request) for record in found]

    def download(self, record: rattler.RepoDataRecord, file: Path) -> None:
        """Past the package cache."""
        url = urlsplit(record.url)
        try:
            if url.scheme == "file":
                shutil.copyfile(unquote(url.path), file)
            else:
                asyncio.run(download_to_path(self._connect()[0], record.url, file))
        except Exception as error:  # py-rattler exports no type for these errors.
            raise UnavailableError(
                f"cannot fetch {record.file_name}, which the index lists: {scrub(str(error))}\n"
                "Check the network. If the file is gone, upload it again."
            ) from error

    def install(self, records: list[rattler.RepoDataRecord], prefix: Path) -> None:
        client, _ = self._connect()
        packages = cache_folder() / "pkgs"
        try:
            with cache_turn(cache_folder()):
                run = rattler.install(records, prefix, packages, client=client, show_progress=False)
                asyncio.run(run)
        except InstallerError as error:
            _require_writable("pkgs")
            raise UnavailableError(
                f"cannot install packages: {scrub(str(error))}\n"
                "Check the network and the free disk space, then run again."
            ) from error

    def _connect(self) -> tuple[rattler.Client, rattler.Gateway]:
        def connect() -> tuple[rattler.Client, rattler.Gateway]:
            client, indexes = rattler.Client.from_config(self._config), cache_folder() / "repodata"
            return client, rattler.Gateway.from_config(self._config, indexes, client)

        return self._connection.recall("", connect)

    @contextmanager
    def _reading(self, url: str | None = None) -> Iterator[rattler.Gateway]:
        """For questions about that channel, or else about upstream."""
        try:
            yield self._connect()[1]
        except GatewayError as error:
            _require_writable("repodata")
            name = url or f"{UPSTREAM_CHANNEL} at {self.network.channel}"
            own = "the channel's name, your credentials for it, " if url else ""
            raise UnavailableError(
                f"cannot read the index of {name}: {scrub(str(error))}\nCheck {own}the network, "
                "and the settings for mirrors, proxies and certificates. Then run again."
            ) from error


def cache_turn(cache: Path) -> AbstractContextManager[None]:
    """Makes all that write to rattler's package cache take turns, across threads and runs.

    rattler locks the cache only while it installs. Before that, on a channel whose index has no run
    exports, rattler-build unpacks packages into the cache to read theirs, and holds no lock. Of two
    that unpack one package, the later deletes the folder that the earlier is linking from.
    """
    return locked(cache, is_quiet=True)


@contextmanager
def cache_turn_until(cache: Path, log: Path, sign: bytes) -> Iterator[None]:
    """A turn that ends as soon as `sign` is added to the log, or else with the block."""
    is_over = threading.Event()
    with log.open("a+b") as lines, ExitStack() as turn:

        def watch() -> None:
            seen = b""
            while sign not in seen and not is_over.wait(POLL_SECONDS):
                seen = seen[-len(sign) :] + lines.read()
            turn.close()

        turn.enter_context(cache_turn(cache))
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            is_over.set()
            watcher.join()
