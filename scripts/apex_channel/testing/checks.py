"""What is run in an environment that pip has installed a wheel into."""

import shlex

from apex_channel.plan.recipes import RecipeTest
from apex_channel.plan.wheels import WheelPlan
from apex_channel.testing.runner import JUNIT_REPORT, Runner
from apex_channel.util.errors import SuiteError
from apex_channel.util.junit import Tally

SUITE, SMOKE = "apex.tests", "apex.tests.test_smoke"
# Without a GPU nothing else would load the kernels, and apex does without a binding that fails to
# load. ROCm's kernels need a HIP runtime, which is a ROCm PyTorch's or the conda environment's.
PROBE = """\
import ctypes, pathlib, sys, torch, apex
print("torch", torch.__version__, "on Python", sys.version)
has_hip = torch.version.hip or [
    ctypes.CDLL(str(path)) for path in pathlib.Path(sys.prefix).glob("lib/libamdhip64.so.?")
]
for path in sorted(pathlib.Path(apex.__file__).with_name("lib").iterdir()):
    if has_hip or sys.argv[1] != "rocm" or path.name != "libapex.so.1":
        print("Loaded", ctypes.CDLL(str(path))._name)
"""


def run_checks(runner: Runner, plan: WheelPlan, tests: str, tally: Tally) -> None:
    """Loads the wheel's libraries, then runs the shipped tests in the module or package `tests`."""
    kind = "rocm" if plan.variant.rocm else "other"
    if runner.run("probe", shlex.join(["python", "-c", PROBE, kind])):
        raise SuiteError("the wheel's libraries do not load beside this PyTorch")
    # The empty file keeps pytest from adopting the configuration of a folder above.
    script = f"touch pytest.ini\npython -m pytest --pyargs {tests} --junitxml={JUNIT_REPORT}"
    runner.run_tests([("the wheel", RecipeTest(script, []))], tally)
    if not tally.all["passed"]:
        raise SuiteError(f"no test of {tests} ran")
