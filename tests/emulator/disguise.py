"""Lets CPU tensors pass for a GPU's, and sends apex's calls on them to the GPU library."""

import sys

import torch
from torch.overrides import TorchFunctionMode

from apex import _abi
from apex._ops._call import Call
from apex.contrib.peer_memory import _raw

CPU = torch.device("cpu")


def _on_the_cpu(value):
    is_gpu = isinstance(value, (str, torch.device)) and str(value) in ("cuda", "cuda:0")
    return CPU if is_gpu else value


class GpuIsCpu(TorchFunctionMode):
    """Makes on the CPU what is asked for on the GPU."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.Tensor.cuda:
            return arguments[0]
        options = {name: _on_the_cpu(value) for name, value in (options or {}).items()}
        options.pop("pin_memory", None)
        return function(*map(_on_the_cpu, arguments), **options)


def _answer(to_apex):
    """The value of `is_cuda` or `is_cpu`. PyTorch's own Python must still know the truth."""

    def get(tensor):
        is_disguised = not sys._getframe(1).f_globals.get("__name__", "").startswith("torch")
        return tensor.device == CPU and to_apex == is_disguised

    return property(get)


def _run_on_the_gpu(call, name, *arguments):
    call._run(name, True, _abi.Queue(0, None), arguments)


def put_on(patch):
    patch.setattr(torch.Tensor, "is_cuda", _answer(to_apex=True))
    patch.setattr(torch.Tensor, "is_cpu", _answer(to_apex=False))
    patch.setattr(Call, "run", _run_on_the_gpu)
    patch.setattr(_raw, "current_gpu", lambda: CPU)
