import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import scipy.special
from flax import nnx

from rpe_jax import UsageError
from rpe_jax.nn import (
    BidirectionalMamba,
    CNNTransformerHybrid,
    ConvStem,
    FNetBlock,
    KANLinear,
    ModelConfig,
    SineKAN,
    VisionMambaBackbone,
    create_experimental_vit,
)
from rpe_jax.nn.architectures import ARCHITECTURES, architecture_options
from rpe_jax.nn.stem_layers import PoolingEmbedding, ResidualEmbedding
from tests.functional.oracles import normal
from tests.nn.oracle import call, named, random_model, randomise

pytestmark = pytest.mark.usefixtures("quick_compile")
SMALL = {"img_size": 8, "num_classes": 3, "embed_dim": 16, "num_heads": 2, "depth": 2}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_takes_full_size_images_in_bfloat16(name):
    def logits(images):
        return create_experimental_vit(name, img_size=224, num_classes=1000, depth=2, dtype="bfloat16")(images)

    found = jax.eval_shape(logits, jax.ShapeDtypeStruct((2, 224, 224, 3), np.float32))
    assert (found.shape, found.dtype) == ((2, 1000), np.float32)


def test_vim_tiny_has_its_published_size():
    model = nnx.eval_shape(lambda: VisionMambaBackbone(depth=1, rngs=nnx.Rngs(0)))
    total, block = (sum(x.size for x in jax.tree.leaves(nnx.state(m, nnx.Param))) for m in (model, model.blocks[0]))
    assert total + (ARCHITECTURES["mamba"].options["depth"] - 1) * block == 7_148_008


@pytest.mark.slow
def test_a_list_gives_each_block_its_mixers_and_what_it_can_use_of_the_encoding():
    options = {"token_mixer": ["softmax", "gla", "mamba(d_state=2)"], "channel_mixer": ["conv-mlp", "none", "swiglu"]}
    model = random_model(**options, depth=3, encoding="learned+cayley+alibi", stem="conv", norm="rms")
    encodings = [block.token_mixer.positional for block in model.blocks]
    assert [own and str(own.encoding) for own in encodings] == ["learned+cayley+alibi", "learned+cayley", None]
    (images,) = normal(0, (2, 4, 6, 3))
    to_model, to_images = jax.jit(jax.grad(lambda model, x: model.folded()(x)[0, 0], (0, 1)))(model, images)
    assert [name for name, x in named(nnx.state(to_model)).items() if not 0 < np.abs(x).max() < np.inf] == []
    assert np.all(to_images[0]) and not np.any(to_images[1])


def test_masked_patches_do_not_reach_their_neighbours():
    model, (images,) = random_model(stem="conv", depth=1, encoding="none"), normal(0, (1, 4, 6, 3))
    images = np.concatenate([images, images])
    images[1, :2, 2:4] = np.nan
    first, second = call(model, images, mask=np.tile(np.arange(6) != 1, (2, 1)))
    np.testing.assert_array_equal(first, second)
    assert np.isfinite(first).all()


def test_equal_models_have_equal_options():
    assert ModelConfig(depth=2, token_mixer=["gla(causal=false)", "gla"]) == ModelConfig(depth=2, token_mixer="gla")
    mixed = nnx.eval_shape(lambda: create_experimental_vit("mixed", **SMALL | {"depth": 3}))
    assert mixed.config.token_mixer == ("fourier", "fourier", "mamba")
    assert architecture_options("elfatt", {"img_size": 32})["token_mixer"] == "elfatt(window=4)"
    listed = nnx.eval_shape(lambda: CNNTransformerHybrid(token_mixer=["hybrid", "fnet"], rngs=nnx.Rngs(0)))
    assert (listed.config.depth, listed.config.stem) == (2, "conv")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (
            "fnet",
            {"encoding": "cayley"},
            "Choose from: none, learned, sinusoidal, multiplicative, rotational, continuous.$",
        ),
        ("linear", {"encoding": "rope+alibi"}, "alibi adds to attention logits.* rope, .*liere.$"),
        ("hybrid", {"attention_radius": 1}, "cannot keep to"),
        ("vit", {"channel_mixer": "conv-mlp", "attention_radius": 1}, "conv-mlp cannot keep to"),
        ("vit", {"token_mixer": ["gla", "softmax"], "share_encoding": True}, "different widths"),
        ("vit", {"token_mixer": ["gla"] * 3}, "each of the 2 blocks"),
    ],
)
def test_a_pair_that_cannot_work_is_refused(name, options, message):
    with pytest.raises(UsageError, match=message):
        create_experimental_vit(name, **SMALL | options)


