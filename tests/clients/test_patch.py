"""`apex.patch` on transformers' language models. current/test_patch.py runs these too."""

import copy
import pickle
from importlib.util import find_spec

import language_models
import pytest
import torch
import transformers
from apex.tests.head_cases import relative_error
from apex.tests.old_torch import require_torch
from apex.tests.parallel_ranks import checks_of, pass_on_every_rank
from apex.tests.support import no_synchronisation
from language_models import (
    apex_operators,
    assert_same_step,
    batch,
    flat,
    gradients,
    new_model,
    pair,
    went_without_logits,
)
from torch import nn

import apex
from apex.optimizers import FusedAdam

FAMILIES = ["Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3", "Phi3"]
FUSED = {"add_norm_forward", "gated_forward", "rope_qk_pass"}
FINDS_PACKING = find_spec("transformers.masking_utils") is not None
with_packing = pytest.mark.skipif(not FINDS_PACKING, reason="not run: needs transformers 4.53")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_the_same_loss_and_gradients(device, family):
    plain, patched = new_model(device, family), new_model(device, family)
    parameters, report = list(patched.parameters()), apex.patch(patched)
    norms = [name for name, module in plain.named_modules() if "RMSNorm" in type(module).__name__]
    parts = [f"model.layers.{n}{part}" for n in (0, 1) for part in ("", ".self_attn", ".mlp")]
    parts += ["model"] * FINDS_PACKING
    assert set(report.replaced) == {*norms, *parts, "lm_head"} and not report.left
    assert list(map(id, patched.parameters())) == list(map(id, parameters))
    assert list(patched.state_dict()) == list(plain.state_dict())
    assert_same_step(plain, patched, batch(device))
    assert {*FUSED, "linear_cross_entropy_pass"} <= apex_operators(patched, batch(device))
    assert not apex_operators(plain, batch(device))
    apex.unpatch(patched)
    assert list(map(type, patched.modules())) == list(map(type, plain.modules()))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_is_as_close_to_float64_as_without_the_patch(device, family, autocast):
    models, inputs = pair(device, family), batch(device)
    for model in () if autocast else models:
        model.bfloat16()
    exact = copy.deepcopy(models[0]).double()
    exact(**inputs).loss.backward()
    with torch.autocast(device, torch.bfloat16, autocast):
        plain, patched = (model(**inputs) for model in models)
    assert went_without_logits(patched)
    assert (patched.loss.dtype, patched.logits.dtype) == (plain.loss.dtype, plain.logits.dtype)
    torch.testing.assert_close(patched.loss, plain.loss, rtol=0.01, atol=0)
    (plain.loss + patched.loss).backward()
    theirs, ours = (relative_error(gradients(model), gradients(exact)) for model in models)
    assert ours < 1.5 * theirs


def curve(model, optimizer, device):
    losses = []
    for step in range(300):
        loss = model(**batch(device, step)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


@pytest.mark.parametrize("family", FAMILIES)
def test_300_steps_reach_the_same_loss(device, family):
    """The lean Adam trains a bf16 model, which is compared with the fp32 one."""
    models, lean = pair(device, family, 1), pair(device, family, 1)[1].bfloat16()
    plain, patched = (curve(m, torch.optim.AdamW(m.parameters(), 2e-3), device) for m in models)
    # Gemma's soft cap of 2 keeps the loss from falling further.
    assert plain[-1] < (0.4 if family.startswith("Gemma") else 0.1) * plain[0]
    torch.testing.assert_close(patched, plain, rtol=2e-3, atol=0)
    options = {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16}
    options.update(lr=2e-3, weight_decay=0.01, stochastic_rounding=True)
    found = curve(lean, apex.optimizers.FusedAdam(lean.parameters(), **options), device)
    torch.testing.assert_close(found[-20:].mean(), plain[-20:].mean(), rtol=0.05, atol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {"attn_implementation": "sdpa", "mlp_bias": True, "attention_bias": True}),
        ("Llama", {"hidden_act": "gelu"}),
        ("Llama", {"hidden_act": "gelu_new"}),
        ("Llama", {"hidden_act": "relu"}),
        ("Phi3", {"partial_rotary_factor": 0.5}),
    ],
    ids=str,
)
def test_other_configurations(device, family, settings):
    plain, patched = pair(device, family, **settings)
    assert_same_step(plain, patched, batch(device))
    missing = FUSED - apex_operators(patched, batch(device))
    assert missing == ({"gated_forward"} if "relu" in settings.values() else set())


