import importlib
from functools import partial

import pytest

from . import dtensor_checks_steps as steps
from . import dtensor_checks_training as training
from .old_torch import require_torch
from .parallel_ranks import checks_of, pass_on_every_rank


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_every_check_passes_on_four_ranks_and_then_on_two(device, tmp_path):
    require_torch((2, 5), "a public DTensor")
    for name in ("checkpoint.state_dict", "tensor.parallel", "fsdp"):
        importlib.import_module(f"torch.distributed.{name}")  # once, for all forked ranks
    llamas = partial(
        training.llamas_follow_the_unsharded_ones, expected=training.unsharded_llamas()
    )
    checks = {
        **checks_of(steps, training),
        "llamas": partial(llamas, folder=tmp_path),
        "resuming": partial(training.every_optimizer_resumes_at_another_size, folder=tmp_path),
    }
    skipped = None
    for size, more in ((4, {}), (2, {"compiled": steps.a_compiled_step_takes_dtensors})):
        (folder := tmp_path / str(size)).mkdir()
        try:
            pass_on_every_rank(checks | more, "gloo", device, size, folder)
        except pytest.skip.Exception as some_were_left_out:
            skipped = some_were_left_out
    if skipped:
        raise skipped
