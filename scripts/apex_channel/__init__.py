"""Builds, tests and publishes a conda channel from variant files and recipes."""

import re
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# The project that comes with this program: the wheel's own copy of it, or else the checkout.
SOURCES = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parents[1]

_apex = (SOURCES / "python/apex/__init__.py").read_text("utf-8")
__version__: str = re.findall(r'^__version__ = "(.+)"', _apex, re.MULTILINE)[0]
