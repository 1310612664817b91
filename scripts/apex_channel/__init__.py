"""Builds, tests and publishes a conda channel from variant files and recipes."""

import re
from pathlib import Path


def _version() -> str:
    """That of apex, in the wheel's own copy of the project or else in the checkout."""
    package = Path(__file__).resolve().parent
    root = package / "bundled" if (package / "bundled").is_dir() else package.parents[1]
    text = (root / "python/apex/__init__.py").read_text("utf-8")
    return re.findall(r'^__version__ = "(.+)"', text, re.MULTILINE)[0]


__version__ = _version()
