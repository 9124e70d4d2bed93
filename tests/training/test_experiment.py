import dataclasses
import json
import logging
import struct
import sys

import jax
import numpy as np
import pytest
import scipy.special
from flax import nnx
from PIL import Image

from rpe_jax._errors import UsageError
from rpe_jax.data import load_dataset
from rpe_jax.engine.batches import epoch_rows
from rpe_jax.engine.trainer import Trainer
from rpe_jax.tasks import METRICS
from rpe_jax.training import ExperimentConfig, load_model, run_experiment
from rpe_jax.training.options.presets import PRESETS
from rpe_jax.training.options.resolution import make_plan
from rpe_jax.training.run import experiment
from rpe_jax.training.run.building import build_model
from rpe_jax.training.run.folder import RunFolder
from rpe_jax.training.run.monitor import Monitor
from tests.data.files import write_cifar, write_mnist
from tests.nn import oracle
from tests.training.runs import STEPS, TEST_EXAMPLES, contents, edit_json, stopping_at


@pytest.mark.slow
def test_every_key_of_the_result(tiny):
    folder, model = RunFolder(tiny.finished), load_model(tiny.finished)
    result, weights = folder.result(), oracle.named(nnx.state(model, nnx.Param))
    preprocessing, scores = folder.config()["preprocessing"], {}
    for name in ("validation", "test"):
        split = getattr(tiny.dataset, name)
        images = (split.inputs - np.array(preprocessing["mean"])) / preprocessing["std"]
        logits = oracle.logits(weights, model.config, *oracle.patches(images, 4))
        losses = -scipy.special.log_softmax(logits, axis=1)[np.arange(len(split)), split.labels]
        scores[f"{name}_loss"] = pytest.approx(losses.mean(), abs=1e-5)
        scores[f"{name}_accuracy"] = (logits.argmax(axis=1) == split.labels).mean()
    np.testing.assert_allclose(oracle.call(model, images.astype(np.float32)), logits, atol=2e-5)
    for name in ("compile_seconds", "train_seconds", "inference_ms_per_batch"):
        assert result.pop(name) > 0
    for name in ("validation", "test"):
        metrics = result.pop(f"{name}_metrics")
        assert list(metrics) == ["accuracy", "balanced_accuracy", "auroc", "auprc", "loss"]
        assert metrics["accuracy"] == scores[f"{name}_accuracy"]
        assert metrics["loss"] == scores[f"{name}_loss"]
    commonest = np.bincount(tiny.dataset.train.labels).argmax()
    assert result.pop("baseline_metrics")["accuracy"] == (tiny.dataset.test.labels == commonest).mean()
    assert result == scores | {
        "format_version": 2,
        "task": "classification",
        "dataset": "mnist",
        "encoding": "cayley",
        "architecture": "vit",
        "preset": "default",
        "seed": 0,
        "parameters": sum(array.size for array in weights.values()),
        "epochs": 4,
        "steps": STEPS,
        "kept_step": STEPS,
        "logit_scale": 1.0,
        "linear_baseline": None,
        "batch_size": 10,
        "resumed_from_step": 0,
        "test_examples": TEST_EXAMPLES,
        "device": jax.devices()[0].device_kind,
        "devices": 1,
        "run": str(tiny.finished),
    }


def test_the_folder_records_a_run_that_learns(tiny):
    names = {path.name for path in tiny.finished.iterdir()} - {".lock", "evaluation.png"}  # if evaluated
    of_examples = {"seen.npy", "splits.csv", "predictions.csv", "jackknife.json"}
    assert names == {"config.json", "metrics.jsonl", "checkpoints", "curves.png", "result.json", *of_examples}
    rows = RunFolder(tiny.finished).metrics()
    assert [(row["format_version"], row["epoch"], row["step"]) for row in rows] == [(2, n, 9 * n) for n in (1, 2, 3, 4)]
    assert rows[-1]["train_loss"] < rows[0]["train_loss"] - 0.2
    with Image.open(tiny.finished / "curves.png") as picture:
        assert len(picture.convert("RGB").getcolors(1 << 24)) > 50


def test_a_finished_run_is_only_read_wherever_it_has_moved(tiny, tmp_path, monkeypatch):
    run = tiny.copy("finished", tmp_path)
    before = contents(run)
    monkeypatch.delattr(experiment, "Loop")
    monkeypatch.delattr(RunFolder, "locked")
    # The same options, spelt in another way.
    for changes in ({}, {"encoding": "cayley(scope=head)", "architecture": "vit", "devices": 2}):
        assert tiny.train(run, **changes) == RunFolder(tiny.finished).result() | {"run": str(run)}
    assert contents(run) == before


