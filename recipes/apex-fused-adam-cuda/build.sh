#!/usr/bin/env bash
set -euo pipefail

# pyproject.toml reads the version there. conda-build cannot copy a single source file to a folder.
mkdir -p python/apex
mv __init__.py python/apex
"$PYTHON" -m pip install ./addons/this --no-deps --no-build-isolation
