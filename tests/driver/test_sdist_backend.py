"""The sdist's decisions, with a stand-in for torch. tests/packaging/test_sdist.py compiles it."""

import json
import shlex
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apex_build import cmake, plan
from apex_build.errors import BuildError
from apex_build.nvcc import Nvcc, choose_architectures
from apex_build.target import Target
from apex_channel.build.sdist import LAYOUT, write_sdist
from apex_channel.util.layout import Project
from toy import CHECKOUT
from wheelhouse import Venv

SLOW = pytest.mark.slow
NVCC = Nvcc(Path(), "12.9", [60, 61, 70, 75, 80, 86, 89, 90, 100, 103, 120])
TARGET = Target("/nowhere", "2.10.0+cu128", "12.8", None)
# Its library is a real one, so that it loads, and it keeps what it was asked.
FAKE_CMAKE = """#!/bin/sh
case $1 in
--version) echo "cmake version 3.30.0" ;;
-S) for word; do
        case $word in -DCMAKE_INSTALL_PREFIX=*) package=${{word#*=}} ;; esac
    done
    mkdir -p "$package/lib"
    cp {library} "$package/lib/libapex-cpu.so.1"
    echo "$*" > "$package/asked" ;;
esac
"""


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture(autouse=True)
def unset(monkeypatch):
    for name in ("TORCH_CUDA_ARCH_LIST", "CONDA_PREFIX", "APEX_CPU_ONLY", "APEX_PYTHON", "CXX"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    return write_sdist(Project(CHECKOUT), tmp_path_factory.mktemp("sdist"))


@pytest.fixture
def make_venv(tmp_path):
    library = Path(sys.prefix, "lib/libz.so.1")
    tools = script(tmp_path / "tools/cmake", FAKE_CMAKE.format(library=library)).parent
    for name in ("ninja", "c++"):
        script(tools / name, "#!/bin/sh\n")

    def make(installer, version=None, cuda=None):
        venv = Venv(tmp_path / f"venv {version}", installer)
        venv.env["PATH"] = f"{tools}:{venv.env['PATH']}"
        venv.command.append("--no-index")
        if version:
            script(venv.site / "torch/__init__.py", "raise OSError('it is never imported')")
            text = f"__version__ = {version!r}\ncuda = {cuda!r}\nhip = None"
            script(venv.site / "torch/version.py", text)
            metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
            script(venv.site / f"torch-{version}.dist-info/METADATA", metadata)
        return venv

    return make


@pytest.fixture
def conda(tmp_path, monkeypatch):
    """An active environment that has nvcc and a CUDA torch, on a machine with no GPU."""
    prefix = tmp_path / "my env"
    script(prefix / "conda-meta/cuda-nvcc-12.9.86-0.json", "")
    script(prefix / "bin/nvcc", "#!/bin/sh\necho 'release 12.9, compute_50 compute_80 compute_90'")
    monkeypatch.setenv("CONDA_PREFIX", str(prefix))
    monkeypatch.setattr(plan, "find_target", lambda: TARGET)
    monkeypatch.setenv("PATH", str(prefix / "bin"))
    return prefix


def test_the_sdist_depends_on_nothing_but_its_sources(sdist, tmp_path):
    for name in LAYOUT:
        copy = shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy
        copy(CHECKOUT / name, tmp_path / name)
    for litter in ("python/apex/__pycache__/a.pyc", "csrc/host/.norm.cpp.swp"):
        script(tmp_path / litter, "")
    assert write_sdist(Project(tmp_path), tmp_path).read_bytes() == sdist.read_bytes()
    with tarfile.open(sdist) as archive:
        tops = {name.split("/")[1] for name in archive.getnames()}
    assert tops == {"LICENSE", "PKG-INFO", "pyproject.toml", "apex_build", "csrc", "python"}


@pytest.mark.parametrize(
    ("installer", "options"),
    [
        ("pip", []),
        ("uv", []),
        ("uv", ["--no-build-isolation"]),
        pytest.param("pip", ["--no-build-isolation"], marks=SLOW),
        pytest.param("pip", ["--use-feature=venv-isolation"], marks=SLOW),
    ],
)
def test_a_cuda_torch_is_found_and_is_not_left_with_a_cpu_build(
    make_venv, sdist, installer, options
):
    venv = make_venv(installer, "2.10.0", "12.8")
    printed = " ".join(venv.install(*options, sdist, succeeds=False).split())
    assert "conda create -n nvcc -c conda-forge cuda-nvcc=12.8" in printed
    assert "Traceback" not in printed and venv.installed == {"torch-2.10.0"}


@pytest.mark.parametrize(("installer", "torch"), [("pip", "2.1.0"), ("uv", None)])
def test_it_builds_beside_any_torch_or_none(make_venv, sdist, installer, torch):
    venv = make_venv(installer, torch)
    before = venv.installed
    venv.install(sdist)
    assert venv.installed == before | {f"{sdist.name.removesuffix('.tar.gz')}+cpu.sdist"}
    assert "/csrc/host " in (venv.site / "apex/asked").read_text()
    built = json.loads((venv.site / "apex/build.json").read_text())
    assert (built["packaging"], built["toolkit"]) == ("sdist", "cpu")
    assert (venv.site / "amp_C").is_dir() and (venv.site / "apex/tests/conftest.py").is_file()


def test_a_library_that_does_not_load_is_not_installed(make_venv, sdist, tmp_path):
    venv = make_venv("uv")
    script(tmp_path / "tools/cmake", FAKE_CMAKE.format(library=shlex.quote(str(sdist))))
    assert "does not load" in " ".join(venv.install(sdist, succeeds=False).split())
    assert not venv.installed


def test_apex_python_names_the_environment(make_venv, monkeypatch):
    venv = make_venv("uv", "2.7.1", "12.6")
    monkeypatch.setenv("APEX_PYTHON", str(venv.python))
    assert plan.find_target() == (str(venv.root), "2.7.1", "12.6", None)
    for program in ("/nowhere", "/bin/true"):
        monkeypatch.setenv("APEX_PYTHON", program)
        with pytest.raises(BuildError, match=f"cannot run {program}"):
            plan.make_plan()


@pytest.mark.parametrize("target", [TARGET, Target("/nowhere", None, None, None)])
def test_condas_nvcc_is_taken_unless_told_otherwise(conda, monkeypatch, target):
    monkeypatch.setattr(plan, "find_target", lambda: target)
    assert plan.make_plan() == ([conda], Nvcc(conda, "12.9", [80, 90]), ["80-real", "90"])
    assert plan.make_plan().label == "cuda129.sdist"
    monkeypatch.setenv("APEX_CPU_ONLY", "1")
    assert plan.make_plan() == ([conda], None, [])
    monkeypatch.setenv("APEX_CPU_ONLY", "no")
    with pytest.raises(BuildError, match="Set it to 1 or 0"):
        plan.make_plan()


@pytest.mark.parametrize(
    ("answer", "expected"),
    [("8.0\n8.0", ["80"]), ("NVIDIA-SMI has failed, version 580.1", ["80-real", "90"])],
)
def test_it_compiles_for_the_gpus_that_the_driver_reports(conda, answer, expected):
    script(conda / "bin/nvidia-smi", f"#!/bin/sh\necho '{answer}'")
    assert plan.make_plan().architectures == expected


@pytest.mark.parametrize("form", ["absent", "link", "wrapper"])
def test_the_systems_nvcc_is_never_taken(conda, monkeypatch, tmp_path, form):
    system = script(tmp_path / "system/bin/nvcc", (conda / "bin/nvcc").read_text())
    monkeypatch.setenv("PATH", str(system.parent))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "system"))
    next(conda.glob("conda-meta/*" if form == "wrapper" else "bin/nvcc")).unlink()
    if form == "link":
        (conda / "bin/nvcc").symlink_to(system)
    with pytest.raises(BuildError) as caught:
        plan.make_plan()
    assert f"conda install -p '{conda}' -c conda-forge cuda-nvcc=12.8\n" in str(caught.value)
    assert "APEX_CPU_ONLY=1" in str(caught.value)


