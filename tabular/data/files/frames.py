"""Convert data frames and Python objects to Arrow tables."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tabular.data.files.cell_types import convert_objects_to_array
from tabular.data.files.names import normalize_name
from tabular.errors import InputError

MAX_SMALL_TABLE_ROWS = 32  # up to this size, columns of the same type are converted in one call


@dataclass
class ObjectColumns:
    """A table of Python objects, with one sequence in `values` for each of `names`."""

    names: Sequence[Any]
    values: Sequence[Sequence[Any]]
    json_key: str | None = None  # their key in an HTTP request; errors then call row 0 `key[0]`


def _convert_columns_by_type(
    column_types: Sequence[Any],
    convert_group: Callable[[Any, list[int]], pa.Array],
    convert_column: Callable[[int], pa.Array],
) -> list[pa.Array]:
    """Convert all columns of a type in one call, since call overhead dominates with few rows.

    `convert_group(column_type, indices)` returns the concatenation of those columns.
    `convert_column(index)` converts one column whose entry in `column_types` is None.
    """
    indices_by_type = defaultdict(list)
    for index, column_type in enumerate(column_types):
        indices_by_type[column_type].append(index)
    columns = [None] * len(column_types)
    for index in indices_by_type.pop(None, ()):
        columns[index] = convert_column(index)
    for column_type, indices in indices_by_type.items():
        concatenated = convert_group(column_type, indices)
        row_count = len(concatenated) // len(indices)
        for index_in_group, index in enumerate(indices):
            columns[index] = concatenated.slice(row_count * index_in_group, row_count)
    return columns


def _convert_series(series: pd.Series) -> pa.Array:
    if series.dtype == object:
        return convert_objects_to_array(series.tolist())
    try:
        values = series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array
        return pa.array(values, from_pandas=True)
    except pa.ArrowException, TypeError:  # sparse, complex, or categories of mixed types
        return convert_objects_to_array(series.tolist())


def _convert_frame(frame: pd.DataFrame) -> list[pa.Array]:
    if len(frame) > MAX_SMALL_TABLE_ROWS:
        return [_convert_series(series) for _, series in frame.items()]
    columns = frame.to_numpy(object).T
    type_codes = [
        dtype.char if isinstance(dtype, np.dtype) and dtype.kind in "fiub" else None
        for dtype in frame.dtypes.tolist()
    ]

    def convert_group(type_code: str, indices: list[int]) -> pa.Array:
        return pa.array(columns[indices].astype(type_code).ravel(), from_pandas=True)

    return _convert_columns_by_type(
        type_codes, convert_group, lambda index: _convert_series(frame.iloc[:, index])
    )


def _find_groupable_type(values: Sequence[Any]) -> type | None:
    """Return the type of a short column of only floats, ints or strings; otherwise None."""
    if len(values) > MAX_SMALL_TABLE_ROWS:
        return None
    value_types = set(map(type, values))
    if len(value_types) != 1:
        return None
    value_type = value_types.pop()
    return value_type if value_type in (float, int, str) else None


def _convert_object_columns(columns: Sequence[Sequence[Any]]) -> list[pa.Array]:
    return _convert_columns_by_type(
        list(map(_find_groupable_type, columns)),
        lambda _, indices: convert_objects_to_array(
            [value for index in indices for value in columns[index]]
        ),
        lambda index: convert_objects_to_array(columns[index]),
    )


def _unify_keys(rows: Sequence[Mapping[Any, Any]]) -> Sequence[Mapping[Any, Any]]:
    """Treat keys such as `Price` and `price` as one column, unless some row has both."""
    if all(row.keys() == rows[0].keys() for row in rows):
        return rows
    first_keys: dict[str, Any] = {}  # by normalized name
    unified_rows = [
        {first_keys.setdefault(normalize_name(str(key)), key): value for key, value in row.items()}
        for row in rows
    ]
    has_collision = list(map(len, unified_rows)) != list(map(len, rows))
    return rows if has_collision else unified_rows


def _transpose_rows(rows: Sequence[Mapping[Any, Any]]) -> ObjectColumns:
    rows = _unify_keys(rows)
    keys = list(dict.fromkeys(key for row in rows for key in row))
    return ObjectColumns(keys, [[row.get(key) for row in rows] for key in keys])


def to_arrow_table(data: Any) -> pa.Table:
    """Convert a DataFrame, an Arrow-compatible table, ObjectColumns or a list of dicts."""
    if isinstance(data, pd.DataFrame):
        names = data.columns.tolist()
        columns = _convert_frame(data)
    elif hasattr(data, "__arrow_c_stream__"):
        try:
            return pa.table(data)
        except pa.ArrowException as error:
            raise InputError(f"The data cannot be read as a table: {error}") from None
    else:
        if not isinstance(data, ObjectColumns):
            data = _transpose_rows(data)
        names = data.names
        columns = _convert_object_columns(data.values)
    return pa.Table.from_arrays(columns, list(map(str, names)))


def is_in_memory_data(data: Any) -> bool:
    if isinstance(data, Sequence) and not isinstance(data, str | bytes | np.ndarray):
        return len(data) > 0 and all(isinstance(row, Mapping) for row in data)
    return isinstance(data, pd.DataFrame | ObjectColumns) or hasattr(data, "__arrow_c_stream__")
