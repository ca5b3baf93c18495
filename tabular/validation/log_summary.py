"""Convert the losses in an external run's log to a per-row scale, and find its baseline."""

import math
from dataclasses import dataclass

import numpy as np

from tabular.data.files.logs import TrainingLog
from tabular.metrics.accumulator import compute_entropy
from tabular.validation.model_quality import is_better_than_baseline

DEFAULT_BASELINE_LOSS = math.log(2)  # of two balanced classes
MAX_INITIAL_STEP = 1  # a loss up to this step is that of the untrained model
MAX_INITIAL_LOSS_RATIO = 2  # of the baseline loss; a larger initial loss suggests a sum
MAX_INITIAL_MEAN_LOSS = 10  # a larger initial loss is a sum, even without an evaluation to compare
MAX_UNSCALED_BATCH_SIZE = 1.5  # below this estimate, the logged losses are already means

MIN_ERROR_REDUCTION = 0.1  # of the baseline's error rate
MIN_AUC = 0.56
MIN_ACCURACY_WITHOUT_BASELINE = 0.9
DEFAULT_MULTICLASS_BASELINE_LOSS = 1

SUMMARY_METRIC_NAMES = ("accuracy", "accuracy_baseline", "auc", "average_loss")


@dataclass(frozen=True)
class LogSummary:
    """The finite training losses and the last evaluation of a TrainingLog."""

    losses: np.ndarray  # divided by the estimated batch size
    steps: np.ndarray  # of `losses`
    baseline_loss: float  # of the class-prior baseline
    evaluation: dict[str, float]
    is_better_than_baseline: bool | None  # None if no evaluation can show it
    is_per_row: bool  # False if only an upper bound on the batch size is known

    def format_evaluation(self) -> str:
        metrics = [
            f"{name} {self.evaluation[name]:.3f}"
            for name in SUMMARY_METRIC_NAMES
            if name in self.evaluation
        ]
        return f"The last evaluation gave {', '.join(metrics)}." if metrics else ""


def _compute_baseline_loss(evaluation: dict[str, float]) -> float:
    positive_rate = evaluation.get("label/mean")
    if positive_rate and positive_rate < 1:
        return float(compute_entropy([positive_rate, 1 - positive_rate]))
    return DEFAULT_BASELINE_LOSS


def _get_initial_loss(steps: np.ndarray, losses: np.ndarray) -> float | None:
    return losses[0] if len(losses) > 0 and steps[0] <= MAX_INITIAL_STEP else None


def _estimate_batch_size(
    initial_loss: float | None, baseline_loss: float, evaluation: dict[str, float]
) -> tuple[float, bool]:
    """Return the divisor that makes the logged losses per-row, and whether it is reliable.

    A TensorFlow 1 loss is summed over a batch, whose size is not logged. There are two upper
    bounds: an untrained model is no better than the baseline, and the evaluation's batch may be
    larger than that of training.
    """
    average_loss = evaluation.get("average_loss")
    upper_bounds = []
    is_initial_loss_high = False
    if initial_loss is not None and initial_loss > MAX_INITIAL_LOSS_RATIO * baseline_loss:
        is_initial_loss_high = True
        if average_loss or initial_loss > MAX_INITIAL_MEAN_LOSS:
            upper_bounds.append(initial_loss / baseline_loss)
    if average_loss:
        upper_bounds.append(max(evaluation.get("loss", 0) / average_loss, 1))
    batch_size = min(upper_bounds, default=1)
    return batch_size, is_initial_loss_high or batch_size < MAX_UNSCALED_BATCH_SIZE


def _compare_with_baseline(
    evaluation: dict[str, float], baseline_loss: float, initial_loss: float | None
) -> bool | None:
    """Return whether `evaluation` is better than the baseline, or None if it cannot show that."""
    has_several_classes = evaluation.get("accuracy_baseline", 0) < 1
    if "accuracy" not in evaluation or not has_several_classes:
        return None
    accuracy = evaluation["accuracy"]
    average_loss = evaluation.get("average_loss")
    if "accuracy_baseline" in evaluation:
        baseline_accuracy = evaluation["accuracy_baseline"]
        return (
            accuracy > baseline_accuracy + MIN_ERROR_REDUCTION * (1 - baseline_accuracy)
            or evaluation.get("auc", 0) > MIN_AUC
            or is_better_than_baseline(average_loss or math.inf, baseline_loss)
        )
    # A multiclass head logs no baseline, so the initial loss serves as one.
    if average_loss is None or (initial_loss is None and accuracy < MIN_ACCURACY_WITHOUT_BASELINE):
        return None
    return is_better_than_baseline(average_loss, initial_loss or DEFAULT_MULTICLASS_BASELINE_LOSS)


def summarize_log(log: TrainingLog) -> LogSummary:
    evaluation = log.evaluations[-1] if log.evaluations else {}
    finite_entries = [(step, loss) for step, loss in log.losses if math.isfinite(loss)]
    steps, logged_losses = np.array(finite_entries).reshape(-1, 2).T
    baseline_loss = _compute_baseline_loss(evaluation)
    batch_size, is_per_row = _estimate_batch_size(
        _get_initial_loss(steps, logged_losses), baseline_loss, evaluation
    )
    losses = logged_losses / batch_size
    return LogSummary(
        losses=losses,
        steps=steps,
        baseline_loss=baseline_loss,
        evaluation=evaluation,
        is_better_than_baseline=_compare_with_baseline(
            evaluation, baseline_loss, _get_initial_loss(steps, losses)
        ),
        is_per_row=is_per_row,
    )