def test_rocm_is_sent_to_its_package(conda, monkeypatch):
    monkeypatch.setattr(plan, "find_target", lambda: TARGET._replace(cuda=None, hip="6.3"))
    with pytest.raises(BuildError, match="apex-rocm"):
        plan.make_plan()


def test_condas_compiler_is_used_unless_another_is_named(conda, monkeypatch):
    own = script(conda / "bin/x86_64-conda-linux-gnu-g++", "")
    assert cmake.host_environment([conda])["CXX"] == str(own)
    script(conda / "bin/other++", "")
    monkeypatch.setenv("CXX", "other++ -m64")
    assert cmake.host_environment([conda])["CXX"] == "other++ -m64"
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(BuildError, match="gxx_linux-64"):
        cmake.host_environment([conda])


@pytest.mark.parametrize(
    ("listed", "gpus", "expected"),
    [
        ("", [], "60-real 70-real 80-real 90-real 100-real 120"),
        (" ", [90, 86, 86], "86-real 90"),
        ("", [52, 130], "120"),
        ("9.0a; 8.0,8.6+PTX 8.6;", [70], "80-real 86 90a-real"),
        ("Ampere", [], "80-real 86"),
    ],
)
def test_architectures(monkeypatch, listed, gpus, expected):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert choose_architectures(NVCC, gpus) == expected.split()


@pytest.mark.parametrize("listed", ["90", "sm_90", "5.2", "13.0", "8.0+ptx", ""])
def test_an_architecture_that_cannot_be_built_is_refused(monkeypatch, listed):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    with pytest.raises(BuildError, match="TORCH_CUDA_ARCH_LIST"):
        choose_architectures(NVCC, [52])


@given(st.lists(st.integers(60, 140), min_size=1))
def test_every_gpu_present_gets_code_that_it_runs(gpus):
    codes = [one.partition("-") for one in choose_architectures(NVCC, gpus)]
    for gpu in gpus:
        older = [(int(number), real) for number, _, real in codes if int(number) <= gpu]
        assert any(not real or number // 10 == gpu // 10 for number, real in older)
