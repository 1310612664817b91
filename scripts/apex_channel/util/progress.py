"""Shows the steps of a run: live on a terminal, as plain lines in a pipe."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from apex_channel.util import logs
from apex_channel.util.errors import AuditError, DriverError
from apex_channel.util.files import display

PIPE_WIDTH = 200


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

    @contextmanager
    def live(self) -> Iterator[None]:
        """On a terminal, keeps the running steps below the other lines."""
        if not self._console.is_interactive:
            yield
            return
        with Live(console=self._console, get_renderable=self._draw, transient=True):
            yield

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
        lines = logs.excerpt(log) if log and not isinstance(error, AuditError) else []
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
            latest = logs.last_line(log).strip() if log else ""
            rows += [spinner, Text(f"  {latest}", "dim", no_wrap=True, overflow="ellipsis")]
        return Group(*rows)
