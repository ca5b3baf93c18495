"""Hive-partitioned directories, and bundled reading of many small files."""

import gzip
import time

import numpy as np
import pandas as pd
import pytest
from helpers import (
    QUICK_OPTIONS,
    SAMPLE,
    decode_columns,
    get_finding,
    make_frame,
    scan_dataset,
    write_file,
    write_partitioned,
)

import tabular
from tabular.config import ReadOptions
from tabular.data.files import bundle, reader
from tabular.errors import InputError
from tabular.util.parallel import open_job_group_runner

FRAME = make_frame(400).assign(year=np.tile([2023, 2024], 200))


@pytest.fixture(scope="module")
def partitioned_model(tmp_path_factory):
    """Return a model trained on FRAME, partitioned by "colour", below the directory "try=3"."""
    directory = tmp_path_factory.mktemp("partitioned")
    write_partitioned(directory / "try=3" / "in", FRAME, ["colour"])
    return tabular.train(directory / "try=3" / "in", "label", directory / "run", **QUICK_OPTIONS)


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".parquet"])
@pytest.mark.parametrize("keys", [["year"], ["year", "colour", "label"]])
def test_partition_keys_become_columns(tmp_path, keys, suffix):
    combined_path = write_file(
        tmp_path / "combined.csv", write_partitioned(tmp_path / "in", FRAME, keys, suffix)
    )
    assert (
        decode_columns("in") == decode_columns("in/**/*" + suffix) == decode_columns(combined_path)
    )


def test_partition_names_are_unescaped_and_default_partition_is_null(tmp_path):
    for name in ("a%2Fb%3Dc%20d", "x+y", "__HIVE_DEFAULT_PARTITION__"):
        (directory := tmp_path / "in" / f"the%3Aregion={name}").mkdir(parents=True)
        write_file(directory / "0.csv", FRAME[:40])
    assert decode_columns("in")["the:region"][::40] == [None, "a/b=c d", "x+y"]


def test_partition_key_can_be_time_column(tmp_path):
    days = pd.date_range("2024-01-01", periods=40).strftime("%Y-%m-%d").repeat(10)
    write_partitioned(tmp_path / "in", FRAME.assign(day=days), ["day"])
    result = tabular.check("in", "label", time="day")
    assert result.split["way"] == "time"
    assert result.columns["day"].kind == "date"


def test_partition_key_above_input_path_is_read_only_if_model_requires_it(
    partitioned_model, tmp_path
):
    write_partitioned(tmp_path / "try=3" / "in", FRAME, ["colour"])
    assert scan_dataset("try=3/in").schema.header[-2:] == ("year", "colour")
    red_rows = FRAME[FRAME.colour == "red"].reset_index(drop=True)
    file_predictions = partitioned_model.predict("try=3/in/colour=red/part-0.csv")
    expected = partitioned_model.predict(red_rows)
    assert np.allclose(file_predictions.probability_yes, expected.probability_yes)


def test_file_columns_take_precedence_over_partition_keys(model, tmp_path):
    (tmp_path / "plan=none/new=1").mkdir(parents=True)
    write_file(tmp_path / "plan=none/new=1/a.csv", SAMPLE.read_bytes())
    assert model.predict("plan=none").equals(model.predict(SAMPLE))


def test_generated_column_names_exclude_partition_keys(tmp_path):
    for year, rows in FRAME.groupby("year"):
        (directory := tmp_path / "in" / f"year={year}").mkdir(parents=True)
        rows.drop(columns="year").to_csv(directory / "0.csv", header=False, index=False)
    model = tabular.train("in", "c3", **QUICK_OPTIONS)
    assert model.schema.header == ("c0", "c1", "c2", "c3", "year")
    assert model.evaluate("in").rows == 400


def test_partition_key_missing_from_some_files_is_reported(tmp_path):
    write_partitioned(tmp_path / "in", FRAME, ["year"])
    write_file(tmp_path / "in/more.csv", FRAME.drop(columns="year"))
    result = tabular.check("in", "label")
    assert result.rows == 800
    assert "year" not in result.columns
    assert get_finding(result, "partition_uneven")["status"] == "warn"


def write_small_files(directory, frame, transforms):
    """Write 20 gzip files of 20 rows. `transforms` maps a file index to a function of its text."""
    directory.mkdir()
    for index in range(20):
        text = transforms.get(index, str)(frame[index * 20 : index * 20 + 20].to_csv(index=False))
        (directory / f"{index}.csv.gz").write_bytes(gzip.compress(text.encode()))


def swap_day_and_month(text):
    return pd.Series([text]).str.replace(r"(\d\d)/(\d\d)/", r"\2/\1/", regex=True)[0]


FRAME_WITH_DATES = FRAME.assign(day=pd.date_range("2024-01-01", periods=400).strftime("%m/%d/%Y"))
TRANSFORMS = {
    "none": str,
    "footer": lambda text: text + "Total,,,,,\n",
    "empty rows": lambda text: text.replace("\n", "\n\n", 3),
    "no final newline": str.rstrip,
    "day-first dates": swap_day_and_month,
    "single quotes": lambda text: text.replace(",red,", ",'red',").replace("e,", "e',")
    .replace(",blue", ",'blue").replace(",green,", ",'green',").replace("noise'", "noise"),
    "semicolon delimiter": lambda text: text.replace(",", ";").replace(".", ","),
}  # fmt: skip


@pytest.mark.parametrize("transform_name", TRANSFORMS)
def test_bundled_small_files_decode_to_same_rows_as_single_file(tmp_path, transform_name):
    write_small_files(tmp_path / "in", FRAME_WITH_DATES, {9: TRANSFORMS[transform_name]})
    sources = reader.open_sources("in", ReadOptions())
    assert isinstance(next(bundle.bundle_sources(sources, 1_000))[1], bundle.BundledSource)
    assert decode_columns("in") == decode_columns(
        write_file(tmp_path / "combined.csv", FRAME_WITH_DATES)
    )
    file_row_counts = scan_dataset("in").statistics.file_row_counts
    assert [row_count for _, row_count in file_row_counts] == [20] * 20


def test_error_in_bundled_file_reports_path_and_line(partitioned_model, tmp_path):
    write_small_files(tmp_path / "in", FRAME, {13: lambda text: text + "1,2\n1,2,red,no,2024\n"})
    with pytest.raises(InputError, match=r"13.csv.gz, line 22: the row has 2 fields"):
        scan_dataset("in")
    write_small_files(tmp_path / "new", FRAME, {13: lambda text: text + "1,oops,red,no,2024\n"})
    with pytest.raises(InputError, match=r"13.csv.gz, line 22, column"):
        partitioned_model.evaluate("new")


def test_job_group_waits_for_previous_group_and_propagates_exceptions():
    completed_jobs = []
    with pytest.raises(ZeroDivisionError), open_job_group_runner() as start_jobs:
        start_jobs([lambda: (time.sleep(0.1), completed_jobs.append("slow"))])
        start_jobs([lambda: completed_jobs.append("next"), lambda: 1 / 0])
    assert completed_jobs == ["slow", "next"]
