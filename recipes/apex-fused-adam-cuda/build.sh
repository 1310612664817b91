#!/usr/bin/env bash
set -euo pipefail

"$PYTHON" -m pip install ./addons/this --no-deps --no-build-isolation
