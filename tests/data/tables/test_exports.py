"""Tables as loggers, spreadsheets and pandas write them."""

import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from rpe_jax import UsageError
from rpe_jax.data import data_to_predict, load_dataset
from tests.data.samples import as_csv, as_xyz
from tests.data.trained import read_raw, trained_on

HEADER = ["id", "time", "pulse", "label"]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def with_stored_values(path, stored):
    """Give each formula a value, as a spreadsheet program does."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(
                name, content.replace(b"<v />", stored).replace(b"<v></v>", stored).replace(b"<v/>", stored)
            )


def test_a_formula_needs_a_stored_value(tmp_path):
    path = tmp_path / "stays.xlsx"
    workbook(path, data=[HEADER, ["a", 0, 60, "p"], ["a", 1, "=C2+5", "p"]])
    with pytest.raises(UsageError, match="sheet 'data', cell C3: the formula has no stored value"):
        read_raw(path)
    with_stored_values(path, b"<v>65</v>")
    assert read_raw(path).inputs.features.tolist() == [[60], [65]]

    workbook(path, data=[HEADER, ["a", 0, 60, "p"], ["a", 1, "=C2+5", "p"]])
    with_stored_values(path, b"<v>0</v>")  # as XlsxWriter leaves it
    with pytest.raises(UsageError, match="cell C3"):
        read_raw(path)


def test_a_clock_format_may_pass_24_hours(tmp_path):
    hours = [0, 6.5, 24, 32.25, 1500]
    book = workbook(tmp_path / "stays.xlsx", data=[HEADER, *(["a", hour / 24, 60, "p"] for hour in hours)])
    for cell in book.active["B"][1:]:
        cell.number_format = "hh:mm"
    book.save(tmp_path / "stays.xlsx")
    np.testing.assert_allclose(read_raw(tmp_path / "stays.xlsx").inputs.offsets[:, 0] / 3600, hours)


def test_of_two_sheets_with_data_one_must_be_chosen(tmp_path):
    path = tmp_path / "sites.xlsx"
    workbook(path, notes=[["Two sites"]], north=[HEADER, ["a", 0, 60, "p"]], south=[HEADER, ["a", 0, 70, "p"]])
    with pytest.raises(UsageError, match=r"'north', 'south' .* have the same columns\. Choose one with --sheet"):
        read_raw(path)
    assert read_raw(path, sheet="South").inputs.features.tolist() == [[70]]


@pytest.fixture
def loggers(tmp_path):
    """Write a file for each of 12 loggers, from a header and a function of the hour and the level."""

    def write(name, head, row):
        (tmp_path / name).mkdir()
        for logger in range(12):
            rows = [row(hour, 10 * logger + hour**2) for hour in range(4)]
            (tmp_path / name / f"{logger}.csv").write_text("\n".join([head, *rows]) + "\n")
        (tmp_path / "labels.csv").write_text(as_csv([(n, n % 2) for n in range(12)], ("id", "label")))
        return load_dataset(tmp_path / name, labels=tmp_path / "labels.csv", feature_columns="level")

    return write


def test_rows_of_units_are_skipped(loggers, caplog):
    caplog.set_level("INFO")
    clean = loggers("clean", "time,level", "{},{}".format)
    assert loggers("units", "time,level\nh,mm\n,Avg", "{},{}".format).fingerprint == clean.fingerprint
    assert "2 rows have units or settings" in caplog.text
    with pytest.raises(UsageError, match="row 2, column 'time': the cell is empty"):
        loggers("gap", "time,level\n,17", "{},{}".format)


def test_unused_columns_may_share_a_name_and_id_may_count_the_rows(loggers, tmp_path):
    clean = loggers("clean", "time,level", "{},{}".format)
    untidy = loggers("untidy", "ID,time,level,note,note", lambda hour, level: f"{500 + hour},{hour},{level},x,")
    assert untidy.fingerprint == clean.fingerprint
    (one,) = data_to_predict(trained_on(untidy), tmp_path / "untidy/0.csv")
    assert one.split.inputs.tolist() == [[[0], [1], [4], [9]]]


@pytest.mark.parametrize("counter", ["", "index", "No."])
def test_row_numbers_never_join_labels(tmp_path, caplog, counter):
    caplog.set_level("INFO")
    (tmp_path / "molecules").mkdir()
    for number in range(1, 21):
        (tmp_path / f"molecules/{number}.xyz").write_text(as_xyz("HH", np.array([[0, 0, 0], [number, 0, 0]])))
    labels = pd.DataFrame({counter: range(30), "mol": [f"gdb_{n}" for n in range(1, 31)], "gap": np.arange(30) + 1.5})
    options = {"labels": tmp_path / "labels.csv", "label_column": "gap", "task": "regression"}
    labels.to_csv(tmp_path / "labels.csv", index=False)
    with pytest.raises(UsageError, match="Row numbers name no example"):
        load_dataset(tmp_path / "molecules", **options)

    labels.assign(mol=range(1, 31)).to_csv(tmp_path / "labels.csv", index=False)
    test = load_dataset(tmp_path / "molecules", **options).test
    np.testing.assert_array_equal(test.labels.ravel(), test.positions[:, 1, 0] + 0.5)
    assert "The column 'mol'" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: text.replace("\n", "\r\n").replace("north", '"north"'),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace("\np7,", "\n\np7,", 1) + "\n\n",
        lambda text: text.replace("\np7,", f"\n{text.splitlines()[0]}\np7,", 1),
        lambda text: text.replace(",north", ', "north"'),
        lambda text: f"A title\n{text}",
    ],
)
def test_a_large_file_gives_what_its_typed_frame_gives(tmp_path, change):
    """Arrow parses such a file, unless a row is irregular."""
    rng = np.random.default_rng(0)
    ids = np.arange(8000) // 20
    times = np.datetime64("2024-01-01") + np.cumsum(rng.integers(1, 999, len(ids))).astype("m8[s]")
    pulse = np.where(rng.random(len(ids)) < 0.1, np.nan, rng.normal(70, 9, len(ids)).round(2))
    frame = pd.DataFrame({"id": [f"p{n}" for n in ids], "time": times, "pulse": pulse, "label": ids % 2})
    frame["site"] = rng.choice(["north", "south"], len(ids))
    (tmp_path / "large.csv").write_bytes(change(frame.to_csv(index=False)).encode())
    assert load_dataset(tmp_path / "large.csv").fingerprint == load_dataset(frame).fingerprint


def test_a_fault_in_a_large_file_is_named_with_its_row(tmp_path):
    rows = [(f"p{n // 20}", n % 20, "high" if n == 20_000 else 60.5, n // 20 % 2) for n in range(24_000)]
    (tmp_path / "large.csv").write_text(as_csv(rows, HEADER))
    with pytest.raises(UsageError, match="row 20002, column 'pulse': 'high' is not a plain number"):
        load_dataset(tmp_path / "large.csv")


@pytest.mark.parametrize(
    ("cell", "message"), [("2024-01-01 09", "is not a date like the others"), ("2024-01-01 09:00Z", "no time zone")]
)
def test_a_late_time_of_another_form_is_refused_in_a_large_file(tmp_path, cell, message):
    rows = [(f"p{n // 20}", f"2024-01-01 09:{n % 20:02}", n % 7, n // 20 % 2) for n in range(12_000)]
    (tmp_path / "large.csv").write_text(as_csv([*rows, ("p0", cell, 1, 0)], HEADER))
    with pytest.raises(UsageError, match=message):
        load_dataset(tmp_path / "large.csv")


def test_an_empty_line_in_a_large_file_counts_as_a_row(tmp_path):
    rows = [(f"p{n // 20}", n % 20, "high" if n == 20_000 else 60.5, n // 20 % 2) for n in range(24_000)]
    (tmp_path / "large.csv").write_text(as_csv(rows, HEADER).replace("\np7,", "\n\np7,", 1))
    with pytest.raises(UsageError, match="row 20003, column 'pulse'"):
        load_dataset(tmp_path / "large.csv")


def test_a_category_may_be_missing_in_several_spellings(tmp_path):
    def load(*gaps):
        rows = [(n // 5, n % 5, [*gaps, "north", "south"][n % 4], n // 5 % 2) for n in range(100)]
        (tmp_path / "sites.csv").write_text(as_csv(rows, ["id", "time", "site", "label"]))
        return load_dataset(tmp_path / "sites.csv", group_column="none")

    assert load("", "NA").fingerprint == load("", "").fingerprint
