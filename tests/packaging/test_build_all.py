"""build-all from end to end, with the real builder, on the toy project."""

import os
import pty
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from apex_channel.files import sha256
from toy import CHECKOUT, CPU, DRIVER, DRIVER_ENVIRONMENT, GPU, PASSING_TEST, Toy, indexed


@pytest.fixture
def toy(tmp_path):
    return Toy.create(tmp_path / "toy")


def published(toy):
    return sorted(record["name"] for record in indexed(toy.output / "apex-channel").values())


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def test_each_package_is_built_once_then_tested_and_published(toy):
    out = toy.run("build-all")
    started = re.findall(r"^(?:build|test) (.*): started$", out, re.MULTILINE)
    assert [name.split("-")[0] for name in started] == [
        *["glue", "app", "cpu"],
        *["kernel", "app", "cuda129"],
    ]
    assert "\x1b" not in out
    assert {log.stem for log in (toy.output / "logs").iterdir()} == set(started)
    assert toy.results() == {CPU: "published", GPU: "published"}
    assert set(toy.report()[CPU]) == {"id", "result", "seconds", "tests", "gpu_tests", "packages"}
    tested = {p["file"]: p["sha256"] for v in toy.report().values() for p in v["packages"]}
    channel = toy.output / "apex-channel"
    assert {file: record["sha256"] for file, record in indexed(channel).items()} == tested
    assert {file: sha256(channel / file) for file in tested} == tested
    assert not (toy.output / ".work").exists()


def test_pixi_installs_from_the_channel(toy, run, new_user, tmp_path):
    toy.run("build-all", "--only", CPU)
    channel = (toy.output / "apex-channel").as_uri()
    pixi = os.environ.get("PIXI_EXE", CHECKOUT / "scripts/pixi")
    run(pixi, "init", "--channel", channel, tmp_path / "user", env=new_user)
    run(pixi, "add", "--manifest-path", tmp_path / "user", "app", env=new_user)
    assert (tmp_path / "user/.pixi/envs/default/share/glue.txt").read_text() == "glue for 2.10\n"


def test_a_second_run_builds_nothing_even_with_only_the_channel_left(toy):
    toy.run("build-all", "--only", CPU)
    before = indexed(toy.output / "apex-channel")
    assert "build " not in toy.run("build-all", "--only", CPU)
    shutil.rmtree(toy.output / "packages")
    assert "build " not in toy.run("build-all", "--only", CPU)
    assert indexed(toy.output / "apex-channel") == before


def test_a_failed_build_shows_its_cause_and_spares_the_other_variants(toy):
    toy.edit("variants/cuda129.yaml", "[2.10]", "[2.9, 2.10]")
    (toy.root / "variants/cpu.yaml").rename(toy.root / "variants/last.yaml")
    toy.set_build(
        "kernel", "seq 500 >&2; echo 'k.cu(3): error: [/bold] :x:' >&2; seq 500 >&2; false"
    )
    out = toy.run("build-all", status=3)
    assert out.count("k.cu(3): error: [/bold] :x:") == 1
    assert "250" not in out.split()
    assert "The whole log: output/logs/kernel-1.0-cuda129_h" in out
    failed = {"cuda129-pytorch2.9": "build failed", GPU: "build failed"}
    assert toy.results() == {**failed, CPU: "published"}
    assert published(toy) == ["app", "glue"]


def test_a_failure_of_no_known_form_shows_the_scripts_last_words(toy):
    toy.set_build("glue", "echo 'out of glue' >&2; exit 7")
    out = toy.run("build-all", "--only", CPU, status=3)
    assert "out of glue" in out
    assert "To run the script manually" not in out


def test_a_variant_that_fails_its_tests_is_not_published(toy):
    toy.set_test('[ -e $PREFIX/share/kernel.txt ] || { echo "AssertionError: too slow"; exit 1; }')
    out = toy.run("build-all", status=4)
    assert "AssertionError: too slow" in out
    assert toy.results() == {CPU: "test failed", GPU: "published"}
    assert not any("cpu" in file for file in indexed(toy.output / "apex-channel"))
    assert not (toy.output / ".work").exists()


def test_failures_in_the_junit_report_count_whatever_the_exit_status(toy):
    toy.set_test(
        "echo '<testsuite><testcase/><testcase><failure/></testcase></testsuite>' >junit.xml"
    )
    toy.run("build-all", "--only", CPU, status=4)
    assert toy.report()[CPU]["tests"] == {"passed": 1, "failed": 1, "skipped": 0}
    assert published(toy) == []


