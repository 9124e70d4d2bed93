"""Wide and long tables, folders, other file formats, and tables of labels."""

import logging
import shutil

import numpy as np
import pandas as pd
import pytest

from rpe_jax import UsageError
from rpe_jax.data import data_to_predict, data_to_score, load_dataset
from rpe_jax.data.readers import limits
from tests.data.samples import as_csv, stays, write_stays
from tests.data.trained import read_raw, trained_on

ROWS, OUTCOMES = stays(24)
LONG_COLUMNS = {"variable_column": "name", "value_column": "reading"}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def long():
    frame = pd.DataFrame(ROWS, columns=["id", "time", "name", "reading"])
    return frame.assign(time=frame.time * 60, label=frame.id.map(OUTCOMES))


@pytest.fixture
def wide(long):
    return long.pivot(index=["id", "time", "label"], columns="name", values="reading").reset_index()


@pytest.fixture
def load_stays(tmp_path):
    write_stays(tmp_path / "stays", tmp_path / "outcomes.txt", 24)

    def load(**options):
        usual = {"labels": "outcomes.txt", "label_column": "In-hospital_death", "missing_values": -1}
        return load_dataset("stays", **usual | options)

    return load


def save(frame, name):
    if name.endswith(".parquet"):
        frame.to_parquet(name)
    elif name.endswith(".xlsx"):
        frame.to_excel(name, index=False)
    else:
        frame.to_csv(name, index=False)
    return name


def test_a_long_table_is_pandas_pivot_of_it(long, wide, tmp_path):
    tokens = read_raw(tmp_path / save(long.sample(frac=1, random_state=0), "long.csv"), **LONG_COLUMNS).inputs
    np.testing.assert_array_equal(tokens.features, wide[["Age", "HR", "Temp"]])
    np.testing.assert_array_equal(tokens.offsets[:, 0] + tokens.starts[:, 0].repeat(tokens.lengths), wide.time)


@pytest.mark.parametrize(
    "as_time",
    [
        lambda seconds: seconds,
        lambda seconds: pd.to_datetime(seconds + 1_700_000_000, unit="s"),
        lambda seconds: pd.to_timedelta(seconds, unit="s"),
    ],
    ids=["numbers", "dates", "durations"],
)
def test_all_copies_of_a_table_give_the_same_data(long, wide, load_stays, tmp_path, as_time):
    expected = load_stays().fingerprint
    long = long.assign(time=as_time(long.time))
    wide = wide.assign(time=as_time(wide.time))
    endings = ["csv", "csv.gz", "parquet"]
    if wide.time.dtype.kind != "m":  # pandas writes a duration to a workbook as a number of days
        endings.append("xlsx")
    labels = save(wide[["label", "id"]].drop_duplicates()[::-1], "labels.xlsx")
    (tmp_path / "each").mkdir()
    for stay, own in wide.groupby("id"):
        save(own.drop(columns=["id", "label"]).dropna(axis=1, how="all"), f"each/{stay}.csv")

    copies = {ending: load_dataset(save(wide, f"wide.{ending}")) for ending in endings}
    copies |= {f"long {ending}": load_dataset(save(long, f"long.{ending}"), **LONG_COLUMNS) for ending in endings}
    copies["frame"] = load_dataset(wide.set_index("id"))
    copies["two tables"] = load_dataset(save(wide.drop(columns="label"), "bare.csv"), labels=labels)
    copies["folder"] = load_dataset("each", labels=labels)
    assert {name: data.fingerprint for name, data in copies.items()} == dict.fromkeys(copies, expected)


def test_a_workbooks_elapsed_times_title_and_notes_change_nothing(wide):
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["Notes on the export"])
    sheet = book.create_sheet("Data")
    sheet.append(["Ward 3"])
    sheet.append(list(wide.columns))
    for row in wide.assign(time=pd.to_timedelta(wide.time, unit="s")).itertuples(index=False):
        sheet.append([None if pd.isna(cell) else cell for cell in row])
    book.save("book.xlsx")
    assert load_dataset("book.xlsx").fingerprint == load_dataset(wide).fingerprint


def test_only_what_is_asked_for_comes_from_the_table_of_labels(load_stays, caplog):
    assert load_stays().reading.options.feature_columns == ("Age", "HR", "Temp")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    data = load_stays(feature_columns=["hr", "Survival"], missing_values="")
    assert data.test.inputs[:, 0, 1].tolist() == np.where(data.test.labels, 3, -1).tolist()


