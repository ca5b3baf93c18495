"""Find a few columns that reveal a class which the other columns cannot predict nearly as well.

Data that is separable in many ways has no leak: it stays separable without those columns.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np

from tabular.data.probe.differences import iter_differences
from tabular.data.probe.features import (
    Feature,
    compute_class_aucs,
    count_classes_by_bin,
    discretize_feature,
    exclude_columns,
    list_features,
)
from tabular.data.probe.model import Probe, draw_uniform, sample_blocks
from tabular.data.probe.optimism import has_both_classes
from tabular.data.scan.describe import DatasetProfile
from tabular.schema import MISSING_CODE
from tabular.util.parallel import map_in_parallel

# Limits on time.
MAX_SCREENED_CLASSES = 50
MAX_SCREENED_CELLS = 2_000_000
MAX_PROBED_CLASSES = 3
MAX_IMPLICATION_TESTS = 3_000  # pairs of a feature and a set of classes
MAX_PROBE_ROWS = 3_000
MAX_SET_SIZE = 3

# A value implies a class if it is this much more frequent in it, and is rarely found elsewhere.
MIN_LIKELIHOOD_RATIO = 100
MIN_PRECISION = 0.95
MAX_DISCRETE_VALUES = 20
MIN_COVERAGE = 0.5  # of the class, by all the values that imply it

# Balanced error rates.
MAX_LEAK_ERROR = 0.03
MIN_REMAINING_ERROR = 0.05
MIN_ERROR_RATIO = 4
MIN_EQUIVALENT_AUC = 0.98  # a column this predictive by itself is part of the same leak

type Mechanism = Literal["threshold", "category", "missingness"]


class Leak(NamedTuple):
    """Features that tell `class_indices` from the other classes."""

    mechanisms: dict[tuple[str, ...], Mechanism]  # by the columns of each feature
    class_indices: tuple[int, ...]
    coverage: float  # the fraction of those classes' rows that the features reveal
    error: float  # the balanced error rate on those rows against the other classes
    remaining_error: float  # the same, for a probe on all the other columns

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(chain(*self.mechanisms)))

    @property
    def suspects(self) -> list[str]:
        """The columns to remove. To break a difference, its first column is enough."""
        return list(dict.fromkeys(columns[0] for columns in self.mechanisms))


class _ScreenedFeature(NamedTuple):
    feature: Feature
    bins: np.ndarray
    counts: np.ndarray  # shape [bin_count, class_count]
    aucs: np.ndarray  # for each class


def _implies_target(
    hit_counts: np.ndarray, false_counts: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Return which conditions imply the target, given their row counts inside and outside it."""
    false_rates = (false_counts + 0.5) / np.count_nonzero(~targets)
    is_precise = hit_counts >= MIN_PRECISION * (hit_counts + false_counts)
    return is_precise & (hit_counts / targets.sum() >= MIN_LIKELIHOOD_RATIO * false_rates)


def _find_implying_bins(
    screened: _ScreenedFeature, classes: Sequence[int], targets: np.ndarray
) -> tuple[np.ndarray, Mechanism]:
    """Return a mask of the bins that imply one of `classes`.

    The conditions tried are: any but the most frequent value, which covers a column that is
    filled or nonzero only for them; missing or not; and each value of a discrete column.
    """
    totals = screened.counts.sum(1)
    hit_counts = screened.counts[:, classes].sum(1)
    bins = np.arange(len(totals))
    default_bin = (totals - hit_counts).argmax()
    conditions = np.array([bins == MISSING_CODE, bins != MISSING_CODE, bins != default_bin])
    if (totals - hit_counts)[default_bin] < MIN_PRECISION * np.count_nonzero(~targets):
        conditions = conditions[:2]
    if np.count_nonzero(totals) <= MAX_DISCRETE_VALUES:
        conditions = np.vstack([conditions, bins == np.flatnonzero(totals)[:, None]])
    is_implying = _implies_target(
        conditions @ hit_counts, conditions @ (totals - hit_counts), targets
    )
    mechanism = "missingness" if is_implying[:2].any() else _get_mechanism(screened.feature)
    return conditions[is_implying].any(0), mechanism


