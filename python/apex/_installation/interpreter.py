"""Describes the running Python. The doctor's probe loads this file by its path, without apex."""

from __future__ import annotations

import importlib.util
import os
import site
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from typing import Any


def facts() -> dict[str, Any]:
    origins = {}
    for name in ("torch", "apex", "pip"):
        with suppress(Exception):
            # setuptools' own finder takes a search for pip as the sign to switch itself off.
            spec = PathFinder.find_spec(name) if name == "pip" else importlib.util.find_spec(name)
            origins[name] = spec and spec.origin
    return {
        "version": sys.version.split()[0],
        "prefix": sys.prefix,
        "base_prefix": sys.base_prefix,
        "path": [os.path.abspath(entry) for entry in sys.path],
        "user_site": site.getusersitepackages(),
        "origins": origins,
    }
