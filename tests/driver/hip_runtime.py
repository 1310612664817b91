"""A HIP runtime that records its calls, a PyTorch that loads it, and apex's loader beside them."""

import json

from ruamel.yaml import YAML

from apex_channel import __version__
from patients import compile_library, write, write_torch
from toy import CHECKOUT

RECIPE = YAML(typ="safe").load(CHECKOUT / "recipes/libapex/recipe.yaml")
PROMISED = RECIPE["extra"]["audit"]["imports"]
# Each call is a line of JSON. Only GPU 0 has code for a kernel, and only for a registered one.
RECORDING = r"""
#include <stdio.h>
#include <string.h>
#define RECORD(format, ...) dprintf(1, "[\"%s\", " format "]\n", __func__, __VA_ARGS__)
typedef struct { unsigned x, y, z; } dim3;
typedef struct { int magic, version; const char *bundle; } Wrapper;
static struct { const void *stub; const char *name; } kernels[20000];
static int count, device;
void *__hipRegisterFatBinary(Wrapper *code) { RECORD("\"%.24s\"", code->bundle); return code; }
void __hipUnregisterFatBinary(void *code) {}
void __hipRegisterFunction(void *code, const void *stub, const char *name) {
  kernels[count].stub = stub, kernels[count++].name = name;
}
int hipSetDevice(int chosen) { RECORD("%d", device = chosen); return 0; }
int hipLaunchKernel(const void *stub, dim3 grid, dim3 block, long **arguments, size_t shared,
                    void *stream) {
  for (int i = 0; i < count && device == 0; ++i) {
    if (kernels[i].stub != stub) continue;
    RECORD("\"%s\", %u, %ld, %ld", kernels[i].name, grid.x * block.x, *arguments[0], (long)stream);
    return 0;
  }
  return 98; /* hipErrorInvalidDeviceFunction */
}
int hipGetDevicePropertiesR0600(char *properties, int device) {
  strcpy(properties, "Stand-in");
  strcpy(properties + 1160, "gfx803"); /* gcnArchName */
  return 0;
}
"""
# As in the real one, every symbol has a version.
VERSIONS = "hip_4.2 { global: __hip*; hip*; local: *; }; hip_6.0 { *R0600; } hip_4.2;"
# SwiGLU on 7 rows of 1,000 on stream 42, and again on a GPU that has no code for it.
LAUNCH = """
import json, re
from apex import _abi, _libraries
launch, x = _libraries.entry_point("apex_swiglu", True), _abi.Array(4096, _abi.F64)
statuses = [launch(_abi.Queue(gpu, 42), _abi.Swiglu(7, 1000, x), x) for gpu in (0, 1)]
runtimes = set(re.findall(r"/.*amdhip.*", open("/proc/self/maps").read()))
print(json.dumps([statuses, _libraries.last_error(True), sorted(runtimes)]))
"""


def write_runtime(path, soname, without=None):
    """It has the symbols that the recipe promises. Those that no test should call abort."""
    rest = [f"void {name}() {{ __builtin_abort(); }}" for name in PROMISED if name not in RECORDING]
    source = "\n".join([RECORDING, *(line for line in rest if f" {without}(" not in line)])
    versions = write(path.with_name("versions.map"), VERSIONS)
    return compile_library(
        path, source, f"-Wl,-soname,{soname}", f"-Wl,--version-script={versions}"
    )


def add_loader(patient):
    """Installs apex's loader and doctor."""
    patient.add_sources("wheel", "rocm7")
    package = patient.site / "apex"
    # The rest of apex needs the real PyTorch. The doctor knows ours by the name of that module.
    write(package / "__init__.py", f'"""Without apex._warnings."""\n__version__ = {__version__!r}')
    write(package / "_fast.py", "off = None")
    compile_library(package / "lib/libapex-cpu.so.1", "int apex_abi_version() { return 1; }")


def add_torch(patient, hip, runtime):
    """Installs a PyTorch that keeps the symbols of `runtime` to itself."""
    write_torch(patient.site, "2.10.0", hip=hip)
    module = compile_library(
        patient.site / "torch/module.so", "", "-Wl,--no-as-needed", *filter(None, [runtime])
    )
    files = [str(file) for file in (runtime, module) if file]
    with (patient.site / "torch/__init__.py").open("a") as source:
        source.write(f"import ctypes\n_C.__file__ = [ctypes.CDLL(f) for f in {files}][-1]._name\n")


def check_launch(patient, runtime):
    """Returns the library's message for the GPU that it has no code for."""
    result = patient.run(patient.python, "-c", LAUNCH)
    assert result.returncode == 0, result.stderr
    *calls, (statuses, message, runtimes) = map(json.loads, result.stdout.splitlines())
    *registered, first_gpu, (call, kernel, threads, rows, stream), second_gpu = calls
    assert {*map(tuple, registered)} == {("__hipRegisterFatBinary", "__CLANG_OFFLOAD_BUNDLE__")}
    assert (first_gpu, second_gpu) == (["hipSetDevice", 0], ["hipSetDevice", 1])
    assert (call, rows, stream) == ("hipLaunchKernel", 7, 42) and "swiglu" in kernel and threads
    assert statuses == [0, 1] and runtimes == [str(runtime)]
    return message
