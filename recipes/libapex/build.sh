#!/usr/bin/env bash
set -euo pipefail

# Naming the compilers keeps CMake from searching PATH and /usr/local for them.
build_for_cuda() {
    bash common/build-cmake.sh csrc/kernels \
        -DCMAKE_CUDA_COMPILER="$BUILD_PREFIX/bin/nvcc" \
        -DCMAKE_CUDA_HOST_COMPILER="$(command -v "$CXX")" \
        -DCMAKE_CUDA_ARCHITECTURES="$GPU_ARCHITECTURES"
}

build_for_rocm() {
    local runtime=("$PREFIX"/lib/libamdhip64.so.*.*.*) header
    header=$(find "$BUILD_PREFIX" -path '*/include/hip/hip_runtime.h' -print -quit)
    local flags=(
        --rocm-path="$PREFIX"
        --rocm-device-lib-path="$BUILD_PREFIX/lib/amdgcn/bitcode"
        --hip-version="${runtime[0]##*.so.}"
        -isystem "${header%/hip/hip_runtime.h}"
        --sysroot="$CONDA_BUILD_SYSROOT"
        --gcc-install-dir="$(dirname "$("$CXX" -print-libgcc-file-name)")"
    )
    bash common/build-cmake.sh csrc/kernels \
        -DCMAKE_HIP_COMPILER="$BUILD_PREFIX/bin/clang++" \
        -DCMAKE_HIP_PLATFORM=amd \
        -DCMAKE_HIP_COMPILER_ROCM_ROOT="$PREFIX" \
        -DCMAKE_HIP_FLAGS="${flags[*]}" \
        -DCMAKE_HIP_ARCHITECTURES="$GPU_ARCHITECTURES"
}

"build_for_$GPU_BACKEND"
