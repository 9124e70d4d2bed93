import itertools
import json
import os
import runpy
import shutil
import sys

import numpy as np
import pytest

import rpe_jax
from rpe_jax.cli import main, train
from rpe_jax.data import load_dataset
from rpe_jax.data.builtin import download
from rpe_jax.encodings.names import encoding_names
from rpe_jax.engine.batches import epoch_rows
from rpe_jax.engine.devices import make_mesh
from rpe_jax.tasks import METRICS
from rpe_jax.training import load_model
from rpe_jax.training.run.building import build_evaluator, build_model
from rpe_jax.training.run.checkpoints import load_checkpoint
from rpe_jax.training.run.folder import RunFolder
from rpe_jax.training.stored.opening import open_run
from tests.training.runs import contents

pytestmark = pytest.mark.usefixtures("quick_compile")
PLAIN = {"dropout": 0, "crop_padding": 0, "flip": False, "clip_norm": 0, "warmup": 0, "schedule": "constant"}
BRIEF = PLAIN | {"max_steps": 2, "num_heads": 1, "pool": "mean"}

MY_MODULE = """
import dataclasses, jax, rpe_jax

@dataclasses.dataclass(frozen=True, kw_only=True)
class MyEncoding(rpe_jax.Encoding):
    fails: bool = False

    def init_embedding(self, key, dims):
        return {"slope": jax.numpy.ones((dims.coords, dims.width))}

    def embed(self, params, tokens, positions):
        if self.fails:
            raise NotImplementedError
        return tokens + (rpe_jax.as_positions(positions).values @ params["slope"])[None]
"""


@pytest.fixture(autouse=True)
def titles(monkeypatch, tmp_path):
    """Work in an empty folder, and note each picture's title instead of drawing it."""
    monkeypatch.chdir(tmp_path)
    drawn = []
    monkeypatch.setattr(
        "rpe_jax.training.run.results.draw_curves", lambda rows, title, metric, **_: drawn.append(title)
    )
    return drawn


def printed(command, capfd):
    status = main([*command, "--json"])
    output, errors = capfd.readouterr()
    assert status == 0, errors
    return json.loads(output)


def chains():
    """Every name, an input encoding, a rotation and a bias at a time, since each run costs a compilation."""
    names = {hook: [] for hook in ("embed", "rotate", "bias")}
    for name in encoding_names():
        names[max(rpe_jax.encoding(name).hooks, default="embed")].append(name)
    # Tests below train none and rope.
    columns = ([name for name in column if name not in ("none", "rope")] for column in names.values())
    return ["+".join(filter(None, row)) for row in itertools.zip_longest(*columns)]


@pytest.mark.slow
@pytest.mark.parametrize("spec", [*chains(), "sinusoidal+learned+rope+alibi"])
def test_every_encoding_trains(spec, tiny, tmp_path, capfd):
    result = printed(tiny.command("run", encoding=spec, **BRIEF), capfd)
    assert result == RunFolder("run").result()
    assert (result["encoding"], result["steps"]) == (spec, 2)
    assert 1 < result["test_loss"] < 4
    saved = load_checkpoint(tmp_path / "run/checkpoints", 2)
    for name in saved.params:
        if "positional" in name or name.startswith("embedding"):
            assert any(np.any(array) for key, array in saved.optimizer.items() if key.endswith(name)), name


@pytest.mark.slow
def test_a_list_of_mixers_trains_opens_and_is_probed(tiny, capfd):
    command = tiny.command("run", **BRIEF | {"depth": None, "encoding": "rope", "stem": "conv"})
    command += ["--token-mixer", "fnet", "linear(feature_map=softmax)", "--channel-mixer", "none"]
    result = printed(command, capfd)
    assert printed(command, capfd) == result
    assert load_model("run").config.token_mixer == ("fnet", "linear(feature_map=softmax)")
    probed = printed(["probe", "run", f"--data-dir={tiny.data_dir}", "--no-pictures", "--resolutions"], capfd)
    assert probed["accuracy"] == probed["translated_accuracy"] == result["test_accuracy"]
    assert "without attention weights" in probed["skipped"]["attention distance"]


@pytest.mark.slow
def test_position_augmentation_changes_training_and_validation_can_be_left_out(tiny, capfd):
    options = BRIEF | {"encoding": "rope", "validation_fraction": 0, "max_steps": 1, "label_smoothing": 0}
    moved = {"position_shift": 1, "position_jitter": 2, "position_rescale": 2}
    result = printed([*tiny.command("run", **options, **moved), "--skip-test"], capfd)
    assert result["test_accuracy"] is result["validation_accuracy"] is None
    run = open_run("run")
    data = load_dataset("mnist", data_dir=tiny.data_dir, validation_fraction=0)
    first = data.train.take(epoch_rows(len(data.train), 10, seed=0, epoch=0)[0])
    evaluator = build_evaluator(run.plan, build_model(run.plan), make_mesh())
    plain = METRICS["loss"].compute(evaluator.outcomes(first, run.plan.task))
    assert 1e-5 < abs(run.folder.metrics()[0]["train_loss"] - plain) < 0.1


@pytest.mark.slow
def test_your_own_encoding_trains_and_is_imported_only_when_named(tiny, tmp_path, capfd, request):
    (tmp_path / "my_module.py").write_text(MY_MODULE)
    request.addfinalizer(lambda: sys.modules.pop("my_module", None))
    spec = "my_module:MyEncoding"
    with pytest.raises(NotImplementedError):  # the user needs the traceback of their own code, and the folder again
        main(tiny.command("run", encoding=f"{spec}(fails=true)", **BRIEF))
    result = printed(tiny.command("run", encoding=spec, **BRIEF), capfd)
    del sys.modules["my_module"]
    evaluate = ["evaluate", "run", f"--data-dir={tiny.data_dir}"]
    for command, message in (evaluate, f"--encoding {spec}"), (tiny.command("run", **BRIEF), f"{spec!r} there"):
        assert main(command) == 2
        assert message in capfd.readouterr().err
    with pytest.raises(ValueError, match="never cause an import"):
        load_model("run")
    assert "my_module" not in sys.modules
    assert printed([*evaluate, "--encoding", spec], capfd)["test_loss"] == result["test_loss"]


