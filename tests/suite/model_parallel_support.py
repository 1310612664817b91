"""What the checks of apex.transformer's parallelism share."""

from contextlib import contextmanager

import torch

from apex.transformer import parallel_state
from apex.transformer.pipeline_parallel import utils


@contextmanager
def layout(*sizes, **options):
    parallel_state.initialize_model_parallel(*sizes, **options)
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()


def use_microbatches(count, rows):
    ranks = parallel_state.get_data_parallel_world_size()
    utils._reconfigure_microbatch_calculator(0, None, count * rows * ranks, rows, ranks)


def own(whole, axis):
    """Return this tensor rank's part."""
    parts = whole.chunk(parallel_state.get_tensor_model_parallel_world_size(), axis)
    return parts[parallel_state.get_tensor_model_parallel_rank()]


def part_for(parameter, whole):
    is_split = getattr(parameter, "tensor_model_parallel", False)
    return own(whole, parameter.partition_dim) if is_split else whole


def same(actual, expected, tolerance=1e-10):
    actual, expected = (x.detach().cpu().double() for x in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
