"""The parts of apex.transformer's parallelism that need no process group, as NeMo calls them."""

import importlib
import logging

import pytest
import torch
from torch import nn

from apex.normalization import FusedLayerNorm
from apex.transformer import log_util, microbatches, parallel_state, tensor_parallel
from apex.transformer._data import MegatronPretrainingRandomSampler, MegatronPretrainingSampler
from apex.transformer._layout import groups_of
from apex.transformer.pipeline_parallel import utils
from apex.transformer.pipeline_parallel.schedules import common
from apex.transformer.tensor_parallel import memory

# NeMo 1.17 to 2.4 turn all of Apex off if one of these is missing.
NEMO_IMPORTS = {
    "log_util": "set_logging_level",
    "microbatches": "ConstantNumMicroBatches",
    "parallel_state": "is_unitialized get_tensor_model_parallel_src_rank get_rank_info "
    "get_pipeline_model_parallel_first_rank get_pipeline_model_parallel_last_rank "
    "get_encoder_relative_position_embedding_group get_decoder_relative_position_embedding_group",
    "pipeline_parallel.p2p_communication": "recv_forward send_forward",
    "pipeline_parallel.schedules.common": "build_model listify_model",
    "pipeline_parallel.schedules.fwd_bwd_no_pipelining": "forward_backward_no_pipelining",
    "pipeline_parallel.schedules.fwd_bwd_pipelining_with_interleaving": (
        "_forward_backward_pipelining_with_interleaving"
    ),
    "pipeline_parallel.schedules.fwd_bwd_pipelining_without_interleaving": (
        "forward_backward_pipelining_without_interleaving"
    ),
    "tensor_parallel.layers": "set_tensor_model_parallel_attributes "
    "set_defaults_if_not_set_tensor_model_parallel_attributes",
    "tensor_parallel.random": "get_cuda_rng_tracker checkpoint",
    "tensor_parallel.utils": "VocabUtility",
    "utils": "divide",
}


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    monkeypatch.setattr(utils, "_GLOBAL_NUM_MICROBATCHES_CALCULATOR", None)
    monkeypatch.setattr(memory, "_buffers", {})
    yield
    parallel_state.destroy_model_parallel()
    tensor_parallel.get_cuda_rng_tracker().reset()
    log_util.set_logging_level(logging.NOTSET)


def test_every_name_that_nemo_imports_is_there():
    for path, names in NEMO_IMPORTS.items():
        module = importlib.import_module(f"apex.transformer.{path}")
        assert [name for name in names.split() if not callable(getattr(module, name, 0))] == []


