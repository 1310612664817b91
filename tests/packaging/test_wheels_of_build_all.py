"""The wheels and the sdist that `build-all` adds to the channel."""

import json
import re
import shlex
import zipfile

import pytest
from packaging.tags import compatible_tags
from packaging.utils import parse_wheel_filename

import toy_wheels
from apex_channel import __version__
from building import unpack
from publishing import InFolder
from wheelhouse import Venv, listed, pip_lines


def test_the_real_wheel_has_the_files_of_the_conda_packages(cpu_variant):
    channel = InFolder(cpu_variant.output / "apex-channel")
    (file,) = listed(channel)
    expected = {}
    for package in (f"noarch/apex-{__version__}-*", "linux-64/libapex-cpu-*"):
        for name, data in unpack(next(channel.root.glob(package))).items():
            if found := re.fullmatch(r"site-packages/(.*)|(lib/.*)", name):
                expected[found[1] or f"apex/{found[2]}"] = data
    with zipfile.ZipFile(channel.root / file) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist()}
    differing = {name for name, _ in files.items() ^ expected.items() if ".dist-info/" not in name}
    assert differing == {"apex/build.json"} and "apex/lib/libapex-binding.so" in files
    assert b"Requires-Dist" not in files[f"apex-{__version__}+cpu.dist-info/METADATA"]
    # These tags name no ABI, so a free-threaded Python takes them as well.
    tags = parse_wheel_filename(file.rpartition("/")[2])[3]
    for python in ((3, 9), (3, 14)):
        assert tags & set(compatible_tags(python, platforms=["manylinux_2_17_x86_64"]))
    (run,) = channel.catalog["wheels"][file]["tests"]
    assert run["by"] == "build-all" and run["tests"]["passed"] and not run["tests"]["failed"]


def test_the_pages_lines_for_pip_lead_to_the_real_wheel_and_the_sdist(cpu_variant, tmp_path):
    channel = InFolder(cpu_variant.output / "apex-channel")
    wheel, *_, sdist = (shlex.split(line)[2:] for line in pip_lines(channel.get("index.html")))
    venv = Venv(tmp_path / "venv", "uv")
    venv.install(*wheel)
    assert venv.installed == {f"apex-{__version__}+cpu"}
    path = channel.root / f"wheels/apex-{__version__}.tar.gz"
    assert path.is_file() and sdist[-1] == path.as_uri()


@pytest.fixture
def toy(tmp_path):
    """Its Python, pip and pytest are conda-forge's."""
    toy = toy_wheels.create(tmp_path / "toy")
    toy.write(f"{toy_wheels.SITE}/torch/__init__.py", toy_wheels.torch_module("2.9.0"))
    (toy.root / "variants/rocm63.yaml").unlink()
    return toy


def results(toy):
    entries = json.loads((toy.output / "wheels.json").read_text())["wheels"]
    return {entry["toolkit"]: entry["result"] for entry in entries}


def kept(output):
    """The wheels in an output folder's own index."""
    return {f"wheels/{file}": sha for file, sha in listed(InFolder(output / "wheels")).items()}


def build_all(toy, *arguments, **options):
    """Returns what it did to wheels."""
    out = toy.run("build-all", *arguments, CONDA_OVERRIDE_CUDA="", **options)
    return [title for title in re.findall(r"(.*): started", out) if "wheel" in title]


@pytest.mark.slow
def test_each_toolkit_gets_a_wheel_that_is_packed_and_checked_once(toy):
    assert "test the cuda129 wheel beside the PyTorch of cpu-pytorch2.9" in build_all(toy)
    assert results(toy) == {"cpu": "published", "cuda129": "published"}
    channel = InFolder(toy.output / "apex-channel")
    assert listed(channel) == kept(toy.output) and len(listed(channel)) == 2
    before = channel.snapshot()
    assert "wheels/apex-1.0.tar.gz" in before
    assert build_all(toy) == ["publish the wheels to output/apex-channel"]
    assert channel.snapshot() == before

    # Another machine takes the packages from the channel, and so arrives at the same wheel.
    build_all(toy, "--only", "cuda*", "--output", "other", "--to", channel.target)
    assert kept(toy.root / "other").items() < listed(channel).items()
    assert channel.names() == before.keys()


@pytest.mark.slow
def test_a_wheel_is_published_only_if_it_and_its_variant_pass(toy):
    channel, cpu = InFolder(toy.output / "apex-channel"), ("--only", "cpu*")
    assert build_all(toy, *cpu, status=4, FAIL_IN_CONDA="1") == []
    build_all(toy, *cpu, status=4, FAIL_BESIDE="2.9.0")
    assert toy.results() == {"cpu-pytorch2.9": "published"}
    assert results(toy) == {"cpu": "test failed"}
    assert not list(toy.output.glob("**/wheels"))

    build_all(toy, *cpu)
    published = listed(channel)
    toy.edit(f"{toy_wheels.SITE}/apex-1.0.dist-info/METADATA", "Name", "Requires-Dist: torch\nName")
    assert "the wheel requires torch" in toy.run("build-all", *cpu, status=7)
    assert listed(channel) == published and not kept(toy.output)
