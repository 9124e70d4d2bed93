import logging
import re

import pytest

import rpe_jax
from rpe_jax import UsageError
from rpe_jax.data import load_dataset
from rpe_jax.study import StudyConfig, Variant
from rpe_jax.study.folder import Failure, record_failure
from rpe_jax.study.plan import FoldPlan
from rpe_jax.study.runner import _choose_rate
from rpe_jax.training.options import presets
from tests.study.made_up import DATASET, planned, tiny_dataset, write_run, write_study


def names(jobs):
    return [job.name for job in jobs]


def test_only_what_is_missing_is_planned(tmp_path):
    write_study(tmp_path, [[0.5, 0.6], [0.7, None]], encodings=["rope", "sparse-cayley"])
    plan = planned(tmp_path, encodings=["none", "sparse-cayley(fraction=0.1)"], seeds=2, dtype="float32")
    assert names(plan.pending()) == ["none, seed 0", "none, seed 1", "sparse-cayley, seed 1"]
    assert [entry.encoding for entry in plan.manifest.variants] == ["none", "sparse-cayley", "rope"]
    assert names(planned(tmp_path, encodings=["rope"], seeds=3).pending()) == ["rope, seed 2"]
    probing = planned(tmp_path, encodings=["rope"], seeds=1, probes=True).pending()
    assert [(job.train, job.probe) for job in probing] == [(False, True)]


def test_folder_names_are_safe_and_distinct(tmp_path):
    variants = [Variant("rope", label="../A"), Variant("rope", label="../a", options={"depth": 2})]
    plan = planned(tmp_path, encodings=["rope(base=1.5)", "rope(base=15)", rpe_jax.encoding("t5")], variants=variants)
    folders = {entry.folder for entry in plan.wanted}
    assert len(folders) == 5 and all(re.fullmatch("[a-z0-9-]+", folder) for folder in folders)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Name what to compare"),
        ({"encodings": "rope"}, "must be a list"),
        ({"encodings": ["rope", "caley"]}, "Did you mean 'cayley'"),
        ({"encodings": ["sparse-cayley", "sparse-cayley( fraction=.1 )"]}, "same variant"),
        ({"encodings": ["rope"], "variants": [Variant("rope", options={"depth": 1})]}, "same variant"),
        ({"encodings": ["rope"], "variants": [Variant("none", label="rope")]}, "have the label 'rope'"),
        ({"encodings": ["rope", "learned"], "position_shift": 1}, "The variant learned"),
        ({"encodings": ["__main__:Mine"]}, "Move the class to a file"),
        ({"encodings": ["rope"], "seeds": 0}, "seeds must be above 0"),
        ({"encodings": ["rope"], "learning_rates": [0.1]}, "two or more"),
        ({"encodings": ["rope"], "learning_rates": [0.1, 0.2], "learning_rate": 0.1}, "one of the two"),
        ({"encodings": ["rope"], "partition": "gpu"}, "--executor slurm"),
        ({"encodings": ["rope"], "executor": "slurm", "account": "a\nb"}, "one word"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        planned(tmp_path / "study", **options)
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epochs": 3}, "epochs is None there, and 3 here"),
        ({"dataset": tiny_dataset(seed=1)}, "the data, as split, is dots"),
        ({"learning_rates": [0.1, 0.2]}, "learning_rates is"),
    ],
)
def test_a_study_refuses_other_settings(tmp_path, change, message):
    write_study(tmp_path, [[0.5]], encodings=["rope"])
    with pytest.raises(UsageError, match=message):
        planned(tmp_path, encodings=["cayley"], **change)


def test_a_changed_preset_keeps_old_runs_but_adds_none(tmp_path, monkeypatch):
    write_study(tmp_path, [[0.5]], encodings=["rope"])
    preset = presets.PRESETS["default"]
    changed = preset._replace(options=lambda *data: preset.options(*data) | {"warmup": 0.321})
    monkeypatch.setitem(presets.PRESETS, "default", changed)
    assert planned(tmp_path, encodings=["rope"], seeds=1).pending() == []
    with pytest.raises(UsageError, match="preset or the defaults have changed"):
        planned(tmp_path, encodings=["rope"], seeds=2)


