"""Compare a model with a baseline model on the same rows."""

import numpy as np

from tabular.metrics.accumulator import PredictionBatch, WeightedMean, compute_row_log_losses
from tabular.scores import BaselineSummary, Metrics


def _compute_row_accuracies(batch: PredictionBatch) -> np.ndarray:
    return (batch.predicted_labels == batch.labels).astype(float)


class PairedComparison:
    """Accumulates per-row differences, model minus baseline.

    Pairing removes the variance that comes from some rows being harder than others.
    """

    def __init__(self) -> None:
        self.row_count = 0  # with a weight above zero
        self.log_loss_difference = WeightedMean()
        self.accuracy_difference = WeightedMean()

    def add_batches(self, batch: PredictionBatch, baseline_batch: PredictionBatch) -> None:
        """Add the same rows as scored by each model, with that model's own class indices."""
        self.row_count += int(np.count_nonzero(batch.weights))
        losses = compute_row_log_losses(batch.probabilities, batch.labels)
        baseline_losses = compute_row_log_losses(
            baseline_batch.probabilities, baseline_batch.labels
        )
        self.log_loss_difference.add_values(losses - baseline_losses, batch.weights)
        accuracies = _compute_row_accuracies(batch)
        baseline_accuracies = _compute_row_accuracies(baseline_batch)
        self.accuracy_difference.add_values(accuracies - baseline_accuracies, batch.weights)

    def compute_summary(self, model_dir: str, baseline_metrics: Metrics) -> BaselineSummary:
        """Return the comparison with the baseline model stored in `model_dir`."""
        return BaselineSummary(
            model_dir=model_dir,
            metrics=baseline_metrics,
            compared_rows=self.row_count,
            log_loss_difference=self.log_loss_difference.value,
            accuracy_difference=self.accuracy_difference.value,
            intervals={
                "log_loss_difference": self.log_loss_difference.compute_confidence_interval(),
                "accuracy_difference": self.accuracy_difference.compute_confidence_interval(),
            },
        )
