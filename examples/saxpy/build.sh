#!/usr/bin/env bash
set -euo pipefail

read -ra options <<<"$CMAKE_ARGS"
if [[ -n ${GPU_CODE:-} ]]; then
    options+=(-DCMAKE_CUDA_ARCHITECTURES="$GPU_CODE" -DCMAKE_CUDA_COMPILER="$BUILD_PREFIX/bin/nvcc")
fi
cmake -B build -G Ninja "${options[@]}" -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX="$PREFIX"
cmake --build build --parallel "$CPU_COUNT"
cmake --install build
