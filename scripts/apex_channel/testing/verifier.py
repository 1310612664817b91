"""Installs each variant of a channel beside each Python, and tests it there."""

import json
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from packaging.version import Version
from rattler import RepoDataRecord

from apex_channel.build.audit.package import Environment
from apex_channel.build.scheduler import Run, Step
from apex_channel.channel.catalog import make_trial, timestamp
from apex_channel.channel.packages import spec_name
from apex_channel.channel.results import add_results
from apex_channel.channel.targets import Target
from apex_channel.channel.variant import Variant
from apex_channel.net.pip import Pip
from apex_channel.net.solver import Unsolvable, with_cuda_driver
from apex_channel.plan.pythons import PYTHONS
from apex_channel.plan.upstream import PYTORCH, downloads_of, python_of
from apex_channel.testing.installers import CondaInstall, Installer, PipInstall
from apex_channel.testing.machine import Host
from apex_channel.testing.outcome import Check
from apex_channel.testing.releases import Release, Releases
from apex_channel.testing.runner import TEST_MEMORY, Job, Runner
from apex_channel.util.errors import SuiteError

PROBE = Path(__file__).with_name("probe.py")
# runpy warns that torch has imported the module already.
COLLECT_ENV = "python -W ignore:::runpy -m torch.utils.collect_env"
# Any CUDA variant installs with this driver, whichever nvcc compiled it.
ANY_DRIVER = "99"
MODULE_FILE = re.compile(r"lib/python[^/]+/site-packages/([\w/]+)\.(py|(cpython[^/]+|abi3)\.so)")


@dataclass(kw_only=True)
class Trial(Check):
    """One variant beside one Python."""

    variant: Variant
    records: list[RepoDataRecord] = field(default_factory=list)  # The whole environment.
    packages: list[RepoDataRecord] = field(default_factory=list)  # Those from the channel.
    scripts: list[tuple[str, str]] = field(default_factory=list)  # By package.
    obstacle: str | None = None  # The solver's reason, where only other Pythons solve.
    lacked_gpu: bool = False  # Whether that is all the failure, which is then not the packages'.
    collect_env: str = ""
    gpu: str | None = None  # The name of the one that the GPU tests ran on.
    imports: dict[str, str | None] = field(default_factory=dict)  # Each module's error.
    cases: list[Element] = field(default_factory=list)

    @property
    def id(self) -> str:
        return f"{self.variant.id}-py{self.python}" if self.python else self.variant.id

    @property
    def missed_gpu(self) -> bool:
        return bool(self.variant.cuda or self.variant.rocm) and not self.tests.ran_on_gpu


@dataclass
class Verifier:
    run: Run
    catalog: Releases
    host: Host
    pythons: Sequence[str]  # Empty for all that solve.
    require_gpu: bool
    torch_index: str | None

    def verify(self, releases: list[Release]) -> list[Trial]:
        found: list[list[Trial]] = [[] for _ in releases]
        pairs = zip(releases, found, strict=True)
        self.run.scheduler.run([Step(partial(self._plan, *pair), TEST_MEMORY) for pair in pairs])
        trials = [trial for some in found for trial in some]
        # Those of one PyTorch minor follow each other, while it is in the cache.
        ordered = sorted(trials, key=lambda trial: Version(trial.variant.pytorch))
        self.run.perform([self._job(trial).step(self.run) for trial in ordered if trial.records])
        return trials

    def _plan(self, release: Release, trials: list[Trial], _jobs: int) -> None:
        variant = release.variant
        lacks_gpu = self.require_gpu and not self.host.gpus_for(variant)
        try:
            with self.run.progress.step(f"solve {variant.id}"):
                if lacks_gpu:
                    raise SuiteError(
                        "this machine has no GPU for it. Choose other variants with --only, or "
                        "drop --require-gpu."
                    )
                trials += self._trials(release)
        except SuiteError as error:
            trials.append(Trial(variant=variant, error=error, lacked_gpu=lacks_gpu))

    def _trials(self, release: Release) -> list[Trial]:
        trial = Trial(variant=release.variant)
        try:
            trial.packages = self.catalog.own(self._solve(release, release.specs))
            tests = [
                (package.name.normalized, test)
                for package in trial.packages
                for test in self.catalog.tests(package, self.run.scratch)
            ]
            trial.scripts = [(name, test.script) for name, test in tests]
            specs = [*release.specs, *(spec for _, test in tests for spec in test.requirements)]
            trial.records = self._solve(release, specs)
        except Unsolvable as error:
            raise SuiteError(f"the packages do not install: {error}") from error
        if not (default := python_of(trial.records)):
            return [trial]
        pythons = self.pythons or sorted({*PYTHONS, default}, key=Version)
        return [self._with_python(release, trial, specs, python) for python in pythons]

    def _with_python(self, release: Release, base: Trial, specs: list[str], python: str) -> Trial:
        trial = Trial(python, variant=base.variant, scripts=base.scripts)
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
        machine = with_cuda_driver(self.run.solver.machine, release.variant.cuda and ANY_DRIVER)
        return self.run.solver.solve(specs, machine, first=[self.catalog.target.url])

    def _takes_wheel(self, trial: Trial) -> bool:
        return bool(trial.python and trial.variant.rocm and self.torch_index)

    def _job(self, trial: Trial) -> Job:
        variant, solver = trial.variant, self.run.solver
        installers: list[Installer] = [CondaInstall(solver, trial.records)]
        if self._takes_wheel(trial):
            index = f"--index-url={self.torch_index}/{variant.rocm_flavour}"
            installers += [PipInstall(Pip(solver.network), [index, f"torch=={variant.pytorch}.*"])]
        return Job(
            f"verify {variant.id}" + (f" with Python {trial.python}" if trial.python else ""),
            f"verify-{trial.id}",
            trial,
            installers,
            partial(self._examine, trial),
            downloads_of(trial.records),
            self.host.gpus_for(variant) if variant.cuda or variant.rocm else [],
        )

    def _examine(self, trial: Trial, runner: Runner) -> None:
        gpu, trial.cases = _inspect(trial, runner) if trial.python else None, runner.cases
        try:
            runner.run_tests(trial.scripts)
        finally:
            if trial.tests.ran_on_gpu:
                trial.gpu = gpu or next(iter(self.host.gpus_for(trial.variant)), None)
        if self.require_gpu and trial.missed_gpu:
            trial.lacked_gpu = True
            remedy = "Check that the driver is new enough for this toolkit, and the GPU visible."
            if trial.variant.rocm and not self._takes_wheel(trial):
                remedy = "They need PyTorch's ROCm wheel: give --torch-index."
            raise SuiteError(f"the GPU tests were not run. {remedy}")


def record(target: Target, releases: list[Release], trials: list[Trial]) -> None:
    """A Python that does not solve, or a machine that lacks a GPU, says nothing of a package."""
    packages, now = {one.variant.id: one.packages for one in releases}, timestamp()
    results = [
        (one.variant.id, f"{package.subdir}/{package.file_name}", trial)
        for one in trials
        if not one.obstacle and not one.lacked_gpu
        for trial in [make_trial("verify", one.python, one.gpu, now, one.tests, not one.error)]
        for package in packages[one.variant.id]
    ]
    add_results(target, results)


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
