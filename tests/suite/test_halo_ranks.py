import pytest

from . import halo_checks
from .parallel_ranks import checks_of, pass_on_every_rank

# Four ranks also form two pairs.
JOBS = [
    ("gloo", "cpu", 4),
    pytest.param("gloo", "cuda", 2, marks=pytest.mark.gpu),
    pytest.param("gloo", "cuda", 4, marks=pytest.mark.gpu),
    pytest.param("nccl", "cuda", 1, marks=pytest.mark.gpu),
]


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize(("backend", "where", "size"), JOBS)
def test_every_check_passes_on_every_rank(backend, where, size, tmp_path):
    pass_on_every_rank(checks_of(halo_checks), backend, where, size, tmp_path)
