"""ResNet's bottleneck block with frozen batch norms, whole or as one slab of the image."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from apex._ops._tensors import arithmetic_of
from apex.contrib.bottleneck.halo_exchangers import HaloPadder
from apex.contrib.conv_bias_relu._epilogue import epilogue

__all__ = ["Bottleneck", "FrozenBatchNorm2d", "SpatialBottleneck"]


class FrozenBatchNorm2d(nn.Module):
    """A batch norm whose four tensors are all buffers. It adds no eps to the variance."""

    def __init__(self, n: int) -> None:
        super().__init__()
        for name, value in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            self.register_buffer(name, torch.full([n], float(value)))

    def get_scale_bias(self, nhwc: bool = False) -> tuple[Tensor, Tensor]:
        scale = self.weight / self.running_var.sqrt()
        shape = (1, 1, 1, -1) if nhwc else (1, -1, 1, 1)
        return scale.reshape(shape), (self.bias - self.running_mean * scale).reshape(shape)

    def forward(self, x: Tensor) -> Tensor:
        scale, bias = self.get_scale_bias(False)
        return x * scale + bias


class Bottleneck(nn.Module):
    """Convolutions of size 1, 3 and 1 with a skip around them. The stride is on the first.

    With `use_cudnn`, each norm, the add and the ReLU are one pass. With `explicit_nhwc`, the input
    and output are [N, H, W, C], and the weights [K, R, S, C].
    """

    def __init__(
        self,
        in_channels: int,
        bottleneck_channels: int,
        out_channels: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        norm_func: None = None,
        use_cudnn: bool = False,
        explicit_nhwc: bool = False,
    ) -> None:
        super().__init__()
        if groups != 1 or dilation != 1 or norm_func is not None:
            raise RuntimeError(
                f"{type(self).__name__} takes only groups=1, dilation=1 and norm_func=None. "
                "Build any other block from torch.nn."
            )
        self.stride, self.use_cudnn, self.explicit_nhwc = stride, use_cudnn, explicit_nhwc
        self.downsample = None
        if stride != 1 or in_channels != out_channels:
            projection = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, FrozenBatchNorm2d(out_channels))
        self.conv1 = nn.Conv2d(in_channels, bottleneck_channels, 1, stride, bias=False)
        self.conv2 = nn.Conv2d(bottleneck_channels, bottleneck_channels, 3, padding=1, bias=False)
        self.conv3 = nn.Conv2d(bottleneck_channels, out_channels, 1, bias=False)
        self.relu = nn.ReLU(inplace=True)
        self.bn1 = FrozenBatchNorm2d(bottleneck_channels)
        self.bn2 = FrozenBatchNorm2d(bottleneck_channels)
        self.bn3 = FrozenBatchNorm2d(out_channels)
        self.w_scale: list[Tensor] | None = None
        self.w_bias: list[Tensor] | None = None
        for conv, _ in self._stages():
            nn.init.kaiming_uniform_(conv.weight, a=1)
            if explicit_nhwc:
                conv.weight.data = conv.weight.data.permute(0, 2, 3, 1).contiguous()

    @property
    def w_conv(self) -> list[Tensor]:
        return [conv.weight for conv, _ in self._stages()]

    def get_scale_bias_callable(self) -> Callable[[], None]:
        """Make `w_scale` and `w_bias`, and return a function that fills them from the norms again.

        From now on the fused forward reads these lists, and not the norms.
        """
        scales, biases = self.w_scale, self.w_bias = self._folded()

        def fill() -> None:
            new_scales, new_biases = self._folded()
            for kept, new in zip(scales + biases, new_scales + new_biases):
                kept.copy_(new)

        return fill

    def forward(self, x: Tensor) -> Tensor:
        if self.use_cudnn or self.explicit_nhwc:
            return self._fused(x, None)
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.relu(self.bn2(self.conv2(out)))
        skip = x if self.downsample is None else self.downsample(x)
        return self.relu(self.bn3(self.conv3(out)) + skip)

    def _stages(self) -> list[tuple[Any, Any]]:
        stages = [(self.conv1, self.bn1), (self.conv2, self.bn2), (self.conv3, self.bn3)]
        return stages if self.downsample is None else [*stages, tuple(self.downsample)]

    def _folded(self) -> tuple[list[Tensor], list[Tensor]]:
        pairs = [norm.get_scale_bias(self.explicit_nhwc) for _, norm in self._stages()]
        return [scale for scale, _ in pairs], [bias for _, bias in pairs]

    def _fused(self, x: Tensor, padder: HaloPadder | None) -> Tensor:
        nhwc, weights = self.explicit_nhwc, self.w_conv
        if x.dim() != 4:
            axes = "N, H, W, C" if nhwc else "N, C, H, W"
            raise ValueError(f"The input must have the shape [{axes}], not {list(x.shape)}.")
        if self.use_cudnn and self.w_scale is not None and self.w_bias is not None:
            scales, biases = self.w_scale, self.w_bias
        else:
            scales, biases = self._folded()
        scales, biases = ([vector.reshape(-1) for vector in each] for each in (scales, biases))
        if nhwc:
            x, *weights = (tensor.permute(0, 3, 1, 2) for tensor in (x, *weights))

        out = epilogue(conv2d(x, weights[0], None, self.stride), scales[0], biases[0])
        if padder is not None and nhwc:
            out = padder(out.permute(0, 2, 3, 1), 1, True, True).permute(0, 3, 1, 2)
        elif padder is not None:
            out = padder(out, 1, False, True)
        padding = 1 if padder is None else (0, 1)
        out = epilogue(conv2d(out, weights[1], None, 1, padding), scales[1], biases[1])
        out = conv2d(out, weights[2])
        if self.downsample is None:
            out = epilogue(out, scales[2], biases[2], x.to(out.dtype))
        else:
            bias = biases[2].to(arithmetic_of(biases[2].dtype)) + biases[3]
            out = epilogue(
                out, scales[2], bias, conv2d(x, weights[3], None, self.stride), scales[3]
            )
        return out.permute(0, 2, 3, 1) if nhwc else out


class SpatialBottleneck(Bottleneck):
    """A Bottleneck of this rank's slab of H. The weights' gradients are for the caller to add up.

    `spatial_parallel_args` is (group size, rank in the group, unused, halo exchanger, method,
    unused). Apex's methods 1, 2 and 3 give one result, and are the same here.
    """

    def __init__(
        self,
        in_channels: int,
        bottleneck_channels: int,
        out_channels: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        norm_func: None = None,
        use_cudnn: bool = False,
        explicit_nhwc: bool = False,
        spatial_parallel_args: tuple[Any, ...] | None = None,
    ) -> None:
        sizes = in_channels, bottleneck_channels, out_channels
        super().__init__(*sizes, stride, groups, dilation, norm_func, use_cudnn, explicit_nhwc)
        self.spatial_parallel_args = spatial_parallel_args or (1, 0, None, None, 0, False)

    def forward(self, x: Tensor) -> Tensor:
        size, rank, _, exchanger, method, _ = self.spatial_parallel_args or (1, 0, 0, 0, 0, 0)
        if size == 1:
            return super().forward(x)
        if method not in (1, 2, 3) or exchanger is None:
            raise AssertionError(
                f"A group of {size} needs a halo exchanger and the method 1, 2 or 3 in "
                f"spatial_parallel_args, but they are {exchanger} and {method}."
            )
        height = x.shape[1 if self.explicit_nhwc else 2] if x.dim() == 4 else 0
        if rank < size - 1 and height % self.stride:
            raise ValueError(
                f"This slab has {height} rows, so the next would start between two strides. "
                f"Give every rank but the last a multiple of {self.stride} rows."
            )
        return self._fused(x, HaloPadder(exchanger))
