"""Runs steps side by side, as far as their order, the jobs, the memory and the disk allow."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from apex_channel.build.disk import PackageCache
from apex_channel.net.solver import Solver
from apex_channel.plan.upstream import Downloads
from apex_channel.util.errors import AuditError, BuildError, DriverError, SuiteError
from apex_channel.util.files import scratch_folder
from apex_channel.util.layout import Output
from apex_channel.util.processes import GRACE_SECONDS, end_all, first_done
from apex_channel.util.progress import Progress


@dataclass(eq=False)
class Step:
    action: Callable[[int], None]  # Takes the number of jobs that it may use.
    memory: float  # In bytes, for each of those jobs.
    downloads: Downloads = field(default_factory=dict)
    after: list["Step"] = field(default_factory=list)
    is_parallel: bool = False  # Whether it can use more than one job.
    uses_gpu: bool = False


@dataclass
class Scheduler:
    jobs: int
    memory: float
    cache: PackageCache
    _running: dict[Future[None], tuple[Step, int]] = field(default_factory=dict)

    def run(self, steps: Sequence[Step]) -> None:
        """Earlier steps go first. An exception, from a step or a signal, ends them all."""
        waiting = list(steps)
        pool = ThreadPoolExecutor(self.jobs)
        try:
            while waiting or self._running:
                self._start_what_fits(waiting, pool)
                for future in first_done(self._running):
                    del self._running[future]
                    future.result()
        except BaseException:
            end_all()
            wait(self._running, GRACE_SECONDS)  # A download cannot be cut short.
            raise
        finally:
            pool.shutdown(wait=False)

    def _start_what_fits(self, waiting: list[Step], pool: ThreadPoolExecutor) -> None:
        unfinished = {*waiting, *self._active()}
        ready = [step for step in waiting if unfinished.isdisjoint(step.after)]
        for position, step in enumerate(ready):
            if jobs := self._jobs_for(step, rivals=len(ready) - position):
                waiting.remove(step)
                self.cache.expect(
                    now=_downloads([step, *self._active()]),
                    later=[other.downloads for other in waiting],
                )
                self._running[pool.submit(self._perform, step, jobs)] = step, jobs

    def _jobs_for(self, step: Step, rivals: int) -> int:
        """0 if the step has to wait. A step that would run alone never does."""
        active = self._active()
        free = self.jobs - sum(jobs for _, jobs in self._running.values())
        memory = self.memory - sum(other.memory * jobs for other, jobs in self._running.values())
        share = max(1, free // rivals) if step.is_parallel else 1
        jobs = int(max(0, min(share, free, memory / step.memory)))
        if not active:
            return max(1, jobs)
        if step.uses_gpu and any(other.uses_gpu for other in active):
            return 0
        return jobs if self.cache.holds(_downloads([step, *active])) else 0

    def _perform(self, step: Step, jobs: int) -> None:
        self.cache.make_room()
        step.action(jobs)

    def _active(self) -> list[Step]:
        return [step for step, _ in self._running.values()]


def _downloads(steps: Iterable[Step]) -> Downloads:
    return {name: size for step in steps for name, size in step.downloads.items()}


@dataclass(kw_only=True)
class Attempt:
    """How a step ended."""

    error: DriverError | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class Run:
    output: Output
    scratch: Path
    progress: Progress
    solver: Solver
    scheduler: Scheduler
    test_timeout: float  # The seconds that one environment's tests may take.

    def perform(self, steps: Sequence[Step]) -> None:
        self.scheduler.cache.reserve([step.downloads for step in steps], self.scratch)
        self.scheduler.run(steps)

    @contextmanager
    def step(self, title: str, log_name: str, attempt: Attempt) -> Iterator[tuple[Path, Path]]:
        """Yields a scratch folder and a log. An artifact's failure ends the step, not the run."""
        started, log = time.monotonic(), self.output.log(log_name)
        try:
            with self.progress.step(title, log), scratch_folder(self.scratch) as scratch:
                yield scratch, log
        except (BuildError, AuditError, SuiteError) as error:
            attempt.error = error
        attempt.seconds = time.monotonic() - started
