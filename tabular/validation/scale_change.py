"""Detect a change of units or of sign in a numeric column, from the ratios of its quantiles."""

from typing import Literal, NamedTuple

import numpy as np

from tabular.validation.histograms import ABOVE_RANGE_BIN, BELOW_RANGE_BIN, NumericHistogram

DECILE_LEVELS = np.arange(1, 10) / 10
MAX_QUANTILE_LEVEL = 0.999  # below 1, so that the quantile's index is in bounds
MIN_NONZERO_VALUES = 10
MIN_RELATIVE_MAGNITUDE = 0.1  # of the largest quantile; nearer zero, a ratio is unstable

# Thresholds on the median quantile ratio.
MIN_CORROBORATED_SCALE_FACTOR = 2
MIN_DEFAULT_SCALE_FACTOR = 5
MIN_ID_SCALE_FACTOR = 20
MIN_TIME_SCALE_FACTOR = 50
MAX_TREND_SCALE_THRESHOLD = 20

# Conditions on the smallest quantile ratio.
MIN_QUANTILE_SCALE_FACTOR = 1.5
MAX_MEDIAN_TO_MIN_RATIO = 3

# Evidence that corroborates a small scale factor.
MIN_UNIFORM_RATIO_COUNT = 3
MAX_UNIFORM_SCALE_RATIO = 1.3
MAX_OUT_OF_RANGE_FRACTION = 0.1

# A column varies slowly if its level persists for more than this fraction of the training rows.
MIN_SLOW_LEVEL_FRACTION = 0.08

# A sign change needs a mean absolute log ratio that is large, and much smaller after negation.
MIN_SIGN_CHANGE_ERROR = 1
MIN_SIGN_CHANGE_IMPROVEMENT = 3
LOG_RATIO_CLIP_RANGE = (1e-3, 1e3)


class ScaleChange(NamedTuple):
    direction: Literal["larger", "smaller"]
    factor: float  # greater than 1 in both directions


class _ScaleThresholds(NamedTuple):
    increase: float
    decrease: float


def find_scale_change(
    histogram: NumericHistogram, is_time_column: bool, is_representative: bool
) -> ScaleChange | None:
    """Return the factor by which all quantiles have changed, if it suggests a change of units.

    `is_representative` is whether the new data spans enough rows to cover the column's cycles.
    """
    ratios = _compute_quantile_ratios(histogram, histogram.sorted_values)
    if not len(ratios):
        return None
    thresholds = _compute_scale_thresholds(histogram, ratios, is_time_column, is_representative)
    if _exceeds_threshold(ratios, thresholds.increase):
        return ScaleChange("larger", float(np.median(ratios)))
    # A seasonal value near zero, such as a winter temperature, resembles a decrease in scale.
    if is_representative or _is_median_below_training_magnitudes(histogram):
        inverse_ratios = (ratios > 0) / ratios.clip(1e-30)  # 0 where the sign has changed
        if _exceeds_threshold(inverse_ratios, thresholds.decrease):
            return ScaleChange("smaller", float(np.median(inverse_ratios)))
    return None


def has_sign_changed(histogram: NumericHistogram) -> bool:
    """Return whether the training quantiles match the new values much better after negation."""
    ratios = _compute_quantile_ratios(histogram, histogram.sorted_values)
    if not len(ratios):
        return False
    negated_ratios = _compute_quantile_ratios(histogram, -histogram.sorted_values[::-1])
    error = _compute_log_ratio_error(ratios)
    negated_error = _compute_log_ratio_error(negated_ratios)
    return error > max(MIN_SIGN_CHANGE_ERROR, MIN_SIGN_CHANGE_IMPROVEMENT * negated_error)


def _compute_log_ratio_error(ratios: np.ndarray) -> float:
    return float(np.abs(np.log(ratios.clip(*LOG_RATIO_CLIP_RANGE))).mean())


