"""Separate data rows from blank lines, repeated headers, footers and malformed records."""

import codecs
import csv
import re
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tabular.data.files import records
from tabular.data.files.dialect import Dialect
from tabular.data.files.header_detection import is_numeric_cell
from tabular.data.files.records import Block, Bytes

MAX_FOOTER_RECORDS = 4
FOOTER_CONTEXT_RECORDS = 20  # rows above the footer with which it is compared
MAX_SPLIT_LINE_BYTES = 100_000  # below csv.field_size_limit
MIN_ROW_LIKE_FRACTION = 0.8  # of the lines in a quoted field, for its quote to be suspect
MIN_LONG_SPAN_LINES = 4
FOOTER_COMMENT_PATTERN = re.compile(r"[^\W\d]{3}.*(:| [^\W\d]{2})|^\(\d+ \w+\)$")
COMMENT_MARKER_PATTERN = re.compile(r": |^[(#]")
TOTAL_LABEL_PATTERN = re.compile(r"(?i)((grand |sub)?totals?|sum|summe|gesamt(summe)?):?")


class RaggedRow(NamedTuple):
    """A row with the wrong number of fields."""

    line_number: int
    field_count: int


class FilteredBlock(NamedTuple):
    data: bytes
    line_numbers: np.ndarray  # of each record in `data`
    ragged_rows: list[RaggedRow]  # removed from `data`
    readable_mask: np.ndarray  # for each data row, whether it was kept (is not ragged)


def filter_rows(block: Block, dialect: Dialect, keep_empty_rows: bool) -> FilteredBlock:
    """Remove blank lines, repeated headers and ragged rows from `block`.

    With `keep_empty_rows`, a record with the right number of fields is a row even if all are empty.
    """
    data = bytes(block.data).removesuffix(b"\n") + b"\n"
    array = np.frombuffer(data, np.uint8)
    line_ends = np.flatnonzero(records.compute_line_end_mask(data))
    ends = records.select_unquoted_offsets(line_ends, data, dialect) + 1
    starts = np.append(0, ends[:-1])
    line_numbers = block.first_line + np.searchsorted(line_ends, starts)
    delimiter_offsets = records.select_unquoted_offsets(
        np.flatnonzero(array == ord(dialect.delimiter)), data, dialect
    )
    field_counts = np.diff(np.searchsorted(delimiter_offsets, ends), prepend=0) + 1
    has_expected_width = field_counts == dialect.field_count

    non_content_bytes = f" \t\r\n{dialect.quote}{dialect.delimiter}".encode()
    is_content_byte = ~np.isin(np.arange(256), list(non_content_bytes))  # a lookup table
    is_row = np.logical_or.reduceat(is_content_byte[array], starts)
    if keep_empty_rows:
        is_row |= has_expected_width
    if dialect.raw_header:
        is_row &= ~_compute_header_mask(data, starts, ends, dialect.raw_header)

    is_kept = is_row & has_expected_width
    if dialect.has_trailing_delimiter and len(delimiter_offsets):
        # Text after the trailing delimiter is an extra field.
        last_delimiters = delimiter_offsets[np.searchsorted(delimiter_offsets, ends) - 1]
        content_counts = np.cumsum(is_content_byte[array], dtype=np.int32)
        is_kept &= content_counts[ends - 1] <= content_counts[last_delimiters]

    kept_data = data if is_kept.all() else array[np.repeat(is_kept, ends - starts)].tobytes()
    if dialect.field_count == 1:  # Arrow skips a blank line even if it represents an empty cell
        kept_data = re.sub(rb"(?m)^(?=\r?\n)", b" ", kept_data)
    is_ragged = is_row & ~is_kept
    ragged_rows = list(
        map(
            RaggedRow,
            line_numbers[is_ragged].tolist(),
            field_counts[is_ragged].tolist(),
            strict=True,
        )
    )
    return FilteredBlock(kept_data, line_numbers[is_kept], ragged_rows, is_kept[is_row])


def _compute_header_mask(
    data: bytes, starts: np.ndarray, ends: np.ndarray, raw_header: bytes
) -> np.ndarray:
    """Return whether each record `data[start:end]` equals `raw_header`, with or without a BOM."""
    is_header = np.zeros(len(starts), bool)
    for header in (raw_header, codecs.BOM_UTF8 + raw_header):
        has_header_length = np.isin(ends - starts - len(header), (len(b"\n"), len(b"\r\n")))
        for index in np.flatnonzero(has_header_length):
            is_header[index] |= data[starts[index] : ends[index]].rstrip(b"\r\n") == header
    return is_header


