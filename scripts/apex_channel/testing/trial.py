"""One variant beside one Python, and what became of it."""

from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

from rattler import RepoDataRecord

from apex_channel.channel.variant import Variant
from apex_channel.plan.recipes import RecipeTest
from apex_channel.util.errors import SuiteError, UnavailableError
from apex_channel.util.junit import Tally, counts_text


@dataclass
class Trial:
    variant: Variant
    python: str | None = None
    records: list[RepoDataRecord] = field(default_factory=list)  # The whole environment.
    packages: list[RepoDataRecord] = field(default_factory=list)  # Those from the channel.
    scripts: list[tuple[str, RecipeTest]] = field(default_factory=list)  # By package.
    obstacle: str | None = None  # The solver's reason, where only other Pythons solve.
    failure: str | None = None
    lacked_gpu: bool = False  # Whether that is all the failure, which is then not the packages'.
    seconds: float = 0.0
    collect_env: str = ""
    gpu: str | None = None  # The name of the one that the GPU tests ran on.
    imports: dict[str, str | None] = field(default_factory=dict)  # Each module's error.
    tests: Tally = field(default_factory=Tally)
    cases: list[Element] = field(default_factory=list)

    @property
    def id(self) -> str:
        return f"{self.variant.id}-py{self.python}" if self.python else self.variant.id

    @property
    def is_for_gpu(self) -> bool:
        return bool(self.variant.cuda or self.variant.rocm)

    @property
    def result(self) -> str:
        if self.failure:
            return "failed"
        if self.obstacle:
            return "unavailable"
        return "passed on CPU" if self.is_for_gpu and not self.tests.ran_on_gpu else "passed"

    @property
    def gpu_status(self) -> str:
        return counts_text(self.tests.gpu, "not run") if self.tests.ran_on_gpu else "not run"


def exit_code(trials: list[Trial]) -> int:
    if any(trial.failure for trial in trials):
        return SuiteError.exit_code
    return UnavailableError.exit_code if all(trial.obstacle for trial in trials) else 0
