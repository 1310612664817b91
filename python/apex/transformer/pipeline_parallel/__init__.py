"""Runs a step's microbatches through a model whose layers are spread over the ranks."""

from apex.transformer.pipeline_parallel import p2p_communication, schedules, utils
from apex.transformer.pipeline_parallel.schedules import get_forward_backward_func
from apex.transformer.pipeline_parallel.schedules.common import build_model

__all__ = ["build_model", "get_forward_backward_func", "p2p_communication", "schedules", "utils"]
