"""The command line."""

import argparse
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from apex_channel import __version__, condarc, report, resources
from apex_channel.builder import BUILDERS, Builder
from apex_channel.clean import clean
from apex_channel.disk import CACHE_VARIABLE, PackageCache
from apex_channel.environments import UPSTREAM_CHANNEL, Solver
from apex_channel.errors import DriverError, InputError, UnavailableError
from apex_channel.layout import CHANNEL_NAME, Output, find_project, memo_folder
from apex_channel.memo import Memo
from apex_channel.outcome import exit_code
from apex_channel.pipeline import Pipeline
from apex_channel.plan import AUTO, Planner, VariantPlan
from apex_channel.processes import Interrupted, raise_on_signals
from apex_channel.progress import Progress, make_console
from apex_channel.renders import Renderer
from apex_channel.scheduler import Scheduler
from apex_channel.upstream import Upstream
from apex_channel.variants import load_variants

DEFAULT_OUTPUT = "output"
# For how long build-all trusts the solver's answers. plan always asks again.
SOLVE_LIFETIME_SECONDS = 6 * 3600


def main() -> NoReturn:
    raise_on_signals()
    status = run(sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    # py-rattler's threads can crash an interpreter that is shutting down.
    os._exit(status)


def run(arguments: Sequence[str]) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.command(options)
    except DriverError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except Interrupted as interruption:
        print("Interrupted. Finished packages are kept for the next run.", file=sys.stderr)
        return interruption.exit_code
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"error: {error}. Check the path, its permissions and the disk.", file=sys.stderr)
        return UnavailableError.exit_code


def _plan(options: argparse.Namespace) -> int:
    _take_compiler_cache()
    planner, _, _ = _make_planner(options, solve_lifetime=0)
    plans = planner.plan(options.only, options.all_pythons)
    if options.json:
        print(report.plan_json(plans))
    else:
        make_console().print(report.plan_table(plans))
    if uncovered := planner.uncovered(plans):
        print(report.uncovered_note(uncovered), file=sys.stderr if options.json else sys.stdout)
    if options.strict:
        _require_available(plans)
    return 0


def _build_all(options: argparse.Namespace) -> int:
    output = Output(options.output)
    channel = options.to or output.channel
    if output.root.is_relative_to(channel):
        raise InputError(f"the channel would hold the output folder. Try --to {output.channel}")
    if any(channel.is_relative_to(folder) for folder in output.disposable):
        raise InputError(f"the channel would lie among temporary files. Try --to {output.channel}")
    compiler_cache = _take_compiler_cache() or output.compiler_cache
    planner, builder, solver = _make_planner(options, SOLVE_LIFETIME_SECONDS)
    progress = Progress(console := make_console())
    with progress.live(), progress.activity("plan"):
        plans = planner.plan(options.only, options.all_pythons)
    if options.strict:
        _require_available(plans)
    with output.claim() as scratch, progress.live():
        output.report.unlink(missing_ok=True)
        scheduler = Scheduler(options.jobs, resources.available_memory(), _package_cache(output))
        outcomes = Pipeline(
            builder, solver, scheduler, progress, output, channel, scratch, str(compiler_cache)
        ).run(plans)
        report.write_report(outcomes, output.report)
    console.print()
    console.print(report.outcome_table(outcomes))
    return exit_code(outcomes)


def _clean(options: argparse.Namespace) -> int:
    freed = clean(Output(options.output))
    print(f"Freed {freed / resources.GB:.1f} GB. Channels, logs and the report are kept.")
    return 0


def _use(options: argparse.Namespace) -> int:
    url = condarc.channel_url(options.channel)
    path = options.condarc or condarc.default_condarc()
    verb = "now maps" if condarc.map_channel(path, url) else "already maps"
    print(f"{path} {verb} {CHANNEL_NAME} to {url}")
    if "://" not in options.channel and not Path(options.channel, "noarch").expanduser().is_dir():
        print("Nothing is published there yet: build-all does that.")
    print(f"conda, mamba and micromamba take:  -c {CHANNEL_NAME} -c {UPSTREAM_CHANNEL}")
    print(f"pixi needs the URL:  pixi workspace channel add --prepend {shlex.quote(url)}")
    return 0


