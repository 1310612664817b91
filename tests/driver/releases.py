"""Real channels for the tests that install. A variable can name one that is built already.

APEX_TEST_CPU_CHANNEL    build-all --only cpu-pytorch2.10
APEX_TEST_GPU_CHANNEL    the same, with --only cuda129-pytorch2.10 too
APEX_TEST_FIRST_CHANNEL  those two variants of release 0.1.0
APEX_TEST_PACKAGES       a package cache that outlives the run
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

from toy import CHECKOUT, CPU, GPU, SHARED_CACHE, Toy
from users import clean_variables

FIRST_RELEASE = "8480538"
BOTH = ("--only", CPU, "--only", GPU)
_built = {}


def _given(name):
    value = os.environ.get(f"APEX_TEST_{name}")
    return value and Path(value).resolve()


def cpu_channel(request):
    return _given("CPU_CHANNEL") or request.getfixturevalue("cpu_variant").output / "apex-channel"


def gpu_channel(request):
    return _given("GPU_CHANNEL") or _once(_build_this, request)


def first_channel(request):
    return _given("FIRST_CHANNEL") or _once(_build_first, request)


def package_cache(request):
    return _given("PACKAGES") or request.getfixturevalue("cpu_variant").root / "pkgs"


def copy_channel(channel, folder):
    """mamba fails on a URL with a space, which the fixture cpu_variant has."""
    return shutil.copytree(channel, folder / "apex-channel")


def _once(build, request):
    if build not in _built:
        _built[build] = build(request.getfixturevalue("tmp_path_factory").mktemp("release"))
    return _built[build] / "output/apex-channel"


def _build_this(folder):
    Toy(folder).run("build-all", "--project", str(CHECKOUT), *BOTH)
    return folder


def _build_first(clone):
    subprocess.run(["git", "clone", "--no-checkout", CHECKOUT, clone], check=True)
    subprocess.run(["git", "checkout", FIRST_RELEASE], cwd=clone, check=True)
    # No test runs its kernels, so one architecture will do.
    variant = clone / "variants/cuda129.yaml"
    variant.write_text(re.sub("(?m)^(cuda_architectures:).*", r"\1 90-real", variant.read_text()))
    env = clean_variables(Path.home()) | {"RATTLER_CACHE_DIR": str(SHARED_CACHE)}
    subprocess.run([clone / "scripts/pixi", "run", "build-all", *BOTH], env=env, check=True)
    return clone
