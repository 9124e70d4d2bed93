"""Examples, heads and tokens that are split among devices give one device's results."""

import functools
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import rpe_jax
from rpe_jax import Dims, UsageError
from tests.attention.oracle import assert_same, expected_results, kept_weights, ours, problem, results
from tests.attention.test_options import striped
from tests.encodings.hooks import normal, random_params
from tests.encodings.test_attend import Own
from tests.training.runs import python

TOKENS = 44
RULES = {
    "mask": np.random.default_rng(0).random((2, TOKENS)) < 0.8,
    "segments": np.sort(np.random.default_rng(0).integers(2, size=(2, TOKENS))),
}
OPTIONS = {"causal": True, "window": 30, "mask_fn": striped, "softcap": 2.0, "prefix": 1}
DROPOUT = {"dropout_rate": 0.2, "dropout_key": np.uint32([0, 7])}


def mesh_of(axis_type=AxisType.Explicit, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes))


def specs_of(arrays, batch=None, tokens=None, heads=None, kv_heads=None):
    rows, columns, points = P(batch, tokens, heads), P(batch, tokens, kv_heads), P(batch, tokens)
    specs = {"params": P(), "sinks": P(), "q": rows, "k": columns, "v": columns}
    return {name: specs.get(name, points) for name in arrays}


@functools.cache
def case(radius=None):
    arrays = problem(TOKENS) | {"sinks": normal(4)}
    return arrays, expected_results(arrays, kept=kept_weights(arrays, **DROPOUT), radius=radius, **OPTIONS, **RULES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axis_type", "implementation", "radius", "axes"),
    [
        (AxisType.Explicit, "plain", None, {"batch": "x"}),
        (AxisType.Explicit, "tiled", 1.5, {"batch": "x", "heads": "y", "kv_heads": "y"}),
        (AxisType.Explicit, "plain", None, {"heads": ("x", "y")}),
        (AxisType.Explicit, "tiled", None, {"batch": "x", "tokens": "y"}),
        (AxisType.Auto, "tiled", None, {"batch": "x", "heads": "y", "kv_heads": "y"}),
        (AxisType.Auto, "tiled", 1.5, {"tokens": "x", "heads": "y"}),
    ],
    ids=str,
)
def test_sharded_arrays_need_no_keyword(axis_type, implementation, radius, axes):
    arrays, expected = case(radius)
    with jax.set_mesh(mesh_of(axis_type, x=2, y=2)):
        placed, rules = (jax.device_put(each, specs_of(each, **axes)) for each in (arrays, RULES))

        def attend(**arrays):
            output, lse = ours(**arrays, implementation=implementation, radius=radius, **OPTIONS, **DROPOUT, **rules)
            assert jax.typeof(output).sharding == jax.typeof(arrays["q"]).sharding
            return output, lse

        assert_same(results(attend, placed), expected)


@pytest.mark.slow
def test_explicit_axes_work_without_jit_or_a_current_mesh_and_mask_fn_may_read_their_arrays():
    enc, x = rpe_jax.encoding("none"), normal(2, TOKENS, 2, 4)
    placed = jax.device_put(x, jax.NamedSharding(mesh_of(x=2), P("x")))
    table = jax.device_put(RULES["segments"][0], jax.NamedSharding(mesh_of(x=2), P()))

    def attend(x, table):
        return enc.attend(
            {}, x, x, x, np.arange(TOKENS), mask_fn=lambda i, j: table[i] == table[j], implementation="tiled"
        )

    expected = enc.attend({}, x, x, x, np.arange(TOKENS), segments=RULES["segments"][0])
    assert_same(enc.attend({}, placed, placed, placed, np.arange(TOKENS), segments=RULES["segments"][0]), expected)
    with jax.set_mesh(mesh_of(x=2)):
        assert_same(jax.jit(attend)(placed, table), expected)


def in_shard_map(function, mesh, axes, check_vma=True):
    def mapped(**arrays):
        keywords = {"head_axis": axes.get("heads"), "sequence_axis": axes.get("tokens")}
        in_specs = (specs_of(arrays, **axes),)
        inner = jax.shard_map(
            lambda arrays: function(**arrays, **keywords),
            mesh=mesh,
            in_specs=in_specs,
            out_specs=in_specs[0]["q"],
            check_vma=check_vma,
        )
        return inner(arrays)

    return mapped


