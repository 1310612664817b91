"""Presents the trials: as a table, as JUnit XML and as Markdown."""

import html
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from rich.table import Table
from rich.text import Text

from apex_channel.cli.report import make_table
from apex_channel.testing.verifier import Trial
from apex_channel.util.junit import counts_text, outcome_of
from apex_channel.util.progress import duration

HEADERS = ("Variant", "Python", "Result", "Time", "Modules", "Tests", "GPU tests")
STYLES = {"passed": "green", "failed": "red"}
NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
# GitHub drops a summary of over 1 MiB. So it names this many of a trial's failed tests, and has
# collect_env once for each variant.
MAX_SHOWN = 20


def trial_table(trials: list[Trial]) -> Table:
    table = make_table(*HEADERS)
    for variant, python, result, *rest in _rows(trials):
        table.add_row(variant, python, Text(result, STYLES.get(result, "yellow")), *rest)
    return table


def junit(trials: list[Trial], facts: Mapping[str, str]) -> bytes:
    root = Element("testsuites", name="verify")
    for trial in trials:
        suite = SubElement(root, "testsuite", name=trial.id, time=f"{trial.seconds:.1f}")
        properties = SubElement(suite, "properties")
        for name, value in [*facts.items(), *_facts(trial)]:
            SubElement(properties, "property", name=name, value=value)
        for case in [*_own_cases(trial), *trial.cases]:
            # Readers group by this alone, and would merge the same test of two environments.
            classname = f"{trial.id}.{case.get('classname', 'tests')}"
            SubElement(suite, "testcase", case.attrib, classname=classname).extend(case)
        SubElement(suite, "system-out").text = trial.collect_env
    for element in [root, *root]:
        counts = Counter(map(outcome_of, element.iter("testcase")))
        element.set("tests", str(counts.total()))
        element.set("failures", str(counts["failed"]))
        element.set("errors", "0")
        element.set("skipped", str(counts["skipped"]))
    text = ElementTree.tostring(root, encoding="unicode")
    return f'<?xml version="1.0" encoding="utf-8"?>\n{NOT_IN_XML.sub("?", text)}\n'.encode()


def markdown(trials: list[Trial], facts: Mapping[str, str]) -> bytes:
    results = Counter(map(_result, _shown(trials)))
    blocks = [
        f"# Verification: {', '.join(f'{count} {name}' for name, count in results.items())}",
        _list(facts.items()),
        "\n".join(map(_row, [HEADERS, ["---"] * len(HEADERS), *_rows(trials)])),
    ]
    unsolved: dict[str, list[str]] = {}
    for trial in trials:
        if trial.obstacle:
            unsolved.setdefault(trial.variant.id, []).append(str(trial.python))
        if trial.error:
            cases = (case for case in trial.cases if outcome_of(case) == "failed")
            names = [f"{case.get('classname', '')}::{case.get('name')}" for case in cases]
            errors = [error for error in trial.imports.values() if error][:1]
            text = "\n".join([str(trial.error), *errors, *names[:MAX_SHOWN]])
            blocks += [f"## {trial.id} failed", _code(text)]
    if unsolved:
        pairs = ((variant, ", ".join(pythons)) for variant, pythons in unsolved.items())
        blocks += ["## Pythons that do not solve", _list(pairs)]
    described = {trial.variant.id: trial for trial in trials if trial.collect_env}
    for trial in trials:
        if trial.records:
            blocks += [f"<details><summary>{trial.id}</summary>", _list(_facts(trial))]
            blocks += [_code(trial.collect_env)] if described.get(trial.variant.id) is trial else []
            blocks.append("</details>")
    return ("\n\n".join(blocks) + "\n").encode(errors="replace")


def _result(trial: Trial) -> str:
    if trial.error or trial.obstacle:
        return "failed" if trial.error else "unavailable"
    return "passed on CPU" if trial.missed_gpu else "passed"


def _gpu_status(trial: Trial) -> str:
    return counts_text(trial.tests.gpu, "not run") if trial.tests.ran_on_gpu else "not run"


def _shown(trials: list[Trial]) -> list[Trial]:
    """A Python that does not solve has a row only if its variant would otherwise have none."""
    tried = {trial.variant.id for trial in trials if not trial.obstacle}
    return [trial for trial in trials if not (trial.obstacle and trial.variant.id in tried)]


def _rows(trials: list[Trial]) -> Iterator[list[str]]:
    for trial in _shown(trials):
        imported = sum(error is None for error in trial.imports.values())
        yield [
            trial.variant.id,
            trial.python or "-",
            _result(trial),
            duration(trial.seconds),
            f"{imported} of {len(trial.imports)}" if trial.imports else "-",
            counts_text(trial.tests.all) or "-",
            _gpu_status(trial),
        ]


def _facts(trial: Trial) -> Iterator[tuple[str, str]]:
    yield "GPU tests", _gpu_status(trial) + (f" on {trial.gpu}" if trial.gpu else "")
    for package in trial.packages:
        yield package.file_name, f"sha256 {(package.sha256 or b'').hex()}"


def _own_cases(trial: Trial) -> Iterator[Element]:
    """The first stands for the whole, since a hang or a failed install leaves no other."""
    if trial.obstacle:
        yield _case("install and test", "skipped", f"unavailable: {trial.obstacle}")
        return
    yield _case("install and test", "failure", str(trial.error or ""))
    for name, error in trial.imports.items():
        yield _case(f"import {name}", "failure", error)
    if trial.missed_gpu:
        yield _case("GPU tests", "skipped", "not run")


def _case(name: str, tag: str, problem: str | None) -> Element:
    case = Element("testcase", classname="verify", name=name)
    if problem:
        SubElement(case, tag, message=problem.partition("\n")[0]).text = problem
    return case


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _list(pairs: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"- {_plain(name)}: {_plain(value)}" for name, value in pairs)


def _plain(text: str) -> str:
    """The same text to a reader, and no markup."""
    line = html.escape(" ".join(text.split()), quote=False)
    return re.sub(r"[\\`*\[\]~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def _code(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text.rstrip()}\n{fence}"
