import importlib
import importlib.metadata
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import apex
from apex import _loader
from apex._build import Build, read
from apex._compat import torch_is_before
from apex._fit import CPU_LIBRARY, GPU_LIBRARY, Torch, find_library, other_backend, too_old

TOP_LEVEL = [
    "amp_C",
    "apex",
    "apex_C",
    "fast_layer_norm",
    "fmhalib",
    "fused_bias_swiglu",
    "fused_conv_bias_relu",
    "fused_dense_cuda",
    "fused_layer_norm_cuda",
    "fused_rotary_positional_embedding",
    "fused_weight_gradient_mlp_cuda",
    "generic_scaled_masked_softmax_cuda",
    "mlp_cuda",
    "nccl_p2p_cuda",
    "peer_memory_cuda",
    "scaled_masked_softmax_cuda",
    "scaled_softmax_cuda",
    "scaled_upper_triang_masked_softmax_cuda",
    "syncbn",
    "xentropy_cuda",
]
NEEDS_TORCH = {"apex.contrib.nccl_allocator": (2, 7)}
# The first module is imported before torch. Each is then imported first of ours, in a fork.
FIRST_IMPORTS = """
import os, sys, importlib
importlib.import_module(sys.argv[1])
import torch
for name in sys.argv[1:]:
    if os.fork() == 0:
        for loaded in [n for n in sys.modules if n.split(".")[0] in sys.argv[1:]]:
            del sys.modules[loaded]
        importlib.import_module(name)
        print(name, torch.cuda.is_initialized(), flush=True)
        os._exit(0)
    os.wait()
"""


def test_top_level_modules_import_first_and_leave_the_gpu_alone():
    command = [sys.executable, "-c", FIRST_IMPORTS, *TOP_LEVEL]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.splitlines() == [f"{name} False" for name in TOP_LEVEL], result.stderr
    for name in TOP_LEVEL:
        assert Path(importlib.import_module(name).__file__).with_name("py.typed").is_file()


def test_subpackages_are_attributes():
    assert apex.amp.initialize and apex.parallel.SyncBatchNorm and apex.fp16_utils.FP16_Optimizer
    assert apex.functional.linear_cross_entropy and callable(apex.patch) and callable(apex.unpatch)
    assert "amp" in dir(apex)
    assert not hasattr(apex, "pyprof")


def test_every_module_imports_and_has_what_it_exports():
    names = [found.name for found in pkgutil.walk_packages(apex.__path__, "apex.")]
    assert "apex.optimizers.fused_adam" in names
    for name in names:
        if (release := NEEDS_TORCH.get(name)) and torch_is_before(*release):
            with pytest.raises(ImportError, match=r"needs PyTorch {}\.{} or".format(*release)):
                importlib.import_module(name)
        elif not name.startswith("apex.tests"):
            module = importlib.import_module(name)
            assert [n for n in getattr(module, "__all__", ()) if not hasattr(module, n)] == []


def test_version_is_that_of_the_distribution():
    # A wheel adds its toolkit, as in 0.1.0+cuda129.
    assert importlib.metadata.version("apex").partition("+")[0] == apex.__version__


CPU = Build.of("wheel", "cpu")
CUDA = Build.of("conda", "cuda129", "12.9", "80-real;90")
ROCM = Build.of("conda", "rocm63", "6.3", "gfx942")
ROCM7 = Build.of("conda", "rocm7", "7.1", "gfx950")


@pytest.fixture
def package(tmp_path):
    folder = tmp_path / "lib/python3.9/site-packages/apex"
    (folder / "lib").mkdir(parents=True)
    return folder


def test_the_packages_own_libraries_come_before_the_environments(package, tmp_path):
    for name in (CPU_LIBRARY, GPU_LIBRARY):
        (tmp_path / "lib" / name).touch()
    assert find_library(package, GPU_LIBRARY) == tmp_path / "lib" / GPU_LIBRARY
    (package / "lib" / CPU_LIBRARY).touch()
    assert find_library(package, CPU_LIBRARY) == package / "lib" / CPU_LIBRARY
    assert find_library(package, GPU_LIBRARY) is None


@pytest.mark.parametrize(
    ("build", "found", "message"),
    [
        (CUDA, ("2.10.1+cu130", "13.0", None), None),
        (CUDA, ("2.1.0+cpu", None, None), None),
        (CUDA, ("2.9.0a0+abc1234", "12.9", None), None),
        (CPU, ("3.0.0.dev20300101", "14.0", None), None),
        (ROCM, ("2.10.0", None, "6.3.42"), None),
        (ROCM, ("2.10.0", None, None), None),
        (None, ("2.10.0", None, "6.3.42"), None),
        (CPU, ("2.0.1", None, None), r"2\.1 or later, but 2\.0\.1"),
        (CUDA, ("2.10.0", None, "6.3.42"), "CUDA 12.9, but .* ROCm 6.3.42"),
        (ROCM, ("2.10.0", "12.9", None), "ROCm 6.3, but .* CUDA 12.9"),
        (ROCM, ("2.10.0", None, "7.0.1"), "ROCm 6.3, but .* ROCm 7.0.1"),
        (ROCM7, ("2.15.0+rocm10.0", None, "7.15.0"), None),
        (ROCM7, ("2.8.0", None, "6.4.43482-0f2d60242"), None),
        (ROCM7, ("2.2.0", None, "5.7.1"), "ROCm 7.1, but .* ROCm 5.7.1"),
        (ROCM7, ("3.0.0", None, "8.0.0"), "ROCm 7.1, but .* ROCm 8.0.0"),
    ],
)
def test_which_pytorch_a_build_fits(build, found, message):
    found = Torch(*found, "there")
    problem = too_old(found) or other_backend(found, build)
    assert re.search(message, problem) if message else problem is None


def test_a_missing_or_damaged_library_is_an_import_error(package, monkeypatch):
    monkeypatch.setattr(_loader, "_PACKAGE", package)
    with pytest.raises(ImportError, match=f"(?s)cannot find {CPU_LIBRARY}.*To mend it, run:"):
        _loader._load()
    (package / "lib" / CPU_LIBRARY).touch()
    with pytest.raises(ImportError, match=r"(?s)cannot load .*too short.*To mend it, run:"):
        _loader._load()


def test_build_json_is_optional(package):
    assert read(package) is None
    CUDA.write(package)
    assert read(package) == CUDA and CUDA.least_driver == "12.0"
    text = (package / "build.json").read_text()
    for damaged in ("", "[]", text[:40], text.replace('"format": 1', '"format": 2')):
        (package / "build.json").write_text(damaged)
        assert read(package) is None


def test_deprecated_warning():
    with pytest.warns(FutureWarning, match="going away") as caught:
        apex.deprecated_warning("going away")
    assert caught[0].category is apex.DeprecatedFeatureWarning


def test_cudnn_check(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 8400)
    assert apex.check_cudnn_version_and_warn("feature", 8400)
    with pytest.warns(UserWarning, match="feature needs cuDNN 8500"):
        assert not apex.check_cudnn_version_and_warn("feature", 8500)
