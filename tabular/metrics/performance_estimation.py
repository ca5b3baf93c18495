"""Estimate metrics without labels, assuming that each row's class follows its probabilities.

This is confidence-based performance estimation. It is valid while the model stays calibrated.
"""

import numpy as np

from tabular.metrics.accumulator import PredictionBatch, WeightedMean, select_positive_class_index
from tabular.metrics.ranking import RankingAccumulator
from tabular.scores import Scores

# The name of each estimate, and of the metric that it estimates.
ESTIMATED_METRICS = {"expected_accuracy": "accuracy", "expected_auc": "auc"}
MAX_RANKED_SCORES = 8_000  # per class
MAX_RANKED_CLASSES = 30
MIN_AUC_ROWS = 20


class PerformanceEstimator:
    """The counterpart of MetricsAccumulator for unlabelled rows.

    `class_counts`, and `labels` in the resulting Scores, count the predicted classes.
    """

    def __init__(self, training_class_counts: dict[str, int], positive_class: str | None) -> None:
        self.classes = list(training_class_counts)
        positive_index = select_positive_class_index(training_class_counts, positive_class)
        ranked_classes = range(len(self.classes)) if positive_index is None else [positive_index]
        if len(ranked_classes) > MAX_RANKED_CLASSES:
            ranked_classes = []
        self.ranking_accumulators = {
            class_index: RankingAccumulator(MAX_RANKED_SCORES) for class_index in ranked_classes
        }
        self.class_counts = np.zeros(len(self.classes), np.int64)
        self.accuracy = WeightedMean()
        self.total_weight = 0.0

    def add_batch(self, batch: PredictionBatch) -> None:
        probabilities, predicted_labels, _, weights = batch
        self.class_counts += np.bincount(predicted_labels, minlength=len(self.classes))
        self.total_weight += float(weights.sum())
        row_indices = np.arange(len(predicted_labels))
        self.accuracy.add_values(probabilities[row_indices, predicted_labels], weights)
        for class_index, accumulator in self.ranking_accumulators.items():
            # Each probability is both the score and the soft label.
            class_probabilities = probabilities[:, class_index]
            accumulator.add_scores(class_probabilities, class_probabilities, weights)

    def compute_scores(self) -> Scores:
        return Scores(
            rows=int(self.class_counts.sum()),
            labels=dict(zip(self.classes, self.class_counts.tolist(), strict=True)),
            metrics={
                "expected_accuracy": self.accuracy.value if self.total_weight else None,
                "expected_auc": self._estimate_auc(),
            },
        )

    def _estimate_auc(self) -> float | None:
        if self.class_counts.sum() < MIN_AUC_ROWS:
            return None
        aucs = []
        for accumulator in self.ranking_accumulators.values():
            ranking = accumulator.compute_ranked_scores()
            if ranking.has_both_classes:
                aucs.append(ranking.compute_auc())
        return float(np.mean(aucs)) if aucs else None