def test_new_files_are_read_as_those_of_training(load_stays, tmp_path, caplog):
    data = load_stays()
    run = trained_on(data)
    write_stays(tmp_path / "new", tmp_path / "new.txt", 4, seed=1)
    (folder,) = data_to_predict(run, "new")
    assert [name["example"] for name in folder.names] == ["2000", "2001", "2002", "2003"]
    (one,) = data_to_predict(run, "new/2001.txt")
    np.testing.assert_array_equal(one.split.inputs[0], folder.split.inputs[1][folder.split.mask[1]])
    assert data_to_score(run, "new", labels="new.txt").test.labels.tolist() == [1, 0, 0, 0]
    assert data_to_score(run).fingerprint == data.fingerprint
    with pytest.raises(UsageError, match="--labels is only for scoring"):
        data_to_predict(run, "new", labels="new.txt")

    (tmp_path / "sparse.txt").write_text("Time,Parameter,Value\n00:10,HR,70\n00:10,HR,74\n00:10,Lactate,2\n")
    (sparse,) = data_to_predict(run, "sparse.txt")
    assert sparse.split.inputs[0, 0, 1] == 72
    assert "training did not have are left out: 'Lactate'" in caplog.text


def test_ids_that_only_one_side_has_are_reported(load_stays, tmp_path, caplog):
    (tmp_path / "stays/1003.txt").rename("1003.txt")
    load_stays()
    assert "has labels for 1 examples that" in caplog.text
    assert "lacks: '1003'" in caplog.text
    shutil.copy("1003.txt", "stays/77.txt")
    with pytest.raises(
        UsageError, match=r"1 of the 24 examples of .*stays have no label.*outcomes\.txt lacks them: '77'"
    ):
        load_stays()


def test_an_example_has_one_label(load_stays, tmp_path):
    (tmp_path / "more.csv").write_text("RecordID,In-hospital_death\n1001,0\n1002,1\n")
    with pytest.raises(UsageError, match=r"more\.csv, row 3, .*'1' differs from '0' in .*outcomes\.txt, row 4.*'1002'"):
        load_stays(labels=["outcomes.txt", "more.csv"])


def test_row_numbers_are_not_taken_for_the_examples_names(wide, tmp_path):
    wide = wide.assign(id=wide.id - 1000)
    labels = wide[["id", "label"]].drop_duplicates()[::-1].rename(columns={"id": "stay"}).reset_index(drop=True)
    bare = wide.drop(columns="label")
    labels.to_csv("labels.csv")
    assert load_dataset(bare, labels="labels.csv").fingerprint == load_dataset(wide).fingerprint
    labels.to_csv("labels.csv", index_label="rank")
    with pytest.raises(UsageError, match=r"Either 'rank' or 'stay' .* --example-column"):
        load_dataset(bare, labels="labels.csv")


def test_subfolders_may_name_the_splits(load_stays, tmp_path):
    for index, file in enumerate(sorted((tmp_path / "stays").iterdir())):
        folder = file.parent / ("Test" if index < 7 else "train")
        folder.mkdir(exist_ok=True)
        file.rename(folder / file.name)
    assert load_stays().test.labels.tolist() == list(OUTCOMES.values())[:7]


def test_a_stray_table_in_the_folder_is_named(load_stays):
    shutil.copy("outcomes.txt", "stays/outcomes-b.txt")
    with pytest.raises(UsageError, match=r"columns of .*outcomes-b\.txt, .* are not like those of .*1000\.txt"):
        load_stays()


def test_every_task_reads_its_targets(wide):
    wide = wide.assign(twice=2 * wide.id, old=np.where(wide.id % 3, "Yes", "no"), pulse=wide.HR, fast=wide.HR > 100)
    wide = wide.assign(number=wide.id).sample(frac=1, random_state=0)

    def load(task, *names):
        test = load_dataset(wide, task=task, label_columns=names, feature_columns=["number", "HR"]).test
        return test, test.inputs[:, 0, 0]

    test, ids = load("regression", "twice", "label")
    assert test.labels.tolist() == [[2 * stay, OUTCOMES[stay]] for stay in ids]
    test, ids = load("multi-label", "label", "old")
    assert test.labels.tolist() == [[OUTCOMES[stay], stay % 3 > 0] for stay in ids]
    test, _ = load("token-regression", "pulse")
    later = test.mask & (test.positions[..., 0] > 0)
    assert np.isnan(test.labels[:, 0]).all()
    assert test.labels[later].tolist() == test.inputs[later][:, 1].tolist()
    test, _ = load("token-classification", "fast")
    later = test.mask & (test.positions[..., 0] > 0)
    assert test.labels[later].tolist() == (test.inputs[later][:, 1] > 100).tolist()


