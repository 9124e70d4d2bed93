import datetime
import gzip

import numpy as np
import pytest

from rpe_jax import UsageError
from rpe_jax.data import load_dataset
from rpe_jax.data.formats import open_reader
from tests.data.samples import as_csv, events
from tests.data.trained import trained_on

ROWS = events(20)
CLEAN = as_csv(ROWS)
SEMICOLONS = as_csv(ROWS, separator=";").replace(".", ",")


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        (tmp_path / "events.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_dataset(tmp_path / "events.csv", validation_fraction=0, group_column="none", **options)

    return load


def dated(form, hours=0, separator=";"):
    zone = datetime.timezone(datetime.timedelta(hours=hours))
    rows = [(r[0], datetime.datetime.fromtimestamp(r[1], zone).strftime(form), *r[2:]) for r in ROWS]
    return as_csv(rows, separator=separator)


def test_the_values_are_those_of_the_file(load):
    rows = [("b", 1_700_000_000.003, "y", 2.5, "NA", "train"), ("b", 1_700_000_000.001, "x", -1, "NA", "train")]
    rows += [("a", 1_600_000_000, "x", 7, "01", "Train"), ("c", 5, "y", 0, "01", "test")]
    data = load(as_csv(rows, ("id", "time", "kind", "value", "label", "split")), position_unit=0.001, missing_values="")
    assert (data.class_names, data.train.labels.tolist()) == (("01", "NA"), [0, 1])
    assert data.train.mask.tolist() == [[True, False], [True, True]]
    assert data.train.positions[1, :, 0].tolist() == [0, 2]
    assert data.train.inputs[data.train.mask].tolist() == [[1, 0, 7], [1, 0, -1], [0, 1, 2.5]]


@pytest.mark.parametrize(
    "content",
    [
        SEMICOLONS,
        SEMICOLONS.replace("\n", "\r\n").encode("cp1252"),
        "sep=;\n" + SEMICOLONS.replace("-", "\N{MINUS SIGN}"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n\n,,,\n"),
        "Events, exported 2024;;\nlabel\n\n" + CLEAN,
        as_csv(ROWS, (" ID", "Time ", "KIND", "Value", "Label"), " , "),
        as_csv([(n, *row) for n, row in enumerate(ROWS)], ("", "id", "time", "kind", "value", "label")),
        as_csv([(f'"{n}"', *row) for n, row in enumerate(ROWS, 1)]),
        as_csv([row[::-1] for row in ROWS[::-1]], ("label", "value", "kind", "time", "id")),
        as_csv(ROWS[:9]) + as_csv(ROWS[9:]),
        as_csv([(r[0], f'"{r[1]:,}"', *r[2:]) for r in ROWS]),
        gzip.compress(CLEAN.encode()),
        dated("%Y-%m-%d %H:%M:%S.%f"),
        dated("%Y-%m-%dT%H:%M:%S.%f%z", hours=2),
        dated("%d.%m.%Y %H:%M:%S,%f"),
        dated("%d/%m/%Y %H:%M:%S.%f GMT%z", hours=-3),
        dated("%m/%d/%y %I:%M:%S.%f %p"),
        dated("%d %b %Y %H:%M:%S.%f"),
    ],
    ids=range(21),
)
def test_a_file_as_people_save_it_equals_the_clean_one(load, content):
    clean, found = load(CLEAN), load(content)
    assert (found.fingerprint, found.class_names) == (clean.fingerprint, ("früh", "spät"))


def test_flags_name_the_columns(load):
    text = as_csv(ROWS, ("Case No", "When", "kind", "value", "Outcome"))
    with pytest.raises(UsageError, match=r"--example-column\. .*'Case No', 'When'"):
        load(text)
    names = {"example_column": "case_no", "position_columns": "when", "label_column": "OUTCOME"}
    assert load(text, **names).fingerprint == load(CLEAN).fingerprint
    data = load(text, **names, feature_columns=["value"], category_columns=["value"])
    assert data.train.inputs.shape[-1] == len({row[3] for row in ROWS})


def small(*cells, column="value", separator=";"):
    rows = [{"id": n, "time": 0, "value": n, "label": "ab"[n % 2]} | {column: cells[n % len(cells)]} for n in range(10)]
    return "A title\n" + as_csv([row.values() for row in rows], rows[0], separator)


def test_what_is_open_is_settled_by_an_option(load):
    for mark, low in ("point", 1234), ("comma", 1.234):
        assert load(small("1,234", "5"), decimal=mark).train.inputs[0, 0, 0] == pytest.approx(low)
    text = small("01/02/2024", column="time")
    for order, days in ("day-first", 31), ("month-first", 1):
        data = load(text, date_order=order, position_origin="zero", position_unit=86400)
        assert data.train.positions[0, 0, 0] == (datetime.date(2024, 1, 1) - datetime.date(1970, 1, 1)).days + days
    assert load(small("да", "нет", column="label").encode("cp1251"), text_encoding="cp1251").class_names[0] == "да"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (small("5", "1,234"), "row 4, column 'value': '1,234' may have decimals or thousands"),
        (small("5", "1.234"), "row 4, column 'value': '1.234' may have decimals or thousands"),
        (small("1.5", "2,5"), "row 4, column 'value': '2,5' needs a decimal comma, but row 3"),
        (small("1", "inf"), "row 4, column 'value': 'inf' is infinite"),
        (small("1", "", column="time"), "row 4, column 'time': the cell is empty"),
        (small("a", "NaN", column="label"), "row 4, column 'label': 'NaN' means a missing value"),
        (small("1", "low", "high"), "row 4, column 'value': 'low' is not a plain number.*--category-columns"),
        (small("12 kg", "3 kg"), "row 3, column 'value': '12 kg' is not a plain number"),
        (small("1e99", "1"), "too large for float32"),
        (small("2024-01-01"), "row 3, column 'value': .* is a date, which can only be a position"),
        (small("01/02/2024", column="time"), "row 3, column 'time': .*--date-order"),
        (small("13/02/2024", "02/13/2024", column="time"), "row 4, .* is not day-first, as row 3 is"),
        (small("24/01/30", column="time"), "--date-order day-first or year-first"),
        (small("2024-01-05 10-10-00", column="time"), "row 3, .* Write a position as"),
        (small("59:50", "1:00:10", column="time"), "row 4, .* is not a time like '59:50'"),
        (small("12.5 km/h", "EUR 3.10"), "row 3, column 'value': .* is not a plain number"),
        (small("2024-02-30", column="time"), "row 3, .* is not a date"),
        (small("2024-02-03", "2024-02-03", "now", column="time"), "row 5, .*'now' is not a date"),
        (small("2024-02-03 10:00Z", "2024-02-03 10:00", column="time"), "row 4, .* has no time zone"),
        (small("x", column="id"), "row 4, column 'label': 'b' differs from 'a' in row 3.*--task token-"),
        (as_csv([(n, *row) for n, row in enumerate(ROWS)]), "row 2, column 6: .* give it a name in the header"),
        ("time,value,label\n1,2,a\n2,3,b\n", "--example-column.* one long series"),
        (small("1", "2,5", separator=","), "row 4, column 5: the row has more cells"),
        (small("1", '"2'), "row 4: a quote"),
        (small("a", column="label"), "only one class"),
        (small("train", "later", column="split"), "row 4, column 'split'"),
        (CLEAN.replace("value", "Kind").replace("kind", "Kind"), "2 columns called 'Kind'"),
        (CLEAN.replace("value", ""), "row 2, column 4: the column has a value but no name"),
        ("id,time,label\n", "no rows under its header"),
        ("\n\n", "is empty"),
        (bytes(range(256)), "is not a folder, an .npz file, or CSV"),
    ],
    ids=range(31),
)
def test_a_fault_is_named_with_its_row_and_column(load, text, message):
    with pytest.raises(UsageError, match=message):
        load(text)


