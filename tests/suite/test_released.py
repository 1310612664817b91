"""What each release stored resumes to the weights that the release itself reached."""

import functools
import pickle
from pathlib import Path

import pytest
import torch

from .amp_support import fresh_amp  # noqa: F401
from .old_torch import require_torch
from .optimizing import through_distributed_checkpoint
from .released_runs import RUNS, start, train

FILES = sorted((Path(__file__).parent / "released").glob("*.pt"))
UNSHARDED = [name for name in RUNS if not name.startswith("Distributed")]
each_file = pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)


@functools.cache
def runs_in(file):
    return torch.load(file, weights_only=False)


def check(parts, run):
    # Processors differ in their last bits, which can flip a 16-bit one.
    eps = torch.finfo(parts["model"][0].weight.dtype).eps
    weights = train(parts, run["batches"])
    torch.testing.assert_close(weights, run["weights"], rtol=eps, atol=max(eps / 8, 1e-6))


def resume(name, run, device):
    parts = start(name, device)
    for key, part in parts.items():
        part.load_state_dict(run["checkpoint"][key])
    return parts


def test_the_first_release_is_there_whole():
    assert list(runs_in(FILES[0].with_stem("8480538"))) == list(RUNS)


@each_file
@pytest.mark.parametrize("name", UNSHARDED)
def test_a_checkpoint_resumes(device, file, name):
    check(resume(name, runs_in(file)[name], device), runs_in(file)[name])


@each_file
@pytest.mark.parametrize("name", [name for name in UNSHARDED if not name.startswith("amp")])
def test_a_pickled_optimizer_carries_on(file, name):
    check(pickle.loads(runs_in(file)[name]["pickle"]), runs_in(file)[name])


def test_a_distributed_checkpoint_of_the_first_release_loads_as_a_partial_one():
    require_torch((2, 4), "partial loads")

    def as_released(states):
        for state in states["state"].values():
            del state["step"]
        for key in ("adam_w_mode", "maximize", "counted_step", "highest_step"):
            del states["param_groups"][0][key]

    run = runs_in(FILES[0].with_stem("8480538"))["FusedAdam"]
    first, second = resume("FusedAdam", run, "cpu"), start("FusedAdam")
    for state in first["optimizer"].state.values():
        state["step"] = 4
    through_distributed_checkpoint(*first.values(), *second.values(), thin_out=as_released)
    check(second, run)