@pytest.mark.slow
def test_the_fallback_is_named_everywhere_and_never_replaces_a_choice(tiny, tmp_path, monkeypatch, capfd, titles):
    def offline(*_):
        raise download.DownloadError("There is no network.")

    monkeypatch.setattr(download, "_probe", offline)
    options = BRIEF | {"data_dir": None, "patch_size": 14, "encoding": "none", "batch_size": 500}
    assert main(tiny.command(None, **options)) == 2
    assert contents(tmp_path) == {}
    capfd.readouterr()

    assert main(tiny.command(None, **options, data=None)) == 0
    output, errors = capfd.readouterr()
    (run,) = (tmp_path / "runs").iterdir()
    assert errors.startswith("warning: Using mnist-5k")
    assert output.startswith("none on mnist-5k")
    assert all(words in output for words in ("Test accuracy", "of 1,000 examples", "Training time", "Inference time"))
    assert run.name.startswith("mnist-5k-")
    assert titles == ["none on mnist-5k, seed 0"]
    assert RunFolder(run).config()["dataset"]["name"] == printed(["evaluate", str(run)], capfd)["dataset"] == "mnist-5k"
    # The run keeps its data when the full set turns up.
    assert (
        printed(tiny.command(run, **options | {"data_dir": tiny.data_dir}, data=None), capfd)["dataset"] == "mnist-5k"
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"embed_dim": 10}, "head width 5 is odd"),
        ({"num_heads": 3}, "must divide"),
        ({"encoding": "sparse-cayley(fraction=1.5)"}, "1.5"),
        ({"encoding": "caley"}, "Did you mean 'cayley'"),
        ({"encoding": "absent:Encoding"}, "no module 'absent'"),
        ({"data": "minst"}, "Did you mean 'mnist'"),
        ({"preset": "refrence"}, "Did you mean 'reference'"),
        ({"architecture": "vitt"}, "Did you mean 'vit'"),
        ({"architecture": "mamba", "encoding": "rope"}, "Choose from: none, learned"),
        ({"architecture": "fnet", "encoding": None, "share_encoding": True}, "learned acts in no layer"),
        ({"token_mixer": "mamab"}, "Did you mean 'mamba'"),
        ({"patch_size": 5}, "does not divide a 8 x 12"),
        ({"epochs": 0}, "epochs must be above 0"),
        ({"seed": -1}, "seed must be"),
        ({"learning_rate": "nan"}, "finite"),
        ({"warmup": 100}, "share of the steps"),
        ({"label_smoothing": 1}, "below 1"),
        ({"crop_padding": 8}, "shorter side"),
        ({"mixup": -1}, "mixup must be at least 0"),
        ({"random_erasing": 25}, "from 0 to 1"),
        ({"mixup": 1, "mix_probability": 0}, "nothing is mixed"),
        ({"mix_probability": 0.5}, "applies to mixup and cutmix"),
        ({"encoding": "none", "position_shift": 1}, "never reads the positions"),
        ({"encoding": "learned", "share_encoding": True}, "acts in no layer"),
        ({"encoding": "alibi", "rotary_defaults": "base=100"}, "has no rotation"),
        ({"data": "notes"}, "has no images. Most of its files have no ending"),
        ({"data_dir": "nowhere"}, "does not exist"),
        ({"num_processes": 2}, "go together"),
        ({"data_dir": "cut"}, "train-images"),
        ({"out": "notes/text"}, "is a file"),
        ({"out": "notes/text/run"}, "Cannot write in"),
        ({"out": "notes"}, "not a run"),
        ({"out": "x" * 300}, "too long"),
    ],
    ids=lambda value: str(value)[:40] if isinstance(value, dict) else "",
)
def test_bad_input_gets_one_message_and_leaves_nothing(changes, message, tiny, tmp_path, capfd):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/text").write_text("mine")
    os.truncate(shutil.copytree(tiny.data_dir, tmp_path / "cut") / "mnist/train-images-idx3-ubyte.gz", 500)
    before = contents(tmp_path)
    assert main([*tiny.command(**{"out": "new/run"} | changes), "--json"]) == 2
    output, errors = capfd.readouterr()
    assert output == ""
    assert errors.startswith("error: ")
    assert errors.count("\n") == 1
    assert message in errors
    assert contents(tmp_path) == before


def test_a_folder_may_start_with_a_tilde():
    assert RunFolder("~no such user/run").config() is None


def test_running_out_of_memory_is_explained(tiny, monkeypatch, capfd):
    monkeypatch.setattr(train, "run_experiment", lambda _: rpe_jax.grid_positions(2**24, 2**24))
    assert main(tiny.command("run")) == 1
    assert capfd.readouterr().err.startswith("error: Out of memory")


@pytest.mark.parametrize(("name", "data"), [("mnist", None), ("cifar10", "cifar10")])
def test_the_experiments_take_trains_flags(name, data, monkeypatch, capfd):
    monkeypatch.setattr(train, "run_experiment", lambda config: [config.data, config.encoding])
    monkeypatch.setattr(sys, "argv", [name, "--encoding", "rope", "--json"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(f"experiments.{name}", run_name="__main__")
    assert json.loads(capfd.readouterr().out) == [data, "rope"]
