"""Linear layers and an embedding whose weights are split over the tensor group."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from apex.transformer._checks import require
from apex.transformer._devices import default_device
from apex.transformer.parallel_state import (
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
)
from apex.transformer.tensor_parallel import mappings
from apex.transformer.tensor_parallel._linear import (
    linear_with_grad_accumulation_and_async_allreduce,
)
from apex.transformer.tensor_parallel._weights import (
    Initializer,
    _initialize_affine_weight_cpu,
    _initialize_affine_weight_gpu,
    copy_tensor_model_parallel_attributes,
    param_is_not_tensor_parallel_duplicate,
    set_defaults_if_not_set_tensor_model_parallel_attributes,
    set_tensor_model_parallel_attributes,
)

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "copy_tensor_model_parallel_attributes",
    "linear_with_grad_accumulation_and_async_allreduce",
    "linear_with_grad_accumulation_and_async_allreduce_in16bit",
    "param_is_not_tensor_parallel_duplicate",
    "set_defaults_if_not_set_tensor_model_parallel_attributes",
    "set_tensor_model_parallel_attributes",
]

# One function serves both, since it goes by the dtype of main_grad.
linear_with_grad_accumulation_and_async_allreduce_in16bit = (
    linear_with_grad_accumulation_and_async_allreduce
)


def _share(name: str, size: int) -> int:
    ranks = get_tensor_model_parallel_world_size()
    require(
        size % ranks == 0,
        f"{name} is {size}, which {ranks} tensor-parallel ranks cannot share equally. "
        f"Make it a multiple of {ranks}.",
    )
    return size // ranks


class _SplitLayer(nn.Module):
    def _make_weight(
        self,
        whole: tuple[int, int],
        axis: int,
        init_method: Initializer,
        dtype: torch.dtype,
        on_cpu: bool,
        stride: int = 1,
        keep_whole: bool = False,
    ) -> None:
        shape = list(whole)
        shape[axis] //= get_tensor_model_parallel_world_size()
        device = "cpu" if on_cpu else default_device()
        self.weight = nn.Parameter(torch.empty(shape, dtype=dtype, device=device))
        self.master_weight = None
        if on_cpu:
            self.master_weight = _initialize_affine_weight_cpu(
                self.weight,
                *whole,
                shape[axis],
                axis,
                init_method,
                stride,
                keep_whole,
                params_dtype=dtype,
            )
        else:
            _initialize_affine_weight_gpu(self.weight, init_method, axis, stride)

    def _make_bias(self, wanted: bool) -> None:
        zeros = self.weight.new_zeros(len(self.weight))
        self.register_parameter("bias", nn.Parameter(zeros) if wanted else None)

    def _note_marks(self) -> None:
        self._marks = {name: dict(vars(p)) for name, p in self.named_parameters(recurse=False)}

    def _restore_marks(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            for key, value in self._marks.get(name, {}).items():
                vars(parameter).setdefault(key, value)

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        # A move to or from the meta device makes new parameters.
        super()._apply(*arguments, **options)
        self._restore_marks()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A deep copy of a parameter has none of its attributes.
        super().__setstate__(state)
        self._restore_marks()


class VocabParallelEmbedding(_SplitLayer):
    """Each rank holds some of the rows, and returns the whole result."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        init_method: Initializer = nn.init.xavier_normal_,
        *,
        params_dtype: torch.dtype = torch.float32,
        use_cpu_initialization: bool = False,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.tensor_model_parallel_size = get_tensor_model_parallel_world_size()
        self.num_embeddings_per_partition = share = _share("num_embeddings", num_embeddings)
        self.vocab_start_index = get_tensor_model_parallel_rank() * share
        self.vocab_end_index = self.vocab_start_index + share
        whole = num_embeddings, embedding_dim
        self._make_weight(whole, 0, init_method, params_dtype, use_cpu_initialization)
        self._note_marks()

    def forward(self, input_: Tensor) -> Tensor:
        if self.tensor_model_parallel_size == 1:
            return nn.functional.embedding(input_, self.weight)
        elsewhere = (input_ < self.vocab_start_index) | (input_ >= self.vocab_end_index)
        index = (input_ - self.vocab_start_index).masked_fill_(elsewhere, 0)
        rows = nn.functional.embedding(index, self.weight).masked_fill(elsewhere.unsqueeze(-1), 0)
        return mappings.reduce_from_tensor_model_parallel_region(rows)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


