import copy

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import rpe_jax
from rpe_jax import Dims, UsageError
from rpe_jax.nn import MultiHeadSelfAttention, PositionalModule
from rpe_jax.nn.positional import (
    CayleyStringPE,
    EncodingParam,
    EncodingParams,
    ReflectionStringPE,
    RoPEPositionalModule,
    SparseCayleyStringPE,
)
from tests.functional import oracles
from tests.functional.oracles import close, normal, randomised

DIMS = Dims(num_heads=4, head_dim=8, coords=2, kv_heads=2)
Q, K, HERE, THERE = normal(0, (5, 4, 8), (3, 2, 8), (5, 2), (3, 2))
call = jax.jit(lambda module: module(Q, K, HERE, THERE))


def random_module(cls, seed=0, **options):
    graph, shapes = nnx.split(nnx.eval_shape(lambda: cls(DIMS, rngs=nnx.Rngs(0), **options)))
    return nnx.merge(graph, randomised(jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), shapes), seed))


@pytest.mark.parametrize(
    ("cls", "options", "spec", "count"),
    [
        (RoPEPositionalModule, {}, "rope", 0),
        (CayleyStringPE, {"scope": "shared"}, "cayley(scope=shared)", 16 + 28),
        (ReflectionStringPE, {}, "reflection", 2 * 16),
        (SparseCayleyStringPE, {"fraction": 0.25}, "sparse-cayley(fraction=0.25)", 16 + 2 * 7),
    ],
)
def test_a_module_holds_its_encodings_parameters_and_nothing_else(cls, options, spec, count):
    module = random_module(cls, **options)
    _, own, rest = nnx.split(module, EncodingParam, ...)
    assert module.encoding == rpe_jax.encoding(spec)
    assert (sum(leaf.size for leaf in jax.tree.leaves(own)), jax.tree.leaves(rest)) == (count, [])
    q, k = jax.eval_shape(lambda m: m(Q, Q[:, :2], HERE), module)
    assert (q.shape, k.shape) == ((5, 4, 8), (5, 2, 8))


def test_queries_and_keys_are_rotated_at_their_own_positions():
    module = random_module(CayleyStringPE)
    bases = oracles.cayley(oracles.skew(np.asarray(module.params["skew"]), 8))
    for found, x, at in zip(call(module), (Q, K), (HERE, THERE), strict=True):
        based = np.einsum("hij,thj->thi", np.repeat(bases, x.shape[1] // 2, axis=0), x)
        close(found, oracles.rope(based, at, module.params["frequencies"]))


def test_an_optimiser_moves_every_parameter():
    module = random_module(CayleyStringPE)
    before = jax.tree.map(np.array, module.params)

    @nnx.jit
    def step(module):
        grads = nnx.grad(lambda m: sum(x.sum() for x in m(Q, K, HERE, THERE)))(module)
        nnx.Optimizer(module, optax.sgd(0.1), wrt=nnx.Param).update(module, grads)

    step(module)
    assert all((module.params[name] != before[name]).all() for name in ("skew", "frequencies"))


def test_folding_works_on_a_module_from_outside_the_trace_and_leaves_it_whole():
    module = random_module(CayleyStringPE)

    @jax.jit
    def folded():
        basis, rest = module.fold()
        return rest(*(rpe_jax.functional.apply_basis(basis, x) for x in (Q, K)), HERE, THERE)

    for found, expected in zip(folded(), call(module), strict=True):
        close(found, expected)
    assert random_module(RoPEPositionalModule).fold() is None


def test_state_moves_between_modules_and_copies():
    source, target = random_module(CayleyStringPE), random_module(CayleyStringPE, seed=1)
    nnx.update(target, nnx.state(source))
    close(call(target)[0], call(source)[0], atol=0)
    close(call(copy.deepcopy(source))[0], call(source)[0], atol=0)


@pytest.mark.parametrize(
    "tree", [{}, 1.0, [1.0, [2.0, 3.0]], {"a_b": 1.0, "a": {"b": 2.0}}, {"dims": DIMS, "none": None, "x": (1.0,)}]
)
def test_any_pytree_is_stored_and_restored(tree):
    tree = jax.tree.map(lambda value: np.float32([value]), tree)
    stored = EncodingParams(jax.tree.map(np.zeros_like, tree))
    state = nnx.state(stored)
    nnx.replace_by_pure_dict(state, nnx.to_pure_dict(nnx.state(EncodingParams(tree))))
    nnx.update(stored, state)
    assert jax.tree.map(np.ndarray.item, jax.device_get(stored.tree())) == jax.tree.map(np.ndarray.item, tree)


def test_a_misspelt_option():
    with pytest.raises(UsageError, match="Did you mean 'fraction'"):
        SparseCayleyStringPE(DIMS, rngs=nnx.Rngs(0), fractoin=0.5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda rngs: PositionalModule("sinusoidal", DIMS, rngs=rngs), "would do nothing"),
        (lambda rngs: CayleyStringPE(8, rngs=rngs), "must be a Dims"),
        (lambda rngs: MultiHeadSelfAttention(8, 1, positional="cayley", rngs=rngs), "must be a PositionalModule"),
        (
            lambda rngs: MultiHeadSelfAttention(8, 1, positional=CayleyStringPE(Dims(1, 8), rngs=rngs), rngs=rngs)(Q),
            "has an encoding, so it needs the tokens' positions",
        ),
    ],
)
def test_a_module_that_cannot_work_is_refused(build, message):
    with pytest.raises(UsageError, match=message):
        jax.eval_shape(lambda: build(nnx.Rngs(0)))
