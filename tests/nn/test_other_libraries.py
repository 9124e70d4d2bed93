"""Mixers against independent PyTorch packages, which the `peers` extra installs."""

import importlib.util
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from rpe_jax.nn import BidirectionalMamba, ConvStem, FNetBlock, LinearAttention
from rpe_jax.nn.token_mixers.linear import gated_attention
from tests.functional.oracles import normal
from tests.nn.mixer_oracles import Layer
from tests.nn.oracle import call, named, randomise

pytestmark = pytest.mark.usefixtures("quick_compile")


def naive(kind):
    """One of fla-core's reference files. The package itself needs Triton."""
    torch = pytest.importorskip("torch")
    if (package := importlib.util.find_spec("fla")) is None:
        pytest.skip("needs fla-core")
    function = runpy.run_path(str(Path(package.submodule_search_locations[0], "ops", kind, "naive.py")))
    return lambda *arrays, **options: function[f"naive_recurrent_{kind}"](*map(torch.tensor, arrays), **options)[0]


@pytest.mark.slow
def test_gated_attention_equals_fla():
    q, k, v, gates = normal(0, *[(2, 37, 2, 4)] * 4)
    expected = naive("gla")(q, k, v, -np.abs(gates) / 2)
    np.testing.assert_allclose(jax.jit(gated_attention)(q / 2, k, v, -np.abs(gates) / 2), expected, atol=1e-4)


def test_causal_linear_attention_equals_fla():
    reference = naive("linear_attn")
    mixer, (x,) = randomise(lambda: LinearAttention(8, 2, causal=True, rngs=nnx.Rngs(0))), normal(0, (19, 8))
    w = Layer(named(nnx.state(mixer)), None)
    q, k, v = (np.float32(w.heads(name, x))[None] for name in ("query", "key", "value"))
    mixed = reference(*(np.where(each > 0, each + 1, np.exp(each)) for each in (q, k)), v, normalize=True)
    np.testing.assert_allclose(call(mixer, x[None])[0], w.dense("output", mixed.numpy().reshape(19, 8)), atol=1e-4)


def test_bidirectional_mamba_equals_mambapy():
    torch, vim = pytest.importorskip("torch"), pytest.importorskip("mambapy.vim")
    mixer, (x,) = randomise(lambda: BidirectionalMamba(16, rngs=nnx.Rngs(0))), normal(0, (2, 11, 16))
    w, peer = named(nnx.state(mixer)), vim.VMambaBlock(vim.MambaConfig(d_model=16, n_layers=1))
    state = {
        "in_proj.weight": np.hstack([w["input.kernel"], w["gate.kernel"]]).T,
        "out_proj.weight": w["output.kernel"].T,
    }
    for ours, end in ("directions.0", ""), ("directions.1", "_b"):
        state |= {
            f"conv1d{end}.weight": w[f"{ours}.taps"].T[:, None],
            f"conv1d{end}.bias": w[f"{ours}.taps_bias"],
            f"x_proj{end}.weight": w[f"{ours}.select.kernel"].T,
            f"dt_proj{end}.weight": w[f"{ours}.step.kernel"].T,
            f"dt_proj{end}.bias": w[f"{ours}.step_bias"],
            f"A_log{end}": w[f"{ours}.log_rates"].T,
            f"D{end}": w[f"{ours}.skip"],
        }
    peer.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    np.testing.assert_allclose(call(mixer, x), peer(torch.tensor(x)).detach(), rtol=1e-4, atol=1e-3)


@pytest.mark.slow
def test_the_fnet_block_equals_transformers():
    torch, fnet = pytest.importorskip("torch"), pytest.importorskip("transformers.models.fnet.modeling_fnet")
    block, (x,) = randomise(lambda: FNetBlock(6, rngs=nnx.Rngs(0))), normal(0, (2, 5, 6))
    w, peer = named(nnx.state(block)), fnet.FNetLayer(fnet.FNetConfig(hidden_size=6, intermediate_size=24)).eval()
    state = {}
    for ours, theirs in (
        ("token_norm.scale", "fourier.output.LayerNorm"),
        ("channel_norm.scale", "output.LayerNorm"),
        ("channel_mixer.up.kernel", "intermediate.dense"),
        ("channel_mixer.down.kernel", "output.dense"),
    ):
        state |= {f"{theirs}.weight": w[ours].T, f"{theirs}.bias": w[f"{ours.rpartition('.')[0]}.bias"]}
    peer.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    expected = peer(torch.tensor(x))
    np.testing.assert_allclose(call(block, x), expected[0 if isinstance(expected, tuple) else ...].detach(), atol=1e-5)


@pytest.mark.slow
def test_the_convolutional_stem_equals_timm():
    torch = pytest.importorskip("torch")
    hybrid = pytest.importorskip("timm.models.vision_transformer_hybrid")
    stem, (images,) = randomise(lambda: ConvStem(4, 3, 16, norm="batch", rngs=nnx.Rngs(0))), normal(0, (2, 8, 12, 3))
    for norm in stem.norms:
        norm.var[...] = np.abs(norm.var[...])
    peer = hybrid.ConvStem(3, 3, (8, 16, 16), kernel_size=(3, 3, 1), stride=(2, 2, 1), padding=(1, 1, 0)).eval()
    w = named(nnx.state(stem))
    state = {"2.conv.weight": w["projection.kernel"].T[..., None, None], "2.conv.bias": w["projection.bias"]}
    for index, inputs in enumerate((3, 8)):
        state[f"{index}.conv.weight"] = w[f"stages.{index}.kernel"].reshape(3, 3, inputs, -1).transpose(3, 2, 0, 1)
        for ours, theirs in ("scale", "weight"), ("bias", "bias"), ("mean", "running_mean"), ("var", "running_var"):
            state[f"{index}.bn.{theirs}"] = w[f"norms.{index}.{ours}"]
    peer.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    expected = peer(torch.tensor(images).permute(0, 3, 1, 2)).flatten(2).transpose(1, 2).detach()
    np.testing.assert_allclose(call(stem, images), expected, rtol=1e-4, atol=1e-4)
