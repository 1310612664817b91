"""The groups, the tensor-parallel pieces and the loss scaler, each by itself."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from apex._compat import torch_is_before
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.optimizers import FusedAdam
from apex.transformer import amp, parallel_state, utils
from apex.transformer import tensor_parallel as tp
from apex.transformer.pipeline_parallel.utils import average_losses_across_data_parallel_group

from .model_parallel_support import layout, own, part_for, same


def check_groups(device, rank, size):
    with pytest.raises(AssertionError, match="Unknown backend"):
        parallel_state.initialize_model_parallel(default_backend="mail")
    with pytest.raises(AssertionError, match="more than 2"):
        parallel_state.initialize_model_parallel(1, 2, 2)
    if size < 4:
        return
    with pytest.raises(RuntimeError, match="product divides 4"):
        parallel_state.initialize_model_parallel(3)
    with layout(1, 2, use_fp8_=True):
        p, d = divmod(rank, 2)
        assert parallel_state.get_rank_info() == (d, 0, p, None)
        assert parallel_state.get_data_parallel_src_rank() == 2 * p
        assert parallel_state.get_pipeline_model_parallel_next_rank() == (rank + 2) % 4
        members = dist.get_process_group_ranks
        assert members(parallel_state.get_model_parallel_group()) == [d, 2 + d]
        assert members(parallel_state.get_amax_reduction_group()) == [2 * p, 2 * p + 1]
        mean = average_losses_across_data_parallel_group([torch.tensor(rank * 1.0, device=device)])
        assert mean.tolist() == [2 * p + 0.5]
        if p:
            with pytest.raises(AssertionError, match="is_rank_in_position_embedding_group"):
                parallel_state.get_position_embedding_group()
        with pytest.raises(AssertionError, match="already exist"):
            parallel_state.initialize_model_parallel()


def linears(device):
    for kind, options in [
        (tp.ColumnParallelLinear, {}),
        (tp.ColumnParallelLinear, {"no_async_tensor_model_parallel_allreduce": True}),
        (tp.ColumnParallelLinear, {"gradient_accumulation_fusion": True}),
        (tp.RowParallelLinear, {}),
    ]:
        options.update(use_cpu_initialization=True, keep_master_weight_for_test=True)
        layer = copy.deepcopy(kind(8, 12, params_dtype=torch.float64, **options)).to(device)
        whole = [torch.randn(5, 8), layer.master_weight, torch.randn(12)]
        x, dy = whole[0].to(device, copy=True).requires_grad_(), torch.randn(5, 12)
        layer.bias.data.copy_(part_for(layer.bias, whole[2]))
        expected = F.linear(*(tensor.requires_grad_() for tensor in whole))
        expected.backward(dy)
        if fused := layer.gradient_accumulation_fusion:
            with pytest.raises(RuntimeError, match="main_grad"):
                layer(x)[0].sum().backward()
            layer.weight.main_grad = torch.ones_like(layer.weight)
        # The residual's gradient is the very tensor that the layer gets.
        y, residual = layer(x)[0], torch.zeros(5, 12, device=device, requires_grad=True)
        (y + residual).backward(dy.to(device, copy=True))
        same(y, expected)
        same(residual.grad, dy)
        same(x.grad, whole[0].grad)
        same(layer.bias.grad, part_for(layer.bias, whole[2].grad))
        assert (layer.weight.grad is None) == fused
        dw = layer.weight.main_grad - 1 if fused else layer.weight.grad
        same(dw, part_for(layer.weight, whole[1].grad))
    layer = tp.ColumnParallelLinear(
        2, 12, stride=3, use_cpu_initialization=True, keep_master_weight_for_test=True
    )
    same(layer.weight, own(layer.master_weight.view(3, 4, 2), 1).flatten(0, 1))


def fusion_under_autocast(device):
    x, weight = (torch.randn(n, 8).bfloat16().float().to(device) for n in (6, 4))
    weight.requires_grad_().main_grad = torch.zeros_like(weight)
    with torch.autocast(device, torch.bfloat16):
        y = tp.layers.linear_with_grad_accumulation_and_async_allreduce(
            x, weight, None, True, False, False
        )
    y.backward(dy := torch.randn(6, 4).bfloat16().to(device))
    assert y.dtype == torch.bfloat16 and weight.grad is None
    same(weight.main_grad, dy.double().t() @ x.double(), 1e-5)


def cross_entropy(device):
    for dtype, smoothing, tolerance in [(torch.float64, 0.2, 1e-10), (torch.float16, 0, 2e-3)]:
        whole = (torch.randn(3, 5, 8) * 4).to(dtype).double().requires_grad_()
        target, dy = torch.randint(8, (3, 5)), torch.randn(3, 5).to(dtype)
        expected = F.cross_entropy(
            whole.mT, target, reduction="none", label_smoothing=smoothing * 8 / 7
        )
        expected.backward(dy.double())
        logits = own(whole.detach(), -1).to(device, dtype, copy=True).requires_grad_()
        loss = tp.vocab_parallel_cross_entropy(logits, target.to(device), smoothing)
        loss.backward(dy.to(device))
        assert loss.dtype == dtype
        same(loss, expected, tolerance)
        same(logits, own(whole, -1))
        same(logits.grad, own(whole.grad, -1), tolerance)


def gathers(device, rank, size):
    whole, dys = torch.randn(2 * size, 3), torch.randn(size, 2 * size, 3)
    for summed in (True, False):
        x = own(whole, 0).to(device, copy=True).requires_grad_()
        y = tp.mappings.gather_from_sequence_parallel_region(x, to_model_parallel=summed)
        y.backward(dys[rank].to(device, copy=True))
        same(y, whole)
        same(x.grad, own(dys.sum(0) if summed else dys[rank], 0))
    part = utils.split_tensor_into_1d_equal_chunks(whole.to(device))
    same(utils.gather_split_1d_tensor(part), whole.flatten())


def broadcasts(device, rank):
    data = {"text": torch.randint(9, (2, 3)), "none": torch.ones(0, 2).long()}
    data["one"] = torch.tensor(7)
    got = tp.broadcast_data(list(data), None if rank else data, torch.int64)
    assert all(got[key].device.type == device and got[key].cpu().equal(data[key]) for key in data)
    with pytest.raises(AssertionError, match="See its error" if rank else "Cast it"):
        tp.broadcast_data(["text"], None if rank else data, torch.int32)


def random_numbers(device, rank):
    def draw(seed):
        return torch.rand(6, device=device, generator=torch.Generator(device).manual_seed(seed))

    def noisy(x):
        with tp.get_cuda_rng_tracker().fork():
            x = x * torch.rand_like(x)
        return x * torch.rand_like(x) * weight

    for wants_gradient in (True, False):
        tp.model_parallel_cuda_manual_seed(11)
        weight = torch.ones(6, device=device, requires_grad=True)
        x = torch.ones(6, device=device, requires_grad=wants_gradient)
        y = tp.checkpoint(noisy, False, x)
        noisy(x)
        states = tp.get_cuda_rng_tracker().get_states()
        y.sum().backward()
        same(y, draw(11 + 2718 + rank) * draw(11))
        same(weight.grad, y)
        assert all(s.equal(states[n]) for n, s in tp.get_cuda_rng_tracker().get_states().items())


def check_tensor_parallel_pieces(device, rank, size):
    with layout(size):
        linears(device)
        fusion_under_autocast(device)
        cross_entropy(device)
        gathers(device, rank, size)
        broadcasts(device, rank)
        random_numbers(device, rank)


def check_an_overflow_on_one_stage_stops_all(device, rank, size):
    if device == "cpu" and torch_is_before(2, 3):
        pytest.skip("no GradScaler on the CPU")
    with layout(1, size):
        sharded = {"process_group": parallel_state.get_data_parallel_group(), "device": device}
        for kind, options in [
            (torch.optim.Adam, {}),
            (FusedAdam, {}),
            (DistributedFusedAdam, sharded),
        ]:
            weight = nn.Parameter(torch.zeros(4, dtype=torch.float32, device=device))
            optimizer, scaler = kind([weight], lr=0.5, **options), amp.GradScaler(init_scale=8.0)
            for factor, value in [(torch.inf if rank == size - 1 else 1, 0), (1, -0.5)]:
                optimizer.zero_grad()
                loss = weight.sum() * factor
                # Only the last stage shows its scaler a loss.
                (scaler.scale(loss) if rank == size - 1 else loss * scaler.get_scale()).backward()
                scaler.step(optimizer)
                scaler.update()
                assert scaler.get_scale() == 4
                same(weight, torch.full((4,), value), 1e-5)