def test_tests_run_in_their_own_environment(toy):
    toy.set_test('[[ -z $PYTHONPATH && $CONDA_PREFIX == "$PREFIX" && $PATH == "$PREFIX"/bin:* ]]')
    toy.run("build-all", "--only", CPU)
    assert toy.results() == {CPU: "published"}


def test_a_recipe_can_build_against_another(toy):
    toy.add_recipe("extra", "pytorch", "requirements:\n  host: [glue]\n")
    toy.set_build("extra", 'grep "glue for 2.10" "$PREFIX/share/glue.txt"')
    toy.run("build-all", "--only", CPU)
    assert published(toy) == ["app", "extra", "glue"]


def test_an_unavailable_variant_is_skipped(toy):
    toy.edit("recipes/kernel/recipe.yaml", "__cuda >=12", "zlib >=999")
    assert "zlib >=999" in toy.run("build-all")
    assert toy.results() == {CPU: "published", GPU: "unavailable"}
    toy.run("build-all", "--only", GPU, status=6)


def test_a_changed_package_with_an_unchanged_name_is_not_published(toy):
    toy.edit("recipes/app/recipe.yaml", '_h${{ env.get("DIGEST_APP") }}', "")
    toy.run("build-all", "--only", CPU)
    before = indexed(toy.output / "apex-channel")
    toy.set_test(f"{PASSING_TEST} # changed")
    assert "already published with other contents" in toy.run("build-all", "--only", CPU, status=5)
    assert indexed(toy.output / "apex-channel") == before


def test_folders_may_have_any_name(tmp_path):
    toy = Toy.create(tmp_path / "my projects é [1]")
    toy.run("build-all", "--only", CPU, "--output", "$(out) put", "--to", "a b#c/apex-channel")
    assert len(indexed(toy.root / "a b#c/apex-channel")) == 2


def test_two_runs_in_one_folder_take_turns(toy):
    runs = [toy.start("build-all"), toy.start("build-all")]
    out = "".join(run.communicate()[0] for run in runs)
    assert [run.returncode for run in runs] == [0, 0]
    assert sum(line.startswith("build ") and "done" in line for line in out.splitlines()) == 4
    assert published(toy) == ["app", "app", "glue", "kernel"]


@pytest.mark.parametrize(("stage", "sent"), [("build", signal.SIGINT), ("test", signal.SIGTERM)])
def test_an_interrupt_ends_every_child_and_the_next_run_goes_on(toy, tmp_path, stage, sent):
    pid_file = tmp_path / "pid"
    hang_once = f"[ -e {pid_file} ] || {{ trap '' TERM; sleep 600 & echo $! >{pid_file}; wait; }}"
    if stage == "build":
        toy.set_build("app", f"{hang_once}; cat test.sh")
    else:
        toy.set_test(hang_once)
    run = toy.start("build-all", "--only", CPU)
    wait_until(lambda: run.poll() is not None or (pid_file.exists() and pid_file.read_text()))
    run.send_signal(sent)
    _, err = run.communicate()
    assert (run.returncode, err.split()[0]) == (128 + sent, "Interrupted.")
    wait_until(lambda: not is_running(int(pid_file.read_text())))
    assert published(toy) == []
    assert not (toy.output / ".work").exists()
    assert "reuse glue-1.0" in toy.run("build-all", "--only", CPU)


def test_a_terminal_shows_the_running_steps_latest_line(toy, tmp_path):
    seen = tmp_path / "seen"
    toy.set_test(f"echo 'now [at] work'; for _ in $(seq 600); do [ -e {seen} ] || sleep 0.1; done")
    screen, terminal = pty.openpty()
    run = subprocess.Popen(
        [*DRIVER, "build-all", "--only", CPU],
        cwd=toy.root,
        env=DRIVER_ENVIRONMENT | {"TERM": "xterm", "COLUMNS": "100"},
        stdout=terminal,
    )
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # Reading fails once the run has closed the terminal.
        while True:
            shown += os.read(screen, 4096)
            if b"now [at] work" in shown:
                seen.touch()
    os.close(screen)
    assert run.wait() == 0
    assert seen.exists()
    assert b"GPU tests" in shown
