from __future__ import annotations

from torch import Tensor

from apex.contrib.multihead_attn._attention import project
from apex.contrib.multihead_attn._layer import AttentionLayer, require


class EncdecMultiheadAttn(AttentionLayer):
    """Attention of `query` to `key`, which also gives the values; `value` is not read.

    The rows of `in_proj_weight_kv` are ordered [heads, 2, head_dim]. `include_norm_add` gives
    query + dropout(attention(norm(query), key)), and `impl` chooses only the names of that norm's
    parameters.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
    ) -> None:
        super().__init__(embed_dim, num_heads, dropout, bias, include_norm_add, impl)
        require(not bias or impl != "fast", 'bias=True needs impl="default".')
        self._add_parameters(
            [("in_proj_weight_q", "in_proj_bias_q", 1), ("in_proj_weight_kv", "in_proj_bias_kv", 2)]
        )

    def _project(self, query: Tensor, key: Tensor) -> list[Tensor]:
        return [
            *project(query, self.in_proj_weight_q, self.in_proj_bias_q, self.num_heads, 1),
            *project(key, self.in_proj_weight_kv, self.in_proj_bias_kv, self.num_heads, 2),
        ]
