"""The encodings that act on logits, against loops over pairs."""

import math

import jax
import numpy as np
import pytest

from rpe_jax import Dims, Positions, UsageError, encoding
from rpe_jax.functional.tables import t5_buckets
from tests.encodings.hooks import KEY, assert_close, compiled, normal, random_params

DIMS = Dims(6, 11, grid=(9, 40), kv_heads=2)
SLOPES = 1 / np.array([4, 16, 64, 256, 2, 8])


def bucket(offset, buckets=32, max_distance=128, causal=False):
    side = buckets if causal else buckets // 2
    n, exact = max(-offset, 0) if causal else abs(offset), side // 2
    if n >= exact:
        n = min(side - 1, exact + int((side - exact) * math.log(n / exact) / math.log(max_distance / exact) + 1e-9))
    return n + side * (offset > 0 and not causal)


def alibi(table, q, dx, dy, kind):
    return 0 * SLOPES if kind else -0.5 * SLOPES * math.hypot(dx, dy)


def shaw(table, q, dx, dy, kind):
    x, y = (-1, -1) if kind else np.clip([dx, dy], -4, 4) + 4
    return q @ np.concatenate([table[x, :6], table[y, 6:]]) / math.sqrt(11)


def swin(table, q, dx, dy, kind):
    return table[kind - 4] if kind else table[(8 - dy) * 79 + 39 - dx]


def t5(table, q, dx, dy, kind):
    return table[kind - 4] if kind else table[bucket(dx)] + table[32 + bucket(dy)]


def cells(batch, tokens, prefix):
    values = np.random.default_rng(tokens).integers([40, 9], size=(*batch, tokens, 2)).astype(np.float32) - 1000
    values[..., :prefix, :] = 0.5
    return Positions(values, prefix=prefix)


@pytest.mark.parametrize("batch", [(), (2,)], ids=["shared", "batched"])
@pytest.mark.parametrize(
    ("spec", "oracle"), [("alibi(scale=0.5)", alibi), ("shaw", shaw), ("relative-bias", swin), ("t5", t5)]
)
def test_each_pair_gets_its_formula(spec, oracle, batch):
    enc, q, queries, keys = encoding(spec), normal(2, 5, 6, 11), cells(batch, 5, 1), cells(batch, 12, 2)
    params = random_params(enc.init_attention, DIMS)
    expected = np.empty((2, 6, 5, 12))
    for b, i, j in np.ndindex(2, 5, 12):
        at = (b,) * len(batch)
        dx, dy = (keys.values[at][j] - queries.values[at][i]).astype(int)
        expected[b, :, i, j] = oracle(params.get("table"), q[b, i].astype(float), dx, dy, (i < 1) + 2 * (j < 2))
    assert_close(np.broadcast_to(compiled(enc.bias, params, q, queries, keys), expected.shape), expected)


def test_t5_test_vector():
    offsets = np.array([-200, -64, -16, -8, -1, 0, 1, 8, 12, 32, 90, 91])
    result = compiled(lambda n: t5_buckets(n, buckets=32, max_distance=128, causal=False), offsets)
    assert result.tolist() == [15, 14, 10, 8, 1, 0, 17, 24, 25, 28, 30, 31]


@pytest.mark.parametrize(("buckets", "distance", "causal"), [(32, 128, True), (4, 2, False), (14, 81, False)])
def test_t5_buckets_at_every_offset(buckets, distance, causal):
    offsets = np.arange(-140, 140)
    result = compiled(lambda n: t5_buckets(n, buckets=buckets, max_distance=distance, causal=causal), offsets)
    assert result.tolist() == [bucket(n, buckets, distance, causal) for n in offsets]


def test_swin_test_vector_and_its_resizing():
    enc, table = encoding("relative-bias"), np.arange(12.0, dtype=np.float32)[:, None]
    params = {"dims": Dims(1, 2, grid=(2, 2)), "table": table}
    same, wider = Positions.for_grid(2, 2), Positions.for_grid(2, 3)
    result = compiled(enc.bias, params, normal(4, 1, 2), same, same)
    assert result.tolist() == [[[4, 3, 1, 0], [5, 4, 2, 1], [7, 6, 4, 3], [8, 7, 5, 4]]]
    resized = np.asarray(jax.image.resize(table[:9].reshape(3, 3), (3, 5), "cubic"))
    assert_close(compiled(enc.bias, params, normal(1, 1, 2), wider.first(1), wider), [[resized[1::-1, 2::-1].ravel()]])
    with pytest.raises(UsageError, match="one grid"):
        enc.bias(params, normal(4, 1, 2), same, wider)


@pytest.mark.parametrize("name", ["alibi", "t5"])
def test_causal_biases_let_nothing_of_the_future_through(name):
    enc, positions = encoding(f"{name}(causal=true)"), Positions(np.float32([1.5, 2, 0, 3, 1]), prefix=1)
    params = random_params(enc.init_attention, Dims(6, 2))
    bias = np.asarray(compiled(enc.bias, params, normal(5, 6, 2), positions, positions))
    seen = np.array([[1, 1, 1, 1, 1], [0, 1, 1, 0, 1], [0, 0, 1, 0, 0], [0, 1, 1, 1, 1], [0, 0, 1, 0, 1]], bool)
    assert (bias[:, ~seen] < -1e30).all() and (bias[:, seen] > -10).all() and np.isfinite(bias).all()
    assert_close(bias[:, 3, 2], -3 * SLOPES if name == "alibi" else params["table"][3])
    with pytest.raises(UsageError, match="one coordinate"):
        enc.init_attention(KEY, DIMS)


def test_alibi_passes_gradients_into_positions_that_coincide():
    enc = encoding("alibi")
    params, points = enc.init_attention(KEY, Dims(1, 2, coords=2)), np.float32([[0, 0], [0, 0], [3, 4]])
    gradient = compiled(jax.grad(lambda p: 256 * enc.bias(params, normal(3, 1, 2), p, p).sum()), points)
    assert_close(gradient, [[1.2, 1.6], [1.2, 1.6], [-2.4, -3.2]])
