"""Each operator's schema, tracing stand-in and autograd registration agree with what it does."""

import importlib
from pathlib import Path

import pytest
import torch

import amp_C
from apex._ops import ops
from apex.normalization.fused_layer_norm import fused_layer_norm

from . import reference
from .support import assert_close, exact, new_flag, random


def arguments_of(name, device):
    # A family's own test module may give them.
    for file in Path(__file__).parent.glob("test_*.py"):
        module = importlib.import_module(f".{file.stem}", __package__)
        if name in getattr(module, "OPERATOR_ARGUMENTS", {}):
            return module.OPERATOR_ARGUMENTS[name](device)

    def tensor(*shape):
        return random(shape, device=device).abs()

    def lists(count):
        return [[tensor(3), tensor(2, 5)] for _ in range(count)]

    flag, x, weight, bias = new_flag(device), tensor(3, 8), tensor(8), tensor(8)
    on_device = tensor(), 0.9, 0.99, 1e-8, flag + 1, 1, True, 0.1, tensor(1)
    layerwise = 0.1, 0.9, 0.99, 1e-8, 1, True, 0.1, True, 1
    if name in ("norm", "mlp"):
        x, weight, bias = (t.requires_grad_() for t in (x, weight, bias))
    layers = [tensor(8, 8).requires_grad_(name == "mlp") for _ in range(2)]
    return {
        "scale": (flag, *lists(2), 2.0, None),
        "l2norm": (flag, *lists(1), True),
        "axpby": (flag, *lists(3), 2.0, None, 0.0, tensor(1), -1),
        "unscale_l2norm": (flag, *lists(1), tensor(1), False),
        "l2norm_scale": (flag, *lists(2), 2.0, None, True),
        "update_scale_hysteresis": (tensor(1), flag, flag + 2, tensor(1), 2.0, 0.5, 10, 2),
        "sgd": (flag, *lists(3), [], 0.1, 0.9, 0.0, 0.1, False, False, False, 1.0, None),
        "lars": (
            flag,
            *lists(4),
            tensor(2),
            tensor(2),
            *(0.1, 0.1, 0.0, 0.1, 0.9, 0.1),
            *(False, False, False, 1.0, None, False),
        ),
        "adam_step": (flag, *lists(5), *on_device[:4], flag.new_ones(2), True, *on_device[6:]),
        "lamb_step": (
            *(flag, *lists(5), tensor(4), 0.1, None, 1, flag.new_ones(2)),
            *(*layerwise[1:4], True, 0.1, True, True, tensor(1), 1.0, None, False, 3),
        ),
        "reconcile_masters": (*lists(2), flag.new_zeros(2)),
        "publish_masters": (*lists(2), flag.new_zeros(2)),
        "adagrad": (*lists(3), 0.1, 1e-8, 0, 0.1),
        "novograd": (flag, *lists(3), tensor(2), *layerwise, 2),
        "lamb": (flag, *lists(4), *layerwise, 0.0, tensor(1), 1.0, False),
        "lamb_mp": (
            flag,
            *lists(5),
            *on_device[:5],
            *layerwise[5:],
            tensor(1),
            tensor(1),
            False,
            tensor(1),
        ),
        "lamb_stage1": (*lists(5), tensor(2), 0, 0.9, 0.99, 1e-8, 2.0, None, 1.0),
        "lamb_stage2": (*lists(2), tensor(2), tensor(2), 0.1, 0.1, False),
        "adam": (*lists(4), 0.1, 0.9, 0.99, 1e-8, 1, 1, True, 0.1),
        "adam_capturable": (flag, *lists(5), *on_device),
        "norm": (x, [8], weight, bias, 1e-5, False, None, False),
        "norm_forward": (x, [8], weight, None, 1e-5, True, None),
        "norm_backward": (
            *(tensor(3, 8), tensor(3), tensor(3), x, [8], weight, bias),
            *(1e-5, False, False, True),
        ),
        "mlp": (x, layers, [weight, bias], 1),
        "mlp_forward": (tensor(2, 3, 8), layers, [], 2),
        "mlp_backward": (tensor(3, 8), x, layers, [tensor(3, 8)], 0, [True, False] * 2 + [True]),
        "dense_gelu": (x, layers[0], [bias]),
    }[name]


NAMES = sorted(n[6:] for n in torch._C._dispatch_get_all_op_names() if n.startswith("apex::"))


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(device, name):
    results = torch.library.opcheck(getattr(ops, name).default, arguments_of(name, device))
    assert set(results.values()) == {"SUCCESS"}


def test_clipping_compiles_into_one_graph(device):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def halve(flag, tensors):
        amp_C.multi_tensor_scale(1, flag, [tensors, tensors], 0.5)
        return amp_C.multi_tensor_l2norm(1, flag, [tensors], False)[0]

    tensors = [torch.tensor([6.0], device=device), torch.tensor([8.0], device=device)]
    assert halve(new_flag(device), tensors).item() == 5
    assert [tensor.item() for tensor in tensors] == [3, 4]


def test_one_compiled_norm_serves_every_shape(device):
    torch.compiler.reset()
    norm = torch.compile(
        lambda x: fused_layer_norm(x, x.shape[-1:]),
        backend="aot_eager",
        fullgraph=True,
        dynamic=True,
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in ((3, 8), (5, 12)):
            x = random(shape, device=device)
            assert_close(norm(x), reference.norm(exact(x), 1, None, None, 1e-6, False))
