"""LAMB: one pass finds the update and the norms, and a second applies it."""

from __future__ import annotations

from typing import Any, Callable, Optional

import torch
from torch import Tensor

from apex import _abi
from apex._ops._lists import Lists, Tensors, if_given
from apex._ops._registry import define
from apex._ops._settings import moments, step_count

_G, _P, _M, _V, _COPY = range(5)
# Sharded parameters have their norms summed between the passes.
FIRST_PASS, SECOND_PASS, BOTH_PASSES = 1, 2, 3
# Does that in place, for the functions of amp_C. No operator has this argument.
Between = Optional[Callable[[Tensor], None]]


@define(
    "(Tensor? skip, Tensor[] g, Tensor(a!)[] p, Tensor(b!)[] m, Tensor(c!)[] v,"
    " Tensor(d!)[] masters, Tensor(e!) norms, float lr, Tensor? device_lr, SymInt step,"
    " Tensor? steps, float beta1, float beta2, float eps, bool bias_correction,"
    " float weight_decay, bool grad_averaging, bool decoupled, Tensor norm, float max_grad_norm,"
    " Tensor? inv_scale, bool use_nvlamb, int passes) -> ()"
)
def lamb_step(
    skip: Tensor | None,
    g: Tensors,
    p: Tensors,
    m: Tensors,
    v: Tensors,
    masters: Tensors,
    norms: Tensor,
    lr: float,
    device_lr: Tensor | None,
    step: int,
    steps: Tensor | None,
    beta1: float,
    beta2: float,
    eps: float,
    corrected: bool,
    decay: float,
    grad_averaging: bool,
    decoupled: bool,
    norm: Tensor,
    max_grad_norm: float,
    inv_scale: Tensor | None,
    use_nvlamb: bool,
    passes: int,
) -> None:
    """The optimizers' step. Unlike those of amp_C below, it leaves the gradients as they are."""
    given = (g, masters, m, v, p) if masters else (g, p, m, v)
    lists = Lists("LAMB", "rwwww", *given, beside=norms)
    settings = _abi.Lamb(
        moments(lists.op, beta1, beta2, eps, decoupled, corrected, decay),
        *(grad_averaging, use_nvlamb or decay != 0, step_count(lists, step, corrected)),
        None if steps is None else lists.for_each_slot("steps", steps, dtype=torch.int32),
        lists.number("lr", lr, device_lr),
        lists.number("norm", 0, norm),
        _abi.Scalar(max_grad_norm),
        lists.number("inv_scale", 1, inv_scale),
        lists.for_each_slot("param_norms", norms[: lists.slots], written=True),
        lists.for_each_slot("update_norms", norms[lists.slots :], written=True),
        None if skip is None else lists.flag(skip),
    )
    if passes & FIRST_PASS:
        lists.apply("apex_lamb_moments", settings)
    if passes & SECOND_PASS:
        lists.apply("apex_lamb_move", settings, lists=range(_P, lists.count))
        lists.write_back()


def _both_passes(lists: Lists, update: Any, lr: Any, use_nvlamb: bool, between: Between) -> None:
    """The update overwrites the gradient."""
    if lists.is_meta:
        return
    norms = torch.empty(2 * lists.slots, dtype=torch.float32, device=lists.device)
    both = norms.data_ptr(), norms.data_ptr() + 4 * lists.slots
    update.parameter_norms, update.update_norms = both
    lists.apply("apex_lamb_update", update, lists=(_G, _P, _M, _V, _G))
    if between:
        between(norms)
    adapts = use_nvlamb or update.moments.weight_decay != 0
    chosen = (_P, _G, _COPY) if lists.count > _COPY else (_P, _G)
    lists.apply("apex_lamb_apply", _abi.LambApply(lr, *both, adapts, update.skip), lists=chosen)
    lists.write_back()


@define(
    "(Tensor(a!) flag, Tensor(b!)[] g, Tensor(c!)[] p, Tensor(d!)[] m, Tensor(e!)[] v, float lr,"
    " float beta1, float beta2, float eps, SymInt step, bool bias_correction,"
    " float weight_decay, bool grad_averaging, int decay_mode, float norm, Tensor? device_norm,"
    " float max_grad_norm, bool use_nvlamb) -> ()"
)
def lamb(
    flag: Tensor,
    g: Tensors,
    p: Tensors,
    m: Tensors,
    v: Tensors,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    corrected: bool,
    decay: float,
    grad_averaging: bool,
    mode: int,
    norm: float,
    device_norm: Tensor | None,
    max_grad_norm: float,
    use_nvlamb: bool,
    between: Between = None,
) -> None:
    lists = Lists("multi_tensor_lamb", "wwww", g, p, m, v, beside=flag)
    update = _abi.LambUpdate(
        moments(lists.op, beta1, beta2, eps, mode, corrected, decay),
        grad_averaging,
        step_count(lists, step, corrected),
        norm=lists.number("global_grad_norm", norm, device_norm),
        limit=_abi.Scalar(max_grad_norm),
        inv_scale=_abi.Scalar(1),
        flag=lists.flag(flag),
    )
    _both_passes(lists, update, _abi.Scalar(lr), use_nvlamb, between)


