"""Fused operators that Apex's API does not have."""

from apex.functional._linear_cross_entropy import linear_cross_entropy

__all__ = ["linear_cross_entropy"]
