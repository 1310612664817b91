"""Keeps master weights and their parameters in agreement."""

from __future__ import annotations

import torch
from torch import Tensor

from apex import _abi
from apex._ops._lists import Lists, Tensors
from apex._ops._registry import define


@define("(Tensor(a!)[] masters, Tensor(b!)[] p, Tensor(c!) digests) -> ()")
def reconcile_masters(masters: Tensors, p: Tensors, digests: Tensor) -> None:
    lists = Lists("reconcile_masters", "ww", masters, p, beside=digests)
    address = lists.for_each_slot("digests", digests, True, torch.int32)
    winners = lists.for_each_slot("winners", digests.new_empty(lists.slots), True, torch.int32)
    lists.apply("apex_reconcile_masters", _abi.Masters(address, winners))


@define("(Tensor[] masters, Tensor(a!)[] p, Tensor(b!) digests) -> ()")
def publish_masters(masters: Tensors, p: Tensors, digests: Tensor) -> None:
    lists = Lists("publish_masters", "rw", masters, p, beside=digests)
    address = lists.for_each_slot("digests", digests, True, torch.int32)
    lists.apply("apex_publish_masters", _abi.Masters(address))
