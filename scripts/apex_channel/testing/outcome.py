"""What became of each variant in a run."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from apex_channel.plan.planner import VariantPlan
from apex_channel.util.errors import (
    AuditError,
    BuildError,
    PublishError,
    SuiteError,
    UnavailableError,
)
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


EXIT_CODES = {  # In the order of the stages.
    Result.BUILD_FAILED: BuildError.exit_code,
    Result.AUDIT_FAILED: AuditError.exit_code,
    Result.TEST_FAILED: SuiteError.exit_code,
    Result.PUBLISH_FAILED: PublishError.exit_code,
}


@dataclass
class Check:
    """The audit and the tests of a variant in one environment."""

    python: str | None
    failure: Result | None = None
    seconds: float = 0.0
    tests: Tally = field(default_factory=Tally)
    hashes: dict[str, str] = field(default_factory=dict)  # Of the packages that were installed.
    is_reused: bool = False


@dataclass
class Outcome:
    plan: VariantPlan
    result: Result | None = None  # None for as long as every stage passes.
    build_seconds: float = 0.0
    checks: list[Check] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.build_seconds + sum(check.seconds for check in self.checks)

    @property
    def tests(self) -> Tally:
        total = Tally()
        for check in self.checks:
            total.all += check.tests.all
            total.gpu += check.tests.gpu
        return total

    @property
    def hashes(self) -> dict[str, str]:
        return {file: sha for check in self.checks for file, sha in check.hashes.items()}


def first_failure(results: Iterable[Result | None]) -> Result | None:
    """That of the earliest stage."""
    present = set(results)
    return next((result for result in EXIT_CODES if result in present), None)


def exit_code(outcomes: list[Outcome], is_part: bool = False) -> int:
    """That of the earliest stage that failed. Unavailable variants count only if all are.

    A part of a larger run may well have nothing to publish.
    """
    return exit_code_of({outcome.result for outcome in outcomes}, is_part)


def exit_code_of(results: set[Result | None], is_part: bool = False) -> int:
    if failure := first_failure(results):
        return EXIT_CODES[failure]
    return (
        0 if is_part or results & {Result.PUBLISHED, Result.YANKED} else UnavailableError.exit_code
    )
