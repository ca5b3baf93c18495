"""Choose how to encode each feature, from its relation to the label in a training sample."""

import numpy as np

from tabular.data.values.encode import Batch
from tabular.util.parallel import map_in_parallel

BIN_COUNT = 16
MAX_TARGET_CLASSES = 8
WINSORIZED_TAIL_DIVISOR = 50  # a linear fit clips the lowest and highest 1/50 of the values

MAX_EXACT_VALUES = 1_023  # of one column
MIN_EXACT_VALUE_COUNT = 10  # occurrences in the sample

MIN_DISTINCT_CODES = 300
MIN_CODE_REPEATS = 4  # the mean number of other training rows that have a row's code
MAX_VALUES_PER_BIN = 32
MIN_Z_SCORE = 3.5
ROUNDING_TOLERANCE = 1e-6
BUCKETS_PER_CODE = 8
MAX_TOTAL_BUCKETS = 200_000

MIN_FREQUENT_CATEGORY_COUNT = 300  # training rows; a rarer category's embedding can overfit
FULL_SCALE_EFFECT_SIZE = 0.08  # a fraction of the label's variance
MIN_CATEGORY_SCALE = 0.25
MIN_EFFECT_DENOMINATOR = 1e-9


def _encode_targets(labels: np.ndarray) -> np.ndarray:
    """Return centered indicators of the most frequent classes, of shape [row, class]."""
    top_classes = np.argsort(-np.bincount(labels), kind="stable")[:MAX_TARGET_CLASSES]
    targets = labels[:, None] == top_classes[: max(len(top_classes) - 1, 1)]
    return targets - targets.mean(0)


