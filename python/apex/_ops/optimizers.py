"""The steps of Adam, SGD, LARS, Adagrad and NovoGrad."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from apex import _abi
from apex._ops._lists import Lists, Tensors, if_given
from apex._ops._registry import define
from apex._ops._settings import is_decoupled, moments, step_count


@define(
    "(Tensor[] g, Tensor(a!)[] p, Tensor(b!)[] m, Tensor(c!)[] v, float lr, float beta1,"
    " float beta2, float eps, SymInt step, int decay_mode, bool bias_correction,"
    " float weight_decay) -> ()"
)
def adam(
    g: Tensors,
    p: Tensors,
    m: Tensors,
    v: Tensors,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    mode: int,
    corrected: bool,
    decay: float,
) -> None:
    lists = Lists("multi_tensor_adam", "rwww", g, p, m, v)
    settings = moments(lists.op, beta1, beta2, eps, mode, corrected, decay)
    lists.apply("apex_adam", settings, lr, step_count(lists, step, corrected))


@define(
    "(Tensor flag, Tensor(a!)[] g, Tensor(b!)[] p, Tensor(c!)[] m, Tensor(d!)[] v,"
    " Tensor(e!)[] masters, Tensor lr, float beta1, float beta2, float eps, Tensor step,"
    " int decay_mode, bool bias_correction, float weight_decay, Tensor inv_scale) -> ()"
)
def adam_capturable(
    flag: Tensor,
    g: Tensors,
    p: Tensors,
    m: Tensors,
    v: Tensors,
    masters: Tensors,
    lr: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    step: Tensor,
    mode: int,
    corrected: bool,
    decay: float,
    inv_scale: Tensor,
) -> None:
    op = "multi_tensor_adam_capturable" + ("_master" if masters else "")
    lists = Lists(op, "wwwww", g, p, m, v, *if_given(masters), beside=flag)
    state = _abi.StepState(
        lists.scalar("lr", lr),
        lists.scalar("step", step, torch.int32),
        lists.scalar("inv_scale", inv_scale),
        lists.flag(flag),
    )
    settings = moments(op, beta1, beta2, eps, mode, corrected, decay)
    lists.apply("apex_adam_capturable", settings, state)


@define(
    "(Tensor flag, Tensor(a!)[] g, Tensor(b!)[] p, Tensor(c!)[] m, Tensor(d!)[] v,"
    " Tensor(e!)[] masters, Tensor lr, float beta1, float beta2, float eps, Tensor steps,"
    " bool decoupled, bool bias_correction, float weight_decay, Tensor inv_scale) -> ()"
)
def adam_step(
    flag: Tensor,
    g: Tensors,
    p: Tensors,
    m: Tensors,
    v: Tensors,
    masters: Tensors,
    lr: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    steps: Tensor,
    decoupled: bool,
    corrected: bool,
    decay: float,
    inv_scale: Tensor,
) -> None:
    given = (g, masters, m, v, p) if masters else (g, p, m, v)
    lists = Lists("FusedAdam", "wwwww", *given, beside=flag)
    state = _abi.StepState(
        lists.scalar("lr", lr),
        lists.for_each_slot("steps", steps, dtype=torch.int32),
        lists.scalar("inv_scale", inv_scale),
        lists.flag(flag),
    )
    settings = moments(lists.op, beta1, beta2, eps, decoupled, corrected, decay)
    lists.apply("apex_adam_step", settings, state)


@define(
    "(Tensor[] g, Tensor(a!)[] p, Tensor(b!)[] m, Tensor(c!)[] v, Tensor(d!)[] rests, float lr,"
    " Tensor? device_lr, SymInt step, Tensor? steps, Tensor? flag, Tensor? inv_scale, float beta1,"
    " float beta2, float eps, bool decoupled, bool bias_correction, float weight_decay,"
    " bool stochastic, int seed, int[] offsets) -> ()"
)
def lean_adam(
    g: Tensors,
    p: Tensors,
    m: Tensors,
    v: Tensors,
    rests: Tensors,
    lr: float,
    device_lr: Tensor | None,
    step: int,
    steps: Tensor | None,
    flag: Tensor | None,
    inv_scale: Tensor | None,
    beta1: float,
    beta2: float,
    eps: float,
    decoupled: bool,
    corrected: bool,
    decay: float,
    stochastic: bool,
    seed: int,
    offsets: Sequence[int],
) -> None:
    """`rests` are fp32 masters or int16 remainders. They and the shards' `offsets` may be empty."""
    if odd := {rest.dtype for rest in rests} - {torch.float32, torch.int16}:
        raise RuntimeError(
            f"FusedAdam: a master or remainder is {odd.pop()}. "
            "Keep masters in float32, and remainders in int16."
        )
    rests = [rest.view(torch.bfloat16) if rest.dtype is torch.int16 else rest for rest in rests]
    lists = Lists("FusedAdam", "rwwww", g, p, m, v, *if_given(rests), beside=flag)
    if len(offsets) not in (0, lists.slots):
        raise RuntimeError(
            f"FusedAdam: there are {len(offsets)} offsets for {lists.slots} tensors. "
            "Pass one for each, or none."
        )
    table = array("q", offsets)
    settings = _abi.LeanAdam(
        moments(lists.op, beta1, beta2, eps, decoupled, corrected, decay),
        lists.number("lr", lr, device_lr),
        lists.number("inv_scale", 1.0, inv_scale),
        step_count(lists, step, corrected),
        None if steps is None else lists.for_each_slot("steps", steps, dtype=torch.int32),
        None if flag is None else lists.flag(flag),
        *(seed, table.buffer_info()[0] if table else None, stochastic),
    )
    lists.apply("apex_lean_adam", settings)


