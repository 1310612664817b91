"""Attention inside each of several sequences that are packed end to end."""

from apex.contrib.fmha.fmha import FMHAFun

__all__ = ["FMHAFun"]