def test_a_cell_may_not_contradict_an_option(load):
    with pytest.raises(UsageError, match=r"row 4, .*'1,25' does not have the decimal point"):
        load(small("1.250", "1,25"), decimal="point")
    with pytest.raises(UsageError, match=r"row 4, .* is not month-first, as was asked for"):
        load(small("01/02/2024", "13/01/2024", column="time"), date_order="month-first")


@pytest.mark.parametrize("cell", ["20240201", "24/02/01", "2024/2/1", "Feb 1, 2024", "2024-02-01 02:00 UTC+02:00"])
def test_other_ways_to_write_a_day(load, cell):
    data = load(small(cell, column="time"), date_order="year-first", position_origin="zero", position_unit=86400)
    assert data.train.positions[0, 0, 0] == (datetime.date(2024, 2, 1) - datetime.date(1970, 1, 1)).days


def test_a_new_file_inherits_the_decimal_mark_only_with_the_separator(load, tmp_path):
    reading = load(small("0,5", "1")).reading
    for separator, expected in (";", 1250), (",", 1.25):
        (tmp_path / "new.csv").write_text(small("1.250", separator=separator))
        assert open_reader(tmp_path / "new.csv", reading.options).read(reading).inputs.features[0, 0] == expected


def test_spellings_of_one_category_are_one_feature(load):
    assert load(small("Open", "open ", "shut", "open")).reading.categories == {"value": ["open", "shut"]}
    assert load(small("Open", "open", "shut"), spellings="keep").train.inputs.shape[-1] == 3
    with pytest.raises(UsageError, match=r"'CO' and 'Co' may be one or several\. Add --spellings"):
        load(small("Co", "CO"))
    assert load(small("m", "M", "f"), spellings="merge").train.inputs.shape[-1] == 2


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (("1", "1.0", "0"), ("0", "1")),
        (("sick", "Sick.", "sick", "well"), ("sick", "well")),
        (("01", "1"), ("01", "1")),
    ],
)
def test_spellings_of_one_class_are_one_class(load, labels, classes):
    assert load(small(*labels, column="label")).class_names == classes


def test_large_features_keep_their_resolution(load):
    data = load(small("1700000000.25", "1700000000.5"))
    assert np.unique(data.train.inputs).tolist() == [0, 0.25]


def test_every_feature_has_its_name(load):
    rows = [("a", 1, 7, "y", "", "p", "train"), ("a", 2, 8, "x", 4, "p", "train"), ("b", 1, 9, "x", 6, "q", "train")]
    data = load(
        as_csv([*rows, ("c", 1, 9, "x", 7, "q", "test")], ("id", "time", "w", "kind", "dose", "label", "split"))
    )
    names = trained_on(data, 0).schema.export_steps()["feature_names"]
    first_token = dict(zip(names, data.train.inputs[0, 0].tolist(), strict=True))
    assert first_token == {"w": 7, "kind=x": 0, "kind=y": 1, "dose": 5, "dose measured": 0}
