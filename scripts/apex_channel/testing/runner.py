"""Installs a variant into a clean environment and runs its recipes' tests there."""

import os
import shlex
import subprocess
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rattler import RepoDataRecord
from rattler.shell import ActivationVariables, Shell, activate

from apex_channel.build.audit import audit
from apex_channel.net.solver import Solver, with_cuda_driver
from apex_channel.plan.planner import VariantPlan
from apex_channel.plan.recipes import Build, RecipeTest, installed
from apex_channel.util.errors import AuditError, SuiteError, UnavailableError
from apex_channel.util.junit import Tally
from apex_channel.util.processes import run_logged

JUNIT_REPORT = "junit.xml"
# These would bring another environment's modules or settings into the tests.
FOREIGN_VARIABLES = ("CONDA_", "PIXI_", "PYTEST_", "PYTHON", "VIRTUAL_ENV")
# Tests run side by side. Two threads still exercise parallel code, and must not spin when idle.
THREADING = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}


def plain_variables() -> dict[str, str]:
    """This process's, less those that tie a Python to the driver's environment or the user's."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(FOREIGN_VARIABLES)}
    return kept | {"PYTHONNOUSERSITE": "1", "PYTHONUNBUFFERED": "1"}


def install_variant(
    plan: VariantPlan, python: str | None, channel: Path, prefix: Path, solver: Solver, log: Path
) -> list[Build]:
    """Installs as a user would, from a channel that holds just the variant's packages.

    Returns those of them that were installed, and their alternatives, which must solve too.
    """
    chosen = {build.name: build.spec for build in installed(plan.builds)}
    others = [b for b in plan.builds if chosen.get(b.name, b.spec) != b.spec]
    specs = plan.test_requirements
    specs += [f"python {python}.*"] if python else []
    # A CUDA variant is tested without a driver too. Its GPU tests then skip themselves.
    machine = with_cuda_driver(solver.machine, plan.variant.cuda)
    try:
        for other in others:
            solver.solve([*(chosen | {other.name: other.spec}).values()], machine, first=[channel])
        records = solver.solve([*chosen.values(), *specs], machine, first=[channel])
        install_logged(records, prefix, solver, log)
    except UnavailableError as error:
        raise SuiteError(f"the packages do not install: {error}") from error
    names = {record.name.normalized for record in records}
    return [build for build in plan.builds if build.name in names]


def install_logged(records: list[RepoDataRecord], prefix: Path, solver: Solver, log: Path) -> None:
    with log.open("a", encoding="utf-8") as file:
        file.writelines(f"{name}\n" for name in sorted(r.file_name for r in records))
        print(f"Installing {len(records)} packages", file=file)
    solver.install(records, prefix)


def audit_packages(builds: list[Build], prefix: Path, log: Path) -> None:
    faults = []
    for build in installed(builds):
        with log.open("a", encoding="utf-8") as file:
            print(f"Auditing {build.id}", file=file)
        faults += audit(prefix, build.name, build.promises)
    if faults:
        raise AuditError("\n".join(["the audit found:", *faults]))


def run_tests(
    plan: VariantPlan, prefix: Path, scratch: Path, log: Path, tally: Tally, time_limit: float
) -> None:
    tests = [(build.name, test) for build in plan.builds for test in build.tests]
    if not tests:
        raise SuiteError(
            f"no test ran: no recipe of {plan.id} has one. Add a `script` under `tests:` to one."
        )
    Runner(prefix, scratch, log, time_limit).run_tests(tests, tally)


@dataclass
class Runner:
    """Runs scripts in an activated environment, each in an empty folder below `scratch`."""

    prefix: Path
    scratch: Path
    log: Path
    time_limit: float | None = None  # In seconds, for all the scripts together.
    variables: Mapping[str, str] = field(default_factory=dict)
    _started: float = field(default_factory=time.monotonic)

    def run(self, name: str, script: str) -> int:
        """`name` becomes that of the folder. Returns the exit status."""
        env = {**THREADING, **plain_variables(), **self.variables, "PREFIX": str(self.prefix)}
        if (self.prefix / "pyvenv.cfg").exists():
            activation = shlex.join(["source", str(self.prefix / "bin" / "activate")])
        else:
            activation = activate(self.prefix, ActivationVariables(), Shell.bash).script
        folder = self.scratch / name
        folder.mkdir()
        file = folder.with_suffix(".sh")
        file.write_text(f"{activation}\nset -eo pipefail\n{script}\n", encoding="utf-8")
        left = self.time_limit and self._started + self.time_limit - time.monotonic()
        try:
            return run_logged(["bash", file], self.log, folder, env, left)
        except subprocess.TimeoutExpired:
            raise SuiteError(
                f"stopped at the time limit of {self.time_limit} seconds. If nothing hangs, "
                "raise --test-timeout."
            ) from None

    def run_tests(self, tests: Iterable[tuple[str, RecipeTest]], tally: Tally) -> None:
        """Takes each test with its package's name, and adds the report it leaves to `tally`.

        A script that leaves no report is judged by its exit status alone.
        """
        for number, (package, test) in enumerate(tests):
            status = self.run(f"test-{number}", test.script)
            report, own = self.scratch / f"test-{number}" / JUNIT_REPORT, Tally()
            if report.exists():
                own.add(report)
                tally.all += own.all
                tally.gpu += own.gpu
            if status != 0:
                raise SuiteError(f"the tests of {package} ended with status {status}")
            if own.all["failed"]:
                raise SuiteError(f"the tests of {package} report failures in {JUNIT_REPORT}")
            # A package may have only GPU tests, as long as another's tests do run.
            needs_gpu = own.gpu and own.gpu == own.all
            if report.exists() and not own.all["passed"] and not needs_gpu:
                found = "every case as skipped" if own.all else "no case"
                raise SuiteError(
                    f"no test of {package} ran: its {JUNIT_REPORT} lists {found}. Check how its "
                    "tests are chosen, and why they skip."
                )
        if tally.all["skipped"] and not tally.all["passed"]:
            raise SuiteError(
                "no test ran: all of them need a GPU, and were skipped. Add one that needs none, "
                "or run on a machine with a GPU."
            )
