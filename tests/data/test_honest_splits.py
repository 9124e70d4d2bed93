"""No subject and no copy is on two sides, named splits are kept, and random labels score at chance."""

import collections
import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier

from rpe_jax import UsageError
from rpe_jax.data import Dataset, load_dataset
from rpe_jax.data.schema import MoleculeSchema
from tests.data.samples import as_xyz, write_ts

STEPS = 4
ROLES = ("train", "validation", "test")


class Examples(NamedTuple):
    """Each example's bytes are nearly its subject's, and its label is its subject's, drawn at random."""

    values: np.ndarray
    subjects: np.ndarray
    labels: np.ndarray
    in_test: np.ndarray | None

    def parts(self, train="train", test="test"):
        """Yield each named split's word and rows, or the word `all` and all rows."""
        if self.in_test is None:
            yield "all", np.arange(len(self.values))
        else:
            yield train, np.flatnonzero(~self.in_test)
            yield test, np.flatnonzero(self.in_test)


def draw(seed, subjects, *, stays, named):
    rng = np.random.default_rng(seed)
    owners = np.arange(subjects).repeat(stays)
    values = rng.integers(0, 248, (subjects, STEPS))[owners]
    values[:, 0] += np.arange(len(owners)) % stays
    labels = rng.permutation(np.arange(subjects) % 2)
    copied = np.append(np.arange(len(owners)), rng.integers(0, len(owners), len(owners) // 2))
    in_test = None
    if named:
        in_test = owners[copied] >= 0.75 * subjects
        if stays == 1:  # a user's own split may cut through copies
            in_test[-5:] = ~in_test[-5:]
    return Examples(values[copied], owners[copied], np.array(["ill", "well"])[labels[owners[copied]]], in_test)


def spelt(subject, row):
    return (f"P{subject}", f"p{subject}")[row % 2]


def frame_of(examples, rows):
    """Return a wide table whose examples are numbered from 1."""
    columns = {
        "id": np.arange(1, len(rows) + 1).repeat(STEPS),
        "time": np.tile(np.arange(STEPS), len(rows)),
        "level": examples.values[rows].ravel(),
        "PatientUID": np.repeat([spelt(examples.subjects[row], row) for row in rows], STEPS),
        "label": examples.labels[rows].repeat(STEPS),
    }
    return pd.DataFrame(columns)


def labels_of(examples, names):
    return pd.DataFrame({"name": names, "hospital_number": 1000.0 + 7 * examples.subjects, "label": examples.labels})


def as_csv_files(examples, folder):
    for word, rows in examples.parts():
        frame_of(examples, rows).to_csv(folder / f"stays-{word}.csv", index=False)
    return folder / f"stays-{next(examples.parts())[0]}.csv", {}


def as_sheets(examples, folder):
    with pd.ExcelWriter(folder / "stays.xlsx") as book:
        for word, rows in examples.parts("Training set", "Test set"):
            frame_of(examples, rows).to_excel(book, sheet_name=word, index=False)
    return folder / "stays.xlsx", {}


def as_long_frame(examples, folder):
    frame = frame_of(examples, np.arange(len(examples.values)))
    frame = frame.astype({"level": str}).melt(["id", "time", "label"])
    if examples.in_test is not None:
        frame["subset"] = np.where(examples.in_test[frame.id - 1], "TEST", "TRAIN")
    return frame, {"variable_column": "variable", "value_column": "value"}


def as_table_folder(examples, folder):
    (folder / "stays").mkdir()
    names = np.empty(len(examples.values), object)
    for word, rows in examples.parts():
        for row in rows:
            names[row] = f"{word}_{row}"
            frame_of(examples, [row])[["time", "level"]].to_csv(folder / f"stays/{names[row]}.csv", index=False)
    labels_of(examples, names).to_csv(folder / "labels.csv")
    return folder / "stays", {"labels": folder / "labels.csv"}


def molecule(values, comment=""):
    return as_xyz(["C"] * (STEPS + 1), np.c_[[0, *values], np.arange(STEPS + 1), np.zeros(STEPS + 1)], comment)


def as_xyz_comments(examples, folder):
    for word, rows in examples.parts():
        comments = [f"label={examples.labels[row]} subject={examples.subjects[row]}" for row in rows]
        (folder / f"{word}_300K.xyz").write_text("".join(map(molecule, examples.values[rows], comments)))
    return folder, {}


def as_xyz_trajectories(examples, folder):
    """A subject is a file."""
    for word, rows in examples.parts():
        (folder / word).mkdir()
        for subject in set(examples.subjects[rows]):
            own = rows[examples.subjects[rows] == subject]
            frames = [molecule(examples.values[row], f"label={examples.labels[row]}") for row in own]
            (folder / word / f"{subject}.xyz").write_text("".join(frames))
    return folder, {}


def as_npz_files(examples, folder):
    for word, rows in examples.parts():
        images = examples.values[rows].reshape(-1, 2, 2, 1).astype(np.uint8)
        np.savez(folder / f"{word}.npz", x=images, y=examples.labels[rows], subject_id=examples.subjects[rows])
    return folder / f"{next(examples.parts())[0]}.npz", {"channel_axis": "last"}


def as_pictures(examples, folder):
    """A subject is a folder in its class's."""
    for word, rows in examples.parts("TrainSet", "TestSet"):
        for row in rows:
            place = folder / word / examples.labels[row] / f"s{examples.subjects[row]}"
            place.mkdir(parents=True, exist_ok=True)
            Image.fromarray(examples.values[row].reshape(2, 2).astype(np.uint8)).save(place / f"{row}.png")
    return folder, {"resolution": 2}


def as_ts_files(examples, folder):
    for word, rows in examples.parts("t-Train", "t-Test"):
        write_ts(folder / f"{word}.TS", examples.values[rows, None], examples.labels[rows].tolist())
    return folder / f"{next(examples.parts('t-Train'))[0]}.TS", {}


FORMATS = [
    *(as_csv_files, as_sheets, as_long_frame, as_table_folder, as_xyz_comments, as_xyz_trajectories),
    *(as_npz_files, as_pictures, as_ts_files),
]


def contents(data, role):
    """Return the bytes of each example of a split."""
    split = getattr(data, role)
    if isinstance(data.reading, MoleculeSchema):
        values = split.positions[:, 1:, 0]
    else:
        values = np.asarray(split.inputs).reshape(len(split), STEPS)
    return list(map(tuple, values.round().astype(int).tolist()))


def require_apart(data, examples):
    subject_of = dict(zip(map(tuple, examples.values.tolist()), examples.subjects, strict=True))
    sides = [{subject_of[content] for content in contents(data, role)} for role in ROLES]
    assert all(sides)
    for one, other in itertools.combinations(sides, 2):
        assert one.isdisjoint(other)


@pytest.mark.parametrize("write", FORMATS)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**31), stays=st.integers(1, 4), named=st.booleans())
def test_no_subject_and_no_copy_is_on_two_sides(tmp_path_factory, write, seed, stays, named):
    if write is as_ts_files:  # which cannot name subjects
        stays = 1
    examples = draw(seed, 32, stays=stays, named=named)
    cuts_a_subject = named and stays == 1 and write not in (as_ts_files, as_pictures, as_xyz_trajectories)
    source, options = write(examples, tmp_path_factory.mktemp("data"))
    everything = collections.Counter(map(tuple, examples.values.tolist()))

    tested = collections.Counter()
    for index in range(3):
        fold = load_dataset(source, fold=(index, 3), **options)
        require_apart(fold, examples)
        tested.update(contents(fold, "test"))
    assert tested == everything

    if cuts_a_subject:
        with pytest.raises(UsageError, match=r"on two sides.*--group-column none"):
            load_dataset(source, **options)
        return
    data = load_dataset(source, **options)
    require_apart(data, examples)
    assert {content for role in ROLES for content in contents(data, role)} == set(everything)
    if named:
        assert sorted(contents(data, "test")) == sorted(map(tuple, examples.values[examples.in_test].tolist()))


