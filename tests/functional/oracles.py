"""Slow float64 formulas, written without any code of the library, and random inputs for them."""

import jax
import numpy as np
import scipy.linalg
from hypothesis import strategies as st

seeds = st.integers(0, 2**32 - 1)


def normal(seed, *shapes):
    """A float32 array for each shape."""
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def randomised(params, seed=0, scale=0.3):
    """Move every parameter off its start, where S = 0 hides most mistakes."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda p: (np.asarray(p) + scale * rng.normal(size=p.shape)).astype(p.dtype), params)


def skew(entries, dim, indices=None):
    if np.ndim(entries) > 1:
        return np.stack([skew(row, dim, indices) for row in entries])
    every = [(i, j) for i in range(dim) for j in range(i + 1, dim)]
    matrix = np.zeros((dim, dim))
    for value, (i, j) in zip(entries, every if indices is None else indices, strict=True):
        matrix[i, j], matrix[j, i] = value, -value
    return matrix


def cayley(matrix):
    matrix = np.asarray(matrix, np.float64)
    identity = np.eye(matrix.shape[-1])
    return np.linalg.solve(identity + matrix, identity - matrix)


def generators(frequencies, dim, layout="interleaved"):
    """One skew-symmetric matrix for each coordinate, from frequencies [pairs, coords]. They commute."""
    pairs, coords = np.shape(frequencies)
    matrices = np.zeros((coords, dim, dim))
    for m, speeds in enumerate(np.asarray(frequencies, np.float64)):
        a, b = (2 * m, 2 * m + 1) if layout == "interleaved" else (m, m + pairs)
        matrices[:, b, a], matrices[:, a, b] = speeds, -speeds
    return matrices


def exponential(x, positions, head_generators):
    """exp(sum_a r_a L_a) z for x [*batch, tokens, heads, dim]. Adjacent heads share a set of generators."""
    x, head_generators = np.asarray(x, np.float64), np.asarray(head_generators)
    head_generators = np.repeat(head_generators, x.shape[-2] // len(head_generators), axis=0)
    rotations = scipy.linalg.expm(np.einsum("...a,haij->...hij", np.asarray(positions, np.float64), head_generators))
    return (rotations @ x[..., None])[..., 0]


def rope(x, positions, frequencies, layout="interleaved"):
    """RoPE for frequencies [heads, pairs, coords]."""
    return exponential(x, positions, [generators(head, np.shape(x)[-1], layout) for head in np.asarray(frequencies)])


def logits(q, k):
    q, k = np.asarray(q, np.float64), np.asarray(k, np.float64)
    k = np.repeat(k, q.shape[-2] // k.shape[-2], axis=-2)
    return np.einsum("...qhd,...khd->...hqk", q, k) / np.sqrt(q.shape[-1])


def attention(q, k, v, bias=0.0, mask=True):
    scores = np.where(mask, logits(q, k) + bias, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return np.einsum("...hqk,...khd->...qhd", weights, np.repeat(v, q.shape[-2] // v.shape[-2], axis=-2))


def slopes(function, step=1e-4):
    """The first and second derivatives at 0 of a float64 function of one number."""
    below, at, above = function(-step), function(0.0), function(step)
    return (above - below) / (2 * step), (above - 2 * at + below) / step**2


def close(actual, expected, atol=2e-5):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(
        np.asarray(actual, np.float64), np.asarray(expected, np.float64), atol=atol, rtol=0, equal_nan=False
    )
