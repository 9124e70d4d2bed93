"""What could be misread in silence: times, row numbers, missing values and ids."""

import datetime

import numpy as np
import pytest

from rpe_jax import UsageError
from tests.data.samples import as_csv
from tests.data.trained import read_raw

MOMENTS = [datetime.datetime(2024, 2, 28, 23, 59, 58) + datetime.timedelta(seconds=n) for n in (0, 3, 200_000)]


@pytest.fixture
def read(tmp_path):
    def read(columns, encoding="utf-8", **options):
        count = len(next(iter(columns.values())))
        columns = {"id": ["a"] * count, "time": range(10, 10 + count), "label": ["p"] * count} | columns
        names = sorted(columns, key=bool)  # a nameless column comes first
        (tmp_path / "table.csv").write_text(as_csv(zip(*map(columns.get, names), strict=True), names, ";"), encoding)
        return read_raw(tmp_path / "table.csv", **options).inputs

    return read


def written(form):
    return [moment.strftime(form) for moment in MOMENTS]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"time": written("%Y%m%d%H%M%S")}, {}),
        ({"time": written("%m/%d/%Y, %I:%M:%S\N{NARROW NO-BREAK SPACE}%p")}, {}),
        ({"time": written("%H:%M:%S"), "date": written("%Y-%m-%d")}, {}),
        ({"time": written("%I:%M:%S %p"), "date": written("%d%m%Y")}, {"time_format": "%d%m%Y"}),
        ({"time": written("%j/%Y %Hh%Mm%S")}, {"time_format": "%j/%Y %Hh%Mm%S"}),
        ({"time": [moment - MOMENTS[0] for moment in MOMENTS]}, {}),
        ({"time": ["0 days 00:00:00", "0 days 00:00:03", "2 days 07:33:20"]}, {}),
        ({"time": ["00:00:00", "00:00:03", "55:33:20"]}, {}),
        ({"time": written("%Y-%m-%d %X")}, {"encoding": "utf-16-le", "text_encoding": "utf-16-le"}),
    ],
    ids=range(9),
)
def test_times_keep_their_distances(read, caplog, columns, options):
    assert read(columns, **options).offsets.tolist() == [[0], [3], [200_000]]
    assert "midnight" not in caplog.text


@pytest.mark.parametrize(
    ("times", "advice", "option", "gap"),
    [
        (["202312", "202401"], "--time-format %Y%m", {"time_format": "%Y%m"}, 31 * 86400),
        (["202312", "202401"], "--time-format number", {"time_format": "number"}, 89),
        (["095959", "100000"], "--time-format %H%M%S", {"time_format": "%H%M%S"}, 1),
        (["0959", "1000"], "--time-format %H%M", {"time_format": "%H%M"}, 60),
        (["24.03.01", "24.03.02"], "--date-order day-first or year-first", {"date_order": "year-first"}, 86400),
    ],
)
def test_a_doubtful_time_is_settled_by_the_option_that_is_named(read, times, advice, option, gap):
    with pytest.raises(UsageError, match=f"row 2, column 'time'.*{advice}"):
        read({"time": times})
    assert read({"time": times}, **option).offsets[1, 0] == gap


@pytest.mark.parametrize("times", [["1959", "2000"], ["0001", "0002"], ["100000", "110000"]])
def test_years_counts_and_round_numbers_stay_numbers(read, times):
    assert read({"time": times}).offsets[1, 0] == int(times[1]) - int(times[0])


@pytest.mark.parametrize("options", [{}, {"time_format": "%m/%d/%y"}])
def test_years_of_two_digits_may_not_straddle_the_century(read, options):
    with pytest.raises(UsageError, match="has a year of two digits"):
        read({"time": ["12/31/68", "01/01/69"]}, **options)


@pytest.mark.parametrize(
    ("times", "options", "refused"),
    [
        (["20:00", "22:00", "02:00"], {}, True),
        (["14:00", "15:00", "04:00"], {}, True),
        (["2330", "0015"], {"time_format": "%H%M"}, True),
        (["09:00", "17:00", "10:00"], {}, False),
        (["00:00", "20:00", "48:00"], {}, False),
        (["00:00", "20:00"], {"time_format": "elapsed"}, False),
    ],
)
def test_times_that_may_pass_midnight_are_refused(read, times, options, refused):
    if refused:
        with pytest.raises(UsageError, match=f"'{times[-1]}' has no date.*midnight.*--time-format elapsed"):
            read({"time": times}, **options)
    else:
        assert len(read({"time": times}, **options).offsets) == len(times)


