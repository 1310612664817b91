"""The commands `verify` and `test-clients`."""

import argparse
from datetime import datetime, timezone

from packaging.version import Version

from apex_channel import __version__
from apex_channel.channel.results import recording_channel
from apex_channel.channel.targets import parse_target
from apex_channel.cli import runs
from apex_channel.cli import verify_reports as reports
from apex_channel.net.solver import Solver
from apex_channel.plan.planner import select
from apex_channel.testing.clients import TESTS, apex_spec, check_clients
from apex_channel.testing.machine import Host
from apex_channel.testing.releases import Releases
from apex_channel.testing.verifier import Verifier, record
from apex_channel.util.errors import InputError, SuiteError, UnavailableError
from apex_channel.util.files import display, replacing
from apex_channel.util.layout import Output
from apex_channel.util.progress import Progress, make_console

JUNIT, SUMMARY = "junit.xml", "summary.md"


def run_verify(options: argparse.Namespace) -> int:
    target = parse_target(options.channel)
    pythons, index = sorted(set(options.python), key=Version), runs.torch_index(options.torch_index)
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
    runs.withhold_credentials(solver)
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
    with runs.start(options, solver, progress) as run:
        output.verification.mkdir(exist_ok=True)
        for file in files.values():  # An interrupted run must not leave an earlier verdict.
            file.unlink(missing_ok=True)
        verifier = Verifier(run, catalog, host, pythons, options.require_gpu, index)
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


def run_test_clients(options: argparse.Namespace) -> int:
    output = Output(options.output)
    channel = options.channel or output.channel
    apex = apex_spec(channel, options.variant)
    runs.package_cache(output)
    tests = TESTS / "current" if options.current else TESTS
    gpu = check_clients(output, channel, apex, tests, options.others).gpu
    print(f"GPU tests: {gpu['passed']} passed, {gpu['skipped']} not run")
    return 0
