"""The stem and the head that a model's flat options describe."""

import jax
import numpy as np
import pytest
from flax import nnx

from rpe_jax import UsageError
from rpe_jax.data import INPUT_KINDS
from rpe_jax.nn import ModelConfig, VisionTransformer, heads


def test_each_input_kind_has_a_stem():
    models = [{}, {"img_size": (4, 4, 4)}, {"stem": "tokens", "coords": 1}, {"stem": "ids", "grid": (4,)}]
    assert [ModelConfig(**options).stem_spec.reads for options in models] == [kind.name for kind in INPUT_KINDS]


@pytest.mark.parametrize(
    ("options", "head", "tokens_read"),
    [
        ({}, heads.ClassTokenHead, 1),
        ({"register_tokens": 3, "register_beside_class": True}, heads.ClassTokenHead, 2),
        ({"mean_beside_class": True}, heads.ClassAndMeanHead, 9),
        ({"pool": "mean"}, heads.MeanHead, 9),
        ({"stem": "ids", "grid": (9,)}, heads.PerTokenHead, 9),
    ],
)
def test_the_last_block_computes_what_the_head_reads(options, head, tokens_read):
    spec = ModelConfig(**options).head_spec
    assert (type(spec), spec.tokens_read(9)) == (head, tokens_read)


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({"img_size": 8, "patch_size": 4}, np.zeros((2, 8, 8, 3), np.float32)),
        ({"stem": "tokens", "coords": 1, "series_patch": 2}, np.zeros((2, 4, 3), np.float32)),
        ({"stem": "ids", "grid": (4,)}, np.zeros((2, 4), np.int32)),
    ],
)
def test_every_stem_refuses_a_mask_of_another_shape(options, inputs):
    def call():
        return VisionTransformer(**options, embed_dim=8, depth=1, rngs=nnx.Rngs(0))(inputs, mask=np.ones((2, 2), bool))

    with pytest.raises(UsageError, match=r"mask must have shape \[batch, tokens\] = \[2, 4\]"):
        jax.eval_shape(call)
