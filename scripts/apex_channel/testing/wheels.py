"""Takes wheels through the pipeline.

`wheels` runs the whole suite beside pip's PyTorch. In `build-all` the audit proves that a wheel's
code has passed the suite in a variant, so a short check of its layout is all that is left.
"""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from packaging.version import Version

from apex_channel.build.scheduler import Attempt, Step
from apex_channel.build.sdist import build_sdist
from apex_channel.channel import passed_wheels
from apex_channel.channel.passed_wheels import offer_wheel
from apex_channel.channel.upload import upload
from apex_channel.channel.variant import Variant
from apex_channel.channel.wheels import id_of
from apex_channel.net.pip import Pip, Torch
from apex_channel.plan.planner import VariantPlan
from apex_channel.plan.upstream import PYTORCH
from apex_channel.plan.wheels import KERNELS, WheelPlan, runs_on
from apex_channel.testing.emulation import emulation
from apex_channel.testing.installers import CondaSolve, PipInstall, Venv
from apex_channel.testing.machine import gpu_signs
from apex_channel.testing.outcome import FAILURES, Check, Outcome, Result
from apex_channel.testing.pipeline import Pipeline
from apex_channel.testing.runner import JUNIT_REPORT, Job, Runner
from apex_channel.testing.torches import Torches
from apex_channel.util.errors import InputError, PublishError, SuiteError
from apex_channel.util.files import display, is_made
from apex_channel.util.layout import Project

SUITE, SMOKE = "apex.tests", "apex.tests.test_smoke"
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
# Without a GPU nothing else would load the kernels, and apex does without a binding that fails to
# load. ROCm's kernels need a HIP runtime, which only a PyTorch for ROCm has.
LOAD_LIBRARIES = """\
import ctypes, pathlib, sys, torch, apex
print("torch", torch.__version__, "on Python", sys.version)
for path in sorted(pathlib.Path(apex.__file__).with_name("lib").iterdir()):
    if sys.argv[1] != "rocm" or path.name != "libapex.so.1":
        print("Loaded", ctypes.CDLL(str(path))._name)
    elif torch.version.hip:
        print("Loaded", apex._libraries.gpu()._name)
"""


