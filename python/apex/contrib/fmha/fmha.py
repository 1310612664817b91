from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from apex.contrib.fmha import _packed


class FMHAFun:
    """Called like an autograd function. The gradient is that of PyTorch's attention."""

    @staticmethod
    def apply(
        qkv: Tensor,
        cu_seqlens: Tensor,
        p_dropout: float,
        max_s: int,
        is_training: bool,
        zero_tensors: bool = False,
    ) -> Tensor:
        """Take [tokens, 3, heads, head_dim] and return [tokens, heads, head_dim].

        Sequence i is the rows from cu_seqlens[i] to cu_seqlens[i + 1], at most `max_s` of them.
        Rows past the last sequence give zeros, whatever `zero_tensors` says.
        """
        _packed.check(qkv, cu_seqlens, p_dropout, max_s)
        return _packed.attend(qkv, cu_seqlens, int(max_s), p_dropout if is_training else 0.0)


class FMHA(nn.Module):
    """FMHAFun with the sizes and dropout of a BERT configuration. It has no parameters."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.p_dropout = config.attention_probs_dropout_prob
        self.h, self.hidden_size = config.num_attention_heads, config.hidden_size
        if self.h < 1 or self.hidden_size % self.h:
            raise AssertionError(
                f"hidden_size ({self.hidden_size}) must be a multiple of "
                f"num_attention_heads ({self.h})."
            )
        self.d = self.hidden_size // self.h

    def forward(
        self,
        qkv: Tensor,
        cu_seqlens: Tensor,
        max_s: int,
        is_training: bool = True,
        zero_tensors: bool = False,
    ) -> Tensor:
        """Take [tokens, 3 * hidden_size], or a view of that, and return [tokens, hidden_size]."""
        qkv = qkv.reshape(-1, 3, self.h, self.d)
        context = FMHAFun.apply(qkv, cu_seqlens, self.p_dropout, max_s, is_training, zero_tensors)
        return context.flatten(1)
