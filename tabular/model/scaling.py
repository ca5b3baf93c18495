"""Fit the constants with which the model scales and bins its numeric inputs."""

from typing import NamedTuple

import numpy as np

from tabular.data.store.training_data import TrainingData
from tabular.model.hyperparameters import Hyperparameters
from tabular.model.screening import MAX_EXACT_VALUES, MIN_EXACT_VALUE_COUNT
from tabular.util.parallel import map_in_parallel

MAX_TOTAL_EXACT_VALUES = 16_384
MAX_MAGNITUDE = 1e30  # well below float32's maximum, so that arithmetic does not overflow
NORMAL_INTERQUARTILE_RANGE = 1.349  # in standard deviations
BIN_MEAN_SAMPLE_SIZE = 2_000
MAX_ROWS_PER_NON_INTEGER_VALUE = 500  # a non-integer exact value occurs in at least 1 row of 500


class Scaling(NamedTuple):
    """The model's preprocessing constants, as stored in scaling.npz."""

    # Shape [numeric input]:
    center: np.ndarray
    scale: np.ndarray
    has_missing: np.ndarray
    # Shape [embedded input, bin]. A bin's encoding rises from 0 to 1 between adjacent quantiles.
    bin_starts: np.ndarray
    bin_slopes: np.ndarray
    bin_means: np.ndarray
    # Shape [embedded input, value]: values frequent enough for an embedding, padded with inf.
    exact_values: np.ndarray
    # The rest is applied first, and is empty unless there are dates or time references.
    # For each numeric input, the index of an input to subtract from it, or -1:
    time_reference_indices: np.ndarray = np.zeros(0, np.int32)
    # The lower and upper bound of each numeric input, so that dates are not extrapolated:
    limits: np.ndarray = np.zeros((2, 0), np.float32)


def fit_scaling(data: TrainingData, hyperparameters: Hyperparameters) -> Scaling:
    """Fit the constants on `data.sample`."""
    sample = data.sample.numeric
    reference_indices = data.time_reference_indices
    has_reference = reference_indices >= 0
    is_day = np.array([date_part == "day" for _, date_part in data.schema.numeric_slots], bool)
    if not is_day.any() and not np.any(has_reference):
        return _fit_quantile_scaling(sample, hyperparameters)
    with np.errstate(invalid="ignore"):
        sample = np.where(has_reference, sample - sample[:, reference_indices], sample)
    extremes = np.array([np.fmin.reduce(sample), np.fmax.reduce(sample)])
    limits = np.where(is_day & np.isfinite(extremes), extremes, [[-np.inf], [np.inf]])
    scaling = _fit_quantile_scaling(sample, hyperparameters)
    return scaling._replace(
        time_reference_indices=reference_indices, limits=limits.astype(np.float32)
    )


def _sort_valid_values(column: np.ndarray) -> np.ndarray:
    return np.sort(column[np.abs(column) < MAX_MAGNITUDE]).astype(float)


def _compute_bin_edges(distinct: np.ndarray, counts: np.ndarray, bin_count: int) -> np.ndarray:
    """Return up to `bin_count + 1` quantiles of the `distinct` values, given their `counts`."""
    # Counts are capped, so that a frequent value takes only one bin.
    cumulative_counts = np.cumsum(np.minimum(counts, counts.sum() / bin_count))
    targets = np.linspace(0, cumulative_counts[-1], bin_count + 1)
    indices = np.searchsorted(cumulative_counts, targets)
    return np.unique(distinct[indices.clip(max=len(distinct) - 1)])


def _select_exact_values(distinct: np.ndarray, counts: np.ndarray, limit: int) -> np.ndarray:
    """Return, sorted, up to `limit` of the `distinct` values that get their own embedding."""
    # Integers may be codes. A non-integer must be more frequent than rounding would explain.
    min_count = MIN_EXACT_VALUE_COUNT
    if not np.array_equal(distinct, distinct.round()):
        min_count = max(min_count, counts.sum() / MAX_ROWS_PER_NON_INTEGER_VALUE)
    top_indices = np.argsort(-counts, kind="stable")[:limit]
    return np.sort(distinct[top_indices[counts[top_indices] >= min_count]])


def _fit_quantile_scaling(sample: np.ndarray, hyperparameters: Hyperparameters) -> Scaling:
    """Fit `sample` [row, input] with quantiles, which unlike moments are robust to outliers."""
    bin_count = hyperparameters.bin_count
    embedded_indices = hyperparameters.embedded_indices
    embedded_count = len(embedded_indices)
    center = np.zeros(sample.shape[1], np.float32)
    scale = np.ones(sample.shape[1], np.float32)
    bin_starts, bin_slopes, bin_means = np.zeros((3, embedded_count, bin_count), np.float32)
    exact_value_limit = min(MAX_EXACT_VALUES, MAX_TOTAL_EXACT_VALUES // max(embedded_count, 1))
    exact_values = np.full((embedded_count, exact_value_limit + 1), np.inf, np.float32)

    for input_index, values in enumerate(map_in_parallel(_sort_valid_values, sample.T)):
        if not len(values):
            continue
        lower_quartile, median, upper_quartile = values[np.array([1, 2, 3]) * len(values) // 4]
        robust_stddev = (upper_quartile - lower_quartile) / NORMAL_INTERQUARTILE_RANGE
        center[input_index] = median
        scale[input_index] = max(robust_stddev or values.std() or 1, 1 / MAX_MAGNITUDE)
        if not bin_count or input_index not in embedded_indices:
            continue

        index = embedded_indices.index(input_index)
        distinct, counts = np.unique(values, return_counts=True)
        edges = _compute_bin_edges(distinct, counts, bin_count)
        bin_starts[index, : len(edges) - 1] = edges[:-1]
        bin_slopes[index, : len(edges) - 1] = 1 / np.diff(edges).clip(1 / MAX_MAGNITUDE)
        subsample = values[:: max(len(values) // BIN_MEAN_SAMPLE_SIZE, 1), None]
        bin_means[index] = ((subsample - bin_starts[index]) * bin_slopes[index]).clip(0, 1).mean(0)
        frequent_values = _select_exact_values(distinct, counts, exact_value_limit)
        exact_values[index, : len(frequent_values)] = frequent_values

    max_value_count = np.isfinite(exact_values).sum(1).max(initial=0)
    return Scaling(
        center=center,
        scale=scale,
        has_missing=np.isnan(sample).any(0),
        bin_starts=bin_starts,
        bin_slopes=bin_slopes,
        bin_means=bin_means,
        exact_values=exact_values[:, : max_value_count + 1],
    )
