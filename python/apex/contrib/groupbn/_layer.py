"""A batch norm over a group of consecutive ranks, with the add and the ReLU in its kernels."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from apex._compat import is_compiling, outside_old_graphs
from apex._ops import channels
from apex._ops._tensors import Operands
from apex.parallel import _batch_norm, create_syncbn_process_group
from apex.parallel._groups import ProcessGroup, require_distributed

# By default group and size. All layers share them, since each costs NCCL a communicator.
_groups: weakref.WeakKeyDictionary[ProcessGroup, dict[int, ProcessGroup]]
_groups = weakref.WeakKeyDictionary()


def group_of(size: int) -> ProcessGroup:
    """Return this rank's group, or None for one alone. All ranks first ask for a size together."""
    if size == 1:
        return None
    require_distributed(f"A batch norm over {size} ranks")
    if size == dist.get_world_size():
        return dist.group.WORLD
    made = _groups.setdefault(dist.group.WORLD, {})
    if size not in made:
        made[size] = create_syncbn_process_group(size)
    return made[size]


class _Normalize(torch.autograd.Function):
    """`count` is None if the statistics are not the batch's, and so have no gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        z: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        invstd: Tensor,
        count: Tensor | None,
        group: ProcessGroup,
        relu: bool,
    ) -> Tensor:
        y = _batch_norm.normalized(x, mean, invstd, weight, bias, z, relu)
        ctx.group = group
        ctx.save_for_backward(x, y if relu else None, weight, mean, invstd, count)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not is_compiling():
            raise RuntimeError(
                "A group batch norm has no second derivative. "
                "Use torch.nn.BatchNorm2d where create_graph=True is needed."
            )
        x, y, weight, mean, invstd, count = ctx.saved_tensors
        dy = channels.arranged(dy, x)
        sums, *gated = channels.gated(dy, y, x, mean, copies=0 if y is None else 1)
        g, dx, ranks = gated[0] if gated else dy, None, 1
        if ctx.group is not None:
            sums, ranks = _batch_norm.summed(sums, ctx.group), dist.get_world_size(ctx.group)
        if ctx.needs_input_grad[0] and count is None:
            dx = channels.affine(g, None, invstd * weight, None)
        elif ctx.needs_input_grad[0]:
            dx = _batch_norm.input_gradient(g, x, mean, invstd, weight, sums / count)
        dbias, moment = (sums if ranks == 1 else sums / ranks).unbind()
        dz = g if ctx.needs_input_grad[1] else None
        return dx, dz, moment * invstd, dbias, None, None, None, None, None


class GroupedBatchNorm(_BatchNorm):
    """The parameters' gradients are the group's mean, the same on each of its ranks."""

    minibatch_mean: Tensor | None = None
    minibatch_riv: Tensor | None = None

    def _join(self, name: str, size: int) -> None:
        if size > 1:
            require_distributed(f"{type(self).__name__} with {name}={size}")
        if size < 1 or (size > 1 and dist.get_world_size() % size):
            raise ValueError(f"{name} must divide the number of ranks, and {size} does not.")
        group_of(size)

    def _check(self, x: Tensor, z: Tensor | None, axes: str) -> None:
        name = type(self).__name__
        operands = Operands(name, "the input", x)
        if x.dim() != 4 or x.shape[axes.index("C")] != self.num_features:
            raise ValueError(
                f"{name} needs an input of shape [{', '.join(axes)}] with C = {self.num_features}, "
                f"not {list(x.shape)}."
            )
        if z is not None:
            operands.floating("z", z, x.shape)
        for tensor in (self.weight, self.running_mean):
            if tensor is not None:
                operands.present("the layer", tensor)

    @outside_old_graphs
    def _normalize(self, x: Tensor, z: Tensor | None, relu: bool, size: int) -> Tensor:
        """The channel is axis 1."""
        x, wide = channels.arranged(x, x), _batch_norm.wide_dtype(x)
        ones = self.weight is None
        weight = x.new_ones(self.num_features, dtype=wide) if ones else self.weight.to(wide)
        bias = torch.zeros_like(weight) if self.bias is None else self.bias.to(wide)
        if not self.training and self.running_mean is not None:
            # A later step of training must not change what is saved for this one's backward.
            mean, var = self.running_mean.to(wide, copy=True), self.running_var.to(wide)
            invstd = torch.rsqrt(var + self.eps)
            return _Normalize.apply(x, z, weight, bias, mean, invstd, None, None, relu)

        group = group_of(size)
        if group is not None:
            count, mean, var = _batch_norm.statistics(x, group)
        elif x.numel() > self.num_features:
            mean, var = _batch_norm.local_statistics(x.detach())
            count = mean.new_full([], x.numel() // self.num_features)
        else:
            raise ValueError(
                f"{type(self).__name__} needs more than one value per channel to take statistics. "
                "Use a larger batch, or call eval()."
            )
        if self.training and self.track_running_stats and self.running_mean is not None:
            self._track(count, mean, var, is_enough=group is None)
        invstd = torch.rsqrt(var + self.eps)
        self.minibatch_mean, self.minibatch_riv = mean, invstd
        count = count if group is None else count.clamp(min=1)
        return _Normalize.apply(x, z, weight, bias, mean, invstd, count, group, relu)

    def _track(self, count: Tensor, mean: Tensor, var: Tensor, is_enough: bool) -> None:
        self.num_batches_tracked.add_(1)
        rate = self.momentum
        if rate is None:
            rate = self.num_batches_tracked.to(mean.dtype).reciprocal()
        var = var * (count / (count - 1))
        for running, batch, least in ((self.running_mean, mean, 1), (self.running_var, var, 2)):
            # Too few values give no estimate, and leave the running one as it is.
            batch = batch if is_enough else torch.where(count >= least, batch, running)
            if running.dtype == batch.dtype:
                running.lerp_(batch, rate)
            else:
                running.copy_(torch.lerp(running.to(batch.dtype), batch, rate))
