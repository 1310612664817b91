import io
import json

import pytest
from rich.console import Console

from apex_channel.channel.variant import Variant
from apex_channel.cli.report import outcome_table, write_report
from apex_channel.plan.planner import VariantPlan
from apex_channel.testing.outcome import Check, Outcome, Result, exit_code
from apex_channel.util import progress
from apex_channel.util.errors import SuiteError
from apex_channel.util.junit import read_cases

PLAN = VariantPlan(Variant({"toolkit": "cuda129", "pytorch": "2.10"}), [], None)
ON_GPU = '<properties><property name="gpu" value="true"/></properties>'
NOISE = [f"[{number}/99] Building with -Werror error_codes.o" for number in range(99)]


@pytest.mark.parametrize(
    ("cases", "tests", "gpu"),
    [
        (["", ON_GPU + "<skipped/>"], "1 passed, 1 skipped", "not run"),
        (["", ON_GPU, ON_GPU], "3 passed", "2 passed"),
        (["<error/>", ON_GPU + "<failure/>"], "2 failed", "1 failed"),
        ([], "-", "not run"),
    ],
)
def test_the_table_says_whether_gpu_tests_ran(tmp_path, cases, tests, gpu):
    junit = tmp_path / "junit.xml"
    body = "".join(f"<testcase>{case}</testcase>" for case in cases)
    junit.write_text(f"<testsuites><testsuite>{body}</testsuite></testsuites>")
    outcome = Outcome(PLAN, Result.PUBLISHED, 50, [Check("3.10", seconds=9.6)])
    outcome.checks[0].tests.add(read_cases(junit))
    text = io.StringIO()
    Console(file=text, width=120).print(outcome_table([outcome]))
    row = [cell.strip() for cell in text.getvalue().splitlines()[-1].split("   ") if cell.strip()]
    assert row == ["cuda129-pytorch2.10", "3.10", "published", "1m 00s", tests, gpu]


@pytest.mark.parametrize(
    ("result", "status"),
    [(Result.PUBLISHED, "compiled, not run"), (Result.BUILD_FAILED, "not run")],
)
def test_rocm_kernels_are_reported_as_compiled_but_not_run(tmp_path, result, status):
    variant = Variant({"toolkit": "rocm63", "pytorch": "2.8", "rocm_version": "6.3"})
    outcomes = [Outcome(VariantPlan(variant, [], None), result)]
    write_report(outcomes, tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["variants"][0]["gpu_status"] == status
    assert list(outcome_table(outcomes).columns[-1].cells) == [status]


def test_a_torn_junit_report_fails_the_variant(tmp_path):
    (tmp_path / "junit.xml").write_text("<testsuites><test")
    with pytest.raises(SuiteError, match=r"damaged junit\.xml"):
        read_cases(tmp_path / "junit.xml")


@pytest.mark.parametrize(
    ("results", "code"),
    [
        ([Result.PUBLISHED, Result.UNAVAILABLE], 0),
        ([Result.TEST_FAILED, Result.BUILD_FAILED, Result.PUBLISHED], 3),
        ([Result.PUBLISH_FAILED, Result.TEST_FAILED], 4),
        ([Result.PUBLISH_FAILED], 5),
        ([Result.UNAVAILABLE], 6),
        ([Result.UNAVAILABLE, Result.AUDITED], 6),
        ([Result.TEST_FAILED, Result.AUDIT_FAILED], 7),
    ],
)
def test_the_earliest_failed_stage_gives_the_exit_code(results, code):
    assert exit_code([Outcome(PLAN, result) for result in results]) == code


@pytest.mark.parametrize(
    "fault",
    [
        "norm.cpp:3:1: error: expected ';'",
        'adam.cu(12): error: identifier "x" is undefined',
        'adam.cu(12): error #177-D: variable "x" was never referenced',
        "nvcc fatal   : Unsupported gpu architecture 'compute_35'",
        "ptxas error   : Entry function uses too much shared data",
        "ld: norm.o: undefined reference to `f'",
        "CMake Error at CMakeLists.txt:3 (add_library):",
        "E       assert 1 == 2",
        "ImportError: libapex.so.1",
    ],
)
def test_an_excerpt_starts_at_the_cause(tmp_path, fault):
    log = tmp_path / "log"
    log.write_bytes("\n".join([*NOISE, f"\x1b[31m{fault}\x1b[0m", *NOISE]).encode() + b"\xff")
    assert progress.excerpt(log) == [fault, *NOISE[: progress.LINES_AFTER_A_FAULT]]


def test_an_excerpt_is_the_end_of_a_log_with_no_known_fault(tmp_path):
    log = tmp_path / "log"
    log.write_text("\n".join(NOISE) + "\n\n")
    assert progress.excerpt(log) == NOISE[-progress.MAX_LINES :]
    assert progress.last_line(log) == NOISE[-1]
