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
    local header
    header=$(find "$BUILD_PREFIX" -path '*/include/hip/hip_runtime.h' -print -quit)
    if [[ -z $header ]]; then
        echo "error: no package has brought hip/hip_runtime.h. Correct hip_headers in the variant file."
        exit 1
    fi
    local flags=(
        # conda's configuration of clang would add the build environment to the library's RPATH.
        --no-default-config
        # The first keeps clang from searching /opt for a ROCm.
        --rocm-path="$PREFIX"
        --rocm-device-lib-path="$BUILD_PREFIX/lib/amdgcn/bitcode"
        --hip-version="$ROCM_VERSION"
        -D__HIP_PLATFORM_AMD__
        -isystem "${header%/hip/hip_runtime.h}"
        --sysroot="$CONDA_BUILD_SYSROOT"
        --gcc-install-dir="$(dirname "$("$CXX" -print-libgcc-file-name)")"
    )
    bash common/build-cmake.sh csrc/kernels \
        -DCMAKE_CXX_COMPILER="$BUILD_PREFIX/bin/clang++" \
        -DCMAKE_CXX_FLAGS="${flags[*]}" \
        -DHIP_ARCHITECTURES="$GPU_ARCHITECTURES"
}

"build_for_$GPU_BACKEND"
