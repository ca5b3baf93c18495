"""Infer one column's kind from its first cells, and revise it after a full pass."""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tabular.config import DataOptions, ReadOptions
from tabular.data.files.cell_types import (
    is_datetime_type,
    is_numeric_type,
    to_float64,
    to_seconds,
    to_string_array,
)
from tabular.data.files.names import normalize_name
from tabular.data.values import categories, dates, numbers, units
from tabular.data.values.parse_errors import MAX_STORED_EXAMPLES, ParseErrors
from tabular.schema import Column

INFERENCE_SAMPLE_SIZE = 2_000  # cells

MIN_IDENTIFIER_ROWS = 20  # fewer cells may all be distinct by chance

MIN_ZERO_PADDED_FRACTION = 0.01  # more cells like "007" make a column categorical
ALPHANUMERIC_CODE_PATTERN = re.compile(r"[A-Za-z]{1,3}-?\d[\d.]*")
MIN_ALPHANUMERIC_CODE_EXAMPLES = 3

# A column with more distinct numbers is continuous, and tolerates more unparsable cells.
MAX_DISCRETE_VALUES = 30
MAX_CONTINUOUS_ERROR_EXAMPLES = 5
MAX_CONTINUOUS_ERROR_FRACTION = 0.1
MAX_DISCRETE_ERROR_FRACTION = 0.01
MIN_PARSED_CELLS_PER_ERROR = 3

MIN_DATE_FRACTION = 0.5
MAX_DATE_SECONDS = 4e9  # from 1970; excludes sentinel values such as 9999-12-31

MIN_SPACES_PER_TEXT_CELL = 2  # on average
# Candidates for free text pass looser thresholds than the final test in vocabulary.py.
MIN_SPACES_PER_TEXT_CANDIDATE_CELL = 0.75 * MIN_SPACES_PER_TEXT_CELL
MAX_TEXT_CANDIDATE_REPEAT_FRACTION = 0.7
# Column.max_words is a quantile of the word counts times a margin, within these bounds.
WORD_COUNT_QUANTILE = 0.95
WORD_COUNT_MARGIN = 1.25
MIN_WORDS_PER_CELL = 8
MAX_WORDS_PER_CELL = 256
MAX_WORD_COUNT_RATIO = 2  # of a new estimate to the current max_words, before it replaces that


def infer_column(
    name: str, cells: pa.Array, options: ReadOptions, is_declared_numeric: bool = False
) -> Column:
    """Infer the kind, unit and offset of column `name` from a sample of its `cells`."""
    if is_datetime_type(cells.type) and not is_declared_numeric:
        return _make_date_column(name, to_seconds(cells))
    if pa.types.is_duration(cells.type):
        return Column(name=name, kind="numeric", unit="duration")
    if is_numeric_type(cells.type):
        values = to_float64(cells)
    else:
        strings = numbers.replace_null_tokens(to_string_array(cells), options.na).drop_null()
        decimal_separator = options.decimal or numbers.detect_decimal_separator(strings) or "."
        values = numbers.parse_numbers(strings, decimal_separator)
        if not _is_mostly_parsed(strings, values):
            column = _infer_string_column(name, strings)
            if not is_declared_numeric or column.kind == "numeric":
                return column
        if not is_declared_numeric and _is_zero_padded_code(
            numbers.count_zero_padded(strings), len(strings)
        ):
            return Column(name=name, kind="categorical")
    return Column(name=name, kind="numeric", offset=numbers.compute_centering_offset(values))


def revise_column(
    column: Column,
    errors: ParseErrors,
    parsed_count: int,
    sample: np.ndarray,
    is_kind_declared: bool,
) -> Column:
    """Return the numeric or date `column` with the kind and offset that a full pass supports.

    `parsed_count` is the number of cells that were parsed in the pass. `sample` holds the sampled
    float32 values, from which `column.offset` has been subtracted.
    """
    if errors.unparsable_count and not is_kind_declared:
        distinct_count = len(np.unique(sample[~np.isnan(sample)]))
        if not _is_numeric_with_errors(
            parsed_count, distinct_count, errors.unparsable_count, errors.examples
        ):
            # If no cell was parsed, the errors may be valid values of another kind.
            inferred = _infer_string_column(column.name, pa.array(errors.examples))
            if not parsed_count and (inferred.kind, inferred.unit) != (column.kind, column.unit):
                return inferred
            return Column(name=column.name, kind="categorical")
    if not is_kind_declared and _is_zero_padded_code(errors.zero_padded_count, parsed_count):
        return Column(name=column.name, kind="categorical")
    if column.kind == "numeric":
        nonzero_values = sample[sample != np.float32(-column.offset)]
        if offset_change := numbers.compute_centering_offset(nonzero_values):
            return column.model_copy(update={"offset": column.offset + offset_change})
    return column


