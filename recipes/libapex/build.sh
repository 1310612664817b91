#!/usr/bin/env bash
set -euo pipefail

# Naming both compilers keeps CMake from searching PATH and /usr/local for them.
bash common/build-cmake.sh csrc/kernels \
    -DCMAKE_CUDA_COMPILER="$BUILD_PREFIX/bin/nvcc" \
    -DCMAKE_CUDA_HOST_COMPILER="$(command -v "$CXX")" \
    -DCMAKE_CUDA_ARCHITECTURES="$CUDA_ARCHITECTURES"