@pytest.mark.parametrize("shared", [False, True])
def test_a_rotation_under_fourier_attention_warns(shared):
    with pytest.warns(UserWarning, match="not relative"):
        nnx.eval_shape(lambda: create_experimental_vit("fourier", **SMALL, encoding="rope", share_encoding=shared))


def standard(x, w, name, epsilon):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
    return x * w[f"{name}.scale"] + w[f"{name}.bias"]


def test_the_original_fnet_block():
    block, (x,) = randomise(lambda: FNetBlock(6, rngs=nnx.Rngs(0))), normal(0, (2, 5, 6))
    w = named(nnx.state(block))
    y = standard(x + np.fft.fft2(x).real, w, "token_norm", 1e-12)
    h = y @ w["channel_mixer.up.kernel"] + w["channel_mixer.up.bias"]
    h = h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3)))
    y = y + h @ w["channel_mixer.down.kernel"] + w["channel_mixer.down.bias"]
    np.testing.assert_allclose(call(block, x), standard(y, w, "channel_norm", 1e-12), atol=1e-5)


def test_the_convolutional_stem():
    stem, (images,) = randomise(lambda: ConvStem(6, 2, 8, rngs=nnx.Rngs(0))), normal(0, (2, 12, 18, 2))
    w, x = named(nnx.state(stem)), np.float64(images[0])
    for index, (stride, size) in enumerate([(2, 3), (3, 5)]):
        kernel = w[f"stages.{index}.kernel"].reshape(size, size, x.shape[-1], -1)
        padded = np.pad(x, ((1, 1), (1, 1), (0, 0)))
        x = np.concatenate([scipy.signal.correlate(padded, k, "valid") for k in np.moveaxis(kernel, -1, 0)], axis=-1)
        x = standard(x[::stride, ::stride], w, f"norms.{index}", 1e-5).clip(0)
    np.testing.assert_allclose(
        call(stem, images)[0], x.reshape(6, 8) @ w["projection.kernel"] + w["projection.bias"], atol=1e-5
    )


def convolved(x, w, name):
    kernels = np.moveaxis(w[f"{name}.kernel"].reshape(3, 3, x.shape[-1], -1), -1, 0)
    return np.dstack([scipy.signal.correlate(np.pad(x, ((1, 1), (1, 1), (0, 0))), k, "valid") for k in kernels])


def gelu(x):
    return x * scipy.special.ndtr(x)


def assert_values_and_gradient(stem, images, slow):
    w = named(nnx.state(stem))
    np.testing.assert_allclose(call(stem, images), slow(w), atol=1e-4)
    gradient = named(nnx.state(jax.jit(jax.grad(lambda stem: (stem(images) ** 2).sum()))(stem)))
    along = {name: np.random.default_rng(1).normal(size=x.shape) for name, x in w.items()}
    ends = [(slow({name: x + h * along[name] for name, x in w.items()}) ** 2).sum() for h in (1e-6, -1e-6)]
    assert sum(np.vdot(gradient[name], along[name]) for name in w) == pytest.approx(
        (ends[0] - ends[1]) / 2e-6, rel=1e-3
    )


def test_the_residual_stem():
    stem, (images,) = randomise(lambda: ResidualEmbedding(2, 2, 4, rngs=nnx.Rngs(0))), normal(0, (1, 4, 6, 2))

    def slow(w):
        x = gelu(convolved(np.float64(images[0]), w, "pixels") + w["pixels.bias"])
        x = x.reshape(2, 2, 3, -1).swapaxes(1, 2).reshape(2, 3, -1)
        x = x @ w["levels.0.merge.kernel"] + w["levels.0.merge.bias"]
        y = convolved(standard(x, w, "levels.0.norm", 1e-6), w, "levels.0.first")
        return (x + convolved(gelu(y), w, "levels.0.second")).reshape(1, 6, 4)

    assert_values_and_gradient(stem, images, slow)


