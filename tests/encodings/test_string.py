"""The laws of Rot(Omega r) P, for RoPE and the STRING encodings built on it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import rpe_jax
from rpe_jax import Dims, UsageError
from rpe_jax.functional.orthogonal import apply_basis
from tests.functional import oracles
from tests.functional.oracles import close, logits, normal, randomised, seeds

DIMS = Dims(num_heads=4, head_dim=8, coords=3)
GROUPED = Dims(num_heads=4, head_dim=8, coords=3, kv_heads=2)
X, POSITIONS = (2, 5, 4, 8), (2, 5, 3)
KEY = np.uint32([0, 1])
CASES = [
    ("rope-mixed", DIMS),
    ("cayley", DIMS),
    ("cayley(scope=shared,layout=half,rotary_dim=6)", DIMS),
    ("cayley(scope=model,rotary_dim=6)", DIMS),
    ("sparse-cayley(fraction=0.4,seed=5)", GROUPED),
    ("reflection(cayley=true,scope=model)", DIMS),
]


def random_params(spec, dims=DIMS, seed=0):
    shapes = jax.eval_shape(rpe_jax.encoding(spec).init_attention, KEY, dims)
    return randomised(jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), shapes), seed, scale=0.5)


@functools.cache
def rotation(spec):
    return jax.jit(rpe_jax.encoding(spec).rotate)


def oracle(spec, params, x, positions):
    """P as one matrix over all heads' channels, and then a matrix exponential for each token."""
    enc, (heads, head_dim) = rpe_jax.encoding(spec), x.shape[-2:]
    turned = enc.rotary_dim or head_dim
    x = np.array(x, np.float64)
    if "skew" in params:
        side = heads * turned if enc.scope == "model" else turned
        mask = rpe_jax.make_sparse_mask(side, enc.fraction, seed=enc.seed) if "sparse" in spec else None
        blocks = oracles.cayley(oracles.skew(params["skew"], side, mask)).reshape(-1, side, side)
        basis = scipy.linalg.block_diag(*np.repeat(blocks, heads * turned // side // len(blocks), axis=0))
        x[..., :turned] = (x[..., :turned].reshape(*x.shape[:-2], -1) @ basis.T).reshape(*x.shape[:-1], turned)
    if "reflection" in spec:
        return oracles.rope(x, positions, 2 * (params["frequencies_2"] - params["frequencies_1"]), enc.layout)
    return oracles.rope(x, positions, params["frequencies"], enc.layout)


def shift_error(rotate, params, seed=0, shift=(3.5, -2.0, 7.25)):
    q, k, here, there = normal(seed, X, X, POSITIONS, POSITIONS)
    moved = logits(rotate(params, q, here + np.float32(shift)), rotate(params, k, there + np.float32(shift)))
    return np.abs(moved - logits(rotate(params, q, here), rotate(params, k, there))).max()


def gradients(rotate, params):
    q, k, positions, weights = normal(0, X, X, POSITIONS, (2, 4, 5, 5))

    def loss(params, positions):
        return jnp.einsum("bqhd,bkhd,bhqk->", rotate(params, q, positions), rotate(params, k, positions), weights)

    def exact(params, positions):
        turned = (oracle("cayley", params, x, positions) for x in (q, k))
        return np.einsum("bqhd,bkhd,bhqk->", *turned, weights)

    return jax.jit(jax.grad(loss, (0, 1)))(params, positions), exact, positions


@pytest.mark.slow
@pytest.mark.parametrize(("spec", "dims"), CASES, ids=[spec for spec, _ in CASES])
@given(seed=seeds, shift=st.tuples(*[st.floats(-20, 20)] * 3))
def test_the_formula_its_norms_and_its_invariance(spec, dims, seed, shift):
    params, (x, positions) = random_params(spec, dims, seed), normal(seed, X, POSITIONS)
    turned = np.asarray(rotation(spec)(params, x, positions))
    axes = (-2, -1) if "model" in spec else -1
    close(turned, oracle(spec, params, x, positions), atol=5e-5)
    close(np.linalg.norm(turned, axis=axes), np.linalg.norm(x, axis=axes))
    assert shift_error(rotation(spec), params, seed, shift) < 2e-4


def test_cayley_gives_the_logits_of_string_with_dense_commuting_generators():
    params, (q, k, positions) = random_params("cayley"), normal(0, X, X, POSITIONS)
    bases = oracles.cayley(oracles.skew(params["skew"], 8))
    dense = [p.T @ oracles.generators(f, 8) @ p for p, f in zip(bases, params["frequencies"], strict=True)]
    expected = logits(*(oracles.exponential(x, positions, dense) for x in (q, k)))
    close(logits(*(rotation("cayley")(params, x, positions) for x in (q, k))), expected)


def test_the_test_vectors():
    z, other = np.float32([[[1, 2, 3, 4]]]), np.float32([[[0.5, -1, 2, 1]]])
    for dims, position, expected in [
        (Dims(1, 4, 1), [[2.5]], [-1.998088, -1.003815, 2.899073, 4.073742]),
        (Dims(1, 4, 2), [[2.0, 1.0]], [-2.234742, 0.077004, -1.744977, 4.685622]),
    ]:
        close(rotation("rope")(random_params("rope", dims), z, np.array(position)), [[expected]], atol=1e-5)
    spec = "cayley(learned=false,base=10000)"
    params = random_params(spec, Dims(1, 4, 1)) | {"skew": np.float32([[0, 0.5, 0, 0, 0, 0]])}
    q, k = rotation(spec)(params, z, np.array([1.0])), rotation(spec)(params, other, np.array([3.0]))
    close(q, [[[-2.655486, -0.434043, 2.559871, 4.025800]]], atol=1e-5)
    close(np.vdot(q, k), 4.091964, atol=1e-5)


@pytest.mark.slow
def test_s_the_frequencies_and_the_positions_get_the_right_gradients():
    params = random_params("cayley")
    (by_params, by_positions), exact, positions = gradients(rotation("cayley"), params)
    for name in ("skew", "frequencies"):
        step = np.float64(normal(1, params[name].shape)[0])
        slope, _ = oracles.slopes(lambda t, n=name, s=step: exact(params | {n: params[n] + t * s}, positions))
        assert abs(slope) > 1
        assert np.vdot(by_params[name], step) == pytest.approx(slope, rel=1e-4)
    step = np.float64(normal(1, POSITIONS)[0])
    slope, _ = oracles.slopes(lambda t: exact(params, positions + t * step))
    assert np.vdot(by_positions, step) == pytest.approx(slope, rel=1e-4)


def wrong_order(spec):
    enc = rpe_jax.encoding(spec)
    return jax.jit(lambda p, x, at: apply_basis(enc.basis(p), rpe_jax.apply_rope(x, at, enc.frequencies(p))))


def test_the_wrong_order_leaves_the_s_of_a_head_without_a_gradient():
    params, (x, positions), wrong = random_params("cayley"), normal(0, X, POSITIONS), wrong_order("cayley")
    (by_params, _), _, _ = gradients(wrong, params)
    assert np.abs(by_params["skew"]).max() < 1e-3 < 1 < np.abs(by_params["frequencies"]).max()
    assert np.abs(wrong(params, x, positions) - oracle("cayley", params, x, positions)).max() > 1


def test_the_wrong_order_across_heads_is_not_invariant_but_s_zero_hides_that():
    params, wrong = random_params("cayley(scope=model)"), wrong_order("cayley(scope=model)")
    assert shift_error(wrong, params) > 1
    assert shift_error(wrong, params | {"skew": 0 * params["skew"]}) < 2e-4


@pytest.mark.parametrize(
    ("spec", "same"), [("sparse-cayley(fraction=1)", "cayley"), ("sparse-cayley(fraction=0)", "rope-mixed")]
)
def test_the_ends_of_the_fraction(spec, same):
    params, (x, positions) = random_params(spec), normal(0, X, POSITIONS)
    assert jax.tree.map(np.shape, params) == jax.tree.map(np.shape, random_params(same))
    close(rotation(spec)(params, x, positions), rotation(same)(params, x, positions), atol=1e-6)


@pytest.mark.parametrize(("spec", "dims"), CASES[2:5], ids=[spec for spec, _ in CASES[2:5]])
def test_p_folds_into_the_projection(spec, dims):
    params, (tokens, kernel, positions) = random_params(spec, dims), normal(0, (2, 5, 3), (3, 4, 8), POSITIONS)

    @jax.jit
    def folded(params):
        basis, rest, rest_params = rpe_jax.encoding(spec).fold(params)
        assert rest.basis(rest_params) is None
        return rest.rotate(rest_params, jnp.einsum("btw,whd->bthd", tokens, apply_basis(basis, kernel)), positions)

    close(folded(params), oracle(spec, params, np.einsum("btw,whd->bthd", tokens, kernel), positions))


def test_every_learned_variant_starts_as_rope_mixed():
    variants = [rpe_jax.encoding(s) for s in ("rope-mixed", "cayley", "sparse-cayley", "reflection(cayley=true)")]

    @jax.jit
    def starts(key):
        params = [enc.init_attention(key, Dims(3, 8, 2)) for enc in variants]
        return [(enc.frequencies(p), p.get("skew", 0.0)) for enc, p in zip(variants, params, strict=True)]

    found = jax.device_get(starts(KEY))
    for frequencies, skew in found:
        close(frequencies, found[0][0], atol=1e-7)
        assert not np.any(skew)
    first = found[0][0]
    close(np.linalg.norm(first, axis=-1), [[1, 10**-0.5] * 2] * 3)
    close((first[:, :2] * first[:, 2:]).sum(axis=-1), np.zeros((3, 2)))
    assert np.abs(first[0] - first[1]).max() > 0.01


def test_decoding_from_a_cache_of_grouped_keys_equals_full_attention():
    spec, (q, k, v, positions) = "cayley", normal(0, X, (2, 5, 2, 8), (2, 5, 2, 8), POSITIONS)
    params, cache, steps = random_params(spec, GROUPED), [], []
    for t in range(5):
        now = np.s_[:, t : t + 1]
        cache.append(rotation(spec)(params, k[now], positions[now]))
        query = rotation(spec)(params, q[now], positions[now])
        steps.append(oracles.attention(query, np.concatenate(cache, axis=1), v[:, : t + 1]))
    full = oracles.attention(*(oracle(spec, params, x, positions) for x in (q, k)), v, mask=np.tri(5, dtype=bool))
    close(np.concatenate(steps, axis=1), full)


def test_bfloat16_is_rounded_once_and_float64_is_kept():
    params, (x, positions) = random_params("cayley"), normal(0, X, POSITIONS)
    half = x.astype(jnp.bfloat16)
    turned = rotation("cayley")(params, half, positions + 1000)
    assert turned.dtype == jnp.bfloat16
    close(turned, oracle("cayley", params, half, positions + 1000), atol=0.01)
    wide = jax.tree.map(np.float64, (params, x, positions))
    with jax.enable_x64():
        close(rotation("cayley")(*wide), oracle("cayley", *wide), atol=1e-12)


def test_adam_takes_the_parameters_and_moves_reflection_four_times_as_fast():
    x, positions, weights = normal(0, X, POSITIONS, X)

    def moved(spec):
        enc, params, adam = rpe_jax.encoding(spec), random_params(spec), optax.adam(0.01)

        @jax.jit
        def step(params):
            grads = jax.grad(lambda p: (enc.rotate(p, x, positions) * weights).sum())(params)
            return optax.apply_updates(params, adam.update(grads, adam.init(params))[0])

        stepped = jax.device_get(step(params))
        assert stepped["dims"] == DIMS
        return np.abs(enc.frequencies(stepped) - enc.frequencies(params))

    close(moved("rope-mixed"), np.full((4, 4, 3), 0.01))
    close(moved("reflection"), np.full((4, 4, 3), 0.04))


def test_parameters_survive_orbax(tmp_path):
    from orbax.checkpoint import v1 as ocp

    params, (x, positions) = random_params("cayley"), normal(0, X, POSITIONS)
    ocp.save(tmp_path / "saved", params)
    loaded = ocp.load(tmp_path / "saved", random_params("cayley", seed=1))
    close(rotation("cayley")(loaded, x, positions), rotation("cayley")(params, x, positions), atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random_params("cayley", Dims(2, 7)), "head width 7 is odd.*rotary_dim=6"),
        (lambda: random_params("cayley(rotary_dim=10)"), "more than the head width"),
        (lambda: random_params("cayley(rotary_dim=4)"), "each of the 3 coordinates"),
        (lambda: random_params("cayley(scope=model)", GROUPED), "scope=head or scope=shared"),
        (lambda: random_params("sparse-cayley(fraction=1.5)"), "between 0 and 1"),
        (lambda: random_params("caley"), "Did you mean 'cayley'"),
        (lambda: rotation("cayley")({}, *normal(0, X, POSITIONS)), "init_attention"),
        (lambda: rotation("cayley")(random_params("cayley"), *normal(0, (2, 4, 5, 8), POSITIONS)), "The axes are"),
        (lambda: rotation("cayley")(random_params("cayley"), *normal(0, X, (6, 3))), "6 positions for 5 tokens"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(UsageError, match=message):
        call()
