"""Presents a plan and the outcome of a run, as tables and as JSON.

Other programs read the JSON, so a field may be added but never renamed or removed.
"""

import json
from pathlib import Path

from rich import box
from rich.table import Column, Table
from rich.text import Text

from apex_channel.channel.variant import Variant
from apex_channel.plan.planner import VariantPlan
from apex_channel.plan.wheels import WheelPlan
from apex_channel.testing.outcome import Check, Outcome, Result, failure_of
from apex_channel.util.files import write_json
from apex_channel.util.junit import Tally, counts_text
from apex_channel.util.progress import duration

REPORT_FORMAT = 1
STYLES = {Result.PUBLISHED: "green", Result.AUDITED: "yellow", Result.UNAVAILABLE: "yellow"}


def plan_table(plans: list[VariantPlan]) -> Table:
    """A build is listed with the first variant that makes it."""
    table = make_table("Variant", "Available", "Python", "Builds")
    listed: set[str] = set()
    for plan in plans:
        state = "yes" if plan.available else f"no: {plan.obstacle}"
        if plan.is_toolkit_only:
            state = "no pair; built and audited, not published"
        elif plan.unbuilt:
            state = f"no pair; tested beside PyPI's torch {plan.variant.pytorch}"
        if plan.available and not plan.variant.is_native:
            state += "; cross-built if --only names it"
        builds = [b.id for b in plan.builds if plan.available and b.id not in listed]
        listed.update(builds)
        table.add_row(_name(plan), state, ", ".join(plan.pythons) or "-", "\n".join(builds) or "-")
    return table


def plan_json(plans: list[VariantPlan]) -> str:
    alone = {plan.id: _files(plan) for plan in plans if plan.is_toolkit_only}
    entries = [
        {
            "id": plan.id,
            "toolkit": plan.variant.toolkit,
            "pytorch": plan.variant.pytorch,
            "platform": plan.variant.platform,
            "available": plan.available,
            "reason": plan.obstacle,
            "builds": _files(plan),
            "pythons": plan.pythons,
            "toolkit_builds": alone.get(plan.variant.toolkit_id, []),
        }
        for plan in plans
        if not plan.is_toolkit_only
    ]
    return json.dumps(entries, indent=2)


def outcome_table(outcomes: list[Outcome]) -> Table:
    """A row for each variant and Python, or for each wheel and PyTorch."""
    is_of_wheels = any(isinstance(outcome.plan, WheelPlan) for outcome in outcomes)
    subject = ["Wheel", "PyTorch"] if is_of_wheels else ["Variant"]
    table = make_table(*subject, "Python", "Result", "Time", "Tests", "GPU tests")
    for outcome in outcomes:
        for number, check in enumerate(outcome.checks or [Check()]):
            result = failure_of(check) or outcome.result
            assert result is not None
            text = result.value
            if not check.error and any(other.error for other in outcome.checks):
                text = "passed, not published"
            if result == Result.PUBLISHED and not outcome.plan.variant.is_native:
                text += " (under qemu)"
            seconds = check.seconds + (outcome.build_seconds if number == 0 else 0)
            table.add_row(
                *[_name(outcome.plan), check.about.get("torch", "-")][: len(subject)],
                check.python or "-",
                Text(text, STYLES.get(result, "red")),
                "reused" if check.is_reused else duration(seconds),
                counts_text(check.tests.all) or "-",
                gpu_status(outcome.plan.variant, outcome.result, check.tests),
            )
    return table


def write_report(outcomes: list[Outcome], path: Path) -> None:
    variants = [_variant(one) for one in outcomes if not one.plan.is_toolkit_only]
    toolkits = [_variant(one) for one in outcomes if one.plan.is_toolkit_only]
    write_json(path, {"format": REPORT_FORMAT, "variants": variants, "toolkits": toolkits})


def write_wheel_report(outcomes: list[Outcome], path: Path) -> None:
    wheels = [
        {
            "toolkit": one.plan.variant.toolkit,
            "file": one.wheel and one.wheel.path.name,
            "sha256": one.wheel and one.wheel.sha256,
            "bindings": [],  # Of single PyTorch minors. Format 1 has the field, and no wheel any.
            **_verdict(one),
        }
        for one in outcomes
    ]
    write_json(path, {"format": REPORT_FORMAT, "wheels": wheels})


def _variant(outcome: Outcome) -> dict[str, object]:
    return {
        "id": outcome.plan.id,
        "seconds": round(outcome.build_seconds + sum(one.seconds for one in outcome.checks), 1),
        **outcome.tests.as_json(),
        "gpu_status": gpu_status(outcome.plan.variant, outcome.result, outcome.tests),
        "packages": [{"file": file, "sha256": sha} for file, sha in outcome.hashes.items()],
        "pythons": outcome.plan.pythons,
        **_verdict(outcome),
    }


def _verdict(outcome: Outcome) -> dict[str, object]:
    assert outcome.result is not None
    checks = [
        {
            "python": check.python,
            **({"torch": check.about["torch"]} if check.about else {}),
            "result": failure.value if (failure := failure_of(check)) else "passed",
            "reused": check.is_reused,
            "seconds": round(check.seconds, 1),
            **check.tests.as_json(),
        }
        for check in outcome.checks
        if outcome.result != Result.BUILD_FAILED
    ]
    variant = outcome.plan.variant
    verdict = {"result": outcome.result.value, "reason": outcome.plan.obstacle, "checks": checks}
    return {**verdict, "platform": variant.platform, "cross_built": not variant.is_native}


def gpu_status(variant: Variant, result: Result | None, tests: Tally) -> str:
    if tests.ran_on_gpu:
        return counts_text(tests.gpu)
    is_compiled = result not in (Result.UNAVAILABLE, Result.BUILD_FAILED)
    return "compiled, not run" if variant.rocm and is_compiled else "not run"


def _name(plan: VariantPlan) -> str:
    names = ", ".join(build.name for build in plan.builds)
    return f"{plan.id} ({names})" if plan.is_toolkit_only else plan.id


def _files(plan: VariantPlan) -> list[dict[str, str]]:
    return [{"name": build.name, "file": build.file} for build in plan.builds]


def make_table(*headers: str) -> Table:
    columns = (Column(header, overflow="fold") for header in headers)
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
