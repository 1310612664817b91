"""The workflows' rules, and their jobs replayed on the toy project with the real pixi."""

import json
import re
import tempfile
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from actions import FREE_DISK, MANIFEST, WORKFLOWS, Run, expand, make_repository
from apex_channel.util.platforms import ARM, X86
from publishing import InFolder
from shipping import ship
from toy import CHECKOUT, CPU, GPU, Toy, indexed
from wheelhouse import Wheelhouse, listed, write_gh

TAG = "v1'$(x)"
STEPS = [
    step
    for workflow in WORKFLOWS.values()
    for job in workflow["jobs"].values()
    for step in job.get("steps", [])
]


@pytest.fixture
def toy(tmp_path):
    toy = Toy.create(tmp_path / "toy")
    # The toy has nothing to make a wheel of, so that one task copies some.
    Wheelhouse(toy.root / "made", "cpu", "cuda129").add_sdist()
    make_repository(toy.root, {"ci-wheels": "cp -r made/wheels output/wheels"})
    return toy


@pytest.fixture
def start(toy, tmp_path, empty_mirror, nvidia_smi):
    write_gh(nvidia_smi.parent)

    def start(event, settings, inputs=None):
        contexts = {
            "github": {"event_name": event, "ref_name": TAG},
            "vars": settings,
            "inputs": inputs or {},
        }
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        return Run(toy.root, folder, contexts | {"secrets": {}})

    return start


def logs(run):
    return "\n".join(job.log for job in run.jobs)


def test_each_command_is_one_pixi_task_with_nothing_pasted_in():
    tasks = {*MANIFEST["tasks"]}
    tasks.update(name for one in MANIFEST["feature"].values() for name in one.get("tasks", ()))
    for command in (step["run"] for step in STEPS if "run" in step):
        match = re.fullmatch(r'scripts/pixi run ([\w-]+)( --[\w-]+| (>>)?"\$\w+")*', command)
        assert match and match[1] in tasks, command


def test_jobs_that_install_pytorch_or_a_toolkit_first_make_room_on_githubs_runners():
    large = re.compile(r"pixi run (test|build-all|build-shared|ci-wheels|ci-verify|ci-clients)\b")
    jobs = [job for workflow in WORKFLOWS.values() for job in workflow["jobs"].values()]
    jobs = [job for job in jobs if large.search(json.dumps(job))]
    assert jobs and all(job["steps"][1] == {"uses": FREE_DISK} for job in jobs)
    (step,) = YAML(typ="safe").load(CHECKOUT / FREE_DISK / "action.yml")["runs"]["steps"]
    assert step["if"] == "runner.environment == 'github-hosted'"


def test_the_slow_tests_and_the_clients_run_on_a_schedule():
    scheduled = json.dumps([one["jobs"] for one in WORKFLOWS.values() if "schedule" in one["on"]])
    assert "pixi run test-slow" in scheduled and "pixi run ci-clients" in scheduled
    assert MANIFEST["tasks"]["ci-clients"]["cmd"].count("apex_channel test-clients") == 2


def test_no_workflow_names_a_version():
    for path in CHECKOUT.glob(".github/workflows/*"):
        text = path.read_text().replace("ubuntu-24.04-arm", "")  # GitHub has no "latest" for Arm.
        assert not re.search(r"\d\.\d|(cuda|rocm|pytorch)\d", text)


def test_only_attach_can_write_and_what_forks_run_has_no_secret():
    for workflow in WORKFLOWS.values():
        assert workflow["permissions"] == {"contents": "read"}
        for name, job in workflow["jobs"].items():
            assert job.get("permissions") == ({"contents": "write"} if name == "attach" else None)
            assert "secrets" not in (json.dumps(job) if name in ("wheels", "attach") else job)
        assert "pull_request_target" not in workflow["on"]
        if "pull_request" in workflow["on"]:
            assert "secrets" not in json.dumps(workflow)
            for platform, own in ((X86, set()), (ARM, {"ubuntu-24.04-arm"})):
                seen = {"matrix": {"platform": platform}}
                runners = {expand(job["runs-on"], seen) for job in workflow["jobs"].values()}
                assert runners == {"ubuntu-latest", *own}
    checkouts = [step for step in STEPS if "checkout" in step.get("uses", "")]
    assert checkouts and all(step["with"]["persist-credentials"] is False for step in checkouts)


