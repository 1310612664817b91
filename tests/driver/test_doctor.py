"""The doctor and the loader beside a PyTorch that is a stand-in, is broken, or is absent.

tests/packaging/test_doctor.py has those that need a real one.
"""

import json
import shlex
import shutil
import sys

import pytest

from apex_channel import __version__
from patients import (
    CU129,
    CU130,
    NO_OTHER,
    URL,
    Patient,
    add_record,
    as_conda,
    command_for,
    ids,
    pip_line,
    wheel_line,
    write,
    write_distribution,
    write_torch,
)
from toy import Toy


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("raise OSError('libcudnn.so.9: cannot open')", "libcudnn.so.9"),
        ("import ctypes; ctypes.string_at(0)", "signal 11"),
        ("import os; os._exit(0)", "status 0"),
    ],
)
def test_a_torch_that_fails_or_crashes_is_installed_again(patient, code, words):
    patient.add_sources("wheel", "cpu")
    write_torch(patient.site, "2.10.0")
    write(patient.site / "torch/__init__.py", code)
    report = patient.doctor()
    again = pip_line(patient, "--force-reinstall", "--no-deps", "torch==2.10.0")
    assert command_for(report, "torch-broken") == f"{again} && {pip_line(patient, 'torch==2.10.0')}"
    assert words in report["findings"][0]["problem"]
    assert report["torch"]["version"] == "2.10.0" and not report["torch"]["loads"]


def test_a_torch_that_hangs_may_only_be_slow(patient):
    patient.add_sources("wheel", "cpu")
    write_torch(patient.site, "2.10.0")
    write(patient.site / "torch/__init__.py", "import time; time.sleep(600)")
    (finding,) = patient.doctor("--timeout", "3")["findings"]
    assert (finding["id"], finding["command"]) == ("torch-broken", None)
    assert "no answer came within 3 s" in finding["problem"]


@pytest.mark.parametrize("torch", [None, "", "raise OSError('no libcudnn')", "raise ValueError"])
def test_a_guarded_import_falls_back_every_time(patient, torch):
    patient.add_sources("wheel", "cpu")
    if torch is not None:
        write(patient.site / "torch/__init__.py", torch)
    guarded = "try: import {}\nexcept ImportError as error: print(error)\n"
    names = ("apex", "apex.multi_tensor_apply", "apex")
    write(patient.folder / "client.py", "".join(map(guarded.format, names)))
    printed = patient.run(patient.python, "-m", "client", "apex.doctor").stdout
    assert printed.count("apex needs PyTorch") == 3 == printed.count("'torch>=2.1'")
    assert "apex needs PyTorch" in patient.run(patient.python, "-m", "apex.parallel").stderr


def test_without_torch_the_doctor_starts_and_changes_nothing(patient):
    patient.add_sources("wheel", "cpu")
    before = patient.files()
    assert command_for(patient.driver_doctor(), "no-torch") == pip_line(patient, "torch>=2.1")
    assert patient.files() == before
    result = patient.run(patient.python, "-mapex.doctor")
    assert result.returncode == 1 and f"\n    {pip_line(patient, 'torch>=2.1')}\n" in result.stdout


@pytest.mark.parametrize("tool", ["conda", "pixi"])
def test_without_torch_the_import_names_the_pair(patient, tool):
    as_conda(patient, "cuda129")
    if tool == "pixi":
        write(patient.prefix / "conda-meta/pixi", "{}")
    shutil.rmtree(patient.site / "torch")
    next(patient.prefix.glob("conda-meta/pytorch-*")).unlink()
    command = command_for(patient.doctor(), "no-torch")
    assert command.startswith(tool) and URL in command and command.endswith(" apex-pytorch")
    error = patient.run(patient.python, "-c", "import apex").stderr
    assert "ModuleNotFoundError: apex needs PyTorch" in error and f"    {command}\n" in error


@pytest.mark.parametrize(
    "url",
    [
        "https://me:SECRET@example.invalid/apex-channel",
        "https://example.invalid/t/SECRET/apex-channel",
    ],
)
def test_no_secret_is_shown(patient, url):
    as_conda(patient, "cpu", channel=url, **CU129)
    patient.use_driver("13.0")
    report = patient.doctor()
    assert f"-c {URL} " in command_for(report, "cpu-build")
    entry = f'custom_channels:\r\n  apex-channel: "{url.removesuffix("/apex-channel")}"\r\n'
    write(patient.folder.parent / ".condarc", f"\ufeff{entry}")
    write(patient.site / "torch/__init__.py", f"raise OSError('{url}?key=SECRET')")
    mapped = patient.doctor()
    assert "-c apex-channel " in mapped["findings"][-1]["command"]
    assert "SECRET" not in json.dumps([report, mapped])