def test_nemo_builds_its_model_before_there_is_a_process_group():
    assert parallel_state.is_unitialized() and parallel_state.get_rank_info() == (0, 0, 0, 0)
    with pytest.raises(AssertionError, match="initialize_model_parallel"):
        parallel_state.get_tensor_model_parallel_world_size()
    parallel_state.set_tensor_model_parallel_world_size(2)
    parallel_state.set_tensor_model_parallel_rank(1)
    parallel_state.set_pipeline_model_parallel_rank(3)
    parallel_state.set_virtual_pipeline_model_parallel_world_size(2)
    parallel_state.set_virtual_pipeline_model_parallel_rank(0)
    parallel_state.set_pipeline_model_parallel_world_size(4)
    parallel_state.set_pipeline_model_parallel_split_rank(0)
    with pytest.raises(Exception, match="model_parallel_cuda_manual_seed"):
        tensor_parallel.RowParallelLinear(4, 4)
    tensor_parallel.model_parallel_cuda_manual_seed(1234)
    log_util.set_logging_level(30)
    assert log_util.get_transformer_logger("apex.transformer.amp").getEffectiveLevel() == 30

    def provider(pre_process, post_process):
        words = tensor_parallel.VocabParallelEmbedding(10, 4, init_method=nn.init.normal_)
        model = nn.Sequential(words, tensor_parallel.RowParallelLinear(4, 6), FusedLayerNorm(6))
        model.roles = pre_process, post_process
        return model

    model = common.build_model(
        model_provider_func=provider, wrap_with_ddp=False, virtual_pipeline_model_parallel_size=2
    )
    assert [chunk.roles for chunk in common.listify_model(model)] == [(False, False), (False, True)]
    words, row, _ = model[0]
    assert (words.vocab_start_index, words.vocab_end_index, row.weight.shape) == (5, 10, (6, 2))
    vocabulary = tensor_parallel.utils.VocabUtility
    assert vocabulary.vocab_range_from_per_partition_vocab_size(5, 1, 2) == (5, 10)
    counts = tensor_parallel.layers.param_is_not_tensor_parallel_duplicate
    assert [counts(p) for p in model[0].parameters()] == [True, True, False, False, False]
    master = row.weight.detach().clone()
    tensor_parallel.copy_tensor_model_parallel_attributes(master, row.weight)
    assert (master.partition_dim, row.bias.partition_dim) == (1, -1)
    with pytest.raises(AssertionError, match="already has"):
        tensor_parallel.set_tensor_model_parallel_attributes(master, True, 0, 1)
    decaying, others = common._get_params_for_weight_decay_optimization(model)
    assert (len(decaying["params"]), len(others["params"]), others["weight_decay"]) == (4, 6, 0)
    parallel_state.destroy_model_parallel()
    assert parallel_state.get_pipeline_model_parallel_split_rank() is None


def test_layers_refuse_what_they_cannot_split():
    parallel_state.set_tensor_model_parallel_world_size(2)
    with pytest.raises(AssertionError, match="output_size is 3"):
        tensor_parallel.ColumnParallelLinear(4, 3)
    with pytest.raises(RuntimeError, match="no_async"):
        tensor_parallel.ColumnParallelLinear(4, 4, sequence_parallel_enabled=True)
    with pytest.raises(RuntimeError, match="input_is_parallel"):
        tensor_parallel.RowParallelLinear(4, 4, sequence_parallel_enabled=True)


def test_groups_of_sixteen_ranks():
    groups = groups_of(tensor=2, pipeline=4, data=2, split=2, amax=True)
    assert {kind: ranks[1] for kind, ranks in groups.items()} == {
        "tensor_model_parallel": [2, 3],
        "data_parallel": [1, 3],
        "pipeline_model_parallel": [1, 5, 9, 13],
        "model_parallel": [2, 3, 6, 7, 10, 11, 14, 15],
        "amax_reduction": [4, 5, 6, 7],
        "embedding": [1, 9, 13],
        "position_embedding": [1, 9],
        "encoder_relative_position_embedding": [1, 5],
        "decoder_relative_position_embedding": [9, 13],
    }


def test_the_calculator_as_nemo_uses_it():
    sizes = {"rank": 0, "global_batch_size": 32, "micro_batch_size": 2, "data_parallel_size": 2}
    with pytest.raises(AttributeError, match="setup_microbatch_calculator"):
        utils.get_num_microbatches()
    utils.setup_microbatch_calculator(rampup_batch_size=None, **sizes)
    found = utils._GLOBAL_NUM_MICROBATCHES_CALCULATOR
    assert isinstance(found, microbatches.ConstantNumMicroBatches)
    found.update(consumed_samples=64, consistency_check=True)
    assert (found.current_global_batch_size, found.num_micro_batches) == (32, 8)
    assert found.micro_batch_size == utils.get_micro_batch_size() == 2
    with pytest.raises(AssertionError, match="already set up"):
        utils.setup_microbatch_calculator(rampup_batch_size=None, **sizes)
    with pytest.raises(AssertionError, match="multiple"):
        microbatches.ConstantNumMicroBatches(30, 2, 2)

    utils._reconfigure_microbatch_calculator(rampup_batch_size=[8, 8, 90], **sizes)
    for consumed, size in {0: 8, 29: 8, 30: 16, 89: 24, 90: 32, 500: 32}.items():
        utils.update_num_microbatches(consumed)
        assert utils.get_current_global_batch_size() == size == 4 * utils.get_num_microbatches()
    utils._reconfigure_microbatch_calculator(rampup_batch_size=[8, 6, 4], **sizes)
    utils.update_num_microbatches(1, consistency_check=False)
    with pytest.raises(AssertionError, match="size 14"):
        utils.update_num_microbatches(1)

    rows, iterator = torch.arange(4), iter([])
    part, nothing = utils.get_kth_microbatch((rows, None), 1)
    assert part.tolist() == [2, 3] and nothing is None
    assert utils.get_kth_microbatch(iterator, 1) is iterator
    with pytest.raises(AssertionError, match="has 4 rows"):
        utils.get_kth_microbatch([rows], 2)


