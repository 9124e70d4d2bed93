"""What the model is given for missing values, outliers, unknown categories and uneven lengths."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from rpe_jax.data import data_to_predict, load_dataset, split
from tests.data.trained import trained_on


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    ids = np.arange(60).repeat(10)
    pulse = np.where(rng.random(600) < 0.3, np.nan, rng.normal(80, 10, 600))
    roles = np.select([ids < 40, ids < 50], ["train", "validation"], "test")
    return pd.DataFrame({"id": ids, "time": np.arange(600) % 10, "label": ids % 2, "split": roles, "pulse": pulse})


def test_a_gap_is_the_training_mean_and_is_marked(table):
    values, measured = load_dataset(table).test.inputs.reshape(-1, 2).T
    expected = table.pulse[500:]
    np.testing.assert_array_equal(measured, expected.notna())
    np.testing.assert_allclose(values, expected.fillna(table.pulse[:400].mean()), rtol=1e-6)


def test_examples_that_are_held_out_change_no_statistic(table):
    changed = table.copy()
    changed.loc[400:, "pulse"] *= 1000
    changed.loc[400:, "time"] *= 1000
    assert load_dataset(changed).reading == load_dataset(table).reading


@pytest.mark.parametrize("with_gaps", [True, False])
def test_a_wild_outlier_does_not_flatten_its_feature(table, with_gaps):
    if not with_gaps:
        table["pulse"] = table.pulse.fillna(80)
    clean = load_dataset(table).train.inputs[..., 0]
    table.loc[7, "pulse"] = 1e9
    assert load_dataset(table).train.inputs[..., 0].std() < 2.5 * clean.std()


def test_spikes_keep_their_order_in_training_and_in_new_data(table):
    table.loc[[7, 17, 507, 517], "pulse"] = [5_000, 50_000, 500_000, -5_000]
    data = load_dataset(table)
    prepared = np.concatenate([split.inputs[..., 0].ravel() for split in (data.train, data.validation, data.test)])
    measured = table.pulse.dropna()
    assert (np.diff(prepared[measured.sort_values().index]) >= 0).all()
    assert prepared[50 * 10 + 7] - prepared[17] > table.pulse[20:500].std() < prepared[17] - prepared[7]

    reading = trained_on(data).schema.export_steps()  # as the manual applies them
    within = np.clip(table.pulse[507], *reading["bounds"][0])
    scale = reading["tail_scales"][0]
    assert prepared[507] == pytest.approx(within + scale * np.arcsinh((table.pulse[507] - within) / scale))


def test_a_feature_that_training_never_had_is_ignored(table, caplog):
    data = load_dataset(table.assign(rare=np.where(table.split == "test", 500, np.nan)))
    assert not data.test.inputs[..., 1].any()
    assert [record.getMessage() for record in caplog.records if record.levelname == "WARNING"] == [
        "1 of 2 features have no value in the training split, and are ignored."
    ]


def test_a_category_that_training_did_not_see_is_missing(table, caplog):
    run = trained_on(load_dataset(table.assign(ward=["east", "west"] * 300)))
    (new,) = data_to_predict(run, table[:3].assign(ward=["west", "north", None]))
    assert new.split.inputs[0, :, 1:3].tolist() == [[0, 1], [0, 0], [0, 0]]
    assert "did not occur in training, which count as missing: 'north'" in caplog.text


@pytest.mark.slow
def test_one_long_example_does_not_pad_all_others(monkeypatch):
    monkeypatch.setattr(split, "LARGE_BYTES", 2**20)
    ids = np.arange(1000).repeat([5000] + [2] * 999)
    points = pd.DataFrame(np.random.default_rng(0).normal(size=(len(ids), 3)), columns=["x", "y", "z"])
    table = points.assign(id=ids, label=ids % 2)
    load_dataset(table[-100:])  # imports what reading needs
    tracemalloc.start()
    data = load_dataset(table)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sum(part.lengths.sum() for part in (data.train, data.validation, data.test)) == len(table)
    assert peak < 1000 * 5000 * 3 * 4 / 5
