"""The options that several commands take, and what is made from them."""

import argparse
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from apex_channel.build.builders import Builder
from apex_channel.build.disk import CACHE_VARIABLE, PackageCache
from apex_channel.build.run import Run
from apex_channel.build.scheduler import Scheduler
from apex_channel.net import credentials
from apex_channel.net.solver import Solver
from apex_channel.net.tools import BUILDERS, RATTLER_BUILD, Tools
from apex_channel.plan.planner import AUTO, Planner, VariantPlan
from apex_channel.plan.renders import Renderer
from apex_channel.plan.upstream import Upstream
from apex_channel.plan.variant_files import load_variants
from apex_channel.util import resources
from apex_channel.util.errors import InputError, UnavailableError
from apex_channel.util.layout import Output, find_project, memo_folder
from apex_channel.util.memo import Memo
from apex_channel.util.progress import Progress

DEFAULT_OUTPUT = "output"
TEST_TIMEOUT = 3600
# For how long a build trusts the solver's answers. plan always asks again.
SOLVE_LIFETIME_SECONDS = 6 * 3600

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_only(parser: argparse.ArgumentParser, more: str = "") -> None:
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="GLOB",
        help=f"only the variants whose id or toolkit matches; {more}may be repeated",
    )


def add_planning(parser: argparse.ArgumentParser) -> None:
    add_only(parser, f"'{AUTO}' is the one that fits this machine; ")
    add_project(parser)
    parser.add_argument(
        "--builder",
        choices=BUILDERS,
        default=RATTLER_BUILD,
        help="the program that builds the packages (default: %(default)s)",
    )
    parser.add_argument(
        "--all-pythons",
        action="store_true",
        help="test each variant with every Python that it solves with, instead of one",
    )
    parser.add_argument("--strict", action="store_true", help="fail if a variant is unavailable")
    add_test_timeout(parser)
    add_jobs(parser)


def add_test_timeout(
    parser: argparse.ArgumentParser, *aliases: str, default: int = TEST_TIMEOUT
) -> None:
    parser.add_argument(
        "--test-timeout",
        *aliases,
        type=seconds,
        default=default,
        metavar="SECONDS",
        help="stop and fail one environment's tests after this long (default: %(default)s)",
    )


def add_project(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--project",
        type=folder,
        metavar="FOLDER",
        help="the folder with variants/ and recipes/ (default: the current folder if it has "
        "them, else those that come with this program)",
    )


def add_jobs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs",
        "-j",
        type=count,
        default=resources.cores(),
        metavar="N",
        help="how many cores to keep busy (default: all)",
    )


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        type=folder,
        default=DEFAULT_OUTPUT,
        metavar="FOLDER",
        help="where packages, caches, logs and the report go (default: %(default)s)",
    )


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("expected a whole number, 1 or more")
    return int(text)


def seconds(text: str) -> int:
    return min(count(text), sys.maxsize)  # A longer number would overflow a float.


def folder(text: str) -> Path:
    if "://" in text or not text:
        raise argparse.ArgumentTypeError("expected the path of a folder")
    path = Path(text).expanduser().resolve()
    existing = next(one for one in (path, *path.parents) if os.path.exists(one))
    if not existing.is_dir():
        raise argparse.ArgumentTypeError(f"{existing} is a file; give the path of a folder")
    return path


def make_planner(
    options: argparse.Namespace, solve_lifetime: float = SOLVE_LIFETIME_SECONDS
) -> tuple[Planner, Builder]:
    project, tools = find_project(options.project), Tools(solver := Solver())
    variants = load_variants(project)
    renderer = Renderer(project, tools, Memo(memo_folder() / "renders"), options.builder)
    upstream = Upstream(solver, Memo(memo_folder() / "solves", solve_lifetime))
    return Planner(variants, renderer, upstream, options.jobs), Builder(tools, options.builder)


def require_available(plans: Sequence[VariantPlan]) -> None:
    if reasons := [f"{plan.id}: {plan.obstacle}" for plan in plans if not plan.available]:
        headline = "some variants are unavailable. Leave them out with --only, or drop --strict."
        raise UnavailableError("\n".join([headline, *reasons]))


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
def start_run(options: argparse.Namespace, solver: Solver, progress: Progress) -> Iterator[Run]:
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
