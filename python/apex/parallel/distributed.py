"""Keeps the replicas of a model alike by averaging their gradients."""

from __future__ import annotations

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from apex._compat import is_compiling
from apex._warnings import deprecated_warning
from apex.parallel import _groups
from apex.parallel._backward import BackwardWatcher, inside_backward
from apex.parallel._exchange import Exchange
from apex.parallel._plan import Plan, describe
from apex.parallel._transfer import Lane, Options, flatten, unflatten

__all__ = ["DistributedDataParallel", "Reducer", "flat_dist_call"]


@torch.no_grad()
def flat_dist_call(
    tensors: Iterable[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """Run `call(flat, *extra_args)` once per dtype and device, in place. `all_reduce` averages."""
    extra_args = extra_args or ()
    by_kind = defaultdict(list)
    for tensor in tensors:
        if tensor.is_sparse:
            raise TypeError(
                "flat_dist_call takes dense tensors. For sparse gradients use Reducer(module)."
            )
        by_kind[tensor.dtype, tensor.device].append(tensor)
    for members in by_kind.values():
        flat = flatten(members)
        if isinstance(work := call(flat, *extra_args), dist.Work):
            work.wait()
        if call is dist.all_reduce:
            exact = flat.is_floating_point() or flat.is_complex()
            ranks = dist.get_world_size(*extra_args[1:2])
            flat.div_(ranks, rounding_mode=None if exact else "floor")
        torch._foreach_copy_(members, unflatten(flat, members))


def _broadcast_parameters(params: list[Tensor], group: _groups.ProcessGroup) -> None:
    if not _groups.ranks_agree(describe(params), group, params[0].device):
        raise RuntimeError(
            "The ranks' models differ in the number, shapes or dtypes of their parameters. "
            "Build the same model on every rank."
        )
    source = dist.get_process_group_ranks(group)[0]
    flat_dist_call([param.data for param in params], dist.broadcast, (source, group))


class Reducer:
    """Averages, on request, the gradients of a module or a list of tensors."""

    def __init__(self, module_or_grads_list: nn.Module | Iterable[Tensor]) -> None:
        _groups.require_distributed("Reducer")
        self.module: nn.Module | None = None
        self.grads: list[Tensor] = []
        self._previous: tuple[Any, Plan] | None = None
        if isinstance(module_or_grads_list, nn.Module):
            self.module = module_or_grads_list
            if params := list(self.module.parameters()):
                _broadcast_parameters(params, dist.group.WORLD)
        else:
            self.grads = list(_tensors_in(module_or_grads_list))

    def reduce(self) -> None:
        if self.module is None:
            flat_dist_call(self.grads, dist.all_reduce)
        elif params := [param for param in self.module.parameters() if param.requires_grad]:
            lanes = [Lane(dist.group.WORLD)]
            exchange = Exchange(self.module, params, lanes, Options(), self._previous)
            self._previous = exchange.finish()


def _tensors_in(nest: Any) -> Iterable[Tensor]:
    if isinstance(nest, Tensor):
        yield nest
    elif isinstance(nest, Iterable) and not isinstance(nest, str):
        for item in nest:
            yield from _tensors_in(item)
    else:
        raise TypeError(
            f"Reducer takes a module or tensors, but found {nest!r}. "
            "If gradients do not exist yet, pass the module."
        )


class _Attachment:
    """What ties a wrapper to its parameters and to a running backward pass. It is never copied."""

    def __init__(self) -> None:
        self.params: list[Tensor] = []
        self.hooks: dict[int, Any] = {}
        self.previous: tuple[Any, Plan] | None = None
        self.running: tuple[Exchange, BackwardWatcher] | None = None
        # Autograd has a thread for each device.
        self.lock = threading.Lock()

    def follow(self, params: list[Tensor], hook: Callable[[Tensor], None] | None) -> None:
        """Hook these parameters and no others.

        The hook is on the tensor, since a cast in place replaces its node in the autograd graph.
        """
        for gone in self.hooks.keys() - {id(param) for param in params}:
            self.hooks.pop(gone).remove()
        for param in params:
            if id(param) not in self.hooks and (param.is_floating_point() or param.is_complex()):
                # Frozen ones too: they may be thawed without another call to this.
                trainable = param.requires_grad
                handle = param.requires_grad_().register_post_accumulate_grad_hook(hook)
                param.requires_grad_(trainable)
                self.hooks[id(param)] = handle
        self.params = params


def _call_if_alive(method: weakref.WeakMethod[Any], param: Tensor) -> None:
    if (bound := method()) is not None:
        bound(param)


class DistributedDataParallel(nn.Module):
    """Gives all ranks rank 0's parameters, and averages the gradients during each backward pass."""

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10000000,
        delay_allreduce: bool = False,
        shared_param: bool | None = None,
        allreduce_trigger_params: Iterable[Tensor] | None = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: tuple[Sequence[Any], Sequence[Any]] | None = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: float | None = None,
        prof: bool = False,
    ) -> None:
        super().__init__()
        if gradient_average_split_factor is not None:
            deprecated_warning("gradient_average_split_factor is now gradient_predivide_factor.")
            gradient_predivide_factor = gradient_average_split_factor
        self.module = module
        self.message_size = message_size
        self.delay_allreduce = delay_allreduce or bool(shared_param)
        self.allreduce_trigger_params = (
            None if allreduce_trigger_params is None else list(allreduce_trigger_params)
        )
        self.retain_allreduce_buffers = retain_allreduce_buffers
        self.allreduce_always_fp32 = allreduce_always_fp32
        self.num_allreduce_streams = num_allreduce_streams
        self.allreduce_communicators = allreduce_communicators
        self.gradient_average = gradient_average
        self.gradient_predivide_factor = gradient_predivide_factor
        self.prof = prof
        self.allreduce_buffers: list[Tensor] = []
        self._disable_allreduce = False

        params = list(module.parameters())
        self._check_arguments(params)
        _groups.require_distributed("DistributedDataParallel")
        if params:
            _broadcast_parameters(params, self._lanes(params[0].device)[0].group)
        self._attach()

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not is_compiling() and torch.is_grad_enabled() and not inside_backward():
            self._recover()
            self._follow_parameters()
        return self.module(*inputs, **kwargs)

    def enable_allreduce(self) -> None:
        """Reduce again from the next backward pass on, with all that has accumulated."""
        self._disable_allreduce = False

    def disable_allreduce(self) -> None:
        """Let backward passes accumulate this rank's own gradients."""
        self._disable_allreduce = True

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "allreduce_buffers": []}
        del state["_attachment"]
        if self.allreduce_communicators is not None:
            groups = [_groups.save_group(group) for group in self.allreduce_communicators[0]]
            state["allreduce_communicators"] = groups, [None] * len(groups)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.allreduce_communicators is not None:
            groups, streams = self.allreduce_communicators
            self.allreduce_communicators = [_groups.restore_group(g) for g in groups], streams
        self._attach()

    def _check_arguments(self, params: list[Tensor]) -> None:
        if not 0 < self.gradient_predivide_factor < math.inf:
            raise ValueError(
                f"gradient_predivide_factor must be positive, not {self.gradient_predivide_factor}."
            )
        streams = self.num_allreduce_streams
        if streams < 1:
            raise ValueError(f"num_allreduce_streams must be at least 1, not {streams}.")
        given = self.allreduce_communicators
        if given is not None and [len(part) for part in given] != [streams, streams]:
            raise ValueError(
                "allreduce_communicators must be a list of process groups and a list of streams, "
                f"each of num_allreduce_streams ({streams}) items."
            )
        if self.allreduce_trigger_params is not None:
            if self.delay_allreduce:
                raise ValueError(
                    "allreduce_trigger_params sends gradients during backward, and "
                    "delay_allreduce after it. Pass only one of them."
                )
            if not {id(p) for p in self.allreduce_trigger_params} <= {id(p) for p in params}:
                raise ValueError("allreduce_trigger_params must be parameters of the module.")

    def _lanes(self, device: torch.device) -> list[Lane]:
        if self.allreduce_communicators is None:
            return [Lane(g) for g in _groups.private_groups(self.num_allreduce_streams, device)]
        return [
            Lane(_groups.live_group(group, "allreduce_communicators"), stream)
            for group, stream in zip(*self.allreduce_communicators)
        ]

    def _attach(self) -> None:
        self._attachment = _Attachment()
        weakref.finalize(self, self._attachment.follow, [], None)
        self._follow_parameters()

    def _follow_parameters(self) -> None:
        hook = partial(_call_if_alive, weakref.WeakMethod(self._gradient_arrived))
        self._attachment.follow(list(self.module.parameters()), hook)

    def _gradient_arrived(self, param: Tensor) -> None:
        if self._disable_allreduce:
            return
        attachment = self._attachment
        with attachment.lock:
            if attachment.running is None:
                _groups.require_distributed("DistributedDataParallel")
                params = [p for p in attachment.params if p.requires_grad]
                lanes = self._lanes(params[0].device)
                options = Options._make(getattr(self, name) for name in Options._fields)
                exchange = Exchange(self.module, params, lanes, options, attachment.previous)
                attachment.running = exchange, BackwardWatcher(self._backward_ended)
            exchange, watcher = attachment.running
            watcher.watch()
            exchange.arrived(param)

    def _end_exchange(self) -> Exchange | None:
        attachment = self._attachment
        if attachment.running is None:
            return None
        (exchange, watcher), attachment.running = attachment.running, None
        watcher.cancel()
        return exchange

    def _backward_ended(self) -> None:
        if exchange := self._end_exchange():
            self._attachment.previous = exchange.finish()
            self.allreduce_buffers = exchange.buffers

    def _recover(self) -> None:
        """Outside backward, an exchange is still running only if its pass raised."""
        if exchange := self._end_exchange():
            exchange.abandon()
