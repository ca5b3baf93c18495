"""Check whether a column differs between segments of a data set: its files, or ranges of rows.

A segment is represented by an array of row indices into the data set's sample.
"""

from collections.abc import Iterator
from os.path import commonpath, isabs
from typing import NamedTuple

import numpy as np

from tabular.data.scan.autocorrelation import select_comparable_rows
from tabular.data.scan.describe import DatasetProfile
from tabular.errors import format_names, quote_text
from tabular.findings import Check, Finding
from tabular.schema import FIRST_VALUE_CODE, MISSING_CODE, Column
from tabular.validation.histograms import format_range

MIN_SEGMENTS = 2
MAX_SEGMENTS = 40
MIN_SEGMENT_ROWS = 50
MAX_SEGMENT_ROWS = 300
MIN_SEGMENT_VALUES = MIN_SEGMENT_ROWS / 2  # non-missing values
MAX_SAMPLED_CELLS = 2_000_000

# Missing values.
MIN_MISSING_FRACTION = 0.9
MAX_TYPICAL_MISSING_FRACTION = 1 - MIN_MISSING_FRACTION / 2
MIN_MISSING_INCREASE = 0.5

# Numeric columns. A distance is a difference of medians, in units of the interdecile range.
QUANTILE_LEVELS = np.array([0, 0.1, 0.25, 0.5, 0.75, 0.9, 1])
MIN_SPREAD_RATIO = 4
MIN_SPREAD_DEVIATIONS = 6  # median absolute deviations of the log spread ratio
MIN_ANOMALOUS_DISTANCE = 4
MAX_TYPICAL_DISTANCE = 0.5

# Categorical columns.
MAX_COMPARED_CATEGORIES = 20
MIN_CATEGORY_OVERLAP = 0.2
MIN_CATEGORY_COVERAGE = 0.6  # the fraction of a typical segment in the compared categories

MAX_DESCRIBED_COLUMNS = 3
MAX_LISTED_CATEGORIES = 2
MAX_LISTED_FILES = 4


class SegmentAnomaly(NamedTuple):
    column: str
    segment_mask: np.ndarray  # True for each anomalous segment
    anomaly_description: str  # of the anomalous segments
    typical_description: str  # of the other segments

    def format_message(self, location: str) -> str:
        return (
            f"{quote_text(self.column)} {self.anomaly_description} in {location}; "
            f"elsewhere {self.typical_description}."
        )


class _SegmentQuantiles(NamedTuple):
    """The quantiles at QUANTILE_LEVELS, each of shape [segment_count, column_count]."""

    minimum: np.ndarray
    first_decile: np.ndarray
    first_quartile: np.ndarray
    median: np.ndarray
    third_quartile: np.ndarray
    last_decile: np.ndarray
    maximum: np.ndarray


def _compute_segment_median(values: np.ndarray) -> np.ndarray:
    """Return the lower median over axis 0, so that two segments give one value, not their mean."""
    return np.quantile(values, 0.5, axis=0, method="lower")


def _find_missing_value_anomalies(
    dataset: DatasetProfile, segments: list[np.ndarray]
) -> Iterator[SegmentAnomaly]:
    batch = dataset.sample.take(np.concatenate(segments))
    feature_slices = dataset.schema.feature_slices
    is_missing = np.array([batch.is_missing(*location) for location in feature_slices.values()])
    boundaries = np.cumsum([0, *map(len, segments)])
    missing_counts = np.add.reduceat(is_missing.T, boundaries[:-1], dtype=float)
    fractions = missing_counts / np.diff(boundaries)[:, None]
    typical_fractions = _compute_segment_median(fractions)
    is_anomalous = (
        (fractions >= MIN_MISSING_FRACTION)
        & (typical_fractions < MAX_TYPICAL_MISSING_FRACTION)
        & (fractions - typical_fractions > MIN_MISSING_INCREASE)
    )
    names = list(feature_slices)
    for index in np.flatnonzero(is_anomalous.any(0)):
        yield SegmentAnomaly(
            names[index],
            is_anomalous[:, index],
            "is missing",
            f"it has a value in {1 - typical_fractions[index]:.0%} of the rows",
        )


def _compute_quantiles(values: np.ndarray) -> np.ndarray:
    """Return quantiles of shape [level_count, column_count]; NaN if too few values are finite."""
    is_finite = np.isfinite(values)
    finite_counts = is_finite.sum(0)
    sorted_values = np.sort(np.where(is_finite, values, np.nan), 0)
    row_indices = (QUANTILE_LEVELS[:, None] * (finite_counts - 1)).astype(int)
    quantiles = np.take_along_axis(sorted_values, row_indices, 0)
    return np.where(finite_counts >= MIN_SEGMENT_VALUES, quantiles, np.nan)


def _compute_typical_spread(spreads: np.ndarray) -> np.ndarray:
    """Return each column's median spread. Of two segments, a constant one is never typical."""
    median = _compute_segment_median(spreads)
    if len(spreads) == 2:
        return np.where(median, median, spreads.max(0))
    return median


