"""Shows the steps of a run: live on a terminal, as plain lines in a pipe."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from apex_channel import logs
from apex_channel.errors import DriverError
from apex_channel.files import display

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
    def __init__(self, console: Console) -> None:
        self._console = console

    def note(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style, soft_wrap=True)

    @contextmanager
    def step(self, title: str, log: Path | None = None) -> Iterator[None]:
        """Starts `log` afresh. A failure is added to it, shown, and passed on."""
        started = time.monotonic()
        if log:
            log.parent.mkdir(exist_ok=True)
            log.write_bytes(b"")
        try:
            with self._running(title, log, started):
                yield
        except DriverError as error:
            self.note(f"{title}: FAILED after {duration(time.monotonic() - started)}", "bold red")
            lines = logs.excerpt(log) if log else []
            self.note("\n".join(f"    {line}" for line in [*lines, *str(error).splitlines()]))
            if log:
                with log.open("a", encoding="utf-8") as file:
                    print(error, file=file)
                self.note(f"    The whole log: {display(log)}")
            raise
        self.note(f"{title}: done in {duration(time.monotonic() - started)}", "green")

    def _running(self, title: str, log: Path | None, started: float) -> AbstractContextManager:
        if not self._console.is_interactive:
            self.note(f"{title}: started")
            return nullcontext()
        spinner = Spinner("dots")

        def draw() -> Group:
            spinner.text = Text(f"{title} {duration(time.monotonic() - started)}")
            latest = logs.last_line(log).strip() if log else ""
            return Group(spinner, Text(f"  {latest}", "dim", no_wrap=True, overflow="ellipsis"))

        return Live(console=self._console, get_renderable=draw, transient=True)
