"""The command `wheels`."""

import argparse
import re

from apex_channel.build.builders import BUILDERS
from apex_channel.build.exchange import Exchange
from apex_channel.build.jobs import Factory
from apex_channel.build.sdist import build_sdist
from apex_channel.channel.backends import open_channel
from apex_channel.channel.targets import Target
from apex_channel.cli.build import SOLVE_LIFETIME_SECONDS
from apex_channel.cli.options import (
    Commands,
    add_jobs,
    add_output,
    add_project,
    add_test_timeout,
    compiler_cache,
    make_planner,
    make_scheduler,
    torch_index,
    withhold_credentials,
)
from apex_channel.net.pip import Pip
from apex_channel.plan.planner import AUTO
from apex_channel.plan.variant_files import FORMS
from apex_channel.plan.wheels import ALL, OLDEST_MINOR, WheelPlan, WheelPlanner, is_served
from apex_channel.testing.index import write_index
from apex_channel.testing.outcome import Result, exit_code_of
from apex_channel.testing.venvs import Venvs, find_pythons
from apex_channel.testing.wheel_outcome import outcome_table, write_report
from apex_channel.testing.wheels import WheelPipeline
from apex_channel.util.errors import UnavailableError
from apex_channel.util.files import display
from apex_channel.util.layout import Output, memo_folder
from apex_channel.util.memo import Memo
from apex_channel.util.progress import Progress, make_console


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("wheels", help="build, test and index a wheel for each toolkit")
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="GLOB",
        help=f"only the toolkits whose name matches, such as cuda129; '{AUTO}' is the one that "
        "fits this machine; may be repeated",
    )
    parser.add_argument(
        "--torch",
        type=_minor,
        action="append",
        default=[],
        metavar="MINOR",
        help=f"test beside this PyTorch, such as 2.11, or '{ALL}'; may be repeated (default: the "
        f"oldest from {OLDEST_MINOR} on, and the newest)",
    )
    parser.add_argument(
        "--python",
        metavar="PROGRAM",
        help="the only Python to test with (default: the first python3 on PATH that is not "
        "conda's, and another for a PyTorch that has no wheel for it)",
    )
    parser.add_argument(
        "--torch-index",
        metavar="URL",
        help="test ROCm wheels beside PyTorch from URL/rocmX.Y, instead of from pip's own index",
    )
    parser.add_argument("--strict", action="store_true", help="fail if a toolkit is unavailable")
    add_project(parser)
    add_output(parser)
    add_test_timeout(parser)
    add_jobs(parser)
    parser.set_defaults(command=_wheels, builder=BUILDERS[0])


def _wheels(options: argparse.Namespace) -> int:
    output, rocm_index = Output(options.output), torch_index(options.torch_index)
    pythons = find_pythons(options.python, output.torch_cache)
    planner, builder, solver = make_planner(options, SOLVE_LIFETIME_SECONDS)
    withhold_credentials(solver)
    pip = Pip(solver.network, Memo(memo_folder() / "solves", SOLVE_LIFETIME_SECONDS))
    console = make_console()
    progress = Progress(console)
    with progress.live(), progress.activity("plan"):
        wheel_planner = WheelPlanner(planner, pip, list(pythons), options.torch, rocm_index)
        plans = wheel_planner.plan(options.only)
    if options.strict:
        _require_available(plans)

    with output.claim() as scratch, progress.live():
        output.wheels_report.unlink(missing_ok=True)
        channel = open_channel(Target.of_folder(output.channel))
        factory = Factory(
            builder, progress, output, channel, scratch, compiler_cache(output), Exchange(None)
        )
        venvs = Venvs(output.torch_cache, pythons, pip, solver)
        scheduler = make_scheduler(options, output)
        outcomes = WheelPipeline(factory, scheduler, venvs, solver.machine).run(plans)
        write_report(outcomes, output.wheels_report)
        console.print()
        console.print(outcome_table(outcomes))
        passed = (one.wheel for one in outcomes if one.result == Result.PUBLISHED)
        published = [wheel.path for wheel in passed if wheel]
        if published:
            published.append(build_sdist(planner.renderer.project, output.wheels))
        if output.wheels.is_dir():
            write_index(output.wheels)
    for path in published:
        progress.note(display(path))
    return exit_code_of({outcome.result for outcome in outcomes})


def _minor(text: str) -> str:
    if text != ALL and not (re.fullmatch(FORMS["pytorch"][0], text) and is_served(text)):
        raise argparse.ArgumentTypeError(
            f"expected a minor release from {OLDEST_MINOR} on, such as 2.11, or {ALL}"
        )
    return text


def _require_available(plans: list[WheelPlan]) -> None:
    if reasons := [f"{plan.toolkit}: {plan.obstacle}" for plan in plans if plan.obstacle]:
        headline = "not all can be built and tested. Choose others with --only, or drop --strict."
        raise UnavailableError("\n".join([headline, *reasons]))
