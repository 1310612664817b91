"""The parts of making wheels that need no builder and no index."""

import json
import subprocess

import pytest

from apex_channel.build.audit.wheel import check_library, differences, least_glibc, platforms
from apex_channel.net.solver import with_cuda_driver
from apex_channel.plan.variant_files import load_variants
from apex_channel.plan.wheels import select_toolkits
from apex_channel.util.files import sha256
from apex_channel.util.layout import Project
from apex_channel.util.platforms import X86
from toy import CHECKOUT


@pytest.mark.parametrize(
    ("pattern", "driver", "toolkits"),
    [
        ("cuda12*", None, ["cuda120", "cuda126", "cuda129"]),
        ("rocm63-pytorch2.8", None, ["rocm63"]),
        ("c*-aarch64", None, ["cpu-aarch64", "cuda129-aarch64", "cuda130-aarch64"]),
        ("auto", None, ["cpu"]),
        ("auto", "12.2", ["cuda129"]),
        ("auto", "13.1", ["cuda132"]),
    ],
)
def test_toolkits_are_chosen(pattern, driver, toolkits):
    chosen = select_toolkits(
        load_variants(Project(CHECKOUT)), [pattern], with_cuda_driver([], driver)
    )
    assert [variant.toolkit_id for variant in chosen] == toolkits


@pytest.fixture
def link(tmp_path):
    """Makes lib/ours.so, which calls a function of that version in a stand-in for `needed`."""

    def gcc(output, code, *more):
        command = ["gcc", "-shared", "-fPIC", "-nostdlib", "-xc", "-", "-xnone", *more]
        subprocess.run([*command, "-o", output], input=code.encode(), cwd=tmp_path, check=True)

    def link(needed, version, *options):
        (tmp_path / "lib").mkdir(exist_ok=True)
        (tmp_path / "map").write_text(f"{version} {{ theirs; }};")
        gcc("stub.so", "void theirs() {}", f"-Wl,-soname,{needed},--version-script=map")
        gcc("lib/ours.so", "void theirs(); void ours() { theirs(); }", "stub.so", *options)
        return tmp_path / "lib"

    return link


@pytest.fixture
def faults(link):
    def audit(*arguments, **promises):
        return "\n".join(check_library(link(*arguments), "ours.so", promises, X86))

    return audit


@pytest.mark.parametrize(
    ("version", "tags"),
    [
        ("GLIBC_2.2.5", ["manylinux2014", "manylinux_2_17"]),
        ("GLIBC_2.17", ["manylinux2014", "manylinux_2_17"]),
        ("GLIBC_2.18", ["manylinux_2_18"]),
        ("GLIBC_2.27", ["manylinux_2_27"]),
    ],
)
def test_the_tag_is_the_oldest_that_is_true(link, version, tags):
    glibc = least_glibc(link("libc.so.6", version))
    assert platforms(glibc, X86) == [f"{tag}_x86_64" for tag in tags]


def test_a_wheel_asks_no_more_of_glibc_than_pytorchs_do(faults):
    assert faults("libc.so.6", "GLIBC_2.28") == ""
    assert "needs GLIBC_2.29, which is more than" in faults("libc.so.6", "GLIBC_2.29")


@pytest.mark.parametrize(
    "library",
    ["libc10.so", "libstdc++.so.6", "libcudart.so.12", "libamdhip64.so.6", "libamdhip64.so.7"],
)
def test_a_wheel_counts_on_no_other_library(faults, library):
    assert f"needs {library}, but a wheel may count only on glibc" in faults(library, "ANY")


def test_the_audit_finds_stray_paths_and_symbols(faults):
    libc = "libc.so.6", "ANY"
    assert faults(*libc, "-Wl,-rpath,$ORIGIN", imports=["theirs"]) == ""
    assert "outside the environment" in faults(*libc, "-Wl,-rpath,$ORIGIN/../../lib")
    assert "exports the unpromised ours" in faults(*libc, exports=["apex_*"])
    assert "imports the unpromised theirs" in faults(*libc, imports=["hipLaunchKernel"])
    assert "holds no GPU code" in faults(*libc, gpu_code="90")


def test_a_wheel_must_have_the_very_files_of_its_packages(tmp_path):
    (tmp_path / "apex/lib").mkdir(parents=True)
    (tmp_path / "info").mkdir()
    places = {"apex/a.py": "site-packages/apex/a.py", "apex/lib/libapex.so.1": "lib/libapex.so.1"}
    paths = []
    for name, path in places.items():
        (tmp_path / name).write_text(name)
        paths.append({"_path": path, "sha256": sha256(tmp_path / name)})

    def faults(*names):
        (tmp_path / "info/paths.json").write_text(json.dumps({"paths": paths}))
        return "\n".join(differences(tmp_path, names, [tmp_path]))

    assert faults(*places, "apex/build.json", "apex-1.dist-info/RECORD") == ""
    assert "apex/lib/libapex.so.1 is in a conda package only" in faults("apex/a.py")
    assert "apex/b.py is not a file that" in faults(*places, "apex/b.py")
    paths[1]["prefix_placeholder"] = "/build"
    assert "libapex.so.1 holds the path of the build" in faults(*places)
    (tmp_path / "apex/a.py").write_text("altered")
    assert "apex/a.py is not a file that" in faults(*places)
