"""Carries out plans: builds, audits and tests each variant, then publishes those that passed."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from packaging.version import Version

from apex_channel.build.audit import audit
from apex_channel.build.audit.package import Environment
from apex_channel.build.queue import BuildQueue
from apex_channel.build.scheduler import Step
from apex_channel.channel import outputs
from apex_channel.channel.upload import upload
from apex_channel.plan.planner import VariantPlan
from apex_channel.plan.recipes import installed
from apex_channel.testing.emulation import emulation
from apex_channel.testing.installers import CondaSolve
from apex_channel.testing.machine import gpu_signs
from apex_channel.testing.outcome import FAILURES, Check, Outcome, Result
from apex_channel.testing.passes import Passes
from apex_channel.testing.runner import Job, Runner, install
from apex_channel.util.errors import AuditError, PublishError, SuiteError


class Pipeline:
    def __init__(self, queue: BuildQueue) -> None:
        self.queue, self.run = queue, queue.run
        self.passes = Passes(self.run.output.passes, queue.store)

    def variants(self, plans: list[VariantPlan], force: bool = False) -> list[Outcome]:
        """`force` publishes even what takes the GPU from some users."""
        outcomes = [Outcome(plan) for plan in plans]
        # Toolkits take longest, so they start first. The variants of a PyTorch minor follow
        # each other, while the packages that they share are in the cache.
        ordered = sorted(
            outcomes, key=lambda o: (not o.plan.is_toolkit_only, Version(o.plan.variant.pytorch))
        )
        self.run.perform([step for outcome in ordered for step in self._steps(outcome)])
        for outcome in ordered:
            outcome.conclude(self.queue.account(outcome.plan))
            if outcome.result in FAILURES:  # Its earlier build must not be uploaded instead.
                outputs.record_path(self.run.output, outcome.plan.id).unlink(missing_ok=True)
        # All at once, so that no user is given a CPU build whose CUDA twin is yet to come.
        if passed := [outcome for outcome in outcomes if outcome.result is None]:
            self._publish(passed, force)
        return outcomes

    def test(self, outcome: Outcome, job: Job, like: Check | None = None) -> Iterator[Step]:
        """The job's step, unless the same artifacts have passed it, or a check `like` it."""
        builds = [] if outcome.wheel else outcome.plan.builds
        is_made = partial(self.queue.are_built, builds)
        if is_made() and (passed := self.passes.find(outcome, like or job.check, job.gpus)):
            self.run.progress.note(f"reuse the {job.title.replace('test the', 'test of the')}")
            outcome.checks.append(passed)
            return

        def perform(_jobs: int) -> None:
            if is_made():
                job.perform(self.run)
                self.passes.add(outcome, job.check, job.gpus)

        outcome.checks.append(job.check)
        yield replace(job.step(self.run), action=perform, after=self.queue.steps_of(builds))

    def _steps(self, outcome: Outcome) -> Iterator[Step]:
        plan = outcome.plan
        yield from self.queue.order(plan)
        verb = "audit" if plan.is_toolkit_only else "test"
        for python, downloads in plan.environments.items():
            specs = [*plan.test_requirements, *([f"python {python}.*"] if python else [])]
            job = Job(
                f"{verb} {plan.id}" + (f" with Python {python}" if python else ""),
                f"{plan.id}-py{python}" if len(plan.pythons) > 1 else plan.id,
                check := Check(python),
                [CondaSolve(self.queue, plan.variant, specs, plan.builds)],
                partial(self._examine, plan, check),
                downloads,
                gpu_signs(plan.variant, self.run.solver.machine),
            )
            yield from self.test(outcome, job)

    def _examine(self, plan: VariantPlan, check: Check, runner: Runner) -> None:
        names = Environment(runner.prefix).names
        builds = [build for build in plan.builds if build.name in names]
        check.hashes = {build.file: self.queue.store.artifact(build).sha256 for build in builds}
        audits = (audit(runner.prefix, build.name, build.promises) for build in installed(builds))
        if faults := [fault for found in audits for fault in found]:
            raise AuditError("\n".join(["the audit found:", *faults]))
        if plan.is_toolkit_only:
            return
        if not (scripts := [(name, test.script) for name, test in plan.tests]):
            raise SuiteError(
                f"no test ran: no recipe of {plan.id} has one. Add a `script` under `tests:`."
            )
        assert runner.log
        # Not before the audit, from which it would hide the programs.
        install(emulation(self.run, plan), runner.prefix, runner.log)
        runner.run_tests(scripts)

    def _publish(self, passed: list[Outcome], force: bool) -> None:
        output, progress, channel = self.run.output, self.run.progress, self.queue.channel
        entries = [self.passes.entry(outcome) for outcome in passed]
        for entry in entries:
            outputs.write_record(output, entry)
        results = dict.fromkeys((entry["id"] for entry in entries), Result.PUBLISH_FAILED)
        with suppress(PublishError), progress.step(f"publish to {channel.name}"):
            offers = [outputs.offer(output, entry) for entry in entries]
            receipt = upload(offers, channel, progress.note, force=force)
            results = {entry["id"]: Result.PUBLISHED for entry in receipt.published}
        for outcome in passed:
            outcome.result = results.get(outcome.plan.id, Result.YANKED)
