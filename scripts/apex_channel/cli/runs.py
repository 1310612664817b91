"""Sets up what the options of a building or testing command ask for."""

import argparse
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from apex_channel.build.disk import CACHE_VARIABLE, PackageCache
from apex_channel.build.scheduler import Run, Scheduler
from apex_channel.net import credentials
from apex_channel.net.solver import Solver
from apex_channel.util import resources
from apex_channel.util.errors import InputError
from apex_channel.util.layout import Output
from apex_channel.util.progress import Progress


def withhold_credentials(solver: Solver) -> None:
    """From builds and tests. AWS's stay where a mirror on S3 needs them."""
    credentials.withhold(aws=all(mirror.scheme != "s3" for mirror in solver.network.mirrors))


def package_cache(output: Output) -> PackageCache:
    """The user's if one is named, else the output folder's own. Every installer is sent there."""
    given = os.environ.get(CACHE_VARIABLE)
    path = Path(given).absolute() if given else output.package_cache
    os.environ[CACHE_VARIABLE] = str(path)
    return PackageCache(path, is_own=not given)


@contextmanager
def start(options: argparse.Namespace, solver: Solver, progress: Progress) -> Iterator[Run]:
    output = Output(options.output)
    with output.claim() as scratch, progress.live():
        scheduler = Scheduler(options.jobs, resources.available_memory(), package_cache(output))
        yield Run(output, scratch, progress, solver, scheduler, options.test_timeout)


def torch_index(text: str | None) -> str | None:
    # The value is not repeated, since it may hold a password.
    if text and not re.fullmatch(r"(https?|file)://[^\s@?#]+", text):
        raise InputError(
            "--torch-index takes a URL like https://host/whl, with no password or query. pip "
            "reads a password from ~/.netrc."
        )
    return text.rstrip("/") if text else None
