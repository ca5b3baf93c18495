"""Histograms that compare each column of new data (current) with training data (reference)."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from tabular.data.scan.name_hints import has_key_suffix
from tabular.data.values import dates
from tabular.data.values.encode import Batch
from tabular.schema import (
    FIRST_VALUE_CODE,
    MISSING_CODE,
    UNSEEN_CODE,
    Column,
    ColumnProfile,
    Profile,
    Schema,
)
from tabular.scores import DriftBin

# Indices of the special bins in `reference_fractions` and `current_fractions`.
MISSING_BIN = -1
BELOW_RANGE_BIN = 0  # numeric columns only
ABOVE_RANGE_BIN = -2  # numeric columns only
OTHER_CATEGORIES_BIN = -3  # categorical columns only
UNSEEN_CATEGORIES_BIN = -2  # categorical columns only

MIN_ANOMALOUS_ROWS = 10
LARGE_ROW_FRACTION = 0.2
MAX_LOW_CARDINALITY = 50

EPSILON = 1e-12
EMPTY_BIN_PSEUDOCOUNT = 0.5
PSI_NOISE_MULTIPLIER = 4
MIN_REPORTED_BIN_FRACTION = 0.002
MEDIAN_DECILE_INDEX = 4
DATE_PART_COUNT = 4


def compute_psi(reference: np.ndarray, current: np.ndarray, row_counts: tuple[int, int]) -> float:
    """Return the population stability index (PSI), minus an allowance for sampling noise.

    `reference` and `current` are the bin fractions of two samples of sizes `row_counts`.
    """
    min_fraction = EMPTY_BIN_PSEUDOCOUNT / max(min(row_counts), 1)
    bin_count = np.count_nonzero(reference + current)
    reference = np.maximum(reference, min_fraction)
    current = np.maximum(current, min_fraction)
    psi = float((current - reference) @ np.log(current / reference))
    # Without drift, PSI is about chi-squared(bin_count - 1) times the sum of 1 / row_count.
    chi_squared_bound = bin_count - 1 + PSI_NOISE_MULTIPLIER * bin_count**0.5
    sampling_noise = chi_squared_bound * sum(1 / max(row_count, 1) for row_count in row_counts)
    return max(psi - sampling_noise, 0.0)


def condition_on_non_missing(fractions: np.ndarray) -> np.ndarray:
    """Convert bin `fractions` of all rows to fractions of the non-missing rows."""
    return fractions / max(1 - fractions[MISSING_BIN], EPSILON)


def _compute_smoothed_odds(fraction: float, row_count: int) -> float:
    return (fraction * row_count + 0.5) / ((1 - fraction) * row_count + 0.5)


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"


def format_range(bounds: Iterable[float]) -> str:
    """Format `bounds` as "low to high", or as one number if both round to the same text."""
    return " to ".join(dict.fromkeys(map(format_number, bounds)))


@dataclass
class ColumnHistogram:
    """The bins of one column. The last bin always holds the missing values.

    This base class has one other bin, so it compares date and text columns by their missing
    fraction alone.
    """

    column: Column
    training_profile: ColumnProfile
    training_row_count: int
    batch: Batch  # the new rows
    batch_field: str  # the name of the Batch array that holds the column
    feature_slice: slice  # the column's features in that array

    @property
    def feature_values(self) -> np.ndarray:
        """The column's model input, of shape [row_count, feature_count]."""
        return getattr(self.batch, self.batch_field)[:, self.feature_slice]

    @property
    def row_count(self) -> int:
        return self.batch.row_count

    @property
    def non_missing_training_count(self) -> int:
        return self.training_row_count - (self.training_profile.missing or 0)

    @property
    def has_high_cardinality(self) -> bool:
        return (self.training_profile.distinct or 0) > MAX_LOW_CARDINALITY

    @cached_property
    def bin_indices(self) -> np.ndarray:
        """The bin of each new row."""
        return self.batch.is_missing(self.batch_field, self.feature_slice).astype(int)

    def _get_value_bin_fractions(self) -> list[float]:
        """Return the fraction of the non-missing training values in each bin but the last."""
        return [1.0]

    def _get_value_bin_names(self) -> list[str]:
        return ["filled"]

    def _make_default_values(self, bin_indices: np.ndarray) -> np.ndarray:
        """Return feature values that fall in `bin_indices`, for bins with no new row to copy."""
        if self.batch_field == "words":
            return np.zeros((len(bin_indices), 1), np.int32)
        deciles = self.training_profile.deciles
        median = deciles[MEDIAN_DECILE_INDEX] if deciles else np.nan
        median_date = dates.compute_date_parts(median, self.column.offset)
        missing_date = [np.nan] * DATE_PART_COUNT
        return np.array([median_date, missing_date])[bin_indices]

    @cached_property
    def reference_fractions(self) -> np.ndarray:
        """The fraction of the training rows in each bin."""
        non_missing_fraction = self.non_missing_training_count / self.training_row_count
        fractions = [
            non_missing_fraction * fraction for fraction in self._get_value_bin_fractions()
        ]
        return np.array([*fractions, 1 - non_missing_fraction])

    @cached_property
    def current_fractions(self) -> np.ndarray:
        """The fraction of the new rows in each bin."""
        counts = np.bincount(self.bin_indices, minlength=len(self.reference_fractions))
        return counts / self.row_count

    @cached_property
    def psi(self) -> float:
        row_counts = (self.training_row_count, self.row_count)
        return compute_psi(self.reference_fractions, self.current_fractions, row_counts)

    def has_fraction_increased(
        self, reference: float, current: float, min_odds_ratio: float
    ) -> bool:
        """Return whether a fraction of the rows rose substantially from `reference` to `current`.

        The increase must be a large part of the largest possible one, and exceed sampling noise.
        """
        increase = current - reference
        current_odds = _compute_smoothed_odds(current, self.row_count)
        reference_odds = _compute_smoothed_odds(reference, self.training_row_count)
        return (
            increase > LARGE_ROW_FRACTION * (1 - reference)
            and increase * self.row_count >= MIN_ANOMALOUS_ROWS
            and current_odds > min_odds_ratio * reference_odds
        )

    def summarize_bins(self) -> list[DriftBin]:
        """Return the name and both fractions of each bin, omitting nearly empty bins."""
        names = [*self._get_value_bin_names(), "(missing)"]
        bins = zip(names, self.reference_fractions, self.current_fractions, strict=True)
        return [
            DriftBin(values=name, then=round(reference, 4), now=round(current, 4))
            for name, reference, current in bins
            if max(reference, current) >= MIN_REPORTED_BIN_FRACTION
        ]

    def resample_to_reference(self, row_count: int) -> np.ndarray:
        """Return the first `row_count` feature values, resampled to match `reference_fractions`.

        As few rows as possible move to another bin. Those that move keep their relative order,
        which approximately reverses a change of units.
        """
        rng = np.random.default_rng(0)
        values = self.feature_values[:row_count].copy()

        surplus = 1 - self.reference_fractions / np.maximum(self.current_fractions, EPSILON)
        move_probabilities = surplus[self.bin_indices[:row_count]]
        moved_rows = np.flatnonzero(rng.random(len(values)) < move_probabilities)
        moved_rows = moved_rows[np.argsort(values[moved_rows, 0], kind="stable")]

        deficit = np.maximum(self.reference_fractions - self.current_fractions, 0)
        cumulative_deficit = np.cumsum(deficit)
        quantile_levels = (np.arange(len(moved_rows)) + 0.5) / len(moved_rows)
        target_bins = np.searchsorted(cumulative_deficit, quantile_levels * cumulative_deficit[-1])

        values[moved_rows] = self._make_default_values(target_bins)
        for bin_index in np.unique(target_bins):
            donor_rows = np.flatnonzero(self.bin_indices == bin_index)
            if len(donor_rows):
                target_rows = moved_rows[target_bins == bin_index]
                values[target_rows] = self.feature_values[rng.choice(donor_rows, len(target_rows))]
        return values


