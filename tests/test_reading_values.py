"""Decoding of cell values: numbers, dates, categories, null tokens and labels."""

import csv
import math
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from helpers import decode_columns, get_finding, scan_dataset, write_file

import tabular
from tabular.config import ReadOptions
from tabular.data.files import csv_source, records
from tabular.data.files.location import LocalLocation


@pytest.fixture
def write_column(tmp_path):
    """Return a function that writes `cells` as column "v", with alternating labels."""

    def write_cells(cells, delimiter=","):
        with (tmp_path / "a.csv").open("w", newline="") as file:
            rows = [(cell, "ab"[n % 2]) for n, cell in enumerate(cells)]
            csv.writer(file, delimiter=delimiter).writerows([("v", "label"), *rows])
        return tmp_path / "a.csv"

    return write_cells


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(csv_source, "BLOCK_BYTES", 500)
    monkeypatch.setattr(csv_source, "HEAD_BYTES", 500)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "1.0", "+2", "1e3", " .5 ", "-2.5E-1"], [1, 1, 2, 1000, 0.5, -0.25]),
        (["1,5", "2", "1.234,5", "1,250"], [1.5, 2, 1234.5, 1.25]),
        (["1,234.5", "12", "1,234,567", "1,250"], [1234.5, 12, 1234567, 1250]),
        (["1 234", "1'234.5", "1\u00a0000", "\u22123"], [1234, 1234.5, 1000, -3]),
        (["$1,200.50", "-$3", "(4.5)", "7 €", "12.5%"], [1200.5, -3, -4.5, 7, 0.125]),
        (["1", "", " ", "NA", "null", "?", "#DIV/0!", "-", "None", "2"], [1, *[None] * 8, 2]),
        (["1", "inf", "-Infinity", "1e39"], [1, math.inf, -math.inf, math.inf]),
        (["1700000001", "1700000003", "1700000002"], [1700000001, 1700000003, 1700000002]),
        (["1", "#" * 255, "2"], [1, None, 2]),
        (["1 days 00:01:00", "0 days 00:00:01.5", "P2DT1S", "2:00:00"], [86460, 1.5, 172801, 7200]),
        (["(12%)", "12%-", "5%"], [-0.12, -0.12, 0.05]),
        (["１２．５", "3"], [12.5, 3]),
        (["$(12.50)", "($1)", "3.5-", "$ -", "R$ 2"], [-12.5, -1, -3.5, 0, 2]),
        (
            ["a", "A", "a", "A", "none", "None", "none"],
            ["a", "A", "a", "A", "none", "none", "none"],
        ),
        (["red", "ｒｅｄ", "red.", "red", "tan"], ["red", "red", "red", "red", "tan"]),
        (["007", "012", "7"], ["007", "012", "7"]),
        ([" red", "red ", "blue", "N/A"], ["red", "red", "blue", None]),
        (["caf\u00e9", "cafe\u0301", "caf\u00e9", "tea"], ["café", "café", "café", "tea"]),
        (["Paris", "PARIS", "Paris", "Rome"], ["Paris", "Paris", "Paris", "Rome"]),
        (["a", "A", "a", "A"], ["a", "A", "a", "A"]),
        (["AA", "Aa", "aa", "AA"], ["AA", "Aa", "aa", "AA"]),
        (["aB3x", "Ab3X", "qWe1", "zzK9"], ["aB3x", "Ab3X", "qWe1", "zzK9"]),
        (["1", "2", "3+", "3+", "1.0", "1"], ["1", "2", "3+", "3+", "1", "1"]),
    ],
)
def test_cells_decode_to_expected_values(write_column, cells, expected):
    assert decode_columns(write_column(cells))["v"] == expected


def test_decimal_separator_is_detected_per_column(tmp_path):
    columns = decode_columns(
        write_file(tmp_path / "a.csv", "p;c;label\n0.5;0,5;a\n1.250;1,250;b\n")
    )
    assert columns["p"] == [0.5, 1.25]
    assert columns["c"] == [0.5, 1.25]
    columns = decode_columns(
        write_file(tmp_path / "b.csv", "n;c;label\n999;0,5;a\n1.250;1,250;b\n")
    )
    assert columns["n"] == [999, 1250]


def test_ambiguous_comma_requires_decimal_option(write_column):
    path = write_column(["1,250", "3,500"], ";")
    with pytest.raises(
        tabular.InputError, match=r'"1,250" may have a decimal or a thousands .*decimal='
    ):
        scan_dataset(path)
    assert decode_columns(path, decimal=",")["v"] == [1.25, 3.5]
    assert decode_columns(path, decimal=".")["v"] == [1250, 3500]


