"""Makes all that write to rattler's package cache take turns, across threads and runs.

rattler locks the cache only while it installs. Before that, on a channel whose index has no run
exports, rattler-build unpacks packages into the cache to read theirs, and holds no lock. Of two
that unpack one package, the later deletes the folder that the earlier is linking from.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from apex_channel.util.files import locked
from apex_channel.util.processes import POLL_SECONDS


def cache_turn(cache: Path) -> AbstractContextManager[None]:
    return locked(cache, is_quiet=True)


@contextmanager
def cache_turn_until(cache: Path, log: Path, sign: bytes) -> Iterator[None]:
    """A turn that ends as soon as `sign` is added to the log, or else with the block."""
    is_over = threading.Event()
    with log.open("a+b") as lines, ExitStack() as turn:

        def watch() -> None:
            seen = b""
            while sign not in seen and not is_over.wait(POLL_SECONDS):
                seen = seen[-len(sign) :] + lines.read()
            turn.close()

        turn.enter_context(cache_turn(cache))
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            is_over.set()
            watcher.join()
