"""Runs probe.py, and outlives its crash or hang."""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import time
from contextlib import suppress
from typing import Any

from apex.doctor import probe

Answers = dict[str, Any]
TOO_SLOW = "no answer came within"


class Child:
    def __init__(self, python: str, subject: str, seconds: float, **variables: str) -> None:
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._process = subprocess.Popen(
            [python, "-B", probe.__file__, subject, str(seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **variables},
        )

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        # Freeing a GPU takes a while, and a process that is stuck in the driver never ends.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.05)

    def answers(self) -> Answers:
        """Return what the probe told. If it did not finish, "ended" says what it did instead."""
        assert self._process.stdout
        pipe, output = self._process.stdout.fileno(), b""
        while f'{probe.MARK}["done", true]'.encode() not in output:
            if not select.select([pipe], [], [], max(0, self._deadline - time.monotonic()))[0]:
                break
            if not (more := os.read(pipe, 1 << 16)):
                break
            output += more
            if time.monotonic() > self._deadline + 1:  # It prints without end.
                break
        answers: Answers = {}
        last_words = ""
        for line in output.decode(errors="replace").split("\n"):
            if line.startswith(probe.MARK):
                with suppress(ValueError):
                    answers.update([json.loads(line[len(probe.MARK) :])])
                last_words = ""
            elif line.strip():
                last_words = f": {line.strip()}"
        if "done" not in answers:
            answers["ended"] = self._ending() + last_words
        return answers

    def _ending(self) -> str:
        try:
            status = self._process.wait(max(0, self._deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return f"{TOO_SLOW} {self._seconds:g} s"
        if status < 0:
            return f"Python was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"Python ended with status {status}"