def test_a_group_stays_on_one_side_and_is_no_feature(wide):
    wide = wide.assign(patient=wide.id // 2, marker=wide.id // 2 + 0.5)
    data = load_dataset(wide, group_column="patient")
    assert load_dataset(wide).fingerprint == data.fingerprint
    assert data.reading.options.feature_columns == ("Age", "HR", "marker", "Temp")
    sides = [set(split.inputs[:, 0, 2].tolist()) for split in (data.train, data.validation, data.test)]
    assert sum(map(len, sides)) == len(set.union(*sides)) == 12
    with pytest.raises(UsageError, match=r"wide\.csv has too few groups in 'patient'"):
        load_dataset(save(wide.assign(patient=wide.label), "wide.csv"), group_column="patient")


def test_groups_may_stand_in_the_table_of_labels(load_stays, tmp_path):
    rows = [(stay, died, stay // 3) for stay, died in OUTCOMES.items()]
    (tmp_path / "outcomes.txt").write_text(as_csv(rows, ("RecordID", "In-hospital_death", "Patient ID")))
    assert load_stays().reading.options.group_column == "Patient ID"
    found = read_raw(tmp_path / "stays", labels="outcomes.txt", group_column="patient_id")
    assert found.groups.tolist() == [str(row[2]) for row in rows]


def test_max_tokens_thins_and_says_so(load_stays, caplog):
    caplog.set_level(logging.INFO)
    lengths = np.unique([row[0] for row in {row[:2] for row in ROWS}], return_counts=True)[1]
    assert load_stays(max_tokens=4).train.inputs.shape[1] == 4
    assert f"leaves out {(lengths - 4).sum()} of {lengths.sum()} tokens" in caplog.text


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("data.json", "is in JSON"),
        ("data.xls", "a spreadsheet format other than .xlsx"),
        ("set-a.tar.gz", "Unpack it"),
        ("folder/a.sdf", "a chemical format"),
        ("data.parquet", "truncated, or is not a Parquet file"),
        ("data.xlsx", "truncated, or is not an .xlsx workbook"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, message):
    (tmp_path / "folder").mkdir()
    (tmp_path / name).write_text('[{"id": 1}]')
    with pytest.raises(UsageError, match=message):
        load_dataset(name.partition("/")[0])


@pytest.mark.parametrize(
    ("limit", "message"),
    [("FILES", "limit of 2 files"), ("TEXT_BYTES", "larger than the limit"), ("CELLS", "cells, and the limit is 2")],
)
def test_a_limit_is_named(load_stays, monkeypatch, limit, message):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(UsageError, match=message):
        load_stays()


@pytest.mark.parametrize(("in_data", "in_labels"), [("{:06}", "{}"), ("{}", "{}.0"), ("{}.0", "{:05}")])
def test_ids_that_a_program_wrote_as_numbers_still_match(wide, in_data, in_labels):
    labels = wide[["id", "label"]].drop_duplicates()[::-1]
    bare = wide.drop(columns="label").assign(id=wide.id.map(in_data.format))
    save(labels.assign(id=labels.id.map(in_labels.format)), "labels.csv")
    assert load_dataset(bare, labels="labels.csv").fingerprint == load_dataset(wide).fingerprint


def test_ids_that_differ_only_in_zeros_stay_apart(wide):
    wide = wide.assign(id=wide.id.astype(str).replace("1001", "01000"))
    labels = wide[["id", "label"]].drop_duplicates()
    bare = wide.drop(columns="label")
    assert load_dataset(bare, labels=save(labels, "labels.csv")).fingerprint == load_dataset(wide).fingerprint
    with pytest.raises(UsageError, match="lacks them: '01000'"):
        load_dataset(bare, labels=save(labels.replace("01000", "1000.0"), "labels.csv"))


def test_a_new_file_may_lack_a_column_only_if_files_of_training_did(wide, tmp_path):
    (tmp_path / "each").mkdir()
    for stay, own in wide.groupby("id"):
        save(own.drop(columns=["id", "Temp"] if stay % 2 else ["id"]), f"each/{stay}.csv")
    run = trained_on(load_dataset("each"))
    (folder,) = data_to_predict(run, "each")
    (one,) = data_to_predict(run, "each/1001.csv")
    np.testing.assert_array_equal(one.split.inputs[0], folder.split.inputs[1][folder.split.mask[1]])
    with pytest.raises(UsageError, match=r"new\.csv has no column 'HR'"):
        data_to_predict(run, save(wide[["time", "Age", "Temp"]], "new.csv"))


def test_records_in_text_files_are_not_taken_for_prose(load_stays):
    with pytest.raises(UsageError, match="Name the table of labels with --labels"):
        load_dataset("stays")


def test_a_conflict_between_files_names_both(load_stays, tmp_path):
    (tmp_path / "stays/1023.txt").write_text("Time;Parameter;Value\n00:10;Temp;36,8\n")
    with pytest.raises(UsageError, match=r"1023\.txt, row 2, .* decimal comma, but .*1000\.txt, row \d+ needs a point"):
        load_stays()


def test_a_header_may_be_very_long():
    names = [f"{'long name ' * 300}{number}" for number in range(100)]
    frame = pd.DataFrame(np.random.default_rng(0).integers(9, size=(10, 100)), columns=names)
    frame = frame.assign(id=range(10), time=0, label=["a", "b"] * 5)
    assert load_dataset(save(frame, "wide.csv")).fingerprint == load_dataset(frame).fingerprint