def test_a_tag_builds_each_package_once_and_publishes_what_was_tested(start, tmp_path):
    channel = tmp_path / "it's a channel"
    run = start("push", {"CHANNEL": str(channel)})
    assert run.workflow("release.yml"), logs(run)
    built = [(j.name, re.findall(r"(?m)^build (\w+)-.*: done", j.log)) for j in run.jobs]
    assert built == [
        ("plan", []),
        *[("shared", ["glue"]), ("shared", ["kernel"])],
        *[("variant", ["app"])] * 2,
        *[(name, []) for name in ("wheels", "publish", "attach")],
    ]
    tested = set()
    for variant in (CPU, GPU):
        artifact = run.folder / f"artifacts/logs-{variant}"
        assert (artifact / f"logs/{variant}.log").is_file()
        (entry,) = json.loads((artifact / "report.json").read_text())["variants"]
        tested.update((one["file"], one["sha256"]) for one in entry["packages"])
    assert {(file, one["sha256"]) for file, one in indexed(channel).items()} == tested
    wheels = listed(InFolder(channel))
    assert len(wheels) == 2 and list(channel.glob("wheels/*.tar.gz"))
    attached = {path.name for path in (tmp_path / "programs" / TAG).iterdir()}
    assert attached > {Path(file).name for file in wheels} | {"index-cpu.html"}

    by_hand = start("workflow_dispatch", {"CHANNEL": str(channel)}, {"backend": "cuda"})
    assert by_hand.workflow("verify.yml"), logs(by_hand)
    assert f"| {GPU} | - | passed on CPU |" in by_hand.jobs[0].summary


@pytest.mark.slow
def test_a_tag_with_one_failed_variant_keeps_its_log_and_publishes_nothing(toy, start, tmp_path):
    toy.set_test("[ ! -e $PREFIX/share/kernel.txt ] || { echo 'a bad kernel'; false; }")
    run = start("push", {"CHANNEL": str(tmp_path / "channel")})
    assert not run.workflow("release.yml")
    assert [job.has_failed for job in run.jobs] == [False, False, False, False, True]
    assert "a bad kernel" in (run.folder / f"artifacts/logs-{GPU}/logs/{GPU}.log").read_text()
    assert not (run.folder / f"artifacts/tested-{GPU}").exists()
    assert not (tmp_path / "channel").exists()


def test_the_nightly_run_requires_a_gpu_only_on_a_runner_named_for_one(start, tmp_path):
    for toolkit in ("cpu", "cuda129", "rocm63"):
        ship(tmp_path / "channel", f"{toolkit}_pytorch210_0")
    settings = {"CHANNEL": str(tmp_path / "channel"), "VERIFY_RECORD": "true"}
    run = start("schedule", settings | {"CUDA_RUNNER": "gpu", "CPU_RUNNER": "large"})
    assert not run.workflow("verify.yml")
    found = [(job.runner, job.has_failed) for job in run.jobs]
    assert found == [("large", False), ("gpu", True), ("ubuntu-latest", False)], logs(run)
    assert "no GPU" in run.jobs[1].summary
    assert "Added the results" in run.jobs[0].log
    assert (run.folder / "artifacts/verify-cuda/verify/junit.xml").is_file()

    fork = start("schedule", {})
    assert fork.workflow("verify.yml") and not fork.jobs


@pytest.mark.parametrize(
    ("backend", "runner", "only", "option"),
    [("arm", "ubuntu-24.04-arm", "cpu", ""), ("arm_cuda", "grace", "cuda", "--require-gpu")],
)
def test_arm_is_verified_on_arm_runners_when_asked_for(backend, runner, only, option):
    settings = {"VERIFY_ARM": "true", "ARM_CUDA_RUNNER": "grace"}
    seen = {"vars": settings, "inputs": {}, "secrets": {}, "matrix": {"backend": backend}}
    job = WORKFLOWS["verify.yml"]["jobs"]["verify"]
    assert backend in expand(job["strategy"], seen)["matrix"]["backend"]
    assert expand(job["runs-on"], seen) == runner
    env = expand(job["steps"][2]["env"], seen)
    assert (env["ONLY"], env["REQUIRE_GPU"]) == (f"{only}*-pytorch*", option)


def test_typed_inputs_choose_the_channel_and_stay_text(start, tmp_path):
    text = f"x'; touch {tmp_path}/ran; '\" $(touch {tmp_path}/ran) {{{{ 1 }}}} *"
    channel = tmp_path / "it's $HOME; *"
    for minor in (9, 10):
        ship(channel, f"cpu_pytorch2{minor}_0")
    inputs = {"backend": "cpu", "channel": str(channel)}
    run = start("workflow_dispatch", {"CHANNEL": "other"}, inputs | {"pytorch": "2.10"})
    assert run.workflow("verify.yml"), logs(run)
    assert re.findall(r"(?m)^\| (cpu\S+)", run.jobs[0].summary) == [CPU]

    run = start("workflow_dispatch", {}, inputs | {"pytorch": text})
    assert not run.workflow("verify.yml")
    assert f'"cpu*-pytorch{text}" matches no variant' in logs(run)
    assert not (tmp_path / "ran").exists()
