"""The work of `wheels`: builds and packs each wheel, and runs the suite beside pip's PyTorch."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from apex_channel.build.jobs import Factory
from apex_channel.build.scheduler import Scheduler, Step
from apex_channel.net.pip import Torch
from apex_channel.net.solver import Machine
from apex_channel.plan.wheels import WheelPlan
from apex_channel.testing.checks import SUITE
from apex_channel.testing.outcome import Result
from apex_channel.testing.stages import Stages, WheelTest
from apex_channel.testing.venvs import Venvs
from apex_channel.testing.wheel_outcome import WheelOutcome
from apex_channel.util.errors import SuiteError


class WheelPipeline:
    def __init__(
        self, factory: Factory, scheduler: Scheduler, venvs: Venvs, machine: Machine
    ) -> None:
        self.factory, self.scheduler, self.venvs = factory, scheduler, venvs
        self.progress = factory.progress
        self.stages = Stages(factory, machine, scheduler.test_timeout)

    def run(self, plans: list[WheelPlan]) -> list[WheelOutcome]:
        outcomes = [WheelOutcome(plan) for plan in plans]
        steps = [step for outcome in outcomes for step in self._steps(outcome)]
        self.scheduler.cache.reserve([step.downloads for step in steps], self.factory.scratch)
        self.scheduler.run(steps)
        packed = [outcome for outcome in outcomes if outcome.result is None]
        torches = dict.fromkeys(torch for outcome in packed for torch in outcome.plan.torches)
        # One at a time, and first those that are installed, since installing evicts another.
        for torch in sorted(torches, key=self.venvs.has, reverse=True):
            self._test_beside(torch, [one for one in packed if torch in one.plan.torches])
        for outcome in outcomes:
            outcome.build_seconds += self.factory.charge(outcome.plan.builds)
            versions = [torch.version for torch in outcome.plan.torches]
            outcome.checks = {one: outcome.checks[one] for one in versions if one in outcome.checks}
            self.stages.conclude(outcome)
            if outcome.wheel and outcome.result == Result.PUBLISHED:
                self.stages.shelf.set_failure(outcome.wheel, None)
        return outcomes

    def _steps(self, outcome: WheelOutcome) -> Iterator[Step]:
        plan = outcome.plan
        if plan.obstacle:
            self.progress.note(f"skip {plan.toolkit}: unavailable: {plan.obstacle}")
            outcome.result = Result.UNAVAILABLE
        elif not self.stages.reuse(outcome):
            for build in plan.builds:
                for one in [*build.needs, build]:
                    yield from self.factory.order(one, plan.downloads.get(one.id, {}))
            yield self.stages.packing(outcome)

    def _test_beside(self, torch: Torch, outcomes: list[WheelOutcome]) -> None:
        run = {"by": "wheels", "python": torch.python, "torch": torch.version}
        shelf, waiting = self.stages.shelf, []
        for outcome in outcomes:
            assert outcome.wheel is not None
            toolkit = outcome.plan.toolkit
            title = f"the {toolkit} wheel with torch {torch.version}"
            if passed := shelf.passed(outcome.wheel, run, self.stages.gpus(outcome.plan)):
                self.progress.note(f"reuse the test of {title}")
                outcome.checks.update([passed])
            else:
                install = partial(self.venvs.make, outcome.wheel.path, torch)
                test = WheelTest(run, title, f"wheel-{toolkit}-torch{torch.minor}", install, SUITE)
                waiting.append(self.stages.testing(outcome, test))
        with suppress(SuiteError):
            if waiting and not self.venvs.has(torch):
                log = self.factory.output.log(f"torch-{torch.version}")
                with self.progress.step(f"install torch {torch.version}", log):
                    self.venvs.install(torch, log)
            self.scheduler.run(waiting)
            for outcome in outcomes:
                if outcome.wheel and outcome.checks[torch.version].failure:
                    shelf.set_failure(outcome.wheel, torch.version)
