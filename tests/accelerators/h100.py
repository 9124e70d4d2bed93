"""Compiles attention and our steps for an H100, with no device. It needs `jax[cuda13]`, so it runs only by name:

JAX_PLATFORMS=cpu unshare -n python -m pytest tests/accelerators/h100.py
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import topologies

import rpe_jax
from benchmarks.workload import random_dataset
from rpe_jax import Dims
from rpe_jax.data import load_dataset
from rpe_jax.engine import compiling, evaluator, trainer
from rpe_jax.engine.devices import AXIS
from rpe_jax.training import ExperimentConfig
from rpe_jax.training.options.resolution import make_plan
from rpe_jax.training.run.building import build_evaluator, build_model, build_trainer
from tests.data.samples import as_csv, as_xyz, write_ts
from tests.encodings.hooks import normal

# NVIDIA's figures for the SXM5 card with 80 GB.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
}
"""
TOKENS = 16384
HEADS = 8
TILE_BYTES = 2**29  # while the logits of one head take 2**30
FORWARD_AND_BACKWARD = {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"}


@functools.cache
def cards():
    return topologies.get_topology_desc(platform="cuda", topology="1x1x4", target_config=H100).devices


@pytest.fixture(autouse=True)
def as_on_a_hopper(monkeypatch, optimised):
    """JAX asks a live device for its compute capability, and our CPU kernel is never built beside a GPU."""
    monkeypatch.setattr(fused_attention_stablehlo, "check_compute_capability", lambda least: float(least) <= 9)
    monkeypatch.setattr(fused_attention_stablehlo, "is_cuda_compute_capability_equal", lambda own: own == "9.0")
    monkeypatch.setenv("CXX", "")


def cudnn_calls(compiled):
    return set(re.findall(r'custom_call_target="(__cudnn\$fmha\w+)"', compiled.as_text()))


def compile_gradient(spec, *, batch=1, queries=TOKENS, keys=None, width=64, coords=1, dtype=jnp.bfloat16, **options):
    """The value and the gradients of the parameters, q, k and v. Each key head serves four query heads."""
    enc = rpe_jax.encoding(spec)
    keys = keys or queries
    dims = Dims(HEADS, width, coords, kv_heads=2, grid=(queries,) if coords == 1 else None)
    moving = (
        jax.eval_shape(lambda: enc.init_attention(jax.random.key(0), dims)),
        jax.ShapeDtypeStruct((batch, queries, HEADS, width), dtype),
        *[jax.ShapeDtypeStruct((batch, keys, 2, width), dtype)] * 2,
    )
    fixed = {"positions": np.zeros((queries, coords), np.float32)}
    if keys != queries:
        fixed["key_positions"] = np.zeros((keys, coords), np.float32)
    fixed |= {name: options.pop(name) for name in ("mask", "segments") if name in options}
    transform = options.pop("transform", lambda attend: attend)
    placed = options.pop("placed", lambda x: jax.sharding.SingleDeviceSharding(cards()[0]))

    def both(moving, fixed):
        output, pull_back = jax.vjp(transform(functools.partial(enc.attend, **fixed, **options)), *moving)
        return output, pull_back(output)

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed(x)), (moving, fixed))
    compiled = jax.jit(both).lower(*shapes).compile()
    bytes_for_each_number = 400 if spec in ("liere", "comrope") else 40  # these two have a matrix for each token
    assert compiled.memory_analysis().temp_size_in_bytes < bytes_for_each_number * moving[1].size + TILE_BYTES
    return compiled


@pytest.mark.parametrize("name", rpe_jax.encoding_names())
def test_every_encoding_compiles_in_linear_memory_and_only_a_bias_keeps_it_from_cudnn(name):
    is_fused = "bias" not in rpe_jax.encoding(name).hooks or name == "alibi"
    assert cudnn_calls(compile_gradient(name, causal=True)) == (FORWARD_AND_BACKWARD if is_fused else set())


def mapped_over_queries(attend):
    def twice(params, q, k, v):
        return jax.vmap(attend, (None, 2, None, None))(params, jnp.stack([q, -q], axis=2), k, v).sum(axis=0)

    return twice


