"""The command `wheels`, with real builds, pip and venvs. Only the slow tests use PyTorch itself."""

import json
import os
import re
import socket
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.version import Version

import toy_wheels
from apex_channel.util.files import locked, sha256
from building import real_project
from loopback import HOST, serve_folder
from toy import DRIVER_ENVIRONMENT

LOGIN = "me:s3cret"


@pytest.fixture
def index(tmp_path, monkeypatch):
    """pip's only index, which asks for a password."""
    folder = tmp_path / "index"
    for name in ("pytest", "hypothesis", "setuptools", "numpy"):
        toy_wheels.publish(folder, name, "1.0")
    for version in ("2.0.1", "2.1.0", "2.1.2", "2.5.1", "2.9.0"):
        toy_wheels.publish(folder, "torch", version)
    for name in [name for name in DRIVER_ENVIRONMENT if name.startswith("PIP_")]:
        monkeypatch.delitem(DRIVER_ENVIRONMENT, name)
    with serve_folder(folder, login=LOGIN) as server:
        settings = {"PIP_INDEX_URL": f"http://{LOGIN}@{server.address}", "PIP_RETRIES": "1"}
        for name, value in (settings | {"PIP_CONFIG_FILE": os.devnull, "no_proxy": HOST}).items():
            monkeypatch.setitem(DRIVER_ENVIRONMENT, name, value)
        server.folder = folder
        yield server


@pytest.fixture
def toy(tmp_path, empty_mirror, index):
    return toy_wheels.create(tmp_path / "toy")


def wheels(toy, *arguments, **options):
    return toy.run("wheels", "--python", sys.executable, *arguments, **options)


def report(toy):
    entries = json.loads((toy.output / "wheels.json").read_text())["wheels"]
    return {entry["toolkit"]: entry for entry in entries}


def started(out):
    return [title for title in re.findall(r"(.*): started", out) if title != "plan"]


def offered(toy, toolkit):
    """The wheel and its record."""
    (record,) = toy.output.glob(f"wheels/{toolkit}/*.whl.json")
    return record.with_suffix(""), json.loads(record.read_text())


def test_wheels_are_built_tested_and_indexed_once(toy, index):
    out = wheels(toy)
    results = {toolkit: entry["result"] for toolkit, entry in report(toy).items()}
    assert results == {"cpu": "published", "cuda129": "published", "rocm63": "unavailable"}
    assert "pip has no ROCm or CPU build of PyTorch" in out
    assert sum(title.startswith("build libapex-cpu") for title in started(out)) == 1
    assert set(re.findall(r"torch-([\d.]+)", " ".join(index.requests))) == {"2.1.2", "2.9.0"}
    texts = [out, *(path.read_text() for path in toy.output.glob("logs/*"))]
    assert not any("s3cret" in text for text in texts)

    wheel, record = offered(toy, "cuda129")
    name = r"apex-1\.0\+cuda129-\d{14}h\w{8}-py3-none-(.*)\.whl"
    assert re.fullmatch(name, wheel.name)[1] == "manylinux2014_x86_64.manylinux_2_17_x86_64"
    assert (record["format"], record["sha256"], record["toolkit"]) == (1, sha256(wheel), "cuda129")
    runs = [(run["torch"], run["tests"]["passed"]) for run in record["tests"]]
    assert runs == [("2.1.2", 1), ("2.9.0", 1)]
    files = zipfile.Path(wheel)
    libraries = {path.name for path in (files / "apex/lib").iterdir()}
    assert libraries == {"libapex.so.1", "libapex-cpu.so.1", "libapex-binding.so"}
    build = json.loads((files / "apex/build.json").read_text())
    assert (build["packaging"], build["toolkit_version"]) == ("wheel", "12.9")
    info = files / "apex-1.0+cuda129.dist-info"
    assert {path.name for path in info.iterdir()} == {"METADATA", "RECORD", "WHEEL", "licenses"}
    assert (info / "METADATA").read_text().strip().splitlines()[2:] == [
        "Version: 1.0+cuda129",
        "Requires-Python: >=3.9",
        "License-File: LICENSE",
    ]
    assert record["sha256"] in (wheel.parent / "apex/index.html").read_text()
    assert (toy.output / "wheels/apex-1.0.tar.gz").is_file()

    index.requests.clear()
    assert started(wheels(toy)) == index.requests == []
    # The same packages give the same bytes, whose passes still count.
    wheel.write_bytes(b"truncated")
    assert started(wheels(toy, "--only", "cuda*")) == ["pack and audit the cuda129 wheel"]
    assert sha256(wheel) == record["sha256"]

    with locked(toy.output / "clients"):
        toy.write("output/clients/env/bin/python", "")
    toy.run("clean")
    kept = {path.name for path in toy.output.iterdir()}
    assert kept == {".lock", "logs", "packages", "passed", "wheels", "wheels.json"}
    assert started(wheels(toy)) == []
    assert offered(toy, "cuda129") == (wheel, record)


