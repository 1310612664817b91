"""Installs each variant of a channel beside each Python, and tests it there."""

import json
import re
import shlex
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rattler import RepoDataRecord

from apex_channel.build.audit.package import Environment
from apex_channel.build.scheduler import Scheduler, Step
from apex_channel.net.solver import Solver, Unsolvable, with_cuda_driver
from apex_channel.plan.pythons import PYTHONS
from apex_channel.plan.recipes import spec_name
from apex_channel.plan.upstream import PYTORCH, downloads_of, python_of
from apex_channel.testing.machine import Host
from apex_channel.testing.releases import Catalog, Release
from apex_channel.testing.runner import JUNIT_REPORT, Runner, install_logged
from apex_channel.testing.trial import Trial
from apex_channel.testing.variants import TEST_MEMORY
from apex_channel.util.errors import SuiteError, UnavailableError
from apex_channel.util.files import scratch_folder
from apex_channel.util.junit import read_cases
from apex_channel.util.layout import Output
from apex_channel.util.progress import Progress
from apex_channel.util.versions import numbers

PROBE = Path(__file__).with_name("probe.py")
# runpy warns that torch has imported the module already.
COLLECT_ENV = "python -W ignore:::runpy -m torch.utils.collect_env"
# Any CUDA variant installs with this driver, whichever nvcc compiled it.
ANY_DRIVER = "99"
MODULE_FILE = re.compile(r"lib/python[^/]+/site-packages/([\w/]+)\.(py|(cpython[^/]+|abi3)\.so)")


@dataclass(frozen=True)
class Demands:
    pythons: Sequence[str]  # Empty for all that solve.
    time_limit: int
    require_gpu: bool
    torch_index: str | None


@dataclass
class Verifier:
    catalog: Catalog
    solver: Solver
    scheduler: Scheduler
    progress: Progress
    output: Output
    scratch: Path
    host: Host
    demands: Demands

    def run(self, releases: list[Release]) -> list[Trial]:
        found: list[list[Trial]] = [[] for _ in releases]
        pairs = zip(releases, found, strict=True)
        self.scheduler.run([Step(partial(self._plan, *pair), TEST_MEMORY) for pair in pairs])
        trials = [trial for some in found for trial in some]
        steps = [
            Step(
                partial(self._try, trial),
                TEST_MEMORY,
                downloads_of(trial.records),
                uses_gpu=trial.is_for_gpu and bool(self.host.gpus_for(trial.variant)),
            )
            # Those of one PyTorch minor follow each other, while it is in the cache.
            for trial in sorted(trials, key=lambda trial: numbers(trial.variant.pytorch))
            if trial.records
        ]
        self.scheduler.cache.reserve([step.downloads for step in steps], self.scratch)
        self.scheduler.run(steps)
        return trials

    def _plan(self, release: Release, trials: list[Trial], _jobs: int) -> None:
        variant = release.variant
        lacks_gpu = self.demands.require_gpu and not self.host.gpus_for(variant)
        try:
            with self.progress.step(f"solve {variant.id}"):
                if lacks_gpu:
                    raise SuiteError(
                        "this machine has no GPU for it. Choose other variants with --only, or "
                        "drop --require-gpu."
                    )
                trials += self._trials(release)
        except SuiteError as error:
            trials.append(Trial(variant, failure=str(error), lacked_gpu=lacks_gpu))

    def _trials(self, release: Release) -> list[Trial]:
        trial = Trial(release.variant)
        try:
            trial.packages = self.catalog.own(self._solve(release, release.specs))
            trial.scripts = [
                (package.name.normalized, test)
                for package in trial.packages
                for test in self.catalog.tests(package, self.scratch)
            ]
            specs = [*release.specs, *(s for _, test in trial.scripts for s in test.requirements)]
            trial.records = self._solve(release, specs)
        except Unsolvable as error:
            raise SuiteError(f"the packages do not install: {error}") from error
        if not (default := python_of(trial.records)):
            return [trial]
        pythons = self.demands.pythons or sorted({*PYTHONS, default}, key=numbers)
        return [self._with_python(release, trial, specs, python) for python in pythons]

    def _with_python(self, release: Release, base: Trial, specs: list[str], python: str) -> Trial:
        trial = Trial(base.variant, python, scripts=base.scripts)
        specs = [*specs, f"python {python}.*"]
        try:
            records = self._solve(release, specs)
            if self._takes_wheel(trial):  # conda's PyTorch has shown which Pythons it supports.
                specs = [spec for spec in specs if spec_name(spec) != PYTORCH]
                records = self._solve(release, [*specs, "pip"])
        except Unsolvable as error:
            return replace(trial, obstacle=str(error))
        return replace(trial, records=records, packages=self.catalog.own(records))

    def _solve(self, release: Release, specs: list[str]) -> list[RepoDataRecord]:
        # A CUDA variant is tested without a driver too. Its GPU tests then skip themselves.
        machine = with_cuda_driver(self.solver.machine, release.variant.cuda and ANY_DRIVER)
        return self.solver.solve(specs, machine, first=[self.catalog.target.url])

    def _takes_wheel(self, trial: Trial) -> bool:
        return bool(trial.python and trial.variant.rocm and self.demands.torch_index)

    def _try(self, trial: Trial, _jobs: int) -> None:
        started = time.monotonic()
        log = self.output.log(f"verify-{trial.id}")
        title = f"verify {trial.variant.id}" + (f" with Python {trial.python}" * bool(trial.python))
        try:
            with self.progress.step(title, log), scratch_folder(self.scratch) as scratch:
                self._install(trial, scratch / "env", scratch, log)
                runner = Runner(scratch / "env", scratch, log, self.demands.time_limit)
                gpu = _inspect(trial, runner) if trial.python else None
                try:
                    runner.run_tests(trial.scripts, trial.tests)
                finally:
                    self._collect(trial, scratch, gpu)
                self._require_gpu_tests(trial)
        except SuiteError as error:
            trial.failure = str(error)
        trial.seconds = time.monotonic() - started

    def _install(self, trial: Trial, prefix: Path, scratch: Path, log: Path) -> None:
        try:
            install_logged(trial.records, prefix, self.solver, log)
        except UnavailableError as error:
            raise SuiteError(f"the packages do not install: {error}") from error
        if self._takes_wheel(trial):
            wheel = f"torch=={trial.variant.pytorch}.*"
            index = f"{self.demands.torch_index}/rocm{trial.variant.rocm}"
            command = ["python", "-m", "pip", "install", "--no-cache-dir", "--only-binary=:all:"]
            runner = Runner(prefix, scratch, log, variables=self.solver.network.variables())
            if runner.run("pip", shlex.join([*command, f"--index-url={index}", wheel])) != 0:
                raise SuiteError(f"pip cannot install {wheel} from {index}. Check --torch-index.")

    def _collect(self, trial: Trial, scratch: Path, gpu: str | None) -> None:
        for report in sorted(scratch.glob(f"test-*/{JUNIT_REPORT}")):
            with suppress(SuiteError):  # The runner has reported a damaged one.
                trial.cases += read_cases(report)
        if trial.tests.ran_on_gpu:
            trial.gpu = gpu or next(iter(self.host.gpus_for(trial.variant)), None)

    def _require_gpu_tests(self, trial: Trial) -> None:
        if self.demands.require_gpu and trial.is_for_gpu and not trial.tests.ran_on_gpu:
            trial.lacked_gpu = True
            remedy = "Check that the driver is new enough for this toolkit, and the GPU visible."
            if trial.variant.rocm and not self._takes_wheel(trial):
                remedy = "They need PyTorch's ROCm wheel: give --torch-index."
            raise SuiteError(f"the GPU tests were not run. {remedy}")