class WheelPipeline(Pipeline):
    def beside_pips_torch(self, plans: list[WheelPlan], torches: Torches) -> list[Outcome]:
        outcomes = self._make(plans)
        pairs = [(plan, one) for plan, one in zip(plans, outcomes, strict=True) if one.wheel]
        wanted = dict.fromkeys(torch for plan, _ in pairs for torch in plan.torches)
        # One at a time, and first those that are installed, since installing evicts another.
        for torch in sorted(wanted, key=lambda torch: not is_made(torches.venv(torch))):
            self._test_beside(torch, torches, [one for plan, one in pairs if torch in plan.torches])
        for plan, outcome in zip(plans, outcomes, strict=True):
            outcome.checks.sort(key=lambda check: Version(check.about["torch"]))
            self._conclude(plan, outcome)
            if outcome.wheel and outcome.result == Result.PUBLISHED:
                self.passes.set_failure(outcome.wheel, None)
        return outcomes

    def of_variants(self, variants: list[Outcome], project: Project) -> list[Outcome]:
        """Empty if the recipes are not those of apex, or none of their variants was published."""
        pairs = list(self._choose(variants))
        outcomes = self._make([plan for plan, _ in pairs])
        for_cpu = {own.variant.platform: own for plan, own in pairs if not plan.part(KERNELS)}
        steps: list[Step] = []
        for (plan, own), outcome in zip(pairs, outcomes, strict=True):
            # With no GPU a CPU PyTorch will do. A CUDA one is large, and may have left the cache.
            is_idle = plan.variant.cuda and not self._gpus(plan)
            host = for_cpu.get(own.variant.platform, own) if is_idle else own
            steps += self._check(outcome, host)
        self.run.perform(steps)
        for (plan, _), outcome in zip(pairs, outcomes, strict=True):
            self._conclude(plan, outcome)
        if passed := [outcome for outcome in outcomes if outcome.result == Result.PUBLISHED]:
            self._upload(passed, project)
        return outcomes

    def _make(self, plans: list[WheelPlan]) -> list[Outcome]:
        self.run.perform([step for plan in plans for step in self.queue.order(plan)])
        return [Outcome(plan, wheel=self.queue.wheels.get(plan.id)) for plan in plans]

    def _choose(self, variants: list[Outcome]) -> Iterator[tuple[WheelPlan, VariantPlan]]:
        """Of each toolkit the variant that was tested last, whose packages are in the cache."""
        for toolkit in dict.fromkeys(one.plan.variant.toolkit_id for one in variants):
            own = [one for one in variants if one.plan.variant.toolkit_id == toolkit]
            published = [one for one in own if one.result == Result.PUBLISHED and one.plan.pythons]
            failed = [one for one in own if one.result in FAILURES]
            last = max(published or failed, key=_order_of_testing, default=None)
            if last and (plan := WheelPlan.of(last.plan.variant, last.plan.builds)):
                if published:
                    yield replace(plan, tested=last.hashes), last.plan
                elif not self.queue.wheel_store.find(plan):
                    self.queue.wheel_store.withdraw(plan)

    def _check(self, outcome: Outcome, host: VariantPlan) -> Iterator[Step]:
        """In a variant's environment, with the wheel in the place of our conda packages."""
        if not outcome.wheel:
            return
        if torch := self.passes.failure(outcome.wheel):
            self.run.progress.note(
                f"leave out {outcome.wheel.path.name}: it has failed the suite beside pip's torch "
                f"{torch}. Mend that, or run `wheels` until it passes.",
                "bold red",
            )
            outcome.result = Result.TEST_FAILED
            return
        python, name = host.pythons[-1], outcome.plan.id
        packages = [package.rsplit("-", 2) for package in host.environments[python]]
        torch = next((one[1] for one in packages if one[0] == PYTORCH), host.variant.pytorch)
        specs = ["pip", *("{} =={} {}".format(*package) for package in packages)]
        about = {"by": "build-all", "variant": host.id, "torch": torch}
        job = Job(
            f"test the {name} wheel beside the PyTorch of {host.id}",
            f"wheel-{name}-check",
            Check(python, about if host.variant.is_native else about | {"emulator": "qemu"}),
            [CondaSolve(self.queue, host.variant, specs), *emulation(self.run, host)],
            partial(_examine, outcome.plan.variant, SMOKE),
            host.environments[python],
        )
        yield from self._test_wheel(outcome, job, like=Check(about={"by": "build-all"}))

    def _test_beside(self, torch: Torch, torches: Torches, outcomes: list[Outcome]) -> None:
        venv, steps, problem = torches.venv(torch), list[Step](), Attempt()
        for outcome in outcomes:
            job = Job(
                f"test the {outcome.plan.id} wheel with torch {torch.version}",
                f"wheel-{outcome.plan.id}-torch{torch.minor}",
                Check(torch.python, {"by": "wheels", "torch": str(torch.version)}),
                [Venv(torches.pythons[torch.python], venv)],
                partial(_examine, outcome.plan.variant, SUITE),
            )
            steps += self._test_wheel(outcome, job)
        if steps and not is_made(venv):
            title = f"install torch {torch.version}"
            with self.run.step(title, f"torch-{torch.version}", problem) as (_, log):
                torches.install(torch, log)
        self.run.perform([] if problem.error else steps)
        for outcome in outcomes:
            check = outcome.checks[-1]
            if check.error and outcome.wheel:
                self.passes.set_failure(outcome.wheel, str(torch.version))
            elif not check.is_reused:
                check.error = problem.error

    def _test_wheel(self, outcome: Outcome, job: Job, like: Check | None = None) -> Iterator[Step]:
        assert outcome.wheel
        # None of the user's settings may send the wheel elsewhere, or send pip to an index.
        flags = ["--isolated", "--disable-pip-version-check", "--no-index", str(outcome.wheel.path)]
        installers = [*job.installers, PipInstall(Pip(self.run.solver.network), flags)]
        # PyPI's PyTorch sees a GPU even where this wheel has no code that could run on it.
        gpus = self._gpus(outcome.plan)
        job = replace(job, installers=installers, gpus=gpus, variables={} if gpus else NO_GPU)
        return self.test(outcome, job, like)

    def _gpus(self, plan: VariantPlan) -> list[str]:
        machine = self.run.solver.machine
        return gpu_signs(plan.variant, machine) if runs_on(plan.variant, machine) else []

    def _conclude(self, plan: WheelPlan, outcome: Outcome) -> None:
        """Puts a wheel that has passed into output/wheels."""
        outcome.conclude(self.queue.account(plan))
        if outcome.result in FAILURES:
            self.queue.wheel_store.withdraw(plan)
        elif wheel := outcome.wheel:
            records = self.passes.of_wheel(wheel)
            tests = [{key: one[key] for key in one if key != "gpus"} for one in records]
            try:
                outcome.wheel = self.queue.wheel_store.add(plan, wheel, tests)
                outcome.result = Result.PUBLISHED
            except OSError as error:
                outcome.result = Result.PUBLISH_FAILED
                self.run.progress.note(
                    f"cannot publish to {display(self.run.output.wheels)}: {error}. Check the "
                    "folder's permissions and the disk, then run again.",
                    "bold red",
                )

    def _upload(self, passed: list[Outcome], project: Project) -> None:
        folder, progress, channel = self.run.output.wheels, self.run.progress, self.queue.channel
        paths = {outcome.wheel.path for outcome in passed if outcome.wheel}
        try:
            paths.add(build_sdist(project, folder))
        except InputError as error:  # A project may keep only what its recipes read.
            progress.note(f"leave out the sdist: {error}", "yellow")
        sent, otherwise = [], Result.PUBLISH_FAILED
        if channel.holds_wheels:
            with suppress(PublishError), progress.step(f"publish the wheels to {channel.name}"):
                offers = [
                    offer_wheel(folder, file, wheel)
                    for file, wheel in passed_wheels.recorded(folder).items()
                    if passed_wheels.path_of(file, folder) in paths
                ]
                sent = upload([], channel, progress.note, wheels=offers).wheels
                otherwise = Result.YANKED
        else:
            progress.note(
                f"leave the wheels and the sdist in {display(folder)}: {channel.name} holds only "
                "conda packages."
            )
            otherwise = Result.AUDITED
        for outcome in passed:
            if outcome.plan.id not in (id_of(file).replace("-wheel", "") for file in sent):
                outcome.result = otherwise


def _examine(variant: Variant, tests: str, runner: Runner) -> None:
    """Loads the wheel's libraries, then runs the shipped tests in the module or package `tests`."""
    load = shlex.join(["python", "-c", LOAD_LIBRARIES, "rocm" if variant.rocm else "other"])
    # Under qemu another import of PyTorch is slow, and the variant's tests have loaded these bytes.
    if variant.is_native and runner.run("probe", load):
        raise SuiteError("the wheel's libraries do not load beside this PyTorch")
    # The empty file keeps pytest from adopting the configuration of a folder above.
    script = f"touch pytest.ini\npython -m pytest --pyargs {tests} --junitxml={JUNIT_REPORT}"
    runner.run_tests([("the wheel", script)])
    if not runner.tally.all["passed"]:
        raise SuiteError(f"no test of {tests} ran")


def _order_of_testing(variant: Outcome) -> tuple[bool, Version]:
    return any(not one.is_reused for one in variant.checks), Version(variant.plan.variant.pytorch)
