import pytest

from . import parallel_checks_batch_norm, parallel_checks_gradients, parallel_checks_training
from .parallel_ranks import checks_of, pass_on_every_rank

JOBS = [
    ("gloo", "cpu", 2),
    pytest.param("gloo", "cuda", 2, marks=pytest.mark.gpu),
    # NCCL takes only one rank for each GPU.
    pytest.param("nccl", "cuda", 1, marks=pytest.mark.gpu),
]


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize(("backend", "where", "size"), JOBS)
def test_every_check_passes_on_every_rank(backend, where, size, tmp_path):
    checks = checks_of(
        parallel_checks_gradients, parallel_checks_batch_norm, parallel_checks_training
    )
    pass_on_every_rank(checks, backend, where, size, tmp_path)
