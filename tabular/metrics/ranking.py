"""ROC AUC, PR AUC and their curves, for one class against the rest."""

from typing import NamedTuple

import numpy as np

from tabular.scores import ClassCurves

MAX_CURVE_POINTS = 100

# RankingAccumulator compacts its buffer when it has too many scores or too many chunks.
MAX_BUFFER_LOAD_FACTOR = 1.25
CAPACITY_PER_CHUNK = 100
MIN_CHUNK_LIMIT = 5
# Each quantile of each side adds up to two bins, so merging leaves at most half of the capacity.
CAPACITY_PER_QUANTILE = 8


class ThresholdRates(NamedTuple):
    """Rates with each distinct score as the threshold, in descending order of score."""

    recall: np.ndarray
    false_positive_rate: np.ndarray
    precision: np.ndarray


class RankedScores(NamedTuple):
    """Distinct scores in descending order, with the positive and negative row weight of each."""

    scores: np.ndarray
    positive: np.ndarray
    negative: np.ndarray

    @property
    def has_both_classes(self) -> bool:
        return bool(self.positive.any() and self.negative.any())

    def _compute_placement_values(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the fractions of negatives below and of positives above each score.

        Ties count as half.
        """
        positive_fractions = self.positive / self.positive.sum()
        negative_fractions = self.negative / self.negative.sum()
        negatives_below = 1 - np.cumsum(negative_fractions) + negative_fractions / 2
        positives_above = np.cumsum(positive_fractions) - positive_fractions / 2
        return negatives_below, positives_above

    def compute_auc(self) -> float:
        negatives_below, _ = self._compute_placement_values()
        return float(np.average(negatives_below, weights=self.positive))

    def compute_auc_variance(self, positive_count: float, negative_count: float) -> float:
        """Return DeLong's variance estimate, given the effective sample size of each class."""
        auc = self.compute_auc()
        negatives_below, positives_above = self._compute_placement_values()
        positive_variance = np.average((negatives_below - auc) ** 2, weights=self.positive)
        negative_variance = np.average((positives_above - auc) ** 2, weights=self.negative)
        return float(
            positive_variance / max(positive_count - 1, 1)
            + negative_variance / max(negative_count - 1, 1)
        )

    def compute_rates(self) -> ThresholdRates:
        true_positives = np.cumsum(self.positive)
        false_positives = np.cumsum(self.negative)
        return ThresholdRates(
            recall=true_positives / true_positives[-1],
            false_positive_rate=false_positives / false_positives[-1],
            precision=true_positives / (true_positives + false_positives),
        )

    def compute_thresholds(self) -> np.ndarray:
        """Return the midpoint of each score and the next, so rounding changes no prediction."""
        next_scores = np.append(self.scores[1:], np.float32(0))
        midpoints = (self.scores + next_scores) / 2
        return np.where(midpoints > next_scores, midpoints, self.scores)

    def swap_classes(self) -> RankedScores:
        """Return the ranking for the other class of a binary problem."""
        return RankedScores(1 - self.scores[::-1], self.negative[::-1], self.positive[::-1])

    def compute_pr_auc(self) -> float:
        """Return average precision. Interpolating the curve would give an optimistic bias."""
        return float(np.average(self.compute_rates().precision, weights=self.positive))

    def compute_curves(self) -> ClassCurves:
        """Return up to MAX_CURVE_POINTS points, evenly spaced along the ROC curve."""
        recall, false_positive_rate, precision = self.compute_rates()
        path_lengths = recall + false_positive_rate  # L1 distance along the curve, from 0 to 2
        indices = np.searchsorted(path_lengths, np.linspace(0, 2, MAX_CURVE_POINTS))
        indices = np.unique(indices.clip(max=len(recall) - 1))
        roc_points = np.column_stack([false_positive_rate[indices], recall[indices]])
        pr_points = np.column_stack([recall[indices], precision[indices]])
        return {
            "roc": [[0.0, 0.0], *roc_points.round(4).tolist()],
            "pr": pr_points.round(4).tolist(),
            "thresholds": self.compute_thresholds()[indices].tolist(),
        }


class RankingAccumulator:
    """Accumulates scores for ranking metrics, exactly for up to `capacity` distinct scores.

    Beyond that, adjacent scores are merged into bins that each hold at most 8 / `capacity` of the
    positive weight and of the negative weight, so rare positives keep their own ranks.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._score_count = 0
        self._chunks = [RankedScores(*np.zeros((3, 0), np.float32))]  # not sorted until compacted

    def add_scores(self, scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> None:
        """Add one score per row. `is_positive` holds booleans, or probabilities as soft labels."""
        positive_weights = weights * is_positive
        self._chunks.append(
            RankedScores(scores.copy(), positive_weights, weights - positive_weights)
        )
        self._score_count += len(scores)
        if (
            self._score_count > MAX_BUFFER_LOAD_FACTOR * self.capacity
            or len(self._chunks) > self.capacity / CAPACITY_PER_CHUNK + MIN_CHUNK_LIMIT
        ):
            self._compact_chunks()

    def compute_ranked_scores(self) -> RankedScores:
        """Sort the scores, drop those of zero weight, and sum the weights of ties."""
        scores, positive, negative = map(np.concatenate, zip(*self._chunks, strict=True))
        order = np.argsort(-scores)
        order = order[(positive + negative)[order] > 0]
        scores = scores[order]
        tie_starts = np.flatnonzero(np.diff(scores, prepend=np.inf))
        return RankedScores(
            scores=scores[tie_starts],
            positive=np.add.reduceat(positive[order], tie_starts, dtype=float),
            negative=np.add.reduceat(negative[order], tie_starts, dtype=float),
        )

    def _compact_chunks(self) -> None:
        ranking = self.compute_ranked_scores()
        if len(ranking.scores) > self.capacity:
            ranking = self._merge_adjacent_scores(ranking)
        self._chunks = [ranking]
        self._score_count = len(ranking.scores)

    def _merge_adjacent_scores(self, ranking: RankedScores) -> RankedScores:
        """Bin `ranking` at the weighted quantiles of both classes. A bin keeps its middle score."""
        quantile_count = self.capacity // CAPACITY_PER_QUANTILE
        is_boundary = np.zeros(len(ranking.scores) + 1, bool)
        for weights in (ranking.positive, ranking.negative):
            quantiles_per_weight = quantile_count / max(weights.sum(), 1e-300)
            quantile_indices = np.floor(np.cumsum(weights) * quantiles_per_weight)
            crosses_quantile = np.diff(quantile_indices, prepend=0) > 0
            # A score with a large weight gets its own bin, so that later ties with it stay ties.
            is_boundary[:-1] |= crosses_quantile
            is_boundary[1:] |= crosses_quantile
        is_boundary[0] = True
        bin_starts = np.flatnonzero(is_boundary[:-1])
        bin_ends = np.append(bin_starts[1:], len(ranking.scores))
        return RankedScores(
            scores=ranking.scores[(bin_starts + bin_ends) // 2],
            positive=np.add.reduceat(ranking.positive, bin_starts),
            negative=np.add.reduceat(ranking.negative, bin_starts),
        )
