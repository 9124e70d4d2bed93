"""Each backbone against the library that saved it, from a picture file to the output."""

import dataclasses
import json
import os
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

from rpe_jax import UsageError
from rpe_jax.pretrained import load_pretrained, pretrained_info
from rpe_jax.pretrained.loading import require_trainable
from tests.manual_files import write_pictures
from tests.nn.oracle import call
from tests.pretrained.checkpoints import write_checkpoint
from tests.training.runs import edit_json

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compile")]
needs_hub = pytest.mark.skipif(not os.environ.get("RPE_JAX_TEST_HUB"), reason="set RPE_JAX_TEST_HUB=1 to download")


def write_picture(path, height=120, width=171):
    """Smooth colours with some noise on them."""
    rng = np.random.default_rng(0)
    smooth = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize((width, height))
    Image.fromarray(np.uint8(np.clip(smooth + rng.normal(0, 10, (height, width, 3)), 0, 255))).save(path)
    return path


@pytest.fixture(scope="module")
def picture(tmp_path_factory):
    return write_picture(tmp_path_factory.mktemp("pictures") / "a.png")


def randomised(peer):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    for parameter in peer.parameters():
        parameter.data = 0.5 * torch.randn_like(parameter)
    return peer.eval()


def processed(folder, picture):
    """Return Transformers' pixels, from its processor for Pillow where it has one."""
    transformers = pytest.importorskip("transformers")
    name = json.loads((folder / "preprocessor_config.json").read_text()).get(
        "image_processor_type", "ViTImageProcessor"
    )
    cls = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
    return cls.from_pretrained(folder)(Image.open(picture), return_tensors="pt")["pixel_values"]


