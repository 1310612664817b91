"""Mixed-precision training: `initialize` a model and its optimizer, then use `scale_loss`."""

from apex.amp import _initialize

# As in Apex, the object hides the module of the same name.
from apex.amp._amp_state import _amp_state
from apex.amp._optimizer import master_params
from apex.amp.amp import (
    bfloat16_function,
    float_function,
    half_function,
    init,
    promote_function,
    register_bfloat16_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from apex.amp.frontend import initialize, load_state_dict, state_dict
from apex.amp.handle import disable_casts, scale_loss

__all__ = [
    "_amp_state",
    "_initialize",
    "bfloat16_function",
    "disable_casts",
    "float_function",
    "half_function",
    "init",
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_bfloat16_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "state_dict",
]
