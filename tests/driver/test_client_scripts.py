"""What test-clients and the GPU check do before they run tests/clients."""

import re
import zipfile

import pytest
from rattler import Version

import gpu_check
from apex_channel import cli
from apex_channel.testing import clients


@pytest.fixture
def channel(tmp_path):
    (tmp_path / "channel" / "noarch").mkdir(parents=True)
    (
        tmp_path / "channel" / "noarch" / "apex-pytorch-0.2.0-cpu_pytorch210_h0123abcd_0.conda"
    ).touch()
    return tmp_path / "channel"


def test_a_variant_chooses_its_build(channel):
    assert clients.apex_spec(channel, None) == "apex-pytorch"
    assert clients.apex_spec(channel, "cpu-pytorch2.10") == "apex-pytorch * cpu_pytorch210_*"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "holds no apex. Publish one with"),
        (
            ["--channel", "channel", "--variant", "cpu-pytorch2.1"],
            "for the variant 'cpu-pytorch2.1'",
        ),
    ],
)
def test_a_missing_package_is_refused_before_anything_is_written(
    channel, tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    assert cli.run(["test-clients", "--output", "output", "-k", "timm", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "output").exists()


@pytest.mark.parametrize(
    ("python", "pytorch", "fits"),
    [("3.12.0", "2.10.0", True), ("3.11.9", "2.10.0", False), ("3.12.0", "2.5.1", False)],
)
def test_megatron_is_left_out_where_it_cannot_run(python, pytorch, fits):
    lines = clients.requirements_for({"python": Version(python), "pytorch": Version(pytorch)})
    names = [line.split("==")[0] for line in lines]
    assert ("megatron-core" in names) == fits
    assert {"timm", "onnx"} <= set(names)


@pytest.fixture
def wheels(tmp_path):
    listed = (clients.TESTS / "clients.txt").read_text()
    for name in re.findall(r"^\w+", listed.replace("-", "_"), re.MULTILINE):
        with zipfile.ZipFile(tmp_path / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}/__init__.py", name)
    return tmp_path


def test_wheels_replace_what_was_unpacked_before(wheels):
    (wheels / "site" / "stale").mkdir(parents=True)
    gpu_check.unpack_clients(wheels, wheels / "site")
    assert (wheels / "site" / "timm" / "__init__.py").read_text() == "timm"
    assert not (wheels / "site" / "stale").exists()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("timm-2-py3-none-any.whl", "two wheels of timm"),
        ("other-1-cp27-cp27m-win32.whl", "is not for"),
        ("other-1-py3-none-any.whl", "is no wheel"),
        ("other.whl", "is no wheel"),
    ],
)
def test_an_unfit_wheel_is_named(wheels, extra, message):
    (wheels / extra).touch()
    with pytest.raises(gpu_check.SetupError, match=message):
        gpu_check.unpack_clients(wheels, wheels / "site")


def test_a_missing_wheel_is_named(wheels):
    (wheels / "timm-1-py3-none-any.whl").unlink()
    with pytest.raises(gpu_check.SetupError, match=r"no wheel of timm\."):
        gpu_check.unpack_clients(wheels, wheels / "site")


def test_a_wheel_is_staged_only_if_it_has_the_gpu_kernels(tmp_path):
    wheel = tmp_path / "apex.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("apex/lib/libapex-cpu.so.1", "")
    with pytest.raises(gpu_check.SetupError, match=r"holds no libapex\.so\.1"):
        gpu_check.stage_wheel(wheel, tmp_path)
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("apex/lib/libapex.so.1", "kernels")
    assert (
        gpu_check.stage_wheel(wheel, tmp_path) / "apex/lib/libapex.so.1"
    ).read_text() == "kernels"
