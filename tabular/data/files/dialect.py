"""Detect a CSV file's delimiter, quoting, column names and first data row."""

import csv
import io
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from tabular.config import ReadOptions
from tabular.data.files.header_detection import (
    MAX_TITLE_ROWS,
    Record,
    compute_modal_width,
    count_expected_names,
    find_header_index,
    is_numeric_cell,
    skip_title_rows,
)
from tabular.data.files.names import normalize_name
from tabular.errors import InputError
from tabular.schema import MAX_COLUMNS

DELIMITERS = ",;\t|"
MIN_SNIFF_RECORDS = 12
MAX_SNIFF_RECORDS = 120
MAX_SNIFF_CHARACTERS = 100_000
MAX_SCANNED_ROWS_PER_RECORD = 50  # bounds the number of blank rows that sampling skips
QUOTING_SAMPLE_LINES = 5_000
SPACING_SAMPLE_LINES = 20
DELIMITER_SAMPLE_RECORDS = 5
MIN_ROWS_PER_EXTRA_VALUE = 10  # a field beyond the header is padding if its values are this rare
ROW_NAMES_COLUMN = "(row names)"
DELIMITER_DECLARATION_PATTERN = re.compile(r'(?i)"?sep=(.)"?[,;\s]*$')  # Excel's first line

type QuoteSettings = dict[str, Any]  # keyword arguments of csv.reader


@dataclass(frozen=True)
class Dialect:
    """The format and layout of a CSV file."""

    delimiter: str
    column_names: tuple[str, ...]
    field_count: int  # per record; exceeds the number of names if rows end in a delimiter
    quote: str  # "" if quoting is disabled
    has_backslash_escapes: bool
    skip_initial_space: bool  # whether spaces follow the delimiters
    raw_header: bytes | None  # as written, to detect repeated headers
    lines_before_data: int

    @property
    def has_trailing_delimiter(self) -> bool:
        return self.field_count > len(self.column_names)


class EmptyFileError(InputError):
    """A file has no records, not even a header."""


class _DelimiterScore(NamedTuple):
    """Evidence for a delimiter, in order of priority. Higher is better."""

    expected_name_count: int
    regular_record_count: int  # records of the modal width
    clean_cell_fraction: float  # cells that are numeric or contain no candidate delimiter


class _TableLayout(NamedTuple):
    header_cells: list[str]  # empty strings if there is no header
    raw_header: bytes | None
    data_records: list[Record]
    lines_before_data: int


def sniff_dialect(
    source_name: str, text: str, options: ReadOptions, expected_columns: Collection[str]
) -> Dialect:
    """Detect the dialect of a file that starts with `text`. Explicit `options` take precedence.

    `expected_columns` are the names that the caller will look up. They help to identify the
    delimiter and the header.
    """
    lines = io.StringIO(text, newline="").readlines()
    delimiters, start_line = _get_candidate_delimiters(lines, options)
    quoting = _detect_quoting(
        lines[start_line : start_line + QUOTING_SAMPLE_LINES], delimiters, options
    )
    max_records = MAX_SNIFF_CHARACTERS * len(lines) // max(len(text), 1)
    max_records = max(min(max_records, MAX_SNIFF_RECORDS), MIN_SNIFF_RECORDS)
    samples = {}
    for candidate in delimiters:
        # With a wrong delimiter, a long line can exceed csv.field_size_limit and give no records.
        if records := _parse_records(lines, start_line, candidate, quoting, max_records):
            samples[candidate] = records
    if not samples or not text.strip(delimiters + " \r\n"):
        qualifier = " after the skipped lines" if start_line else ""
        raise EmptyFileError(f"{source_name} is empty{qualifier}.")

    expected_names = {normalize_name(column) for column in expected_columns}
    delimiter = max(
        samples, key=lambda candidate: _score_delimiter(samples[candidate], expected_names)
    )
    layout = _detect_layout(samples[delimiter], lines, options, expected_names)
    field_count = _compute_field_count(layout.header_cells, layout.data_records)
    names = layout.header_cells[:field_count]
    if not names[-1]:
        # Only the data can distinguish a trailing delimiter from a sparse, unnamed column.
        records = _parse_records(lines, layout.lines_before_data, delimiter, quoting, len(lines))
        while len(names) > 1 and not names[-1] and not _count_values(records, len(names) - 1):
            names.pop()
    if len(names) > MAX_COLUMNS:
        raise InputError(
            f"{source_name} has {len(names):,} columns; the limit is {MAX_COLUMNS:,}.",
            column_count=len(names),
        )
    return Dialect(
        delimiter=delimiter,
        column_names=tuple(name or f"c{index}" for index, name in enumerate(names)),
        field_count=field_count,
        quote=quoting["quotechar"] or "",
        has_backslash_escapes="escapechar" in quoting,
        skip_initial_space=_has_initial_spaces(lines, layout.lines_before_data, delimiter),
        raw_header=layout.raw_header,
        lines_before_data=layout.lines_before_data,
    )