def test_other_folders_and_a_second_process_are_refused(tmp_path):
    plan = planned(tmp_path / "study", encodings=["rope"])
    with plan.folder.locked(), pytest.raises(UsageError, match="Another process"):
        planned(tmp_path / "study", encodings=["rope"])
    with pytest.raises(UsageError, match="not a study"):
        planned(tmp_path, encodings=["rope"])


def test_the_default_data_is_decided_once(tmp_path, monkeypatch, caplog):
    asked, fallback = [], load_dataset("mnist-5k")
    monkeypatch.setattr("rpe_jax.study.plan.load_for", lambda flags, name: asked.append(name) or fallback)
    caplog.set_level(logging.INFO)
    plans = [planned(tmp_path, None, encodings=["rope"]) for _ in range(2)]
    assert asked == [None, "mnist-5k"]
    assert {job.config.data for plan in plans for job in plan.pending()} == {"mnist-5k"}


def test_the_sweep_chooses_on_validation_and_waits_for_a_crashed_trial(tmp_path):
    plan = planned(tmp_path, encodings=["rope"], learning_rates=[0.3, 0.1, 0.2], seeds=2)
    (entry,), (low, middle, high) = plan.wanted, plan.trials(plan.wanted)
    assert all(job.config.skip_test and job.config.seed > 1 for job in (low, middle, high))
    write_run(low.config, 0.9, validation_accuracy=0.5)
    write_run(middle.config, 0.1, validation_accuracy=0.6)
    record_failure(high.run, Failure("training", "killed", diverged=False))
    assert not _choose_rate(plan, entry)
    record_failure(high.run, Failure("training", "nan", diverged=True))
    assert _choose_rate(plan, entry)
    assert [(job.config.learning_rate, job.config.skip_test) for job in plan.pending()] == [(0.2, False)] * 2


TOML = """
seeds = 5
depth = 2
encodings = ["rope"]

[[variants]]
label = "größer"
encoding = "cayley"
depth = 3
"""


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_study_file(tmp_path, codec):
    (path := tmp_path / "study.toml").write_text(TOML, codec, newline="\r\n")
    plan = FoldPlan(StudyConfig.from_toml(path, seeds=1, out=tmp_path), DATASET)
    assert [(job.name, job.config.depth) for job in plan.pending()] == [("rope, seed 0", 2), ("größer, seed 0", 3)]
    assert StudyConfig.from_toml(path, encodings=["none"]).all_variants() == [Variant("none")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 3", "Did you mean 'seeds'"),
        ("seeds = '3'", "seeds must be a whole number"),
        ("out = 3", "must be paths"),
        ("encodings = [1]", "An encoding is a spec"),
        ("seeds = ", "not valid TOML"),
        ("[variants]\nencoding = 'rope'", "double brackets"),
        (TOML + "dept = 1", "variant 1: Unknown key 'dept'"),
        (TOML + "seeds = 1", "belongs to the whole study"),
    ],
)
def test_mistakes_in_a_study_file(tmp_path, text, message):
    (tmp_path / "study.toml").write_text(text, "utf-8")
    with pytest.raises(UsageError, match=message):
        StudyConfig.from_toml(tmp_path / "study.toml")


def test_lists_of_mixers_read_back_as_they_were_given(tmp_path):
    options = {"channel_mixer": "swiglu", "variants": [Variant(options={"token_mixer": ["linear"]})], "encodings": []}
    first = planned(tmp_path, **options)
    first.folder.write_manifest(first.manifest)
    assert planned(tmp_path, **options).stored == first.manifest
    assert list(first.labels.values()) == ["cayley [token_mixer=linear]"]
