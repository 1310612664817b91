"""Runs programs so that none outlives an interrupted run."""

import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

GRACE_SECONDS = 5

_lock = threading.Lock()
_running: set["subprocess.Popen[bytes]"] = set()
_is_ending = threading.Event()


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
        with _lock:
            _raise_if_ending()
            process = subprocess.Popen(
                command,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            _running.add(process)
        try:
            status = process.wait()
        finally:
            _end_groups([process])
            with _lock:
                _running.remove(process)
        _raise_if_ending()
        return status


def end_all() -> None:
    """Ends the programs that any thread is running, and lets no other start."""
    with _lock:
        _is_ending.set()
        leaders = list(_running)
    _end_groups(leaders)


def _raise_if_ending() -> None:
    if _is_ending.is_set():
        raise Interrupted(signal.SIGTERM)


def _end_groups(leaders: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    for leader in leaders:
        with suppress(ProcessLookupError):
            os.killpg(leader.pid, signal.SIGTERM)
    for leader in leaders:
        with suppress(subprocess.TimeoutExpired):
            leader.wait(max(0, deadline - time.monotonic()))
        with suppress(ProcessLookupError):
            os.killpg(leader.pid, signal.SIGKILL)
        leader.wait()
