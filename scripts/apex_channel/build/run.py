"""What all steps of a run share, and how one of them is carried out."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from apex_channel.build.scheduler import Scheduler, Step
from apex_channel.net.solver import Solver
from apex_channel.util.errors import AuditError, BuildError, DriverError, SuiteError
from apex_channel.util.files import scratch_folder
from apex_channel.util.layout import Output
from apex_channel.util.progress import Progress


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
