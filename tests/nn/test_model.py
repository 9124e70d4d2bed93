import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import rpe_jax
from rpe_jax._errors import UsageError
from rpe_jax.encodings import Cayley
from rpe_jax.nn import EncodingParam, ModelConfig, TransformerEncoderBlock, VisionTransformer, create_experimental_vit
from rpe_jax.nn.context import Context
from tests.functional.oracles import close, normal
from tests.nn import oracle
from tests.nn.oracle import SIZES, call, named, random_model

pytestmark = pytest.mark.usefixtures("quick_compile")
IMAGES, WEIGHTS = normal(0, (3, 4, 6, 3), (3, 5))
TOKENS = {"stem": "tokens", "coords": 3, "in_channels": 4}


def expected(model, images, weights=None, **encoding):
    tokens, positions = oracle.patches(images, 2)
    if model.config.positions == "raster":
        positions = np.arange(len(positions), dtype=float)[:, None]
    return oracle.logits(weights or named(nnx.state(model)), model.config, tokens, positions, **encoding)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "encoding", "fold"),
    [
        ({"encoding": "cayley"}, {}, False),
        ({"encoding": "cayley(scope=shared)", "pool": "mean", "depth": 1}, {"scope": "shared"}, True),
        ({"encoding": "cayley(scope=model)", "share_encoding": True, "positions": "raster"}, {"scope": "model"}, True),
    ],
    ids=["per-head", "shared-by-heads", "model-wide-for-all-layers"],
)
def test_logits_and_every_gradient_are_the_slow_models(options, encoding, fold):
    model = random_model(**options)
    graphdef, state = nnx.split(model)

    def total(state):
        model = nnx.merge(graphdef, state)
        logits = (model.folded() if fold else model)(IMAGES)
        return (logits * WEIGHTS).sum(), logits

    gradients, logits = jax.jit(jax.grad(total, has_aux=True))(state)
    close(logits, expected(model, IMAGES, **encoding))
    weights, rng = named(state), np.random.default_rng(1)
    for name, gradient in named(gradients).items():
        step = 1e-6 * rng.normal(size=gradient.shape)
        up, down = (expected(model, IMAGES, weights | {name: weights[name] + s}, **encoding) for s in (step, -step))
        slope = ((up - down) * WEIGHTS).sum() / 2e-6
        assert (gradient * step).sum() / 1e-6 == pytest.approx(slope, rel=2e-3, abs=2e-5), name
        assert abs(slope) > 1e-5 or name.endswith("key.bias"), f"{name} does nothing"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "encoding"),
    [
        ({"encoding": "none"}, {}),
        ({"encoding": "cayley(scope=model)"}, {"scope": "model"}),
        ({"encoding": "cayley", "share_encoding": True}, {}),
        ({"encoding": "sparse-cayley(fraction=0.5)+alibi"}, {"fraction": 0.5, "alibi": True}),
    ],
)
def test_a_size_that_was_not_trained_on_folded_or_not(options, encoding):
    model, (images,) = random_model(**options), normal(2, (2, 10, 4, 3))
    plain, folded = jax.jit(lambda model: (model(images), model.folded()(images)))(model)
    close(plain, expected(model, images, **encoding))
    close(folded, expected(model, images, **encoding))
    names = jax.eval_shape(lambda model: nnx.to_pure_dict(nnx.state(model.folded())), model)
    assert "skew" not in str(names)


@pytest.mark.parametrize("shared", [False, True])
def test_folding_leaves_the_model_as_it_was(shared):
    model = random_model(encoding="cayley", share_encoding=shared, depth=1)

    def fold(model):
        before = jax.tree.leaves(model)
        model.folded()
        assert all(old is new for old, new in zip(before, jax.tree.leaves(model), strict=True))

    jax.eval_shape(fold, model)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RotationFirst(Cayley):
    """The wrong order, with a P that spans the heads so that it does not cancel."""

    def rotate(self, params, x, positions):
        turned = rpe_jax.apply_rope(x, positions, self.frequencies(params))
        return (turned.reshape(*x.shape[:-2], -1) @ self.basis(params).T).reshape(x.shape)

    def fold(self, params):
        return None


@pytest.mark.parametrize(
    ("encoding", "invariant"),
    [
        ("cayley(scope=model)", True),
        ("reflection(cayley=true)+alibi", True),
        (RotationFirst(scope="model"), False),
        ("sinusoidal", False),
    ],
    ids=str,
)
def test_moving_every_token_changes_no_logit(encoding, invariant):
    model = random_model(encoding=encoding, depth=1, **TOKENS)
    features, positions, elsewhere = normal(3, (7, 4), (7, 3), (7, 3))
    sets = np.stack([positions, positions + np.float32([3.5, -2.25, 1]), elsewhere])
    here, moved, other = np.asarray(call(model, np.stack([features] * 3), sets))
    assert np.abs(other - here).max() > 1e-3
    assert np.abs(moved - here).max() < 2e-5 if invariant else np.abs(moved - here).max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["class", "mean"])
def test_padding_is_as_good_as_absent(pool):
    model = random_model(encoding="cayley+alibi", pool=pool, **TOKENS)
    features, positions = normal(4, (2, 7, 4), (2, 7, 3))
    mask = np.array([[1, 0, 1, 1, 0, 1, 0], [1] * 7], bool)
    features[~mask], positions[~mask] = np.nan, 50
    logits, weights = call(model, features, positions, mask=mask), named(nnx.state(model))
    for row, real in enumerate(mask):
        alone = oracle.logits(weights, model.config, features[row, real][None], positions[row, real], alibi=True)
        close(logits[row], alone[0])


