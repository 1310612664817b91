"""Turns builds into steps, so that each package is built once and then found in the store."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from apex_channel.build.builders import Builder
from apex_channel.build.exchange import Exchange
from apex_channel.build.scheduler import Step
from apex_channel.build.store import Store
from apex_channel.channel.backends.folder import publish
from apex_channel.channel.channels import Channel
from apex_channel.plan.inputs import snapshot
from apex_channel.plan.recipes import Build, spec_name
from apex_channel.plan.upstream import Downloads
from apex_channel.util.errors import BuildError
from apex_channel.util.files import scratch_folder
from apex_channel.util.layout import Output
from apex_channel.util.progress import Progress
from apex_channel.util.resources import GB

# The memory that one job takes. An extension that includes PyTorch's headers takes the most.
COMPILER_MEMORY = 2 * GB
NVCC_MEMORY = 1 * GB


@dataclass
class Factory:
    builder: Builder
    progress: Progress
    output: Output
    channel: Channel  # What is published there is not built again.
    scratch: Path
    compiler_cache: str
    exchange: Exchange
    _steps: dict[str, Step] = field(default_factory=dict)
    _built: set[str] = field(default_factory=set)
    _seconds: dict[str, float] = field(default_factory=dict)

    @cached_property
    def store(self) -> Store:
        return Store(self.output.packages)

    def order(self, build: Build, downloads: Downloads) -> Iterator[Step]:
        """The build's step, unless it is built or has been ordered already."""
        if build.id in self._built or build.id in self._steps:
            return
        if self.store.find(build, self.channel):
            self.exchange.offer(build, self.store)
            self._reuse(build)
            return
        recipe = snapshot(build.recipe, build.inputs, self.scratch / "sources")
        uses_nvcc = any("nvcc" in spec_name(spec) for spec in build.requirements["build"])
        self._steps[build.id] = Step(
            partial(self._obtain, build, recipe),
            NVCC_MEMORY if uses_nvcc else COMPILER_MEMORY,
            downloads,
            after=self.steps_of(build.needs),
            is_parallel=build.subdir != "noarch",
        )
        yield self._steps[build.id]

    def steps_of(self, builds: Iterable[Build]) -> list[Step]:
        return [self._steps[build.id] for build in builds if build.id in self._steps]

    def are_built(self, builds: Iterable[Build]) -> bool:
        return all(build.id in self._built for build in builds)

    def charge(self, builds: Iterable[Build]) -> float:
        """The seconds that these took to build. Each build is charged to the first who asks."""
        return sum(self._seconds.pop(build.id, 0.0) for build in builds)

    def stage(self, builds: list[Build], scratch: Path) -> Path:
        """A private channel that holds these builds and no others."""
        publish(self.store.packages(builds), scratch / "channel")
        return scratch / "channel"

    def _reuse(self, build: Build) -> None:
        self.progress.note(f"reuse {build.id}")
        self._built.add(build.id)

    def _obtain(self, build: Build, recipe: Path, jobs: int) -> None:
        with self.exchange.turn(build, self.store) as is_built:
            if is_built:
                self._reuse(build)
            else:
                self._build(build, recipe, jobs)

    def _build(self, build: Build, recipe: Path, jobs: int) -> None:
        # Builds that do not need a failed one still run, so that one run shows every failure.
        if failed := [need.id for need in build.needs if need.id not in self._built]:
            self.progress.note(f"skip {build.id}: it needs {failed[0]}")
            return
        started = time.monotonic()
        log = self.output.log(build.id)
        env = {**build.environment, "CCACHE_DIR": self.compiler_cache, "CPU_COUNT": str(jobs)}
        with (
            suppress(BuildError),
            self.progress.step(f"build {build.id}", log),
            scratch_folder(self.scratch) as scratch,
        ):
            channels = [self.stage(build.needs, scratch)] if build.needs else []
            built = self.builder.build(recipe, build.variant, env, channels, scratch, log)
            if not (built / build.file).is_file():
                raise BuildError(
                    f"the builder did not write {build.file}. A build string may hold only whole "
                    "digests: the recipe's own, and those of packages that it requires."
                )
            self.store.add(build, built / build.file)
            self._built.add(build.id)
        self._seconds[build.id] = time.monotonic() - started
