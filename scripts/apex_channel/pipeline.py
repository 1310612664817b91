"""Carries out a plan: builds and tests each variant, then publishes those that passed."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from apex_channel.builder import Builder
from apex_channel.channel import publish
from apex_channel.environments import Solver
from apex_channel.errors import BuildError, PublishError, SuiteError
from apex_channel.files import display, scratch_folder, sha256
from apex_channel.inputs import snapshot
from apex_channel.layout import Output
from apex_channel.outcome import Outcome, Result
from apex_channel.plan import VariantPlan
from apex_channel.progress import Progress
from apex_channel.recipes import Build
from apex_channel.store import Store
from apex_channel.suite import install_variant, run_tests


@dataclass
class Pipeline:
    builder: Builder
    solver: Solver
    progress: Progress
    output: Output
    channel: Path
    scratch: Path
    _recipe_copies: dict[str, Path] = field(default_factory=dict)
    _is_built: dict[str, bool] = field(default_factory=dict)

    @property
    def store(self) -> Store:
        return Store(self.output.packages)

    def run(self, plans: list[VariantPlan]) -> list[Outcome]:
        builds = {build.id: build for plan in plans if plan.available for build in plan.builds}
        for build in builds.values():
            copy = snapshot(build.recipe, build.inputs, self.scratch / "sources")
            self._recipe_copies[build.id] = copy
        outcomes = []
        for plan in plans:
            started = time.monotonic()
            outcome = Outcome(plan)
            outcome.result = self._first_failure(outcome)
            outcome.seconds = time.monotonic() - started
            outcomes.append(outcome)
        # All at once, so that no user is given a CPU build whose CUDA twin is yet to come.
        self._publish([outcome for outcome in outcomes if outcome.result is None])
        return outcomes

    def _first_failure(self, outcome: Outcome) -> Result | None:
        plan = outcome.plan
        if not plan.available:
            self.progress.note(f"skip {plan.variant.id}: unavailable: {plan.obstacle}")
            return Result.UNAVAILABLE
        # Builds that do not need a failed one still run, so that one run shows every failure.
        for build in plan.builds:
            if build.id not in self._is_built:
                self._is_built[build.id] = self._provide(build)
        if not all(self._is_built[build.id] for build in plan.builds):
            return Result.BUILD_FAILED
        try:
            self._test(outcome)
        except SuiteError:
            return Result.TEST_FAILED
        return None

    def _provide(self, build: Build) -> bool:
        if self.store.find(build, self.channel):
            self.progress.note(f"reuse {build.id}")
            return True
        if failed := [need.id for need in build.needs if not self._is_built[need.id]]:
            self.progress.note(f"skip {build.id}: it needs {failed[0]}")
            return False
        try:
            self._build(build)
        except BuildError:
            return False
        return True

    def _build(self, build: Build) -> None:
        log = self.output.log(build.id)
        with self.progress.step(f"build {build.id}", log), scratch_folder(self.scratch) as scratch:
            channels = [self._stage(build.needs, scratch)] if build.needs else []
            recipe = self._recipe_copies[build.id]
            built = self.builder.build(
                recipe, build.variant, build.environment, channels, scratch, log
            )
            if not (built / build.file).is_file():
                raise BuildError(
                    f"the builder did not write {build.file}. A build string may hold only whole "
                    "digests: the recipe's own, and those of packages that it requires."
                )
            self.store.add(build, built / build.file)

    def _test(self, outcome: Outcome) -> None:
        plan = outcome.plan
        log = self.output.log(plan.variant.id)
        outcome.hashes = {build.file: sha256(self.store.path(build)) for build in plan.builds}
        title = f"test {plan.variant.id}"
        with self.progress.step(title, log), scratch_folder(self.scratch) as scratch:
            prefix = scratch / "env"
            install_variant(plan, self._stage(plan.builds, scratch), prefix, self.solver, log)
            run_tests(plan, prefix, scratch, log, outcome.tests)

    def _stage(self, builds: list[Build], scratch: Path) -> Path:
        """A private channel that holds these builds and no others."""
        publish(self.store.packages(builds), scratch / "channel")
        return scratch / "channel"

    def _publish(self, passed: list[Outcome]) -> None:
        if not passed:
            return
        builds = [build for outcome in passed for build in outcome.plan.builds]
        try:
            with self.progress.step(f"publish to {display(self.channel)}"):
                publish(self.store.packages(builds), self.channel)
            result = Result.PUBLISHED
        except PublishError:
            result = Result.PUBLISH_FAILED
        for outcome in passed:
            outcome.result = result
