"""Detect columns that identify a row, and so cannot generalize to new rows."""

import numpy as np

from tabular.data.scan.infer import MIN_IDENTIFIER_ROWS
from tabular.data.scan.name_hints import has_key_suffix
from tabular.data.scan.statistics import ScanStatistics

# A string column is an identifier if its vocabulary covers almost none of its non-missing cells,
# or if almost all of them are distinct.
MIN_VOCABULARY_COVERAGE = 0.01
MAX_DISTINCT_CATEGORY_FRACTION = 0.95

MIN_DISTINCT_INTEGER_FRACTION = 0.98
MIN_EPOCH_SECONDS = 1e9  # the year 2001
MAX_EPOCH_SECONDS = 4e9  # the year 2096
MIN_COUNTER_STEP_FRACTION = 0.9  # of the steps between sampled rows
MAX_CLASS_RESTARTS = 3
# The following are multiples of the row count.
MAX_SHUFFLED_INDEX_RANGE = 1.1
MAX_SHUFFLED_INDEX_START = 0.01
MAX_INCREASING_INDEX_RANGE = 3


def is_string_identifier(non_missing_count: int, distinct_count: int, covered_count: int) -> bool:
    """Return whether a column's values almost never repeat.

    `covered_count` is the number of cells whose value is in the vocabulary.
    """
    return non_missing_count >= MIN_IDENTIFIER_ROWS and (
        covered_count < MIN_VOCABULARY_COVERAGE * non_missing_count
        or distinct_count > MAX_DISTINCT_CATEGORY_FRACTION * non_missing_count
    )


def is_numeric_identifier(name: str, values: np.ndarray, statistics: ScanStatistics) -> bool:
    """Return whether column `name` is an integer key or a row counter.

    `values` are the column's values in `statistics.sample`, with its offset added back.
    """
    is_finite = np.isfinite(values)
    values = values[is_finite]
    if len(values) < MIN_IDENTIFIER_ROWS or not np.array_equal(values, values.round()):
        return False
    is_distinct = len(np.unique(values)) >= MIN_DISTINCT_INTEGER_FRACTION * len(values)
    if is_distinct and has_key_suffix(name):  # the values alone could also be amounts
        return True
    # A timestamp may also increase by 1 per row.
    if MIN_EPOCH_SECONDS < values.min() < MAX_EPOCH_SECONDS:
        return False

    steps = np.diff(values)
    is_counter_step = np.abs(steps) == np.diff(statistics.sample_index[is_finite])
    is_counter = is_counter_step.mean() > MIN_COUNTER_STEP_FRACTION
    # A row counter may restart in each file or class. A cyclic feature, such as a month, restarts
    # more often.
    class_count = len(statistics.value_counts[statistics.decode_schema.label.name])
    restart_limit = len(statistics.file_row_counts) + min(class_count, MAX_CLASS_RESTARTS)
    if is_counter and np.count_nonzero(~is_counter_step) < restart_limit:
        return True

    row_count = statistics.row_count
    value_range = np.ptp(values)
    is_shuffled_index = (
        value_range < MAX_SHUFFLED_INDEX_RANGE * row_count
        and 0 <= values.min() <= 1 + MAX_SHUFFLED_INDEX_START * row_count
    )
    is_increasing_index = (
        np.all(steps >= 0) and value_range < MAX_INCREASING_INDEX_RANGE * row_count
    )
    return bool(is_distinct and (is_shuffled_index or is_increasing_index or is_counter))
