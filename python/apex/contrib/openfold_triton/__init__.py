"""What MLPerf's OpenFold takes from Apex, on our kernels and PyTorch's attention. No Triton."""

from typing import Any

from apex.contrib.openfold_triton.layer_norm import LayerNormSmallShapeOptImpl
from apex.contrib.openfold_triton.mha import AttnBiasJIT, AttnNoBiasJIT, AttnTri, CanSchTriMHA

__all__ = [
    "AttnBiasJIT",
    "AttnNoBiasJIT",
    "AttnTri",
    "CanSchTriMHA",
    "LayerNormSmallShapeOptImpl",
    "sync_triton_auto_tune_cache_across_gpus",
]

# At its start, MLPerf's OpenFold loads the `_layer_norm_config_*` results into these.
_tuneable_triton_kernels: dict[str, Any] = {}


def sync_triton_auto_tune_cache_across_gpus(strict: bool = True, verbose: bool = False) -> None:
    """Send nothing: no kernel here is tuned at run time, so the ranks already agree."""