def test_the_pooling_stem():
    stem, (images,) = randomise(lambda: PoolingEmbedding(6, 3, 16, rngs=nnx.Rngs(0))), normal(0, (2, 12, 18, 3))
    haar = scipy.linalg.hadamard(4)[[0, 2, 1, 3]] * np.array([[1], [5], [5], [12]]) / 4

    def activated(x, w, name):
        return gelu((x - x.mean()) / np.sqrt(x.var() + 1e-6) * w[f"{name}_norm.scale"] + w[f"{name}_norm.bias"])

    def tokens(image, w):
        x = np.pad(image @ (4 * np.eye(3) - 1), ((0, 1), (0, 1), (0, 0)), "edge")
        squares = np.lib.stride_tricks.sliding_window_view(x, (2, 2), (0, 1)).reshape(12, 18, 3, 4)
        x = gelu(np.einsum("yxcs,fs->yxfc", squares, haar).reshape(12, 18, 12) @ w["pixels.kernel"] + w["pixels.bias"])
        for level, side in [("levels.0", 2), ("levels.1", 3)]:
            x = convolved(x, w, f"{level}.first")
            x = x.reshape(len(x) // side, side, -1, side, x.shape[-1]).max(axis=(1, 3))
            inner = x = activated(x, w, f"{level}.first")
            for name in f"{level}.second", f"{level}.third":
                inner = activated(convolved(inner, w, name), w, name)
            x = x + inner
        return x.reshape(6, 16)

    assert_values_and_gradient(stem, images, lambda w: np.stack([tokens(np.float64(image), w) for image in images]))


@pytest.mark.slow
def test_mamba_starts_as_published():
    for direction in jax.jit(lambda: BidirectionalMamba(32, rngs=nnx.Rngs(0)))().directions:
        steps = np.logaddexp(0, direction.step_bias[...])
        assert 1e-3 < steps.min() < 3e-3 and 0.03 < steps.max() < 0.1
        np.testing.assert_allclose(np.exp(direction.log_rates[:, 5]), np.arange(1, 17), rtol=1e-6)


@pytest.mark.parametrize("cls", [KANLinear, SineKAN])
def test_a_kan_layer_never_holds_batch_by_outputs_by_inputs(cls):
    layer, x = nnx.eval_shape(lambda: cls(64, 512, rngs=nnx.Rngs(0))), jax.ShapeDtypeStruct((1024, 64), np.float32)
    compiled = jax.jit(jax.grad(lambda layer, x: (layer(x) ** 2).sum(), (0, 1))).lower(layer, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 1024 * 512 * 64 / 4


@pytest.mark.slow
def test_a_new_grid_keeps_the_curves():
    layer, (x,) = KANLinear(2, 3, rngs=nnx.Rngs(0)), normal(0, (200, 2))
    assert np.abs(layer.coefficients[...]).max() < 0.05
    layer.coefficients[...] = np.broadcast_to(np.arange(8, dtype=np.float32)[:, None, None] ** 2 / 20, (8, 2, 3))
    x = np.clip(0.2 * x + 0.3, -0.9, 0.9)
    before, sizes = call(layer, x), np.abs(layer.coefficients[...]).mean(axis=0)
    assert layer.penalty() == pytest.approx(sizes.sum() + np.log(6), rel=1e-5)
    layer.update_grid(x)
    np.testing.assert_allclose(layer.knots[3], x.min(axis=0), atol=1e-3)
    np.testing.assert_allclose(call(layer, x), before, atol=1e-4)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_empty_batch_gives_an_empty_result(name):
    def outputs(images, mask):
        model = create_experimental_vit(name, img_size=8, patch_size=4, embed_dim=16, num_heads=2, depth=1, dropout=0.1)
        keys = jax.random.split(jax.random.key(0), 0)
        mask = None if name == "fnet" else mask
        return model(images, mask=mask, key=keys), model.features(images)

    logits, features = jax.eval_shape(outputs, np.zeros((0, 8, 8, 3), np.float32), np.ones((0, 4), bool))
    assert (logits.shape, features.shape[::2]) == ((0, 1000), (0, 16))
