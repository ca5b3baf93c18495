"""Write predictions as CSV, Parquet or JSON Lines."""

import json
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tabular.data.files.cell_types import (
    MIXED_TYPE,
    is_numeric_type,
    simplify_array_type,
    to_string_array,
)
from tabular.data.files.location import Location
from tabular.data.write.rewrite import format_csv_lines, get_string_buffer
from tabular.errors import InputError
from tabular.messages import Option

RecordBatchIterator = Iterator[pa.RecordBatch]

FORMULA_PATTERN = r"^\s*[=+\-@]|^[\t\r]"
# A signed number, or only signs.
NON_FORMULA_PATTERN = r"^[-+]((\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?%?|[-+]{0,2})$"
MIN_ROW_GROUP_BYTES = 16 << 20  # small Parquet row groups are slow to read


def escape_formulas(text: pa.Array) -> pa.Array:
    """Prefix an apostrophe to each cell that a spreadsheet would evaluate as a formula."""
    is_formula = pc.and_not(
        pc.match_substring_regex(text, FORMULA_PATTERN),
        pc.match_substring_regex(text, NON_FORMULA_PATTERN),
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)


def _format_csv_cells(column: pa.Array) -> pa.Array:
    if pa.types.is_floating(column.type):
        return pc.fill_null(pc.cast(column, pa.string()), "")
    return escape_formulas(to_string_array(column))


def _write_csv(file: BinaryIO, batches: RecordBatchIterator) -> None:
    for batch_index, batch in enumerate(batches):
        if batch_index == 0:
            header = [escape_formulas(pa.array([name])) for name in batch.schema.names]
            file.write(get_string_buffer(format_csv_lines(header)))
        file.write(get_string_buffer(format_csv_lines(list(map(_format_csv_cells, batch.columns)))))


def _write_parquet(file: BinaryIO, batches: RecordBatchIterator) -> None:
    try:
        _write_row_groups(file, batches)
    except pa.ArrowNotImplementedError as error:
        raise InputError(
            t"Parquet does not support the type of a {Option('keep')} column ({error}).",
            "Write a .jsonl file instead.",
        ) from None


def _write_row_groups(file: BinaryIO, batches: RecordBatchIterator) -> None:
    import pyarrow.parquet

    first_batch = next(batches, None)
    if first_batch is None:
        return
    with pyarrow.parquet.ParquetWriter(file, _build_parquet_schema(first_batch)) as writer:
        row_group: list[pa.RecordBatch] = []
        row_group_bytes = 0
        for batch in chain([first_batch], batches):
            row_group.append(batch)
            row_group_bytes += batch.nbytes
            if row_group_bytes > MIN_ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(row_group))
                row_group = []
                row_group_bytes = 0
        writer.write_table(pa.Table.from_batches(row_group, first_batch.schema))


def _build_parquet_schema(batch: pa.RecordBatch) -> pa.Schema:
    """Add pandas metadata, without which pandas reads integers with missing values as floats."""
    empty_frame = batch[:0].to_pandas(types_mapper=get_nullable_dtype)
    metadata = pa.Schema.from_pandas(empty_frame, preserve_index=False).metadata
    return batch.schema.with_metadata(metadata)


def get_nullable_dtype(arrow_type: pa.DataType) -> Any:
    """Return the nullable pandas dtype for an integer or boolean type, and None for others."""
    if pa.types.is_integer(arrow_type):
        dtype_name = str(arrow_type).replace("u", "U").replace("int", "Int")  # uint8 -> UInt8
        return pd.api.types.pandas_dtype(dtype_name)
    return pd.BooleanDtype() if pa.types.is_boolean(arrow_type) else None


def _format_json_values(column: pa.Array) -> pa.Array:
    """Return each value of `column` as JSON text. NaN and infinity become null."""
    column = simplify_array_type(column)
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_finite(column), column, None)
    if is_numeric_type(column.type) or pa.types.is_boolean(column.type):
        return pc.fill_null(pc.cast(column, pa.string()), "null")
    text = to_string_array(column)
    if pa.types.is_nested(column.type) and column.type != MIXED_TYPE:  # `text` is already JSON
        return pc.if_else(column.is_valid(), text, "null")
    if pa.types.is_timestamp(column.type):  # convert to ISO 8601
        text = pc.replace_substring(text, " ", "T")
        text = pc.replace_substring_regex(text, r"([-+]\d\d)(\d\d)$", r"\1:\2")
    encoded = text.dictionary_encode()
    json_strings = pa.array(map(json.dumps, encoded.dictionary.to_pylist()), pa.string())
    return pc.if_else(column.is_valid(), json_strings.take(encoded.indices), "null")


def _write_json_lines(file: BinaryIO, batches: RecordBatchIterator) -> None:
    # DataFrame.to_json is not used because it rounds numbers and times, and drops time zones.
    for batch in batches:
        if not batch.num_rows:
            continue
        parts: list[Any] = []
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            prefix = "," if parts else "{"
            parts += [f"{prefix}{json.dumps(name)}:", _format_json_values(column)]
        file.write(get_string_buffer(pc.binary_join_element_wise(*parts, "}\n", "")))


WRITER_BY_SUFFIX = {
    ".csv": _write_csv,
    ".parquet": _write_parquet,
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
}


def get_writer(output: Location) -> Callable[[BinaryIO, RecordBatchIterator], None]:
    """Return the function that writes batches in the format given by the suffix of `output`."""
    suffix = output.suffixes[-1]
    if suffix not in WRITER_BY_SUFFIX:
        supported = ", ".join(WRITER_BY_SUFFIX)
        raise InputError(t"{Option('output', str(output))}: the name must end in {supported}.")
    return WRITER_BY_SUFFIX[suffix]
