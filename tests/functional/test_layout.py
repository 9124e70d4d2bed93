"""Converting between the two pair layouts."""

import functools

import jax
import numpy as np
import pytest

from rpe_jax import UsageError, apply_rope, convert_layout


@pytest.mark.parametrize(("source", "target"), [("interleaved", "half"), ("half", "interleaved")])
def test_converted_weights_give_the_converted_rotation(source, target):
    random = np.random.default_rng(0)
    tokens, weight, positions, frequencies = (random.normal(size=shape) for shape in ((5, 7), (16, 7), 5, 3))
    convert = functools.partial(convert_layout, source=source, target=target, rotary_dim=6)

    def rotated(weight, layout):
        return apply_rope((tokens @ weight.T).reshape(5, 2, 8), positions, frequencies, layout=layout)

    @jax.jit
    def both(weight):
        return rotated(convert(weight, head_dim=8, axis=0), target), convert(rotated(weight, source))

    np.testing.assert_allclose(*both(weight), atol=1e-5)


def test_the_same_layout_changes_nothing():
    assert convert_layout(np.arange(6), source="half", target="half").tolist() == list(range(6))


@pytest.mark.parametrize("options", [{"head_dim": 4}, {"head_dim": 3}, {"rotary_dim": 8}, {"axis": 1}, {"target": "x"}])
def test_sizes_that_do_not_fit_are_refused(options):
    with pytest.raises(UsageError, match=r"head_dim|rotary_dim|axis|layout"):
        convert_layout(np.arange(6), **{"source": "half", "target": "interleaved", **options})
