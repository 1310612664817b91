"""Counts the test cases in a JUnit report."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from apex_channel.util.errors import SuiteError

OUTCOMES = ("passed", "failed", "skipped")


def read_cases(report: Path) -> list[ElementTree.Element]:
    try:
        return list(ElementTree.parse(report).iter("testcase"))
    except ElementTree.ParseError as error:
        raise SuiteError(f"the tests left a damaged {report.name}: {error}") from error


def outcome_of(case: ElementTree.Element) -> str:
    children = {child.tag for child in case}
    if children & {"failure", "error"}:
        return "failed"
    return "skipped" if "skipped" in children else "passed"


def counts_text(counter: Mapping[str, int], skipped: str = "skipped") -> str:
    words = {"skipped": skipped}
    return ", ".join(f"{counter[n]} {words.get(n, n)}" for n in OUTCOMES if counter[n])


@dataclass
class Tally:
    """The number of cases with each outcome."""

    all: Counter[str] = field(default_factory=Counter)
    gpu: Counter[str] = field(default_factory=Counter)

    @staticmethod
    def of(record: Any) -> "Tally":
        return Tally(Counter(record["tests"]), Counter(record["gpu_tests"]))

    @property
    def ran_on_gpu(self) -> bool:
        return bool(self.gpu["passed"] or self.gpu["failed"])

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.all + other.all, self.gpu + other.gpu)

    def as_json(self) -> dict[str, dict[str, int]]:
        counters = {"tests": self.all, "gpu_tests": self.gpu}
        return {key: {name: one[name] for name in OUTCOMES} for key, one in counters.items()}

    def add(self, cases: list[ElementTree.Element]) -> None:
        for case in cases:
            outcome = outcome_of(case)
            self.all[outcome] += 1
            if case.find("properties/property[@name='gpu'][@value='true']") is not None:
                self.gpu[outcome] += 1
