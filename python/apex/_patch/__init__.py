"""Puts fused operators into a model that exists.

A `Rule` recognises one kind of module and has a forward for it. To serve another kind, write a rule
and add it to `_walk.RULES`.
"""

from apex._patch._report import Report
from apex._patch._walk import patch, unpatch

__all__ = ["Report", "patch", "unpatch"]
