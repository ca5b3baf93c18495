"""The probe's inputs, and a univariate score to select among them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tabular.data.values.encode import Batch
from tabular.schema import FIRST_VALUE_CODE, MISSING_CODE, Schema

MAX_WORDS = 32  # of a text cell
BIN_COUNT = 32
MAX_CATEGORY_BINS = 256
QUANTILE_SAMPLE_ROWS = 2_000


class Feature(NamedTuple):
    """One input of the probe."""

    columns: tuple[str, ...]  # the columns that it is computed from
    # float32 numbers of shape [row_count], or integer codes of shape [row_count, slot_count].
    values: np.ndarray

    @property
    def is_numeric(self) -> bool:
        return self.values.ndim == 1

    def take(self, indexer: np.ndarray | slice) -> Feature:
        return self._replace(values=self.values[indexer])


def list_features(schema: Schema, rows: Batch) -> list[Feature]:
    """Return views of `rows`: one feature for each numeric slot, category and text column."""
    features = [
        Feature((name,), values)
        for (name, _), values in zip(schema.numeric_slots, rows.numeric.T, strict=True)
    ]
    for name, (field, slots) in schema.feature_slices.items():
        if field != "numeric":
            features.append(Feature((name,), getattr(rows, field)[:, slots][:, :MAX_WORDS]))
    return features


def exclude_columns(features: Sequence[Feature], names: Sequence[str]) -> list[Feature]:
    """Return the `features` that are computed from none of the columns in `names`."""
    excluded = set(names)
    return [feature for feature in features if excluded.isdisjoint(feature.columns)]


def discretize_feature(feature: Feature) -> np.ndarray:
    """Return each row's bin: a frequent category, or a quantile range of a number.

    A missing number gets MISSING_CODE, like a missing category.
    """
    values = feature.values
    if not feature.is_numeric:
        return values[:, 0].clip(max=MAX_CATEGORY_BINS)  # codes are in order of frequency
    is_missing = np.isnan(values)
    present = values[~is_missing]
    present = np.sort(present[:: len(present) // QUANTILE_SAMPLE_ROWS + 1])
    edges = np.unique(present)
    if len(edges) > BIN_COUNT:
        edges = np.unique(present[np.arange(BIN_COUNT) * len(present) // BIN_COUNT])
    # Each edge has a bin of its own, because a frequent value is often a sentinel.
    bins = np.searchsorted(np.ravel([edges, np.nextafter(edges, np.inf)], "F"), values, "right")
    return np.where(is_missing, MISSING_CODE, FIRST_VALUE_CODE + bins)


def count_classes_by_bin(bins: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return row counts of shape [bin_count, class_count]."""
    size = (max(int(bins.max()), MISSING_CODE) + 1) * class_count
    return np.bincount(bins * class_count + labels, minlength=size).reshape(-1, class_count)


def compute_class_aucs(bins: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return how well `bins` separate each class from the rest, as an AUC.

    The bins are ranked on the even rows and scored on the odd rows, so that many bins give no
    advantage.
    """
    halves = np.arange(len(bins)) % 2
    counts = count_classes_by_bin(bins, labels + class_count * halves, 2 * class_count)
    ranking_counts, counts = np.hsplit(counts, 2)
    priors = ranking_counts.sum(0) / ranking_counts.sum()
    order = np.argsort((ranking_counts + priors) / (ranking_counts.sum(1, keepdims=True) + 1), 0)
    positives = np.take_along_axis(counts, order, 0)
    negatives = counts.sum(1)[order] - positives
    wins = (positives * (negatives.cumsum(0) - negatives / 2)).sum(0)
    return wins / (positives.sum(0) * negatives.sum(0)).clip(1)
