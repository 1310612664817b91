"""All of an attention layer but its input projections."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from apex.contrib.multihead_attn._attention import NORM_EPS, attend, dropout_rate, normalize
from apex.normalization import FusedLayerNorm


def require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


class AttentionLayer(nn.Module):
    mask_additive = False

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float,
        bias: bool,
        include_norm_add: bool,
        impl: str,
    ) -> None:
        super().__init__()
        require(
            num_heads > 0 and embed_dim > 0 and embed_dim % num_heads == 0,
            f"embed_dim ({embed_dim}) must be a positive multiple of num_heads ({num_heads}).",
        )
        require(impl in ("fast", "default"), f'impl must be "fast" or "default", not {impl!r}.')
        self.embed_dim, self.num_heads, self.dropout = embed_dim, num_heads, dropout
        self.bias, self.include_norm_add, self.impl = bias, include_norm_add, impl
        self.head_dim = embed_dim // num_heads
        self.scaling = self.head_dim**-0.5

    def _add_parameters(self, projections: list[tuple[str, str, int]]) -> None:
        """Take each input projection's weight name, bias name and number of parts.

        An optimizer's checkpoint goes by the order of the parameters: weights, biases, norm.
        """
        size = self.embed_dim
        self._projections = [*projections, ("out_proj_weight", "out_proj_bias", 1)]
        for name, _, parts in self._projections:
            self.register_parameter(name, nn.Parameter(torch.empty(parts * size, size)))
        for _, name, parts in self._projections:
            self.register_parameter(name, _vector(parts * size, self.bias))
        if self.include_norm_add:
            is_fast = self.impl == "fast"
            self.register_parameter("lyr_nrm_gamma_weights", _vector(size, is_fast))
            self.register_parameter("lyr_nrm_beta_weights", _vector(size, is_fast))
            self.lyr_nrm = None if is_fast else FusedLayerNorm(size, NORM_EPS)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight, bias, parts in self._projections:
            # The gain gives each part the range that it would have as a square matrix.
            nn.init.xavier_uniform_(getattr(self, weight), gain=((parts + 1) / 2) ** 0.5)
            if self.bias:
                nn.init.zeros_(getattr(self, bias))
        if self.include_norm_add and self.lyr_nrm is not None:
            self.lyr_nrm.reset_parameters()
        elif self.include_norm_add:
            nn.init.ones_(self.lyr_nrm_gamma_weights)
            nn.init.zeros_(self.lyr_nrm_beta_weights)

    def _project(self, query: Tensor, key: Tensor) -> list[Tensor]:
        """Return the queries, keys and values of each head."""
        raise NotImplementedError

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        is_training: bool = True,
    ) -> tuple[Tensor, None]:
        """Return (output, None). Dropout follows `is_training`, whatever the module's mode.

        Sequences are [time, batch, embed_dim]. `key_padding_mask` is [batch, keys] and `attn_mask`
        is [queries, keys]; what is not zero there is hidden.
        """
        is_over_time = attn_mask is not None
        require(
            not is_over_time or key_padding_mask is None,
            "Pass attn_mask or key_padding_mask, not both.",
        )
        require(
            not (is_over_time and self.mask_additive),
            "mask_additive is for key_padding_mask. Turn it off to use attn_mask.",
        )
        mask = attn_mask if is_over_time else key_padding_mask
        p = dropout_rate(self.dropout, is_training)
        qkv = self._project(self._normalize(query) if self.include_norm_add else query, key)
        context = attend(qkv, mask, is_over_time, self.mask_additive, p, self.scaling)
        output = F.linear(context, self.out_proj_weight, self.out_proj_bias)
        return (query + F.dropout(output, p) if self.include_norm_add else output), None

    def _normalize(self, query: Tensor) -> Tensor:
        if self.lyr_nrm is not None:
            return self.lyr_nrm(query)
        return normalize(query, self.lyr_nrm_gamma_weights, self.lyr_nrm_beta_weights)

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, {self.num_heads}, dropout={self.dropout}, bias={self.bias}"


def _vector(size: int, is_wanted: bool) -> nn.Parameter | None:
    return nn.Parameter(torch.empty(size)) if is_wanted else None
