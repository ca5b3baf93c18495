"""Compute classification metrics from predictions that arrive in batches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tabular.metrics.ranking import RankedScores, RankingAccumulator
from tabular.scores import Curves, Intervals, Scores

Z_95 = 1.96  # the z-score of a two-sided 95% confidence interval
MIN_PROBABILITY = 1e-15
MAX_RANKED_SCORES = 2_000_000
MIN_RANKED_SCORES_PER_CLASS = 128
MAX_CURVE_CLASSES = 6
CALIBRATION_BIN_COUNT = 10
UNSEEN_CLASS_NAME = "(unseen)"  # pools the labels that were not in training
POSITIVE_CLASS_NAMES = {"yes", "y", "true", "t", "positive", "pos", "1"}
METRICS = (
    "accuracy",
    "baseline_accuracy",
    "balanced_accuracy",
    "log_loss",
    "baseline_log_loss",
    "auc",
    "pr_auc",
    "precision",
    "recall",
    "f1",
    "brier",
    "calibration_error",
)


def select_positive_class_index(
    class_counts: dict[str, int], positive_class: str | None = None
) -> int | None:
    """Return the index of the positive class, or None unless there are exactly two classes.

    In order of priority, it is `positive_class`, the larger of two numeric classes (which are
    sorted), a class in POSITIVE_CLASS_NAMES, or the minority class.
    """
    names = list(class_counts)
    if len(names) != 2:
        return None
    if positive_class is not None:
        return names.index(positive_class)
    if all(name.lstrip("-+").replace(".", "").isdigit() for name in names):
        return 1
    for index in (1, 0):
        if names[index].casefold() in POSITIVE_CLASS_NAMES:
            return index
    first_count, second_count = class_counts.values()
    return 1 if second_count <= first_count else 0


def compute_entropy(class_fractions: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the entropy in nats along the last axis: the log loss of the class-prior baseline."""
    fractions = np.asarray(class_fractions, float)
    entropy = -(fractions * np.log(fractions.clip(MIN_PROBABILITY))).sum(-1)
    return entropy + 0.0  # converts -0.0 to 0.0


