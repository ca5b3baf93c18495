"""Detect changes in a column that neither seasonality nor a population shift can explain."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tabular.data.files.names import normalize_name
from tabular.errors import format_names, quote_text
from tabular.validation.dominant_value import find_dominant_value
from tabular.validation.histograms import (
    LARGE_ROW_FRACTION,
    MIN_ANOMALOUS_ROWS,
    MISSING_BIN,
    OTHER_CATEGORIES_BIN,
    UNSEEN_CATEGORIES_BIN,
    CategoricalHistogram,
    ColumnHistogram,
    NumericHistogram,
    condition_on_non_missing,
    format_number,
    format_range,
)
from tabular.validation.scale_change import find_scale_change, has_sign_changed

# Missing values.
LARGE_MISSING_INCREASE = 1.5 * LARGE_ROW_FRACTION
MIN_MISSING_ODDS_RATIO = 20
MIN_LARGE_MISSING_ODDS_RATIO = 3  # applies above LARGE_MISSING_INCREASE

# Values outside the training range.
OUTLIER_RANGE_MULTIPLIER = 3  # outliers are this many range widths beyond the training range
MIN_OUTLIER_FRACTION = 0.05
MIN_OUT_OF_RANGE_FRACTION = 0.5
MAX_REFERENCE_TAIL_FRACTION = 0.015  # defines each tail of the training distribution
MIN_CURRENT_TAIL_FRACTION = 0.9

# Unseen categories.
MAX_UNSEEN_FRACTION_LOW_CARDINALITY = 0.45
MAX_UNSEEN_FRACTION_HIGH_CARDINALITY = 0.95
MIN_UNSEEN_ODDS_RATIO = 20
MIN_RENAMED_FRACTION = 0.7  # of the unseen rows, matched by categories that have disappeared
MAX_LISTED_CATEGORIES = 3

# Autocorrelation. New data is representative of a column if it spans this many of its run lengths.
MIN_CORRELATION_LENGTHS = 20
MIN_MISSING_CORRELATION_LENGTHS = MIN_CORRELATION_LENGTHS / 2
# A level that persists for more than this fraction of the training rows is a trend, not a cycle.
MIN_TREND_FRACTION = 0.16

MAX_CALENDAR_CARDINALITY = 400
CALENDAR_UNITS = "year|yr|season|quarter|month|week|weekday|weekend|day|dow|date|period|holiday"
CALENDAR_NAME_PATTERN = re.compile(
    rf"(?!.*\bper\b)([^ ]+ )?({CALENDAR_UNITS})( (of )?(the )?({CALENDAR_UNITS}|no|num|id|\d+))*"
)
CAMEL_CASE_BOUNDARY_PATTERN = re.compile(r"(?<=[a-z])(?=[A-Z])")


class ColumnAnomaly(NamedTuple):
    kind: str  # reported as `symptom`
    message: str  # completes a sentence that starts with the column's name


def detect_anomaly(
    histogram: ColumnHistogram,
    total_row_count: int,
    unseen_examples: Sequence[str],
    is_time_column: bool,
) -> ColumnAnomaly | None:
    """Return the first anomaly found in the column of `histogram`, if any.

    `total_row_count` is the size of the new data that the histogram's rows were sampled from.
    `unseen_examples` are categories in it that are not in the training vocabulary.
    """
    profile = histogram.training_profile
    spans_missing_runs = (
        total_row_count >= MIN_MISSING_CORRELATION_LENGTHS * profile.rows_of_one_gap
    )
    if anomaly := _detect_missing_values(histogram, spans_missing_runs):
        return anomaly
    non_missing_count = (1 - histogram.current_fractions[MISSING_BIN]) * histogram.row_count
    if non_missing_count < MIN_ANOMALOUS_ROWS:
        return None

    is_time_column = is_time_column or _is_calendar_column(histogram)
    should_vary = (
        not is_time_column
        and total_row_count >= MIN_CORRELATION_LENGTHS * profile.rows_of_one_value
    )
    if isinstance(histogram, CategoricalHistogram) and should_vary:
        anomaly = _detect_unseen_categories(histogram, unseen_examples)
        return anomaly or _detect_dominant_value(histogram)
    if not isinstance(histogram, NumericHistogram) or not profile.deciles:
        return None

    is_representative = (
        should_vary and total_row_count >= MIN_CORRELATION_LENGTHS * profile.rows_of_one_level
    )
    has_trend = profile.rows_of_one_level > MIN_TREND_FRACTION * histogram.training_row_count
    anomaly = _detect_scale_or_sign_change(histogram, is_time_column, is_representative)
    if not anomaly and should_vary:
        anomaly = _detect_dominant_value(histogram)
    if not anomaly and not is_time_column and not has_trend:
        anomaly = _detect_range_change(histogram)
    return anomaly


def _is_calendar_column(histogram: ColumnHistogram) -> bool:
    """Return whether the column's name and cardinality suggest a calendar unit such as a month."""
    name = normalize_name(CAMEL_CASE_BOUNDARY_PATTERN.sub(" ", histogram.column.name))
    cardinality = histogram.training_profile.distinct or 0
    return bool(CALENDAR_NAME_PATTERN.fullmatch(name)) and cardinality <= MAX_CALENDAR_CARDINALITY


