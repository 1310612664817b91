"""The command `verify`."""

import argparse
import re
from datetime import datetime, timezone
from pathlib import Path

from apex_channel import __version__
from apex_channel.build.scheduler import Scheduler
from apex_channel.channel.results import recording_channel
from apex_channel.channel.targets import parse_target
from apex_channel.cli import verify_reports as reports
from apex_channel.cli.options import (
    Commands,
    add_jobs,
    add_only,
    add_output,
    package_cache,
    seconds,
    torch_index,
    withhold_credentials,
)
from apex_channel.net.solver import Solver
from apex_channel.plan.planner import select
from apex_channel.testing.machine import Host
from apex_channel.testing.recording import record
from apex_channel.testing.releases import Catalog
from apex_channel.testing.trial import exit_code
from apex_channel.testing.verifier import Demands, Verifier
from apex_channel.util import resources
from apex_channel.util.errors import InputError
from apex_channel.util.files import display, replacing
from apex_channel.util.layout import Output
from apex_channel.util.progress import Progress, make_console
from apex_channel.util.versions import numbers

DEFAULT_TIMEOUT = 1800
JUNIT, SUMMARY = "junit.xml", "summary.md"


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("verify", help="install and test what a channel offers")
    parser.add_argument(
        "--channel", required=True, metavar="TARGET", help="the channel's folder or URL"
    )
    add_only(parser)
    parser.add_argument(
        "--python",
        action="append",
        default=[],
        type=_python,
        metavar="X.Y",
        help="only this Python; may be repeated (default: each that a variant solves with)",
    )
    parser.add_argument(
        "--require-gpu",
        action="store_true",
        help="fail if there is no GPU, or if a GPU variant's GPU tests are not run",
    )
    parser.add_argument(
        "--test-timeout",
        "--timeout",
        type=seconds,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="the time limit for one environment's imports and tests (default: %(default)s)",
    )
    parser.add_argument(
        "--torch-index",
        metavar="URL",
        help="test ROCm variants beside PyTorch's wheel from URL/rocmX.Y, instead of beside "
        "conda's CPU build",
    )
    parser.add_argument(
        "--summary",
        type=Path,
        metavar="FILE",
        help="also append the Markdown summary to this file, such as $GITHUB_STEP_SUMMARY",
    )
    parser.add_argument(
        "--record",
        action="store_true",
        help="add the results to the index.html of a folder or S3 channel",
    )
    add_output(parser)
    add_jobs(parser)
    parser.set_defaults(command=_verify)


def _verify(options: argparse.Namespace) -> int:
    target = parse_target(options.channel)
    pythons = sorted(set(options.python), key=numbers)
    demands = Demands(
        pythons, options.test_timeout, options.require_gpu, torch_index(options.torch_index)
    )
    if options.summary and (options.summary.is_dir() or not options.summary.parent.is_dir()):
        raise InputError("--summary takes the path of a file in a folder that exists.")
    if target.folder and not (target.folder / "noarch").is_dir():
        raise InputError(
            f"{target.name} is not a channel. Give --channel the folder that holds noarch/."
        )
    if target.folder and options.output.is_relative_to(target.folder):
        raise InputError("the output folder would lie in the channel. Give --output another.")
    solver = Solver(target.access())
    if options.record:
        recording_channel(target)
    withhold_credentials(solver)
    catalog = Catalog(target, solver)
    releases = catalog.releases()
    chosen = select([release.variant for release in releases], options.only, words=())
    host = Host.detect()
    started = datetime.now(timezone.utc)
    facts = {"Channel": target.name, "Date": f"{started:%Y-%m-%d %H:%M} UTC", **host.facts}
    facts["apex-channel"] = __version__

    output = Output(options.output)
    files = {name: output.verification / name for name in (JUNIT, SUMMARY)}
    progress = Progress(console := make_console())
    with output.claim() as scratch, progress.live():
        output.verification.mkdir(exist_ok=True)
        for file in files.values():  # An interrupted run must not leave an earlier verdict.
            file.unlink(missing_ok=True)
        scheduler = Scheduler(options.jobs, resources.available_memory(), package_cache(output))
        verifier = Verifier(catalog, solver, scheduler, progress, output, scratch, host, demands)
        trials = verifier.run([release for release in releases if release.variant in chosen])
        contents = {JUNIT: reports.junit(trials, facts), SUMMARY: reports.markdown(trials, facts)}
        for name, content in contents.items():
            with replacing(files[name]) as writer:
                writer.write(content)
    console.print()
    console.print(reports.table(trials))
    progress.note(f"\nWrote {' and '.join(map(display, files.values()))}")
    if options.summary:
        with options.summary.open("ab") as summary:
            summary.write(contents[SUMMARY])
    if options.record:
        record(target, releases, trials)
        progress.note(f"Added the results to {target.name}")
    return exit_code(trials)


def _python(text: str) -> str:
    if not re.fullmatch(r"3\.[1-9][0-9]?", text):
        raise argparse.ArgumentTypeError("expected a minor release, such as 3.12")
    return text