def _compute_quantile_ratios(histogram: NumericHistogram, sorted_values: np.ndarray) -> np.ndarray:
    """Return the ratios of the quantiles of `sorted_values` to the training quantiles.

    Omits training quantiles near zero. Appends the ratio of the spreads, which an added constant
    leaves at 1. The result is empty if there are too few nonzero values to compare.
    """
    profile = histogram.training_profile
    reference = histogram.training_deciles
    levels = DECILE_LEVELS
    if np.count_nonzero(reference) < 2:
        # The column is mostly zeros, so compare its last bin edge (the 99th percentile) with the
        # matching quantile of the nonzero values.
        nonzero_fraction = 1 - max(profile.shares)
        tail_fraction = profile.shares[-1]
        sorted_values = sorted_values[sorted_values != 0]
        if nonzero_fraction <= tail_fraction or len(sorted_values) < MIN_NONZERO_VALUES:
            return np.zeros(0)
        reference = np.array(profile.edges[-1:])
        levels = np.array([MAX_QUANTILE_LEVEL - tail_fraction / nonzero_fraction])
    elif reference[1] < 0 < reference[-2]:
        # Near a zero crossing a small shift gives a large ratio, so use the outer deciles only.
        reference = reference[[0, -1]]
        levels = levels[[0, -1]]
    current = sorted_values[(levels * len(sorted_values)).astype(int)]
    is_stable = np.abs(reference) > MIN_RELATIVE_MAGNITUDE * np.abs(reference).max()
    ratios = current[is_stable] / reference[is_stable]
    if np.ptp(reference):
        return np.append(ratios, np.ptp(current) / np.ptp(reference))
    return ratios


def _compute_scale_thresholds(
    histogram: NumericHistogram, ratios: np.ndarray, is_time_column: bool, is_representative: bool
) -> _ScaleThresholds:
    """Return the smallest factors that count as a change of units.

    Over the years, valid prices triple and valid rates fall to a third. A small factor therefore
    counts only if it is uniform across quantiles, or moves many rows out of the training range.
    """
    first_decile, median, last_decile = np.abs(histogram.training_deciles[::4])
    is_slowly_varying = (
        histogram.training_profile.rows_of_one_level
        > MIN_SLOW_LEVEL_FRACTION * histogram.training_row_count
    )
    is_uniform = (
        is_representative
        and len(ratios) >= MIN_UNIFORM_RATIO_COUNT
        and ratios.max() < MAX_UNIFORM_SCALE_RATIO * ratios.min()
    )
    fractions = histogram.current_fractions
    out_of_range_fraction = fractions[BELOW_RANGE_BIN] + fractions[ABOVE_RANGE_BIN]
    is_out_of_range = not is_slowly_varying and out_of_range_fraction > MAX_OUT_OF_RANGE_FRACTION
    # If nearly all values were 1 and are now 2, the column may have been recoded instead.
    is_nearly_constant = 0 < first_decile == last_decile

    if is_time_column:
        base_threshold = MIN_TIME_SCALE_FACTOR
    elif (is_uniform or is_out_of_range) and not is_nearly_constant:
        base_threshold = MIN_CORROBORATED_SCALE_FACTOR
    else:
        base_threshold = MIN_DEFAULT_SCALE_FACTOR

    increase: float = base_threshold
    decrease: float = base_threshold
    if is_slowly_varying and 0 < first_decile < median < last_decile:
        # The further a trend moved in training, the further it may continue. An upward trend may
        # have started near zero, so its growth is measured from the median.
        trend_factors = np.array([last_decile / median, last_decile / first_decile - 1])
        trend_thresholds = np.minimum(
            MIN_DEFAULT_SCALE_FACTOR * trend_factors, MAX_TREND_SCALE_THRESHOLD
        )
        increase, decrease = np.maximum(base_threshold, trend_thresholds)
    if histogram.has_identifier_name:  # new identifiers are normally larger than old ones
        increase = max(increase, MIN_ID_SCALE_FACTOR)
    return _ScaleThresholds(increase, decrease)


def _exceeds_threshold(factors: np.ndarray, threshold: float) -> bool:
    """Return whether the median of `factors` reaches `threshold`, and none is far below it."""
    median = np.median(factors)
    min_factor = max(MIN_QUANTILE_SCALE_FACTOR, median / MAX_MEDIAN_TO_MIN_RATIO)
    return bool(median >= threshold and factors.min() >= min_factor)


def _is_median_below_training_magnitudes(histogram: NumericHistogram) -> bool:
    """Return whether the new median is nearer zero than every training decile.

    Always False if the training range crosses zero.
    """
    minimum, maximum = histogram.bin_edges[[0, -1]] + histogram.column.offset
    if minimum < 0 < maximum:
        return False
    median = np.median(histogram.sorted_values)
    return bool(abs(median) < np.abs(histogram.training_deciles).min())
