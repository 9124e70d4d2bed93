import dataclasses
import http.server
import importlib.util
import json
import os
import threading

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from rpe_jax import UsageError
from rpe_jax.data import load_dataset
from rpe_jax.nn import ModelConfig
from rpe_jax.pretrained import load_pretrained, pretrained_info
from rpe_jax.training import ExperimentConfig
from rpe_jax.training.options.resolution import make_plan
from tests.data.images.test_depths import write_scans
from tests.data.samples import write_pictures
from tests.functional.oracles import normal
from tests.nn.oracle import call
from tests.pretrained.checkpoints import forward, write_checkpoint
from tests.training.runs import edit_json

pytestmark = pytest.mark.usefixtures("quick_compile")
IMAGES, DEPTH = normal(0, (2, 6, 6, 3), (2, 6, 6, 1))


@pytest.mark.parametrize(
    ("kind", "head", "dtype"),
    [("vit", True, np.float32), ("dinov2", True, ml_dtypes.bfloat16), ("dinov2", False, np.float16)],
)
def test_a_checkpoint_equals_its_forward_pass(tmp_path, kind, head, dtype):
    tokens, outputs = forward(write_checkpoint(tmp_path, kind, head=head, dtype=dtype), kind, IMAGES)
    model = load_pretrained(tmp_path, dropout=0.5)
    np.testing.assert_allclose(call(model, IMAGES), outputs, atol=1e-5)
    np.testing.assert_allclose(jax.jit(lambda model: model.features(IMAGES))(model), tokens, atol=1e-5)
    assert pretrained_info(tmp_path).class_names == (("a", "b", "c") if head else ())


@pytest.mark.slow
def test_an_encoding_and_depth_are_added_without_a_change_and_can_learn(tmp_path):
    _, logits = forward(write_checkpoint(tmp_path, "vit"), "vit", IMAGES)
    model = load_pretrained(tmp_path, "cayley+alibi", depth_channel=True)
    images = np.concatenate([IMAGES, DEPTH], axis=-1)
    np.testing.assert_allclose(call(model, images), logits, atol=1e-5)
    gradient = jax.jit(jax.grad(lambda model: model.folded()(images).sum()))(model)
    assert all(abs(block.token_mixer.positional.gate[...]) > 1e-5 for block in gradient.blocks)


def test_all_faults_of_the_weights_are_in_one_error(tmp_path):
    write_checkpoint(tmp_path, "vit")
    tensors = load_file(tmp_path / "model.safetensors")
    shards = {"a.safetensors": dict(list(tensors.items())[:9]), "b.safetensors": dict(list(tensors.items())[9:])}
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UsageError, match=r"no model\.safetensors"):
        load_pretrained(tmp_path)
    for file, shard in shards.items():
        shard = {k: v for k, v in shard.items() if not k.startswith("vit.layernorm")}
        save_file(shard | {"extra": np.ones(1), "classifier.bias": np.ones(4)}, tmp_path / file)
    index = {"weight_map": {key: file for file, shard in shards.items() for key in shard}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    faults = (
        r"Missing \(2\): layernorm.weight; layernorm.bias\nSurplus \(1\): extra\n.*classifier.bias is \[4\], not \[3\]"
    )
    with pytest.raises(UsageError, match=faults):
        load_pretrained(tmp_path)
    os.truncate(tmp_path / "a.safetensors", 20)
    with pytest.raises(UsageError, match=r"a\.safetensors cannot be read"):
        load_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({"model_type": "resnet"}, {}, "model type 'resnet'"),
        ({"hidden_act": "relu"}, {}, "relu MLPs"),
        ({"patch_size": [2, 3]}, {}, "square patches"),
        ({"hidden_size": None}, {}, "missing or of the wrong kind"),
        ({}, {"encoding": "sinusoidal"}, "would change the outputs"),
        ({}, {"encoding": "rope+shaw"}, "cannot switch"),
        ({}, {"encoding": "rope(attention_scale=1)"}, "cannot switch"),
        ({}, {"encoding": "rope(coordinates=unit-grid)"}, "cannot switch"),
        ({}, {"depth_channel": True}, "needs a rotation"),
        ({}, {"classes": 3}, "Did you mean 'num_classes'"),
    ],
)
def test_what_cannot_load_is_refused(tmp_path, change, arguments, message):
    write_checkpoint(tmp_path, "dinov2")
    edit_json(tmp_path / "config.json", lambda record: record.update(change))
    with pytest.raises(UsageError, match=message):
        load_pretrained(tmp_path, **arguments)


def test_an_unknown_model_no_network_and_a_missing_extra(tmp_path, monkeypatch):
    from huggingface_hub import constants

    class Absent(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Absent) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        with pytest.raises(UsageError, match="no such model"):
            load_pretrained("nobody/nothing")
        server.shutdown()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UsageError, match="cannot be reached"):
        load_pretrained("nobody/nothing")
    with pytest.raises(UsageError, match="no folder"):
        load_pretrained(tmp_path / "absent")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"pip install '\.\[hub\]'"):
        load_pretrained("nobody/nothing")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"register_tokens": -1}, "at least 0"),
        ({"register_tokens": 2, "pool": "mean"}, "needs pool='class'"),
        ({"register_beside_class": True}, "needs register_tokens"),
    ],
)
def test_registers_need_a_class_token(options, message):
    with pytest.raises(UsageError, match=message):
        ModelConfig(**options)


def test_a_checkpoint_without_its_processor_loads_but_prepares_no_pictures(tmp_path):
    write_checkpoint(folder := tmp_path / "vit", "vit")
    (folder / "preprocessor_config.json").unlink()
    load_pretrained(folder)
    data = load_dataset(write_pictures(tmp_path / "pets", {"cat": 6, "dog": 6}), resolution=6)
    config = ExperimentConfig(pretrained=str(folder))
    with pytest.raises(UsageError, match=r"no preprocessor_config\.json"):
        pretrained_info(folder).preprocess([tmp_path / "pets/cat/000.png"])
    with pytest.raises(UsageError, match=r"no preprocessor_config\.json"):
        make_plan(config, data)
    earlier = dataclasses.replace(data, reading=dataclasses.replace(data.reading, revision=1))
    assert make_plan(config, earlier).preprocessing.mean == (127.5,) * 3


def test_the_training_range_of_scans_stands_for_black_to_white(tmp_path):
    write_checkpoint(folder := tmp_path / "vit", "vit")
    write_scans(tmp_path / "scans")
    data = load_dataset(tmp_path / "scans", resolution=6)
    preprocessing = make_plan(ExperimentConfig(pretrained=str(folder)), data).preprocessing
    ends = np.array([[data.train.inputs.min()], [data.train.inputs.max()]])
    info = pretrained_info(folder)
    np.testing.assert_allclose(preprocessing.normalised(ends), (np.array([[0], [255]]) - info.mean) / info.std, 1e-5)
    with pytest.raises(UsageError, match="nearly black"):
        info.preprocess([tmp_path / "scans/test/a/0.png"])
