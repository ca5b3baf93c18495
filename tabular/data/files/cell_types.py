"""Convert Arrow arrays and Python objects to the few types that decoding distinguishes."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

# The type of a column of mixed Python objects: each value as text, and as a number if it is one.
MIXED_TYPE = pa.struct({"text": pa.string(), "number": pa.float64()})
PYTHON_TO_ARROW_TYPES = {str: pa.string(), float: pa.float64()}
NUMPY_TO_PANDAS_TIME_TYPES = {np.datetime64: pd.Timestamp, np.timedelta64: pd.Timedelta}
SIMPLIFIED_TYPES = {
    pa.float16(): pa.float32(),
    pa.string_view(): pa.string(),
    pa.binary_view(): pa.binary(),
}
TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
CAST_PROBE_SIZE = 100  # cells
MAX_INTEGER_MAGNITUDE = 1e18  # floats below this fit in int64


def is_numeric_type(data_type: pa.DataType) -> bool:
    return (
        pa.types.is_floating(data_type)
        or pa.types.is_integer(data_type)
        or pa.types.is_decimal(data_type)
    )


def is_datetime_type(data_type: pa.DataType) -> bool:
    return pa.types.is_timestamp(data_type) or pa.types.is_date(data_type)


def to_seconds(cells: pa.Array) -> np.ndarray:
    """Convert durations to seconds, or dates and timestamps to seconds since the epoch."""
    if pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("ms"))
    return cells.cast(pa.int64()).to_numpy(zero_copy_only=False) / TICKS_PER_SECOND[cells.type.unit]


def to_float64(cells: pa.Array) -> np.ndarray:
    return pc.cast(cells, pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def try_cast(text: pa.Array, data_type: pa.DataType) -> pa.Array | None:
    """Return `text` cast to `data_type`, or None if any cell is invalid."""
    try:
        # Arrow formats an error message for every invalid cell, so fail early on a prefix.
        if len(text) > CAST_PROBE_SIZE:
            text[:CAST_PROBE_SIZE].cast(data_type)
        return text.cast(data_type)
    except pa.ArrowInvalid:
        return None


def _format_with_pandas(cells: pa.Array) -> pa.Array:
    strings = [None if pd.isna(value) is True else str(value) for value in cells.to_pandas()]
    return pa.array(strings, pa.string())


def simplify_array_type(cells: pa.Array) -> pa.Array:
    """Convert dictionary, view, float16 and extension arrays to basic types."""
    if isinstance(cells.type, pa.BaseExtensionType):
        return _format_with_pandas(cells)
    if pa.types.is_dictionary(cells.type):
        return simplify_array_type(cells.dictionary).take(cells.indices)
    if cells.type in SIMPLIFIED_TYPES:
        return cells.cast(SIMPLIFIED_TYPES[cells.type])
    return cells


def to_string_array(cells: pa.Array) -> pa.Array:
    """Format `cells` as a CSV file would store them, with nulls as empty strings."""
    if cells.type != pa.string():
        cells = _format_cells(simplify_array_type(cells))
    return pc.fill_null(cells, "") if cells.null_count else cells


def _format_cells(cells: pa.Array) -> pa.Array:
    if cells.type == MIXED_TYPE:
        return cells.field("text")
    if pa.types.is_boolean(cells.type):
        return pc.if_else(cells, "True", "False")
    if pa.types.is_floating(cells.type):  # pandas stores integers with missing values as floats
        is_integer = pc.and_(
            pc.equal(pc.floor(cells), cells), pc.less(pc.abs(cells), MAX_INTEGER_MAGNITUDE)
        )
        integer_strings = pc.cast(pc.cast(cells, pa.int64(), safe=False), pa.string())
        return pc.if_else(is_integer, integer_strings, pc.cast(cells, pa.string()))
    if pa.types.is_duration(cells.type):
        return _format_with_pandas(cells)
    try:
        return pc.cast(cells, pa.string())
    except pa.ArrowException:  # lists, structs and raw bytes
        strings = [
            None if value is None else json.dumps(value, default=str) for value in cells.to_pylist()
        ]
        return pa.array(strings, pa.string())


def _is_nan(value: Any) -> bool:
    return isinstance(value, float | np.floating) and value != value


def convert_objects_to_array(values: Sequence[Any]) -> pa.Array:
    """Convert Python objects to an array, of MIXED_TYPE if they have no common Arrow type.

    The conversion of one value does not depend on the other values.
    """
    value_types = set(map(type, values))
    if value_types in ({str}, {float}):
        return pa.array(values, PYTHON_TO_ARROW_TYPES[value_types.pop()], from_pandas=True)
    values = [
        NUMPY_TO_PANDAS_TIME_TYPES[type(value)](value)
        if type(value) in NUMPY_TO_PANDAS_TIME_TYPES
        else value
        for value in values
    ]
    indices_by_type = _group_indices_by_type(values)
    if len(indices_by_type) <= 1 or indices_by_type.keys() == {(int, None), (float, None)}:
        try:
            return pa.array(values, from_pandas=True)
        except pa.ArrowException, OverflowError, TypeError:
            pass
    return _build_mixed_array(values, indices_by_type.values())


def _group_indices_by_type(values: Sequence[Any]) -> dict[tuple[type, Any], list[int]]:
    """Return the indices of the non-missing `values`, keyed by (type, time zone)."""
    indices_by_type = defaultdict(list)
    for index, value in enumerate(values):
        if value is not None and value is not pd.NA and value is not pd.NaT and not _is_nan(value):
            indices_by_type[type(value), getattr(value, "tzinfo", None)].append(index)
    return indices_by_type


def _build_mixed_array(values: Sequence[Any], index_groups: Iterable[list[int]]) -> pa.Array:
    """Return a MIXED_TYPE array, converting each of `index_groups` separately."""
    texts = np.full(len(values), None)
    numbers = np.full(len(values), np.nan)
    for indices in index_groups:
        try:
            cells = pa.array([values[index] for index in indices])
        except pa.ArrowException, OverflowError, TypeError:
            cells = pa.array([str(values[index]) for index in indices])
        texts[indices] = to_string_array(cells).to_numpy(zero_copy_only=False)
        if is_numeric_type(cells.type):
            numbers[indices] = to_float64(cells)
    arrays = [pa.array(texts, pa.string()), pa.array(numbers, from_pandas=True)]
    return pa.StructArray.from_arrays(arrays, fields=list(MIXED_TYPE))