def _detect_missing_values(
    histogram: ColumnHistogram, spans_missing_runs: bool
) -> ColumnAnomaly | None:
    reference = histogram.reference_fractions[MISSING_BIN]
    current = histogram.current_fractions[MISSING_BIN]
    if reference >= LARGE_ROW_FRACTION and not spans_missing_runs:
        return None  # the new data may fall within one ordinary run of missing values
    is_large_increase = current - reference > LARGE_MISSING_INCREASE
    min_odds_ratio = MIN_LARGE_MISSING_ODDS_RATIO if is_large_increase else MIN_MISSING_ODDS_RATIO
    if not histogram.has_fraction_increased(reference, current, min_odds_ratio):
        return None
    message = f"is missing in {current:.0%} of the rows; in training, in {reference:.0%}"
    return ColumnAnomaly("blank", message)


def _describe_ranges(histogram: NumericHistogram) -> str:
    """Compare the 10th to 90th percentiles, or the full ranges if those were equal in training."""
    values = histogram.sorted_values
    reference = histogram.training_deciles[[0, -1]]
    if reference[0] == reference[1]:
        subject = "values"
        reference = histogram.bin_edges[[0, -1]] + histogram.column.offset
        current = values[[0, -1]]
    else:
        subject = "most values"
        tail_size = len(values) // 10
        current = values[[tail_size, -1 - tail_size]]
    return f"{subject} are now {format_range(current)}; in training, {format_range(reference)}"


def _detect_scale_or_sign_change(
    histogram: NumericHistogram, is_time_column: bool, is_representative: bool
) -> ColumnAnomaly | None:
    if change := find_scale_change(histogram, is_time_column, is_representative):
        factor = format_number(float(f"{change.factor:.2g}"))
        ranges = _describe_ranges(histogram)
        return ColumnAnomaly(
            "scale", f"has become about {factor} times {change.direction}: {ranges}"
        )
    if has_sign_changed(histogram):
        return ColumnAnomaly("sign", f"has changed sign: {_describe_ranges(histogram)}")
    return None


def _normalize_value_bins(fractions: np.ndarray) -> np.ndarray:
    """Return `fractions` without the missing bin, normalized to sum to 1."""
    value_fractions = fractions[:MISSING_BIN]
    return value_fractions / value_fractions.sum()