def _flag_anomalous_quantiles(quantiles: _SegmentQuantiles) -> np.ndarray:
    """Return a [segment_count, column_count] mask of the atypical spreads and medians."""
    interdecile_range = quantiles.last_decile - quantiles.first_decile
    interquartile_range = quantiles.third_quartile - quantiles.first_quartile
    typical_interdecile = _compute_typical_spread(interdecile_range)
    typical_interquartile = _compute_typical_spread(interquartile_range)
    with np.errstate(all="ignore"):
        log_ratios = np.log(
            [interdecile_range / typical_interdecile, interquartile_range / typical_interquartile]
        )
        typical_deviation = _compute_segment_median(np.abs(log_ratios[0]))
        threshold = np.maximum(np.log(MIN_SPREAD_RATIO), MIN_SPREAD_DEVIATIONS * typical_deviation)
        is_rescaled = (log_ratios > threshold).all(0) | (log_ratios < -threshold).all(0)
        # In a low-cardinality column, one value may validly fill most of a segment.
        is_rescaled &= (interquartile_range > 0) | (quantiles.minimum == quantiles.maximum)
        median_offsets = np.abs(quantiles.median - _compute_segment_median(quantiles.median))
        distances = median_offsets / np.maximum(typical_interdecile, interdecile_range)
    # A column that is sorted, or mostly one value, has no typical distribution to compare with.
    typical_distance = _compute_segment_median(distances)
    is_stationary = (typical_interquartile > 0) & (typical_distance < MAX_TYPICAL_DISTANCE)
    return is_stationary & (is_rescaled | (distances > MIN_ANOMALOUS_DISTANCE))


def _find_numeric_anomalies(
    dataset: DatasetProfile, segments: list[np.ndarray]
) -> Iterator[SegmentAnomaly]:
    columns = dataset.schema.select_columns("numeric")
    values = dataset.sample.numeric[:, : len(columns)]
    # Shape: [segment_count, level_count, column_count].
    stacked = np.array([_compute_quantiles(values[rows]) for rows in segments], float)
    has_values = ~np.isnan(stacked[:, 0])
    # Impute segments that have too few values with the median of the others. NaN sorts last.
    median_indices = (has_values.sum(0)[None, None] - 1) // 2
    imputed = np.take_along_axis(np.sort(stacked, 0), median_indices, 0)
    stacked = np.where(has_values[:, None], stacked, imputed)
    quantiles = _SegmentQuantiles(*stacked.swapaxes(0, 1))

    def format_decile_range(segment_mask: np.ndarray, column_index: int) -> str:
        offset = columns[column_index].offset
        return format_range(
            float(_compute_segment_median(decile[segment_mask, column_index])) + offset
            for decile in (quantiles.first_decile, quantiles.last_decile)
        )

    is_anomalous = has_values & _flag_anomalous_quantiles(quantiles)
    is_typical = has_values & ~is_anomalous
    for index in np.flatnonzero(is_anomalous.any(0) & is_typical.any(0)).tolist():
        yield SegmentAnomaly(
            columns[index].name,
            is_anomalous[:, index],
            f"is mostly {format_decile_range(is_anomalous[:, index], index)}",
            f"it is {format_decile_range(is_typical[:, index], index)}",
        )


def _format_overrepresented_categories(column: Column, excess_fractions: np.ndarray) -> str:
    """List the categories with the largest positive `excess_fractions`, by vocabulary index."""
    indices = np.argsort(-excess_fractions)[:MAX_LISTED_CATEGORIES]
    return format_names(
        column.decode_value(FIRST_VALUE_CODE + index)
        for index in indices
        if excess_fractions[index] > 0
    )


def _find_categorical_anomalies(
    dataset: DatasetProfile, segments: list[np.ndarray]
) -> Iterator[SegmentAnomaly]:
    columns = dataset.schema.select_columns("categorical")
    other_code = FIRST_VALUE_CODE + MAX_COMPARED_CATEGORIES  # shared by all rarer categories
    compared_codes = slice(FIRST_VALUE_CODE, other_code)
    for column, codes in zip(columns, dataset.sample.codes.T, strict=True):
        counts = np.array(
            [
                np.bincount(codes[rows].clip(max=other_code), minlength=other_code + 1)
                for rows in segments
            ]
        )
        counts[:, MISSING_CODE] = 0
        fractions = counts / counts.sum(1, keepdims=True).clip(1)
        typical_fractions = _compute_segment_median(fractions)
        overlaps = np.minimum(fractions, typical_fractions).sum(1)
        is_anomalous = (overlaps < MIN_CATEGORY_OVERLAP) & (counts.sum(1) >= MIN_SEGMENT_VALUES)
        coverage = typical_fractions[compared_codes].sum()
        if is_anomalous.any() and coverage > MIN_CATEGORY_COVERAGE:
            excess = (fractions[is_anomalous].mean(0) - typical_fractions)[compared_codes]
            description = "has other categories"
            if examples := _format_overrepresented_categories(column, excess):
                description += f", such as {examples},"
            typical_examples = _format_overrepresented_categories(column, -excess)
            yield SegmentAnomaly(
                column.name, is_anomalous, description, f"it has {typical_examples}"
            )