@pytest.mark.slow
@pytest.mark.parametrize(
    ("implementation", "radius", "axes", "check_vma"),
    [
        ("tiled", None, {"tokens": ("x", "y")}, True),
        ("plain", None, {"tokens": ("x", "y")}, False),
        ("tiled", 1.5, {"tokens": "x", "heads": "y", "kv_heads": "y"}, True),
        ("plain", None, {"heads": "x", "kv_heads": "x"}, True),
        ("tiled", None, {"heads": ("x", "y")}, False),
    ],
    ids=str,
)
def test_head_axis_and_sequence_axis(implementation, radius, axes, check_vma):
    arrays, expected = case(radius)
    attend = functools.partial(ours, implementation=implementation, radius=radius, **OPTIONS, **DROPOUT)
    mapped = in_shard_map(attend, mesh_of(AxisType.Auto, x=2, y=2), axes, check_vma)
    assert_same(results(functools.partial(mapped, **RULES), arrays), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "enc",
    [
        "liere+t5",
        "cayley(scope=model)+distance",
        "rope-mixed+shaw",
        "rope(scaling=dynamic,factor=2,trained_length=8)+relative-bias",
        Own(),
    ],
    ids=str,
)
def test_encodings_of_every_form_can_be_split(enc):
    enc = rpe_jax.encoding(enc)
    arrays = {name: normal(2, TOKENS, 4, 8, seed=seed) for seed, name in enumerate("qkv")}
    arrays["params"] = random_params(enc.init_attention, Dims(4, 8, grid=(TOKENS,)))
    positions = np.broadcast_to(np.arange(TOKENS)[:, None], (2, TOKENS, 1))
    attend = functools.partial(enc.attend, return_lse=True)
    mapped = in_shard_map(attend, mesh_of(AxisType.Auto, x=2, y=2), {"tokens": "x", "heads": "y", "kv_heads": "y"})
    assert_same(*(results(functools.partial(each, positions=positions), arrays) for each in (mapped, attend)))


@pytest.mark.slow
def test_a_ring_has_forward_and_second_derivatives():
    arrays = problem(12, 20, batch=1)
    attend = functools.partial(ours, causal=True, implementation="tiled")

    def derivatives(function):
        def loss(x):
            return jnp.sin(function(**arrays | {"k": x * arrays["k"], "v": x * arrays["v"]})[0]).sum()

        return jax.jit(lambda x: (jax.jacfwd(loss)(x), jax.grad(jax.grad(loss))(x)))(1.0)

    ring = in_shard_map(attend, mesh_of(AxisType.Auto, x=4), {"tokens": "x"})
    np.testing.assert_allclose(derivatives(ring), derivatives(attend), rtol=1e-3)


@pytest.mark.parametrize(
    ("specs", "keywords", "message"),
    [
        ({"positions": P()}, {"sequence_axis": "x"}, "positions must be split as the tokens are"),
        ({"mask": P()}, {"sequence_axis": "x"}, "mask must be split as the tokens are"),
        ({"k": P(), "v": P()}, {"sequence_axis": "x"}, "k is split over that axis, but each device has the same"),
        ({}, {"head_axis": "y"}, "q is split over that axis, but each device has the same"),
        ({}, {"head_axis": "x", "sequence_axis": "x"}, "different mesh axes"),
        ({}, {"sequence_axis": "z"}, r"whose axes are \['x', 'y'\]"),
    ],
)
def test_arrays_that_are_not_split_as_the_keywords_say_are_refused(specs, keywords, message):
    arrays = problem(TOKENS) | {"mask": RULES["mask"]}
    in_specs = (specs_of(arrays, tokens="x") | specs,)
    mesh = mesh_of(AxisType.Auto, x=2, y=2)
    mapped = jax.shard_map(lambda each: ours(**each, **keywords), mesh=mesh, in_specs=in_specs, out_specs=P(None, "x"))
    with pytest.raises(UsageError, match=message):
        jax.eval_shape(mapped, arrays)


PROCESS = """
import functools, sys
import jax
jax.distributed.initialize(sys.argv[2], 2, int(sys.argv[1]))
from tests.attention.oracle import assert_same, ours, problem, results
from tests.attention.test_sharded import AxisType, in_shard_map, mesh_of

arrays = problem(44)
attend = functools.partial(ours, causal=True, implementation="tiled")
mesh = mesh_of(AxisType.Auto, x=2)
everywhere = jax.NamedSharding(mesh, jax.P())
jit = functools.partial(jax.jit, in_shardings=everywhere, out_shardings=everywhere)
assert_same(results(in_shard_map(attend, mesh, {"tokens": "x"}), arrays, jit), results(attend, arrays))
print("equal on", jax.process_count(), "processes")
"""


@pytest.mark.slow
def test_a_ring_over_two_processes_equals_one_device(monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        address = f"127.0.0.1:{placeholder.getsockname()[1]}"
    with python("-c", PROCESS, 0, address, devices=1) as first, python("-c", PROCESS, 1, address, devices=1) as second:
        for output, errors in [child.communicate(timeout=600) for child in (first, second)]:
            assert "equal on 2 processes" in output, errors
