from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from apex._multi_tensor._arguments import Number
from apex.contrib.optimizers._adam_step import legacy_adam
from apex.contrib.optimizers._explicit import ExplicitOptimizer, PerParameter, check_scale, norms_of
from apex.optimizers._base import Closure, evaluate
from apex.optimizers._batches import Batch, Group, Work
from apex.optimizers._settings import refuse_amsgrad, switch
from apex.optimizers._step import Step


class FusedAdam(ExplicitOptimizer):
    """Apex's first Adam, whose bias correction also scales `eps` and the weight decay.

    A group with a `max_grad_norm` above 0 is clipped to it.
    `use_mt` and `amp_scale_adjustment` have no effect: a step always takes few kernel launches,
    and apex.amp hands it gradients that are unscaled already.
    """

    _state_keys = ("exp_avg", "exp_avg_sq")
    _counts_steps = True

    eps_mode = switch("eps_inside_sqrt", inverted=True)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
        use_mt: bool = False,
        amp_scale_adjustment: float = 1.0,
    ) -> None:
        refuse_amsgrad(amsgrad, "FusedAdam")
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "max_grad_norm": max_grad_norm,
            "eps_inside_sqrt": eps_inside_sqrt,
        }
        super().__init__(params, defaults, set_grad_none=True)

    @torch.no_grad()
    def step(
        self,
        closure: Closure = None,
        grads: PerParameter = None,
        output_params: PerParameter = None,
        scale: Number = 1.0,
        grad_norms: Iterable[Number | None] | None = None,
    ) -> Any:
        """Step on the gradients divided by `scale`, and return the closure's loss.

        `grads` take the place of `.grad`, and `output_params` receive the new parameters.
        `grad_norms` has each group's norm before the division. One that is missing is computed.
        """
        check_scale(scale)
        norms = [None] * len(self.param_groups) if grad_norms is None else list(grad_norms)
        if len(norms) != len(self.param_groups):
            raise ValueError(
                f"grad_norms has {len(norms)} norms, but there are {len(self.param_groups)} "
                "parameter groups. Pass one for each group."
            )
        loss = evaluate(closure)
        self._run(lambda: self._step_given(self._gather_given(grads, output_params), scale, norms))
        return loss

    def _step_given(self, work: Work, scale: Number, norms: list[Any]) -> None:
        missing = {
            index: [grad for batch in batches for grad in batch.lists[0]]
            for index, (group, batches) in enumerate(work)
            if norms[index] is None and batches and group["max_grad_norm"] > 0
        }
        for index, norm in zip(missing, norms_of(list(missing.values()))):
            norms[index] = norm
        divisors = [
            (group, _with_clipping(scale, group["max_grad_norm"], norm) if batches else scale)
            for (group, batches), norm in zip(work, norms)
        ]

        def update(step: Step, group: Group, batch: Batch, count: int) -> None:
            g, p, m, v, *outputs = batch.lists
            divisor = next(divisor for owner, divisor in divisors if owner is group)
            beta1, beta2 = group["betas"]
            settings = group["lr"], beta1, beta2, group["eps"], divisor, count
            options = not group["eps_inside_sqrt"], group["bias_correction"], group["weight_decay"]
            legacy_adam([p, m, v, g, *outputs], *settings, *options)

        self._step([each for each in work if each[0]["params"]], Step(self), update)


def _with_clipping(scale: Number, limit: float, norm: Number) -> Any:
    """Return what unscales a group's gradients and clips them, without waiting for the GPU."""
    if not limit > 0:
        return scale
    if isinstance(norm, Tensor):
        norm = norm.float().reshape(())
    if isinstance(scale, Tensor):
        scale = scale.float().reshape(())
    excess = (norm / scale + 1e-6) / limit
    if isinstance(excess, Tensor):
        return excess.fmax(torch.ones_like(excess)) * scale
    return excess * scale if excess > 1 else scale
