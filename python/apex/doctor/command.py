"""The command line, for `python -m apex.doctor` and `apex-channel doctor` alike."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from apex._installation.environment import Environment
from apex._installation.shell import Shell
from apex.doctor.child import Child
from apex.doctor.findings import Examination
from apex.doctor.report import Report, as_data, as_text
from apex.doctor.survey import survey

HEALTHY, FINDINGS, NOT_EXAMINED = 0, 1, 2
DEFAULT_SECONDS, MOST_SECONDS = 120, 3600


class NoPythonError(Exception):
    pass


def examine(python: str | None, prefix: Path, options: argparse.Namespace) -> Report:
    start, asker = time.perf_counter(), python or sys.executable
    with Child(asker, "driver", options.timeout) as driver:
        answers = {}
        if python:
            with Child(python, "stack", options.timeout) as stack:
                answers = stack.answers()
            if "python" not in answers:
                raise NoPythonError(answers["ended"])
        machine = survey(driver.answers(), asker, options.timeout)
    facts = answers.get("python", {})
    env = Environment(python, Path(facts.get("prefix", prefix)), facts)
    shell = Shell(env, options.channel, options.nearby)
    report = as_data(Examination(env, machine, shell, answers))
    seconds = {"torch": answers.get("torch_seconds", 0), "total": time.perf_counter() - start}
    return {**report, "seconds": {name: round(value, 3) for name, value in seconds.items()}}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m apex.doctor",
        description="Checks this installation, and prints the command that mends each fault.",
    )
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")
    parser.add_argument(
        "--channel", metavar="URL", help="the channel to name in commands (default: apex's origin)"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=DEFAULT_SECONDS,
        metavar="SECONDS",
        help="how long PyTorch and the driver may take (default: %(default)s)",
    )
    return parser


def main(
    arguments: list[str],
    python: str | None = sys.executable,
    prefix: Path = Path(sys.prefix),
    nearby: Sequence[str] = (),
) -> int:
    """`nearby` are folders to take packages from if the environment knows of none."""
    options = _parser().parse_args(arguments, argparse.Namespace(nearby=nearby))
    if not 0 < options.timeout <= MOST_SECONDS:
        return _refuse(f"--timeout must be above 0 and at most {MOST_SECONDS}.")
    folder = None if "://" in (options.channel or "") else options.channel
    if folder and not os.path.isdir(os.path.expanduser(folder)):
        return _refuse("--channel takes the URL of a channel, or its folder, and not a name.")
    try:
        report = examine(python, prefix, options)
    except (NoPythonError, OSError) as error:
        return _refuse(f"{python} does not run: {error}. It must be Python 3.9 or later.")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    text = json.dumps(report, indent=2) if options.json else as_text(report)
    # A path may hold bytes that the terminal's encoding lacks.
    sys.stdout.buffer.write(os.fsencode(text + "\n"))
    sys.stdout.flush()
    return HEALTHY if report["healthy"] else FINDINGS


def _refuse(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return NOT_EXAMINED
