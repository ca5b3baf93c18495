"""Unusual inputs give the right value or a clear error."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import make_frame, write_file

import tabular
from tabular.data.values.numbers import parse_numbers


def test_repeated_header_of_numeric_names_is_not_a_row(tmp_path):
    frame = make_frame(100).rename(columns={"x": "2020", "noise": "2021"})
    path = write_file(tmp_path / "a.csv", frame.to_csv(index=False) * 2)
    assert tabular.check(path, "label").labels == (2 * frame.label.value_counts()).to_dict()


def test_indian_digit_groups_need_a_decimal_point():
    cells = pa.array(["12,34,567"])
    assert parse_numbers(cells, ".").tolist() == [1_234_567]
    assert np.isnan(parse_numbers(cells, ",")).all()


def test_relative_and_absolute_paths_can_be_mixed(tmp_path):
    write_file(tmp_path / "a.csv", make_frame())
    absolute_path = write_file(tmp_path / "b.csv", make_frame(seed=1))
    assert tabular.check(["a.csv", absolute_path], "label").rows == 1_200


def test_parquet_file_without_columns_is_rejected():
    pd.DataFrame(index=["a", "b"]).to_parquet("a.parquet")
    with pytest.raises(tabular.InputError):
        tabular.shard("a.parquet", "shards")
