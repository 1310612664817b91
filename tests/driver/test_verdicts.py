"""What counts as a pass, judged from the scripts' exit statuses and their reports."""

import pytest

from apex_channel.testing.runner import Runner
from apex_channel.util.errors import SuiteError
from shipping import ON_GPU

PASSED, SKIPPED = "<testcase/>", "<testcase><skipped/></testcase>"
NEEDS_GPU = f"<testcase>{ON_GPU}<skipped/></testcase>"


def judge(folder, reports):
    """Runs a script for each report. None stands for a script that leaves none."""
    scripts = [
        "true" if cases is None else f"echo '<testsuite>{cases}</testsuite>' >junit.xml"
        for cases in reports
    ]
    tests = [(f"p{number}", script) for number, script in enumerate(scripts)]
    (folder / "env").mkdir()
    runner = Runner(folder / "env", folder, folder / "log")
    runner.run_tests(tests)
    return dict(runner.tally.all)


@pytest.mark.parametrize(
    ("reports", "message"),
    [
        ([""], "no test of p0 ran: its junit.xml lists no case"),
        ([SKIPPED * 2], "no test of p0 ran: .* every case as skipped"),
        ([PASSED, SKIPPED + NEEDS_GPU], "no test of p1 ran"),
        ([None, NEEDS_GPU], "no test ran: all of them need a GPU"),
    ],
)
def test_a_report_in_which_nothing_ran_is_a_failure(tmp_path, reports, message):
    with pytest.raises(SuiteError, match=message):
        judge(tmp_path, reports)


@pytest.mark.parametrize(
    ("reports", "counts"),
    [
        ([None], {}),
        ([PASSED + SKIPPED], {"passed": 1, "skipped": 1}),
        ([NEEDS_GPU, PASSED], {"passed": 1, "skipped": 1}),
    ],
)
def test_a_script_with_no_report_passes_and_so_do_some_skips(tmp_path, reports, counts):
    assert judge(tmp_path, reports) == counts