def _get_true_class_probabilities(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the probability of each row's label, which is 0 for a negative (unseen) label."""
    return np.where(labels < 0, 0, probabilities[np.arange(len(labels)), labels])


def compute_row_log_losses(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    true_class_probabilities = _get_true_class_probabilities(probabilities, labels).astype(float)
    return -np.log(true_class_probabilities.clip(MIN_PROBABILITY))


def _compute_row_brier_scores(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each row's Brier score. With two classes, only one class's error is counted."""
    true_class_probabilities = _get_true_class_probabilities(probabilities, labels)
    squared_errors = (probabilities.astype(float) ** 2).sum(1) - 2.0 * true_class_probabilities + 1
    is_binary = probabilities.shape[1] == 2
    return squared_errors / 2 if is_binary else squared_errors


def get_confidence_scores(probabilities: np.ndarray, positive_index: int | None) -> np.ndarray:
    """Return each row's positive class probability, or its highest if `positive_index` is None."""
    return probabilities.max(1) if positive_index is None else probabilities[:, positive_index]


class PredictionBatch(NamedTuple):
    probabilities: np.ndarray  # [row_count, class_count]
    predicted_labels: np.ndarray  # class indices, [row_count]
    labels: np.ndarray  # class indices, [row_count]; negative for a label that was not in training
    weights: np.ndarray  # [row_count]

    def take(self, indexer: np.ndarray) -> PredictionBatch:
        return PredictionBatch(*(array[indexer] for array in self))


class WeightedMean:
    """A streaming weighted mean with a confidence interval."""

    def __init__(self) -> None:
        self._sums = np.zeros(5)  # of w, w*x, w*w, w*w*x and w*w*x*x, for weights w and values x

    def add_values(self, values: np.ndarray, weights: np.ndarray) -> None:
        weights = weights.astype(float)
        weighted_values = weights * values
        self._sums += [
            weights.sum(),
            weighted_values.sum(),
            (weights * weights).sum(),
            (weighted_values * weights).sum(),
            (weighted_values * weighted_values).sum(),
        ]

    @property
    def value(self) -> float:
        sum_w, sum_wx, *_ = self._sums
        return float(sum_wx / sum_w)

    def compute_confidence_interval(self) -> list[float]:
        """Return the bounds of the 95% interval, by the normal approximation."""
        sum_w, _, sum_ww, sum_wwx, sum_wwxx = self._sums
        mean = self.value
        squared_residual_sum = sum_wwxx - 2 * mean * sum_wwx + mean**2 * sum_ww
        standard_error = np.sqrt(max(squared_residual_sum, 0)) / sum_w
        return [float(mean - Z_95 * standard_error), float(mean + Z_95 * standard_error)]


def compute_wilson_interval(fraction: float, row_count: float) -> list[float]:
    """Return the 95% Wilson score interval of a `fraction` observed in `row_count` rows."""
    denominator = 1 + Z_95**2 / row_count
    center = (fraction + Z_95**2 / (2 * row_count)) / denominator
    variance = fraction * (1 - fraction) / row_count + Z_95**2 / (4 * row_count**2)
    half_width = Z_95 * np.sqrt(variance) / denominator
    return [float(max(center - half_width, 0)), float(min(center + half_width, 1))]


def _divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    result = np.full(len(numerator), np.nan)
    return np.divide(numerator, denominator, out=result, where=denominator > 0)


def _convert_nan_to_none(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def _compute_mean_or_nan(values: list[float]) -> float:
    return float(np.mean(values)) if values else np.nan


class _CalibrationHistogram:
    """Weighted sums of confidence and of observed outcomes, in equal-width confidence bins."""

    def __init__(self) -> None:
        self.weight_sums = np.zeros(CALIBRATION_BIN_COUNT)
        self.confidence_sums = np.zeros(CALIBRATION_BIN_COUNT)
        self.outcome_sums = np.zeros(CALIBRATION_BIN_COUNT)

    def add_rows(self, confidences: np.ndarray, outcomes: np.ndarray, weights: np.ndarray) -> None:
        """Add rows. `outcomes` is True where the class that a confidence refers to is the label."""
        bin_count = CALIBRATION_BIN_COUNT
        bin_indices = np.minimum(confidences * bin_count, bin_count - 1).astype(int)
        self.weight_sums += np.bincount(bin_indices, weights, bin_count)
        self.confidence_sums += np.bincount(bin_indices, weights * confidences, bin_count)
        self.outcome_sums += np.bincount(bin_indices, weights * outcomes, bin_count)

    def compute_error(self, total_weight: float) -> float:
        """Return the expected calibration error."""
        return np.abs(self.confidence_sums - self.outcome_sums).sum() / total_weight

    def compute_curve(self) -> list[list[float]]:
        """Return [mean confidence, observed frequency] for each non-empty bin."""
        is_used = self.weight_sums > 0
        sums = np.column_stack([self.confidence_sums, self.outcome_sums])
        return (sums[is_used] / self.weight_sums[is_used, None]).round(4).tolist()


class MetricsAccumulator:
    """Accumulates the weighted metrics in METRICS.

    With two classes, AUC, precision, recall and F1 refer to the positive class. With more, they
    are macro averages. `capacity` limits the number of distinct scores kept for ranking metrics.
    Labels that were not in training form a last class, UNSEEN_CLASS_NAME, that is never predicted.
    """

    def __init__(
        self,
        training_class_counts: dict[str, int],
        positive_class: str | None = None,
        capacity: int = MAX_RANKED_SCORES,
    ) -> None:
        self.classes = list(training_class_counts)
        self.positive_index = select_positive_class_index(training_class_counts, positive_class)
        class_count = len(self.classes)
        ranked_classes = (
            range(class_count) if self.positive_index is None else [self.positive_index]
        )
        class_capacity = max(capacity // len(ranked_classes), MIN_RANKED_SCORES_PER_CLASS)
        self.ranking_accumulators = {
            class_index: RankingAccumulator(class_capacity) for class_index in ranked_classes
        }
        self.confusion_matrix = np.zeros((class_count, class_count))  # weights, [actual, predicted]
        self.class_counts = np.zeros(class_count, np.int64)
        self.squared_weight_sums = np.zeros(class_count)
        self.log_loss = WeightedMean()
        self.brier_score = WeightedMean()
        self._calibration = _CalibrationHistogram()

    def add_batch(self, batch: PredictionBatch) -> None:
        probabilities, predicted_labels, labels, weights = batch
        self.log_loss.add_values(compute_row_log_losses(probabilities, labels), weights)
        self.brier_score.add_values(_compute_row_brier_scores(probabilities, labels), weights)
        if labels.min(initial=0) < 0:
            if len(self.classes) == probabilities.shape[1]:
                self._append_unseen_class()
            labels = np.where(labels < 0, probabilities.shape[1], labels)
        class_count = len(self.classes)
        np.add.at(self.confusion_matrix, (labels, predicted_labels), weights.astype(float))
        self.class_counts += np.bincount(labels, minlength=class_count)
        self.squared_weight_sums += np.bincount(labels, weights.astype(float) ** 2, class_count)
        for class_index, accumulator in self.ranking_accumulators.items():
            accumulator.add_scores(probabilities[:, class_index], labels == class_index, weights)
        confidences = get_confidence_scores(probabilities, self.positive_index)
        if self.positive_index is None:
            outcomes = labels == probabilities.argmax(1)
        else:
            outcomes = labels == self.positive_index
        self._calibration.add_rows(confidences, outcomes, weights)

    def _append_unseen_class(self) -> None:
        self.classes.append(UNSEEN_CLASS_NAME)
        self.confusion_matrix = np.pad(self.confusion_matrix, (0, 1))
        self.class_counts = np.pad(self.class_counts, (0, 1))
        self.squared_weight_sums = np.pad(self.squared_weight_sums, (0, 1))

    def compute_positive_ranking(self) -> RankedScores | None:
        """Return the ranking of a binary model, or None unless the rows have both classes."""
        if self.positive_index is None:
            return None
        return self._compute_rankings().get(self.positive_index)

    def compute_scores(self) -> Scores:
        """Return all metrics. A metric that is undefined for the rows added is None."""
        class_counts = dict(zip(self.classes, self.class_counts.tolist(), strict=True))
        row_count = int(self.class_counts.sum())
        if not self._class_weights.sum():
            return Scores(rows=row_count, labels=class_counts, metrics=dict.fromkeys(METRICS))

        rankings = self._compute_rankings()
        aucs = {class_index: ranking.compute_auc() for class_index, ranking in rankings.items()}
        class_metrics = self._compute_class_metrics()
        metrics = self._compute_overall_metrics(class_metrics, rankings, aucs)
        positive_class = None if self.positive_index is None else self.classes[self.positive_index]
        is_integral = np.array_equal(self.confusion_matrix, self.confusion_matrix.round())
        return Scores(
            rows=row_count,
            labels=class_counts,
            metrics={name: _convert_nan_to_none(metrics[name]) for name in METRICS},
            intervals=self._compute_intervals(metrics, rankings),
            positive_class=positive_class,
            per_class=self._summarize_classes(class_metrics, aucs),
            confusion_matrix=self.confusion_matrix.astype(int if is_integral else float).tolist(),
            curves=self._compute_curves(rankings),
        )

    @property
    def _class_weights(self) -> np.ndarray:
        """The total row weight of each actual class."""
        return self.confusion_matrix.sum(1)

    def _compute_rankings(self) -> dict[int, RankedScores]:
        """Return the ranking of each class that has both positive and negative rows."""
        rankings = {}
        for class_index, accumulator in self.ranking_accumulators.items():
            ranking = accumulator.compute_ranked_scores()
            if ranking.has_both_classes:
                rankings[class_index] = ranking
        return rankings

    def _compute_class_metrics(self) -> dict[str, np.ndarray]:
        """Return precision, recall and F1, each of shape [class_count] and NaN where undefined."""
        true_positives = np.diag(self.confusion_matrix)
        actual_weights = self._class_weights
        predicted_weights = self.confusion_matrix.sum(0)
        return {
            "precision": _divide_or_nan(true_positives, predicted_weights),
            "recall": _divide_or_nan(true_positives, actual_weights),
            "f1": _divide_or_nan(2 * true_positives, actual_weights + predicted_weights),
        }

    def _compute_overall_metrics(
        self,
        class_metrics: dict[str, np.ndarray],
        rankings: dict[int, RankedScores],
        aucs: dict[int, float],
    ) -> dict[str, float]:
        class_weights = self._class_weights
        total_weight = class_weights.sum()
        pr_aucs = [ranking.compute_pr_auc() for ranking in rankings.values()]
        metrics = {
            "accuracy": np.diag(self.confusion_matrix).sum() / total_weight,
            "baseline_accuracy": class_weights.max() / total_weight,
            "balanced_accuracy": np.nanmean(class_metrics["recall"]),
            "log_loss": self.log_loss.value,
            "baseline_log_loss": float(compute_entropy(class_weights / total_weight)),
            "auc": _compute_mean_or_nan(list(aucs.values())),
            "pr_auc": _compute_mean_or_nan(pr_aucs),
            "brier": self.brier_score.value,
            "calibration_error": self._calibration.compute_error(total_weight),
        }
        is_actual_or_predicted = class_weights + self.confusion_matrix.sum(0) > 0
        for name, values in class_metrics.items():
            if self.positive_index is None:
                metrics[name] = np.nan_to_num(values[is_actual_or_predicted]).mean()
            else:
                metrics[name] = values[self.positive_index]
        return metrics

    def _compute_intervals(
        self, metrics: dict[str, float], rankings: dict[int, RankedScores]
    ) -> Intervals:
        effective_row_count = self._class_weights.sum() ** 2 / self.squared_weight_sums.sum()
        intervals = {
            "accuracy": compute_wilson_interval(metrics["accuracy"], effective_row_count),
            "log_loss": [max(bound, 0.0) for bound in self.log_loss.compute_confidence_interval()],
        }
        if rankings:
            standard_errors = [
                ranking.compute_auc_variance(*self._compute_effective_counts(class_index)) ** 0.5
                for class_index, ranking in rankings.items()
            ]
            # The mean of the per-class standard errors bounds the standard error of the mean AUC.
            margins = Z_95 * np.mean(standard_errors) * np.array([-1, 1])
            intervals["auc"] = (metrics["auc"] + margins).clip(0, 1).tolist()
        return intervals

    def _compute_effective_counts(self, class_index: int) -> tuple[float, float]:
        """Return Kish's effective sample size of class `class_index`, and of the other classes."""
        weights = self._class_weights
        squared_weights = self.squared_weight_sums
        positive_count = weights[class_index] ** 2 / squared_weights[class_index]
        negative_weight = np.delete(weights, class_index).sum()
        negative_count = negative_weight**2 / np.delete(squared_weights, class_index).sum()
        return positive_count, negative_count

    def _summarize_classes(
        self, class_metrics: dict[str, np.ndarray], aucs: dict[int, float]
    ) -> dict[str, dict[str, int | float | None]]:
        summaries = {}
        for class_index, class_name in enumerate(self.classes):
            summary: dict[str, int | float | None] = {"rows": int(self.class_counts[class_index])}
            for metric, values in class_metrics.items():
                summary[metric] = _convert_nan_to_none(values[class_index])
            # Two classes have the same AUC, so only the positive one is ranked.
            ranked_index = class_index if self.positive_index is None else self.positive_index
            summary["auc"] = None if class_name == UNSEEN_CLASS_NAME else aucs.get(ranked_index)
            summaries[class_name] = summary
        return summaries

    def _compute_curves(self, rankings: dict[int, RankedScores]) -> Curves:
        """Return the calibration curve, and the ROC and PR curves of the largest classes."""
        class_weights = self._class_weights
        indices_by_size = sorted(rankings, key=lambda class_index: -class_weights[class_index])
        return Curves(
            by_class={
                self.classes[class_index]: rankings[class_index].compute_curves()
                for class_index in sorted(indices_by_size[:MAX_CURVE_CLASSES])
            },
            calibration=self._calibration.compute_curve(),
        )
