"""Runs tests/clients beside a channel's apex, conda-forge's PyTorch and the clients from PyPI."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from rattler import RepoDataRecord, Version

from apex_channel import SOURCES
from apex_channel.net.pip import Pip
from apex_channel.net.solver import Solver, Unsolvable
from apex_channel.testing.installers import CondaInstall, PipInstall, provide
from apex_channel.testing.runner import JUNIT_REPORT, Runner
from apex_channel.util.errors import InputError, UnavailableError
from apex_channel.util.files import display, emptied, locked
from apex_channel.util.junit import Tally, read_cases
from apex_channel.util.layout import Output
from apex_channel.util.memo import fingerprint
from apex_channel.util.progress import Progress, make_console

TESTS = SOURCES / "tests" / "clients"
# In order of preference. The clients' tokenizers has no wheel for 3.14, and PyTorch 2.5 cannot
# export on 3.13.
CLIENT_PYTHONS = ("3.12", "3.13", "3.11", "3.10")
# pip may not replace these: PyPI's torch is a CUDA build, and its apex is another project.
FROM_CONDA = {"apex": "apex", "pytorch": "torch", "torchvision": "torchvision"}
# The oldest Python and PyTorch of each client that does not run on all that apex does.
FLOORS = {"megatron-core": {"python": "3.12", "pytorch": "2.6"}}


def apex_spec(channel: Path, variant: str | None) -> str:
    """The spec for the channel's apex and a PyTorch that it was tested with, or for one variant."""
    builds = [path.stem.split("-")[-1] for path in channel.glob("*/apex-pytorch-[0-9]*.conda")]
    if not builds:
        raise InputError(
            f"{display(channel)} holds no apex. Publish one with a PyTorch that has a torchvision, "
            "as by `scripts/pixi run build-all --only cpu-pytorch2.10`, or name another folder "
            "with --channel."
        )
    if variant is None:
        return "apex-pytorch"
    tag = variant.replace("-", "_").replace(".", "") + "_"
    if not any(build.startswith(tag) for build in builds):
        raise InputError(
            f"{display(channel)} holds no apex for the variant {variant!r}. Publish it with "
            "build-all, or leave out --variant. `scripts/pixi run plan` lists the variants."
        )
    return f"apex-pytorch * {tag}*"


def _solve(solver: Solver, channel: Path, apex: str) -> list[RepoDataRecord]:
    specs = [apex, "torchvision", "hypothesis", "pip", "pytest", "setuptools <81"]
    reasons = []
    for python in CLIENT_PYTHONS:
        try:
            return solver.solve([*specs, f"python {python}.*"], solver.machine, first=[channel])
        except Unsolvable as error:
            reasons.append(error)
    raise UnavailableError(
        f"no apex in {display(channel)} installs on this machine with torchvision, which timm "
        f"needs. Publish another variant, or choose one with --variant.\n{reasons[0]}"
    )


def requirements_for(versions: Mapping[str, Version], tests: Path = TESTS) -> list[str]:
    """The lines of the lists, without the clients that need more than these conda packages."""
    too_new = [
        name
        for name, floors in FLOORS.items()
        if any(versions[package] < Version(floor) for package, floor in floors.items())
    ]
    lines = [line for path in sorted(tests.glob("*.txt")) for line in path.read_text().splitlines()]
    return [line for line in lines if line.split("==")[0] not in too_new]


def check_clients(output: Output, channel: Path, apex: str, tests: Path, more: list[str]) -> Tally:
    """The environment is kept for as long as its packages and the lists stay the same."""
    solver, folder, prefix = Solver(), output.clients, output.clients / f"env-{tests.name}"
    records = _solve(solver, channel, apex)
    versions = {record.name.normalized: record.version for record in records}
    shown = (r.file_name for r in records if r.name.normalized in ("apex", "pytorch", "python"))
    print("Testing", ", ".join(sorted(shown)), flush=True)
    wanted = requirements_for(versions, tests)
    wanted += [f"{FROM_CONDA[name]}=={versions[name]}.*" for name in FROM_CONDA]
    key = fingerprint([str(folder), wanted, sorted(f"{r.file_name} {r.sha256!r}" for r in records)])
    with locked(folder), emptied(folder / "run") as scratch:
        log = output.log("clients")
        # build-all and clean remove packages from the cache.
        with locked(output.root), Progress(make_console()).step("install the clients", log):
            (listed := scratch / "requirements.txt").write_text("\n".join(wanted))
            wheels = PipInstall(Pip(solver.network), [f"--requirement={listed}"])
            provide(prefix, [CondaInstall(solver, records), wheels], log, key)
        report = folder / JUNIT_REPORT
        report.unlink(missing_ok=True)
        command = shlex.join(["python", "-m", "pytest", f"--junitxml={report}", *more])
        runner = Runner(prefix, scratch, log=None)
        runner.run_tests([("the clients", f"cd {shlex.quote(str(tests))}\n{command}")])
        runner.tally.add(read_cases(report) if report.exists() else [])
    return runner.tally