@define(
    "(Tensor[] g, Tensor(a!)[] p, Tensor(b!)[] m, Tensor(c!)[] v, Tensor(d!)[] copies, float lr,"
    " float beta1, float beta2, float eps, float grad_scale, Tensor? device_scale, SymInt step,"
    " bool eps_inside_sqrt, bool bias_correction, float weight_decay) -> ()"
)
def legacy_adam(
    g: Tensors,
    p: Tensors,
    m: Tensors,
    v: Tensors,
    copies: Tensors,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    grad_scale: float,
    device_scale: Tensor | None,
    step: int,
    eps_inside_sqrt: bool,
    corrected: bool,
    decay: float,
) -> None:
    lists = Lists("legacy_adam", "rwwww", g, p, m, v, *if_given(copies))
    moments(lists.op, beta1, beta2, eps, 1, corrected, decay)  # Checks the betas.
    if device_scale is None and grad_scale == 0:
        raise RuntimeError(
            "legacy_adam: the gradients' scale is 0. Pass the loss scale, or 1 if there is none."
        )
    count = step_count(lists, step, corrected)
    if corrected:
        lr *= math.sqrt(1 - beta2**count) / (1 - beta1**count)
    scale = lists.number("grad_scale", grad_scale, device_scale)
    settings = _abi.LegacyAdam(lr, beta1, beta2, eps, decay, scale, eps_inside_sqrt, bool(copies))
    # Absent copies are idle. The gradients stand in, since theirs is the dtype that is tuned for.
    lists.apply("apex_legacy_adam", settings, lists=(0, 1, 2, 3, 4 if copies else 0))
    lists.write_back()


@define(
    "(Tensor flag, Tensor[] g, Tensor(a!)[] p, Tensor(b!)[] buffers, Tensor(c!)[] copies,"
    " float weight_decay, float momentum, float dampening, float lr, bool nesterov,"
    " bool first_run, bool decay_after_momentum, float scale, Tensor? device_scale) -> ()"
)
def sgd(
    flag: Tensor,
    g: Tensors,
    p: Tensors,
    buffers: Tensors,
    copies: Tensors,
    decay: float,
    momentum: float,
    dampening: float,
    lr: float,
    nesterov: bool,
    first_run: bool,
    decay_after_momentum: bool,
    scale: float,
    device_scale: Tensor | None,
) -> None:
    lists = Lists("multi_tensor_sgd", "rwww", g, p, buffers, *if_given(copies), beside=flag)
    step = _abi.Momentum(lr, momentum, decay, nesterov, lists.flag(flag))
    factor = lists.number("scale", scale, device_scale)
    lists.apply("apex_sgd", _abi.Sgd(step, dampening, factor, first_run, decay_after_momentum))


