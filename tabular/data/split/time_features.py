"""Transform or mask the time features that would not generalize to later rows."""

import numpy as np

from tabular.data.scan.describe import DatasetProfile
from tabular.data.split.columns import PRIMARY_SLOT_PARTS, get_column_values
from tabular.data.split.plan import SplitPlan
from tabular.schema import DATE_PARTS

NO_REFERENCE = -1
SUBSAMPLE_ROWS = 5_000
MIN_SEASONALITY_DAYS = 2 * 365  # the span of dates that the day of the year needs

# A feature is a proxy for time if it is mostly present, and has a higher rank correlation with it.
MIN_TIME_RANK_CORRELATION = 0.98
MIN_PRESENT_FRACTION = 0.9

# With fewer distinct days the weekday is always masked, and with more it is always kept.
MIN_WEEKDAY_TEST_DAYS = 15
MAX_WEEKDAY_TEST_DAYS = 700
F_CRITICAL_VALUE = 3.2
DAYS_PER_WEEK = 7


def compute_time_reference_indices(dataset: DatasetProfile, plan: SplitPlan) -> np.ndarray:
    """Return, for each numeric slot, the index of the slot to subtract from it, or NO_REFERENCE.

    In a temporal split, other dates become days relative to the row's own date. A slot that
    refers to itself is masked. That applies to the row's date, which never recurs, and to its
    proxies, which include a day of the year or a weekday that merely identifies particular dates.
    """
    slots = dataset.schema.numeric_slots
    references = np.full(len(slots), NO_REFERENCE, np.int32)
    if not plan.is_temporal:
        return references

    statistics = dataset.statistics
    times = statistics.sample_index
    if plan.column:
        times = get_column_values(plan.column, statistics.decode_schema, statistics.sample)
    stride = dataset.sample.row_count // SUBSAMPLE_ROWS + 1
    times = times[::stride]
    values = dataset.sample.numeric[::stride]
    time_slot = (plan.column, "day")
    time_index = next((index for index, slot in enumerate(slots) if slot == time_slot), None)

    for index, (name, part) in enumerate(slots):
        if part == "day" and time_index is not None:
            references[index] = time_index
            continue
        is_masked = False
        if part in PRIMARY_SLOT_PARTS:
            is_masked = name == plan.column or is_time_proxy(values[:, index], times)
        elif part == "weekday" and (time_index is None or name == plan.column):
            is_masked = not _has_weekday_effect(dataset, index - DATE_PARTS.index(part), index)
        elif part == "day of year":
            is_masked = not _can_learn_seasonality(values[:, index - DATE_PARTS.index(part)])
        if is_masked:
            references[index] = index
    return references


def _can_learn_seasonality(days: np.ndarray) -> bool:
    days = days[np.isfinite(days)]
    return len(days) > 0 and bool(np.ptp(days) >= MIN_SEASONALITY_DAYS)


def _has_weekday_effect(dataset: DatasetProfile, day_index: int, weekday_index: int) -> bool:
    """Test with a one-way ANOVA whether the daily majority-class rate depends on the weekday.

    The observations are days, not rows: with few weeks, a weekday identifies particular days.
    `day_index` and `weekday_index` are numeric slots of the same date column.
    """
    rows = dataset.sample.take(np.isfinite(dataset.sample.numeric[:, day_index]))
    _, first_row_indices, day_codes = np.unique(
        np.floor(rows.numeric[:, day_index]), return_index=True, return_inverse=True
    )
    day_count = len(first_row_indices)
    if day_count < MIN_WEEKDAY_TEST_DAYS:
        return False
    if day_count > MAX_WEEKDAY_TEST_DAYS:
        return True

    is_majority_class = rows.labels == np.bincount(rows.labels).argmax()
    daily_rates = np.bincount(day_codes, is_majority_class) / np.bincount(day_codes)
    weekdays = rows.numeric[first_row_indices, weekday_index].astype(int)
    weekday_rates = np.bincount(weekdays, daily_rates) / np.bincount(weekdays).clip(1)
    fitted_rates = weekday_rates[weekdays]
    residual_variance = (daily_rates - fitted_rates).var()
    return bool(
        fitted_rates.var() / (DAYS_PER_WEEK - 1)
        > F_CRITICAL_VALUE * residual_variance / (day_count - DAYS_PER_WEEK)
    )


def is_time_proxy(values: np.ndarray, times: np.ndarray) -> bool:
    """Return whether `values` are an almost monotonic function of `times`."""
    is_present = np.isfinite(values) & np.isfinite(times)
    if is_present.mean() <= MIN_PRESENT_FRACTION:
        return False
    value_ranks = _compute_ranks(values[is_present])
    time_ranks = _compute_ranks(times[is_present])
    if np.ptp(value_ranks) == 0 or np.ptp(time_ranks) == 0:
        return False
    return bool(abs(np.corrcoef(value_ranks, time_ranks)[0, 1]) > MIN_TIME_RANK_CORRELATION)


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """Return zero-based ranks, with the lowest rank for ties."""
    return np.searchsorted(np.sort(values), values)
