"""The schedules, against the same model on one rank."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex._compat import torch_is_before
from apex.transformer import amp, parallel_state, tensor_parallel
from apex.transformer.enums import ModelType
from apex.transformer.pipeline_parallel import build_model, get_forward_backward_func, utils
from apex.transformer.pipeline_parallel import p2p_communication as p2p
from apex.transformer.pipeline_parallel.schedules import common

from . import model_parallel_gpt as gpt
from .model_parallel_support import layout, part_for, same, use_microbatches

ROWS = 2
BOTH = ("evaluate", "train")


def train_gpt(device, count, sequence=False, steps=("train",), ddp=False, scaled=False, **options):
    """Compare the losses and every gradient with the reference, in the current layout."""
    data, d = parallel_state.get_data_parallel_world_size(), parallel_state.get_data_parallel_rank()
    stages = parallel_state.get_pipeline_model_parallel_world_size()
    virtual = parallel_state.get_virtual_pipeline_model_parallel_world_size()
    torch.manual_seed(1)
    weights = gpt.random_weights()
    batch = torch.randint(gpt.WORDS, (2, data * count * ROWS, gpt.LENGTH))
    rows = gpt.reference_losses(weights, *batch)
    scaled = scaled and (device == "cuda" or not torch_is_before(2, 3))
    (rows.mean() * (4 if scaled else 1)).backward()
    expected = rows.view(data, count, ROWS)[d].mean(1)

    use_microbatches(count, ROWS)
    tensor_parallel.model_parallel_cuda_manual_seed(5)
    model = build_model(gpt.GPT, ddp, virtual, weights=weights, sequence=sequence)
    for step in steps:
        forward_only = step == "evaluate"
        nn.ModuleList(model).zero_grad()
        with torch.set_grad_enabled(not forward_only):
            losses = get_forward_backward_func(virtual, stages)(
                forward_step_func=gpt.forward_step,
                batch=list(batch.chunk(data, 1)[d].to(device)),
                model=model,
                forward_only=forward_only,
                tensor_shape=[gpt.LENGTH, ROWS, gpt.HIDDEN],
                dtype=torch.float64,
                sequence_parallel_enabled=sequence,
                grad_scaler=amp.GradScaler(4.0) if scaled else None,
                # NeMo 1.17 passes this to every schedule.
                sync_batch_comm=False,
                **options,
            )
        if parallel_state.is_pipeline_last_stage(ignore_virtual=True):
            same(torch.stack(losses), expected)
        else:
            assert losses == []
    for chunk in utils.unwrap_model(model):
        for name, parameter in chunk.named_parameters():
            if getattr(parameter, "sequence_parallel_enabled", False):
                group = parallel_state.get_tensor_model_parallel_group()
                dist.all_reduce(parameter.grad, group=group)
            if name == "words.weight":
                dist.all_reduce(parameter.grad, group=parallel_state.get_embedding_group())
            same(parameter.grad, part_for(parameter, weights[name].grad))


def check_gpt_without_a_pipeline(device, rank, size):
    with layout(size):
        train_gpt(device, 1, sequence=True, steps=BOTH)
    with layout(max(size // 2, 1)):
        train_gpt(device, 2, ddp=True, scaled=True)


def check_gpt_in_a_pipeline(device, rank, size):
    with layout(max(size // 2, 1), 2):
        train_gpt(device, 3, sequence=True, num_micro_batches_with_partial_activation_checkpoints=1)
    with layout(1, 2):
        train_gpt(device, 2, ddp=True, steps=("train", "train"))
    with layout(1, size):
        train_gpt(device, 2, scaled=True, steps=BOTH, deallocate_pipeline_outputs=True)


def check_gpt_in_an_interleaved_pipeline(device, rank, size):
    if size > 2:
        with layout(1, size, 2):
            train_gpt(device, 2 * size, steps=BOTH, overlap_p2p_comm=True, batch_p2p_comm=False)
    if size > 1:
        # Only the setters allow virtual stages on two ranks.
        with layout(size // 2, 2):
            parallel_state.set_virtual_pipeline_model_parallel_world_size(2)
            train_gpt(device, 2, sequence=True)
        with layout(1, 2):
            parallel_state.set_virtual_pipeline_model_parallel_world_size(4)
            train_gpt(device, 2, ddp=True, overlap_p2p_comm=True)


def check_the_calls_that_are_meant_for_nccl(device, rank, size):
    """A recent gloo can make them too, on the CPU."""
    if device == "cuda" or torch_is_before(2, 5):
        return
    collectives, exchanges = (
        mock.patch(f"apex.transformer.{module}.is_gloo", return_value=False)
        for module in ("_collectives", "pipeline_parallel._exchange")
    )
    with collectives, exchanges, layout(max(size // 2, 1), 2):
        train_gpt(device, 2, sequence=True)


class Recorder(nn.Linear):
    """Notes each pass: B backward, F forward, or c and f with and without full checkpoints."""

    def __init__(self, log, pre_process, post_process):
        super().__init__(2, 2, dtype=torch.float32)
        self.log = log
        self.weight.register_hook(lambda _: self.log.append("B"))

    def set_input_tensor(self, tensors):
        (self.input,) = tensors

    def forward(self, x, flag):
        self.log.append({None: "F", False: "f", True: "c"}[flag])
        return super().forward(x if self.input is None else self.input)


def record(device, count, virtual, log, **options):
    @contextmanager
    def held():
        log.append("(")
        yield
        log.append(")")

    def step(batch, model, flag=None):
        return model(*batch, flag), lambda y: (y.sum(), y.dtype)

    use_microbatches(count, 1)
    stages = parallel_state.get_pipeline_model_parallel_world_size()
    batch = [torch.ones(count, 2, dtype=torch.float32, device=device)]
    model = build_model(Recorder, False, virtual, log=log)
    options = {"tensor_shape": (1, 2), "custom_sync_context_handler": held, **options}
    schedule = get_forward_backward_func(virtual, stages)
    return schedule(step, batch, model, forward_only=False, **options)


def check_order_of_passes_and_reductions(device, rank, size):
    def order(count, virtual=None, **options):
        log = []
        for name, mark in options.pop("marks", {}).items():
            options[name] = lambda *chunk, mark=mark: log.append(mark * len(*chunk or ["."]))
        record(device, count, virtual, log, **options)
        return "".join(log).replace("()", "")

    with layout():
        assert order(3) == "(FBFB)FB"
        assert record(device, 2, None, [], dtype=torch.bfloat16) == [torch.bfloat16] * 2
        plain = record(device, 1, None, [], dtype=torch.bfloat16, disable_autocast=True)
        assert plain == [torch.float32]
    if size == 1:
        return
    with layout(1, 2):
        p = parallel_state.get_pipeline_model_parallel_rank()
        marks = {"custom_grad_sync_func": "g"}
        found = order(3, marks=marks, num_micro_batches_with_partial_activation_checkpoints=1)
        assert found == ["(fcBfB)B", "(fBfBfB)g"][p]
        if p == 0:
            with pytest.raises(RuntimeError, match="Correct tensor_shape"):
                order(1, tensor_shape=(2, 2))
        parallel_state.set_virtual_pipeline_model_parallel_world_size(2)
        marks["custom_param_sync_func"] = "p"
        # A chunk has two parameters.
        found = order(2, 2, marks=marks)
        assert found == ["(ppppFFFFBB)gg(BB)gg", "(ppppFFFBFB)gg(BB)gg"][p]
        assert order(2, 2) == ["(FFFFB)B(B)B", "(FFFBF)B(B)B"][p]
        with pytest.raises(RuntimeError, match="multiple of 2"):
            order(3, 2)
        with pytest.raises(RuntimeError, match="same virtual size"):
            order(2, 3)


class Translator(nn.Module):
    """A stage of an encoder over 3 tokens, or of a decoder over 2 that reads it."""

    def __init__(self, weight, pre_process, post_process, add_encoder, add_decoder):
        super().__init__()
        assert add_encoder != add_decoder
        self.weight, self.begins, self.decodes = nn.Parameter(weight), pre_process, add_decoder

    def set_input_tensor(self, tensors):
        self.inputs = tensors

    def forward(self, source, target):
        if not self.decodes:
            return ((source.transpose(0, 1) if self.begins else self.inputs[0]) @ self.weight).sin()
        x = target.transpose(0, 1) if self.begins else self.inputs[0]
        return (x @ self.weight).sin() * self.inputs[-1].mean(0)


def check_encoder_and_decoder(device, rank, size):
    if size == 1:
        return
    weights = torch.randn(size, 4, 4, requires_grad=True)
    batch = [torch.randn(3, 3, 4), torch.randn(3, 2, 4)]
    memory, x = (batch[0] @ weights[0]).sin(), batch[1]
    for weight in weights[1:]:
        x = (x @ weight).sin() * memory.mean(1, keepdim=True)
    x.mean().backward()
    with layout(1, size, None, 1):
        use_microbatches(3, 1)
        kind = ModelType.encoder_and_decoder
        model = build_model(Translator, False, None, kind, weights[rank].detach().clone())
        get_forward_backward_func(None, size)(
            lambda batch, model: (model(*batch), lambda y: (y.mean(), None)),
            [part.to(device) for part in batch],
            model,
            forward_only=False,
            tensor_shape=(3, 1, 4),
            decoder_sequence_length=2,
            dtype=torch.float64,
        )
        same(model[0].weight.grad, weights.grad[rank])
        assert parallel_state.is_pipeline_stage_at_split() == (rank == 0)
        assert parallel_state.is_rank_in_embedding_group() == (rank in (0, 1, size - 1))
        assert parallel_state.is_rank_in_position_embedding_group() == (rank < 2)
        assert parallel_state.is_rank_in_encoder_relative_position_embedding_group() == (rank < 1)
        assert parallel_state.is_rank_in_decoder_relative_position_embedding_group() == (rank > 0)


def check_a_schedule_of_ones_own(device, rank, size):
    values = torch.randn(size, 2, 2)
    mine, before, after = values[rank].to(device), values[rank - 1], values[(rank + 1) % size]
    how = {"tensor_shape": (2, 2), "dtype": torch.float64}
    with layout(1, size):
        got = p2p.send_forward_backward_recv_forward_backward(mine, -mine, True, True, **how)
        same(torch.stack(got), torch.stack([before, -after]))
        same(p2p.send_forward_recv_forward(mine, True, async_comm=True, **how).get(), before)
        got, handles = p2p.send_backward_recv_backward(mine, True, overlap_p2p_comm=True, **how)
        for handle in handles * 2:
            handle.wait()
        same(got, after)
        with pytest.raises(RuntimeError, match="Correct tensor_shape"):
            p2p.send_forward_recv_forward(mine, True, (2, 3))

        use_microbatches(1, 1)
        model = Recorder([], None, None).double().to(device)
        x = p2p.recv_forward(**how)
        assert (x is None) == (rank == 0)
        step = lambda batch, model: (model(batch, None), lambda y: (y.sum(), None))  # noqa: E731
        y = common.forward_step(step, mine, model, x, [])
        dx = common.backward_step(x, y, p2p.send_forward_recv_backward(y, **how))
        p2p.send_backward(dx, **how)
        gradient = model.bias.new_ones(2) @ torch.linalg.matrix_power(model.weight, size - 1 - rank)
        same(model.bias.grad, 2 * gradient)