def matches_dialect(dialect: Dialect, head: bytes, data_offset: int) -> bool:
    """Return True only if `sniff_dialect` would detect `dialect` in a file that starts with `head`.

    The file must have the same header, and its first data row must start at `data_offset`.
    """
    is_standard = (
        dialect.quote == '"'
        and not dialect.has_backslash_escapes
        and not dialect.skip_initial_space
        and not dialect.has_trailing_delimiter
    )
    if not is_standard or not dialect.raw_header:
        return False
    delimiter = dialect.delimiter.encode()
    nonstandard_quoting = (b'\\"', delimiter + b"'", b"\n'", delimiter + b' "')
    if any(sequence in head for sequence in nonstandard_quoting):
        return False
    first_row = head[data_offset : head.find(b"\n", data_offset)]
    unquoted_text = re.sub(rb'"[^"]*"', b"", first_row)
    return unquoted_text.count(delimiter) + 1 == dialect.field_count


def _get_candidate_delimiters(lines: list[str], options: ReadOptions) -> tuple[str, int]:
    """Return the delimiters to try, and the index of the first line to parse."""
    start_line = options.skip_lines or 0
    declaration = DELIMITER_DECLARATION_PATTERN.match(lines[0]) if lines else None
    if declaration and declaration[1].isascii():
        return options.delimiter or declaration[1], max(start_line, 1)
    return options.delimiter or DELIMITERS, start_line


def _detect_quoting(lines: list[str], delimiters: str, options: ReadOptions) -> QuoteSettings:
    if options.quote == "none":
        return {"quotechar": None, "quoting": csv.QUOTE_NONE}
    quote = options.quote or _detect_quote_character(lines[:MAX_SNIFF_RECORDS], delimiters)
    doubling_settings = {"quotechar": quote}
    backslash_settings = {"quotechar": quote, "escapechar": "\\"}
    if options.escape:
        return backslash_settings if options.escape == "backslash" else doubling_settings
    ambiguous_lines = [line for line in lines if "\\" + quote in line]
    backslash_errors = _count_malformed_lines(ambiguous_lines, delimiters, backslash_settings)
    doubling_errors = _count_malformed_lines(ambiguous_lines, delimiters, doubling_settings)
    return backslash_settings if backslash_errors < doubling_errors else doubling_settings


def _detect_quote_character(lines: list[str], delimiters: str) -> str:
    """Return `'` if it encloses more fields than `"` does, and about one per two lines or more."""
    boundary = f"[{re.escape(delimiters)}\r\n]"
    sample = "\n" + "".join(lines)

    def count_quoted_fields(quote: str) -> int:
        return len(re.findall(f"{boundary} *{quote}[^{quote}]*{quote}(?={boundary})", sample))

    threshold = max(count_quoted_fields('"'), len(lines) / 2 - 1, 0)
    return "'" if count_quoted_fields("'") > threshold else '"'


def _count_malformed_lines(lines: list[str], delimiters: str, quoting: QuoteSettings) -> int:
    """Count the lines that are malformed under each of the `delimiters` that they contain."""
    return sum(
        all(
            _is_malformed(line, delimiter, quoting) for delimiter in delimiters if delimiter in line
        )
        for line in lines
    )


def _is_malformed(line: str, delimiter: str, quoting: QuoteSettings) -> bool:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, strict=True, **quoting))
    except csv.Error:
        return True
    return len(cells) == 1 and not line.startswith(quoting["quotechar"])


