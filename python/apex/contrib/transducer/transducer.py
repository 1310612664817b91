"""The joint and the loss of an RNN transducer.

A sequence is a lattice of frames by steps. Lattices are padded to [batch, frames, steps, width],
or packed one after another into [rows, width], where `batch_offset` holds the end of each.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from apex._dispatch.contrib import joint, transducer_loss

__all__ = ["TransducerJoint", "TransducerLoss"]


class TransducerJoint(nn.Module):
    """Add each frame of the encoder's output to each step of the predictor's.

    Then come a ReLU and, in training, dropout, if asked for. With `probe_mask`, each call that
    applies either appends to `mask_probe` which elements passed. `opt` and `fwd_tile_size` have no
    effect.
    """

    def __init__(
        self,
        pack_output: bool = False,
        relu: bool = False,
        dropout: bool = False,
        opt: int = 1,
        fwd_tile_size: int = 4,
        dropout_prob: float = 0,
        probe_mask: bool = False,
    ) -> None:
        super().__init__()
        if not 0 <= dropout_prob <= 1:
            raise ValueError(f"dropout_prob must be from 0 to 1, but is {dropout_prob}.")
        self.pack_output, self.relu, self.dropout = pack_output, relu, dropout
        self.opt, self.fwd_tile_size, self.dropout_prob = opt, fwd_tile_size, dropout_prob
        self.mask_probe: list[Tensor] | None = [] if probe_mask and (relu or dropout) else None

    def forward(
        self,
        f: Tensor,
        g: Tensor,
        f_len: Tensor,
        g_len: Tensor,
        batch_offset: Tensor | None = None,
        packed_batch: int = 0,
    ) -> Tensor:
        """Join f [batch, frames, hidden] and g [batch, steps, hidden]. Padding is zero."""
        if not self.pack_output:
            batch_offset, packed_batch = None, 0
        elif batch_offset is None or (packed_batch <= 0 and f.numel() > 0):
            raise ValueError(
                "With pack_output=True, pass batch_offset=torch.cumsum(f_len * g_len, 0), and its "
                "last value as packed_batch."
            )
        output = joint.call(f, g, f_len, g_len, batch_offset, packed_batch, bool(self.relu))
        mask = None
        if self.dropout and self.training:
            output, mask = torch.native_dropout(output, self.dropout_prob, True)
        if self.mask_probe is not None and (self.relu or mask is not None):
            self.mask_probe.append(output > 0 if self.relu else mask)
        return output


class TransducerLoss(nn.Module):
    """The negative log likelihood of each sequence's labels, from the logits of its lattice.

    The softmax is always fused, so `fuse_softmax_backward` and `opt` have no effect.
    """

    def __init__(
        self, fuse_softmax_backward: bool = True, opt: int = 1, packed_input: bool = False
    ) -> None:
        super().__init__()
        self.fuse_softmax_backward, self.opt = fuse_softmax_backward, opt
        self.packed_input = packed_input

    def forward(
        self,
        x: Tensor,
        label: Tensor,
        f_len: Tensor,
        y_len: Tensor,
        blank_idx: int,
        batch_offset: Tensor | None = None,
        max_f_len: int | None = None,
        debug_list: list[Tensor] | None = None,
    ) -> Tensor:
        """Return a loss for each sequence. An empty `debug_list` receives alpha and beta."""
        if not self.packed_input:
            batch_offset = None
        elif batch_offset is None:
            raise ValueError(
                "With packed_input=True, pass batch_offset=torch.cumsum(f_len * (y_len + 1), 0)."
            )
        losses, nodes = transducer_loss.call(x, label, f_len, y_len, batch_offset, blank_idx)
        if debug_list is not None and not debug_list:
            if batch_offset is not None:
                frames = int(f_len.max() if max_f_len is None else max_f_len)
                nodes = _unpacked(nodes, f_len, y_len + 1, frames, label.shape[1] + 1)
            debug_list.extend(nodes[..., :2].to(losses.dtype).unbind(-1))
        return losses


def _unpacked(rows: Tensor, f_len: Tensor, g_len: Tensor, frames: int, steps: int) -> Tensor:
    in_f = torch.arange(frames, device=rows.device) < f_len[:, None]
    in_g = torch.arange(steps, device=rows.device) < g_len[:, None]
    is_node = in_f[:, :, None] & in_g[:, None]
    padded = rows.new_zeros(*is_node.shape, rows.shape[1])
    padded[is_node] = rows[: int(is_node.sum())]
    return padded