def test_ambiguous_point_in_semicolon_file_requires_decimal_option(write_column, small_blocks):
    path = write_column(["944"] * 400 + ["1.441"], ";")
    with pytest.raises(tabular.InputError, match=r'"1.441" may have a decimal or a thousands'):
        scan_dataset(path)
    assert decode_columns(path, decimal=",")["v"][-1] == 1441


def test_decimal_comma_is_detected_late_in_block(write_column):
    assert decode_columns(write_column(["0"] * 2_500 + ["10,5"], ";"))["v"][-1] == 10.5


def test_epoch_seconds_mixed_with_zeros_keep_precision(write_column):
    values = scan_dataset(write_column([0, 1700000001, 0, 1700000002, 0])).sample.numeric[:, 0]
    assert values[3] - values[1] == 1


def test_float16_interval_and_period_dtypes_are_supported():
    frame = pd.DataFrame(
        {"half": np.float16([1, 2, 3, 4]), "label": pd.cut([1, 2, 8, 9], [0, 5, 10])}
    )
    frame["month"] = pd.period_range("2024-01", periods=4, freq="M")
    for data in (frame, pd.concat([frame] * 5).iloc[[0, 5, *range(18)]]):
        dataset = scan_dataset(data)
        assert [column.kind for column in dataset.schema.columns] == ["numeric", "date"]
        assert dataset.schema.classes == ("(0, 5]", "(5, 10]")


def test_inference_values_are_normalized_to_training_vocabulary():
    train_frame = pd.DataFrame(
        {"city": ["New York", "Oslo"], "flag": [True, False], "zip": ["007", "012"]}
    )
    train_frame = train_frame.assign(day=["2024-03-05", "2024-03-06"], label=["a", "b"])
    dataset = tabular.scan(train_frame, "label")
    inference_frame = train_frame.assign(
        city=["New\u00a0 York", "Ｏｓｌｏ"], flag=[1, 0], zip=[7, 12], day="05/03/2024"
    )

    def read_codes(data, **options):
        batch = next(iter(tabular.input_fn(dataset, "infer", data=data, **options)))
        return batch["codes"].numpy()

    assert np.array_equal(read_codes(inference_frame, date_order="dmy"), read_codes(train_frame))
    with pytest.raises(tabular.InputError, match="day and month cannot be told apart"):
        read_codes(inference_frame)


def test_na_option_adds_null_tokens(write_column):
    path = write_column(["1", "-999", "-999.0", "dunno", "2"])
    assert decode_columns(path, na=["-999", "dunno"])["v"] == [1, None, None, None, 2]


@pytest.mark.parametrize(
    ("early_cell", "late_cells", "expected"),
    [
        ("", ["red", "blue"], ["red", "blue"]),
        ("", ["1700000001", "1700000002"], [1700000001, 1700000002]),
        ("3", ["1.5", "2"], [1.5, 2]),
        ("3", ["1,5", "n/a"], [1.5, None]),
        ("10", ["007", "012"], ["007", "012"]),
        ("3", ["A", "B"], ["A", "B"]),
    ],
)
def test_column_type_is_inferred_from_later_blocks(
    write_column, small_blocks, early_cell, late_cells, expected
):
    assert decode_columns(write_column([early_cell] * 400 + late_cells * 50))["v"][-2:] == expected


def test_dates_and_invalid_number_are_detected_in_later_blocks(write_column, small_blocks):
    path = write_column([""] * 400 + ["2024-01-02", "2024-03-04"])
    assert scan_dataset(path).schema.columns[0].kind == "date"
    with pytest.raises(tabular.InputError, match='line 402, column "v": "12,5O" is not'):
        scan_dataset(write_column([f"{n % 7}.5" for n in range(400)] + ["12,5O"]))


def test_unknown_null_token_in_numeric_column_raises_input_error(write_column):
    with pytest.raises(tabular.InputError, match=r'na=\["unknown"\]'):
        scan_dataset(write_column([f"{n}.5" if n % 2 else "unknown" for n in range(200)]))


