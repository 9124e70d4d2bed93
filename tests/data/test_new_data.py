"""What new data inherits from a run, and what is left out when it is scored."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

from rpe_jax import UsageError
from rpe_jax.data import Dataset, data_to_predict, data_to_score, load_dataset
from tests.data.trained import trained_on

LONG = {"variable_column": "variable", "value_column": "value"}


def stays(seed=0, count=40):
    rng = np.random.default_rng(seed)
    ids = np.arange(1, count + 1).repeat(3)
    columns = {"id": ids, "time": np.tile([0, 1, 2], count), "ward": rng.integers(1, 4, len(ids))}
    return pd.DataFrame(columns | {"pulse": rng.normal(70, 9, len(ids)).round(2), "label": rng.integers(0, 2, 99)[ids]})


def long_form(frame):
    return frame.assign(dose=frame.pulse / 7).melt(["id", "time", "label"], ["pulse", "dose"])


@pytest.fixture
def save(tmp_path):
    def save(frame, name):
        frame.to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return save


def inputs_of(run, source, **options):
    (found,) = data_to_predict(run, source, **options)
    return found.split.inputs


@pytest.mark.parametrize("stored", [True, False])
def test_examples_that_the_run_has_seen_are_left_out(save, caplog, stored):
    caplog.set_level("INFO")
    data = load_dataset(save(stays(), "stays.csv"))
    run = trained_on(data)
    if not stored:
        run = dataclasses.replace(run, seen=None)
    frame = stays()
    one_less = frame[frame.id != frame.id[np.isclose(frame.pulse, data.train.inputs[0, 0, 0])].iloc[0]]
    scored = data_to_score(run, save(one_less.sample(frac=1, random_state=0), "edited.csv"))
    np.testing.assert_array_equal(scored.test.inputs, data.test.inputs)
    assert "31 examples of edited.csv are left out" in caplog.text


def test_a_run_without_hashes_refuses_its_own_file_once_that_has_changed(save):
    run = dataclasses.replace(trained_on(load_dataset(save(stays(), "stays.csv"))), seen=None)
    with pytest.raises(UsageError, match="has changed since this run was trained"):
        data_to_score(run, save(stays()[3:], "stays.csv"))


def test_new_stays_of_a_patient_that_the_run_has_seen_are_left_out(save):
    own = stays().assign(patient=lambda frame: frame.id // 2)
    data = load_dataset(save(own, "stays.csv"))
    later = stays(1).assign(patient=lambda frame: frame.id // 2, id=lambda frame: frame.id + 100)
    scored = data_to_score(trained_on(data), save(pd.concat([own, later]), "more.csv"))
    assert len(scored.test) == 2 * len(data.test)


def test_a_data_set_that_is_split_anew_is_scored_only_on_unseen_examples():
    images = np.random.default_rng(0).integers(0, 256, (100, 2, 2), np.uint8)
    data = Dataset.from_arrays(images, np.arange(100) % 2)
    scored = data_to_score(trained_on(data), dataset=Dataset.from_arrays(images, np.arange(100) % 2, test_fraction=0.9))
    assert {image.tobytes() for image in scored.test.inputs} == {image.tobytes() for image in data.test.inputs}
    with pytest.raises(UsageError, match="was trained or validated on all"):
        data_to_score(trained_on(data), dataset=dataclasses.replace(data, test=data.train))


def test_a_run_without_hashes_or_data_scores_only_a_data_set_that_is_said_to_be_new():
    images = np.random.default_rng(0).integers(0, 256, (2, 100, 2, 2), np.uint8)
    own, other = (Dataset.from_arrays(each, np.arange(100) % 2) for each in images)
    run = dataclasses.replace(trained_on(own), seen=None)
    assert data_to_score(run, dataset=own) is own
    with pytest.raises(UsageError, match="has not stored which examples it saw"):
        data_to_score(run, dataset=other)
    np.testing.assert_array_equal(data_to_score(run, dataset=other, group_column="none").test.inputs, other.test.inputs)


def test_a_new_files_split_column_is_followed(save):
    run = trained_on(load_dataset(save(stays(), "stays.csv")))
    new = stays(1).assign(split=lambda frame: np.where(frame.id > 33, "test", "train"))
    assert len(data_to_score(run, save(new, "new.csv")).test) == 7


def test_a_second_site_never_gets_the_first_ones_labels(save):
    def site(seed):
        frame = stays(seed)
        labels = frame.groupby("id").agg(age=("pulse", "first"), label=("label", "first")).reset_index()
        return save(frame.drop(columns="label"), f"site{seed}.csv"), save(labels, f"labels{seed}.csv"), labels

    first, first_labels, _ = site(0)
    second, second_labels, expected = site(1)
    for features in None, ["pulse", "age"]:
        run = trained_on(load_dataset(first, labels=first_labels, feature_columns=features))
        with pytest.raises(UsageError, match="--labels"):
            data_to_score(run, second)
        assert data_to_score(run, second, labels=second_labels).test.labels.tolist() == list(expected.label)
        assert data_to_score(run, first).fingerprint == run.record.fingerprint
    with pytest.raises(UsageError, match="takes 'age' from a table of labels"):
        inputs_of(run, second)
    np.testing.assert_allclose(inputs_of(run, second, labels=second_labels)[:, 0, 1], expected.age, rtol=1e-6)


def test_other_spellings_give_the_clean_files_result(save):
    run = trained_on(load_dataset(stays(), category_columns="ward"))
    clean = data_to_score(run, save(stays(1), "clean.csv"))
    floats = data_to_score(run, save(stays(1).astype({"ward": float, "label": float}), "floats.csv"))
    assert floats.fingerprint == clean.fingerprint

    run = trained_on(load_dataset(long_form(stays()), **LONG))
    new = long_form(stays(1))
    unknown = new[::6].assign(variable="lactate", time=0.5)
    untidy = pd.concat([new.assign(variable=new.variable.str.upper()), unknown])
    np.testing.assert_array_equal(inputs_of(run, untidy), inputs_of(run, new))


def test_a_variable_with_the_labels_name_is_no_input():
    clean = long_form(stays())
    given_away = clean[clean.label == 1].drop_duplicates("id").assign(variable="Label", value=1, time=9)
    assert load_dataset(pd.concat([clean, given_away]), **LONG).fingerprint == load_dataset(clean, **LONG).fingerprint


def test_a_category_that_only_the_test_split_has_is_unknown():
    frame = stays().assign(split=lambda frame: np.where(frame.id > 30, "test", "train"))
    frame["ward"] = np.where(frame.id == 40, "new wing", frame.ward.map("ward {}".format).str.replace(" ", "x"))
    data = load_dataset(frame)
    last = frame[frame.id == 40]
    np.testing.assert_array_equal(data.test.inputs[-1:], inputs_of(trained_on(data), last.assign(ward="elsewhere")))
    assert not data.test.inputs[-1, :, 1:].any()


@pytest.mark.parametrize(
    ("changes", "column"),
    [
        ({}, None),
        ({"time": lambda frame: 8 * frame.time}, None),
        ({"pulse": lambda frame: 100 * frame.pulse}, "pulse"),
        ({"pulse": lambda frame: frame.pulse.mask(frame.id == 3, -999)}, "pulse"),
        ({"time": lambda frame: 1000 * frame.time}, "time"),
    ],
)
def test_values_far_from_those_of_training_are_named(caplog, changes, column):
    inputs_of(trained_on(load_dataset(stays())), stays(1).assign(**changes))
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert len(warnings) == (column is not None)
    assert all(f"{column!r} has" in text and "--position" not in text for text in warnings)


def test_positions_that_float32_would_run_together_are_refused():
    with pytest.raises(UsageError, match=r"'time' has 1\.7e\+09\. Use its unit and its zero"):
        inputs_of(trained_on(load_dataset(stays())), stays(1).assign(time=lambda frame: 1_700_000_000 + frame.time))


def test_an_edited_copy_of_the_training_file_is_known_by_its_names_and_labels(save):
    data = load_dataset(save(stays(), "stays.csv"))
    scored = data_to_score(trained_on(data), save(stays().round(), "rounded.csv"))
    np.testing.assert_array_equal(scored.test.inputs, data.test.inputs.round())


def test_subjects_are_known_by_their_names_unless_those_only_happen_to_be_alike(save):
    data = load_dataset(save(stays().assign(patient=lambda frame: frame.id // 2), "stays.csv"))
    later = save(stays(1).assign(patient=lambda frame: frame.id // 2), "later.csv")
    assert len(data_to_score(trained_on(data), later).test) == len(data.test)
    assert len(data_to_score(trained_on(data), later, group_column="none").test) == 40
