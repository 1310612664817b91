"""Runs programs so that none outlives a run that is interrupted or killed."""

import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

from apex_channel.util import reaper

Command = list[str | Path]

# These would bring another environment's modules or settings into a program.
FOREIGN_VARIABLES = ("CONDA_", "PIXI_", "PYTEST_", "PYTHON", "VIRTUAL_ENV")
GRACE_SECONDS = 5
POLL_SECONDS = 0.1

_lock = threading.Lock()
_running: set["subprocess.Popen[bytes]"] = set()
_helpers: list["subprocess.Popen[bytes]"] = []  # These end after this process.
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


def first_done(futures: Collection[Future[Any]]) -> set[Future[Any]]:
    """Waits in short spells: a signal that lands on another thread does not wake the main one."""
    while not (done := wait(futures, POLL_SECONDS, FIRST_COMPLETED).done):
        pass
    return done


def plain_variables() -> dict[str, str]:
    """This process's, less those that tie a Python to the driver's environment or the user's."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(FOREIGN_VARIABLES)}
    return kept | {"PYTHONNOUSERSITE": "1", "PYTHONUNBUFFERED": "1"}


def ask(
    command: Sequence[str | Path],
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> "subprocess.CompletedProcess[str]":
    """Runs a program that ends by itself, and returns what it printed."""
    return subprocess.run(
        command,
        env=env,
        timeout=timeout,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )


def run_logged(
    command: Sequence[str | Path],
    log: Path | None,
    cwd: Path,
    env: Mapping[str, str],
    timeout: float | None = None,
) -> int:
    """Appends the command's output to `log`, or else shows it, and returns its exit status.

    After `timeout` seconds it ends the program and its children, and raises TimeoutExpired.
    """
    with log.open("a", encoding="utf-8") if log else nullcontext() as file:
        if file:
            print("$", shlex.join(map(str, command)), file=file, flush=True)
        with _lock:
            _raise_if_ending()
            pipe = _reaper()
            process = subprocess.Popen(
                command,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            _tell(pipe, process.pid)
            _running.add(process)
        try:
            status = process.wait(timeout)
        finally:
            _end_sessions([process])
            with _lock:
                _running.remove(process)
                _tell(pipe, -process.pid)
        _raise_if_ending()
        return status


def end_all() -> None:
    """Ends the programs that any thread is running, and lets no other start."""
    with _lock:
        _is_ending.set()
        leaders = list(_running)
    _end_sessions(leaders)


def _raise_if_ending() -> None:
    if _is_ending.is_set():
        raise Interrupted(signal.SIGTERM)


def _end_sessions(leaders: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    sessions = {leader.pid for leader in leaders}
    reaper.signal_sessions(sessions, signal.SIGTERM)
    for leader in leaders:
        with suppress(subprocess.TimeoutExpired):
            leader.wait(max(0, deadline - time.monotonic()))
    reaper.signal_sessions(sessions, signal.SIGKILL)
    for leader in leaders:
        leader.wait()


@cache
def _reaper() -> int:
    """Starts the reaper, and returns its pipe. The caller holds the lock."""
    reading, writing = os.pipe()
    # In a session of its own, so that a signal to the driver's whole group spares it.
    _helpers.append(
        subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__],
            cwd="/",
            stdin=reading,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    )
    os.close(reading)
    return writing


def _tell(pipe: int, change: int) -> None:
    with suppress(BrokenPipeError):  # A run can do without a reaper that someone has killed.
        os.write(pipe, b"%+d\n" % change)
