"""Gives the kernels the local parts of DTensors.

A plain tensor counts as a replica that every rank has whole.
"""

from __future__ import annotations

import importlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, Optional

import torch
from torch import Tensor

from apex._compat import HAS_DTENSOR, is_compiling

# A mesh and the placements on it, of which none is partial. None stands for a plain tensor.
Spread = Optional[tuple[Any, tuple[Any, ...]]]


def is_dtensor(value: Any) -> bool:
    """Known by an attribute, since the class takes most of a second to import."""
    return isinstance(value, Tensor) and hasattr(value, "_local_tensor")


def has_dtensor(values: Iterable[Any]) -> bool:
    if is_compiling():
        return any(is_dtensor(value) for value in values)
    return any(hasattr(kind, "redistribute") for kind in set(map(type, values)))


@cache
def _api() -> Any:
    if not HAS_DTENSOR:
        raise RuntimeError(
            f"apex takes DTensors from PyTorch 2.5 on, but this is {torch.__version__}. "
            "Update PyTorch, or use an optimizer of torch.optim."
        )
    return importlib.import_module("torch.distributed.tensor")


def local_of(tensor: Any) -> Tensor:
    """Return this rank's part, once a collective that produces it has done so."""
    local = getattr(tensor, "_local_tensor", tensor)
    return local if type(local) is Tensor or not hasattr(local, "trigger_wait") else local.wait()


def _summed(placements: tuple[Any, ...]) -> tuple[Any, ...]:
    for placement in placements:
        if placement.is_partial():
            return tuple(_api().Replicate() if p.is_partial() else p for p in placements)
    return placements


def _as_dtensor(local: Tensor, mesh: Any, placements: Sequence[Any], like: Tensor) -> Any:
    return _api().DTensor.from_local(
        local, mesh, placements, run_check=False, shape=like.shape, stride=like.stride()
    )


def _replicated(mesh: Any) -> tuple[Any, ...]:
    return (_api().Replicate(),) * mesh.ndim


def _moved(tensor: Any, mesh: Any, placements: tuple[Any, ...]) -> Tensor:
    """Return the part that this rank would have under other placements."""
    source = tensor.detach()
    if not is_dtensor(source):
        source = _as_dtensor(source, mesh, _replicated(mesh), source)
    return local_of(source.redistribute(mesh, placements)).to(tensor.device)


def _move_back(tensor: Any, local: Tensor, placements: tuple[Any, ...]) -> None:
    mesh = tensor.device_mesh
    result = _as_dtensor(local, mesh, placements, tensor)
    # Past the version counter, as the kernels' own writes are.
    own = local_of(tensor).data
    own.copy_(_moved(result, mesh, _summed(tensor.placements)))
    # The first rank of a sum or a product holds all of it.
    for placement, coordinate in zip(tensor.placements, mesh.get_coordinate() or ()):
        if coordinate and placement.is_partial() and placement.reduce_op in ("sum", "product"):
            own.fill_(placement.reduce_op == "product")


