"""The real HIP library, for one GPU, beside a runtime that records its calls."""

import re

import pytest

from apex_channel.build.audit.wheel import check_library
from building import real_project, unpack
from hip_runtime import PROMISED, add_loader, add_torch, check_launch, write_runtime
from patients import Patient

pytestmark = pytest.mark.slow
GPU = "gfx950"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    project = real_project(tmp_path_factory.mktemp("project"))
    file = project.root / "variants/rocm7.yaml"
    file.write_text(re.sub(r"gfx[\w;]+", GPU, file.read_text()))
    project.run("build-shared", "--only", "rocm7")
    (package,) = project.output.glob("packages/**/libapex-[0-9]*.conda")
    return unpack(package)["lib/libapex.so.1"]


def test_it_needs_only_glibc_and_the_promised_symbols(library, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libapex.so.1").write_bytes(library)

    def faults(**promises):
        return "\n".join(check_library(tmp_path, "lib/libapex.so.1", promises, "linux-64"))

    assert faults(gpu_code=GPU, imports=PROMISED, exports=["apex_*"]) == ""
    assert "lacks gfx1201" in faults(gpu_code=f"{GPU};gfx1201")
    fewer = [name for name in PROMISED if name != "hipLaunchKernel"]
    assert "imports the unpromised hipLaunchKernel." in faults(imports=fewer)


@pytest.mark.parametrize("major", [6, 7])
def test_it_launches_into_pytorchs_runtime(library, tmp_path, major):
    patient, soname = Patient.venv(tmp_path), f"libamdhip64.so.{major}"
    runtime = write_runtime(patient.site / "torch/lib" / soname, soname)
    add_loader(patient)
    add_torch(patient, f"{major}.2.0", runtime)
    (patient.site / "apex/lib/libapex.so.1").write_bytes(library)
    message = check_launch(patient, runtime)
    assert f"no code for the Stand-in (gfx803). It was built for {GPU}." in message