@pytest.mark.parametrize(
    "condarc", ["channels: [apex-channel]", "custom_channels:\n  # apex-channel: file:///x"]
)
def test_a_command_does_not_run_without_a_known_channel(patient, condarc):
    as_conda(patient, "cpu", channel=None)
    write(patient.folder.parent / ".condarc", condarc)
    report = patient.driver_doctor()
    command = command_for(report, "no-apex")
    assert "apex-channel" not in command and "set APEX_CHANNEL" in report["notes"][-1]
    result = patient.run("true", before=command)
    assert result.returncode and "APEX_CHANNEL" in result.stderr


def test_an_environment_without_apex_gets_the_line_for_its_torch(patient):
    patient.use_driver("13.0")
    command = command_for(patient.driver_doctor("--channel", URL), "no-apex")
    assert command == f"{pip_line(patient, 'torch>=2.1')} && {wheel_line(patient, 'cuda129')}"
    write_torch(patient.site, "2.17.0.dev20270101+cu130", **CU130)
    report = patient.driver_doctor("--channel", URL)
    assert command_for(report, "no-apex") == wheel_line(patient, "cuda129")
    # In a conda environment the README's line will do, whoever installed PyTorch.
    write(patient.prefix / "conda-meta/history", "")
    report = patient.driver_doctor("--channel", URL)
    assert command_for(report, "no-apex").endswith(f" --override-channels -c {URL} 'apex>=0.2'")
    assert report["torch"]["source"] == "pip"


def test_a_command_names_only_what_the_channel_holds(patient, tmp_path):
    as_conda(patient, "cpu", channel=None, **CU129)
    patient.use_driver("13.0")
    channel = tmp_path / "apex-channel"
    write(channel / f"noarch/apex-{__version__}-cpu_h1_0.conda", "")
    report = patient.driver_doctor("--channel", channel)
    assert command_for(report, "no-apex").endswith("'apex >=0.2 cpu*'")
    as_conda(patient, "cpu", channel=channel.as_uri(), **CU129)
    (finding,) = patient.doctor()["findings"]
    assert finding["command"] is None and "the channel lacks it" in finding["problem"]
    write(channel / f"noarch/apex-{__version__}-cuda126_h1_226.conda", "")
    assert command_for(patient.doctor(), "cpu-build").endswith("'apex >=0.2 cuda126*'")


def test_the_first_release_is_updated_within_its_toolkit(patient):
    as_conda(patient, "cpu", channel=None)
    write(patient.site / "apex/__init__.py", 'import apex._warnings\n__version__ = "0.1.0"\n')
    add_record(patient, "apex", "0.1.0", "cpu_pytorch210_h1_0", URL)
    write(patient.prefix / "conda-meta/history", f"+{URL}/noarch::apex-0.1.0-cpu_pytorch210_h1_0")
    report = patient.driver_doctor()
    assert command_for(report, "apex-outdated").endswith(f"-c {URL} 'apex >=0.2 cpu*'")
    assert report["notes"][-1].endswith(" pytorch=2.10.0=cpu_mkl_1")


@pytest.mark.parametrize("last", ["pip", "conda"])
def test_a_torch_that_both_have_written_is_reported_and_replaced_only_if_broken(patient, last):
    as_conda(patient, "cpu")
    write_torch(patient.site, "2.13.0")
    if last == "conda":
        write_torch(patient.site, "2.10.0", installer="conda")
    finding = patient.doctor()["findings"][0]
    assert (finding["id"], finding["command"]) == ("two-torches", None)
    assert "pip 2.13.0, and conda 2.10.0" in finding["problem"]
    write(patient.site / "torch/__init__.py", "raise ImportError('undefined symbol')")
    command = command_for(patient.doctor(), "two-torches")
    assert "pip uninstall -y torch && " in command and command.endswith(" pytorch=2.10.0=cpu_mkl_1")


@pytest.mark.parametrize(("version", "found"), [("2.10.1", NO_OTHER), ("2.0.1", None)])
def test_a_torch_in_front_is_hidden_only_if_it_is_of_no_use(patient, tmp_path, version, found):
    as_conda(patient, "cpu")
    write_torch(tmp_path / "front", version)
    patient.env["PYTHONPATH"] = str(tmp_path / "front")
    report = patient.doctor()
    if found:
        assert ids(report) == found and "is hidden by the one in use" in report["notes"][0]
    else:
        assert command_for(report, "torch-mismatch", "two-torches") == "unset PYTHONPATH"