class Shards:
    """Lists of local tensors that pair up element by element.

    Call `add` for each kernel call, then `fetch`, and after the kernels `write_back`. A slot takes
    the placements of its second tensor, the parameter. A tensor with others goes through a copy.
    """

    def __init__(self, name: str) -> None:
        _api()
        self._name = name
        self._equal: dict[tuple[int, int], bool] = {}
        # Each tensor that needs a copy: its list of local tensors, its slot, and the placements.
        self._odd: list[tuple[Any, list[Tensor], int, Any]] = []
        self._written: list[tuple[Any, list[Tensor], int, Any]] = []

    def add(
        self, access: str, lists: Sequence[Sequence[Tensor]]
    ) -> tuple[list[list[Tensor]], list[Spread]]:
        """Return the lists, and each slot's spread. `access` has "w" for a list that is written."""
        columns = [list(each) for each in lists]
        for index, column in enumerate(columns):
            if len(column) != len(columns[0]):
                raise RuntimeError(
                    f"{self._name}: list {index} has {len(column)} tensors, but list 0 has "
                    f"{len(columns[0])}. Pass lists of one length."
                )
        spreads: list[Spread] = []
        leading = min(1, len(columns) - 1)
        tensors: tuple[Any, ...]
        for slot, tensors in enumerate(list(zip(*columns))):
            model = tensors[leading]
            if not is_dtensor(model) and (model := next(filter(is_dtensor, tensors), None)) is None:
                spreads.append(None)
                continue
            kind, shape, mesh = type(model), model.shape, model.device_mesh
            placements = _summed(model.placements)
            for tensor in tensors:
                if not (
                    type(tensor) is kind
                    and tensor.placements == placements
                    and tensor.shape == shape
                    and (tensor.device_mesh is mesh or self._are_equal(tensor.device_mesh, mesh))
                ):
                    spreads.append(self._add_odd(access, columns, slot, model))
                    break
            else:
                for column, tensor in zip(columns, tensors):
                    local = tensor._local_tensor
                    column[slot] = local if type(local) is Tensor else local_of(tensor)
                spreads.append((mesh, placements))
        return columns, spreads

    def _are_equal(self, first: Any, second: Any) -> bool:
        """Comparing two meshes takes longer than all else that a tensor needs."""
        key = id(first), id(second)
        if key not in self._equal:
            self._equal[key] = first == second
        return self._equal[key]

    def _add_odd(self, access: str, columns: list[list[Any]], slot: int, model: Any) -> Spread:
        mesh, placements = model.device_mesh, _summed(model.placements)
        for index, column in enumerate(columns):
            self._check(column[slot], model, slot, index)
            if access[index] == "w" and not is_dtensor(column[slot]):
                placements = _replicated(mesh)
        for index, column in enumerate(columns):
            tensor = column[slot]
            column[slot] = local_of(tensor)
            if getattr(tensor, "placements", _replicated(mesh)) != placements:
                self._odd.append((tensor, column, slot, (mesh, placements)))
                if access[index] == "w":
                    self._written.append(self._odd[-1])
        return mesh, placements

    def _check(self, tensor: Any, model: Any, slot: int, index: int) -> None:
        if not isinstance(tensor, Tensor):
            problem = f"is {tensor!r}. Leave out the parameters that have no gradient."
        elif tensor.shape != model.shape:
            problem = (
                f"has shape {list(tensor.shape)}, beside a DTensor of shape {list(model.shape)}. "
                "Pass DTensors or whole tensors of one shape, and no local shard."
            )
        elif getattr(tensor, "device_mesh", model.device_mesh) != model.device_mesh:
            problem = "is on another mesh than its partners. Put them on one mesh."
        else:
            return
        raise RuntimeError(f"{self._name}: tensor {slot} of list {index} {problem}")

    @torch.no_grad()
    def fetch(self) -> None:
        """Make the copies. Partial tensors of one kind are reduced together."""
        together = defaultdict(list)
        for tensor, column, slot, (mesh, placements) in self._odd:
            own = getattr(tensor, "placements", ())
            # The subclasses of Partial may depend on the tensor's shape.
            sums = tuple(p if type(p) is _api().Partial else _api().Replicate() for p in own)
            if _summed(own) == placements and all(
                p.is_partial() == q.is_partial() for p, q in zip(own, sums)
            ):
                together[mesh, sums, tensor.dtype, tensor.device].append((column, slot))
            else:
                column[slot] = _moved(tensor, mesh, placements)
        for (mesh, sums, _, device), members in together.items():
            if mesh.get_coordinate() is None:
                continue
            parts = [column[slot] for column, slot in members]
            flat = torch.cat([part.reshape(-1) for part in parts])
            flat = _moved(_as_dtensor(flat, mesh, sums, flat), mesh, _replicated(mesh)).to(device)
            for (column, slot), piece in zip(members, flat.split([p.numel() for p in parts])):
                column[slot] = piece.view(column[slot].shape)
        self._odd = []

    @torch.no_grad()
    def write_back(self) -> None:
        for tensor, column, slot, (_, placements) in self._written:
            _move_back(tensor, column[slot], placements)


def shards_of(name: str, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Spread]]:
    """Return this rank's part of each tensor's value, for reading, and how each is spread."""
    shards = Shards(name)
    (parts,), spreads = shards.add("r", [tensors])
    shards.fetch()
    return parts, spreads


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """As `target.copy_(source)` past the version counter, where either may be a DTensor."""
    if not (is_dtensor(target) or is_dtensor(source)):
        target.data.copy_(source.detach())
        return target
    shards = Shards("load_state_dict")
    lists, _ = shards.add("rw", [[source], [target]])
    shards.fetch()
    (theirs,), (own,) = lists
    own.data.copy_(theirs.detach())
    shards.write_back()
    return target
