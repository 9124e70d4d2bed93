"""`Encoding.attend`, against the textbook formula in float64."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rpe_jax
from rpe_jax import Dims, Positions, UsageError
from rpe_jax.functional.attention import tiling
from tests.encodings.hooks import assert_close, normal, random_params
from tests.functional import oracles

each_back_end = pytest.mark.parametrize("implementation", ["plain", "tiled", "native"])
GRID = (4, 5)
REAL = np.random.default_rng(0).random((2, 23)) < 0.7
SEGMENTS = np.sort(np.random.default_rng(0).integers(3, size=(2, 23)))


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """Tiles of up to 8 tokens a side, and of 4 with a bias, whatever cores the machine has."""
    monkeypatch.setattr(tiling, "CPU_SIDE", 8)
    monkeypatch.setattr(tiling, "spare_cores", lambda: 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Own(rpe_jax.Encoding):
    """A user's bias: it reads the queries, counts the prefix in Python, and has one head for all."""

    def init_attention(self, key, dims):
        return {"gain": jnp.ones(())}

    def bias(self, params, q, query_positions, key_positions):
        here = rpe_jax.as_positions(query_positions, q.shape[:-2])
        there = rpe_jax.as_positions(key_positions)
        apart = jnp.subtract(*jnp.broadcast_arrays(here.values[..., :, None, 0], there.values[..., None, :, 0]))
        term = params["gain"] * jnp.sin(apart) * q.mean(axis=(-1, -2))[..., None]
        return term.at[..., : here.prefix, :].add(apart[..., : here.prefix, :]).at[..., : there.prefix].add(1)[:, None]


def visible_pairs(queries, keys, mask=None, causal=False, query_offset=None, window=None, segments=None):
    offset = keys - queries if query_offset is None else query_offset
    visible = np.ones((2, 1, queries, keys), bool)
    for b, _, i, j in np.ndindex(visible.shape):
        own = i + offset
        visible[b, 0, i, j] = (
            (mask is None or mask[b, j])
            and (not causal or j <= own)
            and (window is None or abs(j - own) < window)
            and (segments is None or segments[b, j] == segments[b, own])
        )
    return visible


def textbook(enc, params, q, k, v, positions, key_positions, scale=None, **rules):
    q = enc.rotate(params, q, positions)
    k = enc.rotate(params, k, key_positions)
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    logits = jnp.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[-1] ** -0.5)
    bias = enc.bias(params, q, positions, key_positions)
    if bias is not None:
        logits += jnp.broadcast_to(bias, logits.shape)
    visible = visible_pairs(q.shape[1], k.shape[1], **rules)
    weights = jax.nn.softmax(jnp.where(visible, logits, -1e300)) * visible
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def value_and_gradients(function, arguments):
    def total(arguments):
        output = function(*arguments)
        return (output * normal(*output.shape, seed=9)).sum(), output

    return jax.device_get(jax.jit(jax.grad(total, has_aux=True))(arguments))


def assert_equals_textbook(enc, arguments, **options):
    with jax.enable_x64():
        wide = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), arguments)
        expected = value_and_gradients(functools.partial(textbook, enc, **options), wide)
    assert expected[1].dtype == np.float64
    for implementation in "plain", "tiled":

        def attend(params, q, k, v, positions, key_positions, implementation=implementation):
            return enc.attend(
                params, q, k, v, positions, key_positions=key_positions, implementation=implementation, **options
            )

        found = value_and_gradients(attend, arguments)
        for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            assert_close(ours, theirs, atol=5e-5 * max(1, np.abs(theirs).max()))


def cells(tokens, prefix, batch=()):
    values = np.random.default_rng(tokens).integers(GRID[::-1], size=(*batch, tokens, 2)).astype(np.float32)
    values[..., :prefix, :] = 1.5
    return Positions(values, GRID, prefix)


def problem(enc, queries=13, keys=23, prefixes=(1, 2), batch=(), kv_heads=2):
    params = random_params(enc.init_attention, Dims(4, 8, grid=GRID, kv_heads=kv_heads))
    arrays = normal(2, queries, 4, 8), normal(2, keys, kv_heads, 8, seed=1), normal(2, keys, kv_heads, 6)
    return params, *arrays, cells(queries, prefixes[0], batch), cells(keys, prefixes[1], batch)


