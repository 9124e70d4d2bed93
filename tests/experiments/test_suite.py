"""The suite treats its variants alike, resumes, and is what the manual shows."""

import json
import shutil

import jax
import numpy as np
import pytest

import rpe_jax
from experiments.suite import running, summary
from experiments.suite.studies import ROTARY, STUDIES
from rpe_jax.cli.entry import run_command
from rpe_jax.encodings import resolve_encoding
from rpe_jax.study import Variant
from rpe_jax.training import evaluate_run
from tests.data.files import write_cifar, write_mnist
from tests.manual_files import ROOT

COORDINATES = {"mnist": 2, "cifar10": 2, "linear": 2, "shakespeare": 1, "qm9": 3, "physionet": 1, "osuleaf": 1}
TINY = {"embed_dim": 8, "num_heads": 1, "depth": 1, "batch_size": 8, "optimizer": "adamw"}


@pytest.mark.parametrize("name", COORDINATES)
def test_a_studys_rotations_start_as_the_same_function(name):
    study = STUDIES[name]
    dims = rpe_jax.Dims(num_heads=2, head_dim=16, coords=COORDINATES[name])
    rng = np.random.default_rng(0)
    q = rng.normal(size=(5, 2, 16)).astype(np.float32)
    positions = rng.uniform(0, 20, (5, dims.coords)).astype(np.float32)

    def at_the_start(spec):
        enc = resolve_encoding(spec, study.training.get("rotary_defaults", ""))
        return jax.jit(lambda key: enc.rotate(enc.init_attention(key, dims), q, positions))(jax.random.key(0))

    first, *others = (at_the_start(variant.encoding) for variant in study.variants if variant.encoding in ROTARY)
    assert others
    for other in others:
        np.testing.assert_allclose(other, first, atol=1e-5)


def made_up(mean, margin, difference=0.0, verdict="baseline", **more):
    intervals = {
        "interval": [mean - margin, mean + margin],
        "difference_interval": [difference - 0.01, difference + 0.01],
    }
    return {"mean": mean, "difference": difference, "verdict": verdict, **intervals, **more}


