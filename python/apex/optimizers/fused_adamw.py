from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from apex.optimizers._settings import refuse_amsgrad
from apex.optimizers.fused_adam import FusedAdam


class FusedAdamW(FusedAdam):
    """`FusedAdam` with the signature and the defaults of `torch.optim.AdamW`.

    `foreach` and `fused` have no effect: a step always takes few kernel launches. The arguments
    after them are those of `FusedAdam`.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        store_param_remainders: bool = False,
        stochastic_rounding: bool = False,
        rounding_seed: int = 0,
        clip_grad_norm: float | None = None,
    ) -> None:
        refuse_amsgrad(amsgrad, "FusedAdamW")
        if differentiable:
            raise RuntimeError(
                "Autograd cannot follow a step of FusedAdamW. "
                "Use torch.optim.AdamW for differentiable=True."
            )
        self._maximize = maximize
        super().__init__(
            params,
            lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            capturable=capturable,
            exp_avg_dtype=exp_avg_dtype,
            exp_avg_sq_dtype=exp_avg_sq_dtype,
            store_param_remainders=store_param_remainders,
            stochastic_rounding=stochastic_rounding,
            rounding_seed=rounding_seed,
            clip_grad_norm=clip_grad_norm,
        )
