"""Circulant, Householder, golden-gate and LieRE, against their definitions in float64."""

import jax
import numpy as np
import pytest
import scipy.constants
import scipy.linalg
import scipy.special

from rpe_jax import Dims, encoding
from rpe_jax.functional.orthogonal import skew_exponential
from tests.encodings.hooks import KEY, assert_close, compiled, normal, random_params

DIMS = Dims(4, 12, coords=2, kv_heads=2)
X, POINTS = normal(5, 4, 12), normal(5, 2)


def turned(generators):
    """exp(sum_a r_a L_a) x, for generators [key heads, coords, dim, dim]."""
    turns = scipy.linalg.expm(np.einsum("tc,hcij->thij", POINTS.astype(float), np.repeat(generators, 2, axis=0)))
    return np.einsum("thij,thj->thi", turns, X)


def circulant_rotation(enc, params, x, positions):
    """The paper's R(r) x, which is the encoding's result taken back out of the Fourier basis."""
    rotated, basis = compiled(lambda p: (enc.rotate(p, x, positions), enc.basis(p)), params)
    return np.asarray(rotated) @ np.asarray(basis)


def test_circulant_test_vector():
    params = {"dims": Dims(1, 4), "columns": np.full((1, 1, 1, 1), 0.5, np.float32)}
    result = circulant_rotation(encoding("circulant"), params, np.float32([[[1, 2, 3, 4]]]), np.ones(1))
    assert_close(result[0, 0], [2.301169, 1.618227, 1.698831, 4.381773])


@pytest.mark.parametrize(
    ("options", "block"), [("", 12), ("block=6,layout=half", 6), ("block=5,rotary_dim=10", 5), ("block=3", 3)]
)
def test_circulant_is_the_exponential_of_circulant_generators(options, block):
    enc = encoding(f"circulant({options})")
    params = random_params(enc.init_attention, DIMS)
    generators = np.zeros((2, 2, 12, 12))
    for head, axis, run in np.ndindex(params["columns"].shape[:3]):
        column = params["columns"][head, axis, run]
        matrix = scipy.linalg.circulant(np.pad(column, (1, block - 1 - len(column))))
        span = slice(run * block, (run + 1) * block)
        generators[head, axis, span, span] = matrix - matrix.T
    assert_close(circulant_rotation(enc, params, X, POINTS), turned(generators), atol=1e-4)


def test_circulant_and_householder_start_as_rope_mixed():
    encs = [encoding(spec) for spec in ("rope-mixed", "circulant", "circulant(block=4)", "householder")]

    def start(key):
        params = [enc.init_attention(key, DIMS) for enc in encs]
        return [enc.frequencies(own) for enc, own in zip(encs, params, strict=True)], encs[3].basis(params[3])

    (mixed, whole, blocks, householder), basis = jax.device_get(compiled(start, KEY))
    assert_close(whole, mixed * np.c_[[1, 1, 1, 1, 1, 0]])
    assert_close(blocks, mixed * np.c_[[1, 1, 0, 1, 0, 0]])
    assert_close(householder, mixed)
    assert_close(basis, [np.eye(12)] * 2)


def test_householder_reflects_and_then_turns():
    enc = encoding("householder(reflections=4)")
    params = random_params(enc.init_attention, DIMS)
    params["normals"][0, 1] = 0
    reflections = [[np.eye(12) - 2 * np.outer(u, u) / (u @ u or 1) for u in head] for head in params["normals"]]
    basis = np.array([np.linalg.multi_dot(head) for head in reflections])
    planes = np.kron(params["frequencies"].swapaxes(1, 2)[..., None] * np.eye(6), [[0, -1], [1, 0]])
    expected = turned(np.einsum("hki,hckl,hlj->hcij", basis, planes, basis))
    result, backward = compiled(lambda p: jax.vjp(lambda p: enc.rotate(p, X, POINTS), p), params)
    assert_close(result, np.einsum("hij,thj->thi", np.repeat(basis, 2, axis=0), expected))
    assert np.isfinite(compiled(backward, X)[0]["normals"]).all()


@pytest.mark.parametrize("coords", [2, 3])
def test_golden_gate_frequencies(coords):
    enc = encoding("golden-gate(scale=2)")
    if coords == 2:
        angles = np.arange(16) * np.pi / scipy.constants.golden
        directions = np.c_[np.cos(angles), np.sin(angles)]
    else:
        ratio = np.roots([1, 0, 0, -1, -1]).real.max()
        directions = scipy.special.erfinv(2 * (np.c_[1:17] / ratio ** np.r_[1:4] % 1) - 1)
        directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    speeds = 2 * np.r_[0, 0, 0.2 * 100 ** (np.arange(6) / 5)]
    result = enc.frequencies(enc.init_attention(KEY, Dims(2, 16, coords)))
    assert_close(result, speeds[:, None] * directions.reshape(2, 8, coords))


@pytest.mark.parametrize("block", [2, 4])
def test_liere_is_the_exponential_and_relative_only_with_blocks_of_two(block):
    enc = encoding(f"liere(block={block},scale=2)")
    params = random_params(enc.init_attention, DIMS)
    upper = np.zeros((*params["generators"].shape[:3], block, block))
    upper[(..., *np.triu_indices(block, 1))] = 2 * params["generators"]
    generators = [[scipy.linalg.block_diag(*(upper - upper.mT)[axis, head]) for axis in (0, 1)] for head in (0, 1)]
    result = np.asarray(compiled(enc.rotate, params, np.stack([X, X]), np.stack([POINTS, POINTS + 1])))
    assert_close(result[0], turned(generators), atol=1e-4)
    assert np.allclose(*np.einsum("bqhd,bkhd->bhqk", result, result), atol=1e-3) == enc.relative == (block == 2)


def test_the_exponential_at_every_size_and_its_derivative():
    sizes = np.float32([0, 1e-3, 1, 100, 1e5, 1e7])[:, None, None]
    skew, direction = (m - m.mT for m in (sizes * normal(6, 8, 8), normal(6, 8, 8, seed=1)))
    result, derivative = jax.device_get(compiled(lambda s: jax.jvp(skew_exponential, (s,), (direction,)), skew))
    for index in range(4):
        expected = scipy.linalg.expm_frechet(skew[index].astype(float), direction[index].astype(float))
        assert_close((result[index], derivative[index]), expected, atol=1e-4)
    assert_close(result[4] @ result[4].T, np.eye(8))
    assert np.isnan(result[5]).all()