def cells(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def test_a_table_shows_half_of_each_interval_and_marks_the_verdicts():
    variants = {"rope-mixed": made_up(0.7, 0.02), "cayley": made_up(0.65, 0.03, -0.05, "worse")}
    record = {"metric": "accuracy", "constant": 0.1, "variants": variants, "transfers": {}}
    assert cells(summary.study_table("linear", record)) == [
        ["rope-mixed", "70.0 ± 2.0", "baseline"],
        ["cayley", "65.0 ± 3.0", "\N{MINUS SIGN}5.0 ± 1.0 ▼"],
        ["Constant", "10.0", ""],
    ]


def test_the_published_parameters_are_the_encodings_own():
    depth, heads, head_dim = 4, 4, 16
    frequencies = heads * head_dim
    entries = head_dim * (head_dim - 1) // 2
    rows = {row[0]: row[-1] for row in cells(summary.all_tables(summary.PUBLISHED)[0])}
    assert rows["`rope`"] == rows["`none`"] == "0"
    assert rows["`rope-mixed`"] == f"{depth * frequencies:,}"
    assert rows["`cayley`"] == f"{depth * (frequencies + heads * entries):,}"
    assert rows["`sparse-cayley(fraction=0.5)`"] == f"{depth * (frequencies + heads * entries // 2):,}"


def test_the_plot_shows_each_fractions_accuracy():
    record = summary.read_records(summary.PUBLISHED)["cifar10"]
    line = summary.sparsity_plot({"cifar10": record}).axes[0].lines[0]
    assert list(line.get_xdata()) == [0, 0.05, 0.2, 0.5, 1]
    assert line.get_ydata()[2] == pytest.approx(
        100 * np.mean(record["variants"]["sparse-cayley(fraction=0.2)"]["scores"])
    )


def test_mistakes_are_named(tmp_path, capsys):
    assert run_command("summary", summary.Arguments, summary.run, [str(tmp_path)]) == 2
    assert "has no results" in capsys.readouterr().err
    shutil.copy(summary.PUBLISHED / "qm9.json", tmp_path)
    assert run_command("summary", summary.Arguments, summary.run, [str(tmp_path), "--figure", "plot.png"]) == 2
    assert "needs the study mnist or cifar10" in capsys.readouterr().err
    shutil.copy(summary.PUBLISHED / "qm9.json", tmp_path / "osuleaf.json")
    assert run_command("summary", summary.Arguments, summary.run, [str(tmp_path)]) == 2
    assert "has other variants" in capsys.readouterr().err
    assert run_command("suite", running.Arguments, running.run, ["cifar"]) == 2
    assert "Did you mean 'cifar10'" in capsys.readouterr().err


def flags_for(name, tmp_path, seeds):
    folders = ["--data-dir", str(tmp_path / "data"), "--out", str(tmp_path / "out")]
    return [name, *folders, "--seeds", str(seeds), "--max-steps", "2", "--workers", "1"]


@pytest.mark.slow
def test_one_data_set_of_the_readmes_table_runs_alone_with_its_times(tmp_path, monkeypatch, capsys):
    write_mnist(tmp_path / "data/mnist", train=100, size=(8, 8))
    study = STUDIES["mnist"]
    monkeypatch.setitem(STUDIES, "mnist", study._replace(variants=study.variants[:2], training=TINY))
    assert run_command("suite", running.Arguments, running.run, flags_for("mnist", tmp_path, 1)) == 0
    rope, mixed, _ = cells(capsys.readouterr().out)
    assert (rope[0], rope[-1], mixed[0], mixed[-1]) == ("`rope`", "0", "`rope-mixed`", "8")
    record = json.loads((tmp_path / "out/mnist.json").read_text())
    assert record["variants"]["rope-mixed"]["verdict"] == "baseline"
    assert all(variant["train_seconds"] > 0 for variant in record["variants"].values())


@pytest.mark.slow
def test_runs_are_scored_in_another_condition_and_a_second_start_repeats_nothing(tmp_path, monkeypatch, capsys):
    write_cifar(tmp_path / "data/cifar10")
    larger = {"resolution": (48, 48), "coordinates": "rescaled"}
    variants = [Variant("none", label="none"), Variant("rope", label="rope")]
    tiny = STUDIES["linear"]._replace(variants=variants, baseline="rope", training=TINY, transfers={"Larger": larger})
    monkeypatch.setitem(STUDIES, "linear", tiny)
    flags = flags_for("linear", tmp_path, 2)
    assert run_command("suite", running.Arguments, running.run, flags) == 0
    table = capsys.readouterr().out
    assert "| Larger |" in table
    found = json.loads((tmp_path / "out/linear.json").read_text())["transfers"]["Larger"]["none"]
    runs = sorted((tmp_path / "out/linear/runs").glob("none-*/seed?"))
    scores = [evaluate_run(run, data_dir=tmp_path / "data", **larger)["test_accuracy"] for run in runs]
    assert found["scores"] == scores
    assert found["mean"] == pytest.approx(np.mean(scores))

    monkeypatch.setattr(running, "evaluate_run", None)
    assert run_command("suite", running.Arguments, running.run, flags) == 0
    assert capsys.readouterr().out == table


@pytest.mark.parametrize("name", STUDIES)
def test_the_published_results_are_of_todays_studies(name):
    study = STUDIES[name]
    variants = summary.read_records(summary.PUBLISHED)[name]["variants"]
    assert variants[study.baseline]["verdict"] == "baseline"
    for wanted in study.variants:
        found = variants[wanted.label]
        assert found["encoding"] == wanted.encoding
        assert len(found["scores"]) == 5
        assert found["mean"] == pytest.approx(np.mean(found["scores"]))
        assert tuple(trial["learning_rate"] for trial in found["sweep"]) == study.training.get("learning_rates", ())


def test_the_manual_shows_the_published_tables():
    founding, *others = summary.all_tables(summary.PUBLISHED)
    assert founding in (ROOT / "README.md").read_text("utf-8"), "Run python -m experiments.suite.summary"
    for table in others:
        assert table in (ROOT / "docs/results.md").read_text("utf-8"), "Run python -m experiments.suite.summary"
