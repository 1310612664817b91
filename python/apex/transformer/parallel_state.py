"""This rank's place among the tensor-, pipeline- and data-parallel groups.

A rank or size that was set overrides the group's, so a model can be built before any group exists.
"""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from apex.transformer._checks import require
from apex.transformer._layout import groups_of

_TENSOR, _PIPELINE, _DATA = "tensor_model_parallel", "pipeline_model_parallel", "data_parallel"

# The groups that hold this rank, and their global ranks, by kind.
_groups: dict[str, dist.ProcessGroup] = {}
_ranks: dict[str, list[int]] = {}
_set: dict[str, Any] = {}


def initialize_model_parallel(
    tensor_model_parallel_size_: int = 1,
    pipeline_model_parallel_size_: int = 1,
    virtual_pipeline_model_parallel_size_: int | None = None,
    pipeline_model_parallel_split_rank_: int | None = None,
    use_fp8_: bool = False,
    init_mpi_proc_group: bool = False,
    *,
    default_backend: str | None = None,
    p2p_backend: str | None = None,
) -> None:
    """Make the groups. Every rank must call this. A backend of None is the world's."""
    require(dist.is_initialized(), "Call torch.distributed.init_process_group() first.")
    require(not _groups, "The groups already exist. Call destroy_model_parallel() first.")
    for backend in (default_backend, p2p_backend):
        known = backend in (None, "nccl", "ucc", "gloo")
        require(known, f"Unknown backend {backend!r}. Pass None, 'nccl', 'ucc' or 'gloo'.")
    world, rank = dist.get_world_size(), dist.get_rank()
    tensor = min(tensor_model_parallel_size_, world)
    pipeline = min(pipeline_model_parallel_size_, world)
    virtual, split = virtual_pipeline_model_parallel_size_, pipeline_model_parallel_split_rank_
    if min(tensor, pipeline) < 1 or world % (tensor * pipeline):
        raise RuntimeError(
            f"{world} ranks cannot be divided into a tensor size of {tensor} and a pipeline size "
            f"of {pipeline}. Choose positive sizes whose product divides {world}."
        )
    require(
        virtual is None or (pipeline > 2 and virtual > 0),
        f"A virtual size must be positive and needs more than 2 pipeline stages, but it is "
        f"{virtual} with {pipeline}. Pass None, or add stages.",
    )
    require(
        split is None or pipeline == 1 or 0 <= split < pipeline,
        f"The split rank is {split}. It must be one of the stages 0 to {pipeline - 1}.",
    )
    if init_mpi_proc_group:
        if not dist.is_mpi_available():
            raise RuntimeError("This PyTorch was built without MPI. Leave out init_mpi_proc_group.")
        dist.new_group(backend="mpi")

    layout = groups_of(tensor, pipeline, world // (tensor * pipeline), split, use_fp8_)
    made: dict[tuple[Any, ...], dist.ProcessGroup] = {}
    for kind, groups in layout.items():
        backend = (p2p_backend if kind == _PIPELINE else None) or default_backend
        for ranks in groups:
            # A group costs threads and memory, so those with little traffic serve several kinds.
            is_quiet = len(ranks) == 1 or kind.endswith("embedding")
            key = None if is_quiet else kind, backend, *ranks
            if key not in made:
                made[key] = dist.new_group(ranks, backend=backend)
            if rank in ranks:
                _groups[kind], _ranks[kind] = made[key], ranks
    if virtual is not None:
        _set.update(virtual_rank=0, virtual_size=virtual)
    if split is not None:
        _set.update(split=split)


def destroy_model_parallel() -> None:
    """Forget the groups, and every value that was set."""
    for state in (_groups, _ranks, _set):
        state.clear()


def model_parallel_is_initialized() -> bool:
    return bool(_groups)


def is_unitialized() -> bool:
    return not _groups


def _group(kind: str, remedy: str = "") -> dist.ProcessGroup:
    require(_groups, f"There is no {kind} group yet. Call initialize_model_parallel() first.")
    require(kind in _groups, f"This rank has no {kind} group. {remedy}")
    return _groups[kind]


def _members(kind: str) -> list[int]:
    _group(kind)
    return _ranks[kind]


def _rank(kind: str) -> int:
    rank = _set.get(f"{kind}_rank")
    return dist.get_rank(_group(kind)) if rank is None else rank


def _size(kind: str) -> int:
    size = _set.get(f"{kind}_size")
    return len(_members(kind)) if size is None else size


def get_model_parallel_group() -> dist.ProcessGroup:
    return _group("model_parallel")


def get_tensor_model_parallel_group() -> dist.ProcessGroup:
    return _group(_TENSOR)


def get_tensor_model_parallel_rank() -> int:
    return _rank(_TENSOR)


def get_tensor_model_parallel_world_size() -> int:
    return _size(_TENSOR)


def set_tensor_model_parallel_rank(rank: int | None) -> None:
    _set[f"{_TENSOR}_rank"] = rank


def set_tensor_model_parallel_world_size(world_size: int | None) -> None:
    _set[f"{_TENSOR}_size"] = world_size


def get_pipeline_model_parallel_group() -> dist.ProcessGroup:
    return _group(_PIPELINE)


def get_pipeline_model_parallel_rank() -> int:
    return _rank(_PIPELINE)


def get_pipeline_model_parallel_world_size() -> int:
    return _size(_PIPELINE)


def set_pipeline_model_parallel_rank(rank: int | None) -> None:
    _set[f"{_PIPELINE}_rank"] = rank


def set_pipeline_model_parallel_world_size(world_size: int | None) -> None:
    _set[f"{_PIPELINE}_size"] = world_size


def get_data_parallel_group() -> dist.ProcessGroup:
    return _group(_DATA)


def get_data_parallel_rank() -> int:
    return _rank(_DATA)


def get_data_parallel_world_size() -> int:
    return _size(_DATA)


def get_virtual_pipeline_model_parallel_rank() -> int | None:
    return _set.get("virtual_rank")


def set_virtual_pipeline_model_parallel_rank(rank: int | None) -> None:
    _set["virtual_rank"] = rank


def get_virtual_pipeline_model_parallel_world_size() -> int | None:
    return _set.get("virtual_size")


def set_virtual_pipeline_model_parallel_world_size(size: int | None) -> None:
    _set["virtual_size"] = size


def get_pipeline_model_parallel_split_rank() -> int | None:
    return _set.get("split")


def set_pipeline_model_parallel_split_rank(rank: int | None) -> None:
    _set["split"] = rank


def get_amax_reduction_group() -> dist.ProcessGroup:
    return _group("amax_reduction", "Initialize with use_fp8_=True.")


def _embedding_group(kind: str) -> dist.ProcessGroup:
    return _group(kind, f"Ask is_rank_in_{kind}_group() first.")


def get_position_embedding_group() -> dist.ProcessGroup:
    return _embedding_group("position_embedding")


def is_rank_in_position_embedding_group() -> bool:
    return "position_embedding" in _groups


def get_encoder_relative_position_embedding_group() -> dist.ProcessGroup:
    return _embedding_group("encoder_relative_position_embedding")


def is_rank_in_encoder_relative_position_embedding_group() -> bool:
    return "encoder_relative_position_embedding" in _groups


def get_decoder_relative_position_embedding_group() -> dist.ProcessGroup:
    return _embedding_group("decoder_relative_position_embedding")


def is_rank_in_decoder_relative_position_embedding_group() -> bool:
    return "decoder_relative_position_embedding" in _groups


def get_embedding_group() -> dist.ProcessGroup:
    return _embedding_group("embedding")


def is_rank_in_embedding_group(ignore_virtual: bool = False) -> bool:
    """At the pipeline's ends only the outermost virtual stage counts, unless that is ignored."""
    if "embedding" not in _groups:
        return False
    if is_pipeline_first_stage(True) or is_pipeline_last_stage(True):
        return is_pipeline_first_stage(ignore_virtual) or is_pipeline_last_stage(ignore_virtual)
    return True


def get_tensor_model_parallel_src_rank() -> int:
    return _members(_TENSOR)[0]


def get_data_parallel_src_rank() -> int:
    return _members(_DATA)[0]


def get_pipeline_model_parallel_first_rank() -> int:
    return _members(_PIPELINE)[0]


def get_pipeline_model_parallel_last_rank() -> int:
    return _members(_PIPELINE)[-1]


def get_pipeline_model_parallel_next_rank() -> int:
    return _members(_PIPELINE)[(_rank(_PIPELINE) + 1) % _size(_PIPELINE)]


def get_pipeline_model_parallel_prev_rank() -> int:
    return _members(_PIPELINE)[(_rank(_PIPELINE) - 1) % _size(_PIPELINE)]


def is_pipeline_first_stage(ignore_virtual: bool = False) -> bool:
    if not ignore_virtual and _set.get("virtual_size") and _set.get("virtual_rank"):
        return False
    return _rank(_PIPELINE) == 0


def is_pipeline_last_stage(ignore_virtual: bool = False) -> bool:
    chunks = None if ignore_virtual else _set.get("virtual_size")
    if chunks and _set.get("virtual_rank") != chunks - 1:
        return False
    return _rank(_PIPELINE) == _size(_PIPELINE) - 1


def is_pipeline_stage_before_split(rank: int | None = None) -> bool:
    """Whether the stage runs the encoder of a model that has a decoder too."""
    if _size(_PIPELINE) == 1 or _set.get("split") is None:
        return True
    return (_rank(_PIPELINE) if rank is None else rank) < _set["split"]


def is_pipeline_stage_after_split(rank: int | None = None) -> bool:
    """Whether the stage runs the decoder of a model that has an encoder too."""
    if _size(_PIPELINE) == 1 or _set.get("split") is None:
        return True
    return not is_pipeline_stage_before_split(rank)


def is_pipeline_stage_at_split() -> bool:
    rank = _rank(_PIPELINE)
    return is_pipeline_stage_before_split(rank) and is_pipeline_stage_after_split(rank + 1)


def get_rank_info() -> tuple[int, int, int, int | None]:
    """Return the data, tensor, pipeline and virtual ranks, or zeros before there are groups."""
    if not _groups:
        return 0, 0, 0, 0
    return _rank(_DATA), _rank(_TENSOR), _rank(_PIPELINE), _set.get("virtual_rank")
