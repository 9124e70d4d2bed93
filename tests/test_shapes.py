"""The plugin in tests/shapes.py really holds the library to its annotations."""

import numpy as np
import pytest
from jaxtyping import Array, Float, TypeCheckError

from rpe_jax.functional.tables import resize_rows
from rpe_jax.nn.context import Context
from tests.shapes import check_shapes


def test_a_wrong_annotation_is_caught():
    @check_shapes
    def transpose(x: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
        return x.T

    assert transpose(np.ones((2, 2))).shape == (2, 2)
    with pytest.raises(TypeCheckError, match=r"return is not .*float64\[3, 2\]"):
        transpose(np.ones((2, 3)))


def test_the_librarys_functions_and_dataclasses_are_checked():
    with pytest.raises(TypeCheckError, match="table is not"):
        resize_rows(np.ones((2, 3, 4)), (2, 3), (2, 3), "linear")
    with pytest.raises(TypeCheckError, match="mask is not"):
        Context(mask=np.ones((2, 3), np.float32))
