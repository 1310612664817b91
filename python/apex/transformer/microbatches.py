"""How many microbatches make a step, for a constant or a growing global batch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from apex.transformer._checks import require
from apex.transformer.log_util import get_transformer_logger

__all__ = [
    "ConstantNumMicroBatches",
    "NumMicroBatchesCalculator",
    "RampupBatchsizeNumMicroBatches",
    "build_num_microbatches_calculator",
]


def _count(total: int, micro: int, ranks: int, exact: bool = True) -> int:
    require(
        min(total, micro, ranks) > 0 and not (exact and total % (micro * ranks)),
        f"The global batch size {total} must be a positive multiple of the micro batch size "
        f"{micro} times the data-parallel size {ranks}.",
    )
    return total // (micro * ranks)


class NumMicroBatchesCalculator(ABC):
    num_micro_batches: int
    current_global_batch_size: int
    micro_batch_size: int

    def get(self) -> int:
        return self.num_micro_batches

    def get_current_global_batch_size(self) -> int:
        return self.current_global_batch_size

    @abstractmethod
    def update(self, consumed_samples: int, consistency_check: bool) -> None:
        """Move to the batch size that follows this many samples."""


class ConstantNumMicroBatches(NumMicroBatchesCalculator):
    def __init__(
        self, global_batch_size: int, micro_batch_size: int, data_parallel_size: int
    ) -> None:
        self.num_micro_batches = _count(global_batch_size, micro_batch_size, data_parallel_size)
        self.current_global_batch_size = global_batch_size
        self.micro_batch_size = micro_batch_size

    def update(self, consumed_samples: int, consistency_check: bool) -> None:
        """The batch size does not depend on the samples."""


class RampupBatchsizeNumMicroBatches(NumMicroBatchesCalculator):
    """Grows the batch by equal increments, evenly spaced over `ramup_samples` samples."""

    def __init__(
        self,
        start_batch_size: int,
        batch_size_increment: int,
        ramup_samples: int,
        global_batch_size: int,
        micro_batch_size: int,
        data_parallel_size: int,
    ) -> None:
        growth = global_batch_size - start_batch_size
        require(
            batch_size_increment > 0 and growth >= 0 and growth % batch_size_increment == 0,
            f"Increments of {batch_size_increment} do not lead from a batch of {start_batch_size} "
            f"up to {global_batch_size}. Choose a positive increment that divides the difference.",
        )
        require(ramup_samples >= 0, f"The ramp has {ramup_samples} samples. Give it 0 or more.")
        self.start_batch_size = start_batch_size
        self.batch_size_increment = batch_size_increment
        self.ramup_samples = ramup_samples
        self.global_batch_size = global_batch_size
        self.micro_batch_size = micro_batch_size
        self.data_parallel_size = data_parallel_size
        self.update(0, False)

    def update(self, consumed_samples: int, consistency_check: bool) -> None:
        size = self.global_batch_size
        if consumed_samples < self.ramup_samples:
            increments = (size - self.start_batch_size) // self.batch_size_increment
            taken = int(consumed_samples * increments // self.ramup_samples)
            size = self.start_batch_size + taken * self.batch_size_increment
        self.num_micro_batches = _count(
            size, self.micro_batch_size, self.data_parallel_size, consistency_check
        )
        self.current_global_batch_size = size


def build_num_microbatches_calculator(
    rank: int,
    rampup_batch_size: Sequence[int | str] | None,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
) -> NumMicroBatchesCalculator:
    sizes = global_batch_size, micro_batch_size, data_parallel_size
    calculator: NumMicroBatchesCalculator
    if rampup_batch_size is None:
        calculator = ConstantNumMicroBatches(*sizes)
    else:
        require(
            len(rampup_batch_size) == 3,
            f"rampup_batch_size is {rampup_batch_size}. Pass [start, increment, samples] or None.",
        )
        start, increment, samples = map(int, rampup_batch_size)
        calculator = RampupBatchsizeNumMicroBatches(start, increment, samples, *sizes)
    if rank == 0:
        get_transformer_logger(__name__).info("A step has %d microbatches.", calculator.get())
    return calculator
