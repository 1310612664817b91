"""Makes NeMo 1.17, from 2023, importable on today's Python and runnable without a GPU.

Nothing here touches apex, or the way in which NeMo calls it.
"""

import dataclasses
import importlib.abc
import importlib.util
import sys
from types import ModuleType

import torch

# Its packages import all of these, for tokenizers, data sets, servers and metrics. They are
# replaced by hollow modules.
UNUSED = [
    "MeCab",
    "braceexpand",
    "dateutil",
    "faiss",
    "flask",
    "flask_restful",
    "gradio",
    "h5py",
    "huggingface_hub",
    "ijson",
    "inflect",
    "ipadic",
    "jieba",
    "joblib",
    "matplotlib",
    "onnx",
    "opencc",
    "pandas",
    "pangu",
    "psutil",
    "rapidfuzz",
    "sacrebleu",
    "sacremoses",
    "scipy",
    "sentence_transformers",
    "sentencepiece",
    "sklearn",
    "text_unidecode",
    "transformers",
    "webdataset",
    "wget",
    "youtokentome",
]


class _Hollow(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {"__init__": lambda *_, **__: None})


class _Unused(importlib.abc.MetaPathFinder, importlib.abc.Loader):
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

    for name in [name for name in sys.modules if name.partition(".")[0] in UNUSED]:
        del sys.modules[name]
    sys.meta_path.insert(0, _Unused())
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
    torch.cuda.FloatTensor, torch.cuda.IntTensor = torch.FloatTensor, torch.IntTensor
    plain = torch.Tensor.type
    torch.Tensor.type = lambda self, *to: plain(self, *to) if to else f"torch.cuda{plain(self)[5:]}"
