"""The kernels' HIP side, on the emulator of waves of 64 lanes in tests/emulator."""

import ctypes
import math
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from apex_channel.net.solver import Solver
from toy import CHECKOUT
from users import clean_variables

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="not run: needs x86-64")

# The other tests leave nearly all of these in the package cache.
TOOLS = ["python 3.11.*", "pytorch 2.10.* cpu_mkl*", "pytest", "hypothesis", "numpy"]
TOOLS += ["gxx_impl_linux-64 14.*", "sysroot_linux-64 2.17.*", "make"]


class Copy:
    """Of the sources, with all that the emulator needs."""

    def __init__(self, root):
        self.root, prefix, solver = root, root / "env", Solver()
        for folder in ("csrc", "python", "tests/emulator", "tests/suite"):
            shutil.copytree(CHECKOUT / folder, root / folder)
        solver.install(solver.solve(TOOLS, solver.machine), prefix)
        self.env = clean_variables(Path.home())
        self.env["PATH"] = f"{prefix}/bin:{self.env['PATH']}"
        self.env |= {"CXX": "x86_64-conda-linux-gnu-g++", "MAKEFLAGS": "-j1"}

    def run(self, *command, status=0):
        result = subprocess.run(
            command, cwd=self.root, env=self.env, capture_output=True, text=True
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout

    def emulate(self, *arguments, status=0):
        return self.run("python", "tests/emulator/run.py", "--tb=short", *arguments, status=status)


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    root = tmp_path_factory.mktemp("emulator")
    yield Copy(root)
    shutil.rmtree(root)


def assert_every_kernel_ran(output):
    sources = (path.read_text() for path in (CHECKOUT / "csrc/kernels").rglob("*.cu*"))
    count = sum(source.count("__global__") for source in sources)
    assert f"\n{count - 2} of {count} kernels ran" in output


def test_the_quick_part_passes_and_launches_every_kernel(copy):
    output = copy.emulate("--quick")
    assert_every_kernel_ran(output)
    assert "skipped" not in output


@pytest.mark.slow
def test_the_whole_run_passes(copy):
    assert_every_kernel_ran(copy.emulate())


def test_a_kernel_that_no_test_launches_fails_the_run(copy):
    output = copy.emulate("--quick", "-k", "swiglu", status=1)
    assert re.search(r"= \d+ passed, \d+ deselected", output)
    assert "FAILED: rotate ran in no test that passed" in output
    assert "FAILED: swiglu" not in output


def test_a_planted_assumption_of_32_lanes_fails_the_run(copy):
    # With waves of 32 lanes, this changes nothing.
    source = copy.root / "csrc/kernels/contrib/batch_norm.cu"
    right = source.read_text()
    assert right.count("mask < wave_width()") == 1
    source.write_text(right.replace("mask < wave_width()", "mask < 32"))
    try:
        output = copy.emulate("--quick", "--partial", "-k", "each_walk", "-x", status=1)
    finally:
        source.write_text(right)
    assert "FAILED test_channels.py::test_each_walk" in output
    assert "Tensor-likes are not close" in output


@pytest.fixture(scope="module")
def launch(copy):
    """Launches a kernel of faults.cu, and returns its output or raises the error."""
    copy.run("make", "-C", "tests/emulator", "../../build/emulator/quick/libfaults.so")
    library = ctypes.CDLL(str(copy.root / "build/emulator/quick/libfaults.so"))
    library.apex_last_error.restype = ctypes.c_char_p

    def launch(name):
        out = (ctypes.c_float * 128)()
        if library.apex_fault(name.encode(), out):
            raise RuntimeError(library.apex_last_error().decode())
        return list(out)

    return launch


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            "half a wave shuffles",
            "thread 0 is at a shuffle with mask 1, but thread 32 has returned",
        ),
        ("half a wave exists", "thread 64 shuffles with thread 96, which is not in its wave"),
        ("a lane returns", r"barrier of faults.cu:\d+, but thread 63 has returned.*return_early"),
        ("a wave returns", "but thread 64 has returned"),
        ("two barriers", r"faults.cu:(\d+), but thread 64 is at the barrier of faults.cu:(?!\1)"),
        ("past the bounds", "97 threads in a block, where the limit is 96"),
        ("a large block", "1088 threads in a block, where the limit is 1024"),
        ("a long grid", "4294967296 threads along x"),
        ("a high grid", "65536 blocks along y or z"),
        ("an empty grid", "the launch is empty"),
        ("large arguments", "4097 bytes of arguments"),
        ("too much dynamic", "65537 bytes of shared memory"),
        ("too much in all", "65537 bytes of shared memory"),
        ("past the dynamic", "wrote past its 16 bytes"),
    ],
)
def test_a_faulty_launch_is_an_error_and_harms_no_later_one(launch, fault, message):
    with pytest.raises(RuntimeError, match=message):
        launch(fault)
    assert launch("no fault in a shuffle")[:64] == [lane ^ 32 for lane in range(64)]
    assert launch("no fault in shared memory") == [thread ^ 64 for thread in range(128)]


def test_without_its_barrier_each_wave_in_turn_reads_nan(launch):
    runs = [launch("no barrier") for _ in range(2)]
    spoilt = [[thread for thread, value in enumerate(out) if math.isnan(value)] for out in runs]
    assert sorted(spoilt) == [list(range(64)), list(range(64, 128))]