@pytest.mark.parametrize("state", ["stopped", "finished"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed is 0 there, and 1 here"),
        ({"encoding": "rope"}, "encoding is 'cayley' there, and 'rope' here"),
        ({"epochs": 5}, "epochs is 4 there, and 5 here"),
        ({"learning_rate": 0.5}, "learning_rate is 0.02 there, and 0.5 here"),
        ({"validation_fraction": 0.2}, "validation_fraction is 0.1 there, and 0.2 here"),
    ],
)
def test_another_configuration_is_refused_by_name(state, changes, message, tiny):
    run = getattr(tiny, state)
    before = contents(run)
    with pytest.raises(UsageError, match=message):
        tiny.train(run, **changes)
    assert contents(run) == before


def test_other_data_under_the_same_name_is_refused(tiny, tmp_path):
    write_mnist(tmp_path / "mnist", train=100, test=TEST_EXAMPLES, size=(8, 12), seed=1)
    with pytest.raises(UsageError, match="fingerprint"):
        tiny.train(tiny.stopped, data_dir=tmp_path)


@pytest.mark.slow
def test_a_changed_preset_or_a_new_option_does_not_change_a_stored_run(tiny, tmp_path, monkeypatch):
    run, preset = tiny.copy("stopped", tmp_path), PRESETS["default"]
    edit_json(run / "config.json", lambda record: record["requested"].pop("skip_test"))
    changed = preset._replace(options=lambda *data: preset.options(*data) | {"positions": "raster"})
    monkeypatch.setitem(PRESETS, "default", changed)
    assert make_plan(tiny.config(run), tiny.dataset).model.positions == "raster"
    tiny.train(run)
    tiny.assert_same_end(run)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record.update(format_version=3), "Upgrade rpe_jax"),
        (lambda record: record.update(mixup=0.2), "mixup.* does not know"),
        (lambda record: record["model"].update(registers_=4), "registers_.* does not know"),
        (lambda record: record.pop("dataset"), "option missing"),
        (lambda record: record.update(model=[]), "option missing"),
        (lambda record: record["model"].update(encoding=3), "option missing"),
        (lambda record: record["model"].update(mlp_ratio=3), "does not fit the model"),
        (lambda record: record.clear(), "config.json cannot be read .*no format_version"),
    ],
)
def test_an_edited_config_is_explained(change, message, tiny, tmp_path):
    run = tiny.copy("stopped", tmp_path)
    edit_json(run / "config.json", change)
    before = contents(run)
    for attempt in (load_model, tiny.train):
        with pytest.raises(UsageError, match=message):
            attempt(run)
    assert contents(run) == before


def test_a_module_that_only_the_runs_label_names_is_not_imported(tiny, tmp_path, monkeypatch):
    run = tiny.copy("finished", tmp_path)
    (tmp_path / "planted.py").write_text("")
    monkeypatch.chdir(tmp_path)
    edit_json(run / "config.json", lambda record: record.update(encoding="planted:Encoding"))
    load_model(run, encoding="cayley")
    for other in ("rope", "planted:Encoding"):
        with pytest.raises(UsageError, match="Leave the encoding out"):
            load_model(run, encoding=other)
    assert "planted" not in sys.modules


def test_the_default_folder_follows_the_options(tiny):
    def folder(**changes):
        config = tiny.config(None, **changes)
        return experiment.default_folder(make_plan(config, tiny.dataset), config)

    assert folder() == folder(devices=2)
    assert len({folder(), folder(seed=1), folder(learning_rate=0.1)}) == 3
    assert folder(encoding="sparse-cayley(fraction=0.5)").name.startswith("mnist-sparse-cayley-fraction-0.5-seed0-")


def test_batches_follow_the_seed_and_the_epoch_alone(tiny, tmp_path, monkeypatch):
    def first_batches(**changes):
        def record(self, rows, *_):
            raise KeyboardInterrupt(rows.tolist())

        monkeypatch.setattr(Trainer, "compiled", lambda *_: None)
        monkeypatch.setattr(Trainer, "run", record)
        with pytest.raises(KeyboardInterrupt) as stop:
            tiny.train(tmp_path / str(changes), **changes)
        return stop.value.args[0]

    rows = first_batches()
    assert sorted(np.ravel(rows)) == list(range(90))
    assert first_batches(encoding="rope") == rows != first_batches(seed=1)
    assert epoch_rows(90, 10, seed=0, epoch=0).tolist() == rows != epoch_rows(90, 10, seed=0, epoch=1).tolist()


