"""The command line."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from apex_channel.cli.parser import parse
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
