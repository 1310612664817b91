"""Layer-wise adaptive rate control: each tensor's step is bounded by a share of its norm."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Callable, ClassVar

import torch
from torch import Tensor

from apex._multi_tensor.shards import Shards, has_dtensor
from apex._multi_tensor.spanning import local_norms, spanned
from apex._ops import operator
from apex._optimizer_wrapper import OptimizerWrapper
from apex.optimizers._batches import Group
from apex.optimizers._settings import check_whole_tensors

_l2norm = operator("l2norm")


class LARC(OptimizerWrapper):
    """Rescales each gradient, weight decay included, then lets `optimizer` step without decay."""

    _wrapped_name = "optim"
    optim: torch.optim.Optimizer
    # `apex.parallel.LARC` is spelt both as this class and as the module that holds it.
    LARC: ClassVar[type]

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        trust_coefficient: float = 0.02,
        clip: bool = True,
        eps: float = 1e-8,
    ) -> None:
        if not (trust_coefficient > 0 and eps >= 0):
            raise ValueError(
                "LARC needs trust_coefficient > 0 and eps >= 0, "
                f"but was given {trust_coefficient} and {eps}."
            )
        super().__init__(optimizer)
        for group in self.param_groups:
            check_whole_tensors("LARC", group["params"])
        self.trust_coefficient = trust_coefficient
        self.clip = clip
        self.eps = eps

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optim.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: Group) -> None:
        self.optim.add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        decays = [(group, group.get("weight_decay", 0)) for group in self.param_groups]
        decaying = [(group, decay) for group, decay in decays if decay]

        def evaluate() -> Any:
            loss = closure() if closure else None
            self._adapt(decays)
            return loss

        for group, _ in decaying:
            group["weight_decay"] = 0.0
        try:
            if closure is not None:
                return self.optim.step(evaluate)
            evaluate()
            return self.optim.step()
        finally:
            for group, decay in decaying:
                group["weight_decay"] = decay

    @torch.no_grad()
    def _adapt(self, decays: list[tuple[Group, float]]) -> None:
        batches = []
        for group, decay in decays:
            by_device = defaultdict(list)
            for param in group["params"]:
                if param.grad is None:
                    continue
                if decay and param.grad.is_sparse:
                    raise RuntimeError(
                        "LARC cannot add weight decay to a sparse gradient. "
                        "Put that parameter in a group with weight_decay=0."
                    )
                by_device[param.device].append(param)
            # The optimizer will negate the gradient, and must not negate the decay with it.
            decay = -decay if group.get("maximize") else decay
            batches += [(_gradients(each), each, group["lr"], decay) for each in by_device.values()]
        if any(has_dtensor(params) for _, params, _, _ in batches):
            self._rescale_shards(batches)
            return
        for grads, params, lr, decay in batches:
            flag = torch.zeros(1, dtype=torch.int32, device=params[0].device)
            self._rescale(grads, params, _l2norm(flag, params + grads, True)[1], lr, decay)

    @torch._disable_dynamo
    def _rescale_shards(self, batches: list[Any]) -> None:
        shards = Shards("LARC")
        found = [shards.add("wr", batch[:2]) for batch in batches]
        shards.fetch()
        norms = local_norms([t for (grads, params), _ in found for t in params + grads])
        norms = spanned(norms, [spread for _, spreads in found for spread in spreads * 2]).float()
        parts = norms.split([2 * len(spreads) for _, spreads in found])
        for ((grads, params), _), part, (_, _, lr, decay) in zip(found, parts, batches):
            self._rescale(grads, params, part.to(params[0].device), lr, decay)
        shards.write_back()

    def _rescale(
        self,
        grads: list[Tensor],
        params: list[Tensor],
        norms: Tensor,
        lr: float | Tensor,
        decay: float,
    ) -> None:
        param_norms, grad_norms = norms.chunk(2)
        bounds = grad_norms + abs(decay) * param_norms + self.eps
        rates = self.trust_coefficient * param_norms / bounds
        if self.clip:
            if isinstance(lr, Tensor):
                lr = lr.to(rates.device) if lr.is_cuda else float(lr)
            rates = (rates / lr).clamp(max=1)
        # If either norm is zero the gradient stays as it is. A zero parameter adds no decay, and
        # a rate of zero takes the decay out of a zero gradient again.
        rates = rates.masked_fill(grad_norms == 0, 0).masked_fill(param_norms == 0, 1)

        if decay:
            torch._foreach_add_(grads, params, alpha=float(decay))
        for grad, rate in zip(grads, rates.split(1)):
            # A rate without dimensions would first be rounded to a 16-bit gradient's dtype.
            grad.mul_(rate if grad.dim() else rate[0])


def _gradients(params: list[Tensor]) -> list[Tensor]:
    for param in params:
        if param.grad.is_sparse:
            param.grad = param.grad.coalesce()
    return [p.grad.values() if p.grad.is_sparse else p.grad for p in params]


LARC.LARC = LARC