@pytest.mark.parametrize("resets", [False, True])
def test_masks_and_positions(device, resets):
    data = torch.randint(3, (4, 9), device=device)
    hidden, counted, positions = utils.get_ltor_masks_and_position_ids(data, 0, *[resets] * 3)
    assert hidden.shape == (4 if resets else 1, 1, 9, 9) and counted.dtype == torch.float32
    for b, row in enumerate(data.tolist()):
        start = 0
        for i, token in enumerate(row):
            assert hidden[b * resets, 0, i].tolist() == [not start <= j <= i for j in range(9)]
            assert positions[b, i] == i - start and counted[b, i] == (token != 0 or not resets)
            start = i + 1 if resets and token == 0 else start


def test_the_sampler_in_order():
    assert list(MegatronPretrainingSampler(13, 2, 2, 1, 2)) == [[4, 5], [8, 9]]
    assert list(MegatronPretrainingSampler(13, 2, 2, 1, 2, drop_last=False))[-1] == [12]
    sampler = MegatronPretrainingSampler(13, 0, 1, 1, 2)
    batches = iter(sampler)
    assert next(batches) == [1] and len(sampler) == 13
    sampler.local_minibatch_size = 3
    assert list(batches) == [[5, 6, 7]]
    with pytest.raises(ValueError, match="data_parallel_rank"):
        MegatronPretrainingSampler(13, 0, 1, 2, 2)


def test_the_random_sampler_resumes_and_shuffles_each_epoch():
    sampler = MegatronPretrainingRandomSampler(13, 0, 2, 1, 2)
    for epoch in range(2):
        order = 6 + torch.randperm(6, generator=torch.Generator().manual_seed(epoch))
        assert list(sampler) == order.view(3, 2).tolist()
    resumed = MegatronPretrainingRandomSampler(13, 18, 2, 1, 2)
    assert list(resumed) == [order[3:5].tolist()] and resumed.consumed_samples == 24


def test_memory_buffers():
    ring = memory.RingMemBuffer("ring", 2, 6, torch.float32, False)
    buffer, values = ring.get_next_buffer(), torch.randn(2, 2)
    assert buffer.add(values).cpu().equal(values) and buffer.numel_in_use() == 4
    assert buffer.get_data().data_ptr() == memory.get_mem_buff("ring 0").data.data_ptr()
    with pytest.raises(AssertionError, match="needs 8"):
        buffer.add(values)
    assert ring.get_next_buffer() is not buffer
    with pytest.raises(AssertionError, match="in use"):
        ring.get_next_buffer()
    tensor_parallel.reset_checkpointed_activations_memory_buffer()
    tensor_parallel.init_checkpointed_activations_memory_buffer(1, 2, 2, 2, 1, 2, False)
    (buffer := memory.get_mem_buff("checkpointed activations")).add(values)
    tensor_parallel.reset_checkpointed_activations_memory_buffer()
    assert not buffer.is_in_use()
