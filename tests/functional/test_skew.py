import chex
import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rpe_jax import UsageError, build_skew_symmetric, build_sparse_skew_symmetric, make_sparse_mask
from tests.functional import oracles
from tests.functional.oracles import close, normal, seeds


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_dense_fills_the_upper_triangle_row_by_row(self):
        (entries,) = normal(0, (2, 3, 10))
        close(self.variant(lambda e: build_skew_symmetric(e, 5))(entries), oracles.skew(entries, 5), atol=0)

    @chex.variants(with_jit=True, without_jit=True)
    def test_sparse_fills_only_its_indices(self):
        (entries,), indices = normal(0, (2, 3, 10)), make_sparse_mask(7, 0.5)
        built = self.variant(lambda e, i: build_sparse_skew_symmetric(e, 7, i))(entries, indices)
        close(built, oracles.skew(entries, 7, indices), atol=0)


@given(dim=st.integers(1, 40), percent=st.integers(0, 100), seed=seeds)
@example(dim=25, percent=41, seed=0)  # 0.41 * 300 is just under 123 in binary
@example(dim=8, percent=0, seed=0)
def test_a_mask_has_the_stated_number_of_distinct_upper_entries(dim, percent, seed):
    mask = make_sparse_mask(dim, percent / 100, seed=seed)
    pairs = set(map(tuple, mask.tolist()))
    assert mask.shape == (len(pairs), 2) == (percent * (dim * (dim - 1) // 2) // 100, 2)
    assert all(0 <= row < column < dim for row, column in pairs)
    assert set(map(tuple, make_sparse_mask(dim, percent / 200, seed=seed).tolist())) <= pairs


def test_masks_never_change_because_stored_models_rebuild_them():
    assert make_sparse_mask(8, 0.25).tolist() == [[0, 3], [0, 6], [1, 6], [2, 4], [2, 7], [4, 5], [4, 7]]
    assert make_sparse_mask(8, 0.25, seed=7).tolist() == [[0, 2], [0, 3], [0, 6], [1, 4], [2, 3], [2, 6], [2, 7]]


def test_a_full_mask_is_the_dense_order():
    assert make_sparse_mask(4, 1.0, seed=3).tolist() == [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]]


def test_the_gradient_of_an_entry_is_the_upper_weight_minus_the_lower():
    entries, weights = normal(0, (6,), (4, 4))
    gradient = jax.jit(jax.grad(lambda e: (build_skew_symmetric(e, 4) * weights).sum()))(entries)
    close(gradient, (weights - weights.T)[np.triu_indices(4, 1)])


def test_narrow_index_types_do_not_overflow():
    entries, indices = np.float32([2.0]), np.uint8([[20, 30]])
    build = jax.jit(build_sparse_skew_symmetric, static_argnums=1)
    close(build(entries, 32, indices), oracles.skew(entries, 32, indices))
    close(jax.jit(lambda e: build_sparse_skew_symmetric(e, 32, indices))(entries), oracles.skew(entries, 32, indices))


@pytest.mark.parametrize("indices", [[[0, 1], [1, 3]], [[0, 1], [2, 1]], [[0, 1], [-1, 1]], [[0, 1], [0, 1]]])
def test_bad_indices_are_refused_or_give_nan_under_jit(indices):
    entries, indices = np.ones(2, np.float32), np.array(indices)
    with pytest.raises(UsageError, match="distinct pairs with 0 <= row < column < 3"):
        build_sparse_skew_symmetric(entries, 3, indices)
    assert np.isnan(jax.jit(build_sparse_skew_symmetric, static_argnums=1)(entries, 3, indices)).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_sparse_mask(8, 1.5), "between 0 and 1, got 1.5"),
        (lambda: make_sparse_mask(8, float("nan")), "between 0 and 1"),
        (lambda: make_sparse_mask(8, 0.5, seed=-1), "seed must be"),
        (lambda: make_sparse_mask(0, 0.5), "dim must be"),
        (lambda: make_sparse_mask(4.5, 0.5), "dim must be"),
        (lambda: build_skew_symmetric(np.ones(5), 4), "has 6 free entries"),
        (lambda: build_sparse_skew_symmetric(np.ones(1), 4, np.array([[0.0, 1.0]])), "must be integers"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(UsageError, match=message):
        call()