def _detect_range_change(histogram: NumericHistogram) -> ColumnAnomaly | None:
    """Detect values far outside the training range, or most values outside it or in its tails.

    Moderate growth of a tail is valid: ages and counters increase over time.
    """
    values = histogram.sorted_values
    minimum, maximum = histogram.bin_edges[[0, -1]].astype(float) + histogram.column.offset
    # New entities get larger identifiers, possibly from a new series, and appear with old ones.
    has_new_identifiers = (
        histogram.has_identifier_name
        and np.mean(values > maximum) < MAX_UNSEEN_FRACTION_HIGH_CARDINALITY
    )
    upper_bound = np.inf if has_new_identifiers else maximum

    def find_values_beyond(margin: float) -> np.ndarray:
        return (values < minimum - margin) | (values > upper_bound + margin)

    range_width = maximum - minimum
    is_stationary = not histogram.training_profile.rows_of_one_level
    seasonal_margin = 0.0
    if not is_stationary:  # a season may exceed the training extremes, but only by a limited amount
        decile_spread = np.ptp(histogram.training_deciles)
        seasonal_margin = min(range_width, OUTLIER_RANGE_MULTIPLIER * decile_spread)
    is_out_of_range = np.mean(find_values_beyond(seasonal_margin)) > MIN_OUT_OF_RANGE_FRACTION
    outlier_count = np.count_nonzero(find_values_beyond(OUTLIER_RANGE_MULTIPLIER * range_width))
    has_outliers = outlier_count >= max(MIN_OUTLIER_FRACTION * len(values), MIN_ANOMALOUS_ROWS)

    current = _normalize_value_bins(histogram.current_fractions)
    if is_out_of_range or has_outliers:
        fraction = current[0] + current[-1]  # the bins below and above the range
        return ColumnAnomaly(
            "range",
            f"is outside its training range of {format_number(minimum)} to "
            f"{format_number(maximum)} in {fraction:.0%} of the rows: it is now "
            f"{format_number(values[0])} to {format_number(values[-1])}",
        )

    reference = _normalize_value_bins(histogram.reference_fractions)
    is_lower_tail = reference.cumsum() <= MAX_REFERENCE_TAIL_FRACTION
    is_upper_tail = reference[::-1].cumsum()[::-1] <= MAX_REFERENCE_TAIL_FRACTION
    tail_fraction = current[is_lower_tail | is_upper_tail].sum()
    if is_stationary and not has_new_identifiers and tail_fraction > MIN_CURRENT_TAIL_FRACTION:
        return ColumnAnomaly("range", f"is outside its usual range: {_describe_ranges(histogram)}")
    return None


def _detect_dominant_value(
    histogram: NumericHistogram | CategoricalHistogram,
) -> ColumnAnomaly | None:
    dominant = find_dominant_value(histogram)
    if dominant is None:
        return None
    if isinstance(histogram, NumericHistogram):
        value = format_number(float(dominant.feature_value) + histogram.column.offset)
        is_exact = histogram.training_profile.has_one_value_per_bin
    else:
        value = quote_text(histogram.column.decode_value(dominant.feature_value))
        is_exact = dominant.bin_index < len(histogram.top_category_counts)
    reference = f"{dominant.reference_fraction:.0%}"
    if dominant.reference_fraction and not is_exact:
        reference = f"at most {reference}"
    return ColumnAnomaly(
        "constant",
        f"is {value} in {dominant.current_fraction:.0%} of the rows; in training, in {reference}",
    )


def _detect_unseen_categories(
    histogram: CategoricalHistogram, examples: Sequence[str]
) -> ColumnAnomaly | None:
    reference = condition_on_non_missing(histogram.reference_fractions)[UNSEEN_CATEGORIES_BIN]
    current = condition_on_non_missing(histogram.current_fractions)[UNSEEN_CATEGORIES_BIN]
    if not histogram.has_fraction_increased(reference, current, MIN_UNSEEN_ODDS_RATIO):
        return None
    increase = current - reference
    if histogram.has_high_cardinality:
        max_unseen_fraction = MAX_UNSEEN_FRACTION_HIGH_CARDINALITY
        is_renamed = False
    else:
        max_unseen_fraction = MAX_UNSEEN_FRACTION_LOW_CARDINALITY
        # A renamed category disappears, whereas a new category appears together with the old ones.
        is_absent = histogram.current_fractions[:OTHER_CATEGORIES_BIN] == 0
        absent_fraction = histogram.reference_fractions[:OTHER_CATEGORIES_BIN] @ is_absent
        is_renamed = absent_fraction > MIN_RENAMED_FRACTION * increase
    if increase < max_unseen_fraction * (1 - reference) and not is_renamed:
        return None
    message = f"has unseen categories in {current:.0%} of the rows"
    if examples:
        message += f", such as {format_names(examples)}"
    vocabulary = format_names(histogram.column.values, MAX_LISTED_CATEGORIES)
    return ColumnAnomaly("unseen", f"{message}; it had {vocabulary} in training")
