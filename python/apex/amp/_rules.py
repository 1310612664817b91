"""The operators that O1 casts and torch's autocast does not.

Each gets a kernel under the device's autocast key, unless torch has one there. So it is also cast
when torch's own code calls it, when a checkpoint recomputes it, and under torch.compile.
"""

from __future__ import annotations

import warnings
from typing import Any, Callable

import torch
from torch import Tensor

from apex._autocast_utils import _16_BIT, _cast
from apex._compat import get_autocast_dtype, set_autocast_enabled

# CUDA's autocast has most of these. The CPU's lacks them.
_IN_16_BIT = """
    addmv addr chain_matmul convolution einsum gru_cell linalg_multi_dot lstm_cell mv rnn_relu_cell
    rnn_tanh_cell
"""
# On a GPU these reach cuDNN, whose cast keeps the weights in one block.
_IN_16_BIT_ON_CPU = "gru lstm rnn_relu rnn_tanh"
_IN_FP32 = """
    acos asin cosh cosine_similarity cross_entropy_loss ctc_loss cumprod cumsum dist erfinv exp
    expm1 group_norm layer_norm linalg_matrix_norm linalg_vector_norm log log10 log1p log2
    log_softmax logsumexp mean norm pdist pow reciprocal renorm rms_norm rsqrt sinh softmax
    softplus std sum tan var
"""
_IN_WIDEST = "addcdiv addcmul atan2 bilinear cross dot index_put scatter_add tensordot vdot"

Choice = Callable[[Any], "torch.dtype | None"]


def _dtypes(value: Any) -> set[torch.dtype]:
    if isinstance(value, Tensor):
        return {value.dtype}
    if isinstance(value, dict):
        value = list(value.values())
    return set().union(*map(_dtypes, value)) if isinstance(value, (list, tuple)) else set()


def widest(arguments: Any) -> torch.dtype | None:
    """Return fp32 if the arguments mix fp32, fp16 or bf16, and None if they need no cast."""
    mixed = len(_dtypes(arguments) & {torch.float32, *_16_BIT}) > 1
    return torch.float32 if mixed else None


def _refuse_fp16(arguments: Any) -> torch.dtype:
    if torch.float16 in _dtypes(arguments):
        raise NotImplementedError(
            "amp does not run binary_cross_entropy or BCELoss on fp16, where the gradient "
            "overflows. Drop the sigmoid and use binary_cross_entropy_with_logits, or call "
            'amp.register_float_function(torch, "sigmoid") before amp.initialize.'
        )
    return torch.float32


def _kernel(op: Any, device: str, choose: Choice) -> Callable[..., Any]:
    @torch._disable_dynamo
    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = choose(args)
        set_autocast_enabled(device, False)
        try:
            # A tensor subclass or a mode has seen this call already.
            with torch._C.DisableTorchFunction():
                return op(*(args if dtype is None else _cast(args, dtype, device)), **kwargs)
        finally:
            set_autocast_enabled(device, True)

    return kernel


def register(device: str, allow_banned: bool) -> torch.library.Library:
    """Add the kernels. They last as long as the library that is returned."""
    key = f"Autocast{device.upper()}"
    library = torch.library.Library("aten", "IMPL")
    lower = _IN_16_BIT + (_IN_16_BIT_ON_CPU if device == "cpu" else "")
    choices: dict[str, Choice] = {
        lower: lambda _: get_autocast_dtype(device),
        _IN_FP32: lambda _: torch.float32,
        _IN_WIDEST: widest,
    }
    for names, choose in choices.items():
        # An old PyTorch lacks some.
        for packet in filter(None, (getattr(torch.ops.aten, name, None) for name in names.split())):
            for op in (getattr(packet, overload) for overload in packet.overloads()):
                if op._schema.is_mutable or not torch._C._dispatch_has_kernel(op.name()):
                    continue
                if not op.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, key)):
                    library.impl(op, _kernel(op, device, choose), key)

    # CUDA's autocast refuses this one in fp32 too, and the CPU's never does.
    op = torch.ops.aten.binary_cross_entropy.default
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(
            op, _kernel(op, device, choices[_IN_FP32] if allow_banned else _refuse_fp16), key
        )
    return library
