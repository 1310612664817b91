"""build-all from end to end, with the real builder, on the toy project."""

import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from apex_channel.util.files import sha256
from toy import (
    CHECKOUT,
    CPU,
    DRIVER,
    DRIVER_ENVIRONMENT,
    GPU,
    PASSING_TEST,
    Toy,
    indexed,
    is_running,
    wait_until,
)


@pytest.fixture
def toy(tmp_path):
    return Toy.create(tmp_path / "toy")


def published(toy):
    return sorted(record["name"] for record in indexed(toy.output / "apex-channel").values())


def started(out):
    return re.findall(r"^((?:build|test|audit) .*): started$", out, re.MULTILINE)


def test_each_package_is_built_once_then_tested_and_published(toy):
    out = toy.run("build-all")
    steps = [step.split()[1] for step in started(out)]
    names = sorted(name.split("-")[0] for name in steps)
    assert names == ["app", "app", "cpu", "cuda129", "glue", "kernel"]
    assert "\x1b" not in out
    assert {log.stem for log in (toy.output / "logs").iterdir()} == set(steps)
    assert toy.results() == {CPU: "published", GPU: "published"}
    assert set(toy.report()[CPU]) >= {"id", "result", "seconds", "tests", "gpu_tests", "packages"}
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


def test_a_second_run_builds_and_tests_nothing_even_after_clean(toy):
    toy.run("build-all", "--only", CPU)
    before = indexed(toy.output / "apex-channel")
    assert started(toy.run("build-all", "--only", CPU)) == []
    toy.run("clean", XDG_CACHE_HOME=str(toy.root / "cache"))
    assert not list((toy.output / "packages").iterdir())
    assert indexed(toy.output / "apex-channel") == before
    assert started(toy.run("build-all", "--only", CPU)) == []
    assert toy.report()[CPU]["checks"][0]["reused"]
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
    assert started(toy.run("build-all", status=4)) == [f"test {CPU}"]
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


def test_an_add_on_is_built_once_and_tested_and_published_with_each_variant(toy):
    toy.add_add_on()
    out = toy.run("build-all")
    assert sum(step.startswith("build extra") for step in started(out)) == 1
    assert published(toy) == ["app", "app", "extra", "glue", "kernel"]
    for variant, entry in toy.report().items():
        assert entry["packages"][-1]["file"].startswith("noarch/app-")
        assert "extra for all" in (toy.output / f"logs/{variant}.log").read_text()


def test_alternatives_are_published_together_if_each_of_them_solves(toy):
    toy.write("recipes/glue/variants.yaml", "choice: ['0', '1']\n")
    numbered = "_${{ choice }}\n  number: ${{ choice | int }}\n  script:"
    toy.edit("recipes/glue/recipe.yaml", "\n  script:", numbered)
    toy.edit("recipes/app/recipe.yaml", '"DIGEST_GLUE") }}', '"DIGEST_GLUE") }}_*')
    toy.set_test('ls "$PREFIX"/conda-meta/glue-*_1.json')
    toy.run("build-all", "--only", CPU)
    assert published(toy) == ["app", "glue", "glue"]
    needs = "requirements:\n  run: [{if: choice == '0', then: zlib >=999}]\n"
    toy.edit("recipes/glue/recipe.yaml", "source:", f"{needs}source:")
    assert "zlib >=999" in toy.run("build-all", "--only", CPU, status=4)
    assert published(toy) == ["app", "glue", "glue"]


def test_a_recipe_is_built_with_the_files_that_it_loads(toy):
    toy.write("release.txt", "1.0")
    loaded = "\"${{ load_from_file('../../release.txt') }}\""
    toy.edit("recipes/app/recipe.yaml", '"1.0"', loaded)
    toy.plan()
    toy.write("release.txt", "2.0")
    toy.run("build-all", "--only", CPU)
    assert toy.report()[CPU]["packages"][-1]["file"].startswith("noarch/app-2.0-")


def test_an_unavailable_variant_is_skipped(toy):
    toy.edit("recipes/kernel/recipe.yaml", "__cuda >=12", "zlib >=999")
    assert "zlib >=999" in toy.run("build-all")
    assert toy.results() == {CPU: "published", GPU: "unavailable"}
    toy.run("build-all", "--only", GPU, status=6)
    assert "zlib >=999" in toy.run("build-all", "--strict", status=6)