def test_one_seed_gives_every_encoding_the_same_backbone():
    def backbone(encoding, seed=0, **options):
        model = VisionTransformer(**SIZES, depth=2, encoding=encoding, **options, rngs=nnx.Rngs(seed))
        return named(nnx.state(model, nnx.All(nnx.Param, nnx.Not(EncodingParam))))

    plain = backbone("none")
    for encoding in ("learned", "cayley"):
        np.testing.assert_equal(backbone(encoding), plain)
    np.testing.assert_equal(backbone("cayley", share_encoding=True, dropout=0.1), plain)
    assert not np.array_equal(backbone("none", seed=1)["head.kernel"], plain["head.kernel"])


@pytest.mark.parametrize("rate", ["dropout", "stochastic_depth"])
def test_noise_is_fresh_in_training_and_absent_in_evaluation(rate):
    model = VisionTransformer(**SIZES, depth=1, encoding="none", **{rate: 0.5}, rngs=nnx.Rngs(0))
    images, forward = np.stack([IMAGES[0]] * 16), nnx.jit(lambda model, images: model(images))
    first, second = forward(model, images), forward(model, images)
    assert not np.allclose(first, second)
    # Skipping either of two mixers gives four outcomes; dropout gives each example its own.
    assert len(np.unique(np.round(first, 4), axis=0)) == {"dropout": 16, "stochastic_depth": 4}[rate]
    model.eval()
    weights = named(nnx.state(model, nnx.Param))
    close(call(model, IMAGES, key=jax.random.key(1)), expected(model, IMAGES, weights))


def test_dropout_keeps_the_mean_and_stochastic_depth_rises_with_depth():
    ones = jnp.ones((2000, 2, 3))

    @jax.jit
    def dropped(key):
        context = Context.of(ones, None, key=key)
        return context.dropout(ones, 0.2), context.dropout(ones, 0.2, whole_examples=True)

    entries, examples = map(np.asarray, dropped(jax.random.key(0)))
    for result in (entries, examples):
        assert set(np.unique(result)) == {0, 1.25}
        assert result.mean() == pytest.approx(1, abs=0.04)
    assert examples.std(axis=(1, 2)).max() == 0 < entries.std(axis=(1, 2)).max()
    model = nnx.eval_shape(lambda: VisionTransformer(**SIZES, depth=2, stochastic_depth=0.2, rngs=nnx.Rngs(0)))
    assert [block.stochastic_depth for block in model.blocks] == [0.1, 0.2]


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for value in jax.tree.leaves(equation.params):
            if hasattr(inner := getattr(value, "jaxpr", value), "eqns"):
                yield from equations(inner)


def test_bfloat16_multiplies_in_half_precision_but_rotates_in_single(monkeypatch):
    monkeypatch.setenv("CXX", "")  # the kernel's steps cannot be seen
    model = random_model(encoding="cayley", dtype="bfloat16", depth=1)
    found = {}
    for equation in equations(jax.make_jaxpr(lambda model: model(IMAGES))(model).jaxpr):
        exact = "HIGHEST" in str(equation.params.get("precision"))
        found.setdefault((equation.primitive.name, exact), set()).update(str(v.aval.dtype) for v in equation.outvars)
    assert found["sin", False] == found["cos", False] == found["dot_general", True] == {"float32"}
    assert found["contraction", False] == {"float32"}
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(nnx.state(model))} == {"float32"}
    # In bfloat16, positions near 1,000 would be rounded to multiples of 4.
    logits = call(model, IMAGES, oracle.patches(IMAGES, 2)[1].astype(np.float32) + 1000)
    assert logits.dtype == np.float32
    close(logits, expected(model, IMAGES), atol=0.03)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, (np.zeros((1, 5, 6, 3), np.float32),), "does not divide a 5 x 6"),
        ({}, (np.zeros((1, 3, 4, 6), np.float32),), "channels last"),
        ({}, (np.zeros((1, 4, 6, 3), np.uint8),), "normalised floats"),
        ({}, (IMAGES, np.zeros((5, 2))), "5 positions for 6 tokens"),
        (TOKENS, (np.zeros((1, 6, 4), np.float32),), "needs their positions"),
    ],
)
def test_bad_inputs(options, arguments, message):
    with pytest.raises(UsageError, match=message):
        jax.eval_shape(lambda model: model(*arguments), random_model(depth=1, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture_type": "vitt"}, "Did you mean 'vit'"),
        ({"embed_dims": 8}, "Did you mean 'embed_dim'"),
        ({"num_heads": 3}, "must divide"),
        ({"embed_dim": 10}, "head width 5 is odd"),
        ({"dropout": 1}, "below 1"),
        ({"token_mixer": ("softmax",) * 3}, "one for each of the 2 blocks"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UsageError, match=message):
        nnx.eval_shape(lambda: create_experimental_vit(**SIZES | {"depth": 2} | options))


def test_a_block_on_its_own_never_skips_dropout_silently():
    with pytest.raises(UsageError, match="Pass key="):
        nnx.eval_shape(lambda: TransformerEncoderBlock(16, 2, dropout=0.1, rngs=nnx.Rngs(0))(jnp.ones((1, 3, 16))))


@pytest.mark.parametrize(("size", "patch"), [(224, 16), (96, 16), (32, 4), (28, 4), ((8, 12), 2)])
def test_the_default_patch_suits_the_image(size, patch):
    config = ModelConfig(img_size=size, dtype=jnp.bfloat16)
    assert (config.patch_size, config.dtype) == (patch, "bfloat16")
