"""Which of the suite's GPU tests run on the emulator. Patterns are searched for in a test's id."""

# The modules that test a kernel's results, without their `test_`.
WHOLE = """
    adam_clipping adam_kernels amp_optimizers channels contrib_optimizers convolutions
    cross_entropy fast_layer_norm focal_loss fp16_utils fused_dense group_norm groupbn halos
    index_mul_2d lean_adam linear_cross_entropy masters mlp multi_tensor norm_kernels normalization
    openfold optimizer_classes optimizer_counts optimizer_kernels optimizer_settings optimizers
    parallel_larc rope scaling softmax swiglu syncbn transducer transformer_block
""".split()  # noqa: SIM905

# Enough to launch every kernel, at sizes on both sides of a wave.
QUICK = {
    "adam_kernels": r"test_adam\[|any_dtypes",
    "channels": "each_walk|any_shape",
    "cross_entropy": "vocabularies.*float32|any_shape",
    "focal_loss": "matches_the_formula",
    "group_norm": "matches_the_formula|any_sizes",
    "halos": "ring_of_one_rank",
    "index_mul_2d": "matches_indexing",
    "lean_adam": "unbiased|remainders_are_those",
    "linear_cross_entropy": "any_settings",
    "mlp": "each_dtype_and_activation|bias_gradient.*700",
    "multi_tensor": r"test_l2norm\[|test_scale\[",
    "norm_kernels": r"test_widths\[cuda-(\d{1,4}|40000)-(bfloat16-layer|float32-rms)",
    "optimizer_kernels": "one_dtype.*bfloat16",
    "rope": r"test_angles\[",
    "scaling": "hysteresis",
    "softmax": "any_shape|several_blocks|extreme_scores|causal_softmax_obeys.*229-bfloat16",
    "swiglu": "any_shape",
    "transducer": "match_their_formulas|long_lattice|long_lines.*float32",
    "transformer_block": r"test_(gates|rope|add_and_norm)\[",
}

LEFT_OUT_MARKS = ("huge", "graph")
LEFT_OUT = (
    # They would compile for a GPU.
    "compil",
    # They need other processes.
    "test_dtensors",
    "test_a_pool_hands_out_its_memory",
    # Tens of millions of elements, for the kernels that need clusters.
    "test_a_cluster_takes_row_after_row",
    "test_a_large_batch_is_right",
    "test_a_causal_row_that_ends_before_its_clusters_last_block",
    # No kernel takes part, and PyTorch's CPU softmax misses the bound at the widest row.
    r"test_each_kind_at_widths_that_take_each_kernel\[cuda-float64",
)

# AMD's GPUs have no clusters, and these are launched only where there are.
NEVER_ON_AMD = {"piped::norm_backward", "wide::norm_forward"}
