import hashlib
from pathlib import Path

import numpy as np
import pytest

from rpe_jax import UsageError
from rpe_jax.data import data_to_predict, load_dataset
from tests.data.samples import write_ts
from tests.data.trained import read_raw, trained_on

HEADER = "@dimensions 2\n@equalLength true\n@seriesLength 2\n@classLabel true a b\n@data\n1,2:3,4:a\n"
STAMPED = "@timeStamps true\n@classLabel true a b\n@data\n(1,2),(3,4):a\n"


def random_series(count, seed=0, channels=3):
    rng = np.random.default_rng(seed)
    series = [rng.normal(size=(channels, rng.integers(2, 9))) for _ in range(count)]
    return [np.where(rng.random(each.shape) < 0.2, np.nan, each) for each in series]


def test_the_arrays_are_those_that_were_written(tmp_path):
    series = random_series(30)
    labels = ["up", "down", "10"] * 10
    write_ts(tmp_path / "Made_TRAIN.ts", series[:21], labels[:21])
    write_ts(tmp_path / "Made_TEST.ts", series[21:], labels[21:])
    found = read_raw(tmp_path / "Made_TRAIN.ts")
    np.testing.assert_array_equal(found.inputs.features, np.hstack(series).T)
    assert found.inputs.offsets[:, 0].tolist() == [step for each in series for step in range(each.shape[1])]

    data = load_dataset(tmp_path)
    assert (data.name, data.test.lengths.tolist()) == ("Made", [each.shape[1] for each in series[21:]])
    assert [data.class_names[label] for label in data.test.labels] == labels[21:]
    (new,) = data_to_predict(trained_on(data), tmp_path / "Made_TEST.ts")
    np.testing.assert_array_equal(new.split.inputs, data.test.inputs[:, : new.split.inputs.shape[1]])


@pytest.mark.parametrize("form", ["{}", "2007-01-01 00:00:{:02}"])
def test_timestamps_are_positions_and_targets_make_a_regression(tmp_path, form):
    series = random_series(20)
    rng = np.random.default_rng(0)
    seconds = [np.sort(rng.choice(60, each.shape[1], replace=False)) for each in series]
    targets = rng.normal(size=20).tolist()
    times = [list(map(form.format, each)) for each in seconds]
    path = write_ts(tmp_path / "made.ts", series, targets, regression=True, times=times)
    tokens = read_raw(path).inputs
    np.testing.assert_array_equal(tokens.features, np.hstack(series).T)
    np.testing.assert_array_equal(tokens.offsets[:, 0], np.concatenate([each - each[0] for each in seconds]))
    data = load_dataset(path, validation_fraction=0)
    assert (data.task, sorted([*data.train.labels, *data.test.labels])) == ("regression", sorted(targets))


def test_channels_may_have_their_own_times_and_missing_numbers(tmp_path):
    (tmp_path / "made.ts").write_text(STAMPED.replace(":a", ":(3,-9.0),(5,6):a"))
    found = read_raw(tmp_path / "made.ts", missing_values=-9)
    np.testing.assert_array_equal(found.inputs.features, [[2, np.nan], [4, np.nan], [np.nan, 6]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "1,2:3,", "line 7: it should have 2 channels.*cut off"),
        (HEADER + "1,2:3,4:", "line 7: the label '' is not in the header.*cut off"),
        (HEADER + "1,2:3:b", "line 7: the header says that each channel has 2 values"),
        (HEADER + "1,2:3,x:b", "line 7: a value is no number"),
        (HEADER + "1,2:3,inf:b", "line 7: a value is infinite"),
        (HEADER[:40], "has no series.*cut off"),
        (STAMPED + "(1,2),(3", "line 5: it should have 1 channels.*cut off"),
        (STAMPED + "(1,2),(1,3):b", "line 5: a channel has two values at one time"),
        (STAMPED + ":b", "line 5: the series has no values"),
        ("@classLabel false\n@data\n1,2\n", "has no labels"),
        ("export const x = 1;\n", "line 1: a .ts file needs a header"),
    ],
    ids=range(11),
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, text, message):
    (tmp_path / "made.ts").write_text(text)
    with pytest.raises(UsageError, match=rf"made\.ts,? {message}"):
        load_dataset(tmp_path / "made.ts")


