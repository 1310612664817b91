"""apex's loader gives a HIP library PyTorch's runtime. tests/packaging tries the real library."""

import pytest

from hip_runtime import LAUNCH, add_loader, add_torch, check_launch, write_runtime
from patients import Patient, command_for, compile_library, ids

# Like the real one, it links no runtime and registers its code as it loads.
LIBRARY = """
typedef struct { unsigned x, y, z; } dim3;
typedef struct { int device; void *stream; } Queue;
void *__hipRegisterFatBinary(void *);
void __hipRegisterFunction(void *, const void *, const char *);
int hipSetDevice(int), hipFree(void *), hipGetDevicePropertiesR0600(char *, int);
int hipLaunchKernel(const void *, dim3, dim3, void **, unsigned long, void *);
static struct { int magic, version; const char *bundle; } code = {0, 1, "__CLANG_OFFLOAD_BUNDLE__"};
static char gpu[2048];
static void kernel(void) { hipFree(0); }
__attribute__((constructor)) static void start(void) {
  __hipRegisterFunction(__hipRegisterFatBinary(&code), kernel, "swiglu");
}
int apex_swiglu(Queue queue, void *settings) {
  const dim3 one = {1, 1, 1};
  hipSetDevice(queue.device);
  return hipLaunchKernel(kernel, one, one, &settings, 0, queue.stream) != 0;
}
const char *apex_last_error(void) { return hipGetDevicePropertiesR0600(gpu, 0), gpu; }
"""


@pytest.fixture
def patient(tmp_path):
    """Its search path offers a runtime under every name, which must never be loaded."""
    patient = Patient.venv(tmp_path)
    source = "__attribute__((constructor)) static void start(void) { __builtin_abort(); }"
    rival = compile_library(tmp_path / "opt/libamdhip64.so", source)
    for major in (6, 7):
        rival.with_suffix(f".so.{major}").symlink_to(rival)
    patient.env["LD_LIBRARY_PATH"] += f":{rival.parent}"
    return patient


def add_apex(patient, hip, runtime=None):
    add_loader(patient)
    add_torch(patient, hip, runtime)
    compile_library(patient.site / "apex/lib/libapex.so.1", LIBRARY)


@pytest.mark.parametrize(
    ("hip", "file", "soname"),
    [
        ("6.3.42", "torch/lib/libamdhip64.so", "libamdhip64.so.6"),
        ("7.1.25424", "torch/lib/libamdhip64.so", "libamdhip64.so"),
        ("7.15.0", "_rocm_sdk_core/lib/libamdhip64.so.7", "libamdhip64.so.7"),
    ],
)
def test_a_launch_reaches_pytorchs_runtime(patient, hip, file, soname):
    runtime = write_runtime(patient.site / file, soname)
    add_apex(patient, hip, runtime)
    assert check_launch(patient, runtime) == "Stand-in"


def test_a_runtime_that_lacks_a_symbol_is_named(patient):
    runtime = write_runtime(patient.site / "torch/lib/hip.so", "libamdhip64.so.7", "hipFree")
    add_apex(patient, "7.1.0", runtime)
    assert f"but {runtime} lacks hipFree" in patient.run(patient.python, "-c", LAUNCH).stderr


def test_without_a_runtime_only_the_gpu_fails(patient):
    add_apex(patient, "7.1.0")
    assert patient.run(patient.python, "-c", "import apex._libraries").returncode == 0
    error = patient.run(patient.python, "-c", LAUNCH).stderr
    assert "HIP runtime of PyTorch 2.10.0, but it has loaded none. `python -m apex.doctor`" in error
    assert "torch==2.10.0" in command_for(patient.doctor(), "torch-broken")
    runtime = write_runtime(patient.site / "torch/lib/libamdhip64.so", "libamdhip64.so.7")
    add_torch(patient, "7.1.0", runtime)
    # The stand-in for PyTorch computes nothing.
    assert ids(patient.doctor()) == ["kernel-failed"]
