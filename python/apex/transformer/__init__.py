"""The fused functions, the layers and the model parallelism of Megatron-style models."""

import importlib
from types import ModuleType

from apex.transformer.enums import AttnMaskType, AttnType, LayerType

_LAZY = (
    "amp",
    "functional",
    "layers",
    "log_util",
    "microbatches",
    "parallel_state",
    "pipeline_parallel",
    "tensor_parallel",
    "utils",
)

__all__ = ["AttnMaskType", "AttnType", "LayerType", *_LAZY]


def __getattr__(name: str) -> ModuleType:
    if name in _LAZY:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