@define(
    "(Tensor flag, Tensor[] g, Tensor(a!)[] p, Tensor(b!)[] buffers, Tensor(c!)[] copies,"
    " Tensor grad_norms, Tensor param_norms, float lr, float trust, float eps,"
    " float weight_decay, float momentum, float dampening, bool nesterov, bool first_run,"
    " bool decay_after_momentum, float scale, Tensor? device_scale, bool is_skipped) -> ()"
)
def lars(
    flag: Tensor,
    g: Tensors,
    p: Tensors,
    buffers: Tensors,
    copies: Tensors,
    grad_norms: Tensor,
    param_norms: Tensor,
    lr: float,
    trust: float,
    eps: float,
    decay: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    first_run: bool,
    decay_after_momentum: bool,
    scale: float,
    device_scale: Tensor | None,
    is_skipped: bool,
) -> None:
    lists = Lists("multi_tensor_lars", "rwww", g, p, buffers, *if_given(copies), beside=flag)
    step = _abi.Momentum(lr, momentum, decay, nesterov, lists.flag(flag))
    factor = lists.number("scale", scale, device_scale)
    settings = _abi.LarsStep(
        _abi.Sgd(step, dampening, factor, first_run, decay_after_momentum),
        lists.for_each_slot("grad_norms", grad_norms),
        lists.for_each_slot("param_norms", param_norms),
        *(trust, eps, not is_skipped),
    )
    lists.apply("apex_lars_step", settings)


@define(
    "(Tensor[] g, Tensor(a!)[] p, Tensor(b!)[] sums, float lr, float eps, int decay_mode,"
    " float weight_decay) -> ()"
)
def adagrad(
    g: Tensors, p: Tensors, sums: Tensors, lr: float, eps: float, mode: int, decay: float
) -> None:
    lists = Lists("multi_tensor_adagrad", "rww", g, p, sums)
    lists.apply("apex_adagrad", _abi.Adagrad(lr, eps, decay, is_decoupled(lists.op, mode)))


@define(
    "(Tensor(a!) flag, Tensor[] g, Tensor(b!)[] p, Tensor(c!)[] m, Tensor(d!) norms, float lr,"
    " float beta1, float beta2, float eps, SymInt step, bool bias_correction,"
    " float weight_decay, bool grad_averaging, int decay_mode, int norm_type,"
    " bool advances=True) -> ()"
)
def novograd(
    flag: Tensor,
    g: Tensors,
    p: Tensors,
    m: Tensors,
    norms: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    corrected: bool,
    decay: float,
    grad_averaging: bool,
    mode: int,
    norm_type: int,
    advances: bool = True,
) -> None:
    """Without `advances`, the caller has moved the running norms."""
    if norm_type not in (0, 2):
        raise RuntimeError(
            f"multi_tensor_novograd: norm_type is {norm_type}. "
            "Use 2 for the L2 norm, or 0 for the largest magnitude."
        )
    lists = Lists("multi_tensor_novograd", "rww", g, p, m, beside=flag)
    address = lists.for_each_slot("norms", norms, written=True)
    running = _abi.RunningNorms(address, beta2, norm_type == 0, lists.flag(flag))
    settings = _abi.NovoGrad(
        moments(lists.op, beta1, beta2, eps, mode, corrected, decay),
        *(grad_averaging, lr, step_count(lists, step, corrected), address),
    )
    if advances:
        lists.apply("apex_running_norms", running, lists=(0,))
    lists.apply("apex_novograd", settings)
