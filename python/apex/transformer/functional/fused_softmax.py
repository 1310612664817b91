"""Attention's scale, mask and softmax in one kernel. Inputs are [batch, heads, queries, keys]."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import scaled_masked_softmax_cuda
from apex._autocast_utils import _cast_if_autocast_enabled, _casts_the_result
from apex._dispatch import Axes, Layer, is_wrapped
from apex._dispatch.softmax import axes_of_scores, later_keys, softmax
from apex._exporting import is_exporting
from apex._ops.softmax import in_torch
from apex.transformer.enums import AttnMaskType

MaskFunction = Callable[[Tensor, Tensor], Tensor]


def _softmax(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    to_fp16 = _casts_the_result(x)
    (x,) = (x,) if to_fp16 else _cast_if_autocast_enabled(x)
    if is_exporting() and not is_wrapped(x):
        y = in_torch(x, mask, scale, causal).to(x.dtype)
    else:
        y = softmax.call(x, mask, float(scale), causal)
    return y.half() if to_fp16 else y


def scaled_masked_softmax(inputs: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Where the mask is set the result is 0, even if that is a whole row."""
    return _softmax(inputs, mask, scale, False)


generic_scaled_masked_softmax = scaled_masked_softmax


def scaled_upper_triang_masked_softmax(inputs: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Query i sees the keys 0 to i, less those that the mask hides."""
    return _softmax(inputs, mask, scale, True)


def _plain_on_shard(
    start: int, x: Tensor, mask: Tensor | None, module: FusedScaleMaskSoftmax, cached: int
) -> Tensor:
    return module._in_plain_torch(x, mask, cached + start)


def _plain_axes(x: Tensor, mask: Tensor | None, module: FusedScaleMaskSoftmax, _: int) -> Axes:
    return axes_of_scores(x, mask, module._causal, _plain_on_shard)


_plain_run = partial(_plain_on_shard, 0)
_plain = Layer("FusedScaleMaskSoftmax", _plain_run, _plain_axes, _plain_run)


class FusedScaleMaskSoftmax(nn.Module):
    """Runs the kernel for a 16-bit model that asks for fusion, and otherwise plain PyTorch.

    Only the plain path calls `mask_func(scores, mask)`, for a DTensor on each rank's shards. A
    causal layer hides later keys besides.
    """

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        attn_mask_type: AttnMaskType,
        scaled_masked_softmax_fusion: bool,
        mask_func: MaskFunction,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        super().__init__()
        if input_in_fp16 and input_in_bf16:
            raise RuntimeError("input_in_fp16 and input_in_bf16 are both set. Set at most one.")
        if scale is not None and not softmax_in_fp32:
            raise RuntimeError("A scaled softmax runs in fp32. Pass softmax_in_fp32=True.")
        # By name, since Megatron and its forks pass enums of their own.
        kind = getattr(attn_mask_type, "name", None)
        if scaled_masked_softmax_fusion and kind not in ("causal", "padding"):
            raise ValueError(
                f"attn_mask_type is {attn_mask_type!r}. Use AttnMaskType.causal or .padding."
            )
        self.input_in_fp16, self.input_in_bf16 = input_in_fp16, input_in_bf16
        self.input_in_float16 = input_in_fp16 or input_in_bf16
        self.attn_mask_type = attn_mask_type
        self.scaled_masked_softmax_fusion = scaled_masked_softmax_fusion
        self.mask_func = mask_func
        self.softmax_in_fp32 = softmax_in_fp32
        self.scale = scale
        self._causal = kind == "causal"

    def forward(self, input: Tensor, mask: Tensor | None) -> Tensor:
        if input.dim() != 4:
            raise RuntimeError(
                f"The scores have shape {list(input.shape)}. Reshape them to "
                "[batch, heads, queries, keys]."
            )
        if self.is_kernel_available(mask, *input.shape):
            return self.forward_fused_softmax(input, mask)
        return self.forward_torch_softmax(input, mask)

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        wanted = self.scaled_masked_softmax_fusion and self.input_in_float16
        return bool(wanted and (not self._causal or sq == sk))

    def forward_fused_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        scale = 1.0 if self.scale is None else self.scale
        return _softmax(input, mask, scale, self._causal)

    def forward_torch_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        # The queries are the last of the keys, as when decoding with a cache.
        cached = input.shape[-1] - input.shape[-2] if self._causal else 0
        if is_wrapped(input):
            return _plain.call(input, mask, self, cached)
        return self._in_plain_torch(input, mask, cached)

    def _in_plain_torch(self, input: Tensor, mask: Tensor | None, start: int) -> Tensor:
        widens = self.input_in_float16 and self.softmax_in_fp32
        scores = input.float() if widens else input
        if self.scale is not None:
            scores = scores * self.scale
        if mask is not None:
            scores = self.mask_func(scores, mask)
        if self._causal:
            scores = scores.masked_fill(later_keys(scores, start), -torch.inf)
        y = scores.softmax(-1)
        return y.to(torch.float16 if self.input_in_fp16 else torch.bfloat16) if widens else y

    get_batch_per_block = staticmethod(scaled_masked_softmax_cuda.get_batch_per_block)


class GenericFusedScaleMaskSoftmax(FusedScaleMaskSoftmax):
    """`FusedScaleMaskSoftmax` for a padding mask."""

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        scaled_masked_softmax_fusion: bool,
        mask_func: MaskFunction,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        rest = scaled_masked_softmax_fusion, mask_func, softmax_in_fp32, scale
        super().__init__(input_in_fp16, input_in_bf16, AttnMaskType.padding, *rest)
