"""Slips in calls to the core and the encodings are named."""

import jax
import numpy as np
import pytest

import rpe_jax
from rpe_jax import Dims, Positions, UsageError, encoding

DIMS, X = Dims(1, 4, grid=(3,)), np.ones((3, 1, 4), np.float32)


def rope_params():
    return encoding("rope").init_attention(jax.random.key(0), DIMS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: encoding("cayley").rotate(rope_params(), X, np.arange(3)), "have no 'skew'"),
        (lambda: encoding("t5").bias(rope_params(), X, np.arange(3), np.arange(3)), "have no 'table'"),
        (lambda: rpe_jax.cayley_transform(np.triu(np.ones((3, 3)), 1)), "minus its transpose"),
        (lambda: rpe_jax.alibi_slopes(2.5), "whole number"),
        (lambda: Positions.for_grid((2, 3)), "separate whole numbers"),
        (lambda: rpe_jax.as_positions(Positions(np.arange(6), grid=6)), "tuple of sizes"),
        (lambda: Positions.for_grid(3).with_prefix(1, np.ones(4, bool)), "each of the 3 tokens"),
        (lambda: encoding("rope(wavelengths=[1,2])"), "round brackets"),
        (lambda: encoding("rope,cayley"), "spaces between them"),
    ],
)
def test_the_message_names_the_cause(call, message):
    with pytest.raises(UsageError, match=message):
        call()
