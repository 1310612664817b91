"""Runs programs so that none outlives an interrupted run."""

import os
import shlex
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

GRACE_SECONDS = 5


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number


def raise_on_signals() -> None:
    """Makes Ctrl-C, `kill` and a closed terminal all unwind the stack, and only once."""
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def interrupt(number: int, _frame: object) -> None:
        # A task runner forwards the Ctrl-C that the terminal has sent already, and the
        # second one must not cut the clean-up short.
        for other in signals:
            signal.signal(other, signal.SIG_IGN)
        raise Interrupted(number)

    for number in signals:
        if signal.getsignal(number) != signal.SIG_IGN:  # Ignored under nohup.
            signal.signal(number, interrupt)


def run_logged(command: Sequence[str | Path], log: Path, cwd: Path, env: Mapping[str, str]) -> int:
    """Appends the command's output to `log`, and returns its exit status."""
    with log.open("a", encoding="utf-8") as file:
        print("$", shlex.join(map(str, command)), file=file, flush=True)
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            return process.wait()
        finally:
            _end_group(process)


def _end_group(leader: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            leader.wait(GRACE_SECONDS)
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()
