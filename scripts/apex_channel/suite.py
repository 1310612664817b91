"""Installs a variant into a clean environment and runs its recipes' tests there."""

import os
from pathlib import Path

from rattler.shell import ActivationVariables, Shell, activate

from apex_channel.environments import Solver, with_cuda_driver
from apex_channel.errors import SuiteError, UnavailableError
from apex_channel.junit import Tally
from apex_channel.plan import VariantPlan
from apex_channel.processes import run_logged

JUNIT_REPORT = "junit.xml"
# These would bring another environment's modules or settings into the tests.
FOREIGN_VARIABLES = ("CONDA_", "PIXI_", "PYTEST_", "PYTHON", "VIRTUAL_ENV")


def install_variant(
    plan: VariantPlan, channel: Path, prefix: Path, solver: Solver, log: Path
) -> None:
    """Installs as a user would, from a channel that holds just the variant's packages."""
    specs = [build.spec for build in plan.builds]
    specs += [spec for build in plan.builds for test in build.tests for spec in test.requirements]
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


def run_tests(plan: VariantPlan, prefix: Path, scratch: Path, log: Path, tally: Tally) -> None:
    """Runs each test in an empty folder, and adds the JUnit report that it leaves to `tally`."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(FOREIGN_VARIABLES)}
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
