"""build-all on the toy project, where a test, a package, a cache or the driver itself goes bad."""

import os
import re
import shutil
import signal
from contextlib import suppress

import pytest

from loopback import serve_folder
from toy import CHECKOUT, CPU, DRIVER_ENVIRONMENT, GPU, Toy, indexed, is_running, wait_until

ONLY_CPU = ("build-all", "--only", CPU)


@pytest.fixture
def toy(tmp_path, empty_mirror):
    return Toy.create(tmp_path / "toy")


def started(out):
    return re.findall(r"^((?:build|test) \w+).*: started$", out, re.MULTILINE)


def hang(pid_file):
    """Deaf to SIGTERM, and in a process group of its own, as Ninja's compilers are."""
    return f"set -m; trap '' TERM; sleep 600 & echo $! >{pid_file}; wait"


def test_a_variant_whose_tests_all_skip_or_that_has_none_is_not_published(toy):
    toy.set_test("echo '<testsuite><testcase><skipped/></testcase></testsuite>' >junit.xml")
    assert "no test of app ran" in toy.run(*ONLY_CPU, status=4)
    toy.edit(
        "recipes/app/recipe.yaml", "tests:\n  - script:\n      - bash $PREFIX/share/app.txt", ""
    )
    assert f"no recipe of {CPU} has one" in toy.run(*ONLY_CPU, status=4)
    assert toy.results() == {CPU: "test failed"}
    assert not indexed(toy.output / "apex-channel")


def test_a_test_that_hangs_is_stopped_and_failed(toy, tmp_path):
    toy.set_test(f"sleep 600 & echo $! >{tmp_path}/pid; wait")
    out = toy.run(*ONLY_CPU, "--test-timeout", "2", status=4)
    assert "time limit of 2 seconds" in out and "--test-timeout" in out
    assert toy.results() == {CPU: "test failed"}
    assert not is_running(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize("stage", ["build", "test"])
def test_killing_the_driver_ends_its_builders_and_tests(toy, tmp_path, stage):
    pid_file = tmp_path / "pid"
    if stage == "build":
        toy.set_build("glue", hang(pid_file))
    else:
        toy.set_test(hang(pid_file))
    run = toy.start(*ONLY_CPU)
    wait_until(lambda: run.poll() is not None or (pid_file.exists() and pid_file.read_text()))
    pid = int(pid_file.read_text())
    leader = os.getsid(pid)
    run.kill()
    run.communicate()
    try:
        wait_until(lambda: not is_running(pid) and not is_running(leader))
    except AssertionError:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        raise
    assert run.returncode == -signal.SIGKILL


def test_a_pass_is_checked_again_once_the_audits_code_changes(toy, tmp_path, monkeypatch):
    toy.run(*ONLY_CPU)
    copy = shutil.copytree(CHECKOUT / "scripts/apex_channel", tmp_path / "driver/apex_channel")
    (tmp_path / "python").symlink_to(CHECKOUT / "python")  # The driver reads its version there.
    monkeypatch.setitem(DRIVER_ENVIRONMENT, "PYTHONPATH", str(copy.parent))
    assert started(toy.run(*ONLY_CPU)) == []
    with (copy / "build/audit/__init__.py").open("a") as file:
        file.write("\nCHECKS += (lambda package: ['a new fault'],)\n")
    out = toy.run(*ONLY_CPU, status=7)
    assert started(out) == ["test cpu"] and "a new fault" in out


def test_a_truncated_package_is_built_again_or_taken_from_the_channel(toy, tmp_path):
    def truncate(*folders):
        for folder in folders:
            (package,) = folder.glob("*/*/glue-*.conda")
            os.truncate(package, package.stat().st_size // 2)

    command = (*ONLY_CPU, "--exchange", str(tmp_path / "exchange"))
    toy.set_test('[ -z "$FAIL" ]')
    toy.run(*command, status=4, FAIL="1")
    truncate(toy.output / "packages", tmp_path / "exchange")
    assert started(toy.run(*command)) == ["build glue", "test cpu"]
    truncate(toy.output / "packages")
    assert started(toy.run(*ONLY_CPU)) == []
    assert toy.results() == {CPU: "published"}


def test_a_home_that_cannot_be_written_is_named_instead_of_the_network(toy, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    (home / ".cache").touch()  # Permissions would not stop root.
    toy.edit("recipes/app/recipe.yaml", "  run:\n", "  run:\n    - only-on-this-mirror\n")
    with serve_folder(tmp_path / "mirror") as mirror:
        alias = f"http://{mirror.address}"
        error = toy.run(
            *ONLY_CPU, status=6, HOME=str(home), XDG_CACHE_HOME="", CONDA_CHANNEL_ALIAS=alias
        )
    assert f"cannot write to the cache {home}/.cache/" in error and "XDG_CACHE_HOME" in error
    assert "network" not in error.replace(str(tmp_path), "")


def test_only_takes_a_toolkits_name(toy):
    toy.run("build-all", "--only", "cuda129")
    assert toy.results() == {GPU: "published"}
