"""The C ABI of csrc/include/apex for ctypes. The headers there say what each field means."""

from __future__ import annotations

from ctypes import POINTER, Structure, c_double, c_float, c_int32, c_int64, c_void_p
from typing import Any

F32, F16, BF16, F64 = range(4)
DENSE_MOST_ROWS = 2048
PEER_HANDLE_BYTES, PEER_HEADER_BYTES = 64, 256
ADD_NORM_MOST_COLS = 8192
SILU, GELU, GELU_TANH = range(3)

STRUCTS: dict[str, Any] = {}


def _struct(name: str, *groups: tuple[Any, str]) -> Any:
    fields = [(field, kind) for kind, names in groups for field in names.split()]
    STRUCTS[name] = type(name, (Structure,), {"_fields_": fields})
    return STRUCTS[name]


Array = _struct("Array", (c_void_p, "data"), (c_int32, "dtype"))
Queue = _struct("Queue", (c_int32, "device"), (c_void_p, "stream"))
Workspace = _struct("Workspace", (c_void_p, "data"), (c_int64, "bytes"))

TensorLists = _struct(
    "TensorLists", (c_int64, "slots"), (c_int32, "lists"), (c_void_p, "sizes arrays")
)
Scalar = _struct("Scalar", (c_double, "value"), (c_void_p, "on_device"))
Scale = _struct("Scale", (c_double, "scale"), (c_void_p, "device_scale flag"))
Axpby = _struct("Axpby", (Scalar, "a b"), (c_int32, "check_x check_y"), (c_void_p, "flag"))
L2Norm = _struct("L2Norm", (c_void_p, "total each flag"))
RunningNorms = _struct(
    "RunningNorms",
    (c_void_p, "norms"),
    (c_double, "beta"),
    (c_int32, "largest"),
    (c_void_p, "flag"),
)

Adam = _struct(
    "Adam",
    (c_double, "beta1 beta2 eps weight_decay"),
    (c_int32, "decoupled_decay bias_correction"),
)
StepState = _struct("StepState", (c_void_p, "lr step inv_scale skip"))
LeanAdam = _struct(
    "LeanAdam",
    (Adam, "moments"),
    (Scalar, "lr inv_scale"),
    (c_int64, "step"),
    (c_void_p, "steps skip"),
    (c_int64, "seed"),
    (c_void_p, "offsets"),
    (c_int32, "stochastic"),
)
LegacyAdam = _struct(
    "LegacyAdam",
    (c_double, "step_size beta1 beta2 eps weight_decay"),
    (Scalar, "grad_scale"),
    (c_int32, "eps_inside_sqrt copies"),
)
Momentum = _struct(
    "Momentum", (c_double, "lr momentum weight_decay"), (c_int32, "nesterov"), (c_void_p, "skip")
)
Sgd = _struct(
    "Sgd",
    (Momentum, "step"),
    (c_double, "dampening"),
    (Scalar, "gradient_scale"),
    (c_int32, "first_run decay_after_momentum"),
)
LarsStep = _struct(
    "LarsStep",
    (Sgd, "sgd"),
    (c_void_p, "gradient_norms parameter_norms"),
    (c_double, "trust eps"),
    (c_int32, "adapts"),
)
Adagrad = _struct("Adagrad", (c_double, "lr eps weight_decay"), (c_int32, "decoupled_decay"))
NovoGrad = _struct(
    "NovoGrad",
    (Adam, "moments"),
    (c_int32, "grad_averaging"),
    (c_double, "lr"),
    (c_int64, "step"),
    (c_void_p, "norms"),
)
Lamb = _struct(
    "Lamb",
    (Adam, "moments"),
    (c_int32, "grad_averaging adapts"),
    (c_int64, "step"),
    (c_void_p, "steps"),
    (Scalar, "lr norm limit inv_scale"),
    (c_void_p, "parameter_norms update_norms skip"),
)
LambUpdate = _struct(
    "LambUpdate",
    (Adam, "moments"),
    (c_int32, "grad_averaging"),
    (c_int64, "step"),
    (c_void_p, "device_step decays"),
    (Scalar, "norm limit inv_scale"),
    (c_void_p, "parameter_norms update_norms flag skip"),
)
LambApply = _struct(
    "LambApply",
    (Scalar, "lr"),
    (c_void_p, "parameter_norms update_norms"),
    (c_int32, "adapts"),
    (c_void_p, "skip"),
)
Masters = _struct("Masters", (c_void_p, "digests winners"))
LossScale = _struct(
    "LossScale",
    (c_void_p, "scale growth_tracker hysteresis_tracker found_inf"),
    (c_double, "growth_factor backoff_factor"),
    (c_int64, "growth_interval hysteresis"),
)

