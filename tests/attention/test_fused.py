"""cuDNN's arguments, through the same function's XLA implementation, and splash attention, interpreted."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rpe_jax
from rpe_jax import UsageError
from rpe_jax.functional.attention import cudnn
from tests.attention.oracle import ENCODING, oracle, problem
from tests.attention.test_sharded import AxisType
from tests.encodings.hooks import normal

CAYLEY = rpe_jax.encoding("cayley")
REAL = np.random.default_rng(0).random((2, 37)) < 0.7
NONE_IN_ONE = REAL & np.array([[True], [False]])
LEFT_PADDED = np.arange(37) >= np.array([[0], [9]])
SEGMENTS = np.sort(np.random.default_rng(0).integers(3, size=(2, 37)))


@pytest.fixture
def calls(monkeypatch):
    """Put XLA's implementation in cuDNN's place, within cuDNN's limits, and list the biases of the calls that run."""
    ran = []
    attention = jax.nn.dot_product_attention

    def stand_in(q, k, v, bias, *, implementation, **options):
        assert implementation == "cudnn"
        assert q.dtype.itemsize == 2
        assert q.shape[1] % 2 == k.shape[1] % 2 == q.shape[3] % 8 == 0
        if q.shape[3] > 256:
            raise NotImplementedError("The head dim must be <= 256.")
        jax.debug.callback(lambda: ran.append(None if bias is None else bias.shape))
        wide = [x.astype(np.float32) for x in (q, k, v)]
        return attention(*wide, bias, implementation="xla", **options).astype(q.dtype)

    def forget():
        cudnn._try_kernel.cache_clear()
        jax.clear_caches()

    monkeypatch.setenv("CXX", "")
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(cudnn.Cudnn, "platform", "cpu")
    monkeypatch.setattr(cudnn, "_has_gpu", lambda: True)
    forget()
    yield ran
    forget()


def line(queries=37, keys=None, dtype=np.float16):
    """What has a gradient, and rising positions."""
    arrays = problem(queries, keys, coords=1)
    arrays = {"params": arrays["params"]} | {name: arrays[name].astype(dtype) for name in "qkv"}
    places = np.cumsum(np.abs(normal(2, keys or queries, 1)), axis=1)
    if keys is None:
        return arrays, {"positions": places}
    own = places[:, -queries:] if queries < keys else normal(2, queries, 1)
    return arrays, {"positions": own, "key_positions": places}


def ours(params, q, k, v, *, alibi=False, **options):
    if alibi:
        return ENCODING.attend(params, q, k, v, **options)
    return CAYLEY.attend(params[0], q, k, v, **options)


def with_gradients(attend, arrays):
    def total(arrays):
        output = attend(**arrays)
        return (output * normal(*output.shape)).sum(), output

    return jax.block_until_ready(jax.jit(jax.grad(total, has_aux=True))(arrays))


def assert_close(found, expected, tolerance):
    for own, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        theirs = np.asarray(theirs, np.float64)
        np.testing.assert_allclose(
            np.float64(own), theirs, atol=tolerance * np.abs(theirs).max(initial=1), equal_nan=False
        )


def assert_equals_oracle(arrays, options, tolerance=3e-3, implementation=None):
    """The frequencies' gradient is a sum over all tokens that mostly cancels, so rounding counts for more in it."""
    found = with_gradients(functools.partial(ours, **options, implementation=implementation), arrays)
    places = {name: np.float64(values) for name, values in options.items() if name.endswith("positions")}
    with jax.enable_x64():
        wide = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), arrays)
        expected = with_gradients(lambda **arrays: oracle(**arrays, **{"alibi": False} | options | places)[0], wide)
    assert_close(found[0].pop("params", ()), expected[0].pop("params", ()), 4 * tolerance)
    assert_close(found, expected, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (37, None, {}),
        (37, None, {"mask": NONE_IN_ONE, "scale": 0.6}),
        (37, None, {"causal": True, "window": 1}),
        (37, None, {"causal": True, "window": 9, "mask": LEFT_PADDED}),
        (5, 37, {}),
        (37, 6, {}),
        (20, 37, {"causal": True, "window": 30}),
        (37, None, {"causal": True, "alibi": True}),
        (22, 37, {"causal": True, "window": 20, "mask": REAL, "alibi": True}),
    ],
)
def test_by_default_cudnn_gets_arguments_that_give_the_oracles_results(queries, keys, options, calls, monkeypatch):
    monkeypatch.setattr(cudnn, "is_decoding", lambda sizes: False)
    arrays, places = line(queries, keys)
    assert_equals_oracle(arrays, places | options)
    assert calls == [None]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"window": 5, "mask": REAL}, {"segments": SEGMENTS, "causal": True}, {"alibi": True, "radius": 4.0}],
)
def test_cudnn_holds_all_pairs_only_on_request(options, calls):
    arrays, places = line()
    jax.block_until_ready(jax.jit(functools.partial(ours, **places, **options))(**arrays))
    assert calls == []
    assert_equals_oracle(arrays, places | options, implementation="cudnn")
    assert [shape[2:] for shape in calls] == [(38, 38)]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 2e-2), (np.float16, 4e-3)])
def test_alibi_in_channels_is_exact_across_32768_positions(dtype, tolerance, calls):
    arrays, _ = line(128, dtype=dtype)
    params = arrays.pop("params")
    params[0]["frequencies"] *= 1e-3
    positions = np.float32([*range(64), *range(32768 - 64, 32768)])[None, :, None].repeat(2, axis=0)
    assert_equals_oracle(arrays, {"params": params, "positions": positions, "causal": True, "alibi": True}, tolerance)
    assert calls == [None]


