"""Heuristics that locate the header and the first data row in a sample of CSV records."""

import re
from collections import Counter
from typing import NamedTuple

from tabular.data.files.missing import NUMERIC_NULL_TOKENS
from tabular.data.files.names import normalize_name

MAX_TITLE_ROWS = 60
MAX_TEXT_HEADER_CANDIDATES = 5  # rows to consider in a table without numeric columns
TYPE_SAMPLE_RECORDS = 20
MIN_NUMERIC_TO_TEXT_RATIO = 4  # a numeric column exceeds this ratio of cell counts
MAX_NUMERIC_NAME_DIGITS = 4
MIN_YEAR_NAME = 1901
MIN_INDEX_NAMES = 3  # "0,1" could be data, but "0,1,2" is a header
NUMERIC_CELL_PATTERN = re.compile(r"[-+($€£]*[.,]?\d[\d.,:/ '-]*([eE][-+]?\d+)?[%)]?")


class Record(NamedTuple):
    """A record's stripped cells, and its half-open range of zero-based line indices."""

    cells: list[str]
    start_line: int
    end_line: int


def is_numeric_cell(cell: str) -> bool:
    """Return whether `cell` looks like a number, an amount, a date or a time."""
    return NUMERIC_CELL_PATTERN.fullmatch(cell) is not None


def _is_text_cell(cell: str) -> bool:
    return (
        bool(cell.strip("#"))  # spreadsheets print ### for a number that is too wide
        and cell.lower() not in NUMERIC_NULL_TOKENS
        and not is_numeric_cell(cell)
    )


def compute_modal_width(records: list[Record]) -> int:
    """Return the most common number of cells in `records`; the largest one in a tie."""
    width_counts = Counter(len(record.cells) for record in records)
    return max(width_counts, key=lambda width: (width_counts[width], width))


def count_expected_names(record: Record, expected_names: set[str]) -> int:
    """Return how many of the normalized `expected_names` are cells of `record`."""
    return len(expected_names & {normalize_name(cell) for cell in record.cells})


def _count_nonempty_cells(record: Record) -> int:
    return sum(map(bool, record.cells))


def _is_mostly_nonempty(record: Record, width: int) -> bool:
    return _count_nonempty_cells(record) > width / 2


def skip_title_rows(records: list[Record]) -> list[Record]:
    """Drop leading records with a single text cell, which cannot be data if rows are wider."""
    width = compute_modal_width(records)
    for index, record in enumerate(records):
        first_cell = record.cells[0]
        has_single_text_cell = (
            first_cell and _count_nonempty_cells(record) == 1 and not is_numeric_cell(first_cell)
        )
        is_title = has_single_text_cell and (len(record.cells) < width or width > 2)
        if not is_title:
            return records[index:]
    return records


def find_header_index(
    records: list[Record], expected_names: set[str], may_have_titles: bool
) -> int | None:
    """Return the index of the header in `records`, or None if there is no header.

    The record with the most `expected_names` (normalized) is the header. If no record has any,
    the types of the cells decide.
    """
    candidates = records[:MAX_TITLE_ROWS] if may_have_titles else records[:1]
    width = compute_modal_width(records)
    scores = [
        (count_expected_names(record, expected_names), _is_mostly_nonempty(record, width))
        for record in candidates
    ]
    best_score = max(scores)
    name_count, _ = best_score
    if name_count:
        return scores.index(best_score)

    rows = skip_title_rows(records) if may_have_titles else records
    wide_rows = [record for record in rows if len(record.cells) >= width - 1]
    lower_half = wide_rows[len(wide_rows) // 2 :]
    numeric_columns = [index for index in range(width) if _is_numeric_column(lower_half, index)]
    if numeric_columns:
        header = _find_header_above_numbers(wide_rows[: len(candidates)], numeric_columns, width)
        if header is None and not expected_names and _is_numeric_header(rows[0].cells):
            header = rows[0]
    elif expected_names and all(re.fullmatch(r"c\d+", name) for name in expected_names):
        header = None  # the caller uses the generated names c0, c1, ...
    else:
        header = _find_header_above_text(rows, wide_rows, width)
    return None if header is None else records.index(header)


def _find_header_above_numbers(
    candidates: list[Record], numeric_columns: list[int], width: int
) -> Record | None:
    """Return the fullest leading record that has text in most of `numeric_columns`."""
    text_rows = []
    for record in candidates:
        cells = record.cells
        text_count = sum(
            _is_text_cell(cells[index]) for index in numeric_columns if index < len(cells)
        )
        if text_count > len(numeric_columns) / 2:
            text_rows.append(record)
        elif text_rows or _is_mostly_nonempty(record, width):
            break
    # In a tie, the record nearest to the data wins.
    return max(reversed(text_rows), key=_count_nonempty_cells, default=None)


def _find_header_above_text(
    rows: list[Record], wide_rows: list[Record], width: int
) -> Record | None:
    """Return the header of a table without numeric columns, or None if it has none.

    The candidate is the first complete row. It is data if half of its cells recur below it.
    """
    complete_rows = (
        row for row in wide_rows[:MAX_TEXT_HEADER_CANDIDATES] if _count_nonempty_cells(row) == width
    )
    candidate = next(complete_rows, rows[0])
    later_rows = [record.cells for record in rows[rows.index(candidate) + 1 :]]
    recurring_count = sum(
        any(index < len(cells) and cells[index] == cell for cells in later_rows)
        for index, cell in enumerate(candidate.cells)
    )
    if recurring_count < width / 2:
        return candidate
    return None if candidate is rows[0] else rows[0]


def _is_numeric_header(cells: list[str]) -> bool:
    """Return whether `cells` are consecutive years, or pandas' default names 0, 1, 2, ..."""
    numbers = [
        int(cell) for cell in cells if cell.isdecimal() and len(cell) <= MAX_NUMERIC_NAME_DIGITS
    ]
    if len(numbers) <= 1:
        return False
    first = numbers[0]
    if numbers != list(range(first, first + len(numbers))):
        return False
    return first >= MIN_YEAR_NAME or (first == 0 and len(numbers) >= MIN_INDEX_NAMES)


def _is_numeric_column(records: list[Record], column_index: int) -> bool:
    cells = [
        record.cells[column_index]
        for record in records[:TYPE_SAMPLE_RECORDS]
        if column_index < len(record.cells)
    ]
    numeric_count = sum(map(is_numeric_cell, cells))
    text_count = sum(map(_is_text_cell, cells))
    return numeric_count > MIN_NUMERIC_TO_TEXT_RATIO * text_count
