"""Which ranks form which groups. A rank is (p * data + d) * tensor + t."""

from __future__ import annotations


def groups_of(
    tensor: int, pipeline: int, data: int, split: int | None, amax: bool
) -> dict[str, list[list[int]]]:
    """Return the ranks of every group, by its kind."""
    ts, ps, ds = range(tensor), range(pipeline), range(data)

    def rank(p: int, d: int, t: int) -> int:
        return (p * data + d) * tensor + t

    def across(*stages: int) -> list[list[int]]:
        return [[rank(p, d, t) for p in sorted(set(stages))] for d in ds for t in ts]

    # Without a decoder on stages of its own, the first stage stands for both sides.
    decoder = split if split and pipeline > 1 else 0
    groups = {
        "data_parallel": [[rank(p, d, t) for d in ds] for p in ps for t in ts],
        "model_parallel": [[rank(p, d, t) for p in ps for t in ts] for d in ds],
        "tensor_model_parallel": [[rank(p, d, t) for t in ts] for p in ps for d in ds],
        "pipeline_model_parallel": across(*ps),
        "embedding": across(0, decoder, pipeline - 1),
        "position_embedding": across(0, decoder),
        "encoder_relative_position_embedding": across(*ps[:decoder]) if decoder else across(0),
        "decoder_relative_position_embedding": across(*ps[decoder:]) if decoder else across(0),
    }
    if amax:
        groups["amax_reduction"] = [[rank(p, d, t) for d in ds for t in ts] for p in ps]
    return groups
