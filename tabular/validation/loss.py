"""Checks of a training run.

A loss is compared with the label entropy and with the validation loss, never with zero.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from tabular.findings import Check, Finding, make_finding, sort_by_severity
from tabular.history import CheckpointRecord, LossCollapse, select_best_checkpoint
from tabular.messages import Option, Text
from tabular.metrics.accumulator import compute_entropy
from tabular.scores import Scores
from tabular.validation import model_quality
from tabular.validation.order import SHUFFLE_SUGGESTIONS

# In a collapse, both the loss and the label entropy are below this fraction of the label entropy
# of a shuffled batch.
COLLAPSE_ENTROPY_RATIO = 0.5
SIMULATED_BATCH_COUNT = 1_000
MIN_WINDOW_STEPS = 5
MIN_WINDOW_MINORITY_ROWS = 50  # expected in a window, so that their absence is not chance
MIN_BATCH_MINORITY_ROWS = 1e-3  # avoids a division by zero if there is one class

DIVERGENCE_LOSS_RATIO = 2  # of the baseline loss
DIVERGENCE_LOSS_MARGIN = 1
MIN_DIVERGENCE_STEP = 20

MIN_EPOCHS = 0.99
MIN_THROUGHPUT_RATIO = 0.5  # of the last third of a run to the first
MIN_THROUGHPUT_SAMPLES = 2  # in each third
MIN_THROUGHPUT_INTERVAL_SECONDS = 1

MODEL_CHECK_CODES = ("constant_predictions", "no_better_than_baseline", "dead_units", "overfitting")


def has_diverged(loss: float, baseline_loss: float) -> bool:
    """Return whether `loss` is far above `baseline_loss`, that of the class-prior baseline."""
    return loss > DIVERGENCE_LOSS_RATIO * baseline_loss + DIVERGENCE_LOSS_MARGIN


def _compute_label_entropy(labels: np.ndarray) -> np.ndarray:
    _, class_counts = np.unique(labels, return_counts=True)
    return compute_entropy(class_counts / len(labels))


class CollapseDetector:
    """Detects a window of steps whose loss is low because the batches have almost one class.

    Separable data also has a low loss, but its batches keep their label entropy.
    """

    def __init__(self, class_fractions: Sequence[float]) -> None:
        self.class_priors = np.asarray(class_fractions, float) / np.sum(class_fractions)
        self._window: deque[tuple[float, np.ndarray]] = deque()  # (loss, labels) of each step
        # Both depend on the batch size, so the first step sets them.
        self._window_size: int | None = None
        self._expected_entropy = 0.0

    def _estimate_batch_entropy(self, batch_size: int) -> float:
        """Return the mean label entropy of shuffled batches."""
        rng = np.random.default_rng(0)
        class_counts = rng.multinomial(batch_size, self.class_priors, SIMULATED_BATCH_COUNT)
        return float(compute_entropy(class_counts / batch_size).mean())

    def _compute_window_size(self, batch_size: int) -> int:
        minority_rows = max(batch_size * (1 - self.class_priors.max()), MIN_BATCH_MINORITY_ROWS)
        return max(int(MIN_WINDOW_MINORITY_ROWS / minority_rows), MIN_WINDOW_STEPS)

    def observe_step(self, step: int, loss: float, labels: np.ndarray) -> LossCollapse | None:
        """Record the mean `loss` and the `labels` of a batch. Call this for every step."""
        if self._window_size is None:
            self._expected_entropy = self._estimate_batch_entropy(len(labels))
            self._window_size = self._compute_window_size(len(labels))
        threshold = COLLAPSE_ENTROPY_RATIO * self._expected_entropy
        if not loss < threshold:  # also true for NaN
            self._window.clear()
            return None
        self._window.append((loss, labels))
        if len(self._window) < self._window_size:
            return None

        losses, label_batches = zip(*self._window, strict=True)
        self._window.clear()
        batch_entropy = float(np.mean([_compute_label_entropy(batch) for batch in label_batches]))
        if batch_entropy >= threshold:
            return None
        return LossCollapse(
            step=step,
            steps=len(losses),
            loss=float(np.mean(losses)),
            batch_entropy=batch_entropy,
            expected_entropy=self._expected_entropy,
        )


def create_collapse_finding(
    collapse: LossCollapse, record: CheckpointRecord | None = None
) -> Finding:
    """Describe `collapse`, with the validation metrics of `record` if it has any."""
    message = (
        f"The loss collapsed to {collapse.loss:.2g} by step {collapse.step:,} because each batch "
        f"has almost only one class: the label entropy is {collapse.batch_entropy:.2f}, against "
        f"{collapse.expected_entropy:.2f} for shuffled batches."
    )
    evidence = collapse.model_dump()
    if record and record.uncalibrated_log_loss is not None:
        message += (
            f" The validation log loss is {record.uncalibrated_log_loss:.2f} and "
            f"the accuracy {record.accuracy:.0%}."
        )
        evidence["held_out_log_loss"] = record.uncalibrated_log_loss
        evidence["held_out_accuracy"] = record.accuracy
    suggestions: list[Text] = ["The training rows are ordered by label.", *SHUFFLE_SUGGESTIONS]
    return make_finding("loss_collapse", "fail", message, suggestions, **evidence)


@dataclass(frozen=True)
class TrainingHistory:
    """The checkpoint records of a run so far, and the values that the checks compare them with."""

    checkpoint_records: list[CheckpointRecord]
    label_entropy: float  # of the class distribution after weighting
    batch_size: int
    training_row_count: int
    design_effect: float = 1.0  # validation rows per independent observation

    @property
    def step_count(self) -> int:
        return self.checkpoint_records[-1].step if self.checkpoint_records else 0


def check_loss_collapse(history: TrainingHistory) -> Finding:
    code = "loss_collapse"
    for record in history.checkpoint_records:
        if record.collapse:
            return create_collapse_finding(record.collapse, record)
    is_finite = all(record.finite for record in history.checkpoint_records)
    if history.step_count < MIN_WINDOW_STEPS or not is_finite:
        return make_finding(code, "skipped", "Too few finite losses to test for a collapse.")
    return make_finding(code, "pass", "The loss did not collapse on single-class batches.")


def check_loss_finite(history: TrainingHistory) -> Finding:
    check = Check(
        "loss_not_finite",
        model_quality.LEARNING_RATE_ADVICE,
        pass_message="The loss and the weights stayed finite.",
        severity="fail",
    )
    step = next((record.step for record in history.checkpoint_records if not record.finite), 0)
    message = f"The loss or a weight was not finite by step {step:,}."
    return check.to_finding(step > 0, message, step=step)


def check_loss_divergence(history: TrainingHistory) -> Finding:
    check = Check("loss_diverged", model_quality.LEARNING_RATE_ADVICE, severity="fail")
    losses_and_steps = [
        (record.train_loss or 0, record.step)
        for record in history.checkpoint_records
        if record.step >= MIN_DIVERGENCE_STEP
    ]
    max_loss, step = max(losses_and_steps, default=(0, history.step_count))
    message = (
        f"The training loss reached {max_loss:.3g} by step {step:,}, against "
        f"{history.label_entropy:.3g} for the class-prior baseline."
    )
    return check.to_finding(
        has_diverged(max_loss, history.label_entropy),
        message,
        step=step,
        train_loss=max_loss,
        label_entropy=history.label_entropy,
    )


def run_fail_fast_checks(history: TrainingHistory) -> list[Finding]:
    """Run the checks whose failure stops training immediately."""
    return [
        check_loss_collapse(history),
        check_loss_finite(history),
        check_loss_divergence(history),
    ]


def _check_data_coverage(history: TrainingHistory) -> Finding:
    check = Check(
        "partial_data",
        t"Replace the limit on training with {Option('epochs', 1)} or more.",
        "Training used every row.",
    )
    row_count = history.training_row_count
    epochs = history.step_count * history.batch_size / row_count
    message = f"Training used only {epochs:.0%} of the {row_count:,} training rows."
    return check.to_finding(epochs < MIN_EPOCHS, message, epochs=epochs)


def check_throughput(rates: list[float], unit: str) -> Finding:
    """Compare the median of the last third of `rates` with that of the first third."""
    advice = "Look for swapping, a slow disk or another job on the machine; see `tabular doctor`."
    check = Check("throughput_decay", advice)
    sample_count = len(rates) // 3
    if sample_count < MIN_THROUGHPUT_SAMPLES:
        return check.to_skipped_finding("The run is too short to compare its throughput.")
    initial_rate = median(rates[:sample_count])
    final_rate = median(rates[-sample_count:])
    message = f"Throughput went from {initial_rate:,.1f} to {final_rate:,.1f} {unit}."
    has_decayed = final_rate < MIN_THROUGHPUT_RATIO * initial_rate
    return check.to_finding(has_decayed, message, first=initial_rate, last=final_rate)


def _check_model(history: TrainingHistory, scores: Scores | None) -> list[Finding]:
    best_record = select_best_checkpoint(history.checkpoint_records)
    if best_record is None or scores is None:
        reason = "The run produced no model to test."
        return [make_finding(code, "skipped", reason) for code in MODEL_CHECK_CODES]
    last_record = history.checkpoint_records[-1]
    return [
        model_quality.check_constant_predictions(best_record, history.step_count),
        model_quality.check_baseline_improvement(scores, history.step_count, history.design_effect),
        model_quality.check_dead_units(best_record),
        model_quality.check_overfitting(best_record, last_record, history.label_entropy),
    ]


def check_run(history: TrainingHistory, scores: Scores | None) -> list[Finding]:
    """Run every check of a finished run. `scores` are of its final model, if it has one."""
    rates = [
        record.rows_per_second
        for record in history.checkpoint_records
        if record.rows_per_second and record.seconds > MIN_THROUGHPUT_INTERVAL_SECONDS
    ]
    return sort_by_severity(
        [
            *run_fail_fast_checks(history),
            _check_data_coverage(history),
            check_throughput(rates, "rows/s"),
            *_check_model(history, scores),
        ]
    )