def test_an_option_without_effect_is_refused(tmp_path):
    (tmp_path / "made.ts").write_text(HEADER)
    for option in {"label_column": "y"}, {"date_order": "day-first"}:
        with pytest.raises(UsageError, match=r"does not apply to a \.ts file"):
            load_dataset(tmp_path / "made.ts", **option)


@pytest.mark.full_data
@pytest.mark.parametrize(
    ("name", "digest"),  # of the float64 arrays of aeon 1.6.0's load_from_ts_file, time step after time step
    [
        ("Covid3Month", "1574d2ad7b648a6f"),
        ("JapaneseVowels", "ca43c43ffb87230c"),
        ("OSULeaf", "5ba45956d82faddc"),
        ("PickupGestureWiimoteZ", "843fc28cbe35dff8"),
        ("UnitTest", "ffff4578e15eaffd"),
    ],
)
def test_the_archives_arrays_are_aeons(full_data_dir, name, digest):
    features = read_raw(Path(full_data_dir, "ucr", name)).inputs.features
    assert hashlib.sha256(features.tobytes()).hexdigest().startswith(digest)


def lines_of(count, seed=0):
    """Return series of three values, as text."""
    return [",".join(map(str, row)) for row in np.random.default_rng(seed).normal(size=(count, 3)).round(3)]


@pytest.mark.parametrize(
    ("header", "labels", "classes"),
    [
        ("a b", "A b A b a", ("a", "b")),
        ("A a", "A a A a", ("A", "a")),
        ("sit down stand up", "sit down,stand up", ("sit down", "stand up")),
    ],
)
def test_the_header_says_which_labels_are_one_class(tmp_path, header, labels, classes):
    labels = labels.split("," if "," in labels else " ") * 5
    rows = [f"{values},:{label}" for values, label in zip(lines_of(len(labels)), labels, strict=True)]
    (tmp_path / "t.ts").write_text("\n".join(["# page\f two", f"@classLabel true {header}", "@data", *rows]))
    data = load_dataset(tmp_path / "t.ts")
    assert data.class_names == classes
    assert data.train.inputs.shape[1:] == (3, 1)  # the trailing comma is no step


def test_ucrs_own_files_give_what_their_ts_files_give(tmp_path):
    for seed, role in enumerate(("TRAIN", "TEST")):
        rows = [(1 + index % 2, values) for index, values in enumerate(lines_of(12, seed))]
        ts = "".join(f"{values}:{label}\n" for label, values in rows)
        (tmp_path / f"W_{role}.ts").write_text(f"@classLabel true 1 2\n@data\n{ts}")
        (tmp_path / "ucr").mkdir(exist_ok=True)
        tsv = "".join(f"{label},{values},NaN\n" for label, values in rows)
        (tmp_path / f"ucr/W_{role}.tsv").write_text(tsv.replace(",", "\t"))
    data = load_dataset(tmp_path / "W_TRAIN.ts")
    assert load_dataset(tmp_path / "ucr").fingerprint == data.fingerprint

    (found,) = data_to_predict(trained_on(data), tmp_path / "ucr")
    assert found.names[11:13] == [
        {"file": str(tmp_path / "ucr/W_TRAIN.tsv"), "example": 11},
        {"file": str(tmp_path / "ucr/W_TEST.tsv"), "example": 0},
    ]


def test_channels_that_would_fill_the_memory_are_refused_first(tmp_path):
    series = ":".join([",".join("1" * 50_000), *"1" * 3000, "a"])
    (tmp_path / "t.ts").write_text("\n".join(["@classLabel true a b", "@data", *[series] * 8]))
    with pytest.raises(UsageError, match=r"would take 8\.9 GiB"):
        load_dataset(tmp_path / "t.ts")


def test_a_data_set_may_have_test_in_its_own_name(tmp_path):
    for split, count, seed in ("TRAIN", 20, 0), ("TEST", 6, 1):
        rows = [f"{values}:{index % 2}" for index, values in enumerate(lines_of(count, seed))]
        (tmp_path / f"UnitTest_{split}.ts").write_text("\n".join(["@classLabel true 0 1", "@data", *rows]))
    for path in tmp_path, tmp_path / "UnitTest_TRAIN.ts":
        data = load_dataset(path)
        assert (len(data.train) + len(data.validation), len(data.test)) == (20, 6)
