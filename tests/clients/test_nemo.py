"""NeMo 1.17 is the last release that builds its models on apex.transformer."""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys

import nemo_gpt
import pytest
import torch
from torch.nn import functional as F

RELEASE = "1.17.0"


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    """Return an environment in which NeMo is found.

    No list can name it: it requires setuptools 65.5.1, which does not import on Python 3.12.
    """
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if importlib.metadata.version("nemo_toolkit") == RELEASE:
            return os.environ
    if not importlib.util.find_spec("hydra"):
        pytest.skip("not run: the packages of nemo.txt are not installed")
    folder = tmp_path_factory.mktemp("nemo")
    options = "--quiet", "--no-deps", "--only-binary=:all:", "--no-compile", f"--target={folder}"
    pip = sys.executable, "-m", "pip", "install", *options, f"nemo_toolkit=={RELEASE}"
    subprocess.run(pip, check=True, timeout=300)
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}


def run(variables, device, folder, *layouts):
    command = sys.executable, "-Wignore", nemo_gpt.__file__, device, folder, *layouts
    subprocess.run(command, env=variables, check=True, timeout=600)
    return folder


@pytest.fixture(scope="module")
def on_the_cpu(variables, tmp_path_factory):
    return run(variables, "cpu", tmp_path_factory.mktemp("runs"), *nemo_gpt.LAYOUTS)


def loss_of(weights, text):
    def layer(name, x):
        weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        is_norm = name.endswith("norm")
        return F.layer_norm(x, weight.shape, weight, bias) if is_norm else F.linear(x, weight, bias)

    words = weights["word_embeddings.weight"]
    x = words[text[:, :-1]] + weights["position_embeddings.weight"]
    for i in range(nemo_gpt.LAYERS):
        qkv = layer(f"{i}.self_attention.query_key_value", layer(f"{i}.input_layernorm", x))
        q, k, v = qkv.unflatten(2, (nemo_gpt.HEADS, 3, -1)).permute(3, 0, 2, 1, 4)
        context = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + layer(f"{i}.self_attention.dense", context.transpose(1, 2).flatten(2))
        hidden = layer(f"{i}.mlp.dense_h_to_4h", layer(f"{i}.post_attention_layernorm", x))
        x = x + layer(f"{i}.mlp.dense_4h_to_h", F.gelu(hidden))
    return F.cross_entropy((layer("final_layernorm", x) @ words.T).mT, text[:, 1:])


@pytest.fixture(scope="module")
def expected():
    """The same training in plain PyTorch and float64."""
    weights = {name: w.double().requires_grad_() for name, w in nemo_gpt.first_weights().items()}
    optimizer, losses, norms = torch.optim.AdamW(weights.values(), **nemo_gpt.ADAM), [], []
    for _ in range(nemo_gpt.STEPS):
        optimizer.zero_grad()
        loss = loss_of(weights, nemo_gpt.text())
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(weights.values(), nemo_gpt.MAX_NORM).item())
        optimizer.step()
    assert losses[-1] < 0.95 * losses[0] and min(norms) > nemo_gpt.MAX_NORM
    return losses, norms


def assert_follows(folder, layout, expected):
    logged = json.loads((folder / f"{layout}.json").read_text())
    of_losses, of_norms = (5e-3, 5e-2) if "o2" in layout else (1e-5, 1e-4)
    assert logged["reduced_train_loss"] == pytest.approx(expected[0], rel=of_losses)
    assert logged["grad_norm"] == pytest.approx(expected[1], rel=of_norms)


def test_every_module_that_uses_apex_transformer_finds_it(on_the_cpu):
    assert json.loads((on_the_cpu / "imported.json").read_text()) == 52


@pytest.mark.parametrize("layout", nemo_gpt.LAYOUTS)
def test_its_gpt_trains_as_in_plain_pytorch(on_the_cpu, layout, expected):
    assert_follows(on_the_cpu, layout, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [name for name, (n, _) in nemo_gpt.LAYOUTS.items() if n == 1])
def test_its_gpt_trains_on_the_gpu(variables, layout, expected, tmp_path):
    assert_follows(run(variables, "cuda", tmp_path, layout), layout, expected)
