"""What an old PyTorch lacks. A test that needs it is not run there."""

import re

import pytest
import torch

from apex._compat import torch_is_before

# The release that has it, and the error of the releases before.
_LACKS = [
    ((2, 2), r"not implemented for 'Half'|no fp16 autocast on the CPU|mixed dtype \(CPU\)"),
    ((2, 2), r"Unexpected floating ScalarType in at::autocast"),
    ((2, 3), r"\"LayerNormKernelImpl\" not implemented for 'Half'"),
    # gloo has no bf16.
    ((2, 2), r"Invalid scalar type"),
    ((2, 3), r"'torch\.amp' has no attribute 'GradScaler'"),
    ((2, 4), r"'torch\.library' has no attribute 'opcheck'"),
    ((2, 5), r"operator whose output has alias annotations"),
    # With fullgraph=True, a call that would end the graph is an error.
    ((2, 5), r"^Unsupported: "),
]


def lacking(error):
    """Return what this PyTorch lacks, if that is the cause of the error."""
    text = f"{type(error).__name__}: {error}"
    patterns = [pattern for release, pattern in _LACKS if torch_is_before(*release)]
    # Each PyTorch is first published for the newest Python without its compiler.
    patterns.append(r"not (yet )?supported (on Python|for torch\.compile)")
    return text.splitlines()[0] if any(re.search(pattern, text) for pattern in patterns) else None


def require_torch(release, feature):
    if torch_is_before(*release):
        pytest.skip(f"not run: PyTorch {torch.__version__} lacks {feature}")