def _find_anomalies(
    dataset: DatasetProfile, segments: list[np.ndarray]
) -> Iterator[SegmentAnomaly]:
    """Yield the anomalies of all columns, using evenly spaced rows of each of `segments`."""
    if len(segments) < MIN_SEGMENTS or not dataset.schema.features:
        return
    row_budget = MAX_SAMPLED_CELLS / len(segments) / dataset.schema.input_width
    max_rows = int(np.clip(row_budget, MIN_SEGMENT_ROWS, MAX_SEGMENT_ROWS))
    segments = [
        rows[np.linspace(0, len(rows) - 1, min(max_rows, len(rows)), dtype=int)]
        for rows in segments
    ]
    yield from _find_missing_value_anomalies(dataset, segments)
    yield from _find_numeric_anomalies(dataset, segments)
    yield from _find_categorical_anomalies(dataset, segments)


def _compare_files(dataset: DatasetProfile, sample_rows: np.ndarray) -> dict[str, str]:
    """Return a message for each column that differs between the files of `dataset`."""
    statistics = dataset.statistics
    paths = [path for path, _ in statistics.file_row_counts]
    file_ends = np.cumsum([row_count for _, row_count in statistics.file_row_counts])
    file_indices = np.searchsorted(file_ends, statistics.sample_index[sample_rows], "right")
    compared_files = np.flatnonzero(np.bincount(file_indices) >= MIN_SEGMENT_ROWS)
    segments = [sample_rows[file_indices == file_index] for file_index in compared_files]
    is_mixed = len({isabs(path) for path in paths}) > 1  # which commonpath rejects
    common_prefix = "" if is_mixed else commonpath(paths).rpartition("/")[0] + "/"

    messages: dict[str, str] = {}
    for anomaly in _find_anomalies(dataset, segments):
        anomalous_files = compared_files[anomaly.segment_mask]
        names = [paths[file_index].removeprefix(common_prefix) for file_index in anomalous_files]
        location = format_names(names, MAX_LISTED_FILES)
        messages.setdefault(anomaly.column, anomaly.format_message(location))
    return messages


def _compare_row_ranges(dataset: DatasetProfile, sample_rows: np.ndarray) -> dict[str, str]:
    """Return a message for each column that differs between consecutive ranges of rows."""
    row_budget = min(len(sample_rows) / 2, MAX_SAMPLED_CELLS / dataset.schema.input_width)
    segment_count = int(np.clip(row_budget / MIN_SEGMENT_ROWS, MIN_SEGMENTS, MAX_SEGMENTS))
    segments = np.array_split(sample_rows, segment_count)
    dataset_row_indices = dataset.statistics.sample_index

    messages: dict[str, str] = {}
    for anomaly in _find_anomalies(dataset, segments):
        first_segment, last_segment = np.flatnonzero(anomaly.segment_mask)[[0, -1]]
        first_row = dataset_row_indices[segments[first_segment][0]] + 1
        last_row = dataset_row_indices[segments[last_segment][-1]] + 1
        location = f"rows {first_row:,} to {last_row:,} (approximately)"
        is_contiguous = anomaly.segment_mask[first_segment:last_segment].all()
        if not is_contiguous:
            location = f"some of {location}"
        messages.setdefault(anomaly.column, anomaly.format_message(location))
    return messages


def check_segment_consistency(dataset: DatasetProfile) -> Finding:
    """Warn of columns whose distribution in some files or row ranges differs from the rest."""
    check = Check(
        "parts_differ",
        "If the units or the export format changed there, fix or remove those rows: the model "
        "would treat both formats as one feature.",
        pass_message="The columns are consistent across files and row ranges.",
    )
    sample_rows = select_comparable_rows(dataset.sample.labels)
    if len(sample_rows) < MIN_SEGMENTS * MIN_SEGMENT_ROWS:
        return check.to_skipped_finding("Too few rows to compare segments of the data.")

    message_by_column = _compare_files(dataset, sample_rows)
    for name, message in _compare_row_ranges(dataset, sample_rows).items():
        message_by_column.setdefault(name, message)

    names = list(message_by_column)
    summary = " ".join(message_by_column[name] for name in names[:MAX_DESCRIBED_COLUMNS])
    if len(names) > MAX_DESCRIBED_COLUMNS:
        summary += f" Segments also differ in {format_names(names[MAX_DESCRIBED_COLUMNS:])}."
    return check.to_finding(message_by_column, summary, columns=names, details=message_by_column)
