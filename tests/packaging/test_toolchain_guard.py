"""The recipes' build script refuses whatever does not come from conda."""

import shlex
import shutil

import pytest

from toy import CHECKOUT, CPU, Toy

RECIPE = """\
package: {name: probe, version: "1.0"}
source:
  - {path: ../../source, target_directory: source}
  - {path: ../common, target_directory: common}
requirements:
  build: [gxx_linux-64 11.*, sysroot_linux-64 2.17.*, cmake >=3.27, ninja]
tests:
  - script:
      - test -s $PREFIX/lib/libprobe.so
"""
CMAKE = """\
cmake_minimum_required(VERSION 3.27)
project(probe CXX)
add_library(probe SHARED probe.cpp)
install(TARGETS probe)
"""


@pytest.fixture
def probe(tmp_path):
    """A project with one C++ library, built by the real recipes' script."""
    toy = Toy(tmp_path / "probe")
    shutil.copytree(CHECKOUT / "recipes/common", toy.root / "recipes/common")
    toy.write("variants/cpu.yaml", "toolkit: cpu\npytorch: 2.10\n")
    toy.write("recipes/probe/recipe.yaml", RECIPE)
    toy.write("recipes/probe/build.sh", "bash common/build-cmake.sh source\n")
    toy.write("source/CMakeLists.txt", CMAKE)
    toy.write("source/probe.cpp", "#include <cstddef>\nstd::size_t probe() { return 1; }\n")
    return toy


def test_condas_own_toolchain_passes(probe):
    probe.run("build-all")
    assert probe.results() == {CPU: "published"}
    assert next(probe.output.glob("logs/probe-*")).read_text().count("paths, 0 foreign") == 3


def test_a_foreign_compiler_header_and_library_are_each_named(probe, tmp_path):
    toolkit = tmp_path / "system-toolkit"
    toolkit.mkdir()
    (toolkit / "toolkit.h").write_text("#pragma once\n")
    (toolkit / "libtoolkit.a").write_text("!<arch>\n")
    (toolkit / "c++").write_text('#!/bin/sh\nexec x86_64-conda-linux-gnu-c++ "$@"\n')
    (toolkit / "c++").chmod(0o755)
    probe.edit("source/probe.cpp", "#include", "#include <toolkit.h>\n#include")
    # The header is reached through a link that lies among the sources.
    probe.write(
        "recipes/probe/build.sh",
        f"toolkit={shlex.quote(str(toolkit))}\n"
        'ln -s "$toolkit" vendored\n'
        'bash common/build-cmake.sh source -DCMAKE_CXX_COMPILER="$toolkit/c++" '
        '-DCMAKE_CXX_FLAGS="-isystem $PWD/vendored" '
        '-DCMAKE_CXX_STANDARD_LIBRARIES="-L$toolkit -ltoolkit"\n',
    )
    out = probe.run("build-all", status=3)
    for kind, name in [("compiler", "c++"), ("header", "toolkit.h"), ("library", "libtoolkit.a")]:
        assert f"error: {kind} from outside the conda environments: {toolkit / name}" in out