@pytest.mark.parametrize(
    ("name", "numbers"),
    [("", [0, 1, 0]), ("Unnamed: 0", [4, 5, 9]), ("X", [1, 2, 3]), ("ROW_ID", [7, 8, 9]), ("No.", [1, 2, 3])],
)
def test_row_numbers_are_left_out(read, caplog, name, numbers):
    caplog.set_level("INFO")
    assert read({name: numbers, "value": [5, 6, 8]}).features.tolist() == [[5], [6], [8]]
    assert "left out" in caplog.text


@pytest.mark.parametrize("order", ["counted", "filtered", "shuffled", "reversed"])
def test_a_counter_under_any_name_is_left_out(read, order):
    rng = np.random.default_rng(0)
    numbers = np.arange(500, 560)
    entries = {
        "counted": numbers,
        "filtered": np.sort(rng.choice(numbers, 45, replace=False)),
        "shuffled": rng.permutation(numbers),
        "reversed": numbers[::-1],
    }[order]
    pulse = rng.integers(50, 120, len(entries))
    assert read({"entry": entries, "pulse": pulse}).features.tolist() == pulse[:, None].tolist()
    assert read({"entry": entries}, feature_columns="entry").features.tolist() == entries[:, None].tolist()


def test_a_column_that_numbers_the_examples_is_left_out(read):
    examples = np.arange(30).repeat(2)
    columns = {"id": [f"e{n}" for n in examples], "case": 100 + examples, "stay_id": 7919 * examples % 1000}
    assert read(columns | {"pulse": 60 + examples % 7}).features.shape == (60, 1)


def test_missing_values_are_data(read):
    cells = ["1.5", "", "NA", "nan", "-999.0", "unknown"]
    features = read({"value": cells, "kind": ["x", "y", "", "x", "x", "x"]}, missing_values=[-999, "unknown"]).features
    np.testing.assert_array_equal(features[:, 2], [1.5, *[np.nan] * 5])
    assert features[:3, :2].tolist() == [[1, 0], [0, 1], [0, 0]]


@pytest.mark.parametrize("column", ["id", "label"])
def test_a_missing_name_or_label_is_an_error_with_its_row(read, column):
    with pytest.raises(UsageError, match=rf"row 3, column '{column}': 'NA' means a missing value.*--missing-values"):
        read({column: ["a", "NA"]})


@pytest.mark.parametrize("end", ["", "\n"])
def test_a_file_that_is_cut_inside_its_last_row_is_refused(tmp_path, end):
    (tmp_path / "table.csv").write_text(f"id,label,time,a,b\nx,p,1,5,6\nx,p,2,7{end}")
    with pytest.raises(UsageError, match=r"row 3: the last row has fewer cells.*cut off"):
        read_raw(tmp_path / "table.csv")


def test_rows_may_leave_out_their_empty_last_cells(tmp_path):
    (tmp_path / "table.csv").write_text("id,label,time,a,b\nx,p,1,5\nx,p,2,9,6\nx,p,3,7\n")
    np.testing.assert_array_equal(read_raw(tmp_path / "table.csv").inputs.features, [[5, np.nan], [9, 6], [7, np.nan]])


def test_a_nul_is_named_with_its_line(tmp_path):
    (tmp_path / "table.csv").write_text("id,label,time,a,b\nx,p,1,5,6\nx,p,2,7,8\0\n")
    with pytest.raises(UsageError, match="line 3 has a NUL"):
        read_raw(tmp_path / "table.csv")


def test_the_date_line_parts_no_neighbours(read):
    places = {"Lat": [0, 0, 60, 60, 90, 90], "Lon": [179.9, -179.9, 10, 10.2, 0, 123]}
    points = read(places, position_columns=["Lon", "Lat"]).positions("zero")
    np.testing.assert_allclose(np.linalg.norm(points[::2] - points[1::2], axis=1), [0.2, 0.1, 0], atol=1e-6)
    with pytest.raises(UsageError, match="'91' is not an angle of at most 90"):
        read({"Lat": [0, 91], "Lon": [0, 0]}, position_columns=["Lon", "Lat"])


def test_numbers_in_a_wrapping_are_not_categories(read):
    with pytest.raises(UsageError, match="nearly every cell differs: 12 of 12"):
        read({"value": [f"tensor({n}.5)" for n in range(12)]})