@pytest.mark.slow
def test_positions_that_fall_or_lie_too_far_apart_go_to_the_tiles(calls):
    arrays, places = line()
    arrays["params"][0]["frequencies"] *= 0
    rising = places["positions"]
    attend = jax.jit(functools.partial(ours, causal=True, alibi=True), static_argnames="implementation")
    for positions, count in (rising % 7, 0), (rising + 1e6 * (rising > 9), 0), (rising, 1):
        found = jax.block_until_ready(attend(**arrays, positions=positions))
        assert_close(found, attend(**arrays, positions=positions, implementation="plain"), 3e-3)
        assert len(calls) == count


def transformed(attend, arrays, positions):
    """Derivatives that a kernel lacks, and a gradient that is mapped along an inner axis of the queries alone."""
    q = arrays["q"]

    def total(q, positions=positions):
        return (attend(**arrays | {"q": q}, positions=positions).astype(np.float32) ** 2).sum()

    return {
        "forward": jax.jvp(total, (q,), (q,)),
        "second": jax.jvp(jax.grad(total), (q,), (q,)),
        "reverse twice": jax.grad(lambda q: (jax.grad(total)(q) * q).sum().astype(np.float32))(q),
        "positions": jax.grad(total, argnums=1)(q, positions),
        "mapped": jax.vmap(jax.grad(total), in_axes=2)(jnp.stack([q, q / 2], axis=2)),
    }


@pytest.mark.slow
@pytest.mark.parametrize(("implementation", "alibi"), [(None, True), ("splash", False)])
def test_every_transformation_works_as_with_the_plain_back_end(implementation, alibi, calls, monkeypatch):
    monkeypatch.setattr(jax.debug, "callback", lambda _: calls.append(None))  # effects cannot enter a second derivative
    arrays, places = line()
    found, expected = (
        jax.jit(functools.partial(transformed, functools.partial(ours, causal=True, alibi=alibi, implementation=name)))(
            arrays, **places
        )
        for name in (implementation, "plain")
    )
    assert_close(found, expected, 1e-2)
    assert bool(calls) == (implementation is None)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", [None, "splash"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_examples_and_heads_reach_the_kernel(implementation, axis_type, calls):
    arrays, places = line()
    attend = functools.partial(ours, **places, causal=True, mask=REAL)
    expected = with_gradients(functools.partial(attend, implementation="plain"), arrays)
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)
    with jax.set_mesh(mesh):
        arrays |= {name: jax.device_put(arrays[name], jax.P("data", None, "model")) for name in "qkv"}
        found = with_gradients(functools.partial(attend, implementation=implementation), arrays)
    assert_close(found, expected, 4e-3)
    assert len(calls) == (4 if implementation is None else 0)


def test_an_exported_program_needs_no_cudnn(calls):
    arrays, places = line()
    attend = jax.jit(functools.partial(ours, **places))
    found = jax.export.export(attend, platforms=["cpu", "cuda"])(**arrays).call(**arrays)
    assert calls == []
    assert_close(found, attend(**arrays), 3e-3)
    assert calls == [None]


@pytest.mark.parametrize(
    ("implementation", "dtype", "width", "options", "reason"),
    [
        ("cudnn", np.float32, 8, {}, "needs q, k and v in bfloat16 or float16"),
        ("cudnn", np.float16, 264, {}, "head dim must be <= 256"),
        ("cudnn", np.float16, 8, {"softcap": 9}, "has no softcap"),
        ("cudnn", np.float16, 8, {"sinks": np.ones(2)}, "gives no log-sum-exp"),
        ("splash", np.float32, 8, {"radius": 1}, "no radius"),
        ("splash", np.float32, 8, {"mask": np.ones(5, bool), "segments": np.arange(5)}, "a segment of its own"),
        ("splash", np.float32, 8, {"causal": True, "query_offset": 1}, "each query among the keys"),
    ],
)
def test_a_kernel_says_why_it_cannot_serve(implementation, dtype, width, options, reason, calls, caplog):
    x = jax.ShapeDtypeStruct((5, 2, width), dtype)

    def trace(name):
        attend = functools.partial(rpe_jax.encoding("none").attend, implementation=name, **options)
        jax.eval_shape(lambda x: attend({}, x, x, x, np.arange(5)), x)

    with pytest.raises(UsageError, match=f'implementation="{implementation}" .*{reason}'):
        trace(implementation)
    with caplog.at_level(logging.DEBUG, "rpe_jax"):
        trace(None)
    assert (reason in caplog.text) == (implementation == "cudnn")


def test_a_program_for_another_platform_does_without_cudnn_unless_it_was_asked_for(calls, monkeypatch):
    monkeypatch.setattr(cudnn.Cudnn, "platform", "cuda")
    arrays, places = line()
    assert_equals_oracle(arrays, places)
    assert calls == []
    with pytest.raises(UsageError, match="needs the platform cuda, but this program is compiled for cpu"):
        ours(**arrays, **places, implementation="cudnn")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (37, None, {"mask": NONE_IN_ONE}),
        (37, None, {"causal": True, "window": 4, "mask": LEFT_PADDED, "softcap": 0.9}),
        (37, None, {"segments": SEGMENTS, "window": 9}),
        (131, 256, {"causal": True, "scale": 0.6}),
        (131, 5, {}),
    ],
)
def test_splash_equals_the_oracle_and_lowers_for_a_tpu(queries, keys, options):
    arrays, places = line(queries, keys, np.float32)
    assert_equals_oracle(arrays, places | options, 2e-4, "splash")
    gradient = jax.grad(lambda arrays: ours(**arrays, **places, **options, implementation="splash").sum())
    lowered = jax.jit(gradient).trace(arrays).lower(lowering_platforms=("tpu",))
    assert lowered.as_text().count("@tpu_custom_call") == 3