@pytest.mark.slow
@pytest.mark.parametrize("write", FORMATS)
def test_random_labels_score_at_chance(tmp_path_factory, write):
    """The nearest neighbour knows the label of any subject or copy that it has seen."""
    examples = draw(0, 240, stays=1 if write is as_ts_files else 3, named=False)
    source, options = write(examples, tmp_path_factory.mktemp("data"))

    def accuracy(**more):
        right = []
        for index in range(2):
            data = load_dataset(source, fold=(index, 2), **options, **more)
            model = KNeighborsClassifier(1).fit(contents(data, "train"), data.train.labels)
            right += (model.predict(contents(data, "test")) == data.test.labels).tolist()
        return np.mean(right)

    assert accuracy() < 0.61
    if write not in (as_csv_files, as_sheets, as_long_frame):  # whose subjects would then be features
        assert accuracy(group_column="none") > 0.61


def table(**columns):
    """Return 40 patients of 4 stays, each with one row. A patient's label is random."""
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.arange(40) % 2).repeat(4)
    return pd.DataFrame({"id": range(160), "time": 0, "pulse": rng.normal(size=160), "label": labels, **columns})


PATIENTS = np.arange(40).repeat(4)


@pytest.mark.parametrize(
    "name", ["patient_id", "Subject", "MRN", "hospital_number", "caseID", "group", "IDPatient", "RID"]
)
def test_a_column_that_is_called_as_an_id_becomes_the_groups(name, caplog):
    caplog.set_level("INFO")
    options = load_dataset(table(**{name: PATIENTS})).reading.options
    assert (options.group_column, options.feature_columns) == (name, ("pulse",))
    assert f"the same {name!r}" in caplog.text
    assert name in load_dataset(table(**{name: PATIENTS}), group_column="none").reading.options.feature_columns


@pytest.mark.parametrize("values", [PATIENTS, [f"x{n}" for n in PATIENTS], 50 + np.sqrt(PATIENTS)])
def test_a_column_of_any_name_that_gives_the_label_away_is_refused(values):
    with pytest.raises(UsageError, match=r"the same 'who' have the same label.*--group-column 'who'.*column none"):
        load_dataset(table(who=values))