class NumericHistogram(ColumnHistogram):
    """Bins: below the training range, the training bins, above the range, and missing."""

    @property
    def has_identifier_name(self) -> bool:
        return has_key_suffix(self.column.name)

    @cached_property
    def training_deciles(self) -> np.ndarray:
        """The 10th to 90th percentiles in the file's units; empty if the profile has none."""
        return np.array(self.training_profile.deciles or [])

    @cached_property
    def bin_edges(self) -> np.ndarray:
        """The training minimum and each training bin's upper edge, minus `column.offset`."""
        profile = self.training_profile
        minimum = -np.inf if profile.minimum is None else profile.minimum
        maximum = np.inf if profile.maximum is None else profile.maximum
        edges = np.array([minimum, *profile.edges, maximum])
        return (edges - self.column.offset).astype(np.float32)

    @cached_property
    def sorted_values(self) -> np.ndarray:
        """The non-missing new values in ascending order, in the file's units."""
        values = self.feature_values[~np.isnan(self.feature_values)]
        return np.sort(values).astype(float) + self.column.offset

    @cached_property
    def bin_indices(self) -> np.ndarray:
        values = self.feature_values[:, 0].copy()
        above_range_bin = len(self.bin_edges)
        missing_bin = above_range_bin + 1
        indices = (values >= self.bin_edges[0]) + self.bin_edges[1:].searchsorted(values)
        if self.training_profile.has_one_value_per_bin:
            # In a discrete column such as a 0/1 flag, 0.1 is as invalid as 2.
            is_unseen = ~np.isin(values, self.bin_edges) & (indices > BELOW_RANGE_BIN)
            indices[is_unseen] = above_range_bin
        return np.where(np.isnan(values), missing_bin, indices)

    def _get_value_bin_fractions(self) -> list[float]:
        return [0, *self.training_profile.shares, 0]

    def _get_value_bin_names(self) -> list[str]:
        edges = [edge + self.column.offset for edge in self.bin_edges.tolist()]
        below_range = f"below {format_number(edges[0])}"
        if self.training_profile.has_one_value_per_bin:
            return [below_range, *map(format_number, edges[1:]), "(other)"]
        above_range = f"above {format_number(edges[-1])}"
        return [below_range, *map(format_range, pairwise(edges)), above_range]

    def _make_default_values(self, bin_indices: np.ndarray) -> np.ndarray:
        return np.append(self.bin_edges, [np.inf, np.nan])[bin_indices, None]


