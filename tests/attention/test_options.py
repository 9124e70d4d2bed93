"""The options of `attend`, alone and combined, at sizes that no tile divides."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rpe_jax
from rpe_jax import Dims, UsageError
from tests.attention.oracle import assert_same, expected_results, kept_weights, ours, problem, results
from tests.encodings.hooks import assert_close, normal, random_params

each_back_end = pytest.mark.parametrize("implementation", ["plain", "tiled", "native"])
NONE = rpe_jax.encoding("none")
REAL = np.random.default_rng(0).random((2, 37)) < 0.8
SEGMENTS = np.sort(np.random.default_rng(0).integers(2, size=(2, 37)))


def striped(query, key):
    return ((query // 5 + key // 7) % 2 == 0) & (query != 20)


class Counted(rpe_jax.Encoding):
    """Notes each tile that is computed."""

    def __init__(self):
        vars(self)["tiles"] = []

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def bias(self, params, q, query_positions, key_positions):
        jax.debug.callback(lambda: self.tiles.append(1))
        return jnp.zeros((1, 1))

    def count(self, function, *arguments):
        self.tiles.clear()
        jax.block_until_ready(function(*arguments))
        jax.effects_barrier()
        return len(self.tiles)


CASES = {
    "softcap": (None, {"softcap": 0.7}),
    "mask_fn": (None, {"mask_fn": striped}),
    "mask_fn at an offset": (41, {"mask_fn": striped, "query_offset": 3}),
    "decoding": (41, {"causal": True, "query_offset": 19, "window": 11}),
    "all": (
        None,
        {"mask": REAL, "causal": True, "window": 19, "segments": SEGMENTS, "mask_fn": striped, "radius": 1.9}
        | {"softcap": 1.5, "scale": 0.6, "prefix": 2},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_options_equal_the_oracle(case):
    keys, options = CASES[case]
    arrays = problem(2 if case == "decoding" else 37, keys)
    expected = expected_results(arrays, **options)
    for implementation in "plain", "tiled":
        assert_same(results(functools.partial(ours, implementation=implementation, **options), arrays), expected)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["alone", "all"])
def test_sinks_and_dropout_equal_the_oracle(case):
    options = CASES["all"][1] if case == "all" else {}
    arrays = problem() | {"sinks": normal(4), "softcap": np.float32(2)}
    options = {name: value for name, value in options.items() if name not in arrays}
    dropout = {"dropout_rate": 0.3, "dropout_key": jax.random.key(5)}
    expected = expected_results(arrays, kept=kept_weights(arrays, **dropout), **options)
    for implementation in "plain", "tiled":
        attend = functools.partial(ours, implementation=implementation, **options, **dropout)
        assert_same(results(attend, arrays), expected)


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["rope-mixed+shaw", "liere+t5", "cayley(scope=model)+distance", "relative-bias"])
def test_all_options_at_once_serve_encodings_of_every_form(spec):
    enc = rpe_jax.encoding(spec)
    cells = np.float32(np.random.default_rng(0).integers(6, size=(2, 35, 2)))
    positions = rpe_jax.Positions(cells, (6, 6)).with_prefix(2)
    arrays = {"params": random_params(enc.init_attention, Dims(4, 8, grid=(6, 6))), "sinks": normal(4)}
    arrays |= {name: normal(2, 37, 4, 8, seed=seed) for seed, name in enumerate("qkv")}
    options = {"mask": REAL, "mask_fn": striped, "radius": 2, "softcap": 2.0, "window": 30, "return_lse": True}
    options |= {"positions": positions, "dropout_rate": 0.2, "dropout_key": jax.random.key(0)}
    plain, tiled = (functools.partial(enc.attend, implementation=name, **options) for name in ("plain", "tiled"))
    assert_same(results(tiled, arrays), results(plain, arrays))


def test_dropout_draws_are_independent_and_scaled():
    arrays = problem(128, batch=4)
    kept, again = (kept_weights(arrays, dropout_rate=0.25, dropout_key=jax.random.key(seed)) for seed in (0, 1))
    assert np.unique(kept.round(4)).tolist() == pytest.approx([0, 4 / 3], abs=1e-4)
    draws = (kept - 1) * 3**0.5  # mean 0, variance 1
    error = 4 / draws.size**0.5
    assert abs(draws.mean()) < error
    for other in (again - 1) * 3**0.5, draws.mT, *(np.roll(draws, 1, axis) for axis in range(4)):
        assert abs(np.mean(draws * other, where=~np.eye(128, dtype=bool))) < error
    corners = draws[..., 1:, 1:] * draws[..., :-1, 1:] * draws[..., 1:, :-1] * draws[..., :-1, :-1]
    assert abs(corners.mean()) < error


@each_back_end
def test_a_query_that_sees_nothing_has_no_log_sum_exp_but_its_sink(implementation):
    x = normal(19, 2, 4)
    attend = functools.partial(NONE.attend, {}, x, x, x, np.arange(len(x)), mask=np.zeros(19, bool), return_lse=True)
    for sinks, expected in (None, [-np.inf] * 2), (np.float32([3, -np.inf]), [3, -np.inf]):
        output, lse = jax.jit(functools.partial(attend, implementation=implementation))(sinks=sinks)
        assert not output.any()
        assert_close(lse, np.broadcast_to(expected, (19, 2)))


def test_the_encodings_soft_cap_is_the_default():
    capped, free = rpe_jax.encoding("cayley(softcap=0.5)+alibi"), rpe_jax.encoding("cayley+alibi")
    arguments = random_params(free.init_attention, Dims(2, 4)), *normal(3, 5, 2, 4), np.arange(5)
    assert_close(capped.attend(*arguments), free.attend(*arguments, softcap=0.5))
    assert_close(capped.attend(*arguments, softcap=math.inf), free.attend(*arguments))
    assert_close(jax.jit(capped.attend)(*arguments, softcap=math.inf), free.attend(*arguments))
    assert capped.fold(arguments[0]).encoding.logit_softcap == 0.5


@pytest.mark.parametrize(
    ("options", "tiles"),
    [
        (lambda n: {"mask_fn": lambda i, j: i // 16 == j // (n + 8)}, 16),
        (lambda n: {"window": n}, 22),
        (lambda n: {"radius": n * 0}, 16),
    ],
    ids=["mask_fn", "window", "radius"],
)
def test_tiles_that_traced_rules_hide_are_skipped(options, tiles):
    enc, x = Counted(), normal(64, 1, 4)
    attend = jax.jit(lambda n: enc.attend({}, x, x, x, np.arange(64), implementation="tiled", **options(n)))
    assert 8 <= enc.count(attend, 8) <= tiles  # of 64


@pytest.mark.parametrize("rule", ["query_offset", "mask"])
def test_a_cache_is_read_only_as_far_as_it_is_filled(rule):
    enc, x = Counted(), normal(80, 1, 4)

    @jax.jit
    def decode(last):
        options = {"causal": True, "query_offset": last} if rule == "query_offset" else {"mask": np.arange(80) <= last}
        return enc.attend({}, x[:1], x, x, last[None], key_positions=np.arange(80), **options)

    assert [enc.count(decode, last) for last in (0, 7, 8, 79)] == [1, 1, 2, 10]


@pytest.mark.slow
def test_second_derivatives_pass_through_a_traced_number_of_tiles():
    arrays = problem(19, batch=1)

    def curvature(implementation, window):
        def loss(x):
            options = {"window": window, "radius": 1.5, "mask_fn": striped, "implementation": implementation}
            return jnp.sin(ours(**arrays | {"q": x * arrays["q"], "k": x * arrays["k"]}, **options)[0]).sum()

        return jax.grad(jax.grad(loss))(1.0)

    assert_close(*(jax.jit(functools.partial(curvature, name))(9) for name in ("tiled", "plain")), atol=1e-3)


@pytest.mark.slow
def test_a_decoder_whose_local_and_global_layers_share_one_scan_trains():
    """It learns to repeat the first token, which the later ones reach only through the global layer."""
    enc, tokens = rpe_jax.encoding("rope"), 21
    attention = enc.init_attention(jax.random.key(0), Dims(2, 8))
    ids = np.random.default_rng(0).integers(4, size=(32, tokens)) + 4 * (np.arange(tokens) == 0)[None]
    layers = {"qkv": normal(2, 16, 3, 2, 8) / 4, "sinks": np.zeros((2, 2), np.float32)}
    params = {"embed": normal(8, 16), "layers": layers, "head": normal(16, 8) / 4}

    def loss(params, windows, key):
        def layer(x, own):
            weights, window, key = own
            q, k, v = jnp.einsum("btw,wnhd->nbthd", x, weights["qkv"])
            options = {"window": window, "mask_fn": lambda i, j: i - j < window, "sinks": weights["sinks"]}
            options |= {"softcap": 20.0, "dropout_rate": 0.1, "dropout_key": key, "implementation": "tiled"}
            return x + enc.attend(attention, q, k, v, np.arange(tokens), causal=True, **options).reshape(x.shape), None

        x, _ = jax.lax.scan(layer, params["embed"][ids], (params["layers"], windows, jax.random.split(key)))
        return optax.softmax_cross_entropy_with_integer_labels(x[:, -1] @ params["head"], ids[:, 0]).mean()

    optimizer = optax.adam(0.02)

    @jax.jit
    def step(params, state, windows, key):
        value, gradients = jax.value_and_grad(loss)(params, windows, key)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    def losses(windows, steps):
        state = params, optimizer.init(params)
        for index in range(steps):
            *state, value = step(*state, np.array(windows), jax.random.key(index))
            yield float(value)

    *_, last = losses([3, tokens], 40)
    assert last < 0.2
    assert next(losses([3, 3], 1)) != next(losses([3, tokens], 1))


def test_mask_fn_is_read_when_it_is_passed():
    x = normal(19, 1, 4)

    def loss(q, implementation):
        for width in 2, 9:
            rule = lambda i, j: abs(i - j) < width  # noqa: B023, E731
            q = NONE.attend({}, q, x, x, np.arange(len(x)), mask_fn=rule, implementation=implementation)
        return jnp.sin(q).sum()

    assert_close(*(jax.jit(jax.grad(loss), static_argnums=1)(x, name) for name in ("tiled", "plain")))


@pytest.mark.parametrize(("name", "value"), [("window", 0), ("radius", -1.0), ("softcap", 0.0), ("dropout_rate", 1.0)])
def test_a_traced_value_that_would_be_refused_gives_nan(name, value):
    x = normal(5, 1, 4)
    key = {"dropout_key": jax.random.key(0)} if name == "dropout_rate" else {}
    assert np.isnan(jax.jit(lambda value: NONE.attend({}, x, x, x, np.arange(5), **{name: value}, **key))(value)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"softcap": 0}, "softcap must be one number above 0"),
        ({"softcap": np.ones(4)}, r"softcap must be one number .* got float64\[4\]"),
        ({"sinks": np.ones(2)}, r"one logit for each query head, \[4\], got \[2\]"),
        ({"mask_fn": np.ones((5, 5), bool)}, "mask_fn must be a function"),
        ({"mask_fn": lambda i, j: i - j}, "must return one boolean .* int32"),
        ({"mask_fn": lambda i, j: j <= i and j > 0}, "in place of and"),
        ({"mask_fn": lambda i, j: np.ones(5, bool)[j]}, r"jnp.asarray\(table\)"),
        ({"mask_fn": lambda b, h, i, j: j <= i}, "must take two arguments"),
        ({"radius": -1}, "radius must be one number from 0"),
        ({"radius": math.nan}, "radius must be one number from 0"),
        ({"radius": 1, "key_positions": np.ones((5, 2))}, "1 coordinates and keys with 2"),
        ({"window": 2.5}, "window must be a whole number"),
        ({"dropout_rate": 1}, "not including, 1"),
        ({"dropout_rate": 0.1}, "needs one random key"),
        ({"dropout_rate": 0.1, "dropout_key": 3}, "needs one random key"),
        ({"dropout_key": jax.random.key(0)}, "no effect without dropout_rate"),
        ({"return_lse": 1}, "True or False"),
        ({"head_axis": "model"}, "must name a mesh axis of the jax.shard_map"),
        ({"sequence_axis": "seq"}, "must name a mesh axis of the jax.shard_map"),
    ],
)
def test_bad_options_name_the_cause_and_the_fix(options, message):
    x = normal(5, 4, 8)
    with pytest.raises(UsageError, match=message):
        jax.eval_shape(lambda: NONE.attend({}, x, x, x, np.arange(5), **options))


def test_a_back_end_gets_the_callers_arrays_and_terms_that_say_what_they_are(monkeypatch):
    from rpe_jax.functional.attention import backends, biases

    calls = []
    monkeypatch.setitem(
        backends.IN_PLAIN_JAX, "plain", lambda call: calls.append(call) or backends.plain_attention(call)
    )
    arrays = problem(5)
    half = {name: jnp.asarray(arrays[name], jnp.bfloat16) for name in "qkv"}
    ours(**arrays | half, implementation="plain")
    (call,) = calls
    assert all(getattr(call, name).dtype == jnp.bfloat16 and (getattr(call, name) == half[name]).all() for name in half)
    assert_close(call.key_rotation.frequencies, arrays["params"][0]["frequencies"])
    assert [type(bias.function) for bias in call.scoring.biases] == [biases.DistanceFunction]


def test_a_subclass_keeps_its_own_hooks():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Flat(type(rpe_jax.encoding("alibi"))):
        def bias(self, *arguments):
            return 0 * super().bias(*arguments)

    x = normal(5, 2, 4)
    found = Flat().attend(Flat().init_attention(jax.random.key(0), Dims(2, 4)), x, x, x, np.arange(5))
    assert_close(found, NONE.attend({}, x, x, x, np.arange(len(x))))