def test_measurements_and_categories_stay_features():
    rng = np.random.default_rng(1)
    ages = rng.integers(20, 60, 160)
    columns = {"patient_age": ages, "ward_id": rng.integers(0, 4, 160), "town": rng.choice(list("abcdefghijkl"), 160)}
    options = load_dataset(table(**columns).assign(label=ages > 40)).reading.options
    assert options.group_column is None
    assert set(options.feature_columns) == {"pulse", *columns}


def test_the_widest_of_nested_ids_is_taken_and_crossing_ones_are_refused():
    assert (
        load_dataset(table(patient=PATIENTS, recording=np.arange(160) // 2)).reading.options.group_column == "patient"
    )
    with pytest.raises(UsageError, match="Either 'user' or 'patient'"):
        load_dataset(table(patient=PATIENTS, user=np.arange(160) % 7))


def test_subjects_are_no_features_even_if_asked_for():
    with pytest.raises(UsageError, match="The feature 'patient' identifies subjects"):
        load_dataset(table(patient=PATIENTS), feature_columns=["patient", "pulse"])


def test_a_few_inputs_that_recur_need_the_flag():
    images = np.arange(2, dtype=np.uint8).repeat(20).reshape(40, 1, 1)
    with pytest.raises(UsageError, match=r"20 of the 40 examples .* same inputs.*--group-column none"):
        Dataset.from_arrays(images, images.ravel())
    assert len(Dataset.from_arrays(images, images.ravel(), group_column="none").test) == 8


def test_a_moved_molecule_with_its_atoms_in_another_order_is_a_copy(tmp_path):
    shapes = np.random.default_rng(0).normal(size=(20, 3, 3)).round(3)
    frames = [
        as_xyz("OHH", shape, f"gap={n}") + as_xyz("HHO", shape[::-1] + 5, f"gap={n}") for n, shape in enumerate(shapes)
    ]
    (tmp_path / "all.xyz").write_text("".join(frames))
    data = load_dataset(tmp_path / "all.xyz", task="regression")
    assert set(data.test.labels.ravel()).isdisjoint(data.train.labels.ravel())


def test_a_test_file_is_left_out_if_it_has_no_labels_or_a_fraction_is_drawn(tmp_path):
    frame = table()
    frame[:100].to_csv(tmp_path / "train.csv", index=False)
    frame[100:].to_csv(tmp_path / "test.csv", index=False)
    assert len(load_dataset(tmp_path).test) == 60
    assert len(load_dataset(tmp_path / "train.csv", test_fraction=0.1).test) == 10
    frame[100:].drop(columns="label").to_csv(tmp_path / "test.csv", index=False)
    assert len(load_dataset(tmp_path / "train.csv").test) == 20


def test_arrays_that_may_name_splits_are_refused(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.arange(40.0).reshape(40, 1, 1), y=np.arange(40) % 2, test_idx=np.arange(5))
    with pytest.raises(UsageError, match="seem to name splits"):
        load_dataset(tmp_path / "data.npz")


@pytest.mark.parametrize("ending", ["txt", "npy"])
def test_a_training_text_brings_its_test_file(tmp_path, ending):
    for word, ids in {"Train": np.arange(300) % 7, "Test": np.arange(40) % 5}.items():
        (tmp_path / f"wiki{word}.txt").write_text("".join(map(str, ids)))
        np.save(tmp_path / f"wiki{word}.npy", ids)
    test = load_dataset(tmp_path / f"wikiTrain.{ending}", context=13).test
    assert test.inputs[:].ravel().tolist() == (np.arange(39) % 5).tolist()


@pytest.mark.parametrize("count", [4, 10, 12])
def test_a_few_trajectories_are_enough_for_a_regression(tmp_path, count):
    for file, frames in enumerate(np.random.default_rng(0).normal(size=(count, 10, STEPS))):
        (tmp_path / f"{file}.xyz").write_text("".join(molecule(frame, f"energy={file}") for frame in frames))
    data = load_dataset(tmp_path, task="regression")
    sides = [set(getattr(data, role).labels.ravel()) for role in ROLES]
    assert all(sides) and sum(map(len, sides)) == count


def test_a_subjects_nearly_equal_targets_give_it_away():
    rng = np.random.default_rng(0)
    frame = table(who=PATIENTS).assign(label=rng.normal(size=40)[PATIENTS] + rng.normal(0, 0.01, 160))
    with pytest.raises(UsageError, match="--group-column 'who'"):
        load_dataset(frame, task="regression")


def test_a_count_with_a_usual_value_is_no_id():
    counts = np.random.default_rng(0).geometric(0.3, 160)
    assert load_dataset(table(node_number=counts)).reading.options.group_column is None


def test_the_log_says_which_splits_were_drawn(caplog):
    caplog.set_level("INFO")
    load_dataset(table())
    assert "The validation and test examples were picked at random" in caplog.text
    load_dataset(table(split=["train"] * 120 + ["test"] * 40))
    assert "The validation examples were picked at random" in caplog.text
