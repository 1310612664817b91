#!/usr/bin/env python3
"""Test and time the conda-built kernels on a GPU machine that has no conda and no network.

Takes libapex out of its conda package, compiles csrc/host, and runs the shipped tests on both
paths, compute-sanitizer, the benchmarks and, given their wheels, the clients. It installs nothing.
It needs cmake, a C++ compiler, pytest and hypothesis, and uses pytest-xdist if that is there. With
--wheel it unpacks that instead, and needs neither cmake nor a compiler.
"""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
CHANNEL = CHECKOUT / "output" / "apex-channel"
SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")
STEPS = ("tests", "base-path", *SANITIZERS, "benchmarks", "clients")
WORK = CHECKOUT / "build" / "gpu-check"
CLIENTS = WORK / "clients"
# memcheck runs every test. The other tools run these, which reach every kernel of libapex.
KERNEL_TESTS = (
    *("adam_kernels.py", "contrib_optimizers.py", "lean_adam.py", "masters.py", "multi_tensor.py"),
    *("optimizer_kernels.py", "scaling.py", "norm_kernels.py", "group_norm.py", "channels.py"),
    *("softmax.py", "cross_entropy.py", "focal_loss.py", "transducer.py", "index_mul_2d.py"),
    *("rope.py", "swiglu.py", "transformer_block.py", "halos.py"),
    "linear_cross_entropy.py::test_vocabularies",
    "linear_cross_entropy.py::test_a_block_that_takes_many_rows",
    "mlp.py::test_a_bias_gradient_over_many_rows",
)
# racecheck crashes in cuBLAS's 16-bit products on Hopper, even when told to leave them alone.
WITHOUT_PRODUCTS = "not ((vocabularies or bias_gradient) and float16)"
# GroupNorm in fp64 is PyTorch's arithmetic, whose long sums read scratch that nothing has written.
WITHOUT_LONG_SUMS = "not (samples_of_any_size and float64)"
# Memory pools need PyTorch's cache. The same checks run on gloo, with stand-ins for the pools.
WITHOUT_POOLS = "not (test_sharded_ranks and nccl)"
HOW_TO_GET_WHEELS = "Download the wheels as docs/developing/testing.md says, into an empty folder."

Command = list[str | Path]


class SetupError(Exception):
    """Something that the check needs is missing. The message names the remedy."""


def require_program(name: str, remedy: str) -> None:
    if not shutil.which(name):
        raise SetupError(f"{name} is not on PATH. {remedy}")


def run_quietly(*command: str | Path, folder: Path) -> None:
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        shown = " ".join(map(str, command))
        raise SetupError(f"`{shown}` failed:\n{(result.stdout + result.stderr)[-4000:]}")


def find_package() -> Path:
    """Return the channel's latest libapex for its newest CUDA."""
    packages = list(CHANNEL.glob("*/libapex-[0-9]*-cuda*.conda"))
    if not packages:
        raise SetupError(
            f"{CHANNEL} holds no libapex for CUDA. Build one with "
            "`scripts/pixi run build-all --only 'cuda*'`, or name one with --libapex."
        )
    return max(packages, key=lambda p: (re.findall(r"cuda\d+", p.name), p.stat().st_mtime))


def take_libapex(source: Path, scratch: Path, target: Path) -> None:
    if not source.is_file():
        raise SetupError(
            f"{source} does not exist. Give --libapex a .conda file or a libapex.so.N."
        )
    libraries = [source]
    if source.suffix == ".conda":
        # cmake reads both layers of the format, zip and zstd; Python before 3.14 does not.
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        run_quietly("cmake", "-E", "tar", "xf", source.resolve(), folder=scratch)
        for archive in scratch.glob("pkg-*"):
            run_quietly("cmake", "-E", "tar", "xf", archive, folder=scratch)
        libraries = list(scratch.glob("lib/libapex.so.*"))
    if not libraries or not libraries[0].name.startswith("libapex.so."):
        raise SetupError(f"{source} holds no libapex.so.N. Name the libapex package instead.")
    shutil.copy(libraries[0], target)


def build_host(build: Path, prefix: Path) -> None:
    build.mkdir(exist_ok=True)
    run_quietly("cmake", CHECKOUT / "csrc" / "host", "-DCMAKE_BUILD_TYPE=Release", folder=build)
    run_quietly("cmake", "--build", ".", "--parallel", folder=build)
    run_quietly("cmake", "--install", ".", "--prefix", prefix, folder=build)


