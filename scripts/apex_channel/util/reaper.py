"""Ends the driver's programs once the driver is gone, even if it was killed outright.

It runs as a process of its own, and reads a line for each session that the driver starts (+ID)
or has ended (-ID). The kernel closes that pipe however the driver ends. It imports only the
standard library.
"""

import os
import signal
import sys
from collections.abc import Collection
from contextlib import suppress

# A program may start another group between the search and the signal.
SWEEPS = 3


def signal_sessions(sessions: Collection[int], number: int) -> None:
    """Every process group in them, since Ninja gives each compiler one of its own."""
    groups = set(sessions)
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            if os.getsid(pid) in sessions:
                groups.add(os.getpgid(pid))
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)


def main() -> None:
    sessions: set[int] = set()
    for change in map(int, sys.stdin):
        if change > 0:
            sessions.add(change)
        else:
            sessions.discard(-change)
    # With no grace: the output folder's lock is free, so the next run may be starting there.
    for _ in range(SWEEPS if sessions else 0):
        signal_sessions(sessions, signal.SIGKILL)


if __name__ == "__main__":
    main()
