"""Detect a single value that has replaced a column's data, such as a default or a sentinel."""

from typing import Any, NamedTuple

import numpy as np

from tabular.validation.histograms import (
    LARGE_ROW_FRACTION,
    MIN_ANOMALOUS_ROWS,
    UNSEEN_CATEGORIES_BIN,
    CategoricalHistogram,
    NumericHistogram,
    condition_on_non_missing,
)

NEW_VALUE_WEIGHT = 2  # a value that training never had is stronger evidence

# A value in every row is anomalous if this many rows were expected to hold other values.
MIN_EXPECTED_OTHER_ROWS = 2 * MIN_ANOMALOUS_ROWS

# A value in nearly all rows.
MIN_DOMINANT_FRACTION = 0.8
MIN_DOMINANT_ODDS_RATIO = 100

# A spike in a continuous column.
MIN_SPIKE_INCREASE = 2 * LARGE_ROW_FRACTION
MIN_SPIKE_ODDS_RATIO = 5

# A sentinel outside the training range.
MIN_SENTINEL_FRACTION = 0.05
MIN_SENTINEL_PURITY = 0.5  # its fraction of the values on its side of the range
MIN_SENTINEL_DISTANCE = 5  # in units of the mean spacing of distinct training values


class ValueFrequency(NamedTuple):
    """How often one value occurs. Fractions are of the non-missing rows."""

    feature_value: Any  # a float32 minus `column.offset`, or an int32 category code
    bin_index: int
    row_count: int
    current_fraction: float
    reference_fraction: float  # an upper bound, since the bin may hold other values too


def find_dominant_value(
    histogram: NumericHistogram | CategoricalHistogram,
) -> ValueFrequency | None:
    """Return the value whose frequency increased most, if the increase is anomalous."""
    candidate = _find_most_increased_value(histogram)
    reference = candidate.reference_fraction
    current = candidate.current_fraction
    if isinstance(histogram, NumericHistogram):
        if _is_sentinel(histogram, candidate) or _is_spike(histogram, candidate):
            return candidate
    elif candidate.bin_index == len(histogram.reference_fractions) + UNSEEN_CATEGORIES_BIN:
        return None  # out-of-vocabulary categories share codes, so this may be many values

    if current == 1:
        sample_size = min(candidate.row_count, histogram.training_row_count)
        if (1 - reference) * sample_size >= MIN_EXPECTED_OTHER_ROWS:
            return candidate
    is_dominant = current >= MIN_DOMINANT_FRACTION and histogram.has_fraction_increased(
        reference, current, MIN_DOMINANT_ODDS_RATIO
    )
    return candidate if is_dominant else None


def _find_most_increased_value(
    histogram: NumericHistogram | CategoricalHistogram,
) -> ValueFrequency:
    missing_bin = len(histogram.reference_fractions) - 1
    non_missing_rows = np.flatnonzero(histogram.bin_indices < missing_bin)
    _, first_indices, counts = np.unique(
        histogram.feature_values[non_missing_rows, 0], return_index=True, return_counts=True
    )
    first_rows = non_missing_rows[first_indices]
    bin_indices = histogram.bin_indices[first_rows]
    reference = condition_on_non_missing(histogram.reference_fractions)[bin_indices]
    current = counts / len(non_missing_rows)
    index = np.argmax((current - reference) * np.where(reference, 1, NEW_VALUE_WEIGHT))
    return ValueFrequency(
        feature_value=histogram.feature_values[first_rows[index], 0],
        bin_index=bin_indices[index],
        row_count=counts[index],
        current_fraction=current[index],
        reference_fraction=reference[index],
    )


def _is_spike(histogram: NumericHistogram, candidate: ValueFrequency) -> bool:
    """Return whether `candidate` fills far more rows than one value of a continuous column can."""
    reference = candidate.reference_fraction
    current = candidate.current_fraction
    return (
        histogram.has_high_cardinality
        and current - reference > MIN_SPIKE_INCREASE
        and histogram.has_fraction_increased(reference, current, MIN_SPIKE_ODDS_RATIO)
    )


def _is_sentinel(histogram: NumericHistogram, candidate: ValueFrequency) -> bool:
    """Return whether `candidate` is out of range, and either common or isolated, as -999 is."""
    value = candidate.feature_value
    minimum, maximum = histogram.bin_edges[[0, -1]].astype(float)
    if (
        minimum <= value <= maximum
        or candidate.current_fraction < MIN_SENTINEL_FRACTION
        or candidate.row_count < MIN_ANOMALOUS_ROWS
    ):
        return False
    profile = histogram.training_profile
    is_stationary = not profile.rows_of_one_level
    if is_stationary and candidate.current_fraction > LARGE_ROW_FRACTION:
        return True
    values = histogram.feature_values
    is_on_same_side = values < minimum if value < minimum else values > maximum
    purity = np.mean(values[is_on_same_side] == value)
    mean_spacing = (maximum - minimum) / (profile.distinct or 1)
    distance = max(minimum - value, value - maximum) / mean_spacing
    return bool(purity > MIN_SENTINEL_PURITY and distance > MIN_SENTINEL_DISTANCE)
