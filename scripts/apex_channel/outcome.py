"""What became of each variant in a run."""

from dataclasses import dataclass, field
from enum import Enum

from apex_channel.errors import BuildError, PublishError, SuiteError, UnavailableError
from apex_channel.junit import Tally
from apex_channel.plan import VariantPlan


class Result(Enum):
    PUBLISHED = "published"
    UNAVAILABLE = "unavailable"
    BUILD_FAILED = "build failed"
    TEST_FAILED = "test failed"
    PUBLISH_FAILED = "publish failed"


EXIT_CODES = {
    Result.BUILD_FAILED: BuildError.exit_code,
    Result.TEST_FAILED: SuiteError.exit_code,
    Result.PUBLISH_FAILED: PublishError.exit_code,
}


@dataclass
class Outcome:
    plan: VariantPlan
    result: Result | None = None  # None for as long as every stage passes.
    seconds: float = 0.0
    tests: Tally = field(default_factory=Tally)
    hashes: dict[str, str] = field(default_factory=dict)  # Of the packages that were tested.


def exit_code(outcomes: list[Outcome]) -> int:
    """That of the earliest stage that failed. Unavailable variants count only if all are."""
    results = {outcome.result for outcome in outcomes}
    if results == {Result.UNAVAILABLE}:
        return UnavailableError.exit_code
    return next((code for result, code in EXIT_CODES.items() if result in results), 0)
