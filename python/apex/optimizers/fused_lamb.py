from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from apex._multi_tensor import lamb, scaling
from apex.optimizers._lamb import Lamb
from apex.optimizers._settings import refuse_amsgrad


class FusedLAMB(Lamb):
    """Adam's direction, scaled for each tensor by its norm over the direction's.

    The gradients are first clipped by their norm over all groups, to `max_grad_norm` unless that is
    0. A group without weight decay takes the plain learning rate, unless `use_nvlamb`.
    """

    _attributes = (*Lamb._attributes, "_default_limit")

    multi_tensor_l2norm = staticmethod(scaling.multi_tensor_l2norm)
    multi_tensor_lamb = staticmethod(lamb.multi_tensor_lamb)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        refuse_amsgrad(amsgrad, "FusedLAMB")
        self._default_limit = max_grad_norm
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
            "adam_w_mode": adam_w_mode,
            "use_nvlamb": use_nvlamb,
        }
        super().__init__(params, defaults, set_grad_none)
