"""Estimate for how many rows a column keeps its value (a month) or its level (a temperature).

Valid new data that is not much longer than this run length may hold a single value, or only
unseen values, so the drift checks need to know it.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from tabular.data.values.encode import Batch
from tabular.schema import Profile, Schema

MIN_KAPPA = 0.35  # Cohen's kappa between a row and a later row that counts as autocorrelation
MIN_SAMPLE_ROWS = 100
MEDIAN_DECILE_INDEX = 4


@lru_cache(1)
def _get_permutation(size: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(size)


def _compute_agreement(values: np.ndarray, lag: int) -> float:
    """Return the fraction of `values` that equal the value `lag` rows later."""
    return np.count_nonzero(values[lag:] == values[:-lag]) / (len(values) - lag)


def _find_max_correlated_lag(values: np.ndarray) -> int:
    """Return the largest power-of-two lag up to which kappa exceeds MIN_KAPPA, or 0."""
    shuffled = values[_get_permutation(len(values))]
    chance_agreement = np.count_nonzero(values == shuffled) / len(values)
    min_agreement = chance_agreement + MIN_KAPPA * (1 - chance_agreement)
    lag = 1
    while lag < len(values) / 2 and _compute_agreement(values, lag) > min_agreement:
        lag *= 2
    return lag // 2


def select_comparable_rows(labels: np.ndarray) -> np.ndarray:
    """Return all row indices, or only those of the majority class if `labels` are sorted.

    In data that is sorted by label, every predictive column appears to drift along the file.
    """
    class_indices = labels - labels.min()
    class_fractions = np.bincount(class_indices) / len(labels)
    change_count = np.count_nonzero(np.diff(labels))
    expected_change_count = len(labels) * (1 - class_fractions @ class_fractions)
    if change_count < (1 - MIN_KAPPA) * expected_change_count:
        return np.flatnonzero(class_indices == class_fractions.argmax())
    return np.arange(len(labels))


def add_run_lengths(
    schema: Schema, profile: Profile, sample: Batch, time_columns: list[np.ndarray]
) -> None:
    """Set the `rows_of_one_*` fields of each feature in `profile`.

    Each is the maximum over several orderings of `sample`: the file order, and the order of each
    array in `time_columns`, which has one value per sampled row.
    """
    row_indices = select_comparable_rows(sample.labels)
    if len(row_indices) < MIN_SAMPLE_ROWS:
        return
    orderings = [row_indices]
    for times in time_columns:
        orderings.append(row_indices[np.argsort(times[row_indices], kind="stable")])

    def estimate_run_length(sequences: Iterable[np.ndarray]) -> int:
        """Return the largest correlated lag, scaled from sampled rows to dataset rows."""
        max_lag = max(map(_find_max_correlated_lag, sequences))
        return round(max_lag * profile.rows / len(row_indices))

    feature_slices = schema.feature_slices.values()
    for column, (field, feature_slice) in zip(schema.features, feature_slices, strict=True):
        column_profile = profile.columns[column.name]
        values = getattr(sample, field)[:, feature_slice.start]
        sequences = [values[ordering] for ordering in orderings]
        column_profile.rows_of_one_value = estimate_run_length(sequences)
        if column.kind == "numeric" and column_profile.deciles:
            median = np.float32(column_profile.deciles[MEDIAN_DECILE_INDEX] - column.offset)
            column_profile.rows_of_one_level = estimate_run_length(
                sequence > median for sequence in sequences
            )
        if column_profile.missing:
            is_missing = sample.is_missing(field, feature_slice)
            column_profile.rows_of_one_gap = estimate_run_length(
                is_missing[ordering] for ordering in orderings
            )
