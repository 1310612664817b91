"""Pruning to 2:4 sparsity: two zeros in every four consecutive input channels."""

from apex.contrib.sparsity.asp import ASP
from apex.contrib.sparsity.sparse_masklib import create_mask

__all__ = ["ASP", "create_mask"]