def _has_initial_spaces(lines: list[str], start_line: int, delimiter: str) -> bool:
    """Return whether a space follows most delimiters in the first data rows."""
    sample = "".join(lines[start_line : start_line + SPACING_SAMPLE_LINES])
    return delimiter != " " and sample.count(delimiter + " ") > sample.count(delimiter) / 2


def _parse_records(
    lines: list[str], start_line: int, delimiter: str, quoting: QuoteSettings, max_records: int
) -> list[Record]:
    """Parse up to `max_records` non-blank records from `lines[start_line:]`."""
    reader = csv.reader(lines[start_line:], delimiter=delimiter, skipinitialspace=True, **quoting)
    records = []
    record_start = start_line
    with suppress(csv.Error):  # a field exceeds the size limit; use the records before it
        for row in islice(reader, MAX_SCANNED_ROWS_PER_RECORD * max_records):
            cells = [cell.strip() for cell in row]
            record_end = start_line + reader.line_num
            if any(cells):
                records.append(Record(cells, record_start, record_end))
            if len(records) == max_records:
                break
            record_start = record_end
    return records


def _score_delimiter(records: list[Record], expected_names: set[str]) -> _DelimiterScore:
    """Score the delimiter with which `records` were parsed."""
    width = compute_modal_width(records)
    regular_records = [record for record in records if width > 1 and len(record.cells) == width]
    cells = [cell for record in regular_records[:DELIMITER_SAMPLE_RECORDS] for cell in record.cells]
    clean_count = sum(is_numeric_cell(cell) or set(cell).isdisjoint(DELIMITERS) for cell in cells)
    name_count = max(
        count_expected_names(record, expected_names) for record in records[:MAX_TITLE_ROWS]
    )
    return _DelimiterScore(name_count, len(regular_records), clean_count / max(len(cells), 1))


def _detect_layout(
    records: list[Record], lines: list[str], options: ReadOptions, expected_names: set[str]
) -> _TableLayout:
    """Split `records` into the header and the data, and discard any title rows."""
    may_have_titles = options.skip_lines is None
    header_index = None
    if not options.no_header:
        header_index = find_header_index(records, expected_names, may_have_titles)
    if header_index is None:
        data_records = skip_title_rows(records) if may_have_titles else records
        header_cells = [""] * compute_modal_width(data_records)
        return _TableLayout(header_cells, None, data_records, data_records[0].start_line)

    header = records[header_index]
    data_records = records[header_index + 1 :]
    raw_header = "".join(lines[header.start_line : header.end_line]).rstrip("\r\n").encode()
    header_cells = header.cells
    if raw_header and _has_row_names(header_cells, data_records, lines):
        header_cells = [ROW_NAMES_COLUMN, *header_cells]
    return _TableLayout(header_cells, raw_header, data_records, header.end_line)


def _has_row_names(header_cells: list[str], records: list[Record], lines: list[str]) -> bool:
    """Detect R's format, in which each row starts with a name that has no header cell."""
    if len(records) <= 1 or any(len(record.cells) != len(header_cells) + 1 for record in records):
        return False
    row_names = [record.cells[0] for record in records]
    are_unique = len(set(row_names)) == len(row_names)
    are_row_numbers = row_names == [str(index + 1) for index in range(len(records))]
    are_quoted = all(lines[record.start_line].startswith('"') for record in records)
    last_field_has_values = _count_values(records, len(header_cells)) > len(records) / 2
    return are_unique and last_field_has_values and (are_row_numbers or are_quoted)


def _count_values(records: list[Record], column_index: int) -> int:
    """Count the `records` that have a non-empty cell at `column_index`."""
    return sum(
        column_index < len(record.cells) and record.cells[column_index] != "" for record in records
    )


def _compute_field_count(header_cells: list[str], records: list[Record]) -> int:
    """Return the header's width, or that of the rows if only one has trailing delimiters."""
    header_width = len(header_cells)
    row_width = compute_modal_width(records) if records else header_width
    is_header_padded = row_width < header_width and not any(header_cells[row_width:])
    are_rows_padded = row_width > header_width and MIN_ROWS_PER_EXTRA_VALUE * _count_values(
        records, header_width
    ) <= len(records)
    return row_width if is_header_padded or are_rows_padded else header_width
