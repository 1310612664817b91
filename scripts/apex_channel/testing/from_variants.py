"""The wheels of `build-all`: one for each toolkit that it has published, and the sdist.

The audit proves that a wheel's code is that which has passed the suite in a variant. What is left
to test is the layout, so pip installs the wheel beside a variant's PyTorch for a short check.
"""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from apex_channel.build.jobs import Factory
from apex_channel.build.scheduler import Scheduler, Step
from apex_channel.build.sdist import build_sdist
from apex_channel.channel import passed_wheels
from apex_channel.channel.passed_wheels import offer_wheel
from apex_channel.channel.upload import upload
from apex_channel.channel.wheels import toolkit_of
from apex_channel.net.solver import Solver, with_cuda_driver
from apex_channel.plan.planner import VariantPlan
from apex_channel.plan.upstream import PYTORCH, Downloads
from apex_channel.plan.wheels import WheelPlan
from apex_channel.testing.checks import SMOKE
from apex_channel.testing.index import write_index
from apex_channel.testing.outcome import EXIT_CODES, Outcome, Result
from apex_channel.testing.runner import Runner, install_logged
from apex_channel.testing.stages import Stages, WheelTest
from apex_channel.testing.wheel_outcome import WheelOutcome
from apex_channel.util.errors import InputError, PublishError, SuiteError, UnavailableError
from apex_channel.util.files import display
from apex_channel.util.layout import Project
from apex_channel.util.versions import numbers

# None of the user's settings may send the wheel elsewhere, or send pip to an index.
PIP_INSTALL = "python -m pip --isolated --disable-pip-version-check install --no-index --no-compile"


@dataclass
class VariantWheels:
    factory: Factory
    solver: Solver
    scheduler: Scheduler
    project: Project

    @cached_property
    def stages(self) -> Stages:
        return Stages(self.factory, self.solver.machine, self.scheduler.test_timeout)

    def run(self, variants: list[Outcome]) -> list[WheelOutcome]:
        """Empty if the recipes are not those of apex, or none of their variants was published."""
        pairs = list(self._choose(variants))
        self.scheduler.run(
            [
                self.stages.packing(outcome, variant.hashes)
                for outcome, variant in pairs
                if not self.stages.reuse(outcome, variant.hashes)
            ]
        )
        tests: list[Step] = []
        for outcome, variant in pairs:
            tests += self._test(outcome, self._host(outcome.plan, variant, pairs))
        self.scheduler.run(tests)
        outcomes = [outcome for outcome, _ in pairs]
        for outcome in outcomes:
            self.stages.conclude(outcome)
        if passed := [outcome for outcome in outcomes if outcome.result == Result.PUBLISHED]:
            self._publish(passed, self._sdist())
        if self.factory.output.wheels.is_dir():
            write_index(self.factory.output.wheels)
        return outcomes

    def _choose(self, variants: list[Outcome]) -> Iterator[tuple[WheelOutcome, Outcome]]:
        """Of each toolkit the variant that was tested last, whose packages are in the cache."""
        for toolkit in dict.fromkeys(one.plan.variant.toolkit for one in variants):
            own = [one for one in variants if one.plan.variant.toolkit == toolkit]
            published = [one for one in own if one.result == Result.PUBLISHED and one.plan.pythons]
            failed = [one for one in own if one.result in EXIT_CODES]
            last = max(published or failed, key=_order_of_testing, default=None)
            if last and (plan := WheelPlan.of(last.plan.variant, last.plan.builds)):
                if published:
                    yield WheelOutcome(plan), last
                elif not self.stages.shelf.find(plan):
                    self.stages.shelf.withdraw(plan)

    def _host(
        self, plan: WheelPlan, own: Outcome, pairs: list[tuple[WheelOutcome, Outcome]]
    ) -> VariantPlan:
        """The variant whose PyTorch checks the wheel.

        With no GPU a CPU build will do. A CUDA one is gigabytes, which may have left the cache.
        """
        for_cpu = [variant for one, variant in pairs if not one.plan.kernels]
        is_idle = plan.variant.cuda and not self.stages.gpus(plan)
        return (for_cpu[0] if for_cpu and is_idle else own).plan

    def _test(self, outcome: WheelOutcome, variant: VariantPlan) -> Iterator[Step]:
        if not (wheel := outcome.wheel):
            return
        shelf, note, toolkit = self.stages.shelf, self.factory.progress.note, outcome.plan.toolkit
        if torch := shelf.failure(wheel):
            note(
                f"leave out {wheel.path.name}: it has failed the suite beside pip's torch {torch}. "
                "Mend that, or run `wheels` until it passes.",
                "bold red",
            )
            outcome.result = Result.TEST_FAILED
        elif passed := shelf.passed(wheel, {"by": "build-all"}, self.stages.gpus(outcome.plan)):
            note(f"reuse the test of the {toolkit} wheel")
            outcome.checks.update([passed])
        else:
            python = variant.pythons[-1]
            packages = variant.environments[python]
            versions = {name: version for name, version, _ in _parts(packages)}
            torch = versions.get(PYTORCH, variant.variant.pytorch)
            test = WheelTest(
                {"by": "build-all", "variant": variant.id, "python": python, "torch": torch},
                f"the {toolkit} wheel beside the PyTorch of {variant.id}",
                f"wheel-{toolkit}-check",
                partial(self._install, wheel.path, variant, packages),
                SMOKE,
            )
            yield replace(self.stages.testing(outcome, test), downloads=packages)

    def _install(
        self, wheel: Path, variant: VariantPlan, packages: Downloads, runner: Runner
    ) -> None:
        """The variant's environment, with the wheel in the place of our conda packages."""
        specs = [f"{name} =={version} {build}" for name, version, build in _parts(packages)]
        machine = with_cuda_driver(self.solver.machine, variant.variant.cuda)
        try:
            # Its own pip, since the driver's does not run on every Python that apex does.
            records = self.solver.solve([*specs, "pip"], machine)
            install_logged(records, runner.prefix, self.solver, runner.log)
        except UnavailableError as error:
            raise SuiteError(f"PyTorch and pip do not install: {error}") from error
        if runner.run("pip", f"{PIP_INSTALL} {shlex.quote(str(wheel))}"):
            raise SuiteError("the wheel does not install")

    def _sdist(self) -> Path | None:
        try:
            return build_sdist(self.project, self.factory.output.wheels)
        except InputError as error:  # A project may keep only what its recipes read.
            self.factory.progress.note(f"leave out the sdist: {error}", "yellow")
            return None

    def _publish(self, passed: list[WheelOutcome], sdist: Path | None) -> None:
        folder, channel = self.factory.output.wheels, self.factory.channel
        progress = self.factory.progress
        paths = {sdist, *(outcome.wheel.path for outcome in passed if outcome.wheel)}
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
            if outcome.plan.toolkit not in map(toolkit_of, sent):
                outcome.result = otherwise


def _order_of_testing(variant: Outcome) -> tuple[object, ...]:
    return any(not one.is_reused for one in variant.checks), numbers(variant.plan.variant.pytorch)


def _parts(packages: Downloads) -> list[list[str]]:
    """The name, the version and the build string of each."""
    return [package.rsplit("-", 2) for package in packages]