def line(spec, tokens=11):
    enc = rpe_jax.encoding(spec)
    params = random_params(enc.init_attention, Dims(2, 4))
    return enc, params, *(normal(2, tokens, 2, 4, seed=seed) for seed in range(3)), np.arange(tokens, dtype=np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [*rpe_jax.encoding_names(), "rope-mixed+shaw", "sinusoidal+cayley+alibi+t5"])
def test_every_encoding_equals_the_textbook_in_values_and_gradients(spec):
    enc = rpe_jax.encoding(spec)
    assert_equals_textbook(enc, problem(enc), mask=REAL, causal=True)


@pytest.mark.slow
@pytest.mark.parametrize(("prefixes", "batch"), [((0, 0), ()), ((1, 1), (2,)), ((6, 9), ()), ((12, 23), (2,))])
def test_a_users_bias_gets_its_prefix_tokens_in_every_tile(prefixes, batch):
    assert_equals_textbook(Own(), problem(Own(), prefixes=prefixes, batch=batch))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("queries", "options"),
    [
        (23, {}),
        (23, {"mask": REAL}),
        (23, {"causal": True}),
        (23, {"window": 3}),
        (23, {"segments": SEGMENTS}),
        (23, {"mask": REAL, "causal": True, "window": 9, "segments": SEGMENTS, "scale": 0.7}),
        (1, {"causal": True}),
        (9, {"causal": True, "query_offset": 5, "window": 2, "segments": SEGMENTS}),
        (9, {"window": 4, "query_offset": 0}),
        (30, {"causal": True}),
        (9, {"causal": True, "query_offset": -20}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_masks_alone_and_combined(queries, options):
    enc = rpe_jax.encoding("none")
    assert_equals_textbook(enc, problem(enc, queries, prefixes=(0, 0), kv_heads=1), **options)


@each_back_end
@pytest.mark.parametrize("batch", [(), (3, 1, 2), (0,)])
def test_any_batch_axes_against_numpy(implementation, batch):
    enc = rpe_jax.encoding("rope-mixed")
    params = random_params(enc.init_attention, Dims(2, 4, coords=2))
    q, k, v = (normal(*batch, 11, 2, 4, seed=seed) for seed in range(3))
    points = normal(*batch[-1:], 11, 2)
    attend = functools.partial(enc.attend, mask=np.arange(11) < 9, implementation=implementation)
    turned = [oracles.rope(x, points, enc.frequencies(params)) for x in (q, k)]
    assert_close(jax.jit(attend)(params, q, k, v, points), oracles.attention(*turned, v, mask=np.arange(11) < 9))


@pytest.mark.slow
@each_back_end
@pytest.mark.parametrize("window", [None, 3])
def test_decoding_with_a_cache_equals_the_whole_pass(implementation, window):
    enc, params, q, k, v, times = line("cayley+alibi")
    attend = functools.partial(enc.attend, params, causal=True, window=window, implementation=implementation)

    def decode(cache, t):
        new_q, new_k, new_v = (jax.lax.dynamic_slice_in_dim(x, t, 1, axis=1) for x in (q, k, v))
        keys = jax.lax.dynamic_update_slice_in_dim(cache[0], enc.rotate(params, new_k, t[None]), t, axis=1)
        values = jax.lax.dynamic_update_slice_in_dim(cache[1], new_v, t, axis=1)
        output = attend(new_q, keys, values, t[None], key_positions=times, query_offset=t, keys_rotated=True)
        return (keys, values), output[:, 0]

    unfilled = np.full_like(k, np.nan)
    _, steps = jax.lax.scan(decode, (unfilled, unfilled), np.arange(11))
    assert_close(steps.swapaxes(0, 1), jax.jit(attend)(q, k, v, times))


@each_back_end
def test_nan_at_a_masked_key_changes_nothing_and_no_key_gives_zeros(implementation):
    enc, params, q, k, v, times = line("rope-mixed+alibi")
    real = np.stack([np.arange(11) % 3 > 0, np.zeros(11, bool)])

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradients(arguments):
        *arrays, places = arguments
        output = enc.attend(*arrays, times, key_positions=places, mask=real, implementation=implementation)
        return jnp.sin(output).sum(), output

    def padded_with(value):
        keys, values = (np.where(real[..., None, None], x, value) for x in (k, v))
        return gradients((params, q, keys, values, np.where(real, times, value)[..., None]))

    spoiled = padded_with(np.float32(np.nan))
    chex.assert_tree_all_finite(spoiled)
    chex.assert_trees_all_close(spoiled, padded_with(np.float32(1)), atol=1e-6)
    assert np.any(spoiled[1][0])
    assert not np.any(spoiled[1][1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "transform",
    [
        jax.jacfwd,
        jax.jacrev,
        jax.hessian,
        lambda f: jax.jacrev(jax.jacrev(f)),
        lambda f: jax.jacrev(jax.jacfwd(f)),
        lambda f: jax.jacfwd(jax.jacfwd(f)),
        lambda f: jax.grad(jax.checkpoint(f)),
        lambda f: jax.grad(lambda x: jax.vmap(f)(jnp.stack([x, 2 * x])).sum()),
        lambda f: jax.grad(lambda x: jax.lax.map(f, jnp.stack([x, 2 * x])).sum()),
    ],
    ids=["fwd", "rev", "fwd-rev", "rev-rev", "rev-fwd", "fwd-fwd", "checkpoint", "vmap", "scan"],
)
def test_tiles_take_every_transformation(transform):
    enc, params, q, k, v, times = line("alibi", tokens=7)

    def loss(implementation, x):
        arrays = x[0] * q, x[1] * k, x[2] * v, x[3] * times
        return jnp.sin(enc.attend(params, *arrays, causal=True, scale=x[4], implementation=implementation)).sum()

    x = np.float32([1, 0.5, 2, 3, 0.4])
    plain, tiled = (jax.jit(transform(functools.partial(loss, name)))(x) for name in ("plain", "tiled"))
    assert_close(tiled, plain, atol=1e-3)


@pytest.mark.slow
@each_back_end
def test_each_example_can_have_its_own_offset_under_vmap(implementation):
    enc, params, q, k, v, times = line("rope")

    def loss(q, k, v, offset):
        options = {"causal": True, "query_offset": offset, "implementation": implementation}
        return jnp.sin(enc.attend(params, q[:3], k, v, times[:3], key_positions=times, **options)).sum()

    gradient = jax.grad(loss, argnums=1)
    expected = [jax.jit(gradient)(q[b], k[b], v[b], offset) for b, offset in enumerate([1, 8])]
    assert_close(jax.jit(jax.vmap(gradient))(q, k, v, np.array([1, 8])), np.stack(expected))


@pytest.mark.slow
@each_back_end
@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
def test_a_batch_can_be_split_among_devices(implementation, manual):
    enc, params, q, k, v, times = line("rope-mixed+distance" if implementation == "native" else "rope-mixed+t5")
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("batch",), axis_types=(jax.sharding.AxisType.Explicit,))

    def attend(params, arrays):
        return enc.attend(params, *arrays[:3], times, mask=arrays[3], causal=True, implementation=implementation)

    def gradients(function, arrays):
        return jax.jit(jax.grad(lambda params, q: jnp.sin(function(params, (q, *arrays[1:]))).sum(), (0, 1)))

    arrays = q, k, v, REAL[:, :11]
    expected = gradients(attend, arrays)(params, q)
    if manual:
        attend = jax.shard_map(attend, mesh=mesh, in_specs=(jax.P(), jax.P("batch")), out_specs=jax.P("batch"))
    with jax.set_mesh(mesh):
        arrays = jax.device_put(arrays, jax.P("batch"))
        found = gradients(attend, arrays)(params, arrays[0])
    chex.assert_trees_all_close(*jax.device_get((found, expected)), atol=1e-4)


@pytest.mark.parametrize("implementation", ["plain", "tiled", None])
@pytest.mark.parametrize(("spec", "mapped"), [("none", False), ("rope+alibi", True)])
def test_it_exports_for_any_batch_size(implementation, spec, mapped):
    enc, params, q, k, v, times = line(spec)  # jaxtyping cannot check a hook's call with a symbolic size

    def attend(q, k, v):
        return enc.attend(params, q, k, v, times, causal=True, implementation=implementation)

    shape = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *q.shape[1:]), np.float32)
    function = jax.jit(jax.vmap(attend) if mapped else attend)
    exported = jax.export.export(function, platforms=("cpu", "cuda"))(shape, shape, shape)
    assert_close(exported.call(q, k, v), function(q, k, v))