def stage(libapex: Path, work: Path) -> Path:
    """Lay apex out in a folder for PYTHONPATH, as its wheel would, and return that folder."""
    require_program("cmake", "It unpacks libapex and builds csrc/host.")
    site = work / "site"
    shutil.rmtree(site, ignore_errors=True)
    shutil.copytree(CHECKOUT / "python", site, ignore=shutil.ignore_patterns("pyproject.toml"))
    shutil.copytree(CHECKOUT / "tests" / "suite", site / "apex" / "tests")
    (version,) = re.findall(r'__version__ = "(.+)"', (site / "apex" / "__init__.py").read_text())
    (site / f"apex-{version}.dist-info").mkdir()
    (site / f"apex-{version}.dist-info" / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: apex\nVersion: {version}\n"
    )
    (site / "apex" / "lib").mkdir()
    take_libapex(libapex, work / "package", site / "apex" / "lib")
    build_host(work / "host", site / "apex")
    # Keeps pytest from adopting the checkout's configuration.
    (site / "pytest.ini").touch()
    return site


def stage_wheel(wheel: Path, work: Path) -> Path:
    """Unpack a wheel into a folder for PYTHONPATH, and return that folder."""
    site = work / "site"
    remedy = "Give --wheel a GPU toolkit's file from output/wheels."
    try:
        with zipfile.ZipFile(wheel) as archive:
            if "apex/lib/libapex.so.1" not in archive.namelist():
                raise SetupError(f"{wheel} holds no libapex.so.1. {remedy}")
            shutil.rmtree(site, ignore_errors=True)
            archive.extractall(site)
    except (OSError, zipfile.BadZipFile) as error:
        raise SetupError(f"cannot unpack {wheel}: {error}. {remedy}") from error
    (site / "pytest.ini").touch()
    return site


def unpack_clients(wheels: Path, target: Path) -> None:
    """Unpack the wheels into one folder, where they hide the machine's releases of the same."""
    # pytest depends on packaging.
    from packaging.tags import sys_tags
    from packaging.utils import parse_wheel_filename

    found: dict[str, Path] = {}
    usable = set(sys_tags())
    try:
        for wheel in sorted(wheels.glob("*.whl")):
            name, _, _, tags = parse_wheel_filename(wheel.name)
            if name in found:
                raise SetupError(f"{wheels} holds two wheels of {name}. {HOW_TO_GET_WHEELS}")
            if not tags & usable:
                raise SetupError(f"{wheel} is not for {sys.executable}. {HOW_TO_GET_WHEELS}")
            found[name] = wheel
        listed = (CHECKOUT / "tests" / "clients" / "clients.txt").read_text()
        if missing := [n for n in re.findall(r"^[\w-]+", listed, re.MULTILINE) if n not in found]:
            raise SetupError(f"{wheels} has no wheel of {', '.join(missing)}. {HOW_TO_GET_WHEELS}")
        shutil.rmtree(target, ignore_errors=True)
        for wheel in found.values():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(target)
    except (ValueError, zipfile.BadZipFile) as error:
        raise SetupError(f"{wheel} is no wheel: {error}. {HOW_TO_GET_WHEELS}") from error