def _make_planner(
    options: argparse.Namespace, solve_lifetime: float
) -> tuple[Planner, Builder, Solver]:
    project = find_project(options.project)
    variants = load_variants(project)
    solver = Solver()
    builder = Builder(solver, options.builder)
    renderer = Renderer(project, builder, Memo(memo_folder() / "renders"))
    upstream = Upstream(solver, Memo(memo_folder() / "solves", solve_lifetime))
    return Planner(variants, renderer, upstream, options.jobs), builder, solver


def _require_available(plans: list[VariantPlan]) -> None:
    if reasons := [f"{plan.id}: {plan.obstacle}" for plan in plans if not plan.available]:
        headline = "some variants are unavailable. Leave them out with --only, or drop --strict."
        raise UnavailableError("\n".join([headline, *reasons]))


def _take_compiler_cache() -> Path | None:
    """The user's CCACHE_DIR. Only builds are given it, so that it reaches no digest."""
    os.environ.pop("CPU_COUNT", None)
    folder = os.environ.pop("CCACHE_DIR", None)
    return Path(folder).expanduser().absolute() if folder else None


def _package_cache(output: Output) -> PackageCache:
    """The user's if one is named, else the output folder's own. Every installer is sent there."""
    given = os.environ.get(CACHE_VARIABLE)
    folder = Path(given).absolute() if given else output.package_cache
    os.environ[CACHE_VARIABLE] = str(folder)
    return PackageCache(folder, is_own=not given)


def _jobs(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("expected a whole number, 1 or more")
    return int(text)


def _folder(text: str) -> Path:
    if "://" in text or not text:
        raise argparse.ArgumentTypeError("expected the path of a folder")
    path = Path(text).expanduser().resolve()
    existing = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
    if not existing.is_dir():
        raise argparse.ArgumentTypeError(f"{existing} is a file; give the path of a folder")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="apex-channel", description="Builds, tests and publishes a conda channel."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    choosing = argparse.ArgumentParser(add_help=False)
    choosing.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="GLOB",
        help=f"only the variants whose id matches; '{AUTO}' is the one that fits this machine; "
        "may be repeated",
    )
    choosing.add_argument(
        "--project",
        type=_folder,
        metavar="FOLDER",
        help="the folder with variants/ and recipes/ (default: the current folder if it has "
        "them, else those that come with this program)",
    )
    choosing.add_argument(
        "--builder",
        choices=BUILDERS,
        default=BUILDERS[0],
        help="the program that builds the packages (default: %(default)s)",
    )
    choosing.add_argument(
        "--all-pythons",
        action="store_true",
        help="test each variant with every Python that it solves with, instead of one",
    )
    choosing.add_argument("--strict", action="store_true", help="fail if a variant is unavailable")
    choosing.add_argument(
        "--jobs",
        "-j",
        type=_jobs,
        default=resources.cores(),
        metavar="N",
        help="how many cores to keep busy (default: %(default)s)",
    )
    writing = argparse.ArgumentParser(add_help=False)
    writing.add_argument(
        "--output",
        type=_folder,
        default=DEFAULT_OUTPUT,
        metavar="FOLDER",
        help="where packages, caches, logs and the report go (default: %(default)s)",
    )

    plan = commands.add_parser(
        "plan", parents=[choosing], help="list the variants and the builds that each needs"
    )
    plan.add_argument("--json", action="store_true", help="print JSON instead of a table")
    plan.set_defaults(command=_plan)

    build_all = commands.add_parser(
        "build-all", parents=[choosing, writing], help="build, test and publish the variants"
    )
    build_all.add_argument(
        "--to",
        type=_folder,
        metavar="FOLDER",
        help=f"the channel to publish to (default: {CHANNEL_NAME} in the output folder)",
    )
    build_all.set_defaults(command=_build_all)

    cleaning = commands.add_parser(
        "clean", parents=[writing], help="free the disk space that builds have taken"
    )
    cleaning.set_defaults(command=_clean)

    use = commands.add_parser("use", help=f"map the name {CHANNEL_NAME} in conda's configuration")
    use.add_argument(
        "channel",
        nargs="?",
        default=f"{DEFAULT_OUTPUT}/{CHANNEL_NAME}",
        help="the channel's folder or URL (default: %(default)s)",
    )
    use.add_argument(
        "--condarc",
        type=Path,
        metavar="FILE",
        help="the file to edit (default: $CONDARC, else ~/.condarc)",
    )
    use.set_defaults(command=_use)
    return parser
