"""The command line."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from apex_channel import __version__
from apex_channel.cli import build, clean, doctor, publish, use, verify, wheels
from apex_channel.util.errors import DriverError, UnavailableError
from apex_channel.util.processes import Interrupted, raise_on_signals


def main() -> NoReturn:
    raise_on_signals()
    status = run(sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    # py-rattler's threads can crash an interpreter that is shutting down.
    os._exit(status)


def run(arguments: Sequence[str]) -> int:
    options = parse(arguments)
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


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    options, others = make_parser().parse_known_args(arguments)
    if "others" not in options:
        return make_parser().parse_args(arguments)
    options.others = others
    return options


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="apex-channel", description="Builds, tests and publishes a conda channel."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (build, wheels, publish, verify, use, doctor, clean):
        module.add_command(commands)
    return parser
