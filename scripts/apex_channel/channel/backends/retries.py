"""Tries again after a transient error."""

import random
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from apex_channel.util.errors import PublishError

ATTEMPTS = 7
FIRST_DELAY_SECONDS = 0.5
MAX_DELAY_SECONDS = 120
# For one read or write, so that a slow transfer may take any time while it moves.
SILENCE_SECONDS = 120
CONNECT_SECONDS = 20
T = TypeVar("T")


class TransientError(Exception):
    def __init__(self, reason: str, retry_after: str | None = None) -> None:
        super().__init__(reason)
        self.seconds = int(retry_after) if retry_after and retry_after.isdecimal() else 0


def is_transient(status: int) -> bool:
    """501 says that the server never will, and 507 that its disk is full."""
    return status in (408, 429) or (status >= 500 and status not in (501, 507))


def retrying(channel: str, action: Callable[[], T]) -> T:
    attempt = 1
    while True:
        try:
            return action()
        except TransientError as error:
            if attempt == ATTEMPTS:
                raise PublishError(
                    f"{channel} failed {ATTEMPTS} times, last with: {error}\n"
                    "Check the network and the server, then run again."
                ) from None
            delay = FIRST_DELAY_SECONDS * 2 ** (attempt - 1) * random.uniform(0.75, 1.25)
            delay = min(max(delay, error.seconds), MAX_DELAY_SECONDS)
            print(f"{channel}: {error}. Trying again in {delay:.1f} s", file=sys.stderr)
            time.sleep(delay)
            attempt += 1
