"""Runs tests/clients against the apex that a channel holds, in an environment of its own.

PyTorch and torchvision come from conda-forge, and the clients from PyPI. Arguments that are not
listed here go to pytest.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from rattler import RepoDataRecord, Version

from apex_channel.build.disk import CACHE_VARIABLE
from apex_channel.net.mirror import redact
from apex_channel.net.solver import Solver, Unsolvable
from apex_channel.testing.runner import FOREIGN_VARIABLES, THREADING
from apex_channel.util.errors import DriverError, InputError, SuiteError, UnavailableError
from apex_channel.util.files import display, locked
from apex_channel.util.junit import Tally
from apex_channel.util.layout import Output
from apex_channel.util.processes import Interrupted, raise_on_signals

CHECKOUT = Path(__file__).resolve().parent.parent
TESTS = CHECKOUT / "tests" / "clients"
# In order of preference. The clients' tokenizers has no wheel for 3.14, and PyTorch 2.5 cannot
# export on 3.13.
PYTHONS = ("3.12", "3.13", "3.11", "3.10")
# pip may not replace these: PyPI's torch is a CUDA build, and its apex is another project.
FROM_CONDA = ("apex", "torch", "torchvision")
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


def solve(solver: Solver, channel: Path, apex: str) -> list[RepoDataRecord]:
    specs = [apex, "torchvision", "hypothesis", "pip", "pytest", "setuptools <81"]
    reasons = []
    for python in PYTHONS:
        try:
            return solver.solve([*specs, f"python {python}.*"], solver.machine, first=[channel])
        except Unsolvable as error:
            reasons.append(error)
    raise UnavailableError(
        f"no apex in {display(channel)} installs on this machine with torchvision, which timm "
        f"needs. Publish another variant, or choose one with --variant.\n{reasons[0]}"
    )


def variables(prefix: Path) -> dict[str, str]:
    kept = {k: v for k, v in os.environ.items() if not k.startswith(FOREIGN_VARIABLES)}
    path = os.pathsep.join([str(prefix / "bin"), os.environ.get("PATH", os.defpath)])
    return THREADING | kept | {"PATH": path, "PYTHONNOUSERSITE": "1"}


def requirements_for(versions: dict[str, Version]) -> list[str]:
    """The lines of the lists, without the clients that need more than these conda packages."""
    too_new = [
        name
        for name, floors in FLOORS.items()
        if any(versions[package] < Version(floor) for package, floor in floors.items())
    ]
    lines = [line for path in sorted(TESTS.glob("*.txt")) for line in path.read_text().splitlines()]
    return [line for line in lines if line.split("==")[0] not in too_new]


def install_clients(prefix: Path, requirements: list[str], env: dict[str, str]) -> None:
    def pip(*arguments: str | Path) -> str:
        command = [prefix / "bin" / "python", "-m", "pip", *arguments]
        result = subprocess.run(command, env=env, cwd=prefix, capture_output=True, text=True)
        if result.returncode:
            raise UnavailableError(
                "pip cannot install the clients. Check the network and pip's settings, then run "
                f"again.\n{redact(result.stderr[-4000:])}"
            )
        return result.stdout

    present = pip("list", "--format=freeze").splitlines()
    constraints = prefix / "constraints.txt"
    constraints.write_text("".join(f"{p}\n" for p in present if p.split("==")[0] in FROM_CONDA))
    listed = prefix / "requirements.txt"
    listed.write_text("".join(f"{line}\n" for line in requirements))
    files = ("--requirement", listed.name, "--constraint", constraints.name)
    pip("install", "--only-binary=:all:", "--no-compile", *files)


def prepare(solver: Solver, records: list[RepoDataRecord], prefix: Path) -> None:
    """Makes the environment, unless the last one was made from the same packages and lists."""
    sources = sorted(f"{record.file_name} {record.sha256!r}" for record in records)
    sources += [str(prefix), *(path.read_text() for path in sorted(TESTS.glob("*.txt")))]
    digest = hashlib.sha256("\n".join(sources).encode()).hexdigest()
    # Written last, so an environment that was left half made is made again.
    stamp = prefix / "complete"
    if stamp.is_file() and stamp.read_text() == digest:
        return
    print(f"Installing {len(records)} packages and the clients in {display(prefix)}", flush=True)
    stamp.unlink(missing_ok=True)
    shutil.rmtree(prefix, ignore_errors=True)
    solver.install(records, prefix)
    requirements = requirements_for({record.name.normalized: record.version for record in records})
    install_clients(prefix, requirements, variables(prefix) | solver.network.variables())
    stamp.write_text(digest)


def run_tests(prefix: Path, report: Path, arguments: list[str]) -> None:
    report.unlink(missing_ok=True)
    command = [str(prefix / "bin" / "python"), "-m", "pytest", f"--junitxml={report}", *arguments]
    if status := subprocess.run(command, cwd=TESTS, env=variables(prefix)).returncode:
        raise SuiteError(f"the clients' tests ended with status {status}")
    if report.exists():
        tally = Tally()
        tally.add(report)
        print(f"GPU tests: {tally.gpu['passed']} passed, {tally.gpu['skipped']} not run")


def check(options: argparse.Namespace, pytest_arguments: list[str]) -> None:
    output = Output(options.output.expanduser().resolve())
    channel = Path(options.channel or output.channel).expanduser().resolve()
    apex = apex_spec(channel, options.variant)
    os.environ.setdefault(CACHE_VARIABLE, str(output.package_cache))
    solver = Solver()
    records = solve(solver, channel, apex)
    shown = (r.file_name for r in records if r.name.normalized in ("apex", "pytorch", "python"))
    print("Testing", ", ".join(sorted(shown)), flush=True)
    folder = output.clients
    with locked(folder):
        with locked(output.root):  # build-all and clean remove packages from the cache.
            prepare(solver, records, folder / "env")
        run_tests(folder / "env", folder / "junit.xml", pytest_arguments)


def main() -> int:
    parser = argparse.ArgumentParser(prog="test-clients", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--channel", metavar="FOLDER", help="the channel (default: that of the output folder)"
    )
    parser.add_argument(
        "--variant", metavar="ID", help="such as cpu-pytorch2.10 (default: the solver's choice)"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=CHECKOUT / "output",
        metavar="FOLDER",
        help="build-all's output folder, where the environment is kept (default: output)",
    )
    options, pytest_arguments = parser.parse_known_args()
    if "://" in (options.channel or ""):
        parser.error("--channel takes a folder, not a URL. Copy the channel to this machine.")
    try:
        check(options, pytest_arguments)
    except DriverError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except Interrupted as interruption:
        return interruption.exit_code
    except OSError as error:
        print(f"error: {error}. Check the path, its permissions and the disk.", file=sys.stderr)
        return UnavailableError.exit_code
    return 0


if __name__ == "__main__":
    raise_on_signals()
    status = main()
    sys.stdout.flush()
    # py-rattler's threads can crash an interpreter that is shutting down.
    os._exit(status)