@each_back_end
def test_bfloat16_errs_only_by_rounding_far_from_the_origin(implementation):
    enc, params, *arrays, times = line("rope+alibi")
    half = [x.astype(jnp.bfloat16) for x in arrays]
    attend = jax.jit(functools.partial(enc.attend, params, implementation=implementation))
    found = attend(*half, times + 4096)
    assert found.dtype == jnp.bfloat16
    assert_close(found.astype(np.float32), attend(*(x.astype(np.float32) for x in half), times), atol=0.03)


@pytest.mark.parametrize(("options", "tiles"), [({}, 64), ({"causal": True}, 36), ({"window": 8}, 22)])
def test_hidden_tiles_are_skipped(options, tiles, monkeypatch):
    monkeypatch.setattr(tiling, "CPU_SIDE", 16)
    visited = []

    class Counted(rpe_jax.Encoding):
        def bias(self, params, q, query_positions, key_positions):
            jax.debug.callback(lambda: visited.append(1))
            return jnp.zeros((1, 1))

    x = normal(64, 1, 4)
    Counted().attend({}, x, x, x, np.arange(64), implementation="tiled", **options).block_until_ready()
    jax.effects_barrier()
    assert len(visited) == tiles


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["cayley", "alibi", "t5", "shaw", "relative-bias"])
def test_by_default_memory_is_linear_in_the_tokens(spec, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setenv("CXX", "")  # XLA does not count the kernel's memory
    enc = rpe_jax.encoding(spec)

    def memory(tokens):
        params = random_params(enc.init_attention, Dims(2, 16, grid=(tokens,)))
        x = jax.ShapeDtypeStruct((tokens, 2, 16), np.float32)
        gradient = jax.grad(lambda params, *arrays: enc.attend(params, *arrays, np.arange(tokens)).sum(), range(4))
        return jax.jit(gradient).lower(params, x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert memory(16384) < 4.2 * memory(4096) < 4096 * 4096 * 4 * 2


X = normal(2, 5, 4, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": X[0, :, 0]}, "For a single head"),
        ({"k": X[:1]}, "same batch axes"),
        ({"v": X[:, :4]}, "Each key needs a value"),
        ({"k": X[..., :4]}, "same head_dim"),
        ({"k": X[:, :, :3], "v": X[:, :, :3]}, "must divide"),
        ({"q": X[:, :1], "positions": [4]}, "Pass key_positions"),
        ({"positions": np.arange(4)}, "4 positions for 5 tokens"),
        ({"key_positions": np.arange(4)}, "4 positions for 5 tokens"),
        ({"positions": np.arange(5) / 2, "implementation": "tiled"}, "must be whole numbers"),
        ({"mask": np.ones((2, 1, 5, 5), bool)}, r"\[\*batch, keys\] = \[2, 5\]"),
        ({"mask": np.zeros((2, 5))}, "must hold booleans"),
        ({"segments": np.zeros((3, 5), int)}, "one entry for each key"),
        ({"segments": np.zeros((2, 5))}, "must hold integers"),
        ({"segments": np.zeros(5, int), "q": X[:, :2]}, "as query_offset"),
        ({"window": 0}, "window must be a whole number from 1"),
        ({"window": (2, 0)}, "window must be a whole number from 1"),
        ({"causal": "yes"}, "True or False"),
        ({"query_offset": 2}, "no effect without causal"),
        ({"query_offset": [1, 2], "causal": True}, "use jax.vmap"),
        ({"scale": np.ones(4)}, "scale must be one number"),
        ({"implementation": "tile"}, "Did you mean 'tiled'"),
        ({"implementation": "cudnn"}, '"cudnn" needs .* Use "tiled" or "plain"'),
    ],
)
def test_bad_calls_name_the_cause_and_the_fix(changes, message):
    enc = rpe_jax.encoding("t5")
    arguments = {"q": X, "k": X, "v": X, "positions": np.arange(5)} | changes
    with pytest.raises(UsageError, match=message):
        jax.eval_shape(lambda: enc.attend(random_params(enc.init_attention, Dims(4, 8)), **arguments))


def test_a_bias_of_the_wrong_shape_is_refused():
    class Transposed(rpe_jax.Encoding):
        def bias(self, params, q, query_positions, key_positions):
            return jnp.zeros((5, 5, 4))

    with pytest.raises(UsageError, match=r"bias has shape \[5, 5, 4\]"):
        Transposed().attend({}, X, X, X, np.arange(5))
