"""DeepSpeed's ZeRO around FusedAdam, beside the same job with torch's AdamW."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("deepspeed"), reason="not run: DeepSpeed is not installed"
)
# NCCL takes only one rank for each GPU.
JOBS = [("cpu", 2), pytest.param(("cuda", 1), marks=pytest.mark.gpu)]


@pytest.fixture(scope="module", params=JOBS, ids=["cpu", "cuda"])
def results(request, tmp_path_factory):
    (accelerator, size), folder = request.param, tmp_path_factory.mktemp("zero")
    shared = {"DS_ACCELERATOR": accelerator, "WORLD_SIZE": str(size), "OMP_NUM_THREADS": "1"}
    shared.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1")
    command = [sys.executable, Path(__file__).with_name("zero.py"), folder]
    ranks = [
        subprocess.Popen(command, env={**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank})
        for rank in map(str, range(size))
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    return torch.load(folder / "0.pt", weights_only=True)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("name", ["apex", "capturable"])
def test_zero_reaches_adamws_weights_and_resumes(results, name, stage):
    ours, theirs = results[name, stage], results["torch", stage]
    assert (theirs["unbroken"] - theirs["start"]).abs().max() > 0.03
    torch.testing.assert_close(ours["unbroken"], theirs["unbroken"], rtol=0, atol=1e-5)
    assert torch.equal(ours["resumed"], ours["unbroken"])
    assert ours["counts"] == [6] * (5 if stage == 3 else 2)
    assert ours["steps"] == [6, 6]
