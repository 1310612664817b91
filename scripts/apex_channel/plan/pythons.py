"""Spreads the supported Pythons over the variants."""

import zlib
from collections.abc import Collection, Mapping

PYTHONS = ("3.9", "3.10", "3.11", "3.12", "3.13", "3.14")


def spread(candidates: Mapping[str, Collection[str]]) -> dict[str, str]:
    """One of its candidates for each variant id, using as many Pythons as is possible.

    A variant starts with a choice that depends on it alone, and moves only to make room for a
    Python that no other uses. So adding a variant leaves most choices, and their tests, alone.
    """
    options = {
        variant: usable
        for variant, listed in sorted(candidates.items())
        if (usable := [python for python in PYTHONS if python in listed])
    }
    chosen = {
        variant: max(usable, key=lambda python: zlib.crc32(f"{python}{variant}".encode()) % 9973)
        for variant, usable in options.items()
    }

    def place(python: str, tried: set[str]) -> bool:
        """Gives `python` to a variant whose own Python is, or can be, used by another."""
        able = [variant for variant, usable in options.items() if python in usable]
        uses = list(chosen.values())
        for variant in sorted(able, key=lambda variant: uses.count(chosen[variant]) == 1):
            former = chosen[variant]
            if former not in tried and (uses.count(former) > 1 or place(former, tried | {former})):
                chosen[variant] = python
                return True
        return False

    for python in PYTHONS:
        if python not in chosen.values():
            place(python, {python})
    return chosen