def _get_mechanism(feature: Feature) -> Mechanism:
    return "threshold" if feature.is_numeric else "category"


def _compute_balanced_error(scores: np.ndarray, targets: np.ndarray) -> float:
    """Return the lowest mean of the false negative and false positive rates over thresholds."""
    thresholds = np.unique(scores)
    miss_rates = np.searchsorted(np.sort(scores[targets]), thresholds) / targets.sum()
    rejection_rates = np.searchsorted(np.sort(scores[~targets]), thresholds) / (~targets).sum()
    return float((miss_rates + 1 - rejection_rates).min() / 2)


def _measure_error(probe: Probe) -> tuple[float, np.ndarray]:
    """Return the cross-validated balanced error of `probe`, and the gain of each feature."""
    folds = np.argsort(np.argsort(probe.targets, kind="stable")) % 2
    logits, gains = probe.cross_predict(folds == 0)
    return _compute_balanced_error(logits, probe.targets), gains


class _LeakFinder:
    def __init__(self, dataset: DatasetProfile) -> None:
        features = list_features(dataset.schema, dataset.sample)
        features += iter_differences(dataset, features)
        labels = dataset.sample.labels
        row_limit = max(MAX_SCREENED_CELLS // len(features), MAX_PROBE_ROWS)
        # Rare classes keep their rows. The order is random, since the file's may follow the label.
        priorities = draw_uniform(np.arange(len(labels)))
        indices = np.argsort(priorities * np.bincount(labels)[labels])[:row_limit]
        indices = indices[np.argsort(draw_uniform(np.arange(len(indices))))]
        self.class_indices = np.argsort(-np.bincount(labels), kind="stable")[:MAX_SCREENED_CLASSES]
        codes = np.full(labels.max() + 1, len(self.class_indices))  # the rarest share one code
        codes[self.class_indices] = np.arange(len(self.class_indices))
        self.labels = codes[labels[indices]]
        self.column_count = len(dataset.schema.features)
        self.screened = [self._screen_feature(feature.take(indices)) for feature in features]

    def _screen_feature(self, feature: Feature) -> _ScreenedFeature:
        bins = discretize_feature(feature)
        class_count = len(self.class_indices) + 1
        counts = count_classes_by_bin(bins, self.labels, class_count)
        aucs = compute_class_aucs(bins, self.labels, class_count)
        return _ScreenedFeature(feature, bins.astype(np.int16), counts, aucs)

    def rank_classes(self) -> list[tuple[int, ...]]:
        """Return each class as a set of one, those that a single feature predicts best first."""
        best_aucs = np.max([screened.aucs[:-1] for screened in self.screened], 0)
        return [(int(code),) for code in np.argsort(-best_aucs, kind="stable")]

    def iter_filled_class_sets(self) -> Iterator[tuple[int, ...]]:
        """Yield each proper subset of the classes for which a column is mostly filled."""
        for screened in self.screened:
            counts = screened.counts[:, :-1]
            is_filled = counts[MISSING_CODE] < MIN_COVERAGE * counts.sum(0)
            if is_filled.any() and not is_filled.all():
                yield tuple(np.flatnonzero(is_filled).tolist())

    def _make_probe(
        self, features: Sequence[Feature], targets: np.ndarray, is_used: np.ndarray
    ) -> Probe:
        indices = np.flatnonzero(is_used)
        indices = indices[sample_blocks(indices, targets[indices], MAX_PROBE_ROWS)]
        return Probe(features, targets).take(indices).select_features()

    def find_implication_leak(self, classes: tuple[int, ...]) -> Leak | None:
        """Find values, or missingness, that each imply `classes` and together cover most rows."""
        targets = np.isin(self.labels, classes)
        if not has_both_classes(targets):
            return None
        mechanisms = {}
        is_revealed = np.zeros(len(targets), bool)
        for screened in self.screened:
            is_implying, mechanism = _find_implying_bins(screened, classes, targets)
            if is_implying.any() and not any(
                (name,) in mechanisms for name in screened.feature.columns
            ):
                mechanisms[screened.feature.columns] = mechanism
                is_revealed |= is_implying[screened.bins]
        coverage = float(is_revealed[targets].mean())
        if coverage < MIN_COVERAGE:
            return None
        error = float(is_revealed[~targets].mean() / 2)
        return self._confirm_leak(Leak(mechanisms, classes, coverage, error, 0), is_revealed)

    def find_separation_leak(self, classes: tuple[int, ...]) -> Leak | None:
        """Find the smallest set of features with which the probe separates `classes`."""
        targets = np.isin(self.labels, classes)
        if not has_both_classes(targets):
            return None
        features = [screened.feature for screened in self.screened]
        probe = self._make_probe(features, targets, np.ones(len(targets), bool))
        error, gains = _measure_error(probe)
        if error > MAX_LEAK_ERROR:
            return None
        # Any rule uses a few columns if there are only a few.
        max_size = max(min(MAX_SET_SIZE, self.column_count // 2), 1)
        ranked = [probe.features[index] for index in np.argsort(-gains, kind="stable")]
        # With few rows, an error near zero may be chance.
        margin = 1 / min(targets.sum(), np.count_nonzero(~targets))
        for size in range(1, max_size + 1):
            error, _ = _measure_error(Probe(ranked[:size], probe.targets))
            if error + margin <= MAX_LEAK_ERROR:
                mechanisms = {feature.columns: _get_mechanism(feature) for feature in ranked[:size]}
                return self._confirm_leak(Leak(mechanisms, classes, 1, error, 0), targets)
        return None

    def _confirm_leak(self, leak: Leak, is_revealed: np.ndarray) -> Leak | None:
        """Return `leak` completed, unless the other columns also identify the revealed rows."""
        for screened in self.screened:
            columns = screened.feature.columns
            is_equivalent = screened.aucs[list(leak.class_indices)].min() >= MIN_EQUIVALENT_AUC
            if is_equivalent and set(columns).isdisjoint(leak.columns):
                leak.mechanisms[columns] = _get_mechanism(screened.feature)
        targets = np.isin(self.labels, leak.class_indices)
        features = exclude_columns([screened.feature for screened in self.screened], leak.suspects)
        remaining_error, _ = _measure_error(
            self._make_probe(features, targets, is_revealed | ~targets)
        )
        is_label_copy = leak.error == 0 and leak.coverage == 1 and len(self.class_indices) == 2
        if remaining_error < max(MIN_REMAINING_ERROR, MIN_ERROR_RATIO * leak.error) and not (
            is_label_copy and len(leak.mechanisms) == 1
        ):
            return None
        class_indices = tuple(self.class_indices[list(leak.class_indices)].tolist())
        return leak._replace(class_indices=class_indices, remaining_error=remaining_error)


def find_leaks(dataset: DatasetProfile) -> list[Leak] | None:
    """Return the leaks in `dataset.sample`, or None if it has too few rows of a second class."""
    labels = dataset.sample.labels
    if not (dataset.statistics.is_complete and dataset.schema.features):
        return None
    if not has_both_classes(labels == np.bincount(labels).argmax()):
        return None
    finder = _LeakFinder(dataset)
    if len(finder.class_indices) == 2:
        separable_sets: list[tuple[int, ...]] = [(1,)]  # the rarer class
        implied_sets = [*separable_sets, (0,)]
    else:
        classes = finder.rank_classes()
        separable_sets = classes[:MAX_PROBED_CLASSES]
        limit = max(MAX_IMPLICATION_TESTS // len(finder.screened), MAX_PROBED_CLASSES)
        filled_sets = list(dict.fromkeys(finder.iter_filled_class_sets()))
        implied_sets = list(dict.fromkeys(filled_sets[:limit] + classes[:limit]))
    leaks: list[Leak] = []
    for leak in chain(
        map_in_parallel(finder.find_implication_leak, implied_sets),
        map_in_parallel(finder.find_separation_leak, separable_sets),
    ):
        reported = {name for reported_leak in leaks for name in reported_leak.columns}
        if leak and reported.isdisjoint(leak.suspects):
            leaks.append(leak)
    return leaks
