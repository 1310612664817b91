"""Installs a variant into a clean environment and runs its recipes' tests there."""

import os
from pathlib import Path

from rattler.shell import ActivationVariables, Shell, activate

from apex_channel.audit import audit
from apex_channel.environments import Solver, with_cuda_driver
from apex_channel.errors import AuditError, SuiteError, UnavailableError
from apex_channel.junit import Tally
from apex_channel.plan import VariantPlan
from apex_channel.processes import run_logged
from apex_channel.recipes import Build, installed

JUNIT_REPORT = "junit.xml"
# These would bring another environment's modules or settings into the tests.
FOREIGN_VARIABLES = ("CONDA_", "PIXI_", "PYTEST_", "PYTHON", "VIRTUAL_ENV")
# Tests run side by side. Two threads still exercise parallel code, and must not spin when idle.
THREADING = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}


def install_variant(
    plan: VariantPlan, python: str | None, channel: Path, prefix: Path, solver: Solver, log: Path
) -> list[Build]:
    """Installs as a user would, from a channel that holds just the variant's packages.

    Returns those of them that were installed.
    """
    specs = [build.spec for build in installed(plan.builds)] + plan.test_requirements
    specs += [f"python {python}.*"] if python else []
    # A CUDA variant is tested without a driver too. Its GPU tests then skip themselves.
    machine = with_cuda_driver(solver.machine, plan.variant.cuda)
    try:
        records = solver.solve(specs, machine, first=[channel])
        with log.open("a", encoding="utf-8") as file:
            file.writelines(f"{name}\n" for name in sorted(r.file_name for r in records))
            print(f"Installing {len(records)} packages", file=file)
        solver.install(records, prefix)
    except UnavailableError as error:
        raise SuiteError(f"the packages do not install: {error}") from error
    names = {record.name.normalized for record in records}
    return [build for build in plan.builds if build.name in names]


def audit_packages(builds: list[Build], prefix: Path, log: Path) -> None:
    faults = []
    for build in builds:
        with log.open("a", encoding="utf-8") as file:
            print(f"Auditing {build.id}", file=file)
        faults += audit(prefix, build.name, build.promises)
    if faults:
        raise AuditError("\n".join(["the audit found:", *faults]))


def run_tests(plan: VariantPlan, prefix: Path, scratch: Path, log: Path, tally: Tally) -> None:
    """Runs each test in an empty folder, and adds the JUnit report that it leaves to `tally`."""
    env = THREADING | {k: v for k, v in os.environ.items() if not k.startswith(FOREIGN_VARIABLES)}
    env |= {"PYTHONNOUSERSITE": "1", "PYTHONUNBUFFERED": "1", "PREFIX": str(prefix)}
    activation = activate(prefix, ActivationVariables(), Shell.bash).script
    tests = [(build, test) for build in plan.builds for test in build.tests]
    for number, (build, test) in enumerate(tests):
        folder = scratch / f"test-{number}"
        folder.mkdir()
        script = folder.with_suffix(".sh")
        script.write_text(f"{activation}\nset -eo pipefail\n{test.script}\n", encoding="utf-8")
        status = run_logged(["bash", script], log, folder, env)
        if (folder / JUNIT_REPORT).exists():
            tally.add(folder / JUNIT_REPORT)
        if status != 0:
            raise SuiteError(f"the tests of {build.name} ended with status {status}")
        if tally.all["failed"]:
            raise SuiteError(f"the tests of {build.name} report failures in {JUNIT_REPORT}")
