"""Fused optimizers, layers and mixed precision for PyTorch, written anew behind Apex's API."""

import importlib
import sys
from types import FrameType, ModuleType

__version__ = "0.2.0"


def _is_for_the_doctor() -> bool:
    """Whether `python -m apex.doctor` is importing this package on its way to the doctor."""
    # Until it has found the module, Python shows only "-m" here, and the name to runpy alone.
    frame: FrameType | None = sys._getframe() if getattr(sys, "argv", [])[:1] == ["-m"] else None
    while frame and frame.f_code.co_name != "_run_module_as_main":
        frame = frame.f_back
    return frame is not None and frame.f_locals.get("mod_name") == "apex.doctor"


if _is_for_the_doctor():
    # It must start whatever state PyTorch is in, and it changes nothing.
    sys.dont_write_bytecode = True
else:
    # The loader comes first: no part of apex may be left importable if it fails.
    from apex import (  # noqa: F401
        _loader,
        functional,
        multi_tensor_apply,
        normalization,
        optimizers,
    )
    from apex._patch import patch, unpatch
    from apex._warnings import (
        DeprecatedFeatureWarning,
        check_cudnn_version_and_warn,
        deprecated_warning,
    )

# These are imported at first use, which keeps `import apex` quick.
_LAZY = ("amp", "contrib", "fp16_utils", "fused_dense", "mlp", "parallel", "transformer")

__all__ = [
    "DeprecatedFeatureWarning",
    "amp",
    "check_cudnn_version_and_warn",
    "deprecated_warning",
    "fp16_utils",
    "functional",
    "multi_tensor_apply",
    "normalization",
    "optimizers",
    "parallel",
    "patch",
    "unpatch",
]


def __getattr__(name: str) -> ModuleType:
    if name in _LAZY:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
