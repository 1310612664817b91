"""Batch samplers that give each data-parallel rank its indices for one whole step.

`local_minibatch_size` may be changed between two batches.
"""

from collections.abc import Iterator

import torch


class _Sampler:
    def __init__(
        self,
        total_samples: int,
        consumed_samples: int,
        local_minibatch_size: int,
        data_parallel_rank: int,
        data_parallel_size: int,
    ) -> None:
        if min(total_samples, local_minibatch_size) < 1 or consumed_samples < 0:
            raise ValueError(
                f"total_samples ({total_samples}) and local_minibatch_size "
                f"({local_minibatch_size}) must be positive, and consumed_samples "
                f"({consumed_samples}) at least 0."
            )
        if not 0 <= data_parallel_rank < data_parallel_size:
            raise ValueError(
                f"data_parallel_rank is {data_parallel_rank}. It must be at least 0 and below "
                f"data_parallel_size, {data_parallel_size}."
            )
        self.total_samples = total_samples
        self.consumed_samples = consumed_samples
        self.local_minibatch_size = local_minibatch_size
        self.data_parallel_rank = data_parallel_rank
        self.data_parallel_size = data_parallel_size

    def __len__(self) -> int:
        return self.total_samples

    @property
    def _step(self) -> int:
        return self.local_minibatch_size * self.data_parallel_size


class MegatronPretrainingSampler(_Sampler):
    """Goes through the samples in order. A short last step may leave out the higher ranks."""

    def __init__(
        self,
        total_samples: int,
        consumed_samples: int,
        local_minibatch_size: int,
        data_parallel_rank: int,
        data_parallel_size: int,
        drop_last: bool = True,
    ) -> None:
        super().__init__(
            total_samples,
            consumed_samples,
            local_minibatch_size,
            data_parallel_rank,
            data_parallel_size,
        )
        if consumed_samples >= total_samples:
            raise RuntimeError(
                f"{consumed_samples} of {total_samples} samples are consumed, so none is left. "
                "Lower consumed_samples."
            )
        self.drop_last = drop_last

    def __iter__(self) -> Iterator[list[int]]:
        position = self.consumed_samples
        while position + (self._step if self.drop_last else 1) <= self.total_samples:
            start = position + self.data_parallel_rank * self.local_minibatch_size
            end = min(start + self.local_minibatch_size, self.total_samples)
            position += self._step
            if start < end:
                yield list(range(start, end))


class MegatronPretrainingRandomSampler(_Sampler):
    """Gives each rank a block of the samples, which it shuffles anew in each epoch."""

    def __iter__(self) -> Iterator[list[int]]:
        block = self.total_samples // self._step * self.local_minibatch_size
        if not block:
            raise ValueError(
                f"A step takes {self._step} samples, but there are only {self.total_samples}. "
                "Lower local_minibatch_size."
            )
        per_epoch = block * self.data_parallel_size
        self.epoch, taken = divmod(self.consumed_samples, per_epoch)
        generator = torch.Generator().manual_seed(self.epoch)
        order = torch.randperm(block, generator=generator, device="cpu")
        order += self.data_parallel_rank * block
        start = taken // self.data_parallel_size
        while (end := start + self.local_minibatch_size) <= block:
            self.consumed_samples += self._step
            yield order[start:end].tolist()
            start = end
        # What is too little for a batch is skipped, or the next epoch would never begin.
        self.consumed_samples = (self.epoch + 1) * per_epoch