def modules_in(files: Iterable[str]) -> list[str]:
    """The importable names among an environment's files, less programs and tests."""
    paths = (match[1].split("/") for file in files if (match := MODULE_FILE.fullmatch(file)))
    names = {
        ".".join(parts).removesuffix(".__init__")
        for parts in paths
        if all(map(str.isidentifier, parts)) and not {"__main__", "tests"} & set(parts)
    }
    return sorted(names)


def _inspect(trial: Trial, runner: Runner) -> str | None:
    """Records collect_env and imports every module. Returns the GPU that PyTorch would use."""
    scratch = runner.scratch
    if any(runner.prefix.glob("lib/python*/site-packages/torch/utils/collect_env.py")):
        # If it fails, its error is the record, and the imports fail next.
        runner.run("collect", f"{COLLECT_ENV} 2>&1 | tee ../collect_env.txt")
        trial.collect_env = (scratch / "collect_env.txt").read_text("utf-8", errors="replace")
    installed = Environment(runner.prefix)
    names = modules_in(f for one in trial.packages for f in installed.files(one.name.normalized))
    (scratch / "modules.json").write_text(json.dumps(names))
    command = ["python", "-I", "-Xfaulthandler", str(PROBE), "../modules.json", "../imports.json"]
    if status := runner.run("probe", shlex.join(command)):
        raise SuiteError(f"Python ended with status {status} while importing the modules")
    if not (scratch / "imports.json").exists():
        raise SuiteError("a module ended Python as it was imported")
    found = json.loads((scratch / "imports.json").read_bytes())
    trial.imports = {name: found["errors"].get(name) for name in names}
    if failed := list(found["errors"]):
        more = f" and {len(failed) - 1} more" if failed[1:] else ""
        raise SuiteError(f"cannot import {failed[0]}{more}")
    return found["gpu"]
