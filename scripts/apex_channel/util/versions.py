"""Reads versions out of text."""

import re

Version = tuple[int, ...]


def numbers(text: str) -> Version:
    return tuple(int(part) for part in re.findall(r"[0-9]+", text))


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def minor_release(text: str) -> str:
    """2.10 for 2.10.1."""
    return dotted(numbers(text)[:2])
