"""Bottlenecks and batch norms as float64 formulas, and how a layer is compared with them."""

import torch
from torch.nn.functional import batch_norm, conv2d

from apex.contrib.groupbn import BatchNorm2d_NHWC

from .support import arithmetic_of, assert_close, exact, random


def full_precision():
    """cuDNN would multiply fp32 with 10 bits."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def assert_near(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert (exact(actual) - expected).norm() <= tolerance * expected.norm()


def randomized(block):
    for name, buffer in block.named_buffers():
        values = torch.randn(buffer.shape, dtype=torch.float64)
        buffer.copy_(values.abs() + 0.5 if name.endswith("var") else values / 2 + 0.5)
    return block


def whole_bottleneck(block, x):
    """Return y, dy, dx and the weights' gradients by name. Activations are [N, C, H, W]."""
    state = {key: exact(value) for key, value in block.state_dict().items()}
    weights = {key: state[key].requires_grad_() for key, _ in block.named_parameters()}

    def stage(x, conv, norm, stride=1, padding=0):
        weight = weights[f"{conv}.weight"]
        x = conv2d(
            x, weight.movedim(3, 1) if block.explicit_nhwc else weight, None, stride, padding
        )
        gain, bias, mean, var = (
            state[f"{norm}.{key}"][:, None, None]
            for key in ("weight", "bias", "running_mean", "running_var")
        )
        return (x - mean) / var.sqrt() * gain + bias

    skip = x = exact(x).requires_grad_()
    if "downsample.0.weight" in state:
        skip = stage(x, "downsample.0", "downsample.1", block.stride)
    y = stage(stage(x, "conv1", "bn1", block.stride).relu(), "conv2", "bn2", padding=1).relu()
    y = (stage(y, "conv3", "bn3") + skip).relu()
    dy = random(y.shape, torch.bfloat16).double()
    dx, *dweights = torch.autograd.grad(y, [x, *weights.values()], dy)
    return y.detach(), dy, dx, dict(zip(weights, dweights))


def run_bottleneck(block, x, dy, run=None):
    """Return y, dx and the weights' gradients by name. Activations are [N, C, H, W]."""
    x = x.detach().requires_grad_()
    run = block if run is None else run
    with full_precision():
        y = run(x.movedim(1, 3).contiguous()).movedim(3, 1) if block.explicit_nhwc else run(x)
        dx, *dweights = torch.autograd.grad(y, [x, *block.parameters()], dy.to(y))
    return y, dx, dict(zip(dict(block.named_parameters()), dweights))


def compare_batch_norm(layer, whole, counts, rank=0, with_z=False, run=None):
    """Give each rank of a group `counts[rank]` samples of [N, C, H, W], and check everything."""
    rows = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    z, dy = (random(whole.shape, whole.dtype, whole.device) for _ in range(2))
    state = {key: exact(value) for key, value in layer.state_dict().items()}
    x64, z64 = exact(whole).requires_grad_(), exact(z).requires_grad_()
    parameters = [state[key].requires_grad_() for key, _ in layer.named_parameters()]
    running = state.get("running_mean"), state.get("running_var")
    from_batch = layer.training or running[0] is None
    rate = layer.momentum or 1 / (state["num_batches_tracked"].item() + 1)
    expected = batch_norm(x64, *running, *(parameters or [None, None]), from_batch, rate, layer.eps)
    expected = expected + z64 if with_z else expected
    expected = expected.relu() if getattr(layer, "fuse_relu", False) else expected
    wanted = torch.autograd.grad(expected, [x64, z64][: 1 + with_z] + parameters, exact(dy))

    inputs = [tensor[rows].clone().requires_grad_() for tensor in (whole, z)[: 1 + with_z]]
    run = layer if run is None else run
    if isinstance(layer, BatchNorm2d_NHWC) and not layer.torch_channels_last:
        y = run(*(tensor.movedim(1, 3).contiguous() for tensor in inputs))
        assert y.is_contiguous()
        y = y.movedim(3, 1)
    else:
        y = run(*inputs)
    gradients = torch.autograd.grad(y, [*inputs, *layer.parameters()], dy[rows])
    assert y.dtype == whole.dtype
    pairs = [(y, expected[rows])]
    pairs += [(a, b[rows]) for a, b in zip(gradients, wanted[: len(inputs)])]
    pairs += [(a, b / len(counts)) for a, b in list(zip(gradients, wanted))[len(inputs) :]]
    if running[0] is not None:
        pairs += zip((layer.running_mean, layer.running_var), running)
        assert layer.num_batches_tracked.item() == state["num_batches_tracked"] + layer.training
    if from_batch:
        var, mean = torch.var_mean(x64, (0, 2, 3), correction=0)
        pairs += [(layer.minibatch_mean, mean), (layer.minibatch_riv, (var + layer.eps).rsqrt())]
    for actual, value in pairs:
        scale = max([10, *value.abs().flatten().tolist()])
        assert_close(actual, value.detach(), arithmetic_of(whole.dtype), scale)


def with_random_parameters(layer, device, dtype):
    layer.to(device, dtype)
    for parameter in layer.parameters():
        parameter.data.copy_(random(parameter.shape, dtype))
    return layer
