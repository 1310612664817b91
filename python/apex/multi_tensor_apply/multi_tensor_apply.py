from typing import Any, Callable, TypeVar

_Result = TypeVar("_Result")


class MultiTensorApply:
    """Calls a multi-tensor function, such as those of `amp_C`, with a chunk size put first."""

    # apex does not import without its operators.
    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def check_avail(self) -> None:
        if not self.available:
            raise RuntimeError("MultiTensorApply was switched off. Set `available` back to True.")

    def __call__(
        self, op: Callable[..., _Result], noop_flag_buffer: Any, tensor_lists: Any, *args: Any
    ) -> _Result:
        self.check_avail()
        return op(self.chunk_size, noop_flag_buffer, tensor_lists, *args)
