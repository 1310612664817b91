from __future__ import annotations

from torch import Tensor

from apex.contrib.multihead_attn._attention import project
from apex.contrib.multihead_attn._layer import AttentionLayer, require


class SelfMultiheadAttn(AttentionLayer):
    """Attention of `query` to itself; `key` and `value` are not read.

    The rows of `in_proj_weight` are ordered [heads, 3, head_dim], where torch's are
    [3, heads, head_dim]. `include_norm_add` gives query + dropout(attention(norm(query))), and
    `impl` chooses only the names of that norm's parameters. With `mask_additive`,
    `key_padding_mask` is added to the scores.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
        separate_qkv_params: bool = False,
        mask_additive: bool = False,
    ) -> None:
        super().__init__(embed_dim, num_heads, dropout, bias, include_norm_add, impl)
        require(
            not (mask_additive and include_norm_add),
            "mask_additive does not go with include_norm_add. Turn one of them off.",
        )
        require(
            not mask_additive or bias or impl != "fast",
            'mask_additive needs bias=True or impl="default".',
        )
        self.separate_qkv_params, self.mask_additive = separate_qkv_params, mask_additive
        if separate_qkv_params:
            self._add_parameters([(f"{part}_weight", f"{part}_bias", 1) for part in "qkv"])
        else:
            self._add_parameters([("in_proj_weight", "in_proj_bias", 3)])

    def _project(self, query: Tensor, key: Tensor) -> list[Tensor]:
        heads = self.num_heads
        if not self.separate_qkv_params:
            return project(query, self.in_proj_weight, self.in_proj_bias, heads, 3)
        return [
            *project(query, self.q_weight, self.q_bias, heads, 1),
            *project(query, self.k_weight, self.k_bias, heads, 1),
            *project(query, self.v_weight, self.v_bias, heads, 1),
        ]