def _sum_by_group(group_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Sum `values` [row, class] within each group, to shape [group, class]."""
    return np.column_stack([np.bincount(group_indices, column) for column in values.T])


def _measure_nonlinearity(values: np.ndarray, targets: np.ndarray) -> float:
    """Return the sum of squares of `targets` that quantile bins explain beyond a linear fit."""
    order = np.argsort(values)
    order = order[np.isfinite(values[order])]
    values = values[order].astype(float)
    targets = targets.take(order, axis=0)
    if not len(values) or values[0] == values[-1]:
        return -np.inf
    targets = targets - targets.mean(0)

    quantiles = values[np.arange(BIN_COUNT) * len(values) // BIN_COUNT]
    bin_starts = np.unique(np.searchsorted(values, quantiles))
    # The minimum, which is often 0 or a sentinel value, gets a bin of its own.
    bin_starts = np.union1d(bin_starts, np.searchsorted(values, values[0], "right"))
    bin_sizes = np.diff([*bin_starts, len(values)])
    explained_by_bins = (np.add.reduceat(targets, bin_starts) ** 2 / bin_sizes[:, None]).sum()

    tail_size = len(values) // WINSORIZED_TAIL_DIVISOR
    lower_bound = values[tail_size]
    upper_bound = values[-1 - tail_size]
    regressor = values.clip(lower_bound, upper_bound) if upper_bound > lower_bound else values
    regressor = regressor - regressor.mean()
    explained_by_line = (np.einsum("i,ij", regressor, targets) ** 2).sum() / (regressor**2).sum()
    return float(explained_by_bins - explained_by_line)


def select_nonlinear_features(sample: Batch, max_count: int) -> tuple[int, ...]:
    """Return the sorted indices of the `max_count` most nonlinear numeric inputs, to embed."""
    input_count = sample.numeric.shape[1]
    if input_count <= max_count or not sample.row_count:
        return tuple(range(min(input_count, max_count)))
    targets = _encode_targets(sample.labels)
    scores = map_in_parallel(
        lambda values: _measure_nonlinearity(values.copy(), targets), sample.numeric.T
    )
    ranking = np.argsort(-np.array(list(scores)), kind="stable")
    return tuple(np.sort(ranking[:max_count]).tolist())


def _count_integer_codes(
    values: np.ndarray, targets: np.ndarray, rows_per_sample_row: float
) -> int:
    """Return the number of distinct `values` if they are an integer-coded categorical, or 0.

    They are if rows with an equal value agree on `targets` significantly more than rows with
    nearby values do. Only values that are too rare for an exact-value embedding are tested.
    """
    if np.any(np.floor(values) < values):
        return 0
    is_finite = np.isfinite(values)
    values = values[is_finite]
    targets = targets[is_finite]
    _, value_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(counts) < MIN_DISTINCT_CODES:
        return 0
    is_rare = counts < max(MIN_EXACT_VALUE_COUNT, np.sort(counts)[-MAX_EXACT_VALUES:][0])
    pair_count = (counts * (counts - 1))[is_rare].sum()
    mean_repeats = pair_count / max(counts[is_rare].sum(), 1) * rows_per_sample_row

    bin_indices = value_indices // min(MAX_VALUES_PER_BIN, len(counts) // BIN_COUNT)
    bin_means = _sum_by_group(bin_indices, targets) / np.bincount(bin_indices)[:, None]
    residuals = targets - bin_means[bin_indices]
    sums = _sum_by_group(value_indices, residuals)[is_rare]
    square_sums = _sum_by_group(value_indices, residuals**2)[is_rare]
    fourth_power_sums = _sum_by_group(value_indices, residuals**4)[is_rare]
    # The sum of the products of residuals, over all pairs of rows with an equal value:
    pair_products = (sums**2 - square_sums).sum(0)
    standard_error = np.sqrt(2 * (square_sums**2 - fourth_power_sums).clip(0).sum(0))
    is_significant = np.any(pair_products > MIN_Z_SCORE * standard_error + ROUNDING_TOLERANCE)
    return len(counts) if mean_repeats >= MIN_CODE_REPEATS and is_significant else 0


def compute_category_scales(
    columns: list[np.ndarray], labels: np.ndarray, train_row_count: int
) -> tuple[float, ...]:
    """Return a multiplier for the embedding of each of `columns`, a sample of categorical values.

    It is below 1 for a column whose many rare values explain little of `labels`, because its
    embedding would overfit.
    """
    targets = _encode_targets(labels)
    scales = []
    for column in columns:
        _, value_indices, counts = np.unique(column, return_inverse=True, return_counts=True)
        is_rare = counts * train_row_count < MIN_FREQUENT_CATEGORY_COUNT * len(labels)
        pair_count = (counts * (counts - 1))[is_rare].sum()
        sums = _sum_by_group(value_indices, targets)
        square_sums = _sum_by_group(value_indices, targets**2)
        pair_products = (sums**2 - square_sums)[is_rare].sum()
        # The intraclass correlation of the label within rare values:
        effect_size = pair_products / max(pair_count * targets.var(0).sum(), MIN_EFFECT_DENOMINATOR)
        rare_scale = np.clip(effect_size / FULL_SCALE_EFFECT_SIZE, MIN_CATEGORY_SCALE**2, 1) ** 0.5
        scale = 1 - (1 - rare_scale) * counts[is_rare].sum() / len(labels)
        scales.append(round(float(scale), 2))
    return tuple(scales)


def _compute_bucket_count(code_count: float, max_bucket_count: int) -> int:
    """Return a modulus for hashing. It ends in 1, as codes often step by a power of 2 or 10."""
    return int(min(BUCKETS_PER_CODE * code_count, max_bucket_count)) // 10 * 10 + 11


def detect_integer_coded_features(
    sample: Batch, numeric_column_count: int, train_row_count: int
) -> dict[int, int]:
    """Map the index of each integer-coded categorical, such as a user ID, to its bucket count."""
    if not sample.row_count:
        return {}
    targets = _encode_targets(sample.labels)
    rows_per_sample_row = train_row_count / sample.row_count
    code_counts = {}
    for index in range(numeric_column_count):
        distinct_count = _count_integer_codes(
            sample.numeric[:, index], targets, rows_per_sample_row
        )
        if distinct_count:
            # The larger the sample's distinct fraction, the more codes lie outside the sample.
            distinct_fraction = distinct_count / sample.row_count
            code_counts[index] = distinct_count * rows_per_sample_row**distinct_fraction
    max_bucket_count = MAX_TOTAL_BUCKETS // max(len(code_counts), 1)
    return {
        index: _compute_bucket_count(code_count, max_bucket_count)
        for index, code_count in code_counts.items()
    }
