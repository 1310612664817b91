"""What `patch` has done."""

from __future__ import annotations

import re
from collections import Counter


class Report:
    """`replaced` gives each module's new operator by its name, and `left` gives the reason."""

    def __init__(self) -> None:
        self.replaced: dict[str, str] = {}
        self.left: dict[str, str] = {}

    def __repr__(self) -> str:
        return "\n".join([*_section("Replaced", self.replaced), *_section("Left", self.left)])


def _section(title: str, entries: dict[str, str]) -> list[str]:
    """The modules of numbered layers share a line."""
    patterns = {name: (re.sub(r"\b\d+\b", "*", name), text) for name, text in entries.items()}
    counts, lines = Counter(patterns.values()), {}
    for name, (pattern, text) in patterns.items():
        count = counts[pattern, text]
        label = f"{pattern} ({count})" if count > 1 else name or "the model"
        lines[pattern, text] = f"  {label}: {text}"
    return [f"{title}: {len(entries)}", *lines.values()]