Norm = _struct(
    "Norm",
    (c_int64, "rows cols"),
    (Array, "weight bias"),
    (c_void_p, "mean invvar"),
    (c_double, "eps"),
    (c_int32, "rms"),
)
NormGradients = _struct(
    "NormGradients", (Array, "dy saved dx dweight dbias"), (c_int32, "from_output")
)
AddNorm = _struct("AddNorm", (Norm, "norm"), (Array, "sum"), (c_float, "offset"))
AddNormGradients = _struct("AddNormGradients", (Array, "dy dsum dx dresidual dweight dbias"))
GroupNorm = _struct(
    "GroupNorm",
    (c_int64, "batch positions channels groups"),
    (Array, "x weight bias"),
    (c_void_p, "statistics"),
    (c_float, "eps"),
    (c_int32, "silu"),
)
Channels = _struct("Channels", (c_int64, "outer channels inner"))
Epilogue = _struct(
    "Epilogue",
    (Channels, "shape"),
    (Array, "x z mean scale shift z_scale"),
    (c_void_p, "mask"),
    (c_int32, "relu"),
)
GatedSums = _struct("GatedSums", (Channels, "shape"), (Array, "dy y x mean scale z_scale dx dz"))
HaloSide = _struct("HaloSide", (c_void_p, "out into own theirs"))
Halos = _struct(
    "Halos",
    (HaloSide, "left right"),
    (c_int64, "bytes tag"),
    (c_double, "timeout"),
    (c_void_p, "failed"),
)
ActivationGradients = _struct(
    "ActivationGradients", (c_int64, "rows cols"), (c_int32, "sigmoid"), (Array, "dy y dz dbias")
)

Softmax = _struct(
    "Softmax",
    (c_int64, "rows cols"),
    (c_float, "scale"),
    (c_int32, "causal"),
    (c_void_p, "mask"),
    (c_int64, "heads queries"),
    (c_int64 * 3, "mask_strides"),
)
CrossEntropy = _struct(
    "CrossEntropy",
    (c_int64, "rows cols"),
    (Array, "logits"),
    (c_void_p, "labels lse"),
    (c_int64, "ignored"),
    (c_float, "smoothing"),
)
HeadLoss = _struct(
    "HeadLoss",
    (c_int64, "rows cols"),
    (Array, "logits"),
    (c_void_p, "labels dloss loss"),
    (c_float, "smoothing softcap z_loss"),
)
RopeTensor = _struct("RopeTensor", (Array, "array"), (c_int64 * 3, "strides"))
Rope = _struct(
    "Rope",
    (c_int64, "positions batch heads channels rotated half"),
    (Array, "table sines"),
    (c_int64, "table_rows"),
    (c_void_p, "starts"),
    (c_int64, "sequences"),
    (c_int32, "transposed"),
)
Swiglu = _struct("Swiglu", (c_int64, "rows cols"), (Array, "x bias dy"))
Heads = _struct("Heads", (Array, "x y"), (c_int64, "heads"), (c_int64 * 3, "strides"))
RopeQk = _struct(
    "RopeQk",
    (c_int64, "batch positions channels rotated"),
    (Heads, "q k"),
    (Array, "cos sin"),
    (c_int64, "table_stride"),
    (c_int32, "transposed"),
)
Rows = _struct("Rows", (Array, "array"), (c_int64, "row_stride"))
Gated = _struct(
    "Gated", (c_int64, "rows cols"), (c_int32, "activation"), (Rows, "gate up y dy dgate dup")
)

FocalLoss = _struct(
    "FocalLoss",
    (c_int64, "rows cols classes"),
    (Array, "logits"),
    (c_void_p, "targets divisor"),
    (c_double, "alpha gamma smoothing"),
)
IndexMul = _struct(
    "IndexMul", (c_int64, "table_rows rows cols"), (Array, "a b out"), (c_void_p, "index")
)
Lattices = _struct(
    "Lattices",
    (c_int64, "batch rows cols frames steps"),
    (c_void_p, "frame_counts step_counts"),
    (c_int64, "extra_steps"),
    (c_void_p, "ends"),
)
TransducerJoint = _struct(
    "TransducerJoint", (Lattices, "lattices"), (Array, "f g"), (c_int32, "relu")
)
TransducerNode = _struct("TransducerNode", (c_double, "alpha beta blank label sum"))
TransducerLoss = _struct(
    "TransducerLoss",
    (Lattices, "lattices"),
    (Array, "x"),
    (c_void_p, "labels"),
    (c_int64, "label_cols blank"),
    (c_void_p, "nodes"),
)

_LISTS, WORKSPACE = POINTER(TensorLists), POINTER(Workspace)

