import pytest
import torch

from . import model_parallel_checks_layers, model_parallel_checks_schedules
from .parallel_ranks import checks_of, pass_on_every_rank

JOBS = [
    ("gloo", "cpu", 4),
    pytest.param("gloo", "cuda", 2, marks=pytest.mark.gpu),
    pytest.param("nccl", "cuda", 1, marks=pytest.mark.gpu),
]


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize(("backend", "where", "size"), JOBS)
def test_every_check_passes_on_every_rank(backend, where, size, tmp_path, monkeypatch):
    if where == "cpu" and torch.cuda.is_available():
        # apex.transformer takes the GPU whenever PyTorch sees one.
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
        monkeypatch.setenv("HIP_VISIBLE_DEVICES", "-1")
    checks = checks_of(model_parallel_checks_layers, model_parallel_checks_schedules)
    pass_on_every_rank(checks, backend, where, size, tmp_path)
