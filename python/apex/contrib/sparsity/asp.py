from __future__ import annotations

import json
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Callable

import torch
from torch import Tensor, nn

from apex.contrib.sparsity._optimizer import MaskedOptimizer
from apex.contrib.sparsity._tracing import Untraceable
from apex.contrib.sparsity._weights import PARAMETER_NAMES, Weight, candidates
from apex.contrib.sparsity.permutation_lib import Permutation
from apex.contrib.sparsity.sparse_masklib import _pattern_named, create_mask


@dataclass
class _Pruning:
    model: nn.Module
    weights: list[Weight]
    calculate: Callable[[Tensor], Tensor]
    verbosity: int
    can_restore: bool
    optimizer: MaskedOptimizer | None = None

    def say(self, level: int, message: str) -> None:
        if self.verbosity >= level:
            print(f"[ASP] {message}")

    def masks(self) -> Iterable[tuple[Tensor, Tensor]]:
        return [(weight.param, weight.mask) for weight in self.weights]

    def companions(self, param: Tensor) -> Iterator[Tensor]:
        if param.grad is not None:
            yield param.grad
        if self.optimizer is not None:
            yield from self.optimizer.companions(param)

    def mask_for(self, weight: Weight) -> Tensor:
        mask = self.calculate(weight.param)
        if not isinstance(mask, Tensor) or mask.shape != weight.param.shape:
            found = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
            raise ValueError(
                f"mask_calculator must return a tensor of the shape of {weight.label}, "
                f"{list(weight.param.shape)}, but returned {found}."
            )
        return mask.bool()


