"""A language model's head and loss, and a whole training step of transformers' Llama 3.2 1B."""

import gc
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import apex
from apex.functional import linear_cross_entropy
from apex.optimizers import FusedAdam
from benchmarks import timing

CLASSES, WIDTH, HEAD_TOKENS, BATCH, LENGTH = 128256, 2048, 16384, 4, 2048
HEAD = f"Head and loss forward + backward {HEAD_TOKENS}x{WIDTH}x{CLASSES}"
STEP = f"Llama 3.2 1B training step, {BATCH}x{LENGTH} tokens"
# Liger changes transformers for the whole process, so it comes after those that use that.
CONTENDERS = "ours", "torch", "compiled", "liger", "cut-cross-entropy"
_PACKAGES = {"liger": "liger_kernel", "cut-cross-entropy": "cut_cross_entropy"}

SECONDS = 3.0

Step = Callable[[], Tensor]
Figures = dict[str, float]


def _plain_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(x, weight).float(), target)


def _loss_function(contender: str) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    if contender == "liger":
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        module = LigerFusedLinearCrossEntropyLoss()
        return lambda x, weight, target: module(weight, x, target)
    if contender == "cut-cross-entropy":
        import cut_cross_entropy

        return cut_cross_entropy.linear_cross_entropy
    if contender == "compiled":
        return torch.compile(_plain_loss, dynamic=False)
    return linear_cross_entropy if contender == "ours" else _plain_loss


def head_step(contender: str) -> Step:
    x, weight = (
        torch.randn(rows, WIDTH, dtype=torch.bfloat16, device="cuda").mul_(scale).requires_grad_()
        for rows, scale in ((HEAD_TOKENS, 1), (CLASSES, 0.02))
    )
    target = torch.randint(CLASSES, (HEAD_TOKENS,), device="cuda")
    loss_of = _loss_function(contender)

    def step() -> Tensor:
        x.grad = weight.grad = None
        loss = loss_of(x, weight, target)
        loss.backward()
        return loss.detach()

    return step


def _llama() -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=CLASSES,
        hidden_size=WIDTH,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config).bfloat16().train()


def llama_step(contender: str) -> Step:
    """All of it is bf16, the moments too."""
    model = _llama()
    if contender == "ours":
        apex.patch(model)
    elif contender == "compiled":
        # The layers share one compilation.
        for layer in model.model.layers:
            layer.compile(dynamic=False)
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    elif contender == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model)

    params = list(model.parameters())
    options: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.1}
    lean = {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16}
    optimizer = (
        FusedAdam(params, stochastic_rounding=True, clip_grad_norm=1.0, **lean, **options)
        if contender == "ours"
        else torch.optim.AdamW(params, fused=True, **options)
    )

    def step() -> Tensor:
        # A batch that was learnt by heart would have gradients of zero, which multiply faster.
        tokens = torch.randint(CLASSES, (BATCH, LENGTH), device="cuda")
        optimizer.zero_grad()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        if contender != "ours":
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        return loss.detach()

    return step


def figures_of(step: Step) -> Figures:
    """Return the microseconds of a step, the peak memory and the third step's loss."""
    third_loss = [step().item() for _ in range(3)][-1]
    torch.cuda.reset_peak_memory_stats()
    # A GPU at its power limit changes its clock by several percent from one second to the next.
    start, calls = time.perf_counter(), 0
    while time.perf_counter() < start + SECONDS:
        step()
        calls += 1
    torch.cuda.synchronize()
    each = (time.perf_counter() - start) / calls * 1e6
    return {"time": each, "peak_bytes": torch.cuda.max_memory_allocated(), "loss": third_loss}


def _figures(name: str, contender: str) -> Figures:
    return figures_of((head_step if name == HEAD else llama_step)(contender))


def measure(name: str, contenders: list[str]) -> Iterator[tuple[str, Figures | str]]:
    """Yield each contender with its figures for HEAD or STEP, or with why there are none."""
    for contender in CONTENDERS if name == HEAD else CONTENDERS[:-1]:
        if contender not in contenders:
            continue
        needed = [_PACKAGES.get(contender), "transformers" if name == STEP else None]
        if missing := [each for each in needed if each and not find_spec(each)]:
            yield contender, f"not run: no {' or '.join(missing)}"
            continue
        gc.collect()
        torch.manual_seed(0)
        yield contender, timing.if_it_fits(partial(_figures, name, contender))
