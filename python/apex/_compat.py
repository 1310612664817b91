"""What PyTorch has had only since some release after 2.1, under the names that it has now."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

import torch

from apex._fit import numbers

F = TypeVar("F", bound=Callable[..., Any])

# A vendor's version that names no release counts as a recent one.
_RELEASE = numbers(torch.__version__)[:2]


def torch_is_before(*release: int) -> bool:
    return (2, 0) < _RELEASE < release


def outside_old_graphs(function: F) -> F:
    """Before 2.5, torch.compile mishandles writes to arguments, optimizers and collectives."""
    return torch._disable_dynamo(function) if torch_is_before(2, 5) else function


is_compiling = torch._utils.is_compiling if torch_is_before(2, 3) else torch.compiler.is_compiling
is_in_dynamo = getattr(torch.compiler, "is_dynamo_compiling", is_compiling)


def is_functionalized() -> bool:
    """The oldest releases show only the innermost transform."""
    functorch = torch._C._functorch
    levels = getattr(
        functorch, "get_interpreter_stack", lambda: [functorch.peek_interpreter_stack()]
    )
    return any(at and at.key() == functorch.TransformType.Functionalize for at in levels() or ())


HAS_DTENSOR = not torch_is_before(2, 5)
are_transforms_active = torch._C._are_functorch_transforms_active

if torch_is_before(2, 4):

    def is_autocast_enabled(device: str) -> bool:
        return torch.is_autocast_cpu_enabled() if device == "cpu" else torch.is_autocast_enabled()

    def get_autocast_dtype(device: str) -> torch.dtype:
        return torch.get_autocast_cpu_dtype() if device == "cpu" else torch.get_autocast_gpu_dtype()

    def set_autocast_enabled(device: str, enabled: bool) -> None:
        (torch.set_autocast_cpu_enabled if device == "cpu" else torch.set_autocast_enabled)(enabled)

    def set_autocast_dtype(device: str, dtype: torch.dtype) -> None:
        (torch.set_autocast_cpu_dtype if device == "cpu" else torch.set_autocast_gpu_dtype)(dtype)

    def register_autograd(name: str, backward: Any, *, setup_context: Any, lib: Any) -> None:
        op = getattr(torch.ops.apex, name.removeprefix("apex::")).default

        def forward(ctx: Any, *arguments: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                output = op(*arguments)
            setup_context(ctx, arguments, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(op.__name__, (torch.autograd.Function,), methods)
        lib.impl(op, function.apply, "Autograd")

else:
    is_autocast_enabled = torch.is_autocast_enabled
    get_autocast_dtype = torch.get_autocast_dtype
    set_autocast_enabled = torch.set_autocast_enabled
    set_autocast_dtype = torch.set_autocast_dtype
    register_autograd = torch.library.register_autograd
