"""The commands `verify` and `test-clients`."""

import argparse
import re
from datetime import datetime, timezone
from pathlib import Path

from packaging.version import Version

from apex_channel import __version__
from apex_channel.channel.results import recording_channel
from apex_channel.channel.targets import parse_target
from apex_channel.cli import verify_reports as reports
from apex_channel.cli.options import (
    Commands,
    add_jobs,
    add_only,
    add_output,
    add_test_timeout,
    folder,
    package_cache,
    start_run,
    torch_index,
    withhold_credentials,
)
from apex_channel.net.solver import Solver
from apex_channel.plan.planner import select
from apex_channel.testing.clients import apex_spec, check_clients
from apex_channel.testing.machine import Host
from apex_channel.testing.releases import Releases
from apex_channel.testing.verifier import Demands, Verifier, record
from apex_channel.util.errors import InputError, SuiteError, UnavailableError
from apex_channel.util.files import display, replacing
from apex_channel.util.layout import Output
from apex_channel.util.progress import Progress, make_console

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
    add_test_timeout(parser, "--timeout", default=DEFAULT_TIMEOUT)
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

    parser = commands.add_parser(
        "test-clients",
        help="run real clients from PyPI beside a channel's apex; other arguments go to pytest",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--channel",
        type=folder,
        metavar="FOLDER",
        help="the channel (default: the output folder's)",
    )
    parser.add_argument(
        "--variant", metavar="ID", help="such as cpu-pytorch2.10 (default: the solver's choice)"
    )
    add_output(parser)
    parser.set_defaults(command=_test_clients, others=[])


def _verify(options: argparse.Namespace) -> int:
    target = parse_target(options.channel)
    pythons = sorted(set(options.python), key=Version)
    demands = Demands(pythons, options.require_gpu, torch_index(options.torch_index))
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
    catalog = Releases(target, solver)
    releases = catalog.all()
    chosen = select([release.variant for release in releases], options.only, words=())
    host = Host.detect()
    started = datetime.now(timezone.utc)
    facts = {"Channel": target.name, "Date": f"{started:%Y-%m-%d %H:%M} UTC", **host.facts}
    facts["apex-channel"] = __version__

    output = Output(options.output)
    files = {name: output.verification / name for name in (JUNIT, SUMMARY)}
    progress = Progress(console := make_console())
    with start_run(options, solver, progress) as run:
        output.verification.mkdir(exist_ok=True)
        for file in files.values():  # An interrupted run must not leave an earlier verdict.
            file.unlink(missing_ok=True)
        verifier = Verifier(run, catalog, host, demands)
        trials = verifier.verify([release for release in releases if release.variant in chosen])
        contents = {JUNIT: reports.junit(trials, facts), SUMMARY: reports.markdown(trials, facts)}
        for name, content in contents.items():
            with replacing(files[name]) as writer:
                writer.write(content)
    console.print("", reports.trial_table(trials))
    progress.note(f"\nWrote {' and '.join(map(display, files.values()))}")
    if options.summary:
        with options.summary.open("ab") as summary:
            summary.write(contents[SUMMARY])
    if options.record:
        record(target, releases, trials)
        progress.note(f"Added the results to {target.name}")
    if any(trial.error for trial in trials):
        return SuiteError.exit_code
    return UnavailableError.exit_code if all(trial.obstacle for trial in trials) else 0


def _test_clients(options: argparse.Namespace) -> int:
    output = Output(options.output)
    channel = options.channel or output.channel
    apex = apex_spec(channel, options.variant)
    package_cache(output)
    gpu = check_clients(output, channel, apex, options.others).gpu
    print(f"GPU tests: {gpu['passed']} passed, {gpu['skipped']} not run")
    return 0


def _python(text: str) -> str:
    if not re.fullmatch(r"3\.[1-9][0-9]?", text):
        raise argparse.ArgumentTypeError("expected a minor release, such as 3.12")
    return text
