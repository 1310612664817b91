"""The one way to test: install into a clean environment, run scripts there, and judge them."""

import shlex
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from rattler.shell import ActivationVariables, Shell, activate

from apex_channel.build.scheduler import Run, Step
from apex_channel.plan.upstream import Downloads
from apex_channel.testing.installers import Installer
from apex_channel.testing.outcome import Check
from apex_channel.util.errors import SuiteError, UnavailableError
from apex_channel.util.junit import Tally, read_cases
from apex_channel.util.processes import plain_variables, run_logged
from apex_channel.util.resources import GB

JUNIT_REPORT = "junit.xml"
TEST_MEMORY = 1.5 * GB
# Tests run side by side. Two threads still exercise parallel code, and must not spin when idle.
THREADING = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}


@dataclass
class Runner:
    """Runs scripts in an activated environment, each in an empty folder below `scratch`."""

    prefix: Path
    scratch: Path
    log: Path | None  # None shows the output instead.
    time_limit: float | None = None  # In seconds, for all the scripts together.
    variables: Mapping[str, str] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    cases: list[Element] = field(default_factory=list)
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

    def run_tests(self, scripts: Iterable[tuple[str, str]]) -> None:
        """Takes each with its package's name. One that leaves no report has only its status."""
        for number, (package, script) in enumerate(scripts):
            status = self.run(f"test-{number}", script)
            report, own = self.scratch / f"test-{number}" / JUNIT_REPORT, Tally()
            self.cases += (cases := read_cases(report) if report.exists() else [])
            own.add(cases)
            self.tally.add(cases)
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
        if self.tally.all["skipped"] and not self.tally.all["passed"]:
            raise SuiteError(
                "no test ran: all of them need a GPU, and were skipped. Add one that needs none, "
                "or run on a machine with a GPU."
            )


def install(installers: Iterable[Installer], prefix: Path, log: Path) -> None:
    try:
        for installer in installers:
            installer.install(prefix, log)
    except UnavailableError as error:
        raise SuiteError(f"the packages do not install: {error}") from error


@dataclass(frozen=True)
class Job:
    """Fills in a check."""

    title: str
    log_name: str
    check: Check
    installers: Sequence[Installer]
    examine: Callable[[Runner], None]  # Raises AuditError or SuiteError.
    downloads: Downloads = field(default_factory=dict)
    gpus: Sequence[str] = ()  # Those that it may use.
    variables: Mapping[str, str] = field(default_factory=dict)

    def step(self, run: Run) -> Step:
        action = partial(self.perform, run)
        return Step(action, TEST_MEMORY, self.downloads, uses_gpu=bool(self.gpus))

    def perform(self, run: Run, _jobs: int = 1) -> None:
        with run.step(self.title, self.log_name, self.check) as (scratch, log):
            install(self.installers, scratch / "env", log)
            limit, tally = run.test_timeout, self.check.tests
            self.examine(Runner(scratch / "env", scratch, log, limit, self.variables, tally))
