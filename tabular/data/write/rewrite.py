"""Write any source as normalized CSV: UTF-8, comma-delimited, one header, canonical formats."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tabular.data.files import reader
from tabular.data.files.cell_types import to_string_array
from tabular.data.files.source import Source
from tabular.data.values import numbers
from tabular.data.values.decode import Decoder, ReadPlan
from tabular.util.parallel import map_in_parallel

MICROSECONDS_PER_SECOND = 1e6


def format_csv_lines(columns: list[pa.Array]) -> pa.Array:
    """Join the string arrays `columns` into one newline-terminated CSV line per row."""
    fields = [_quote_where_needed(text) for text in columns]
    fields[-1] = pc.binary_join_element_wise(fields[-1], "\n", "")
    return pc.binary_join_element_wise(*fields, ",")


def _quote_where_needed(text: pa.Array) -> pa.Array:
    if not numbers.contains_any_bytes(text, b',"\r\n'):
        return text
    escaped = pc.replace_substring(text, '"', '""')
    quoted = pc.binary_join_element_wise('"', escaped, '"', "")
    return pc.if_else(pc.match_substring_regex(text, '[,"\r\n]'), quoted, text)


def get_string_buffer(lines: pa.Array) -> pa.Buffer | bytes:
    """Return the concatenated bytes of the string array `lines`, without a copy."""
    if not len(lines):
        return b""
    _, offset_buffer, data_buffer = lines.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32)[lines.offset :]
    return data_buffer[offsets[0] : offsets[len(lines)]]


def format_header_line(names: list[str]) -> pa.Buffer | bytes:
    return get_string_buffer(format_csv_lines([pa.array([name]) for name in names]))


def format_numbers(values: np.ndarray) -> pa.Array:
    return to_string_array(pa.array(values, from_pandas=True))


def _format_timestamps(seconds: np.ndarray) -> pa.Array:
    microseconds = pa.array((seconds * MICROSECONDS_PER_SECOND).round(), from_pandas=True)
    return to_string_array(microseconds.cast(pa.int64()).cast(pa.timestamp("us")))


def write_normalized_csv(source: Source, plan: ReadPlan, path: Path) -> None:
    """Write the columns of `plan` and the valid rows of `source` to `path`, for TextLineDataset."""
    decoder = Decoder(source, plan)
    value_columns = decoder.numeric_columns + decoder.date_columns + decoder.weight_columns
    names = [column.name for column in value_columns + decoder.string_columns]

    def format_chunk(source_chunk: reader.SourceChunk) -> pa.Array:
        decoded = decoder.decode_chunk(source_chunk.chunk)
        fields = []
        for column in value_columns:
            values = decoder.parse_column_values(column, decoded.parsed_chunk)[decoded.kept_indices]
            format_values = _format_timestamps if column.kind == "date" else format_numbers
            fields.append(format_values(values))
        fields += [cells.dictionary_decode() for cells in decoded.string_arrays]
        return format_csv_lines(fields)

    with path.open("wb") as file:
        file.write(format_header_line(names))
        source_chunks = reader.iter_source_chunks([source], plan.max_block_rows)
        for lines in map_in_parallel(format_chunk, source_chunks):
            file.write(get_string_buffer(lines))
