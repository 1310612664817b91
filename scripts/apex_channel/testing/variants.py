"""Carries out a plan: builds, audits and tests each variant, then publishes those that passed."""

import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from apex_channel.build.jobs import Factory
from apex_channel.build.scheduler import Scheduler, Step
from apex_channel.channel import outputs
from apex_channel.channel.upload import upload
from apex_channel.net.solver import Solver
from apex_channel.plan.planner import VariantPlan
from apex_channel.testing.outcome import EXIT_CODES, Check, Outcome, Result, first_failure
from apex_channel.testing.passes import Passes, gpus_for
from apex_channel.testing.runner import audit_packages, install_variant, run_tests
from apex_channel.util.errors import AuditError, PublishError, SuiteError
from apex_channel.util.files import scratch_folder
from apex_channel.util.resources import GB
from apex_channel.util.versions import numbers

TEST_MEMORY = 1.5 * GB


class Pipeline:
    def __init__(
        self, factory: Factory, solver: Solver, scheduler: Scheduler, force: bool = False
    ) -> None:
        """`force` publishes even what takes the GPU from some users."""
        self.force = force
        self.factory, self.solver, self.scheduler = factory, solver, scheduler
        self.progress, self.output = factory.progress, factory.output
        self.channel, self.scratch = factory.channel, factory.scratch
        self.passes = Passes(self.output.passes, factory.store, solver.machine)

    def run(self, plans: list[VariantPlan]) -> list[Outcome]:
        outcomes = [Outcome(plan) for plan in plans]
        # Toolkits take longest, so they start first. The variants of a PyTorch minor follow
        # each other, while the packages that they share are in the cache.
        ordered = sorted(
            outcomes, key=lambda o: (not o.plan.is_toolkit_only, numbers(o.plan.variant.pytorch))
        )
        steps = [step for outcome in ordered for step in self._steps(outcome)]
        self.scheduler.cache.reserve([step.downloads for step in steps], self.scratch)
        self.scheduler.run(steps)
        for outcome in ordered:
            outcome.build_seconds = self.factory.charge(outcome.plan.builds)
            outcome.result = self._result(outcome)
            if outcome.result in EXIT_CODES:  # Its earlier build must not be uploaded instead.
                outputs.record_path(self.output, outcome.plan.id).unlink(missing_ok=True)
        # All at once, so that no user is given a CPU build whose CUDA twin is yet to come.
        self._publish([outcome for outcome in outcomes if outcome.result is None])
        return outcomes

    def _steps(self, outcome: Outcome) -> Iterator[Step]:
        """What is left to do for a variant, less the builds that an earlier one has asked for."""
        plan = outcome.plan
        if not plan.available:
            self.progress.note(f"skip {plan.id}: unavailable: {plan.obstacle}")
            return
        for build in plan.builds:
            yield from self.factory.order(build, plan.build_downloads[build.id])
        for python, downloads in plan.environments.items():
            if self.factory.are_built(plan.builds) and (passed := self.passes.find(plan, python)):
                self.progress.note(f"reuse the {_title(plan, python)}")
                outcome.checks.append(passed)
                continue
            outcome.checks.append(check := Check(python))
            yield Step(
                partial(self._check, plan, check),
                TEST_MEMORY,
                downloads,
                after=self.factory.steps_of(plan.builds),
                uses_gpu=bool(gpus_for(plan.variant, self.solver.machine)),
            )

    def _result(self, outcome: Outcome) -> Result | None:
        if not outcome.plan.available:
            return Result.UNAVAILABLE
        if not self.factory.are_built(outcome.plan.builds):
            return Result.BUILD_FAILED
        failure = first_failure(check.failure for check in outcome.checks)
        return failure or (Result.AUDITED if outcome.plan.is_toolkit_only else None)

    def _check(self, plan: VariantPlan, check: Check, _jobs: int) -> None:
        if not self.factory.are_built(plan.builds):
            return
        started = time.monotonic()
        log = self.output.log(f"{plan.id}-py{check.python}" if len(plan.pythons) > 1 else plan.id)
        title = _title(plan, check.python)
        try:
            with self.progress.step(title, log), scratch_folder(self.scratch) as scratch:
                prefix, channel = scratch / "env", self.factory.stage(plan.builds, scratch)
                builds = install_variant(plan, check.python, channel, prefix, self.solver, log)
                check.hashes = {build.file: self.passes.hash(build) for build in builds}
                audit_packages(builds, prefix, log)
                if not plan.is_toolkit_only:
                    run_tests(plan, prefix, scratch, log, check.tests, self.scheduler.test_timeout)
                self.passes.add(plan, check)
        except AuditError:
            check.failure = Result.AUDIT_FAILED
        except SuiteError:
            check.failure = Result.TEST_FAILED
        check.seconds = time.monotonic() - started

    def _publish(self, passed: list[Outcome]) -> None:
        if not passed:
            return
        entries = [self.passes.entry(outcome) for outcome in passed]
        for entry in entries:
            outputs.write_record(self.output, entry)
        results = dict.fromkeys((entry["id"] for entry in entries), Result.PUBLISH_FAILED)
        with suppress(PublishError), self.progress.step(f"publish to {self.channel.name}"):
            offers = [outputs.offer(self.output, entry) for entry in entries]
            receipt = upload(offers, self.channel, self.progress.note, force=self.force)
            results = {entry["id"]: Result.PUBLISHED for entry in receipt.published}
        for outcome in passed:
            outcome.result = results.get(outcome.plan.id, Result.YANKED)


def _title(plan: VariantPlan, python: str | None) -> str:
    verb = "audit" if plan.is_toolkit_only else "test"
    return f"{verb} {plan.id}" + (f" with Python {python}" if python else "")