TIMESTAMPS = pd.to_datetime(["2024-01-02 03:04", "2023-12-25 15:30", "2024-02-29 00:00"])


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%dT%H:%M:%S.000Z",
        "%Y/%m/%d %H:%M",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y %H:%M:%S",
        "%d-%b-%Y %H:%M",
        "%Y-%m-%d %H:%M:%S,000 EST",
        "%d%b%Y:%H:%M:%S",
        "%a, %B %d, %Y %H:%M +00:00",
    ],
)
def test_date_formats_decode_to_same_features(write_column, date_format):
    columns = decode_columns(write_column(TIMESTAMPS.strftime(date_format)))
    assert columns["v weekday"] == [1, 0, 3]
    assert columns["v hour"] == pytest.approx([3 + 4 / 60, 15.5, 0])
    assert columns == decode_columns(pd.DataFrame({"v": TIMESTAMPS, "label": list("aba")}))


def test_repeated_dates_keep_row_alignment(write_column):
    columns = decode_columns(
        write_column(["2 Jan 2024", "", "5 Jan 2024", "2 Jan 2024", "", "1 Jan 2024"])
    )
    assert columns["v weekday"] == pytest.approx([1, None, 4, 1, None, 0])


def test_date_order_is_inferred_from_any_row_or_reported_as_ambiguous(write_column, small_blocks):
    ambiguous_dates = ["01/02/2024", "03/04/2024"] * 100
    assert (
        decode_columns(write_column([*ambiguous_dates, "25/12/2024"]))["v weekday"][0] == 3
    )  # 1 February
    assert (
        get_finding(tabular.check(write_column(ambiguous_dates), "label"), "date_ambiguous")[
            "status"
        ]
        == "warn"
    )
    result = tabular.check(write_column(ambiguous_dates), "label", date_order="dmy")
    assert get_finding(result, "date_ambiguous")["status"] == "pass"


@pytest.mark.parametrize(
    ("cells", "expected_counts"),
    [
        (["1", "1.0", "0", "1", "0.0", "0"], {"0": 3, "1": 3}),
        (["-1", "1", "10", "2"], {"-1": 1, "1": 1, "2": 1, "10": 1}),
        (["yes", "YES", " yes", "no", ""], {"no": 1, "yes": 3}),
        (["a", "A", "a"], {"A": 1, "a": 2}),
        (["None", "Mild", "None"], {"Mild": 1, "None": 2}),
    ],
)
def test_labels_are_normalized_and_counted(tmp_path, cells, expected_counts):
    text = "x,label\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells))
    label_counts = scan_dataset(write_file(tmp_path / "a.csv", text)).profile.labels
    assert list(label_counts.items()) == list(expected_counts.items())


def test_merged_category_aliases_are_reported(write_column):
    result = tabular.check(write_column(["Y"] * 50 + ["N"] * 50 + ["y"]), "label")
    assert get_finding(result, "spelling_merged")["evidence"]["merged"] == {"v": {"y": "Y"}}


def test_high_cardinality_columns_have_bounded_value_counts():
    indices = np.arange(260_000)
    frame = pd.DataFrame(
        {"key": np.where(indices % 2, "common", indices.astype(str) + np.array("k", object))}
    )
    frame["note"] = "the note of row " + pd.Series(indices).astype(str)
    frame["label"] = indices % 3
    dataset = scan_dataset(frame)
    assert len(dataset.statistics.value_counts["key"]) <= 50_000
    assert [(column.kind, column.values) for column in dataset.schema.columns] == [
        ("categorical", ("common",)),
        ("text", ()),
    ]


@pytest.mark.parametrize("cell", ["-1", "", "inf"])
def test_invalid_weight_raises_input_error(write_column, cell):
    with pytest.raises(tabular.InputError, match='line 3, column "v": a weight'):
        scan_dataset(write_column(["1", cell, "2"]), weight="v")


def test_decimal_separator_in_later_block_applies_to_previous_rows(write_column, small_blocks):
    cells = ["7"] * 300 + ["1.000", "1,250"] + ["7"] * 300
    assert decode_columns(write_column([*cells, "0,5"]))["v"][300:302] == [1000, 1.25]
    assert decode_columns(write_column([*cells, "0.5"]))["v"][300:302] == [1, 1250]


def test_ambiguous_file_uses_formats_detected_in_other_files(tmp_path):
    ambiguous_path = write_file(tmp_path / "a.csv", "v;d;label\n1,250;01/02/2024;a\n")
    unambiguous_path = write_file(tmp_path / "b.csv", "v;d;label\n0,5;13/02/2024;b\n")
    columns = decode_columns([ambiguous_path, unambiguous_path])
    assert columns["v"] == [1.25, 0.5]
    assert columns["d weekday"] == [3, 1]


