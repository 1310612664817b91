"""PyTorch's convolution, and then one pass for all that follows it.

x is [N, C, H, W], the weight [K, C, R, S], and a bias or scale [1, K, 1, 1].
"""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import conv2d

from apex.contrib.conv_bias_relu._epilogue import check_mask, epilogue, per_channel


def ConvBias(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
    """Return conv + bias."""
    conv = conv2d(x, weight, None, stride, padding)
    return epilogue(conv, None, per_channel("ConvBias", "bias", bias, conv), relu=False)


def ConvBiasReLU(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
    """Return relu(conv + bias)."""
    conv = conv2d(x, weight, None, stride, padding)
    return epilogue(conv, None, per_channel("ConvBiasReLU", "bias", bias, conv))


def ConvBiasMaskReLU(
    x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor, padding: int, stride: int
) -> Tensor:
    """Return relu(conv + bias), but 0 where the mask is."""
    conv = conv2d(x, weight, None, stride, padding)
    bias = per_channel("ConvBiasMaskReLU", "bias", bias, conv)
    check_mask("ConvBiasMaskReLU", mask, conv)
    return epilogue(conv, None, bias, mask=mask)


def ConvFrozenScaleBiasReLU(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, padding: int, stride: int
) -> Tensor:
    """Return relu(conv * scale + bias). The scale and the bias get no gradient."""
    conv = conv2d(x, weight, None, stride, padding)
    scale = per_channel("ConvFrozenScaleBiasReLU", "scale", scale, conv)
    bias = per_channel("ConvFrozenScaleBiasReLU", "bias", bias, conv)
    return epilogue(conv, scale, bias.detach())


# In Apex each function is the `apply` of such a class.
class ConvBias_:
    apply = staticmethod(ConvBias)


class ConvBiasReLU_:
    apply = staticmethod(ConvBiasReLU)


class ConvBiasMaskReLU_:
    apply = staticmethod(ConvBiasMaskReLU)


class ConvFrozenScaleBiasReLU_:
    apply = staticmethod(ConvFrozenScaleBiasReLU)
