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

from apex_channel import __version__, condarc, report
from apex_channel.builder import Builder
from apex_channel.environments import UPSTREAM_CHANNEL, Solver
from apex_channel.errors import DriverError, InputError, UnavailableError
from apex_channel.layout import CHANNEL_NAME, Output, find_project
from apex_channel.outcome import exit_code
from apex_channel.pipeline import Pipeline
from apex_channel.plan import AUTO, Planner, VariantPlan, select
from apex_channel.processes import Interrupted, raise_on_signals
from apex_channel.progress import Progress, make_console
from apex_channel.variants import load_variants

DEFAULT_OUTPUT = "output"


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
    plans, _, _ = _make_plans(options)
    if options.json:
        print(report.plan_json(plans))
    else:
        make_console().print(report.plan_table(plans))
    return 0


def _build_all(options: argparse.Namespace) -> int:
    output = Output(options.output)
    channel = options.to or output.channel
    if output.root.is_relative_to(channel):
        raise InputError(f"the channel would hold the output folder. Try --to {output.channel}")
    plans, builder, solver = _make_plans(options)
    console = make_console()
    with output.claim() as scratch:
        output.report.unlink(missing_ok=True)
        outcomes = Pipeline(builder, solver, Progress(console), output, channel, scratch).run(plans)
        report.write_report(outcomes, output.report)
    console.print()
    console.print(report.outcome_table(outcomes))
    return exit_code(outcomes)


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


def _make_plans(options: argparse.Namespace) -> tuple[list[VariantPlan], Builder, Solver]:
    project = find_project(options.project)
    variants = load_variants(project)
    chosen = select(variants, options.only)
    solver = Solver()
    builder = Builder(solver)
    planner = Planner(project, builder, solver)
    if AUTO in options.only:
        chosen.append(planner.best_for_this_machine(variants))
    return [planner.plan(variant) for variant in variants if variant in chosen], builder, solver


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

    plan = commands.add_parser(
        "plan", parents=[choosing], help="list the variants and the builds that each needs"
    )
    plan.add_argument("--json", action="store_true", help="print JSON instead of a table")
    plan.set_defaults(command=_plan)

    build_all = commands.add_parser(
        "build-all", parents=[choosing], help="build, test and publish the variants"
    )
    build_all.add_argument(
        "--output",
        type=_folder,
        default=DEFAULT_OUTPUT,
        metavar="FOLDER",
        help="where packages, logs and the report go (default: %(default)s)",
    )
    build_all.add_argument(
        "--to",
        type=_folder,
        metavar="FOLDER",
        help=f"the channel to publish to (default: {CHANNEL_NAME} in the output folder)",
    )
    build_all.set_defaults(command=_build_all)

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
