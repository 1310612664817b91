"""ASP's reordering of channels, for use by itself."""

from __future__ import annotations

import json
import random
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Callable

import torch
from torch import Tensor, nn

from apex.contrib.sparsity._permutation import permute
from apex.contrib.sparsity._tracing import Untraceable
from apex.contrib.sparsity._weights import PARAMETER_NAMES, candidates


class Permutation:
    """Reorders channels so that 2:4 pruning keeps more. The model computes the same."""

    # The weights that will be pruned, if they were named.
    _named: set[Tensor] | None = None
    _verbosity = 0
    _report: Sequence[dict[str, Any]] = ()

    @classmethod
    def set_identical_seed(cls, identical_seed: int = 1) -> None:
        """Seed torch, random and any imported NumPy. The search itself draws no random number."""
        torch.manual_seed(identical_seed)
        random.seed(identical_seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(identical_seed)

    @classmethod
    def set_permutation_params_from_asp(
        cls,
        model: nn.Module,
        sparse_parameters: Iterable[Sequence[Any]],
        all_parameters: Any = None,
        verbosity: int = 0,
    ) -> None:
        """Name the weights that will be pruned, as (module's name, module, name, weight, ...).

        `all_parameters` is not read, since the model's graph shows them.
        """
        named = {entry[3] for entry in sparse_parameters}
        if not named <= set(model.parameters()):
            raise ValueError(
                "sparse_parameters lists something that is no parameter of the model. Give each "
                "entry as (module's name, module, parameter's name, parameter)."
            )
        cls._named, cls._verbosity = named, verbosity

    @classmethod
    def permute_model(
        cls,
        model: nn.Module,
        dump_fx_graph: bool = False,
        save_dumped_fx_graph: str | Path = "./model_permutation_graph.json",
    ) -> bool:
        """Return whether the model could be traced. With `dump_fx_graph`, save the orders as JSON.

        Unless weights of this model were named, it serves those that ASP prunes by default.
        Gradients follow their weights, but an optimizer's state does so only under ASP.
        """
        if any(n.endswith("_mma_mask") and not mask.all() for n, mask in model.named_buffers()):
            raise RuntimeError(
                "The model is pruned, and a new order would break its pattern. Reorder it before "
                "pruning, or call ASP.restore_pruned_weights first."
            )
        pruned = cls._named
        if pruned is None or not pruned <= set(model.parameters()):
            weights = candidates(model.named_modules(), PARAMETER_NAMES, {})
            pruned = {weight.param for weight in weights if weight.has_prunable_shape()}
        try:
            report = cls._reorder(model, pruned, lambda p: [] if p.grad is None else [p.grad])
        except Untraceable as reason:
            if cls._verbosity:
                print(f"[ASP] The model's channels keep their order: {reason}.")
            return False
        if dump_fx_graph:
            Path(save_dumped_fx_graph).write_text(json.dumps(report))
        return True

    @classmethod
    def get_permutation_stats(cls) -> tuple[int, int]:
        """Return how many tensors were last reordered along axis 1, and how many along axis 0."""
        axes = [slot["axis"] for channels in cls._report for slot in channels["axes"]]
        return axes.count(1), axes.count(0)

    @classmethod
    def _reorder(
        cls, model: nn.Module, pruned: set[Tensor], companions: Callable[[Tensor], Iterable[Tensor]]
    ) -> Sequence[dict[str, Any]]:
        cls._report = ()  # if the model turns out untraceable
        cls._report = permute(model, pruned, companions)
        return cls._report
