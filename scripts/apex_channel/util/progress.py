"""Shows the steps of a run: live on a terminal, as plain lines in a pipe."""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from apex_channel.util.errors import AuditError, DriverError
from apex_channel.util.files import display

PIPE_WIDTH = 200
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


def make_console() -> Console:
    """Prints text as it is: paths and log lines are never read as markup."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    return console


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


class Progress:
    """Safe to use from several threads."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._running: dict[str, tuple[float, Path | None, Spinner]] = {}
        self._lock = threading.RLock()

    def live(self) -> AbstractContextManager[object]:
        """On a terminal, keeps the running steps below the other lines."""
        if not self._console.is_interactive:
            return nullcontext()
        return Live(console=self._console, get_renderable=self._draw, transient=True)

    def note(self, text: str, style: str | None = None) -> None:
        with self._lock:
            self._console.print(text, style=style, soft_wrap=True)

    @contextmanager
    def activity(self, title: str, log: Path | None = None) -> Iterator[None]:
        """Shows that something is running, and leaves it to the caller to say how it ended."""
        if not self._console.is_interactive:
            self.note(f"{title}: started")
        self._running[title] = time.monotonic(), log, Spinner("dots")
        try:
            yield
        finally:
            self._running.pop(title, None)

    @contextmanager
    def step(self, title: str, log: Path | None = None) -> Iterator[None]:
        """Starts `log` afresh. A failure is added to it, shown, and passed on."""
        started = time.monotonic()
        if log:
            log.parent.mkdir(exist_ok=True)
            log.write_bytes(b"")
        try:
            with self.activity(title, log):
                yield
        except DriverError as error:
            self._fail(f"{title}: FAILED after {duration(time.monotonic() - started)}", error, log)
            raise
        self.note(f"{title}: done in {duration(time.monotonic() - started)}", "green")

    def _fail(self, headline: str, error: DriverError, log: Path | None) -> None:
        # An audit's message is complete, and its log holds only the list of packages.
        lines = excerpt(log) if log and not isinstance(error, AuditError) else []
        lines += str(error).splitlines()
        if log:
            with log.open("a", encoding="utf-8") as file:
                print(error, file=file)
            lines.append(f"The whole log: {display(log)}")
        with self._lock:
            self.note(headline, "bold red")
            self.note("\n".join(f"    {line}" for line in lines))

    def _draw(self) -> Group:
        rows: list[Spinner | Text] = []
        for title, (started, log, spinner) in self._running.copy().items():
            spinner.text = Text(f"{title} {duration(time.monotonic() - started)}")
            latest = last_line(log).strip() if log else ""
            rows += [spinner, Text(f"  {latest}", "dim", no_wrap=True, overflow="ellipsis")]
        return Group(*rows)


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
