"""Presents a plan and the outcome of a run, as tables and as JSON.

Other programs read the JSON, so a field may be added but never renamed or removed.
"""

import json
from collections import Counter
from pathlib import Path

from rich import box
from rich.table import Column, Table
from rich.text import Text

from apex_channel.files import replacing
from apex_channel.junit import OUTCOMES
from apex_channel.outcome import Outcome, Result
from apex_channel.plan import VariantPlan
from apex_channel.progress import duration

REPORT_FORMAT = 1
STYLES: dict[Result | None, str] = {Result.PUBLISHED: "green", Result.UNAVAILABLE: "yellow"}


def plan_table(plans: list[VariantPlan]) -> Table:
    table = _table("Variant", "Available", "Builds")
    for plan in plans:
        builds = "\n".join(build.id for build in plan.builds)
        table.add_row(plan.variant.id, "yes" if plan.available else f"no: {plan.obstacle}", builds)
    return table


def plan_json(plans: list[VariantPlan]) -> str:
    entries = [
        {
            "id": plan.variant.id,
            "toolkit": plan.variant.toolkit,
            "pytorch": plan.variant.pytorch,
            "available": plan.available,
            "reason": plan.obstacle,
            "builds": [{"name": build.name, "file": build.file} for build in plan.builds],
        }
        for plan in plans
    ]
    return json.dumps(entries, indent=2)


def outcome_table(outcomes: list[Outcome]) -> Table:
    table = _table("Variant", "Result", "Time", "Tests", "GPU tests")
    for outcome in outcomes:
        gpu = outcome.tests.gpu
        table.add_row(
            outcome.plan.variant.id,
            Text(_result(outcome), STYLES.get(outcome.result, "red")),
            duration(outcome.seconds),
            _counts(outcome.tests.all) or "-",
            _counts(gpu) if gpu["passed"] or gpu["failed"] else "not run",
        )
    return table


def write_report(outcomes: list[Outcome], path: Path) -> None:
    variants = [
        {
            "id": outcome.plan.variant.id,
            "result": _result(outcome),
            "seconds": round(outcome.seconds, 1),
            "tests": {name: outcome.tests.all[name] for name in OUTCOMES},
            "gpu_tests": {name: outcome.tests.gpu[name] for name in OUTCOMES},
            "packages": [{"file": file, "sha256": sha} for file, sha in outcome.hashes.items()],
        }
        for outcome in outcomes
    ]
    with replacing(path) as file:
        file.write(json.dumps({"format": REPORT_FORMAT, "variants": variants}, indent=2).encode())
        file.write(b"\n")


def _table(*headers: str) -> Table:
    columns = (Column(header, overflow="fold") for header in headers)
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def _result(outcome: Outcome) -> str:
    assert outcome.result is not None
    return outcome.result.value


def _counts(counter: Counter[str]) -> str:
    return ", ".join(f"{counter[name]} {name}" for name in OUTCOMES if counter[name])
