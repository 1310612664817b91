import importlib

import pytest

from apex._compat import torch_is_before

from . import (
    sharded_checks_checkpoints,
    sharded_checks_gradients,
    sharded_checks_options,
    sharded_checks_overlap,
    sharded_checks_pools,
    sharded_checks_steps,
    sharded_checks_subclass,
)
from .parallel_ranks import checks_of, pass_on_every_rank

# The checks also divide 4 ranks into pairs. NCCL takes only one rank for each GPU.
JOBS = [
    ("gloo", "cpu", 4),
    pytest.param("gloo", "cuda", 2, marks=pytest.mark.gpu),
    pytest.param("gloo", "cuda", 4, marks=pytest.mark.gpu),
    pytest.param("nccl", "cuda", 1, marks=pytest.mark.gpu),
]


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize(("backend", "where", "size"), JOBS)
def test_every_check_passes_on_every_rank(backend, where, size, tmp_path):
    if not torch_is_before(2, 4):  # once, for all forked ranks
        importlib.import_module("torch.distributed.checkpoint.state_dict")
    checks = checks_of(
        sharded_checks_steps,
        sharded_checks_gradients,
        sharded_checks_overlap,
        sharded_checks_checkpoints,
        sharded_checks_options,
        sharded_checks_subclass,
        sharded_checks_pools,
    )
    pass_on_every_rank(checks, backend, where, size, tmp_path)