@pytest.mark.parametrize(
    "name",
    [
        *("", "input_layernorm", "post_attention_layernorm", "self_attn", "self_attn.k_proj"),
        *("mlp", "mlp.up_proj", "mlp.act_fn", "mlp.down_proj"),
    ],
)
def test_a_later_hook_sees_tensors_and_keeps_its_effect(device, name):
    def halved(module, inputs):
        assert all(each is None or isinstance(each, (torch.Tensor, tuple)) for each in inputs)
        return (inputs[0] / 2, *inputs[1:]) if inputs else None

    models = pair(device)
    for model in models:
        model.model.layers[0].get_submodule(name).register_forward_pre_hook(halved)
    assert_same_step(*models, batch(device))


def test_a_hook_on_every_module_sees_the_same_calls(device):
    seen = [], []
    for model, calls in zip(pair(device), seen, strict=True):
        with nn.modules.module.register_module_forward_pre_hook(
            lambda module, inputs, calls=calls: calls.append(
                (type(module).__name__, *map(type, inputs))
            )
        ):
            model.model(batch(device)["input_ids"])
    assert seen[0] == seen[1]


@pytest.mark.parametrize("name", ["apply_rotary_pos_emb", "rotate_half"])
def test_a_rope_that_another_library_has_changed(device, monkeypatch, name):
    plain, patched = pair(device)
    monkeypatch.setattr(
        transformers.models.llama.modeling_llama,
        name,
        lambda *given: given[:2] if given[1:] else given[0],
    )
    assert_same_step(plain, patched, batch(device))
    assert "not known" in apex.patch(plain).left["model.layers.0.self_attn"]


@with_packing
@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_callers_positions_are_searched_for_packed_sequences(device, family, monkeypatch):
    from transformers import masking_utils

    plain, patched = pair(device, family, sliding_window=6)
    packed = {**batch(device), "position_ids": (torch.arange(20, device=device) % 7).expand(4, -1)}
    padded = {**batch(device), "attention_mask": packed["position_ids"] != 6}
    for inputs in (packed, padded, batch(device)):
        assert_same_step(plain, patched, inputs)
    searched = []
    monkeypatch.setattr(masking_utils, "find_packed_sequence_indices", searched.append)
    patched(**batch(device))
    assert not searched
    patched.model(packed["input_ids"], None, packed["position_ids"])
    assert searched


@with_packing
def test_a_mask_that_another_library_makes_gets_the_positions(device, monkeypatch):
    def theirs(**options):
        seen.append(options["position_ids"].tolist())

    seen, (_, patched) = [], pair(device)
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "create_causal_mask", theirs)
    patched(**batch(device))
    assert seen == [[list(range(20))]]


@with_packing
def test_a_model_without_a_head(device, tmp_path):
    plain, patched = (new_model(device).model for _ in range(2))
    assert "" in apex.patch(patched).replaced
    tokens = batch(device)["input_ids"]
    found, expected = (model(tokens, output_hidden_states=True) for model in (patched, plain))
    torch.testing.assert_close(found.hidden_states, expected.hidden_states, rtol=1e-4, atol=1e-4)
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModel.from_pretrained(tmp_path).to(device)
    assert type(loaded) is type(plain)
    assert torch.equal(flat(loaded.parameters()), flat(plain.parameters()))


@with_packing
@pytest.mark.gpu
def test_a_step_does_not_wait_for_the_gpu():
    model, inputs = pair("cuda", attn_implementation="sdpa")[1].bfloat16(), batch("cuda")
    optimizer = FusedAdam(model.parameters(), stochastic_rounding=True, clip_grad_norm=1.0)

    def step():
        model(**inputs).loss.backward()
        optimizer.step()

    step()
    before = flat(model.parameters())
    with no_synchronisation():
        step()
    assert not torch.equal(flat(model.parameters()), before)


def test_hidden_states_frozen_parts_and_a_second_derivative(device):
    results = []
    for model in pair(device):
        for name in ("self_attn.q_proj", "mlp.gate_proj", "input_layernorm"):
            model.model.layers[1].get_submodule(name).requires_grad_(False)
        output = model.model(batch(device)["input_ids"], output_hidden_states=True)
        trained = [p for p in model.model.parameters() if p.requires_grad]
        first = torch.autograd.grad(output[0].sin().mean(), trained, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), trained)
        results.append(map(flat, (output.hidden_states, first, second)))
    assert all(relative_error(*both) < 1e-4 for both in zip(*results, strict=True))


def test_the_gates_result_is_not_saved(device):
    saved = set()

    def pack(tensor):
        if tensor.shape == (4, 20, 24) or tensor.shape == (80, 24):
            saved.add(tensor.data_ptr())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        pair(device, layers=1)[1](**batch(device))
    assert len(saved) == 2


@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_a_loss_that_also_reads_the_logits(device, family):
    def loss_of(output):
        return output.loss + output.logits.logsumexp(-1).square().mean()

    assert_same_step(*pair(device, family), batch(device), loss_of=loss_of)