def _split_cells(record: Bytes, dialect: Dialect) -> list[str]:
    text = " ".join(record[:MAX_SPLIT_LINE_BYTES].decode(errors="replace").splitlines())
    reader = csv.reader([text], delimiter=dialect.delimiter, quotechar=dialect.quote or "\0")
    return [cell.strip() for cell in next(reader, [])]


def _count_integer_characters(cell: str) -> int:
    """Return the length of `cell` without its fractional part."""
    return len(re.split(r"[.,]\d*$", cell)[0])


def _has_aggregate_values(cells: list[str], preceding_rows: list[list[str]]) -> bool:
    """Distinguish a row of totals from a data row such as that of a shop named "Total".

    The values after the label must all be numeric, and either be sparse or include one that is
    longer than every value in its column of `preceding_rows`.
    """
    values = {index: cell for index, cell in enumerate(cells) if index > 0 and cell}
    if not all(map(is_numeric_cell, values.values())):
        return False
    if not values or len(values) < (len(cells) - 1) / 2:
        return True
    for index, value in values.items():
        column = [row[index] for row in preceding_rows if index < len(row)]
        max_length = max(map(_count_integer_characters, column), default=0)
        if _count_integer_characters(value) > max_length:
            return True
    return False


def _is_footer_record(
    cells: list[str], preceding_rows: list[list[str]], follows_blank_line: bool, field_count: int
) -> bool:
    """Return whether `cells` are a row of totals or a comment. Some cell must be non-empty."""
    nonempty_indices = [index for index, cell in enumerate(cells) if cell]
    column = [
        row[nonempty_indices[0]]
        for row in preceding_rows
        if len(row) == field_count and nonempty_indices[0] < len(row)
    ]
    is_in_numeric_column = sum(map(is_numeric_cell, column)) > len(column) / 2
    if TOTAL_LABEL_PATTERN.fullmatch(cells[0]) and (
        is_in_numeric_column or _has_aggregate_values(cells, preceding_rows)
    ):
        return True
    if len(nonempty_indices) > 1 or not FOOTER_COMMENT_PATTERN.search(cells[0]):
        return False
    # A truncated data row is also short, but it would not follow a blank line or have a marker.
    is_marked = follows_blank_line or COMMENT_MARKER_PATTERN.search(cells[0]) is not None
    return is_in_numeric_column or (is_marked and len(cells) < field_count)


def _follows_blank_line(data: Bytes, offset: int) -> bool:
    """Return whether the LF-terminated line before `offset` is blank."""
    segments = data[:offset].rsplit(b"\n", 2)
    previous_line = segments[-2] if len(segments) > 1 else segments[0]
    return not previous_line.strip()


def split_footer(block: Block, dialect: Dialect) -> Block:
    """Move trailing totals and comments from the data of `block` to its `footer_lines`."""
    boundaries = [0, *records.find_record_ends(block.data, dialect)]
    boundaries = boundaries[-(MAX_FOOTER_RECORDS + FOOTER_CONTEXT_RECORDS) :]
    last_start = boundaries[-2] if len(boundaries) > 1 else 0
    last_cells = _split_cells(block.data[last_start:], dialect)
    if sum(map(bool, last_cells)) > 1 and not TOTAL_LABEL_PATTERN.fullmatch(last_cells[0]):
        return block

    row_starts = []
    rows = []
    for start, end in pairwise(boundaries):
        cells = _split_cells(block.data[start:end], dialect)
        if any(cells):
            row_starts.append(start)
            rows.append(cells)
    data_end = len(block.data)
    footer_lines: list[str] = []
    while len(rows) > 1 and len(footer_lines) < MAX_FOOTER_RECORDS and dialect.field_count > 1:
        start = row_starts.pop()
        cells = rows.pop()
        follows_blank_line = _follows_blank_line(block.data, start)
        if not _is_footer_record(cells, rows, follows_blank_line, dialect.field_count):
            break
        data_end = start
        footer_lines.insert(0, " ".join(filter(None, cells)))
    if not footer_lines:
        return block
    data = block.data[:data_end].rstrip(b"\r\n") + b"\n"
    return replace(
        block, data=data, line_count=records.count_lines(data), footer_lines=tuple(footer_lines)
    )