def test_date_order_of_one_column_applies_to_other_columns(tmp_path):
    path = write_file(
        tmp_path / "a.csv", "p,q,label\n01/02/2024,13/02/2024,a\n02/02/2024,01/03/2024,b\n"
    )
    assert decode_columns(path)["p weekday"] == [3, 4]
    assert get_finding(tabular.check(path, "label"), "date_ambiguous")["status"] == "pass"


def test_two_digit_year_is_detected_in_first_or_last_position(write_column):
    days = pd.date_range("2022-01-01", "2024-12-31", 60).normalize()
    for date_format, status in (("%y-%m-%d", "warn"), ("%d-%m-%y", "pass")):
        path = write_column(days.strftime(date_format))
        assert decode_columns(path)["v weekday"] == days.day_of_week.tolist()
        assert get_finding(tabular.check(path, "label"), "date_ambiguous")["status"] == status


def test_numbers_mixed_with_alphanumeric_codes_are_categorical(write_column):
    cells = [f"V{n % 7}" if n % 25 == 0 else 400 + n % 170 for n in range(200)]
    assert scan_dataset(write_column(cells)).schema.columns[0].kind == "categorical"


def test_identifier_and_text_detection_uses_all_rows(small_blocks, tmp_path):
    rows = np.arange(3_000)
    frame = pd.DataFrame(
        {
            "note": np.where(rows < 300, "none", "the note of row " + pd.Series(rows).astype(str)),
            "shop": "the shop on street " + pd.Series(rows % 100).astype(str),
            "user_id": pd.Series(rows * 7 + 1_000).mask(rows == 5),
            "label": rows % 2,
        }
    )
    columns = scan_dataset(write_file(tmp_path / "a.csv", frame)).schema.columns
    assert [column.kind for column in columns] == ["text", "categorical", "ignored"]


def test_distinct_headerless_rows_are_not_reported_as_duplicates(tmp_path):
    text = "".join(f"{n * 1.37 % 5:.4f},{n % 2}\n" for n in range(40))
    result = tabular.check(write_file(tmp_path / "a.csv", text), "c1")
    assert get_finding(result, "duplicate_rows")["evidence"]["share"] == 0


def test_error_lists_all_invalid_columns_with_working_flags(tmp_path, cli):
    rows = [f"{n}.5;{n}.25;{n % 2}" for n in range(200)] + ["n/k;1;0", "tbd;it's off;1"]
    path = write_file(tmp_path / "a.csv", "\n".join(["p;q;label", *rows]))
    lines = cli("check", path, "--label", "label")[1]["error"].splitlines()
    assert [re.search(r'column "(.)"', line)[1] for line in lines] == ["p", "q"]
    suggested_flags = [
        shlex.split(re.search(r"pass (--na .*) or --on-bad", line)[1]) for line in lines
    ]
    assert (
        cli("check", path, "--label", "label", *suggested_flags[0], *suggested_flags[1])[1]["rows"]
        == 202
    )


def test_different_format_after_many_plain_cells_is_decoded(write_column):
    assert decode_columns(write_column([*map(str, range(300)), "$1,200.50"]))["v"][-2:] == [
        299,
        1200.5,
    ]
    weekdays = decode_columns(write_column(["2024-01-01", "2024-01-02"] * 150 + ["31 Jan 2024"]))[
        "v weekday"
    ]
    assert weekdays[-2:] == [1, 2]


@pytest.mark.parametrize(
    ("text", "expected_indices"),
    [
        ("1,x,2\n10,y,0\n", []),
        ("07,x,2\n1,y,2\n", [0]),
        ("1,05/01,2\r\n1,y, 02\r\n", [1, 2]),
        ('1,"x,y\nz,w",2\n"01",y,2\n', [0]),
        ("1,x,2\n\n1,05,2\n", [0, 1, 2]),  # a different field count shifts the column indices
        ("1,x\n1,05,2,3\n", [0, 1, 2]),
    ],
)
def test_leading_zero_marks_only_its_column_as_possibly_zero_padded(
    tmp_path, text, expected_indices
):
    path = write_file(tmp_path / "a.csv", 'a,b,c\n1,"x",2\n')
    dialect = csv_source.CsvSource(LocalLocation(path), ReadOptions()).dialect
    indices = [
        index for index in range(3) if records.may_be_zero_padded(text.encode(), dialect, [index])
    ]
    assert indices == expected_indices