def test_logits_read_after_the_step_are_those_of_the_forward(device):
    plain, patched = pair(device)
    output = patched(**batch(device), return_dict=False)
    output[0].backward()
    apex.optimizers.FusedAdam(patched.parameters(), lr=1.0).step()
    torch.testing.assert_close(output[1], plain(**batch(device)).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    plain, patched = pair(device)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(plain, patched, batch(device))


@pytest.mark.parametrize("early", [False, True])
def test_a_hook_on_the_head_keeps_its_effect(device, early):
    models = new_model(device), new_model(device)
    if not early:
        apex.patch(models[1])
    for model in models:
        model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.sin())
    if early:
        assert apex.patch(models[1]).left["lm_head"] == "it has a hook"
    assert_same_step(*models, batch(device), fused=False)


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("targets", [["q_proj", "down_proj"], ["up_proj", "lm_head"]], ids="+".join)
def test_lora(device, targets, early):
    peft = pytest.importorskip("peft", reason="not run: no peft")

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    plain, patched = adapted(new_model(device)), new_model(device)
    if early:
        apex.patch(patched)
    patched = adapted(patched)
    report = apex.patch(patched)
    assert ("base_model.model.lm_head" in report.left) == ("lm_head" in targets)
    assert_same_step(plain, patched, batch(device), fused="lm_head" not in targets)


@pytest.mark.parametrize("family", ["Llama", "Mistral"])
def test_the_trainer_with_gradient_accumulation(device, family, tmp_path):
    rows = batch("cpu", rows=16)
    dataset = [{name: column[at] for name, column in rows.items()} for at in range(16)]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 3}
    settings.update(use_cpu=device == "cpu", report_to="none", disable_tqdm=True)
    settings.update(optim="sgd", learning_rate=0.1, max_grad_norm=0, weight_decay=0.1)
    results, fused = [], []
    for model in pair(device, family):
        arguments = transformers.TrainingArguments(str(tmp_path), save_strategy="no", **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=dataset)
        hook = model.register_forward_hook(lambda *call: fused.append(went_without_logits(call[2])))
        loss = trainer.train().training_loss
        hook.remove()
        logits = trainer.predict(dataset[:2]).predictions
        results.append((loss, flat(model.parameters()), logits))
    assert set(fused[: len(fused) // 2]) == {False} and set(fused[len(fused) // 2 :]) == {True}
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_accelerates_cast_of_the_outputs_does_not_make_the_logits(device):
    from accelerate.utils import convert_outputs_to_fp32

    model = pair(device)[1]
    forward = convert_outputs_to_fp32(torch.autocast(device, torch.bfloat16)(model.forward))
    output = forward(**batch(device))
    assert went_without_logits(output) and output.logits.dtype == torch.float32


def test_generate(device):
    prompt = batch(device)["input_ids"][:, :5]
    found = [m.eval().generate(prompt, max_new_tokens=6, use_cache=True) for m in pair(device)]
    assert found[0].shape[1] > 5 and torch.equal(*found)


def test_copies_and_saved_models(device, tmp_path):
    plain, patched = pair(device)
    for other in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert_same_step(copy.deepcopy(plain), other, batch(device))
    assert all(p.grad is None for p in patched.parameters())
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert type(loaded.lm_head) is nn.Linear
    assert torch.equal(flat(loaded.parameters()), flat(plain.parameters()))


def test_a_compiled_model_is_one_graph(device):
    plain, patched = pair(device, layers=1)
    try:
        torch.compile(plain, backend="eager", fullgraph=True)(**batch(device))
    except (AssertionError, RuntimeError):
        pytest.skip("not run: this PyTorch cannot compile the model without the patch either")
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="eager", fullgraph=True)
    assert_same_step(plain, compiled, batch(device), fused=False)


def test_compiled_layers(device):
    plain, patched = pair(device)
    torch.compiler.reset()
    patched.model.layers[0].compile(backend="eager")
    patched.model.layers[1].post_attention_layernorm.compile(backend="eager")
    assert_same_step(plain, patched, batch(device))


def test_a_compiled_loss_may_read_the_logits(device):
    def backend(graph, inputs):
        # Generated code would read their memory, which does not exist.
        assert not any(hasattr(each, "_recipe") for each in inputs)
        return graph

    loss_of = torch.compile(lambda logits: logits.float().sin().mean(), backend=backend)
    assert_same_step(*pair(device), batch(device), loss_of=lambda output: loss_of(output.logits))


def test_fsdp2_and_ddp(device, tmp_path):
    require_torch((2, 6), "fully_shard")
    backend, size = ("gloo", 2) if device == "cpu" else ("nccl", 1)
    pass_on_every_rank(checks_of(language_models), backend, device, size, tmp_path)
