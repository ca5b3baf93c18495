"""Checks of a trained model on the validation set.

`baseline_loss` is the log loss of the class-prior baseline, which equals the label entropy.
"""

from typing import Any

import numpy as np

from tabular.findings import Check, Finding, Status, make_finding
from tabular.history import CheckpointRecord
from tabular.messages import Option, Text
from tabular.scores import Scores

MIN_TRAINING_STEPS = 50  # with fewer, a poor model is only undertrained

MAX_BASELINE_LOSS_RATIO = 0.95
CHANCE_AUC = 0.5
# Three standard errors, because selecting the best of many checkpoints biases the AUC upward.
MIN_AUC_Z_SCORE = 3
MIN_INCONCLUSIVE_AUC_Z_SCORE = 2
MIN_CONCLUSIVE_MINORITY_ROWS = 100

MIN_OVERFITTING_GAP = 0.02  # validation loss minus training loss
MIN_OVERFITTING_GAP_RATIO = 0.4  # of the baseline loss
MAX_OVERFITTING_LOSS_RATIO = 0.6  # training loss over validation loss

MAX_CONSTANT_LOGIT_SPREAD = 1e-3
MAX_DEAD_UNIT_FRACTION = 0.5

STABLE_LEARNING_RATE = 0.003  # half of the lowest default
SUGGESTED_DROPOUT = 0.5
SUGGESTED_EVAL_FRACTION = 0.3
# The options belong together: the rate is too low for SGD, and Muon rejects the penalties.
STABLE_SETTINGS_SUGGESTION = (
    t"These settings are stable: {Option('optimizer', 'muon')} "
    t"{Option('learning_rate', STABLE_LEARNING_RATE)} {Option('l1', 0)} {Option('l2', 0)}."
)
LEARNING_RATE_ADVICE = ("Lower the learning rate.", STABLE_SETTINGS_SUGGESTION)
SATURATION_ADVICE = ("Lower the learning rate or the regularization.", STABLE_SETTINGS_SUGGESTION)


def is_better_than_baseline(loss: float, baseline_loss: float) -> bool:
    return bool(loss < MAX_BASELINE_LOSS_RATIO * baseline_loss)


def is_overfitting(train_loss: float, validation_loss: float, baseline_loss: float) -> bool:
    min_gap = max(MIN_OVERFITTING_GAP_RATIO * baseline_loss, MIN_OVERFITTING_GAP)
    return (
        validation_loss - train_loss > min_gap
        and train_loss < MAX_OVERFITTING_LOSS_RATIO * validation_loss
    )


def _compute_null_auc_standard_error(class_counts: np.ndarray) -> float:
    """Return the standard error of a random model's mean one-vs-rest AUC (Mann-Whitney)."""
    other_counts = class_counts.sum() - class_counts
    return np.sqrt(np.mean(1 / class_counts + 1 / other_counts) / 12 / (len(class_counts) - 1))


