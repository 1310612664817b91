from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import repeat
from typing import Any, Callable

import torch
from torch import Tensor

from apex import _multi_tensor
from apex.multi_tensor_apply import multi_tensor_applier
from apex.optimizers._base import FusedOptimizer, Group, fp32_copy
from apex.optimizers._scaling import LossScaling


def _on_device(value: float | Tensor, shape: list[int], dtype: torch.dtype, group: Group) -> Tensor:
    """Return a group's setting as a tensor beside its parameters; the same one if it is that."""
    device = group["params"][0].device if group["params"] else "cpu"
    if not isinstance(value, Tensor):
        return torch.full(shape, value, dtype=dtype, device=device)
    return (value if list(value.shape) == shape else value.reshape(shape)).to(device, dtype)


class FusedAdam(FusedOptimizer):
    """Adam, or with `adam_w_mode` AdamW, in a few kernel launches for all parameters.

    The moments are fp32, and the step count belongs to the parameter group. `capturable` keeps
    `lr` and `step` on the device, so that a CUDA graph can hold the step and GradScaler need not
    wait for it. `master_weights` then adds an fp32 copy of each parameter to accumulate in.
    """

    _fp32_state = ("exp_avg", "exp_avg_sq")
    _attributes = (
        *FusedOptimizer._attributes,
        "adam_w_mode",
        "capturable",
        "master_weights",
        "param_groups_master",
        "_step_supports_amp_scaling",
    )
    # Whether the masters were compared with the parameters since either was last loaded.
    _masters_checked = False

    multi_tensor_adam = staticmethod(_multi_tensor.multi_tensor_adam)
    multi_tensor_adam_capturable = staticmethod(_multi_tensor.multi_tensor_adam_capturable)
    multi_tensor_adam_capturable_master = staticmethod(
        _multi_tensor.multi_tensor_adam_capturable_master
    )

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam has no AMSGrad variant. Use torch.optim.Adam for it.")
        if master_weights and not capturable:
            raise RuntimeError("master_weights=True works only together with capturable=True.")
        self.adam_w_mode = int(bool(adam_w_mode))
        self.capturable = capturable
        self.master_weights = master_weights
        self.param_groups_master: list[Group] = []
        self._step_supports_amp_scaling = capturable
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults, set_grad_none)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        if self.capturable:
            group["lr"] = _on_device(group["lr"], [], torch.float32, group).clone()
        masters = [
            p.detach().to(torch.float32, copy=True) if self.master_weights else None
            for p in group["params"]
        ]
        self.param_groups_master.append({"params": masters})
        self._masters_checked = False

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grads: None = None,
        output_params: None = None,
        scale: None = None,
        grad_norms: None = None,
        grad_scaler: Any = None,
    ) -> Any:
        """Update the parameters that have a gradient, and return the closure's loss."""
        if any(old is not None for old in (grads, output_params, scale, grad_norms)):
            raise RuntimeError(
                "FusedAdam.step() does not take grads, output_params, scale or grad_norms. "
                "Leave the gradients in .grad, and scale the loss with torch.amp.GradScaler."
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        if self.master_weights and not self._masters_checked:
            self._check_masters()
        # Everything is gathered first, so that a refused gradient leaves all groups as they were.
        work = [(g, self._gather(i)) for i, g in enumerate(self.param_groups) if g["params"]]
        if self.capturable:
            scaling = LossScaling(self, grad_scaler)
            for group, batches in work:
                self._step_on_device(group, batches, scaling)
        else:
            for group, batches in work:
                step = group.get("step", 0) + 1
                for lists in batches:
                    settings = self._settings(group, group["lr"], step)
                    multi_tensor_applier(
                        self.multi_tensor_adam, self._dummy_overflow_buf, lists, *settings
                    )
                group["step"] = step
        return loss

    def _settings(self, group: Group, lr: Any, step: Any) -> tuple[Any, ...]:
        mode = self.adam_w_mode, int(group["bias_correction"])
        return lr, *group["betas"], group["eps"], step, *mode, group["weight_decay"]

    def _gather(self, index: int) -> list[list[list[Tensor]]]:
        """Return a group's tensor lists for each device, and create the state that is missing."""
        with_masters = self.master_weights
        masters = self.param_groups_master[index]["params"] if with_masters else repeat(None)
        by_device: dict[int, list[Tensor]] = defaultdict(list)
        for param, master in zip(self.param_groups[index]["params"], masters):
            grad = param.grad
            if grad is None:
                continue
            if grad.is_sparse:
                raise RuntimeError(
                    "FusedAdam does not take sparse gradients. Use torch.optim.SparseAdam for them."
                )
            state = self.state[param]
            if "exp_avg" not in state:
                for key in self._fp32_state:
                    state[key] = torch.zeros_like(param, dtype=torch.float32)
            by_device[param.get_device()] += (
                grad,
                param,
                state["exp_avg"],
                state["exp_avg_sq"],
                master,
            )
        return [
            [flat[i::5] for i in range(5 if with_masters else 4)] for flat in by_device.values()
        ]

    def _step_on_device(
        self, group: Group, batches: list[list[list[Tensor]]], scaling: LossScaling
    ) -> None:
        # A scheduler may have put a float here, and the model may have moved.
        lr = group["lr"] = _on_device(group["lr"], [], torch.float32, group)
        step = group["step"] = _on_device(group.get("step", 0), [1], torch.int32, group)
        skip = scaling.skip(step.device)
        next_step = step + 1 - skip
        plain, master = self.multi_tensor_adam_capturable, self.multi_tensor_adam_capturable_master
        for lists in batches:
            device = lists[0][0].device
            multi_tensor_applier(
                master if self.master_weights else plain,
                skip.to(device),
                lists,
                *self._settings(group, lr.to(device), next_step.to(device)),
                scaling.inv_scale(device),
            )
        step.copy_(next_step)

    def _masters_in_order(self) -> list[Tensor]:
        return [master for group in self.param_groups_master for master in group["params"]]

    @torch.no_grad()
    def _check_masters(self) -> None:
        """Take a parameter's value wherever its master does not round to it.

        The model may have been loaded, initialised or moved after the masters were made.
        """
        for param, master in zip(self._parameters_in_order(), self._masters_in_order()):
            old = master.to(param.device)
            master.data = torch.where(old.to(param.dtype) == param, old, param.float())
        self._masters_checked = True

    def state_dict(self) -> dict[str, Any]:
        """Return torch's `state` and `param_groups`, and any master weights as `master_params`."""
        state_dict = super().state_dict()
        if self.master_weights:
            state_dict["master_params"] = self._masters_in_order()
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of FusedAdam, in any mode, or of torch.optim.Adam or AdamW."""
        for option in ("amsgrad", "maximize"):
            if any(group.get(option) for group in state_dict.get("param_groups", ())):
                raise ValueError(
                    f"The checkpoint was saved with {option}=True, which FusedAdam lacks. "
                    "Resume it with torch.optim.Adam."
                )
        saved = state_dict.get("master_params", ()) if self.master_weights else ()
        masters = [fp32_copy(m, p, "master") for m, p in zip(saved, self._parameters_in_order())]
        super().load_state_dict(state_dict)
        if masters:
            for own, loaded in zip(self._masters_in_order(), masters):
                own.data = loaded
        self._masters_checked = False

    def _adopt_group(self, group: Group) -> None:
        super()._adopt_group(group)
        # torch.optim counts steps for each parameter.
        states = [self.state[p] for p in group["params"] if p in self.state]
        counts = [int(state.pop("step")) for state in states if "step" in state]
        if counts:
            group.setdefault("step", max(counts))
        for key, shape, dtype in (("lr", [], torch.float32), ("step", [1], torch.int32)):
            if key in group and self.capturable:
                group[key] = _on_device(group[key], shape, dtype, group).clone()
            elif isinstance(group.get(key), Tensor):
                group[key] = group[key].item()
