#!/usr/bin/env bash
# Usage: check-toolchain.sh BUILD_FOLDER
# Fails if a finished Ninja build used a compiler, header or library that lies outside the
# conda environments and the sources. Paths are the proof, since a system toolkit may have
# the same version as conda's.
set -euo pipefail

own_folders=("$(realpath "$BUILD_PREFIX")" "$(realpath -m "$PREFIX")" "$(realpath "$SRC_DIR")")
cd "$1"

compilers() {
    sed -nE 's/^set\(CMAKE_([A-Z]+_(HOST_)?COMPILER|CUDA_HOST_LINK_LAUNCHER|LINKER) "(.+)"\)$/\3/p' \
        CMakeFiles/*/CMake*Compiler.cmake
}

headers() {
    ninja -t deps | sed -n 's/^    //p'
}

libraries() {
    find . -name CMakeFiles -prune -o -name '*.linkmap' -exec sed -n 's/^LOAD //p' {} +
}

is_own() {
    local folder
    for folder in "${own_folders[@]}"; do
        [[ $1 == "$folder"/* ]] && return 0
    done
    return 1
}

# check KIND: reads paths, and reports the first few that are foreign.
check() {
    local kind=$1 path total=0 foreign=0
    while IFS= read -r path; do
        total=$((total + 1))
        is_own "$path" && continue
        foreign=$((foreign + 1))
        ((foreign > 5)) || echo "error: $kind from outside the conda environments: $path"
    done < <(sort -u | xargs -r -d '\n' realpath -m -- | sort -u)
    ((total > 0)) || echo "error: the build left no record of any $kind, so none can be checked"
    echo "toolchain check: $total $kind paths, $foreign foreign"
    ((total > 0 && foreign == 0))
}

status=0
compilers | check compiler || status=1
libraries | check library || status=1
headers | check header || status=1
if ((status != 0)); then
    echo "error: only conda's toolchain may be used. Add the package that provides these files" \
        "to the recipe's requirements, and remove the option or path that leads outside."
fi
exit "$status"
