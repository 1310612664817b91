"""What became of each plan in a run."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from apex_channel.build.scheduler import Attempt
from apex_channel.build.store import Artifact
from apex_channel.channel.packages import Hashes
from apex_channel.plan.planner import VariantPlan
from apex_channel.util import errors
from apex_channel.util.junit import Tally


class Result(Enum):
    PUBLISHED = "published"
    YANKED = "passed, but yanked"
    AUDITED = "audited, not published"
    UNAVAILABLE = "unavailable"
    BUILD_FAILED = "build failed"
    AUDIT_FAILED = "audit failed"
    TEST_FAILED = "test failed"
    PUBLISH_FAILED = "publish failed"


FAILURES: dict[Result | None, type[errors.DriverError]] = {  # In the order of the stages.
    Result.BUILD_FAILED: errors.BuildError,
    Result.AUDIT_FAILED: errors.AuditError,
    Result.TEST_FAILED: errors.SuiteError,
    Result.PUBLISH_FAILED: errors.PublishError,
}


@dataclass
class Check(Attempt):
    """The audit and the tests in one environment."""

    python: str | None = None
    # What tells the tests of one wheel apart: `by` (the command), `torch`, and maybe `variant`.
    about: dict[str, str] = field(default_factory=dict)
    tests: Tally = field(default_factory=Tally)
    hashes: Hashes = field(default_factory=dict)  # Of the conda packages that were installed.
    is_reused: bool = False


@dataclass
class Outcome:
    plan: VariantPlan
    result: Result | None = None  # None for as long as every stage passes.
    build_seconds: float = 0.0
    checks: list[Check] = field(default_factory=list)
    wheel: Artifact | None = None

    @property
    def tests(self) -> Tally:
        return sum((check.tests for check in self.checks), Tally())

    @property
    def hashes(self) -> Hashes:
        return {file: sha for check in self.checks for file, sha in check.hashes.items()}

    def conclude(self, making: Attempt) -> None:
        """Sets the result, unless all that is left is to publish."""
        self.build_seconds = making.seconds
        if not self.plan.available:
            self.result = Result.UNAVAILABLE
        elif not (failure := failure_of(making, *self.checks)) and self.plan.is_toolkit_only:
            self.result = Result.AUDITED
        else:
            self.result = self.result or failure


def failure_of(*attempts: Attempt) -> Result | None:
    """That of the earliest stage."""
    failed = (r for r, kind in FAILURES.items() for one in attempts if isinstance(one.error, kind))
    return next(failed, None)


def exit_code(outcomes: Iterable[Outcome], is_part: bool = False) -> int:
    """That of the earliest stage that failed. Unavailable variants count only if all are.

    A part of a larger run may well have nothing to publish.
    """
    results = {outcome.result for outcome in outcomes}
    has_served = is_part or results & {Result.PUBLISHED, Result.YANKED}
    codes = (kind.exit_code for result, kind in FAILURES.items() if result in results)
    return next(codes, 0 if has_served else errors.UnavailableError.exit_code)