@define(
    "(Tensor flag, Tensor(a!)[] g, Tensor(b!)[] p, Tensor(c!)[] m, Tensor(d!)[] v,"
    " Tensor(e!)[] copies, Tensor lr, float beta1, float beta2, float eps, Tensor step,"
    " bool bias_correction, float weight_decay, bool grad_averaging, int decay_mode,"
    " Tensor norm, Tensor max_grad_norm, bool use_nvlamb, Tensor inv_scale) -> ()"
)
def lamb_mp(
    flag: Tensor,
    g: Tensors,
    p: Tensors,
    m: Tensors,
    v: Tensors,
    copies: Tensors,
    lr: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    step: Tensor,
    corrected: bool,
    decay: float,
    grad_averaging: bool,
    mode: int,
    norm: Tensor,
    max_grad_norm: Tensor,
    use_nvlamb: bool,
    inv_scale: Tensor,
    between: Between = None,
) -> None:
    lists = Lists("multi_tensor_lamb_mp", "wwwww", g, p, m, v, *if_given(copies), beside=flag)
    update = _abi.LambUpdate(
        moments(lists.op, beta1, beta2, eps, mode, corrected, decay),
        grad_averaging,
        device_step=lists.scalar("step", step, torch.int32),
        norm=_abi.Scalar(0, lists.scalar("global_grad_norm", norm)),
        limit=_abi.Scalar(0, lists.scalar("max_grad_norm", max_grad_norm)),
        inv_scale=_abi.Scalar(0, lists.scalar("inv_scale", inv_scale)),
        skip=lists.flag(flag),
    )
    _both_passes(lists, update, _abi.Scalar(0, lists.scalar("lr", lr)), use_nvlamb, between)


@define(
    "(Tensor[] g, Tensor[] p, Tensor(a!)[] m, Tensor(b!)[] v, Tensor(c!)[] u, Tensor decays,"
    " SymInt steps_done, float beta1, float beta2, float eps, float norm, Tensor? device_norm,"
    " float max_grad_norm) -> ()"
)
def lamb_stage1(
    g: Tensors,
    p: Tensors,
    m: Tensors,
    v: Tensors,
    u: Tensors,
    decays: Tensor,
    steps_done: int,
    beta1: float,
    beta2: float,
    eps: float,
    norm: float,
    device_norm: Tensor | None,
    max_grad_norm: float,
) -> None:
    op = "multi_tensor_lamb_stage1_cuda"
    if steps_done < 0:
        raise RuntimeError(f"{op}: step is {steps_done}. Count steps from 0.")
    lists = Lists(op, "rrwww", g, p, m, v, u, beside=decays)
    update = _abi.LambUpdate(
        moments(op, beta1, beta2, eps, 1, True, 0),
        True,
        step_count(lists, steps_done + 1, True),
        decays=lists.for_each_slot("per_tensor_decay", decays),
        norm=lists.number("global_grad_norm", norm, device_norm),
        limit=_abi.Scalar(max_grad_norm),
        inv_scale=_abi.Scalar(1),
    )
    lists.apply("apex_lamb_update", update)


@define(
    "(Tensor(a!)[] p, Tensor[] u, Tensor param_norms, Tensor update_norms, float lr,"
    " float weight_decay, bool use_nvlamb) -> ()"
)
def lamb_stage2(
    p: Tensors,
    u: Tensors,
    param_norms: Tensor,
    update_norms: Tensor,
    lr: float,
    decay: float,
    use_nvlamb: bool,
) -> None:
    lists = Lists("multi_tensor_lamb_stage2_cuda", "wr", p, u, beside=param_norms)
    settings = _abi.LambApply(
        _abi.Scalar(lr),
        lists.for_each_slot("param_norms", param_norms),
        lists.for_each_slot("update_norms", update_norms),
        use_nvlamb or decay != 0,
    )
    lists.apply("apex_lamb_apply", settings)
