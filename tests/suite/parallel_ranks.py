"""Starts the ranks once for many checks: a start costs more than all of them."""

import json
import multiprocessing
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from .gloo_on_gpu import carry_dtensors
from .old_torch import lacking

NOT_RUN = "not run"


def checks_of(*modules):
    """Return the functions `check_*(device, rank, size)` by name."""
    return {
        name.removeprefix("check_"): function
        for module in modules
        for name, function in vars(module).items()
        if name.startswith("check_")
    }


def run(checks, backend, device, size, folder, rank):
    """Write each check's traceback, or None. After a failure the ranks are out of step, so stop."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    if device == "cuda":
        torch.cuda.set_device(0)
        if backend == "gloo":
            carry_dtensors()
    store = dist.FileStore(f"{folder}/store", size)
    timeout = timedelta(seconds=120)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    results = {}
    for name, check in checks.items():
        torch.manual_seed(0)
        try:
            check(device, rank, size)
            results[name] = None
        except BaseException as error:
            # What PyTorch lacks stops every rank at the same point.
            skipped = isinstance(error, pytest.skip.Exception) or lacking(error)
            results[name] = NOT_RUN if skipped else traceback.format_exc()
        Path(folder, f"{rank}.json").write_text(json.dumps(results))
        if results[name] not in (None, NOT_RUN):
            sys.exit(1)
    dist.barrier()
    # Old PyTorch holds the GIL while it joins gloo's workers, which can be waiting for that. A fork
    # ends without running destructors, so it need not take the risk.
    if torch.cuda.is_available():
        dist.destroy_process_group()


def pass_on_every_rank(checks, backend, device, size, folder):
    import torch._dynamo  # once, for all forked ranks

    # A fork saves importing torch again, but autograd's threads for a GPU do not survive one.
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
    ranks = [
        context.Process(target=run, args=(checks, backend, device, size, folder, rank))
        for rank in range(size)
    ]
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(timeout=300)
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()
                process.join()
    results = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    failures = [trace for result in results for trace in result.values()]
    failures = [trace for trace in failures if trace not in (None, NOT_RUN)]
    assert not failures, "\n".join(failures)
    assert [list(result) for result in results] == [list(checks)] * size
    assert [process.exitcode for process in ranks] == [0] * size
    if left_out := [name for name, trace in results[0].items() if trace]:
        pytest.skip(f"not run: this PyTorch is too old for {', '.join(left_out)}; the rest passed")
