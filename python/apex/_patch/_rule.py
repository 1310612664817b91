"""What a rule is, and the tests of a module that all rules share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as every_module

from apex._compat import is_compiling
from apex._dispatch import is_ordinary
from apex._exporting import is_exporting
from apex._fast import DTYPES

LLAMA_LIKE = "Llama", "Mistral", "Qwen2", "Qwen3", "Phi3"
GEMMAS = "Gemma2", "Gemma3"
# They rename arguments, checkpoint, and choose among kernels for one formula.
_DECORATORS = "transformers.utils.deprecation", "transformers.modeling_layers", "kernels."
_PLAIN = Tensor, nn.Parameter


class Rule(ABC):
    """It has no state, since a pickled module records only its class."""

    # For the report.
    replacement: str
    # Whether the module has no children of its own, so that any must be an adapter's.
    is_leaf = True

    @abstractmethod
    def claims(self, module: nn.Module, parent: nn.Module | None) -> bool:
        """Whether the module is of this rule's kind, changed or not."""

    @abstractmethod
    def objection(self, module: nn.Module) -> str | None:
        """Return why the code of a claimed module is not what `forward` stands for."""

    @abstractmethod
    def forward(self, module: Any, *arguments: Any, **options: Any) -> Any:
        """Return the module's result, or NotImplemented to leave this call to its own code."""


class ClassRule(Rule):
    """A rule for some classes with children, whose forward it runs or stands for."""

    classes: frozenset[str]
    is_leaf = False

    def claims(self, module: nn.Module, parent: nn.Module | None) -> bool:
        return ancestor(module, self.classes) is not None

    def objection(self, module: nn.Module) -> str | None:
        home = ancestor(module, self.classes)
        return foreign_method(module, home, "forward") or self.doubt(module, home)

    @abstractmethod
    def doubt(self, module: nn.Module, home: Any) -> str | None:
        """As `objection`, for a module whose forward is that of its class `home`."""


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def in_transformers(families: tuple[str, ...], suffix: str) -> frozenset[str]:
    """Return the full names of classes, by which they are known without an import."""
    return frozenset(
        f"transformers.models.{family.lower()}.modeling_{family.lower()}.{family}{suffix}"
        for family in families
    )


def ancestor(module: nn.Module | None, names: frozenset[str]) -> Any:
    """Return the module's most basic class of those named, or None."""
    return next((cls for cls in type(module).__mro__[::-1] if full_name(cls) in names), None)


def unwrapped(method: Any, beneath: tuple[str, ...] = _DECORATORS) -> Any:
    """Look beneath decorators, by default those that leave a forward's arithmetic alone."""
    while written_in(method).startswith(beneath) and hasattr(method, "__wrapped__"):
        method = method.__wrapped__
    return method


def written_in(function: Any) -> str:
    """A wrapper can copy a function's name and module, but not its globals."""
    return getattr(function, "__globals__", {}).get("__name__") or ""


def foreign_method(
    module: nn.Module, home: type, *names: str, beneath: tuple[str, ...] = _DECORATORS
) -> str | None:
    """Return an objection, unless the methods are those that were written in the class `home`."""
    for name in names:
        if name in vars(module):
            return f"its {name} has been replaced on the instance"
        method = getattr(type(module), name, None)
        source = written_in(unwrapped(method, beneath))
        if method is not vars(home).get(name) or source != home.__module__:
            return f"its {name} is not that of {home.__name__}"
    return None


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def is_unwatched(module: nn.Module) -> bool:
    """Whether a call goes straight to the class's forward, so that nothing else sees it."""
    return not (
        has_hooks(module)
        or "forward" in vars(module)
        or module._compiled_call_impl
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def is_plain_call(x: Any, *parameters: Tensor | None) -> bool:
    """Whether the call is eager, on ordinary tensors of one device that the operators take."""
    if is_compiling() or is_exporting() or not is_ordinary(x):
        return False
    # A layer asks a dozen times, so what holds for the whole call is not asked of each tensor.
    device = x.device
    for t in (x, *parameters):
        if t is not None and not (
            type(t) in _PLAIN
            and t.dtype in DTYPES
            and t.device == device
            and not (t.is_nested or t.is_sparse)
        ):
            return False
    return x.is_cuda or x.is_cpu