class ASP:
    """Prunes one model in a process, and keeps it pruned while one optimizer trains it.

    The masks are buffers of the model. To resume, call both `init_` methods and then load the
    checkpoint, without computing the masks again.
    """

    _pruning: _Pruning | None = None
    _permutes = True
    _report_folder: Path | None = None

    @classmethod
    def init_model_for_pruning(
        cls,
        model: nn.Module,
        mask_calculator: str | Callable[[Tensor], Tensor] = "m4n2_1d",
        verbosity: int = 3,
        whitelist: Iterable[type] = tuple(PARAMETER_NAMES),
        allowed_layer_names: Collection[str] | None = None,
        disallowed_layer_names: Collection[str] = (),
        allow_recompute_mask: bool = False,
        custom_layer_dict: Mapping[type, Sequence[str]] = MappingProxyType({}),
        allow_permutation: bool = True,
    ) -> None:
        """Give the weights masks that keep everything.

        `mask_calculator` names a pattern of `sparse_masklib`, or maps a parameter to its mask.
        `custom_layer_dict` maps further classes to the names of their weights.
        `allow_recompute_mask` saves the pruned values, so that they can be restored.
        """
        if cls._pruning is not None:
            raise AssertionError("ASP already has a model. It prunes only one in a process.")
        if isinstance(mask_calculator, str):
            _pattern_named(mask_calculator)
            mask_calculator = partial(create_mask, pattern=mask_calculator)
        layers = [
            (name, layer)
            for name, layer in model.named_modules()
            if name not in disallowed_layer_names
            and (allowed_layer_names is None or name in allowed_layer_names)
        ]
        pruning = _Pruning(model, [], mask_calculator, verbosity, allow_recompute_mask)
        for weight in candidates(layers, whitelist, custom_layer_dict or {}):
            described = f"{weight.label} {list(weight.param.shape)}"
            if weight.has_prunable_shape():
                weight.add_buffers(allow_recompute_mask)
                pruning.weights.append(weight)
                pruning.say(3, f"{described} will be pruned.")
            else:
                pruning.say(1, f"{described} stays dense: its sizes are no multiples of 8 and 16.")
        cls._pruning, cls._permutes = pruning, allow_permutation

    @classmethod
    def already_init_asp_model(cls) -> bool:
        return cls._pruning is not None

    @classmethod
    def init_optimizer_for_pruning(cls, optimizer: Any) -> None:
        """Make `optimizer.step` mask the gradients before it, and the weights after."""
        pruning = cls._started()
        if pruning.optimizer is not None:
            raise AssertionError("ASP already has an optimizer. It takes only one in a process.")
        pruning.optimizer = MaskedOptimizer(optimizer, pruning.masks)
        if pruning.weights and not pruning.optimizer.trains(w.param for w in pruning.weights):
            warnings.warn(
                "The optimizer has none of the weights that ASP prunes, so training may undo the "
                "pruning. If it is wrapped, as in FP16_Optimizer, pass the wrapper.",
                stacklevel=2,
            )

    @classmethod
    @torch.no_grad()
    def compute_sparse_masks(cls) -> None:
        """Reorder channels if that is allowed, choose the masks, and zero what they prune."""
        pruning = cls._started()
        cls.restore_pruned_weights()
        if cls._permutes and pruning.weights:
            cls._permute(pruning)
        # All are chosen and saved before any is applied, since layers may share a parameter.
        masks = {weight.param: pruning.mask_for(weight) for weight in pruning.weights}
        for weight in pruning.weights:
            weight.set_mask(masks[weight.param])
        for weight in pruning.weights:
            weight.param.masked_fill_(~weight.mask, 0)
            share = 1 - weight.mask.count_nonzero().item() / weight.mask.numel()
            pruning.say(2, f"Pruned {share:.0%} of {weight.label}.")

    @classmethod
    def restore_pruned_weights(cls) -> None:
        """Put the pruned values back, and let the masks keep everything."""
        pruning = cls._started()
        pruned = [weight for weight in pruning.weights if not weight.mask.all()]
        if pruned and not pruning.can_restore:
            raise AssertionError(
                "The model is already pruned, and the pruned values were not saved. "
                "Pass allow_recompute_mask=True to init_model_for_pruning."
            )
        for weight in pruned:
            weight.restore()

    @classmethod
    def is_sparsity_enabled(cls) -> bool:
        """Whether the masks prune. Each must keep everything, or else each at most half."""
        weights = cls._pruning.weights if cls._pruning else []
        shares = {w.label: w.mask.count_nonzero().item() / w.mask.numel() for w in weights}
        if all(share == 1 for share in shares.values()):
            return False
        for label, share in shares.items():
            if share > 0.5:
                raise AssertionError(
                    f"The model is partly pruned: the mask of {label} keeps {share:.0%}. "
                    "Load all of a checkpoint's masks, or call compute_sparse_masks."
                )
        return True

    @classmethod
    def prune_trained_model(cls, model: nn.Module, optimizer: Any) -> None:
        """Prune the Linear, Conv2d and MultiheadAttention layers, and keep them pruned."""
        whitelist = [nn.Linear, nn.Conv2d, nn.MultiheadAttention]
        cls.init_model_for_pruning(model, verbosity=2, whitelist=whitelist)
        cls.init_optimizer_for_pruning(optimizer)
        cls.compute_sparse_masks()

    @classmethod
    def set_permutation_saving_params(
        cls,
        allow_permutation: bool = True,
        save_permutation_graph: bool = False,
        permutation_output_dir: str | Path = ".",
    ) -> None:
        """With `save_permutation_graph`, the orders go to permutations.json in that folder."""
        cls._permutes = allow_permutation
        cls._report_folder = Path(permutation_output_dir) if save_permutation_graph else None

    @classmethod
    def _started(cls) -> _Pruning:
        if cls._pruning is None:
            raise AssertionError("ASP has no model. Call ASP.init_model_for_pruning first.")
        return cls._pruning

    @classmethod
    def _permute(cls, pruning: _Pruning) -> None:
        pruned = {weight.param for weight in pruning.weights}
        try:
            report = Permutation._reorder(pruning.model, pruned, pruning.companions)
        except Untraceable as reason:
            pruning.say(1, f"The model's channels keep their order: {reason}.")
            return
        pruning.say(2, f"Sets of channels that were reordered: {len(report)}.")
        if cls._report_folder is not None:
            cls._report_folder.mkdir(parents=True, exist_ok=True)
            (cls._report_folder / "permutations.json").write_text(json.dumps(report))
