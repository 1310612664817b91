"""recipes/common/build-cmake.sh with ccache and conda's nvcc."""

import os
import shutil

import pytest

from building import installed
from toy import CHECKOUT

RECIPE = """\
package: {name: kernel, version: "1"}
source: {path: source}
build:
  script:
    content:
      - bash common/build-cmake.sh . -DCMAKE_CUDA_COMPILER=$BUILD_PREFIX/bin/nvcc
        -DCMAKE_CUDA_HOST_COMPILER=$CXX "-DCMAKE_CUDA_ARCHITECTURES=80-real;90-real;100-real"
      - cp ccache.log $RESULTS
    env: {CCACHE_DIR: '${{ env.get("RESULTS") }}/ccache', RESULTS: '${{ env.get("RESULTS") }}'}
requirements:
  build: [gxx_linux-64 14.*, cuda-nvcc 12.9.*, ccache, cmake, ninja]
"""
PROJECT = """\
cmake_minimum_required(VERSION 3.24)
project(kernel LANGUAGES CUDA)
add_library(kernel SHARED kernel.cu)
install(TARGETS kernel)
"""
KERNEL = "__global__ void kernel(int* p) {{\n#if __CUDA_ARCH__ == 900\n*p = {};\n#endif\n}}\n"


@pytest.mark.slow
def test_a_change_for_one_architecture_is_compiled_and_no_change_is_not(run, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(CHECKOUT / "recipes/common", source / "common")
    (source / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "recipe.yaml").write_text(RECIPE)

    def is_cached(value):
        (source / "kernel.cu").write_text(KERNEL.format(value))
        command = [installed("rattler-build"), "build", "--recipe", tmp_path / "recipe.yaml"]
        command += ["--output-dir", tmp_path / "output", "--channel", "conda-forge"]
        run(*command, env={**os.environ, "RESULTS": str(tmp_path)})
        return "cache_hit" in (tmp_path / "ccache.log").read_text().rpartition("kernel.cu")[2]

    assert [is_cached(value) for value in (1, 1, 2)] == [False, True, False]
