"""Makes NeMo 1.17, from 2023, importable on today's Python and runnable without a GPU.

Nothing here touches apex, or the way in which NeMo calls it.
"""

import dataclasses
import importlib.abc
import importlib.util
import sys
from types import ModuleType

import torch

# Its packages import all of these, for tokenizers, data sets, servers and metrics.
UNUSED = """
    MeCab braceexpand dateutil faiss flask flask_restful gradio h5py ijson inflect ipadic jieba
    joblib matplotlib onnx opencc pandas pangu psutil rapidfuzz sacrebleu sacremoses scipy
    sentence_transformers sentencepiece sklearn text_unidecode webdataset wget youtokentome
""".split()


class _Hollow(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {"__init__": lambda *_, **__: None})


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Comes last, so it answers only for what is not installed."""

    def find_spec(self, name, *_):
        if name.partition(".")[0] in UNUSED:
            return importlib.util.spec_from_loader(name, self, is_package=True)

    def create_module(self, spec):
        return _Hollow(spec.name)

    def exec_module(self, module):
        pass


def prepare():
    # These must not take the hollow modules for real ones.
    import pytorch_lightning  # noqa: F401
    import torch._dynamo  # noqa: F401
    import transformers.modeling_utils  # noqa: F401

    sys.meta_path.append(_Absent())
    # Python 3.11 began to refuse unhashable defaults, which NeMo's configurations have.
    plain = dataclasses.dataclass

    def hashable(cls=None, **options):
        if cls is None:
            return lambda cls: hashable(cls, **options)
        cls = plain(cls, **options)
        if cls.__module__.startswith("nemo."):
            cls.__hash__ = object.__hash__
        return cls

    dataclasses.dataclass = hashable


def use_the_cpu():
    """NeMo names the GPU wherever it makes a tensor."""
    torch.Tensor.cuda = lambda self, *_, **__: self
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.FloatTensor = torch.FloatTensor
