"""Turns plans into the steps that make their artifacts, each of which is made once."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from apex_channel.build.builders import Builder
from apex_channel.build.scheduler import Attempt, Run, Step
from apex_channel.build.store import Artifact, Store, WheelStore
from apex_channel.build.wheel import make_wheel
from apex_channel.channel.backends.folder import Folder
from apex_channel.channel.channels import Channel
from apex_channel.channel.packages import spec_name
from apex_channel.plan.inputs import snapshot
from apex_channel.plan.planner import VariantPlan
from apex_channel.plan.recipes import Build
from apex_channel.plan.upstream import Downloads
from apex_channel.plan.wheels import WheelPlan
from apex_channel.util.errors import AuditError, BuildError
from apex_channel.util.files import copy_atomically, sha256
from apex_channel.util.resources import GB

# The memory that one job takes. An extension that includes PyTorch's headers takes the most.
COMPILER_MEMORY, NVCC_MEMORY, PACKING_MEMORY = 2 * GB, 1 * GB, 1 * GB


class BuildQueue:
    def __init__(
        self, run: Run, builder: Builder, channel: Channel, exchange: Path | None = None
    ) -> None:
        """What `channel` has, or another shard has put into `exchange`, is not built again."""
        self.run, self.channel = run, channel
        self.store, self.wheel_store = Store(run.output.packages), WheelStore(run.output)
        self.wheels: dict[str, Artifact] = {}  # By id, once they are packed and audited.
        self._builder, self._exchange = builder, exchange
        self._steps: dict[str, Step] = {}
        self._built: set[str] = set()
        self._attempts: dict[str, Attempt] = {}

    def order(self, plan: VariantPlan) -> Iterator[Step]:
        """The steps for what is neither made nor ordered already."""
        if not plan.available:
            self.run.progress.note(f"skip {plan.id}: unavailable: {plan.obstacle}")
        elif isinstance(plan, WheelPlan) and (wheel := self.wheel_store.find(plan)):
            self.run.progress.note(f"reuse {wheel.path.name}")
            self.wheels[plan.id] = wheel
        else:
            for build in plan.builds:
                yield from self._order(build, plan.build_downloads.get(build.id, {}))
            if isinstance(plan, WheelPlan):
                after = self.steps_of(plan.builds)
                yield Step(partial(self._pack, plan), PACKING_MEMORY, after=after)

    def steps_of(self, builds: Iterable[Build]) -> list[Step]:
        return [self._steps[build.id] for build in builds if build.id in self._steps]

    def are_built(self, builds: Iterable[Build]) -> bool:
        return all(build.id in self._built for build in builds)

    def account(self, plan: VariantPlan) -> Attempt:
        """How making the plan's artifacts went. A build's time is charged to the first who asks."""
        names = [plan.id, *(build.id for build in plan.builds if plan.available)]
        attempts = [self._attempts.pop(name) for name in names if name in self._attempts]
        error = next((attempt.error for attempt in attempts if attempt.error), None)
        if not self.are_built(plan.builds) and plan.id not in self.wheels:
            error = BuildError(f"not all packages of {plan.id} were built")
        return Attempt(error=error, seconds=sum(attempt.seconds for attempt in attempts))

    def stage(self, builds: list[Build], scratch: Path) -> Path:
        """A private channel that holds these builds and no others."""
        for build in builds:
            copy_atomically(self.store.path(build), scratch / "channel" / build.file)
        Folder(scratch / "channel").refresh({})
        return scratch / "channel"

    def _order(self, build: Build, downloads: Downloads) -> Iterator[Step]:
        if build.id in self._built or build.id in self._steps:
            return
        if self.store.find(build, self.channel):
            with self.store.sharing(build, self._exchange):
                self._reuse(build)
            return
        recipe = snapshot(build.recipe, build.inputs, self.run.scratch / "sources")
        uses_nvcc = any("nvcc" in spec_name(spec) for spec in build.requirements["build"])
        self._steps[build.id] = Step(
            partial(self._obtain, build, recipe),
            NVCC_MEMORY if uses_nvcc else COMPILER_MEMORY,
            downloads,
            after=self.steps_of(build.needs),
            is_parallel=build.subdir != "noarch",
        )
        yield self._steps[build.id]

    def _reuse(self, build: Build) -> None:
        self.run.progress.note(f"reuse {build.id}")
        self._built.add(build.id)

    def _obtain(self, build: Build, recipe: Path, jobs: int) -> None:
        with self.store.sharing(build, self._exchange):
            if self.store.has(build):
                self._reuse(build)
            # Builds that do not need a failed one still run, so that one run shows every failure.
            elif failed := [need.id for need in build.needs if need.id not in self._built]:
                self.run.progress.note(f"skip {build.id}: it needs {failed[0]}")
            else:
                self._build(build, recipe, jobs)

    def _build(self, build: Build, recipe: Path, jobs: int) -> None:
        cache = Path(os.environ.get("CCACHE_DIR") or self.run.output.compiler_cache).expanduser()
        env = {**build.environment, "CCACHE_DIR": str(cache.absolute()), "CPU_COUNT": str(jobs)}
        attempt = self._attempts[build.id] = Attempt()
        with self.run.step(f"build {build.id}", build.id, attempt) as (scratch, log):
            channels = [self.stage(build.needs, scratch)] if build.needs else []
            built = self._builder.build(recipe, build, env, channels, scratch, log)
            if not (built / build.file).is_file():
                raise BuildError(
                    f"the builder did not write {build.file}. A build string may hold only whole "
                    "digests: the recipe's own, and those of packages that it requires."
                )
            self.store.add(build, built / build.file)
            self._built.add(build.id)

    def _pack(self, plan: WheelPlan, _jobs: int) -> None:
        if not self.are_built(plan.builds):
            return
        title, attempt = f"pack and audit the {plan.id} wheel", Attempt()
        self._attempts[plan.id] = attempt
        with self.run.step(title, f"wheel-{plan.id}", attempt) as (scratch, log):
            hashes = {build.file: self.store.artifact(build).sha256 for build in plan.parts}
            if plan.tested is not None and (others := hashes.items() - plan.tested.items()):
                raise AuditError(
                    f"{min(others)[0]} did not pass the tests of {plan.variant.id}. Make "
                    f"{plan.parts[-1].name} require it. If it does, run `clean` and run again."
                )
            wheel = make_wheel(plan, self.store, scratch, log)
            wheel = wheel.rename(self.run.scratch / wheel.name)
            self.wheels[plan.id] = Artifact(wheel, sha256(wheel), hashes)