@pytest.mark.parametrize(
    "options",
    [
        {"batch": 32, "queries": 197},
        {"mask": np.ones(TOKENS, bool), "width": 128, "dtype": np.float16},
        {"causal": True, "window": 1024, "queries": TOKENS - 1},
        {"queries": 999, "keys": TOKENS, "width": 20},
        {"width": 256, "causal": True, "queries": TOKENS - 1000, "keys": TOKENS},
        {"queries": 197, "transform": mapped_over_queries},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_calls_that_the_manual_gives_to_cudnn_reach_it(options):
    assert cudnn_calls(compile_gradient("rope", **options)) == FORWARD_AND_BACKWARD


@pytest.mark.parametrize(
    "options",
    [
        {"batch": 256, "queries": 1024, "width": 16, "dtype": np.float32},
        {"segments": np.zeros(TOKENS, np.int32), "window": 300, "softcap": 30.0},
        {"radius": 2.0, "coords": 3, "queries": 8192},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_tiles_serve_the_rest_in_linear_memory(options):
    assert cudnn_calls(compile_gradient("rope-mixed", **options)) == set()


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_each_of_four_cards_gives_cudnn_its_own_examples_and_heads(axis_type):
    mesh = jax.sharding.Mesh(np.reshape(cards(), (2, 2)), ("data", "model"), axis_types=(axis_type,) * 2)

    def placed(x):
        return jax.NamedSharding(mesh, jax.P("data", None, "model") if x.ndim == 4 else jax.P())

    compiled = compile_gradient("cayley", batch=2, queries=4095, causal=True, placed=placed)
    assert cudnn_calls(compiled) == FORWARD_AND_BACKWARD
    assert "all-gather" not in compiled.as_text()


def images(folder):
    return random_dataset("cifar10", 256)


def text(folder):
    (folder / "text.txt").write_text("".join(np.random.default_rng(0).choice(list("abcde \n"), 100_000)))
    return load_dataset(folder / "text.txt")


def series(folder):
    return load_dataset(write_ts(folder / "series.ts", normal(200, 3, 150), ["up", "down"] * 100))


def molecules(folder):
    """As large as QM9's, which have up to 29 atoms."""
    rng = np.random.default_rng(0)
    (folder / "xyz").mkdir()
    for index in range(200):
        atoms = rng.integers(9, 30)
        (folder / "xyz" / f"m{index}.xyz").write_text(as_xyz(rng.choice(list("HCNO"), atoms), 2 * normal(atoms, 3)))
    (folder / "homo.csv").write_text(as_csv([(f"m{index}", index / 7) for index in range(200)], ("molecule", "homo")))
    return load_dataset(folder / "xyz", labels=folder / "homo.csv", task="regression")


@pytest.fixture
def compile_steps(monkeypatch):
    """Compile a run's train and eval steps, with the arrays left on the host, since these cards have no memory."""
    for module in trainer, evaluator:
        monkeypatch.setattr(module, "place", lambda tree, mesh, **_: tree)
    monkeypatch.setattr(trainer, "choose_prefetch", lambda *_, **__: trainer.PrefetchConfig(True, 16, 64))
    monkeypatch.setattr(compiling, "require_memory", lambda *_: None)

    def compile_both(dataset, count=1, **options):
        mesh = jax.sharding.Mesh(cards()[:count], (AXIS,))
        plan = make_plan(ExperimentConfig(**options), dataset)
        model = build_model(plan)
        train = build_trainer(plan, model, dataset.train, mesh).compiled(16)
        return train, build_evaluator(plan, model, mesh).inference_call(dataset.train).func

    return compile_both


@pytest.mark.parametrize(
    ("data", "count", "dtype", "is_fused"),
    [
        (images, 4, "bfloat16", True),
        (text, 1, "bfloat16", True),
        (series, 1, "float32", False),
        (molecules, 1, "float32", False),
    ],
)
def test_the_steps_of_the_default_runs_compile(data, count, dtype, is_fused, compile_steps, tmp_path):
    train, score = compile_steps(data(tmp_path), count, dtype=dtype)
    assert cudnn_calls(train) == (FORWARD_AND_BACKWARD if is_fused else set())
    assert cudnn_calls(score) == ({"__cudnn$fmhaSoftmax"} if is_fused else set())
    assert ("all-reduce" in train.as_text()) == (count > 1)
    assert score.memory_analysis().temp_size_in_bytes < train.memory_analysis().temp_size_in_bytes < 2**30