def infer_max_words(
    column: Column, value_counts: Mapping[str, int], row_count: int, options: DataOptions
) -> Column:
    """Return the categorical `column` with `max_words` set, if it may be free text.

    `value_counts` covers `row_count` rows, but may omit the rarest values. A `max_words` that is
    already set is kept unless it is far too low, because a change costs another pass.
    """
    is_declared_text = normalize_name(column.name) in map(normalize_name, options.text)
    if not is_declared_text and not any(" " in value for value in value_counts):
        return column

    null_tokens = categories.build_null_tokens(options.na, options.not_na)
    counts = {value: count for value, count in value_counts.items() if value not in null_tokens}
    missing_count = sum(value_counts.values()) - sum(counts.values())
    repeat_fraction = _estimate_repeat_fraction(
        list(counts.values()), max(row_count - missing_count, 1)
    )
    word_counts = [value.count(" ") + 1 for value in counts] or [0]
    if not is_declared_text and (
        np.mean(word_counts) - 1 < MIN_SPACES_PER_TEXT_CANDIDATE_CELL
        or repeat_fraction > MAX_TEXT_CANDIDATE_REPEAT_FRACTION
    ):
        return column

    word_limit = WORD_COUNT_MARGIN * np.quantile(word_counts, WORD_COUNT_QUANTILE)
    max_words = int(np.clip(word_limit, MIN_WORDS_PER_CELL, MAX_WORDS_PER_CELL))
    if max_words <= MAX_WORD_COUNT_RATIO * column.max_words:
        return column
    return column.model_copy(update={"max_words": max_words})


def _estimate_repeat_fraction(counts: list[int], cell_count: int) -> float:
    """Estimate the fraction of INFERENCE_SAMPLE_SIZE sampled cells that repeat a previous one."""
    sampling_rate = min(INFERENCE_SAMPLE_SIZE / cell_count, 1)
    expected_repeats = (np.array(counts) - 1) * sampling_rate
    return (1 - 1 / (1 + expected_repeats / 2)) @ counts / cell_count


def _is_numeric_with_errors(
    parsed_count: int, distinct_count: int, error_count: int, error_examples: list[str]
) -> bool:
    """Return whether the unparsable cells are errors in a numeric column, not categories.

    `distinct_count` is the number of distinct values among the parsed cells.
    """
    if len(error_examples) >= MIN_ALPHANUMERIC_CODE_EXAMPLES and all(
        map(ALPHANUMERIC_CODE_PATTERN.fullmatch, error_examples)
    ):
        return False
    cell_count = parsed_count + error_count
    if distinct_count > MAX_DISCRETE_VALUES:
        return (
            len(error_examples) <= MAX_CONTINUOUS_ERROR_EXAMPLES
            or error_count <= MAX_CONTINUOUS_ERROR_FRACTION * cell_count
        )
    max_error_count = max(1, MAX_DISCRETE_ERROR_FRACTION * cell_count)
    return (
        parsed_count >= MIN_PARSED_CELLS_PER_ERROR * error_count and error_count <= max_error_count
    )


def _is_mostly_parsed(strings: pa.Array, values: np.ndarray) -> bool:
    """Return whether `values`, which are NaN where `strings` did not parse, have few errors."""
    is_error = np.isnan(values)
    error_examples = pc.unique(strings.filter(is_error))[:MAX_STORED_EXAMPLES].to_pylist()
    if not error_examples:
        return True
    parsed_values = values[~is_error]
    return _is_numeric_with_errors(
        len(parsed_values), len(np.unique(parsed_values)), is_error.sum(), error_examples
    )


def _is_zero_padded_code(zero_padded_count: int, cell_count: int) -> bool:
    return zero_padded_count > max(1, MIN_ZERO_PADDED_FRACTION * cell_count)


def _infer_string_column(name: str, strings: pa.Array) -> Column:
    """Classify `strings` that are not numbers as durations, dates or categories.

    Free text is distinguished from categories only after the scan.
    """
    strings = strings[:INFERENCE_SAMPLE_SIZE]
    if units.is_duration_column(strings):
        return Column(name=name, kind="numeric", unit="duration")
    date_count = pc.match_substring_regex(strings, dates.DATETIME_PATTERN).true_count
    if date_count > MIN_DATE_FRACTION * len(strings):
        date_orders = dates.find_possible_date_orders(dates.find_order_dependent_dates(strings))
        seconds = dates.parse_dates(strings, min(date_orders))
        if _is_mostly_parsed(strings, seconds):
            return _make_date_column(name, seconds)
    return Column(name=name, kind="categorical")


def _make_date_column(name: str, seconds: np.ndarray) -> Column:
    """Return a date column whose offset is the midnight before the first valid epoch `seconds`."""
    valid_seconds = seconds[np.abs(seconds) < MAX_DATE_SECONDS]
    offset = 0
    if len(valid_seconds):
        offset = valid_seconds[0] // dates.SECONDS_PER_DAY * dates.SECONDS_PER_DAY
    return Column(name=name, kind="date", offset=offset)
