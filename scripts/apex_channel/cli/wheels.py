"""The commands `wheels` and `sdist`."""

import argparse
import re

from apex_channel.build.queue import BuildQueue
from apex_channel.build.sdist import build_sdist, write_sdist
from apex_channel.channel.backends import open_channel
from apex_channel.channel.targets import Target
from apex_channel.cli import report
from apex_channel.cli.options import (
    SOLVE_LIFETIME_SECONDS,
    Commands,
    add_jobs,
    add_output,
    add_project,
    add_test_timeout,
    folder,
    make_planner,
    require_available,
    start_run,
    torch_index,
    withhold_credentials,
)
from apex_channel.net.pip import Pip
from apex_channel.net.tools import RATTLER_BUILD
from apex_channel.plan.planner import AUTO
from apex_channel.plan.variant_files import FORMS
from apex_channel.plan.wheels import ALL, OLDEST_MINOR, WheelPlanner, is_served
from apex_channel.testing.outcome import Result, exit_code
from apex_channel.testing.torches import Torches, find_pythons
from apex_channel.testing.wheels import WheelPipeline
from apex_channel.util.files import display
from apex_channel.util.layout import Output, find_project, memo_folder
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
    parser.set_defaults(command=_wheels, builder=RATTLER_BUILD)

    parser = commands.add_parser("sdist", help="pack the sources for pip, building nothing")
    add_project(parser)
    parser.add_argument(
        "--to", type=folder, default="dist", metavar="FOLDER", help="where it goes (default: dist)"
    )
    parser.set_defaults(command=_sdist)


def _wheels(options: argparse.Namespace) -> int:
    output, rocm_index = Output(options.output), torch_index(options.torch_index)
    pythons = find_pythons(options.python, output.torch_cache)
    planner, builder = make_planner(options)
    withhold_credentials(solver := builder.tools.solver)
    pip = Pip(solver.network, Memo(memo_folder() / "solves", SOLVE_LIFETIME_SECONDS))
    progress = Progress(console := make_console())
    with progress.live(), progress.activity("plan"):
        plans = WheelPlanner(planner, pip, [*pythons], options.torch, rocm_index).plan(options.only)
    if options.strict:
        require_available(plans)

    with start_run(options, solver, progress) as run:
        output.wheels_report.unlink(missing_ok=True)
        queue = BuildQueue(run, builder, open_channel(Target.of_folder(output.channel)))
        torches = Torches(output.torch_cache, pythons, pip, solver)
        outcomes = WheelPipeline(queue).beside_pips_torch(plans, torches)
        report.write_wheel_report(outcomes, output.wheels_report)
        console.print("", report.outcome_table(outcomes))
        paths = [o.wheel.path for o in outcomes if o.wheel and o.result == Result.PUBLISHED]
        if paths:
            paths.append(build_sdist(planner.renderer.project, output.wheels))
        queue.wheel_store.write_index()
    for path in paths:
        progress.note(display(path))
    return exit_code(outcomes)


def _sdist(options: argparse.Namespace) -> int:
    print(display(write_sdist(find_project(options.project), options.to)))
    return 0


def _minor(text: str) -> str:
    if text != ALL and not (re.fullmatch(FORMS["pytorch"][0], text) and is_served(text)):
        raise argparse.ArgumentTypeError(
            f"expected a minor release from {OLDEST_MINOR} on, such as 2.11, or {ALL}"
        )
    return text
