#!/usr/bin/env bash
set -euo pipefail

bash common/build-cmake.sh csrc/host
