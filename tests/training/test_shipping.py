"""From a pretrained checkpoint to an exported file."""

import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

from rpe_jax import UsageError, grid_positions
from rpe_jax.cli import main
from rpe_jax.data import Dataset
from rpe_jax.nn.conversion import weights_of
from rpe_jax.pretrained import load_pretrained
from rpe_jax.training import ExperimentConfig, evaluate_run, export_run, load_model, predict, run_experiment
from rpe_jax.training.options.resolution import make_plan
from tests.data.samples import clouds, write_pictures
from tests.nn.oracle import call
from tests.pretrained.checkpoints import write_checkpoint
from tests.training.runs import python, stopping_at

pytestmark = pytest.mark.usefixtures("quick_compile")
LABELS = np.arange(40) % 2
DATA = Dataset.from_arrays(np.random.default_rng(0).integers(0, 99, (40, 8, 8)) + 150 * LABELS[:, None, None], LABELS)


@pytest.fixture
def config(tmp_path):
    write_checkpoint(tmp_path / "dino", "dinov2")
    return lambda **options: ExperimentConfig(
        **{"pretrained": tmp_path / "dino", "out": tmp_path / "run", "batch_size": 4, "epochs": 2} | options
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tune", "encoding", "trained"),
    [("head", None, {"head"}), ("encoding", "cayley", {"head", "embedding", "positional"})],
)
def test_only_the_chosen_weights_are_trained_and_the_folder_stands_alone(config, tmp_path, tune, encoding, trained):
    start = weights_of(load_pretrained(tmp_path / "dino", encoding, num_classes=2))
    result = run_experiment(config(tune=tune, encoding=encoding), dataset=DATA)
    shutil.rmtree(tmp_path / "dino")
    for path, value in weights_of(load_model(tmp_path / "run")).items():
        assert np.array_equal(value, start[path]) != bool(trained & set(path)), path
    assert result["parameters"] == sum(value.size for value in start.values())
    assert evaluate_run(tmp_path / "run", dataset=DATA)["test_loss"] == result["test_loss"] < np.log(2)


@pytest.mark.slow
def test_a_faded_table_leaves_a_relative_model_which_exports(config, tmp_path, capfd):
    options = {"encoding": "cayley", "fade_table": 0.75, "learning_rate": 1e-3}
    whole = run_experiment(config(**options, out=tmp_path / "whole"), dataset=DATA)
    with stopping_at(2):
        run_experiment(config(**options), dataset=DATA)
    assert 0.4 < load_model(tmp_path / "run").table_weight[...] < 0.9
    assert run_experiment(config(**options), dataset=DATA)["test_loss"] == whole["test_loss"]
    assert evaluate_run(tmp_path / "run", dataset=DATA)["test_loss"] == pytest.approx(whole["test_loss"], rel=1e-4)

    # The checkpoint's preprocessing: to 8 pixels, the central 6, and its own mean and deviation.
    model = load_model(tmp_path / "run")
    images = np.float32((DATA.test.inputs[:, 1:7, 1:7].repeat(3, -1) / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.3, 0.4])
    logits = call(model, images)
    assert str(model.encoding) == "cayley"
    np.testing.assert_allclose(call(model, images, grid_positions(3, 3) + 50), logits, atol=1e-4)

    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "model.jax")]) == 0
    assert json.loads((tmp_path / "model.jax.json").read_text())["class_names"] == ["0", "1"]
    np.save(tmp_path / "images.npy", DATA.test.inputs)
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['rpe_jax', 'flax'])); import jax, numpy as np;"
        "model, x = jax.export.deserialize(bytearray(open(sys.argv[1], 'rb').read())), np.load(sys.argv[2]);"
        "print(np.vstack([model.call(x[:1]), model.call(x[1:])]).tolist())"
    )
    with python("-c", script, tmp_path / "model.jax", tmp_path / "images.npy", devices=None) as fresh:
        out, err = fresh.communicate(timeout=600)
    np.testing.assert_allclose(json.loads(out or pytest.fail(err)), logits, atol=1e-4)


@pytest.mark.slow
def test_a_picture_gets_one_answer_as_a_file_as_an_array_and_from_the_export(config, tmp_path, capfd):
    write_pictures(tmp_path / "pets", {"cat": 5, "dog": 5})
    run_experiment(config(data=tmp_path / "pets", tune="head", learning_rate=0.1))
    pixels = np.add.outer(np.arange(6), np.arange(6)).astype(np.uint8)[None, ..., None] * 20
    Image.fromarray(pixels[0, ..., 0]).save(tmp_path / "new.png")
    (file,), (array,) = (predict(tmp_path / "run", each) for each in (tmp_path / "new.png", pixels))
    assert array["probability"] == pytest.approx(file["probability"], abs=1e-6)
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "model.jax"), "--resolution", "6"]) == 0
    printed = capfd.readouterr().out
    record = json.loads((tmp_path / "model.jax.json").read_text())
    assert record["least_jax"] == jax.__version__
    assert (record["reading"]["kernel"], record["reading"]["crop"]) == ("bicubic", 0.75)
    assert all(text in printed for text in (f"JAX {jax.__version__} or newer", "bicubic", "75.0%"))
    logits = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes())).call(pixels)
    assert jax.nn.softmax(logits).max() == pytest.approx(file["probability"], abs=3e-3)


@pytest.mark.slow
def test_a_basis_that_cannot_fold_is_stored(tmp_path):
    points, labels = clouds(20)
    data = Dataset.from_arrays(None, labels, positions=points)
    sizes = {"embed_dim": 8, "num_heads": 1, "depth": 1, "optimizer": "adamw", "learning_rate": 0.1, "max_steps": 3}
    run_experiment(ExperimentConfig(architecture="linear", out=tmp_path / "run", **sizes), dataset=data)
    record = export_run(tmp_path / "run", tmp_path / "model.jax")
    assert [each["name"] for each in record["inputs"]] == ["features", "positions", "mask"]
    exported, test = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes())), data.test
    expected = call(
        load_model(tmp_path / "run"), np.float32((test.inputs - data.mean) / data.std), test.positions, mask=test.mask
    )
    np.testing.assert_allclose(exported.call(test.inputs, test.positions, test.mask), expected, atol=1e-4)
    assert "tensor<1x28xf32>" not in exported.mlir_module()  # the entries of S
    with pytest.raises(UsageError, match="run's own files"):
        export_run(tmp_path / "run", tmp_path / "run/config")


def test_depth_has_the_datas_own_scale(config):
    images = np.random.default_rng(0).uniform(0, [1, 1, 1, 5000], (40, 6, 6, 4))
    plan = make_plan(config(encoding="cayley", depth_channel=True), data := Dataset.from_arrays(images, LABELS))
    assert plan.preprocessing.mean == pytest.approx((0.4, 0.5, 0.6, data.mean[3]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 3}, "decides depth"),
        ({"preset": "reference"}, "its own defaults"),
        ({"tune": "head", "encoding": "cayley"}, "--tune encoding"),
        ({"fade_table": 0.5}, "takes its place"),
        ({"encoding": "cayley", "depth_channel": True}, "4 channels"),
        ({"pretrained": None, "tune": "head"}, "applies to a pretrained model"),
    ],
)
def test_what_cannot_take_effect_is_refused(config, options, message):
    with pytest.raises(UsageError, match=message):
        make_plan(config(**options), DATA)
