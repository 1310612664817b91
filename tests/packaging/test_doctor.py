"""The real CPU variant beside a real PyTorch, broken in each way that the doctor knows."""

import json
import os
import re
import shutil
import zipfile

import pytest

from apex_channel import __version__
from patients import H100, Patient, command_for, compile_library, ids, write, write_torch
from releases import copy_channel, cpu_channel, package_cache
from users import CLIENTS, User

OTHER_TORCH = "2.13.0"
# As sitecustomize.py, it makes the real PyTorch read another torch/version.py.
RELABEL = """\
import importlib.util, sys
class Finder:
    def find_spec(name, *_):
        if name == "torch.version":
            return importlib.util.spec_from_file_location(name, {!r})
sys.meta_path.insert(0, Finder)
"""


@pytest.fixture(scope="module")
def channel(request, tmp_path_factory):
    return copy_channel(cpu_channel(request), tmp_path_factory.mktemp("channel"))


@pytest.fixture(scope="module")
def create(request, channel, tmp_path_factory):
    """Makes an environment with one of the clients."""
    root = tmp_path_factory.mktemp("patients")

    def create(client, *specs, python="3.11"):
        home = root / f"{client}-{len(list(root.iterdir()))}"
        user = User(client, home, [channel], package_cache(request))
        ours = ["apex-channel"] * any(spec.startswith("apex") for spec in specs)
        user.create(f"python={python}", "pip", *specs, channels=(*ours, "conda-forge"))
        return Patient.of(user.prefix, home, user.env)

    yield create
    shutil.rmtree(root, ignore_errors=True)


@pytest.fixture(scope="module")
def installed(create):
    return create("mamba", "apex-pytorch")


@pytest.fixture
def conda(installed, tmp_path):
    """The one conda environment, in a new shell. A test leaves it healthy."""
    return Patient.of(installed.prefix, tmp_path, installed.env | {"HOME": str(tmp_path)})


@pytest.fixture
def borrower(installed, tmp_path):
    """A venv without apex, which borrows pip and PyTorch from the conda environment."""
    venv = Patient.venv(tmp_path, installed.python)
    (tmp_path / "borrowed").mkdir()
    for entry in installed.site.iterdir():
        if not entry.name.startswith(("apex", "amp_C")):
            (tmp_path / "borrowed" / entry.name).symlink_to(entry)
    write(venv.site / "borrowed.pth", f"{tmp_path / 'borrowed'}\n")
    return venv


@pytest.fixture
def venv(borrower, channel):
    """The channel's wheel, installed by the doctor's command."""
    command = command_for(borrower.driver_doctor("--channel", channel), "no-apex")
    assert command.endswith(f"/wheels/cpu apex=={__version__}+cpu")
    result = borrower.run("true", before=command)
    assert result.returncode == 0, result.stderr
    return borrower


def assert_healthy(report):
    assert report["findings"] == []
    (kernel,) = report["kernels"]
    assert kernel["device"] == "cpu" and 0 < kernel["error"] < 1e-5


def move_torch(patient, *source):
    result = patient.run(patient.python, "-m", "pip", "install", "--no-deps", *source)
    assert result.returncode == 0, result.stderr


