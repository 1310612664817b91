"""The orders in which a rank runs the forward and backward passes of a step's microbatches."""

from __future__ import annotations

from typing import Any, Callable

from apex.transformer.pipeline_parallel import utils
from apex.transformer.pipeline_parallel.schedules.fwd_bwd_no_pipelining import (
    forward_backward_no_pipelining,
)
from apex.transformer.pipeline_parallel.schedules.fwd_bwd_pipelining_with_interleaving import (
    _forward_backward_pipelining_with_interleaving,
    check_microbatches,
)
from apex.transformer.pipeline_parallel.schedules.fwd_bwd_pipelining_without_interleaving import (
    forward_backward_pipelining_without_interleaving,
)

__all__ = ["get_forward_backward_func"]


def get_forward_backward_func(
    virtual_pipeline_model_parallel_size: int | None, pipeline_model_parallel_size: int
) -> Callable[..., list[Any]]:
    if pipeline_model_parallel_size == 1:
        return forward_backward_no_pipelining
    if virtual_pipeline_model_parallel_size is None:
        return forward_backward_pipelining_without_interleaving
    if utils._GLOBAL_NUM_MICROBATCHES_CALCULATOR is not None:
        check_microbatches(utils.get_num_microbatches(), pipeline_model_parallel_size)
    return _forward_backward_pipelining_with_interleaving