@pytest.mark.slow
def test_a_pytorch_that_fails_its_hash_is_not_tested_with(toy, index):
    with zipfile.ZipFile(index.folder / "torch/torch-2.9.0-py3-none-any.whl", "a") as archive:
        archive.writestr("torch/more.py", "")
    out = wheels(toy, "--only", "cpu", "--torch", "2.9", status=4)
    assert "DO NOT MATCH THE HASHES" in out and "torch 2.9.0 does not install" in out
    assert report(toy)["cpu"]["result"] == "test failed"
    assert not (toy.output / "wheels").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "cuda192"], 'matches no variant. Did you mean "cuda129"?'),
        (["--python", "/nowhere/python"], '"/nowhere/python" is no Python 3.10 or later'),
        (["--torch-index", f"http://{LOGIN}@{HOST}"], "with no password"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(toy, arguments, message):
    assert message in wheels(toy, *arguments, status=2)
    assert not toy.output.exists()


def test_a_pytorch_that_apex_does_not_serve_is_refused(driver):
    assert "a minor release from 2.1 on" in driver("wheels", "--torch", "2.0", status=2)


@pytest.mark.slow
def test_the_oldest_pytorch_gets_a_python_from_conda_forge_and_a_failure_stops_build_all(
    tmp_path, index
):
    toy, page = toy_wheels.create(tmp_path / "toy"), index.folder / "torch/index.html"
    page.unlink()
    toy_wheels.publish(index.folder, "torch", "2.1.2", "<3.12")
    toy_wheels.publish(index.folder, "torch", "2.9.0")
    # The only python3 on this PATH is the driver's.
    path = os.pathsep.join([os.path.dirname(sys.executable), str(tmp_path / "bin")])
    (tmp_path / "bin").mkdir()
    for program in Path("/usr/bin").iterdir():
        if not program.name.startswith("python"):
            (tmp_path / "bin" / program.name).symlink_to(program)
    toy.run("wheels", "--only", "cpu", status=4, PATH=path, FAIL_BESIDE="2.1.2")
    assert "failed the suite beside pip's torch 2.1.2" in toy.run(
        "build-all", "--only", "cpu*", status=4
    )
    assert not (toy.output / "apex-channel/wheels").exists()
    toy.run("wheels", "--only", "cpu", PATH=path)
    runs = {run["torch"]: run["python"] for run in offered(toy, "cpu")[1]["tests"]}
    assert runs == {"2.1.2": "3.11", "2.9.0": "{}.{}".format(*sys.version_info)}


@pytest.mark.slow
def test_an_index_that_does_not_answer_is_not_taken_for_an_empty_one(toy, index):
    with socket.socket() as closed:
        closed.bind((HOST, 0))
        for address in (f"me:wr0ng@{index.address}", f"{HOST}:{closed.getsockname()[1]}"):
            error = wheels(toy, status=6, PIP_INDEX_URL=f"http://{address}")
            assert "pip cannot list the releases of torch" in error and "wr0ng" not in error
    assert not toy.output.exists()


@pytest.mark.slow
def test_a_failure_takes_the_wheel_off_the_index_and_a_change_replaces_it(toy, index):
    wheels(toy, "--only", "cpu", "--torch", "2.9")
    first, _ = offered(toy, "cpu")
    out = wheels(toy, "--only", "cpu", status=4, FAIL_BESIDE="2.1.2")
    assert "The whole log: output/logs/wheel-cpu-torch2.1.log" in out
    assert "passed, not published" in out
    assert not list(toy.output.glob("wheels/cpu/*.json")) + list(
        toy.output.glob("wheels/cpu/apex/*")
    )

    toy.write(f"{toy_wheels.SITE}/apex/__init__.py", "# Mended")
    builds = [t for t in started(wheels(toy, "--only", "cpu", "--torch", "all")) if "build" in t]
    assert [title.split("_h")[0] for title in builds] == ["build apex-1.0-cpu"]
    second, record = offered(toy, "cpu")
    assert second.name > first.name and not first.exists()
    assert len(record["tests"]) == 3
    assert len(list(toy.output.glob("torch-cache/*"))) == 2

    toy.edit("source/libapex/make.sh", "-shared", "-shared -Wl,-rpath,/opt/cuda/lib")
    assert 'has "/opt/cuda/lib" in its' in wheels(toy, "--only", "cuda129", status=7)
    assert not (toy.output / "wheels/cuda129").exists()
    assert offered(toy, "cpu") == (second, record)


@pytest.mark.slow
def test_what_no_index_has_is_reported_and_rocm_takes_its_own_index(toy, index):
    error = wheels(toy, "--only", "cpu", "--torch", "2.99", "--strict", status=6)
    assert "pip has no PyTorch 2.99" in error
    assert "Give --torch-index" in wheels(toy, "--only", "rocm63", status=6)
    toy_wheels.publish(index.folder / "rocm6.3", "torch", "2.7.1+rocm6.3")
    out = wheels(toy, "--only", "rocm63", "--torch-index", index.folder.as_uri())
    assert "compiled, not run" in out
    assert [run["torch"] for run in offered(toy, "rocm63")[1]["tests"]] == ["2.7.1+rocm6.3"]


@pytest.mark.slow
def test_the_real_wheel_passes_beside_the_oldest_and_the_newest_pytorch_of_pip(tmp_path):
    project = real_project(tmp_path)
    # A machine's own constraints might forbid the newest.
    project.run("wheels", "--only", "cpu", "--strict", PIP_CONSTRAINT=os.devnull)
    oldest, newest = sorted(offered(project, "cpu")[1]["tests"], key=lambda r: Version(r["torch"]))
    assert oldest["torch"].startswith("2.1.") and Version(newest["torch"]) >= Version("2.14")
    assert min(oldest["tests"]["passed"], newest["tests"]["passed"]) > 1000
