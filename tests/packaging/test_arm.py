"""Cross-building for Arm: the toy with a stand-in for qemu, and apex itself with the real one."""

import json
import subprocess
import zipfile

import pytest

from apex_channel.util.platforms import ARM, X86
from loopback import write_channel
from shipping import ship
from toy import CHECKOUT, CPU, DRIVER_ENVIRONMENT, GPU, Toy, indexed

ARM_CPU = f"{CPU}-aarch64"
EM_AARCH64 = 183
PAIR = """\
  noarch: generic
requirements:
  run:
    - core ==1.0 *_h${{ env.get("DIGEST_CORE") }}
    - pytorch ${{ pytorch }}.*
tests:
  - script: ["true"]
"""


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    folder = tmp_path / "mirror/conda-forge"
    name = "qemu-execve-aarch64"
    write_channel(folder, name, payload=f"bin/{name}", content='#!/bin/sh\necho "qemu $*"\n')
    ship(folder, "0", None, name="sysroot_linux-aarch64", version="2.28")
    ship(folder, "0", None, name="libstdcxx")
    monkeypatch.setitem(DRIVER_ENVIRONMENT, "CONDA_CHANNEL_ALIAS", folder.parent.as_uri())
    monkeypatch.setitem(DRIVER_ENVIRONMENT, "XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delitem(DRIVER_ENVIRONMENT, "RATTLER_CACHE_DIR")
    return folder


@pytest.fixture
def toy(tmp_path, mirror):
    toy = Toy.create(tmp_path / "toy")
    for name in ("cpu", "cuda129"):
        text = (toy.root / f"variants/{name}.yaml").read_text()
        toy.write(f"variants/{name}-aarch64.yaml", f"{text}target_platform: {ARM}\n")
    return toy


def add_program(toy, machine=EM_AARCH64, page=65536):
    """Has `glue` install a program whose header names that machine. Nothing really runs it."""
    path = toy.root / "source/glue/program"
    options = ["-nostdlib", "-static", f"-Wl,-z,max-page-size={page}", "-xc", "-", "-o", path]
    subprocess.run(["gcc", *options], input=b"void _start() {}", check=True)
    data = bytearray(path.read_bytes())
    data[18] = machine
    path.write_bytes(data)
    toy.set_build("glue", 'install -D program "$PREFIX/bin/program"; echo "glue for $1"')
    toy.set_test('echo "emulated: $EMULATED"; program "an argument"')


def test_arm_is_built_when_named_and_tested_under_qemu_and_verify_passes_it_over(toy):
    assert "--only '*-aarch64'" in toy.run("build-all", "--shard", "1/2")
    assert toy.results() == {CPU: "published"}

    add_program(toy)
    assert "published (under qemu)" in toy.run("build-all", "--only", "cpu-aarch64")
    entry = toy.report()[ARM_CPU]
    assert (entry["result"], entry["platform"], entry["cross_built"]) == ("published", ARM, True)
    log = (toy.output / f"logs/{ARM_CPU}.log").read_text()
    assert "emulated: 1\nqemu -cpu " in log and "/bin/.program an argument\n" in log
    channel = toy.output / "apex-channel"
    subdirs = sorted(record["subdir"] for record in indexed(channel).values())
    assert subdirs == [X86, ARM, "noarch", "noarch"]
    trials = json.loads((channel / "apex-channel.json").read_text())["variants"][-1]["trials"]
    assert [trial["by"] for trial in trials] == ["build-all under qemu"]

    # Arm's `app` is the later built of two that name this variant.
    toy.run("verify", "--channel", str(channel), "--record")
    assert "emulated" not in (toy.output / f"logs/verify-{CPU}.log").read_text()


@pytest.mark.parametrize(
    ("program", "words"),
    [({"machine": 62}, "is for x86_64, not aarch64"), ({"page": 4096}, "pages of 64 KiB")],
)
def test_a_program_that_would_not_load_on_arm_is_not_published(toy, program, words):
    add_program(toy, **program)
    assert words in toy.run("build-all", "--only", ARM_CPU, status=7)
    assert not (toy.output / "apex-channel").exists()


def test_the_plan_lists_both_platforms_and_says_what_cross_building_lacks(toy, mirror):
    nvcc = "requirements:\n  build:\n    - if: aarch64\n      then: nvcc_${{ target_platform }}"
    toy.edit("recipes/kernel/recipe.yaml", "requirements:", nvcc)
    plans = toy.plan()
    assert [(name, one["platform"], one["available"]) for name, one in plans.items()] == [
        (CPU, X86, True),
        (GPU, X86, True),
        (ARM_CPU, ARM, True),
        (f"{GPU}-aarch64", ARM, False),
    ]
    assert "nvcc_linux-aarch64" in plans[f"{GPU}-aarch64"]["reason"]
    files = [{build["file"] for build in plans[name]["builds"]} for name in (CPU, ARM_CPU)]
    assert not files[0] & files[1]

    # A runner of that platform needs no emulator.
    next(mirror.glob("noarch/qemu*")).unlink()
    ship(mirror, "0", None, name="other")
    assert "qemu-execve-aarch64" in toy.plan("--only", ARM_CPU)[ARM_CPU]["reason"]
    matrices = json.loads(toy.run("plan", "--github-matrix", "--json"))
    cells = {name: one["include"] for name, one in matrices.items()}
    assert {one["id"]: one["platform"] for one in cells["variants"]} == {
        CPU: X86,
        GPU: X86,
        ARM_CPU: ARM,
    }
    assert sorted(one["platform"] for one in cells["shared"]) == [X86, X86, ARM]
    assert cells["platforms"] == [{"platform": X86}, {"platform": ARM}]


def test_with_no_pytorch_for_arm_the_package_that_pins_it_is_left_out(tmp_path, mirror):
    toy = Toy(tmp_path / "toy")
    toy.write("variants/arm.yaml", f"toolkit: cpu\npytorch: 2.9\ntarget_platform: {ARM}\n")
    toy.add_recipe("core", "toolkit", "")
    toy.add_recipe("pair", "toolkit ~ '_' ~ pytorch", PAIR)
    plans = toy.plan()
    assert "pytorch 2.9" in plans["cpu-pytorch2.9-aarch64"]["reason"]
    assert plans["cpu-aarch64"]["available"]
    assert [build["name"] for build in plans["cpu-aarch64"]["builds"]] == ["core"]
    assert "target_platform: [linux-64]" in toy.run("build-all", status=2)


@pytest.mark.slow
def test_the_conda_package_and_the_wheel_pass_under_qemu(tmp_path):
    user = Toy(tmp_path)
    user.run("build-all", "--project", str(CHECKOUT), "--only", ARM_CPU)
    # It is that variant where the channel has its PyTorch, and otherwise cpu-aarch64.
    (entry,) = (one for one in user.report().values() if one["result"] == "published")
    assert entry["tests"]["passed"] > 100 and not entry["tests"]["failed"]
    assert any(one["file"].startswith(f"{ARM}/libapex-cpu-") for one in entry["packages"])
    (wheel,) = json.loads((user.output / "wheels.json").read_text())["wheels"]
    assert wheel["result"] == "published" and wheel["checks"][0]["tests"]["passed"]
    assert wheel["file"].endswith("manylinux2014_aarch64.manylinux_2_17_aarch64.whl")
    with zipfile.ZipFile(user.output / "apex-channel/wheels/cpu" / wheel["file"]) as archive:
        assert archive.read("apex/lib/libapex-cpu.so.1")[18] == EM_AARCH64