def test_a_toolkit_with_no_available_pair_is_built_and_audited_but_not_published(toy):
    toy.edit("recipes/app/recipe.yaml", "  run:\n", "  run:\n    - zlib >=999\n")
    assert [build["name"] for build in toy.plan()[GPU]["toolkit_builds"]] == ["kernel"]
    out = toy.run("build-all", status=6)
    assert [step.split("-")[0] for step in started(out)] == ["build kernel", "audit cuda129"]
    assert re.search(r"cuda129 \(kernel\) .* audited, not published", out)
    assert toy.results() == {CPU: "unavailable", GPU: "unavailable"}
    assert published(toy) == []
    assert started(toy.run("build-all", status=6)) == []


def test_a_failed_audit_stops_a_variant_before_its_tests(toy, tmp_path):
    toy.edit("recipes/glue/recipe.yaml", "build:", "extra: {audit: {gpu_code: '90'}}\nbuild:")
    toy.set_build("glue", f"cp {sys.prefix}/lib/libz.so.1 $PREFIX/share/libglue.so")
    toy.set_test(f"touch {tmp_path}/tested")
    assert "the audit found" in toy.run("build-all", "--only", CPU, status=7)
    assert toy.results() == {CPU: "audit failed"}
    assert not (tmp_path / "tested").exists()
    assert published(toy) == []


def test_gpu_tests_that_were_skipped_run_once_there_is_a_gpu(toy):
    case = '<properties><property name="gpu" value="true"/></properties>'
    case += '$([ $GPU ] || echo "<skipped/>")'
    cases = f"<testcase/><testcase>{case}</testcase>"
    toy.set_test(f"cat >junit.xml <<END\n<testsuite>{cases}</testsuite>\nEND")
    toy.run("build-all", CONDA_OVERRIDE_CUDA="")
    assert started(toy.run("build-all", CONDA_OVERRIDE_CUDA="12.9", GPU="1")) == [f"test {GPU}"]
    assert started(toy.run("build-all", CONDA_OVERRIDE_CUDA="13.0")) == []
    assert toy.report()[GPU]["gpu_tests"]["passed"] == 1


def test_each_python_is_tested_and_one_failure_withholds_the_variant(toy):
    toy.edit("recipes/app/recipe.yaml", "  run:\n", "  run:\n    - python >=3.12,<3.14\n")
    toy.set_test("python -V | grep -F 3.13")
    out = toy.run("build-all", "--only", CPU, "--all-pythons", status=4)
    checks = {check["python"]: check["result"] for check in toy.report()[CPU]["checks"]}
    assert checks == {"3.12": "test failed", "3.13": "passed"}
    assert re.search(r"3\.13 +passed, not published", out)
    assert (toy.output / f"logs/{CPU}-py3.12.log").exists()
    assert published(toy) == []


def test_independent_builds_run_side_by_side_with_a_compiler_cache(toy, tmp_path):
    for name, other in [("glue", "kernel"), ("kernel", "glue")]:
        toy.set_build(
            name,
            f'echo "$CPU_COUNT $CCACHE_DIR" >{tmp_path}/{name}; echo "glue for 2.10"\n'
            f"timeout 120 sh -c 'until [ -e {tmp_path}/{other} ]; do sleep 0.1; done'",
        )
    passed_on = """\n    env: {CCACHE_DIR: '${{ env.get("CCACHE_DIR", default="") }}'}"""
    toy.edit("recipes/glue/recipe.yaml", "  script:", f"  script:{passed_on}\n    content:")
    toy.run("build-all", "--only", GPU, "--jobs", "2", CCACHE_DIR="")
    assert (tmp_path / "glue").read_text() == f"1 {toy.output}/compiler-cache\n"
    assert started(toy.run("build-all", "--only", GPU, CCACHE_DIR=str(tmp_path))) == []


def test_a_package_that_only_serves_a_build_is_not_installed_or_published(toy):
    toy.add_recipe("tool", "pytorch", "")
    toy.edit("recipes/app/recipe.yaml", "  run:\n", "  build: [tool]\n  run:\n")
    toy.set_test("[ ! -e $PREFIX/share/tool.txt ]")
    toy.run("build-all", "--only", CPU, RATTLER_CACHE_DIR="")
    assert published(toy) == ["app", "glue"]
    cached = {path.name.split("-")[0] for path in (toy.output / "package-cache/pkgs").iterdir()}
    assert cached >= {"tool", "app"}  # From the builder, and from the test.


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