def check_baseline_improvement(scores: Scores, step_count: int, design_effect: float) -> Finding:
    """Check that the validation `scores` are better than the class-prior baseline."""
    code = "no_better_than_baseline"
    loss = scores.metrics["log_loss"]
    baseline_loss = scores.metrics["baseline_log_loss"]
    auc = scores.metrics["auc"]
    if auc is None or loss is None or baseline_loss is None:
        return make_finding(code, "skipped", "The validation set has fewer than two classes.")

    class_counts = np.array([count for count in (scores.labels or {}).values() if count])
    effective_counts = class_counts / design_effect
    minority_row_count = int(effective_counts.sum() - effective_counts.max())
    standard_error = _compute_null_auc_standard_error(effective_counts)
    message = (
        f"The validation log loss is {loss:.4f}, against {baseline_loss:.4f} for the class-prior "
        f"baseline; the AUC is {auc:.3f}."
    )
    evidence: dict[str, Any] = {"log_loss": loss, "baseline_log_loss": baseline_loss, "auc": auc}
    is_auc_significant = auc > CHANCE_AUC + MIN_AUC_Z_SCORE * standard_error
    if is_better_than_baseline(loss, baseline_loss) or (
        is_auc_significant and loss < baseline_loss
    ):
        return make_finding(code, "pass", message, **evidence)

    is_inconclusive = (
        minority_row_count < MIN_CONCLUSIVE_MINORITY_ROWS
        or auc > CHANCE_AUC + MIN_INCONCLUSIVE_AUC_Z_SCORE * standard_error
    )
    status: Status = "warn"
    suggestions: list[Text]
    if step_count < MIN_TRAINING_STEPS:
        suggestions = [f"Train for more than {step_count} steps."]
    elif is_inconclusive:
        suggestions = [
            "The validation set is too small to be conclusive.",
            "Add rows.",
            t"If it was split from the training data, hold out more, as with "
            t"{Option('eval_fraction', SUGGESTED_EVAL_FRACTION)}.",
        ]
    else:
        status = "fail"
        suggestions = [
            "The features may be independent of the label.",
            "Check that the labels are aligned with their rows.",
            "Otherwise, the learning rate may be too high.",
            STABLE_SETTINGS_SUGGESTION,
        ]
    message = f"The model is no better than the baseline. {message}"
    return make_finding(code, status, message, suggestions, **evidence)


def check_constant_predictions(record: CheckpointRecord, step_count: int) -> Finding:
    check = Check(
        "constant_predictions",
        [*SATURATION_ADVICE, "Check that the features vary."],
        pass_message="Predictions vary from row to row.",
        severity="fail" if step_count >= MIN_TRAINING_STEPS else "warn",
    )
    spread = record.prediction_spread
    if spread is None:
        return check.to_skipped_finding("Too few validation rows to compare predictions.")
    message = f"Every validation row gets the same prediction (the logits vary by {spread:.1g})."
    return check.to_finding(spread <= MAX_CONSTANT_LOGIT_SPREAD, message, logit_spread=spread)


def check_dead_units(record: CheckpointRecord) -> Finding:
    check = Check("dead_units", SATURATION_ADVICE)
    fraction = record.dead_units
    if fraction is None:
        return check.to_skipped_finding("Too few validation rows to test the units.")
    message = f"{fraction:.0%} of the units in the worst layer have a constant output."
    return check.to_finding(fraction >= MAX_DEAD_UNIT_FRACTION, message, share=fraction)


def format_loss_comparison(train_loss: float, validation_loss: float) -> str:
    return f"The training loss is {train_loss:.3f} and the validation loss {validation_loss:.3f}."


def _is_overfit_checkpoint(record: CheckpointRecord, baseline_loss: float) -> bool:
    if record.collapse or record.train_loss is None or record.uncalibrated_log_loss is None:
        return False
    return is_overfitting(record.train_loss, record.uncalibrated_log_loss, baseline_loss)


def check_overfitting(
    best_record: CheckpointRecord, last_record: CheckpointRecord, baseline_loss: float
) -> Finding:
    """Check the kept checkpoint, `best_record`. Early stopping discards later overfitting."""
    check = Check(
        "overfitting",
        ["Add rows.", t"Try more dropout, such as {Option('dropout', SUGGESTED_DROPOUT)}."],
    )
    train_loss = best_record.train_loss
    validation_loss = best_record.uncalibrated_log_loss
    if train_loss is None or validation_loss is None:
        return check.to_skipped_finding("The kept checkpoint has no valid losses to compare.")
    has_overfit = _is_overfit_checkpoint(best_record, baseline_loss)
    message = (
        f"The kept checkpoint, step {best_record.step:,}, "
        f"{'overfits' if has_overfit else 'does not overfit'}. "
        f"{format_loss_comparison(train_loss, validation_loss)}"
    )
    if not has_overfit and _is_overfit_checkpoint(last_record, baseline_loss):
        message += f" Step {last_record.step:,} did overfit, and was discarded."
    return check.to_finding(
        has_overfit,
        message,
        train_loss=train_loss,
        held_out_loss=validation_loss,
        best_step=best_record.step,
    )