def test_a_venv_of_uv_is_mended_with_uv(patient):
    shutil.rmtree(patient.site / "pip")
    with (patient.prefix / "pyvenv.cfg").open("a") as file:
        file.write("uv = 0.9.0\n")
    write_torch(patient.site, "2.6.0", installer="uv")
    index = patient.folder / "output/apex-channel/wheels/cpu"
    write(index / f"apex-{__version__}+cpu-py3-none-linux_x86_64.whl", "")
    words = shlex.split(command_for(patient.driver_doctor(), "no-apex"))
    assert words[:5] == ["uv", "pip", "install", "--python", str(patient.python)]
    assert words[-3:] == ["--index", index.as_uri(), f"apex=={__version__}+cpu"]


def test_pixi_keeps_charge_of_its_pypi_dependency(patient):
    patient.add_sources("wheel", "cpu")
    write_torch(patient.site, "2.0.1", installer="uv-pixi")
    manifest = str(write(patient.folder / "pixi.toml", ""))
    write(patient.prefix / "conda-meta/pixi", json.dumps({"manifest_path": manifest}))
    words = shlex.split(command_for(patient.doctor(), "torch-mismatch"))
    assert words == ["pixi", "add", "--manifest-path", manifest, "--pypi", "torch>=2.1"]


def test_conda_brings_back_a_library_that_a_link_has_lost(patient):
    as_conda(patient, "cpu")
    files = ["lib/libcudart.so", "lib/libcudart.so.12"]
    record = json.dumps({"name": "cuda-cudart", "files": files})
    write(patient.prefix / "conda-meta/cuda-cudart-12.9.79-h1_0.json", record)
    for name in (*files, "lib/libcurl.so"):
        (patient.prefix / name).symlink_to("gone")
    words = shlex.split(patient.doctor()["findings"][0]["command"])
    assert words[:2] == ["conda", "install"] and words[-1] == "cuda-cudart=12.9.79=h1_0"


def test_the_loader_and_the_doctor_agree_on_a_torch_that_is_too_old(patient):
    patient.add_sources("wheel", "cpu")
    write_torch(patient.site, "2.0.1")
    command = command_for(patient.doctor(), "torch-mismatch")
    assert command == pip_line(patient, "torch>=2.1")
    error = patient.run(patient.python, "-c", "import apex").stderr
    assert "ImportError: apex needs PyTorch 2.1 or later" in error and command in error


def test_a_build_from_the_sdist_is_mended_from_the_sdist(patient):
    patient.add_sources("sdist", "cpu")
    write_torch(patient.site, "2.6.0")
    (patient.site / "apex/lib/libapex-binding.so").unlink()
    report = patient.doctor()
    assert "lacks libapex-binding.so" in report["findings"][0]["problem"]
    sdist = f'"${{APEX_CHANNEL:?}}"/wheels/apex-{__version__}.tar.gz'
    assert command_for(report, "apex-broken").endswith(sdist)


def test_pypis_apex_is_removed_by_name_and_never_run(patient):
    write_torch(patient.site, "2.10.0")
    write(patient.site / "apex/__init__.py", "open('ran', 'w')")
    write_distribution(patient.site, "apex", "0.9.10.dev0")
    command = command_for(patient.driver_doctor("--channel", URL), "another-apex")
    assert command.endswith(f" -m pip uninstall -y apex && {wheel_line(patient, 'cuda129')}")
    assert not list(patient.folder.iterdir())


def test_a_conda_environment_without_python(tmp_path):
    write(tmp_path / "env/conda-meta/history", "")
    report = Patient.of(tmp_path / "env", tmp_path).driver_doctor("--channel", URL)
    assert command_for(report, "no-apex").endswith(f"-c {URL} -c conda-forge apex-pytorch")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prefix", "."], "is no environment"),
        (["--prefix", "broken"], "does not run"),
        (["--prefix", sys.prefix, "--timeout", "nan"], "--timeout must be"),
        (["--prefix", sys.prefix, "--channel", "apex-channel"], "and not a name"),
    ],
)
def test_bad_input_is_refused(tmp_path, arguments, message):
    (tmp_path / "broken/bin").mkdir(parents=True)
    (tmp_path / "broken/bin/python").symlink_to("gone")
    assert message in Toy(tmp_path).run("doctor", *arguments, status=2)