class CategoricalHistogram(ColumnHistogram):
    """Bins: each top category, the rest of the vocabulary, out of vocabulary, and missing."""

    @property
    def top_category_counts(self) -> dict[str, int]:
        """The training row count of each category that has its own bin."""
        return self.training_profile.top or {}

    @cached_property
    def bin_indices(self) -> np.ndarray:
        codes = self.feature_values[:, 0]
        other_bin = len(self.top_category_counts)
        unseen_bin = other_bin + 1
        missing_bin = other_bin + 2
        is_unseen = (codes == UNSEEN_CODE) | (codes >= self.column.first_bucket_code)
        indices = np.where(is_unseen, unseen_bin, np.minimum(codes - FIRST_VALUE_CODE, other_bin))
        return np.where(codes == MISSING_CODE, missing_bin, indices)

    def _get_value_bin_fractions(self) -> list[float]:
        top_counts = self.top_category_counts.values()
        rare_count = self.training_profile.rare or 0
        other_count = self.non_missing_training_count - sum(top_counts) - rare_count
        total_count = max(self.non_missing_training_count, 1)
        return [count / total_count for count in (*top_counts, other_count, rare_count)]

    def _get_value_bin_names(self) -> list[str]:
        return [*self.top_category_counts, "(other)", "(rare or unseen)"]

    def _make_default_values(self, bin_indices: np.ndarray) -> np.ndarray:
        column = self.column
        other_bin = len(self.top_category_counts)
        unseen_bin = other_bin + 1
        missing_bin = other_bin + 2
        random_integers = np.random.default_rng(0).integers(2**31, size=len(bin_indices))

        first_other_code = FIRST_VALUE_CODE + other_bin
        other_code_count = max(column.first_bucket_code - first_other_code, 1)
        other_codes = first_other_code + random_integers % other_code_count
        unseen_codes = (
            column.first_bucket_code + random_integers % column.bucket_count
            if column.bucket_count
            else UNSEEN_CODE
        )
        codes = np.select(
            [bin_indices == other_bin, bin_indices == unseen_bin, bin_indices == missing_bin],
            [other_codes, unseen_codes, MISSING_CODE],
            default=FIRST_VALUE_CODE + bin_indices,
        )
        return codes[:, None]


HISTOGRAM_CLASS_BY_KIND = {"numeric": NumericHistogram, "categorical": CategoricalHistogram}


def build_histograms(schema: Schema, profile: Profile, batch: Batch) -> Iterator[ColumnHistogram]:
    """Yield a histogram of `batch` against the training `profile` for each feature column."""
    feature_slices = schema.feature_slices
    for column in schema.features:
        histogram_class = HISTOGRAM_CLASS_BY_KIND.get(column.kind, ColumnHistogram)
        batch_field, feature_slice = feature_slices[column.name]
        yield histogram_class(
            column, profile.columns[column.name], profile.rows, batch, batch_field, feature_slice
        )
