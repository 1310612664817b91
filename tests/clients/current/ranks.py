"""Runs a test file's `on_each_rank(device, folder)` in a distributed job."""

import importlib
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def launch(module, device, folder):
    """Return what rank 0 returned."""
    size = 2 if device == "cpu" else 1  # NCCL takes only one rank for each GPU.
    shared = {**os.environ, "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    shared.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    shared.update(OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1", DS_ACCELERATOR=device)
    if device == "cpu":
        shared.update(CUDA_VISIBLE_DEVICES="", ACCELERATE_USE_CPU="true")
    command = [sys.executable, __file__, module, device, folder]
    ranks = [
        subprocess.Popen(command, env={**shared, "RANK": rank, "LOCAL_RANK": rank})
        for rank in map(str, range(size))
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    return torch.load(folder / "0.pt", weights_only=True)


def main(module, device, folder):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    on_each_rank = importlib.import_module(module).on_each_rank
    dist.init_process_group(
        "gloo" if device == "cpu" else "cuda:nccl,cpu:gloo",
        store=dist.FileStore(f"{folder}/store", size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=120),
    )
    torch.save(on_each_rank(device, Path(folder)), f"{folder}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
