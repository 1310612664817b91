#!/usr/bin/env bash
set -euo pipefail

install -D -t "$PREFIX/lib" "$BUILD_PREFIX"/lib/libapex-torch*.so
