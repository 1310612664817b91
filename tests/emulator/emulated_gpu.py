"""The pytest plugin that runs the suite's GPU tests on the emulator, and counts their launches."""

from __future__ import annotations

import ctypes
import re
from collections import Counter
from collections.abc import Generator, Iterator

import choice
import disguise
import pytest

from apex import _libraries

# Of the tests that have passed.
_launched: Counter[str] = Counter()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--quick", action="store_true")
    parser.addoption("--partial", action="store_true")


def _launches() -> Counter[str]:
    """For each kernel of the library, over all its instances."""
    report = _libraries.gpu().apex_emulator_launches
    report.restype = ctypes.c_char_p
    text = report().decode().replace("(anonymous namespace)::", "")
    counts: Counter[str] = Counter()
    for count, name in re.findall(r"(?m)^(\d+) (?:void )?(?:apex::)?([\w:]+)\[abi:kernel\]", text):
        counts[name] += int(count)
    return counts


def _is_chosen(item: pytest.Item, quick: bool) -> bool:
    marks = {mark.name for mark in item.iter_markers()}
    if "gpu" not in marks or marks.intersection(choice.LEFT_OUT_MARKS):
        return False
    if re.search("|".join(choice.LEFT_OUT), item.name):
        return False
    return not quick or bool(re.search(choice.QUICK[item.path.stem[len("test_") :]], item.name))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    items[:] = [item for item in items if _is_chosen(item, config.option.quick)]
    for item in items:
        marks = item.own_markers
        marks[:] = [mark for mark in marks if mark.kwargs.get("reason") != "not run: no GPU"]


@pytest.fixture(autouse=True)
def disguised() -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch, disguise.GpuIsCpu():
        disguise.put_on(patch)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    before = _launches()
    yield
    _launched.update(_launches() - before)


def _problems(config: pytest.Config) -> list[str]:
    kernels, ran, never = set(_launches()), set(_launched), choice.NEVER_ON_AMD
    culprits = {
        "ran in no test that passed": set() if config.option.partial else kernels - never - ran,
        "is in NEVER_ON_AMD, but ran": never & ran,
        "is in NEVER_ON_AMD, but not in the library": never - kernels,
    }
    return [f"{name} {problem}" for problem, names in culprits.items() for name in sorted(names)]


def pytest_sessionfinish(session: pytest.Session) -> None:
    if session.exitstatus == pytest.ExitCode.OK and _problems(session.config):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    config, write = terminalreporter.config, terminalreporter.write_line
    kernels = sorted(_launches())
    terminalreporter.section("emulated, not run on an AMD GPU")
    if config.option.verbose > 0:
        for kernel in kernels:
            write(f"{_launched[kernel]:7} {kernel}")
    write(
        f"{len(_launched)} of {len(kernels)} kernels ran, in {sum(_launched.values())} launches. "
        f"AMD's GPUs never run {' or '.join(sorted(choice.NEVER_ON_AMD))}."
    )
    for problem in _problems(config):
        write(f"FAILED: {problem}", red=True)
