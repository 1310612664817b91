import pytest

from .old_torch import require_torch
from .parallel_ranks import checks_of, pass_on_every_rank

JOBS = [
    ("gloo", "cpu", 2),
    ("gloo", "cpu", 4),
    pytest.param("gloo", "cuda", 2, marks=pytest.mark.gpu),
    pytest.param("nccl", "cuda", 1, marks=pytest.mark.gpu),
]


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize(("backend", "where", "size"), JOBS)
def test_every_check_passes_on_every_rank(backend, where, size, tmp_path):
    require_torch((2, 5), "torch.distributed.tensor")
    from . import layer_checks_sharded

    pass_on_every_rank(checks_of(layer_checks_sharded), backend, where, size, tmp_path)
