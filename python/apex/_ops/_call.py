"""Calls an entry point of the C ABI for the tensors of one device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apex import _abi, _fast
from apex._fast import DTYPES
from apex._libraries import PARALLEL, entry_point, last_error


class Call:
    """Keeps every tensor alive whose address it has given out."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._kept: list[Tensor] = []

    def address(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        self._kept.append(tensor)
        return tensor.data_ptr()

    def array(self, tensor: Tensor | None) -> Any:
        """Return an ApexArray, which is absent for None."""
        if tensor is None:
            return _abi.Array()
        self._kept.append(tensor)
        return _abi.Array(tensor.data_ptr(), DTYPES[tensor.dtype])

    def run(self, name: str, *arguments: Any) -> None:
        """Supply the queue, and a workspace if the entry point takes one."""
        if self.device.type == "cpu":
            self._run(name, False, _abi.Queue(torch.get_num_threads(), PARALLEL), arguments)
            return
        gpu = self.device.index
        if _fast.current_gpu() == gpu:
            self._run(name, True, _abi.Queue(gpu, _fast.stream(gpu)), arguments)
            return
        # An entry point leaves its device as the current one.
        with torch.cuda.device(gpu):
            self._run(name, True, _abi.Queue(gpu, _fast.stream(gpu)), arguments)

    def _run(self, name: str, on_gpu: bool, queue: Any, arguments: tuple[Any, ...]) -> None:
        function = entry_point(name, on_gpu)
        if _abi.ENTRY_POINTS[name][-1] is not _abi.WORKSPACE:
            status = function(queue, *arguments)
        else:
            workspace = _abi.Workspace()
            status = function(queue, *arguments, workspace)
            if not status and workspace.bytes:
                memory = torch.empty(workspace.bytes, dtype=torch.uint8, device=self.device)
                workspace.data = memory.data_ptr()
                status = function(queue, *arguments, workspace)
        if status:
            raise RuntimeError(last_error(on_gpu))
