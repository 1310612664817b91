#!/usr/bin/env bash
set -euo pipefail

# No pin can hold pip's PyTorch in place, so apex checks it against this at import.
echo "$ROCM_RELEASE" >python/apex/rocm-release.txt
"$PYTHON" -m pip install ./python --no-deps --no-build-isolation