class ColumnParallelLinear(_SplitLayer):
    """Each rank computes some of the output's features.

    Returns the output and None, or with `skip_bias_add` the output without the bias, and the bias.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        gather_output: bool = True,
        init_method: Initializer = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
        skip_bias_add: bool = False,
        *,
        no_async_tensor_model_parallel_allreduce: bool = False,
        params_dtype: torch.dtype = torch.float32,
        use_cpu_initialization: bool = False,
        gradient_accumulation_fusion: bool = False,
        sequence_parallel_enabled: bool = False,
        accumulation_in_fp16: bool | None = None,
    ) -> None:
        super().__init__()
        self.input_size, self.output_size = input_size, output_size
        self.output_size_per_partition = _share("output_size", output_size)
        self.gather_output, self.skip_bias_add = gather_output, skip_bias_add
        self.gradient_accumulation_fusion = gradient_accumulation_fusion
        self.sequence_parallel_enabled = sequence_parallel_enabled
        self.async_tensor_model_parallel_allreduce = (
            not no_async_tensor_model_parallel_allreduce
            and get_tensor_model_parallel_world_size() > 1
        )
        if sequence_parallel_enabled and self.async_tensor_model_parallel_allreduce:
            raise RuntimeError(
                "Sequence parallelism replaces the all-reduce of the input's gradient. "
                "Pass no_async_tensor_model_parallel_allreduce=True with it."
            )
        self._make_weight(
            (output_size, input_size),
            0,
            init_method,
            params_dtype,
            use_cpu_initialization,
            stride,
            keep_master_weight_for_test,
        )
        self._make_bias(bias)
        if bias:
            set_tensor_model_parallel_attributes(self.bias, True, 0, stride)
        self._note_marks()

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        require(
            not (self.gather_output and self.sequence_parallel_enabled),
            "Under sequence parallelism the output stays split. Pass gather_output=False.",
        )
        if not (self.async_tensor_model_parallel_allreduce or self.sequence_parallel_enabled):
            input_ = mappings.copy_to_tensor_model_parallel_region(input_)
        output = linear_with_grad_accumulation_and_async_allreduce(
            input_,
            self.weight,
            None if self.skip_bias_add else self.bias,
            self.gradient_accumulation_fusion,
            self.async_tensor_model_parallel_allreduce,
            self.sequence_parallel_enabled,
        )
        if self.gather_output:
            output = mappings.gather_from_tensor_model_parallel_region(output)
        return output, self.bias if self.skip_bias_add else None

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.output_size}, bias={self.bias is not None}"


class RowParallelLinear(_SplitLayer):
    """Each rank reads some of the input's features, and the ranks' results are summed.

    Returns the output and None, or with `skip_bias_add` the output without the bias, and the bias.
    Under sequence parallelism the caller sums the bias's gradient over the tensor group.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        input_is_parallel: bool = False,
        init_method: Initializer = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
        skip_bias_add: bool = False,
        *,
        params_dtype: torch.dtype = torch.float32,
        use_cpu_initialization: bool = False,
        gradient_accumulation_fusion: bool = False,
        sequence_parallel_enabled: bool = False,
        accumulation_in_fp16: bool | None = None,
    ) -> None:
        super().__init__()
        if sequence_parallel_enabled and not input_is_parallel:
            raise RuntimeError(
                "Sequence parallelism needs an input that is already split. "
                "Pass input_is_parallel=True with it."
            )
        self.input_size, self.output_size = input_size, output_size
        self.input_size_per_partition = _share("input_size", input_size)
        self.input_is_parallel, self.skip_bias_add = input_is_parallel, skip_bias_add
        self.gradient_accumulation_fusion = gradient_accumulation_fusion
        self.sequence_parallel_enabled = sequence_parallel_enabled
        self._make_weight(
            (output_size, input_size),
            1,
            init_method,
            params_dtype,
            use_cpu_initialization,
            stride,
            keep_master_weight_for_test,
        )
        self._make_bias(bias)
        if bias:
            self.bias.sequence_parallel_enabled = sequence_parallel_enabled
        self._note_marks()

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self.input_is_parallel:
            input_ = mappings.scatter_to_tensor_model_parallel_region(input_)
        output = linear_with_grad_accumulation_and_async_allreduce(
            input_, self.weight, None, self.gradient_accumulation_fusion, False, False
        )
        if self.sequence_parallel_enabled:
            output = mappings.reduce_scatter_to_sequence_parallel_region(output)
        else:
            output = mappings.reduce_from_tensor_model_parallel_region(output)
        if self.skip_bias_add or self.bias is None:
            return output, self.bias
        return output + self.bias, None

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.output_size}, bias={self.bias is not None}"
