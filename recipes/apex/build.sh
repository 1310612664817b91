#!/usr/bin/env bash
set -euo pipefail

"$PYTHON" -m pip install ./python --no-deps --no-build-isolation