def pack(tree, version):
    info = tree / f"torch-{version}.dist-info"
    write(info / "WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    with zipfile.ZipFile(tree.parent / f"torch-{version}-py3-none-any.whl", "w") as wheel:
        for file in tree.rglob("*"):
            wheel.write(file, file.relative_to(tree))
    return wheel.filename


def stand_in_wheel(folder):
    write_torch(folder / "stand-in", OTHER_TORCH)
    write(folder / "stand-in/torch/__init__.py", "raise ImportError('undefined symbol')")
    return pack(folder / "stand-in", OTHER_TORCH)


def test_a_new_installation_is_healthy_and_stays_as_it_is(conda, tmp_path):
    # None of these hides anything.
    (conda.folder / "apex").mkdir()
    write(tmp_path / "cuda/lib64/libcudart.so.13", "")
    conda.env["LD_LIBRARY_PATH"] += f":{tmp_path}/cuda/lib64:{conda.prefix}/lib"
    before = conda.files()
    report = conda.driver_doctor()
    assert conda.files() == before
    assert_healthy(report)
    assert report["environment"]["manager"] == "mamba" and report["driver"] is None
    assert report["system"]["glibc"] == os.confstr("CS_GNU_LIBC_VERSION").split()[1]
    assert report["torch"]["source"] == "conda" and report["apex"]["pytorch"] == ["2.10"]
    assert json.loads((conda.site / "apex/build.json").read_text()) == {
        "format": 1,
        **report["apex"]["build"],
    }
    assert report["apex"]["build"]["packaging"] == "conda"
    assert report["apex"]["fast_path"]["in_use"]


def test_it_says_why_the_base_path_is_in_use(conda):
    result = conda.run(conda.python, "-m", "apex.doctor", before="export APEX_FAST_PATH=0")
    assert re.search(r"(?m)^Path +the base path: .*APEX_FAST_PATH", result.stdout)
    assert result.stdout.endswith("All is well.\n")


@pytest.mark.parametrize(
    "version",
    [
        "2.9.0a0+abc1234",
        pytest.param("2.17.0.dev20270101+cpu", marks=pytest.mark.slow),
        pytest.param("3.0.0", marks=pytest.mark.slow),
    ],
)
def test_a_pytorch_that_no_variant_names_works(conda, tmp_path, version):
    facts = (conda.site / "torch/version.py").read_text()
    other = write(tmp_path / "version.py", f"{facts}\n__version__ = {version!r}\n")
    write(tmp_path / "site/sitecustomize.py", RELABEL.format(str(other)))
    conda.env["PYTHONPATH"] = str(tmp_path / "site")
    report = conda.doctor()
    assert_healthy(report)
    assert report["torch"]["version"] == version


@pytest.mark.slow
@pytest.mark.parametrize("release", ["2.1", "2.3", "2.4"])
def test_the_oldest_pytorches_work_on_the_oldest_python(create, release):
    report = create("micromamba", "apex", f"pytorch={release}.*=cpu*", python="3.9").doctor()
    assert_healthy(report)
    assert report["apex"]["pytorch"] == [release]


@pytest.mark.slow
def test_a_broken_torch_in_the_users_site(conda, tmp_path):
    site = tmp_path / ".local/lib/python3.11/site-packages"
    write_torch(site, "2.10.1")
    write(site / "torch/__init__.py", "raise OSError('libcudnn.so.9: cannot open')")
    command = command_for(conda.doctor(), "two-torches")
    assert_healthy(conda.doctor(before=command))


@pytest.mark.parametrize("place", ["work", pytest.param("a $FOLDER", marks=pytest.mark.slow)])
def test_another_apex_in_front(conda, tmp_path, place):
    foreign = write(tmp_path / place / "apex/__init__.py", "from pyramid import session\n")
    conda.env["PYTHONPATH"] = f"{tmp_path / place}:{tmp_path}/it's kept"
    report = conda.driver_doctor()
    assert str(foreign.parent) in report["findings"][0]["problem"]
    assert_healthy(conda.doctor(before=command_for(report, "another-apex")))
    assert list((tmp_path / place).glob("apex*/__init__.py"))


def test_dangling_links_and_a_system_cuda_in_front(conda, tmp_path):
    own = conda.prefix / "lib/libcudart.so.12"
    compile_library(own, "int own;")
    compile_library(tmp_path / "system cuda/libcudart.so.12", "int of_the_system;")
    conda.env["LD_LIBRARY_PATH"] += f":{tmp_path}/system cuda"
    for name in ("libcudart.so", "libcublas.so"):
        own.with_name(name).symlink_to(f"{name}.12.1.55")
    report = conda.doctor()
    assert ids(report) == ["library-path", "dangling-links"]
    commands = " && ".join(finding["command"] for finding in report["findings"])
    assert_healthy(conda.doctor(before=commands))
    assert own.with_name("libcudart.so").samefile(own)
    for file in own.parent.glob("libcudart.so*"):
        file.unlink()


@pytest.mark.slow
def test_beside_a_cpu_torch_the_gpu_gets_only_a_note(conda):
    conda.use_driver("13.0", H100)
    report = conda.doctor()
    assert_healthy(report)
    assert "leaves the GPU unused" in report["notes"][0]


@pytest.mark.slow
def test_a_wrong_result_is_noticed(venv, channel):
    file = venv.site / "apex/normalization/fused_layer_norm.py"
    wrong = "def fused_layer_norm_affine(x, weight, bias, *_): return x * weight + bias"
    write(file, f"{file.read_text()}\n{wrong}\n")
    command = command_for(venv.doctor("--channel", channel), "kernel-failed")
    assert_healthy(venv.doctor(before=command))


@pytest.mark.slow
def test_a_library_of_another_release(venv, channel):
    source = "int apex_abi_version(void) { return 99; }"
    compile_library(venv.site / "apex/lib/libapex-cpu.so.1", source)
    assert "from another release of apex" in venv.run(venv.python, "-c", "import apex").stderr
    command = command_for(venv.doctor("--channel", channel), "apex-broken")
    assert_healthy(venv.doctor(before=command))


@pytest.mark.slow
def test_the_sdist_that_it_names_installs(venv, channel):
    venv.describe_apex("sdist", "cpu")
    (venv.site / "apex/lib/libapex-binding.so").unlink()
    command = command_for(venv.doctor("--channel", channel), "apex-broken")
    assert command.endswith(".tar.gz")
    venv.env = dict(os.environ) | venv.env  # pip fetches the build's tools.
    report = venv.doctor(before=command)
    assert_healthy(report)
    assert report["apex"]["build"]["packaging"] == "sdist"


def test_pip_breaks_torch_and_the_printed_command_mends_it(conda, tmp_path):
    move_torch(conda, stand_in_wheel(tmp_path))
    error = conda.run(conda.python, "-c", "import apex").stderr
    command = command_for(conda.doctor(), "two-torches")
    assert command in error and "mamba install" in command
    assert_healthy(conda.doctor(before=command))


@pytest.mark.slow
def test_pips_real_torch_over_condas_is_reported_and_left_alone(create):
    patient = create("micromamba", "apex-pytorch")
    move_torch(patient, "--no-compile", f"torch=={OTHER_TORCH}")
    report = patient.doctor()
    (finding,) = report["findings"]
    assert (finding["id"], finding["command"]) == ("two-torches", None)
    assert OTHER_TORCH in finding["problem"] and report["kernels"][0]["error"] < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("client", CLIENTS)
def test_the_printed_commands_bring_pytorch_and_then_what_is_lost(create, client):
    patient = create(client, "apex")
    error = patient.run(patient.python, "-c", "import apex").stderr
    command = command_for(patient.doctor(), "no-torch")
    assert command in error and command.endswith(" apex-pytorch")
    assert_healthy(patient.doctor(before=command))
    (patient.prefix / "lib/libapex-cpu.so.1").unlink()
    assert_healthy(patient.doctor(before=command_for(patient.doctor(), "apex-broken")))


@pytest.mark.slow
@pytest.mark.parametrize("client", CLIENTS)
def test_the_printed_command_adds_apex_to_a_pytorch(create, channel, client):
    patient = create(client, "pytorch=2.10.*=cpu*")
    records = set(patient.prefix.glob("conda-meta/*.json"))
    report = patient.driver_doctor("--channel", channel)
    assert_healthy(patient.doctor(before=command_for(report, "no-apex")))
    assert records < set(patient.prefix.glob("conda-meta/*.json"))