def _has_text_after_closing_quote(record: str, dialect: Dialect) -> bool:
    """Return whether a multi-line quoted field of `record` continues after its closing quote."""
    quote = dialect.quote
    delimiter = re.escape(dialect.delimiter)
    content = f"(?P<content>(?:[^{quote}]|{quote}{quote})*+)"
    suffix = f"(?P<suffix> *[^{delimiter}\\s])?"
    fields = re.finditer(f"(?:^|{delimiter}){quote}{content}{quote}{suffix}", record)
    return any(field["suffix"] and re.search("[\r\n]", field["content"]) for field in fields)


def _are_data_rows(
    first_line: Bytes,
    last_line: Bytes,
    block: Block,
    dialect: Dialect,
    *,
    all_spans_are_suspect: bool,
    is_long_span: bool,
) -> bool:
    """Return whether the first and last lines of a multi-line record are separate data rows.

    Free text may have the right number of delimiters by chance, but is unlikely to also have
    numbers in the same column, or outer cells (such as labels) that recur in `block`.
    """
    unquoted_dialect = replace(dialect, quote="")
    first_cells = _split_cells(first_line, unquoted_dialect)
    last_cells = _split_cells(last_line, unquoted_dialect)
    numeric_flags = [
        (is_numeric_cell(first), is_numeric_cell(last))
        for first, last in zip(first_cells, last_cells, strict=False)
        if first and last and dialect.quote not in first + last
    ]
    if any(first and last for first, last in numeric_flags):
        return True
    has_type_mismatch = any(first != last for first, last in numeric_flags)
    if has_type_mismatch or not all_spans_are_suspect:
        return False
    return is_long_span or all(
        dialect.quote in cell or not cell or block.data.count(cell.encode()) > 1
        for cell in first_cells[-1:] + last_cells[:1]
    )


def find_stray_quote_span(block: Block, dialect: Dialect) -> tuple[int, int] | None:
    """Return the first and last line numbers of a quoted field that seems to contain data rows."""
    data = block.data
    line_ends = np.flatnonzero(records.compute_line_end_mask(data))
    line_starts = np.append(0, line_ends + 1)
    # These are the indices of each record's first and last line.
    last_lines = np.searchsorted(
        line_ends, records.select_unquoted_offsets(line_ends, data, dialect)
    )
    first_lines = np.append(0, last_lines[:-1] + 1)

    # A line is row-like if it has the right number of fields when quotes are ignored.
    delimiter_offsets = np.flatnonzero(np.frombuffer(data, np.uint8) == ord(dialect.delimiter))
    delimiter_counts = np.diff(np.searchsorted(delimiter_offsets, line_ends), prepend=0)
    is_row_like = delimiter_counts == dialect.field_count - 1
    # Exclude each record's last line: it may have extra delimiters, inside a valid quoted field
    # whose opening quote closed the stray one.
    row_like_counts = (
        np.diff(np.cumsum(is_row_like)[last_lines], prepend=0) - is_row_like[last_lines]
    )
    is_mostly_row_like = row_like_counts > MIN_ROW_LIKE_FRACTION * (last_lines - first_lines)
    is_multiline = last_lines > first_lines
    suspects = np.flatnonzero(
        is_multiline & is_row_like[first_lines] & is_mostly_row_like & (dialect.field_count > 1)
    )
    all_spans_are_suspect = len(suspects) == is_multiline.sum()

    spans = zip(first_lines[suspects].tolist(), last_lines[suspects].tolist(), strict=True)
    for first, last in spans:
        line_numbers = (block.first_line + first, block.first_line + last)
        record = data[line_starts[first] : line_starts[last + 1]].decode(errors="replace")
        if _has_text_after_closing_quote(record, dialect):
            return line_numbers
        if is_row_like[last] and _are_data_rows(
            data[line_starts[first] : line_starts[first + 1]],
            data[line_starts[last] : line_starts[last + 1]],
            block,
            dialect,
            all_spans_are_suspect=all_spans_are_suspect,
            is_long_span=last - first + 1 >= MIN_LONG_SPAN_LINES,
        ):
            return line_numbers
    return None