def pytest_command(*arguments: str | Path) -> Command:
    workers = min(8, len(os.sched_getaffinity(0)))
    parallel = ["-n", str(workers), "--dist=loadgroup"] if importlib.util.find_spec("xdist") else []
    return [sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short", *parallel, *arguments]


def command_for(step: str, reports: Path) -> tuple[Command, dict[str, str]]:
    """Return a step's command, and what it adds to the environment."""
    threads = {"OMP_NUM_THREADS": "2"}
    if step == "tests":
        return pytest_command("apex/tests", f"--junitxml={reports / 'junit.xml'}"), threads
    if step == "base-path":
        return pytest_command("apex/tests"), {**threads, "APEX_FAST_PATH": "0"}
    if step == "clients":
        tests = CHECKOUT / "tests" / "clients"
        # To show a warning, xdist imports its module from several threads, which can deadlock.
        options = "-p", "no:warnings", f"--junitxml={reports / 'clients.xml'}"
        return pytest_command(tests, *options), threads
    if step == "benchmarks":
        files: Command = ["--json", reports / "benchmarks.json"]
        if importlib.util.find_spec("matplotlib"):
            files += ["--chart", reports / "benchmarks.svg"]
        return [sys.executable, "-m", "benchmarks", *files], {}
    sanitizer: Command = ["compute-sanitizer", f"--tool={step}", "--error-exitcode=1"]
    sanitizer += ["--target-processes=all"]
    # initcheck must see what PyTorch's kernels write, too.
    sanitizer += [] if step == "initcheck" else ["--kernel-name=kns=apex"]
    # NCCL probes for its kernels with calls that fail. libapex raises if one of its own does.
    sanitizer += ["--report-api-errors=no"]
    # Without PyTorch's cache each tensor is an allocation, whose bounds memcheck knows. Graphs
    # cannot be captured then.
    environment = {**threads, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "APEX_SANITIZER": step}
    chosen = ["-m", "gpu and not huge and not graph"]
    if step == "memcheck":
        chosen += ["-k", WITHOUT_POOLS, "apex/tests"]
    else:
        chosen += ["-k", f"{WITHOUT_PRODUCTS} and {WITHOUT_LONG_SUMS}"]
        chosen += [f"apex/tests/test_{name}" for name in KERNEL_TESTS]
    return sanitizer + pytest_command(*chosen), environment


def run_step(step: str, site: Path, reports: Path) -> bool:
    command, extra = command_for(step, reports)
    folders = [site, CLIENTS if step == "clients" else CHECKOUT, os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(str(folder) for folder in folders if folder)
    log = reports / f"{step}.log"
    with log.open("w") as file:
        environment = {**os.environ, **extra, "PYTHONPATH": path}
        result = subprocess.run(command, cwd=site, env=environment, stdout=file, stderr=file)
    shown = 80 if step == "benchmarks" else 40 if result.returncode else 4
    print(*log.read_text(errors="replace").splitlines()[-shown:], sep="\n")
    return result.returncode == 0


def check_machine(steps: list[str]) -> None:
    for module in ("torch", "pytest", "hypothesis"):
        if not importlib.util.find_spec(module):
            raise SetupError(f"{sys.executable} has no {module}. Use a Python that has it.")
    import torch

    if not torch.cuda.is_available():
        raise SetupError("PyTorch sees no GPU, so nothing was run. Use a machine with one.")
    if set(steps) & set(SANITIZERS):
        require_program("compute-sanitizer", "Add it, or run only `tests benchmarks`.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"of {', '.join(STEPS)} (all)")
    parser.add_argument(
        "--clients",
        type=Path,
        metavar="FOLDER",
        help="wheels, without which there is no step clients",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--libapex", type=Path, help="a .conda file (the channel's newest)")
    source.add_argument(
        "--wheel", type=Path, metavar="FILE", help="a wheel of apex, to test as it is"
    )
    parser.add_argument("--reports", type=Path, default=CHECKOUT / "output" / "gpu-check")
    options = parser.parse_args()
    steps = options.steps or [step for step in STEPS if step != "clients" or options.clients]
    reports = options.reports.resolve()
    if unknown := [step for step in steps if step not in STEPS]:
        parser.error(f"unknown step {unknown[0]!r}. Choose from {', '.join(STEPS)}.")
    if "clients" in steps and not options.clients:
        parser.error(f"the step clients needs --clients FOLDER. {HOW_TO_GET_WHEELS}")

    try:
        check_machine(steps)
        package = options.wheel or options.libapex or find_package()
        for folder in (WORK, reports):
            folder.mkdir(parents=True, exist_ok=True)
        if "clients" in steps:
            unpack_clients(options.clients, CLIENTS)
        if options.wheel:
            print(f"== {package.name}: unpacking", flush=True)
            site = stage_wheel(package, WORK)
        else:
            print(f"== {package.name}: building csrc/host", flush=True)
            site = stage(package, WORK)
    except SetupError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2

    results = []
    for step in steps:
        print(f"== {step}", flush=True)
        start = time.monotonic()
        results.append((step, run_step(step, site, reports), time.monotonic() - start))
    print(f"== logs are in {reports}")
    for step, passed, seconds in results:
        print(f"{step:<12}{'passed' if passed else 'FAILED':<8}{seconds:>5.0f} s")
    return 0 if all(passed for _, passed, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
