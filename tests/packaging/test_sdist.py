"""The sdist, really compiled and tested away from the checkout."""

import json
import os
import re
import shlex
import shutil
import sys

import pytest

from apex_channel.build.audit.elf import read_binary
from apex_channel.build.sdist import write_sdist
from apex_channel.plan.promises import read_promises
from apex_channel.util.layout import Project
from toy import CHECKOUT

pytestmark = pytest.mark.slow


@pytest.fixture
def sdist(tmp_path):
    return write_sdist(Project(CHECKOUT), tmp_path)


@pytest.fixture
def create(run, new_user, tmp_path):
    def create(*specs):
        caches = {"HOME": os.environ["HOME"]}
        options = ["--yes", "--override-channels", "--channel", "conda-forge"]
        run("mamba", "create", *options, "-p", tmp_path / "conda", *specs, env=new_user | caches)
        return tmp_path / "conda"

    return create


@pytest.fixture
def user(new_user, tmp_path):
    """With a system toolkit that leaves a trace if anything runs it."""
    (nvcc := tmp_path / "system/bin/nvcc").parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\ntouch {tmp_path}/system/ran\nexit 1\n")
    nvcc.chmod(0o755)
    (tmp_path / "system/include").mkdir()
    (tmp_path / "system/include/cuda_runtime.h").write_text("#error the system's header\n")
    toolkit = dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT"), f"{tmp_path}/system")
    yield (
        new_user
        | toolkit
        | {
            "PATH": f"{nvcc.parent}:/usr/local/bin:/usr/bin:/bin",
            "CUDACXX": str(nvcc),
            "CPATH": f"{tmp_path}/system/include",
            "OMP_NUM_THREADS": "1",
        }
    )
    assert not (tmp_path / "system/ran").exists()


def activated(prefix, *command):
    """As after `conda activate`, which runs the compilers' scripts."""
    script = f"""
        export CONDA_PREFIX={shlex.quote(str(prefix))}
        PATH=$CONDA_PREFIX/bin:$PATH
        shopt -s nullglob
        for one in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$one"; done
        exec "$@"
    """
    return "bash", "-c", script, "bash", *command


def check(run, prefix, env, folder):
    """Runs the shipped suite, and returns the installed package's folder."""
    (folder / "pytest.ini").touch()
    printed = run(
        prefix / "bin/python", "-m", "pytest", "--pyargs", "apex.tests", env=env, cwd=folder
    )
    print(printed.splitlines()[-1])
    assert int(re.search(r"(\d+) passed", printed)[1]) > 500
    return next(prefix.glob("lib/python3.*/site-packages/apex"))


def test_pip_builds_beside_the_oldest_cpu_torch_of_conda(run, create, user, sdist, tmp_path):
    prefix = create("python=3.9", "pytorch=2.1=cpu*", "pip", "pytest", "hypothesis", "gxx_linux-64")
    printed = run(*activated(prefix, "pip", "install", sdist), env=user, cwd=tmp_path)
    assert re.search(r"Successfully installed apex-[\d.]+\+cpu\.sdist\n", printed)
    package = check(run, prefix, user, tmp_path)
    assert set(os.listdir(package / "lib")) == {"libapex-cpu.so.1", "libapex-binding.so"}
    assert json.loads((package / "build.json").read_text())["toolkit"] == "cpu"


def test_uv_builds_beside_pips_old_abi_with_condas_nvcc(run, create, user, sdist, tmp_path):
    uv, venv = shutil.which("uv"), tmp_path / "venv"
    # A Python from outside conda runs on the system's libstdc++, which is the harder case.
    system = shutil.which("python3", path="/usr/bin")
    run(uv, "venv", "--python", system or sys.executable, venv, env=user)
    install = uv, "pip", "install", "--python", venv
    run(*install, "torch==2.5.1", "numpy", "setuptools", "pytest", "hypothesis", env=user)
    assert "cuda-nvcc=12.4" in run(*install, sdist, env=user, status=1)

    prefix = create("cuda-nvcc=12.9")
    env = user | {"TORCH_CUDA_ARCH_LIST": "9.0"}
    verbose = "bash", "-c", '"$@" --verbose 2>&1', "bash", *install, sdist
    printed = run(*activated(prefix, *verbose), env=env, cwd=tmp_path)
    package = check(run, venv, user, tmp_path)
    built = json.loads((package / "build.json").read_text())
    assert built["toolkit"] == "cuda129"
    assert built["architectures"] == ["90-real"]
    kernels = read_binary(package, "lib/libapex.so.1", read_promises({"gpu_code": ""}))
    assert {code for unit in kernels.gpu_units for code in unit.code} == {"sm_90"}
    assert not [name for name in kernels.needed if "cuda" in name or "stdc++" in name]
    # The system's nvcc may have the same version, so the path is the proof.
    assert f"-DCMAKE_CUDA_COMPILER={prefix}/bin/nvcc" in printed
