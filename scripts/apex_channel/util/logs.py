"""Picks out of a log the lines that a reader needs."""

import os
import re
from pathlib import Path

MAX_LINES = 30
MAX_LINE_LENGTH = 300
LINES_AFTER_A_FAULT = 3
ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")
# As compilers, the linker, CMake, the shell, Python and pytest report a cause.
FAULT = re.compile(
    r"\b(error|ERROR|fatal)( #\S+)? *:|undefined reference|cannot find -l|CMake Error"
    r"|command not found|No such file or directory|No space left|\bKilled\b|Segmentation fault"
    r"|\w+(Error|Exception):|^E {3}|^(FAILED|ERROR) "
)
# What follows is advice on a build folder that is gone by then.
BUILDERS_EPILOGUE = b"[ERROR] Script execution failed"


def excerpt(log: Path) -> list[str]:
    """The first faults, each with the lines after it; the log's end if none is recognised."""
    lines = _clean_lines(log.read_bytes().partition(BUILDERS_EPILOGUE)[0])
    chosen = {
        shown
        for number, line in enumerate(lines)
        if FAULT.search(line)
        for shown in range(number, min(number + LINES_AFTER_A_FAULT + 1, len(lines)))
    }
    return [lines[number] for number in sorted(chosen)[:MAX_LINES]] or lines[-MAX_LINES:]


def last_line(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
        return "".join(_clean_lines(file.read())[-1:])


def _clean_lines(data: bytes) -> list[str]:
    lines = (ESCAPE_SEQUENCE.sub("", line) for line in data.decode(errors="replace").splitlines())
    return [line.rstrip()[:MAX_LINE_LENGTH] for line in lines if line.strip()]
