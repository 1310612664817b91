"""What became of each wheel in a run, as a table and as JSON."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rich.table import Table
from rich.text import Text

from apex_channel.channel.packages import Hashes
from apex_channel.cli.report import STYLES, gpu_status, make_table, tallies
from apex_channel.plan.wheels import WheelPlan
from apex_channel.testing.outcome import Check, Result
from apex_channel.util.files import replacing
from apex_channel.util.junit import counts_text
from apex_channel.util.progress import duration

REPORT_FORMAT = 1


class Packed(NamedTuple):
    path: Path
    sha256: str
    packages: Hashes  # The conda packages that its files are from.


@dataclass
class WheelOutcome:
    plan: WheelPlan
    result: Result | None = None  # None for as long as every stage passes.
    wheel: Packed | None = None
    build_seconds: float = 0.0
    checks: dict[str, Check] = field(default_factory=dict)  # By PyTorch's version.


def outcome_table(outcomes: list[WheelOutcome]) -> Table:
    """A row for each wheel and PyTorch."""
    table = make_table("Wheel", "PyTorch", "Python", "Result", "Time", "Tests", "GPU tests")
    for outcome in outcomes:
        for number, (torch, check) in enumerate((outcome.checks or {"-": Check(None)}).items()):
            assert outcome.result is not None
            text = outcome.result.value
            if outcome.result == Result.TEST_FAILED and check.python and not check.failure:
                text = "passed, not published"  # It failed beside another PyTorch.
            seconds = check.seconds + (outcome.build_seconds if number == 0 else 0)
            table.add_row(
                outcome.plan.toolkit,
                torch,
                check.python or "-",
                Text(text, STYLES.get(outcome.result, "red")),
                "reused" if check.is_reused else duration(seconds),
                counts_text(check.tests.all) or "-",
                gpu_status(outcome.plan.variant, outcome.result, check.tests),
            )
    return table


def write_report(outcomes: list[WheelOutcome], path: Path) -> None:
    report = {"format": REPORT_FORMAT, "wheels": list(map(_entry, outcomes))}
    with replacing(path) as file:
        file.write(json.dumps(report, indent=2).encode() + b"\n")


def _entry(outcome: WheelOutcome) -> dict[str, object]:
    assert outcome.result is not None
    return {
        "toolkit": outcome.plan.toolkit,
        "result": outcome.result.value,
        "reason": outcome.plan.obstacle,
        "file": outcome.wheel.path.name if outcome.wheel else None,
        "sha256": outcome.wheel.sha256 if outcome.wheel else None,
        "bindings": [],  # Of single PyTorch minors. Format 1 has the field, and no wheel has any.
        "checks": [
            {
                "python": check.python,
                "torch": torch,
                "result": check.failure.value if check.failure else "passed",
                "reused": check.is_reused,
                **tallies(check.tests),
            }
            for torch, check in outcome.checks.items()
        ],
    }
