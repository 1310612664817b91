"""Counts the test cases in a JUnit report."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from apex_channel.errors import SuiteError

OUTCOMES = ("passed", "failed", "skipped")


@dataclass
class Tally:
    """The number of cases with each outcome."""

    all: Counter[str] = field(default_factory=Counter)
    gpu: Counter[str] = field(default_factory=Counter)

    def add(self, report: Path) -> None:
        try:
            cases = ElementTree.parse(report).iter("testcase")
        except ElementTree.ParseError as error:
            raise SuiteError(f"the tests left a damaged {report.name}: {error}") from error
        for case in cases:
            children = {child.tag for child in case}
            if children & {"failure", "error"}:
                outcome = "failed"
            else:
                outcome = "skipped" if "skipped" in children else "passed"
            self.all[outcome] += 1
            if case.find("properties/property[@name='gpu'][@value='true']") is not None:
                self.gpu[outcome] += 1
