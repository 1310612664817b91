#!/usr/bin/env bash
# Usage: build-cmake.sh SOURCE_FOLDER [CMAKE_OPTION]...
# Builds a CMake project, checks whose toolchain built it, and installs it into $PREFIX.
set -euo pipefail

source_folder=$1
shift

# Each link writes a map beside its output, where check-toolchain.sh reads its inputs.
export LDFLAGS="${LDFLAGS:-} -Wl,-Map=%.linkmap"

if [[ -n ${CCACHE_DIR:-} ]]; then
    export CMAKE_{CXX,CUDA}_COMPILER_LAUNCHER=ccache
    # Each build has fresh environments in a folder of another name. Paths below that folder count
    # as relative, and the toolchain is known by the packages that it consists of.
    packages=$(cd "$BUILD_PREFIX/conda-meta" && printf '%s\n' *.json | sha256sum)
    export CCACHE_BASEDIR=${SRC_DIR%/*} CCACHE_NOHASHDIR=1 CCACHE_COMPILERCHECK=string:${packages%% *}
    export CCACHE_IGNOREOPTIONS='-ccbin=* -fdebug-prefix-map=* --gcc-install-dir=* --rocm-*'
    # Headers are hard links into the package cache, so a build beside this one changes their ctime.
    export CCACHE_SLOPPINESS=include_file_ctime
    export CCACHE_STATSLOG=$SRC_DIR/ccache.log
fi

# conda's compilers name their linker and strip in CMAKE_ARGS. CMake would take the system's.
read -ra toolchain <<<"$CMAKE_ARGS"
cmake -S "$source_folder" -B build -G Ninja --no-warn-unused-cli "${toolchain[@]}" \
    -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_INSTALL_PREFIX="$PREFIX" \
    -DCMAKE_INSTALL_LIBDIR=lib \
    "$@"
cmake --build build --parallel "${CPU_COUNT:-1}"
[[ -z ${CCACHE_DIR:-} ]] || ccache --show-log-stats
bash "$(dirname "$0")/check-toolchain.sh" build
cmake --install build --strip