@pytest.mark.parametrize(("name", "width", "patch", "epochs"), [("mnist", 128, 7, 2), ("cifar10", 192, 4, 1)])
def test_the_reference_preset_is_the_studys(name, width, patch, epochs, tmp_path):
    {"mnist": write_mnist, "cifar10": write_cifar}[name](tmp_path / name)
    plan = make_plan(ExperimentConfig(preset="reference", encoding="cayley"), load_dataset(name, data_dir=tmp_path))
    model, encoding = plan.model, plan.model.encoding
    assert (model.embed_dim, model.depth, model.num_heads, model.mlp_ratio) == (width, 4, 4, 4)
    assert (model.patch_size, model.pool, model.positions, model.share_encoding) == (patch, "class", "raster", True)
    assert (encoding.learned, encoding.base, encoding.scope) == (True, 10_000, "model")
    assert (plan.epochs, plan.batch_size, plan.label_smoothing, model.dropout) == (epochs, 128, 0, 0)
    assert dataclasses.astuple(plan.optimization)[:6] == ("adamw", 3e-4, "constant", 0, 0.01, 0)
    assert plan.augmentation == type(plan.augmentation)()


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_the_best_preset_resizes_other_images_and_trains_its_stem(tiny, tmp_path):
    brief = {"embed_dim": 16, "depth": 1, "batch_size": 10, "max_steps": 1, "weight_decay": 0}
    config = ExperimentConfig(preset="best", data="mnist", data_dir=tiny.data_dir, out=tmp_path, **brief)
    result, model = run_experiment(config), load_model(tmp_path)
    assert (model.config.image_shape, model.config.stem) == ((32, 32), "pooling")
    assert np.isfinite(result["test_loss"])
    start = oracle.named(nnx.state(build_model(make_plan(config, tiny.dataset)).stem, nnx.Param))
    end = oracle.named(nnx.state(model.stem, nnx.Param))
    assert [name for name in start if np.array_equal(start[name], end[name])] == []


@pytest.mark.parametrize(("resolution", "patch_size"), [(None, 8), (28, 4), ("32x36", 4)])
def test_the_best_preset_takes_any_sides_that_four_divides(tiny, resolution, patch_size):
    config = ExperimentConfig(preset="best", resolution=resolution, batch_size=10)
    assert make_plan(config, tiny.dataset).model.patch_size == patch_size


def test_the_best_preset_leaves_the_mixed_architecture_both_its_mixers(tiny):
    config = ExperimentConfig(preset="best", architecture="mixed", batch_size=10)
    assert make_plan(config, tiny.dataset).model.token_mixer == ("fourier", "mamba")


@pytest.mark.slow
def test_tensorboard_gets_every_step_once_across_a_resume(tiny, tmp_path):
    protocol = pytest.importorskip("tensorboardX.proto.event_pb2")
    tiny.finished  # noqa: B018
    with stopping_at(30):
        tiny.train(tmp_path, tensorboard=True)
    resumed = tiny.train(tmp_path, tensorboard=True)["resumed_from_step"]
    content, events = b"".join(path.read_bytes() for path in sorted(tmp_path.glob("tensorboard/*tfevents*"))), []
    while content:
        (size,) = struct.unpack_from("Q", content)
        events.append(protocol.Event.FromString(content[12 : 12 + size]))
        content = content[16 + size :]
    losses = [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == "train/loss"]
    curve = [point for row in RunFolder(tmp_path).metrics() for point in row["loss_curve"]]
    np.testing.assert_allclose(losses, curve, atol=1e-5)
    assert [event.step for event in events if event.HasField("session_log")] == [1, resumed + 1]


def test_a_tensorboard_log_that_cannot_be_written_is_reported_once(tmp_path, caplog):
    pytest.importorskip("tensorboardX")
    (tmp_path / "file").touch()
    with Monitor(0, 100, METRICS["accuracy"], bar=False, tensorboard=tmp_path / "file") as monitor:
        for step in range(100):
            monitor.stepped(step, 1.0)
    assert caplog.text.count("is incomplete") == 1


def test_a_terminal_gets_a_bar_and_a_log_gets_lines(monkeypatch, capsys, caplog):
    caplog.set_level(logging.INFO, "rpe_jax")
    with Monitor(0, 40, METRICS["accuracy"], bar=True, tensorboard=None) as monitor:
        monitor.start = monitor.last_line = monitor.start - 60
        monitor.stepped(10, 1.5)
    assert "step 10 of 40: loss 1.500, about 0:03:0" in caplog.text
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    with Monitor(0, 40, METRICS["accuracy"], bar=True, tensorboard=None) as monitor:
        monitor.stepped(10, 1.5)
    output, errors = capsys.readouterr()
    assert output == ""
    assert all(text in errors for text in ("loss 1.500", "10/40", "left"))


@pytest.mark.slow
@pytest.mark.full_data
def test_a_few_hundred_steps_learn_the_real_digits(full_data_dir, tmp_path):
    options = {"embed_dim": 32, "num_heads": 2, "depth": 2, "patch_size": 7, "batch_size": 64, "max_steps": 400}
    result = run_experiment(ExperimentConfig(data="mnist", data_dir=full_data_dir, out=tmp_path, **options))
    assert (result["steps"], result["test_examples"]) == (400, 10_000)
    assert result["test_accuracy"] > 0.7
    assert json.loads((tmp_path / "result.json").read_text()) == result
