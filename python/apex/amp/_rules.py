"""The operators that O1 casts otherwise than torch's autocast does.

Each gets a kernel under the device's autocast key. So it is also cast when torch's own code calls
it, when a checkpoint recomputes it, and under torch.compile.

A loss is ordinary code outside the model, so autocast stays on there. But data and metrics must not
be narrowed. So outside every autocast block, and a model's forward is one, an operator runs in 16
bits only if one of its arguments comes from a model.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any, Callable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from apex._autocast_utils import _16_BIT, _cast
from apex._compat import get_autocast_dtype, set_autocast_enabled

# Their kernels are replaced, where torch has one.
_IN_16_BIT_BY_TORCH = """
    _convolution _native_multi_head_attention addbmm addmm baddbmm bmm conv1d conv2d conv3d conv_tbc
    conv_transpose1d conv_transpose2d conv_transpose3d linalg_vecdot linear matmul mm prelu
    scaled_dot_product_attention
"""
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

# Those of the models and optimizers that `initialize` was given, by their C++ objects: PyTorch 2.1
# hands a kernel other Python objects.
model_parameters: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def is_in_block() -> bool:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _dtypes(value: Any) -> set[torch.dtype]:
    return {tensor.dtype for tensor in _tensors(value)}


def _narrowing(device: str, knows_models: bool) -> Choice:
    def is_from_model(tensor: Tensor, dtype: torch.dtype) -> bool:
        if tensor.dtype == dtype or tensor.grad_fn is not None or tensor._cdata in model_parameters:
            return True
        # A compiler sees stand-ins for the parameters.
        is_unknown = not knows_models or type(tensor) not in (Tensor, torch.nn.Parameter)
        return is_unknown and tensor.requires_grad

    def choose(arguments: Any) -> torch.dtype | None:
        dtype = get_autocast_dtype(device)
        if is_in_block() or any(is_from_model(tensor, dtype) for tensor in _tensors(arguments)):
            return dtype
        return None

    return choose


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


def _overloads(names: str) -> Iterator[Any]:
    # An old PyTorch lacks some.
    for packet in filter(None, (getattr(torch.ops.aten, name, None) for name in names.split())):
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            if not op._schema.is_mutable and torch._C._dispatch_has_kernel(op.name()):
                yield op


def register(device: str, allow_banned: bool, knows_models: bool) -> torch.library.Library:
    """Add the kernels. They last as long as the library that is returned."""
    key = f"Autocast{device.upper()}"

    def has_torchs(op: Any) -> bool:
        return op.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, key))

    def to_fp32(_: Any) -> torch.dtype | None:
        return torch.float32

    narrowed = [
        *filter(has_torchs, _overloads(_IN_16_BIT_BY_TORCH)),
        *_overloads(_IN_16_BIT + (_IN_16_BIT_ON_CPU if device == "cpu" else "")),
    ]
    choices = dict.fromkeys(narrowed, _narrowing(device, knows_models))
    added: dict[str, Choice] = {_IN_FP32: to_fp32, _IN_WIDEST: widest}
    for names, choose in added.items():
        choices.update((op, choose) for op in _overloads(names) if not has_torchs(op))
    # CUDA's autocast refuses this one in fp32 too, and the CPU's never does.
    choices[torch.ops.aten.binary_cross_entropy.default] = to_fp32 if allow_banned else _refuse_fp16

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op, choose in choices.items():
            library.impl(op, _kernel(op, device, choose), key)
    return library