def assert_equals_transformers(folder, picture, sizes, encodings=(None,)):
    """Compare at the processor's own size, and then with the processor set to each of these."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    classifies = bool(pretrained_info(folder).class_names)
    auto = transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
    peer = auto.from_pretrained(folder)
    options = {"interpolate_pos_encoding": True} if peer.config.model_type == "vit" else {}
    models = [load_pretrained(folder, encoding) for encoding in encodings]
    for change in [{}, *({"size": {"height": h, "width": w}, "do_center_crop": False} for h, w in sizes)]:
        edit_json(folder / "preprocessor_config.json", lambda record, change=change: record.update(change))
        with torch.no_grad():
            output = peer(processed(folder, picture), **options)
        expected = output.logits if classifies else output.last_hidden_state[:, 0]
        for model in models:
            found = call(model, pretrained_info(folder).preprocess([picture]))
            np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def assert_equals_timm(name, peer, picture, wide):
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    info, model = pretrained_info(name), load_pretrained(name)
    data = timm.data.resolve_data_config(model=peer)
    pixels = timm.data.create_transform(**data)(Image.open(picture))[None]
    wide_pixels = timm.data.create_transform(**data | {"input_size": (3, *wide)})(Image.open(picture))[None]
    ours = (info.preprocess([picture]), wide_pixels.permute(0, 2, 3, 1).numpy())
    for images, theirs in zip(ours, (pixels, wide_pixels), strict=True):
        with torch.no_grad():
            np.testing.assert_allclose(call(model, images), peer(theirs), atol=1e-4, rtol=0)


def save_transformers(folder, model, processor, *, original=True, **settings):
    transformers = pytest.importorskip("transformers")
    cls = getattr(transformers, model)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    peer = randomised(cls(cls.config_class(**sizes | {"intermediate_size": 24, "num_labels": 3} | settings)))
    peer.save_pretrained(folder, save_original_format=original)
    getattr(transformers, processor)(**PROCESSORS[processor]).save_pretrained(folder)


PROCESSORS = {
    "ViTImageProcessorPil": {"size": 16},
    "BitImageProcessorPil": {"size": {"shortest_edge": 19}, "crop_size": 16},
    "DINOv3ViTImageProcessor": {"size": 16},
}
VIT, BIT, DINOV3 = PROCESSORS
GATED = {"use_gated_mlp": True, "hidden_act": "silu", "mlp_bias": False, "key_bias": True, "query_bias": False}


@pytest.mark.parametrize("original", [True, False], ids=["original names", "newer names"])
@pytest.mark.parametrize(
    ("model", "processor", "settings"),
    [
        ("ViTForImageClassification", VIT, {"qkv_bias": False}),
        ("Dinov2Model", BIT, {"use_swiglu_ffn": True}),
        ("Dinov2WithRegistersModel", BIT, {"num_register_tokens": 2}),
        ("Dinov2WithRegistersForImageClassification", BIT, {"use_swiglu_ffn": True}),
        ("DINOv3ViTModel", DINOV3, {"num_register_tokens": 4}),
        ("DINOv3ViTModel", DINOV3, GATED | {"rope_theta": 30.0, "patch_size": [4, 4]}),
    ],
)
def test_random_models_equal_transformers(tmp_path, picture, model, processor, settings, original):
    save_transformers(tmp_path, model, processor, original=original, **settings)
    assert_equals_transformers(tmp_path, picture, [(12, 28)], [None if original else "cayley"])


def save_timm(folder, architecture, data=None, **arguments):
    timm = pytest.importorskip("timm")
    arguments = {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 4, "img_size": 16} | arguments
    peer = randomised(timm.create_model(architecture, **{"num_classes": 3, "dynamic_img_size": True} | arguments))
    timm.models._hub.save_for_hf(peer, folder, safe_serialization=True)
    data = {"input_size": [3, *peer.patch_embed.img_size]} | (data or {})
    edit_json(folder / "config.json", lambda record: record["pretrained_cfg"].update(data))
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


@pytest.mark.parametrize(
    ("architecture", "data", "arguments"),
    [
        ("vit_tiny_patch16_224", {}, {"qkv_bias": False, "mlp_ratio": 1.5}),
        ("vit_small_patch16_224", {"crop_mode": "squash", "interpolation": "bilinear"}, {"num_classes": 0}),
        ("deit_tiny_patch16_224", {"crop_pct": 0.7}, {"img_size": (12, 24)}),
        ("deit_tiny_distilled_patch16_224", {"crop_pct": 0.8}, {}),
        ("deit3_small_patch16_224", {"input_size": [3, 24, 24]}, {}),
    ],
)
def test_random_models_equal_timm(tmp_path, picture, architecture, data, arguments):
    assert_equals_timm(tmp_path, save_timm(tmp_path, architecture, data, **arguments), picture, (8, 28))


def test_timms_names_give_timms_sizes(tmp_path):
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    loaded = set()
    for architecture in timm.list_models(["vit_*", "deit*"]):
        config = {"architecture": architecture, "pretrained_cfg": {"input_size": [3, 224, 224]}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        try:
            ours = pretrained_info(tmp_path).config
        except UsageError as error:
            assert architecture in str(error)
            continue
        loaded.add(architecture)
        with torch.device("meta"):
            peer = timm.create_model(architecture, weight_init="skip")
        block = peer.blocks[0]
        theirs = peer.embed_dim, len(peer.blocks), block.attn.num_heads, block.mlp.fc1.out_features, block.norm1.eps
        assert (ours.embed_dim, ours.depth, ours.num_heads, round(ours.mlp_ratio * ours.embed_dim), 1e-6) == theirs
    assert len(loaded) >= 36


@pytest.mark.parametrize(
    ("arguments", "message"), [({"global_pool": "avg"}, "global_pool"), ({"qk_norm": True}, "qk_norm")]
)
def test_other_timm_models_are_refused_by_name(tmp_path, arguments, message):
    save_timm(tmp_path, "vit_tiny_patch16_224", **arguments)
    with pytest.raises(UsageError, match=message):
        load_pretrained(tmp_path)


@needs_hub
@pytest.mark.parametrize(
    ("name", "patch"),
    [("google/vit-base-patch16-224", 16), ("facebook/dinov2-small", 14), ("facebook/dinov2-with-registers-small", 14)],
)
def test_published_models_equal_transformers(tmp_path, picture, name, patch):
    from huggingface_hub import hf_hub_download

    (tmp_path / "model.safetensors").symlink_to(hf_hub_download(name, "model.safetensors"))
    for file in ("config.json", "preprocessor_config.json"):
        shutil.copyfile(hf_hub_download(name, file), tmp_path / file)
    assert pretrained_info(name) == pretrained_info(tmp_path)
    assert_equals_transformers(tmp_path, picture, [(7 * patch, 19 * patch)], ["cayley"])


@needs_hub
@pytest.mark.parametrize(
    "name", ["timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", "timm/deit_tiny_patch16_224.fb_in1k"]
)
def test_published_models_equal_timm(picture, name):
    peer = pytest.importorskip("timm").create_model(f"hf-hub:{name}", pretrained=True, dynamic_img_size=True).eval()
    assert_equals_timm(name, peer, picture, (112, 304))


def test_dinov3_becomes_string_and_takes_no_other_encoding(tmp_path, picture):
    save_transformers(tmp_path, "DINOv3ViTModel", DINOV3, num_register_tokens=2)
    model, images = load_pretrained(tmp_path, "cayley"), np.random.default_rng(0).normal(size=(1, 8, 24, 3))
    gradient = jax.jit(jax.grad(lambda model: model.folded()(images)[0, 0]))(model)
    assert np.abs(gradient.blocks[0].token_mixer.positional.params["skew"]).max() > 1e-5
    np.testing.assert_allclose(call(model.rescaled(), images), call(model, images), atol=1e-6)
    for options in ({"encoding": "alibi"}, {"encoding": "cayley", "depth_channel": True}):
        with pytest.raises(UsageError, match="rotary encoding of its own"):
            load_pretrained(tmp_path, **options)


@pytest.mark.parametrize("model", ["DINOv3ViTModel", "Dinov2WithRegistersModel"])
def test_a_backbone_with_registers_is_tuned_evaluated_and_probed(tmp_path, model):
    from rpe_jax.cli import main

    save_transformers(tmp_path / "model", model, DINOV3 if "v3" in model else BIT, num_register_tokens=2)
    write_pictures(tmp_path / "pets", {"cat": 10, "dog": 10}, (20, 24))
    run = str(tmp_path / "run")
    tuning = ["--pretrained", str(tmp_path / "model"), "--encoding", "cayley", "--tune", "encoding", "--epochs", "2"]
    assert main(["train", "--data", str(tmp_path / "pets"), *tuning, "--batch-size", "4", "--out", run]) == 0
    assert main(["evaluate", run, "--resolution", "12x28"]) == 0
    assert main(["probe", run]) == 0
    assert main(["export", run, "--out", str(tmp_path / "pets.jax"), "--platforms", "cpu"]) == 0


def test_training_refuses_a_processor_that_it_would_not_follow(tmp_path):
    from rpe_jax.training import ExperimentConfig, run_experiment

    with_processor(tmp_path / "model", "Bit", {"do_resize": False, "crop_size": 6})
    write_pictures(tmp_path / "pets", {"cat": 10, "dog": 10}, (20, 24))
    config = ExperimentConfig(
        data=str(tmp_path / "pets"), pretrained=str(tmp_path / "model"), out=str(tmp_path / "run")
    )
    with pytest.raises(UsageError, match="do_resize=false"):
        run_experiment(config)


def box(height, width):
    return {"height": height, "width": width}


# Settings, and the words with which training refuses them, if it does.
FOLLOWED = [
    ("Bit", {"size": box(56, 56), "crop_size": box(56, 56)}, None),
    ("Bit", {"size": 61, "crop_size": 56}, None),
    ("Bit", {}, None),
    ("CLIP", {"do_normalize": False}, None),
    ("ViT", {"size": 40, "do_rescale": False, "image_mean": 100, "image_std": 50}, None),
    ("ViT", {"size": [40, 60], "rescale_factor": 0.01}, None),
    ("DINOv3ViT", {"resample": 3}, None),
    ("Bit", {"size": {"shortest_edge": 64}, "crop_size": box(56, 84)}, "not square"),
    ("Bit", {"size": {"shortest_edge": 56}, "do_center_crop": False}, "shortest_edge without a crop"),
    ("Bit", {"do_resize": False, "crop_size": 56}, "do_resize=false"),
    ("Bit", {"size": 41, "crop_size": 56}, "larger than"),
    ("Bit", {"resample": 1}, "lanczos"),
    ("DeiT", {}, "before a crop"),
    ("DINOv3ViT", {"size": box(41, 61), "do_center_crop": True, "crop_size": box(44, 56)}, "before a crop"),
]


def with_processor(folder, kind, settings):
    write_checkpoint(folder, "dinov2")
    file = {"image_processor_type": f"{kind}ImageProcessor"} | settings
    (folder / "preprocessor_config.json").write_text(json.dumps(file))
    return pretrained_info(folder)


@pytest.mark.parametrize(("kind", "settings", "obstacle"), FOLLOWED)
def test_a_processors_settings_are_followed(tmp_path, picture, kind, settings, obstacle):
    info = with_processor(tmp_path, kind, settings)
    for file in (picture, write_picture(tmp_path / "tall.jpg", 1100, 333)):
        expected = processed(tmp_path, file).permute(0, 2, 3, 1)
        np.testing.assert_allclose(info.preprocess([file]), expected, atol=1e-4, rtol=0)
    if obstacle is not None:
        with pytest.raises(UsageError, match=obstacle):
            require_trainable(info)
        return
    require_trainable(info)
    as_in_training = dataclasses.replace(info, _checkpoint=None).preprocess([picture])
    assert np.abs((as_in_training - info.preprocess([picture])) * info.std).mean() < 0.5  # grey levels


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("Bit", {"size": {"shortest_edge": 56, "longest_edge": 64}}, "longest_edge"),
        ("Bit", {"do_pad": True}, "do_pad"),
        ("ConvNext", {"crop_pct": 0.9}, "ConvNextImageProcessor"),
    ],
)
def test_other_settings_are_refused_by_name_and_the_weights_still_load(tmp_path, picture, kind, settings, message):
    info = with_processor(tmp_path, kind, settings)
    for use in (lambda: info.preprocess([picture]), lambda: require_trainable(info)):
        with pytest.raises(UsageError, match=message):
            use()
    assert load_pretrained(tmp_path).config.num_classes == 3


def test_pictures_that_end_at_different_sizes_cannot_share_a_batch(tmp_path, picture):
    info = with_processor(tmp_path, "Bit", {"size": 8, "do_center_crop": False})
    with pytest.raises(UsageError, match="different sizes"):
        info.preprocess([picture, write_picture(tmp_path / "b.png", 30, 30)])


def test_a_replaced_size_is_used(tmp_path, picture):
    info = dataclasses.replace(with_processor(tmp_path, "Bit", {}), size=(12, 20))
    assert info.preprocess([picture]).shape == (1, 12, 20, 3)
