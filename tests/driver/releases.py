"""Real channels for the tests that install. A variable can name one that is built already.

APEX_TEST_CPU_CHANNEL    build-all --only cpu-pytorch2.10
APEX_TEST_GPU_CHANNEL    the same, with --only cuda129-pytorch2.10 too
APEX_TEST_FIRST_CHANNEL  those two variants of release 0.1.0
APEX_TEST_PACKAGES       a package cache that outlives the run
"""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

from toy import CHECKOUT, CPU, GPU, Toy
from users import clean_variables

FIRST_RELEASE = "8480538"
BOTH = ("--only", CPU, "--only", GPU)


def _given(name):
    value = os.environ.get(f"APEX_TEST_{name}")
    return value and Path(value).resolve()


def cpu_channel(request):
    return _given("CPU_CHANNEL") or request.getfixturevalue("cpu_variant").output / "apex-channel"


def gpu_channel(request):
    return _given("GPU_CHANNEL") or _build_this(request.getfixturevalue("tmp_path_factory"))


def first_channel(request):
    return _given("FIRST_CHANNEL") or _build_first(request.getfixturevalue("tmp_path_factory"))


def package_cache(request):
    return _given("PACKAGES") or request.getfixturevalue("cpu_variant").root / "pkgs"


def copy_channel(channel, folder):
    """mamba fails on a URL with a space, which the fixture cpu_variant has."""
    return shutil.copytree(channel, folder / "apex-channel")


@cache
def _build_this(folders):
    maintainer = Toy(folders.mktemp("release"))
    maintainer.run("build-all", "--project", str(CHECKOUT), *BOTH)
    return maintainer.output / "apex-channel"


@cache
def _build_first(folders):
    clone = folders.mktemp("first")
    subprocess.run(["git", "clone", "--no-checkout", CHECKOUT, clone], check=True)
    subprocess.run(["git", "checkout", FIRST_RELEASE], cwd=clone, check=True)
    build = [clone / "scripts/pixi", "run", "build-all", *BOTH]
    subprocess.run(build, env=clean_variables(Path.home()), check=True)
    return clone / "output/apex-channel"
