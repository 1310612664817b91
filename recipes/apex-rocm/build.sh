#!/usr/bin/env bash
set -euo pipefail

"$PYTHON" python/apex/_build.py python/apex --packaging conda --toolkit "$TOOLKIT" \
    --toolkit-version "$TOOLKIT_VERSION" --architectures "$GPU_ARCHITECTURES" --glibc "$GLIBC"
"$PYTHON" -m pip install ./python --no-deps --no-build-isolation