# The parameters that follow the queue.
ENTRY_POINTS: dict[str, tuple[Any, ...]] = {
    "apex_scale": (_LISTS, POINTER(Scale)),
    "apex_axpby": (_LISTS, POINTER(Axpby)),
    "apex_l2norm": (_LISTS, POINTER(L2Norm), WORKSPACE),
    "apex_unscale_l2norm": (_LISTS, POINTER(L2Norm), c_void_p, WORKSPACE),
    "apex_l2norm_scale": (_LISTS, POINTER(L2Norm), Scalar, WORKSPACE),
    "apex_running_norms": (_LISTS, POINTER(RunningNorms), WORKSPACE),
    "apex_adam": (_LISTS, POINTER(Adam), c_double, c_int64),
    "apex_adam_capturable": (_LISTS, POINTER(Adam), POINTER(StepState)),
    "apex_adam_step": (_LISTS, POINTER(Adam), POINTER(StepState)),
    "apex_lean_adam": (_LISTS, POINTER(LeanAdam)),
    "apex_legacy_adam": (_LISTS, POINTER(LegacyAdam)),
    "apex_sgd": (_LISTS, POINTER(Sgd)),
    "apex_lars_step": (_LISTS, POINTER(LarsStep)),
    "apex_adagrad": (_LISTS, POINTER(Adagrad)),
    "apex_novograd": (_LISTS, POINTER(NovoGrad)),
    "apex_lamb_moments": (_LISTS, POINTER(Lamb), WORKSPACE),
    "apex_lamb_move": (_LISTS, POINTER(Lamb)),
    "apex_lamb_update": (_LISTS, POINTER(LambUpdate), WORKSPACE),
    "apex_lamb_apply": (_LISTS, POINTER(LambApply)),
    "apex_reconcile_masters": (_LISTS, POINTER(Masters), WORKSPACE),
    "apex_publish_masters": (_LISTS, POINTER(Masters), WORKSPACE),
    "apex_update_loss_scale": (POINTER(LossScale),),
    "apex_norm_forward": (POINTER(Norm), Array, Array),
    "apex_norm_backward": (POINTER(Norm), POINTER(NormGradients), WORKSPACE),
    "apex_add_norm_forward": (POINTER(AddNorm), Array, Array, Array),
    "apex_add_norm_backward": (POINTER(AddNorm), POINTER(AddNormGradients), WORKSPACE),
    "apex_group_norm_forward": (POINTER(GroupNorm), Array, WORKSPACE),
    "apex_group_norm_backward": (POINTER(GroupNorm), Array, Array, Array, Array, WORKSPACE),
    "apex_channel_moments": (POINTER(Channels), Array, c_void_p, WORKSPACE),
    "apex_gated_sums": (POINTER(GatedSums), c_void_p, WORKSPACE),
    "apex_epilogue": (POINTER(Epilogue), Array),
    "apex_peer_allocate": (c_int64, c_void_p),
    "apex_peer_free": (c_void_p,),
    "apex_peer_export": (c_void_p, c_void_p),
    "apex_peer_open": (c_void_p, c_void_p),
    "apex_peer_exchange": (POINTER(Halos),),
    "apex_activation_backward": (POINTER(ActivationGradients),),
    "apex_softmax_forward": (POINTER(Softmax), Array, Array),
    "apex_softmax_backward": (POINTER(Softmax), Array, Array, Array),
    "apex_cross_entropy_forward": (POINTER(CrossEntropy), c_void_p),
    "apex_cross_entropy_backward": (POINTER(CrossEntropy), c_void_p, Array),
    "apex_head_loss": (POINTER(HeadLoss),),
    "apex_rope": (POINTER(Rope), POINTER(RopeTensor), POINTER(RopeTensor)),
    "apex_swiglu": (POINTER(Swiglu), Array),
    "apex_rope_qk": (POINTER(RopeQk),),
    "apex_gated": (POINTER(Gated),),
    "apex_focal_loss_forward": (POINTER(FocalLoss), c_void_p, WORKSPACE),
    "apex_focal_loss_backward": (POINTER(FocalLoss), c_void_p, Array),
    "apex_index_mul_gather": (POINTER(IndexMul),),
    "apex_index_mul_scatter": (POINTER(IndexMul), c_void_p),
    "apex_index_mul_backward": (POINTER(IndexMul), c_void_p, Array, Array),
    "apex_transducer_joint_forward": (POINTER(TransducerJoint), Array),
    "apex_transducer_joint_backward": (POINTER(TransducerJoint), Array, Array, Array),
    "apex_transducer_loss_forward": (POINTER(TransducerLoss), c_void_p),
    "apex_transducer_loss_backward": (POINTER(TransducerLoss), c_void_p, Array),
}
