import jax
import numpy as np
import optax
import pytest
from flax import nnx

from rpe_jax.engine import make_mesh
from rpe_jax.engine.optimizer import OptimizerOptions, make_optimizer, make_schedule, muon
from tests.functional.oracles import normal
from tests.nn.oracle import named, random_model

pytestmark = pytest.mark.usefixtures("quick_compile")


def options(**changes):
    return OptimizerOptions(**{"optimizer": "adamw", "learning_rate": 0.5, "schedule": "constant"} | changes)


def updates(optimizer, params, *gradients):
    @jax.jit
    def run(params, gradients):
        state = optimizer.init(params)
        for gradient in gradients:
            change, state = optimizer.update(gradient, state, params)
        return change

    return run(params, gradients)


@pytest.mark.parametrize(("name", "shared"), [("adamw", True), ("muon", False)])
def test_only_the_backbones_matrices_decay(name, shared):
    model = random_model(encoding="learned+continuous+cayley+relative-bias", depth=1, share_encoding=shared)
    params = nnx.as_pure(nnx.state(model, nnx.Param))
    optimizer = make_optimizer(options(optimizer=name, weight_decay=0.1))
    changes = named(updates(optimizer, params, jax.tree.map(np.zeros_like, params)))
    layers = ("projection", "query", "key", "value", "output", "up", "down", "head")
    decayed = {path for path in changes if path.endswith(tuple(f"{layer}.kernel" for layer in layers))}
    assert len(decayed) == 8
    for part in ("frequencies", "skew", "table", "norm.scale", "head.bias", "class_token", "embedding."):
        assert any(part in path for path in changes.keys() - decayed), part
    for path, weights in named(params).items():
        np.testing.assert_allclose(changes[path], -0.1 * weights * (path in decayed), rtol=1e-5, err_msg=path)


def test_muon_orthogonalises_the_blocks_matrices_and_adam_takes_the_rest():
    left, right = (np.linalg.qr(x)[0] for x in normal(0, (12, 6), (6, 6)))
    gradient = (left * np.float32([20, 10, 5, 3, 2, 1])[None]) @ right
    tree = {"blocks": {"up": {"kernel": gradient}}, "head": {"kernel": gradient}}
    change = updates(make_optimizer(options(optimizer="muon")), tree, tree)
    lengths = np.diag(-left.T @ np.asarray(change["blocks"]["up"]["kernel"]) @ right.T)
    assert 0 < lengths.max() < 2 * lengths.min()
    np.testing.assert_allclose(change["head"]["kernel"], -np.sign(gradient), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 3])
def test_muon_shared_among_devices_equals_optax_in_its_updates_and_its_state(devices):
    shapes = [(6, 6), (6, 12), (12, 6), (6, 6), (3, 1), (6, 6), (6, 6)]
    params, *gradients = (list(normal(seed, *shapes)) for seed in range(3))
    rate = optax.linear_schedule(0.5, 0.1, 4)

    def run(optimizer):
        state = optimizer.init(params)
        for gradient in gradients:
            change, state = optimizer.update(gradient, state, params)
        return change, state

    shared = jax.shard_map(
        lambda: run(muon(rate, 0.1)), mesh=make_mesh(devices), in_specs=(), out_specs=jax.P(), check_vma=False
    )
    ours = jax.jit(shared)()
    theirs = jax.jit(lambda: run(optax.contrib.muon(rate, weight_decay=0.1, consistent_rms=0.2)))()
    assert ("all_gather" in jax.jit(shared).lower().as_text()) == (devices > 1)
    theirs = theirs[0], theirs[1].inner_states["muon"]  # Optax also keeps an Adam, for weights that are no matrices
    for value, expected in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        np.testing.assert_allclose(value, expected, atol=1e-5)


def test_clipping_scales_the_whole_gradient():
    small, large = {"a": np.float32([0.3]), "b": np.float32([0.4])}, {"a": np.float32([-80]), "b": np.float32([60])}
    clipped = {"a": np.float32([-1.6]), "b": np.float32([1.2])}
    for limit, second in (2, clipped), (0, large):
        ours = updates(make_optimizer(options(clip_norm=limit)), small, small, large)
        np.testing.assert_allclose(*map(jax.tree.leaves, (ours, updates(optax.adam(1.0), small, small, second))), 1e-5)


def test_the_rate_rises_and_then_follows_a_cosine_or_stays():
    rise, cosine = 0.5 * np.arange(1, 5) / 5, 0.25 * (1 + np.cos(np.pi * np.arange(16) / 16))
    for schedule, rest in ("cosine", cosine), ("constant", [0.5] * 16):
        rates = make_schedule(options(schedule=schedule, warmup=0.2), 20)(np.arange(20))
        np.testing.assert_allclose(rates, [*rise, *rest], atol=1e-6)
    assert make_schedule(options(schedule="cosine", warmup=0.9), 1)(0) == 0.5
