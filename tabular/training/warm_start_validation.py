"""Validate a warm start on rows that its starting model has not seen, and compare the two."""

from dataclasses import replace

import numpy as np

from tabular.data.scan.describe import DatasetProfile
from tabular.data.scan.seen_rows import Overlap, SeenRows
from tabular.data.split.assignment import VALIDATION_ROLE
from tabular.data.store.training_data import TrainingData
from tabular.errors import format_names
from tabular.findings import Check, Finding, make_finding
from tabular.messages import Option, Text
from tabular.metrics.accumulator import Z_95, WeightedMean, compute_row_log_losses
from tabular.metrics.calibration import softmax
from tabular.run.predictor import Predictor
from tabular.run.state import WarmStartState
from tabular.validation.overlap import check_train_overlap

MIN_IMPROVEMENT_Z_SCORE = 2
MIN_STANDARD_ERROR_ROWS = 10
# A model of another label never saw these labels, so its seen rows are excluded only if this
# fraction of the validation rows remains.
MIN_NEW_LABEL_FRACTION = 0.5

KEPT_MODEL_ADVICE = "The warm-start model is kept unchanged."
IMPROVEMENT_CHECK = Check(
    "warm_start_no_gain",
    [
        KEPT_MODEL_ADVICE,
        "Add rows that it was not trained on, or train a new model on the old and the new data.",
    ],
)


def exclude_seen_rows(
    data: TrainingData, dataset: DatasetProfile, seen_rows: SeenRows, has_same_label: bool
) -> TrainingData:
    """Return `data` without `seen_rows` in its validation set, if enough other rows remain."""
    rows = data.validation_sample
    is_exact = data.has_exact_values or data.evaluation_data is not None
    if not is_exact:  # rounded values have other hashes, so only the scan's sample can be checked
        roles = data.assignment.read_roles(dataset.statistics.sample_index)
        rows = dataset.sample.take(roles == VALIDATION_ROLE)
    overlap = Overlap(seen_rows)
    is_unseen = overlap.add_rows(rows)
    data.warm_start_overlap = overlap
    unseen_count = int(np.count_nonzero(rows.weights[is_unseen]))
    if not (overlap.is_detected and is_exact and overlap.can_be_excluded(unseen_count)):
        return data
    if not has_same_label and unseen_count < MIN_NEW_LABEL_FRACTION * overlap.checked_count:
        return data
    row_count = round(data.validation_row_count * is_unseen.mean())
    return replace(data, excluded_rows=seen_rows, validation_row_count=row_count)


def check_validation_overlap(data: TrainingData, state: WarmStartState) -> Finding:
    """Report the validation rows that the warm-start model was trained on."""
    assert data.warm_start_overlap
    if not data.has_seen_validation_rows:
        consequence = "They are excluded from checkpoint selection, calibration and the metrics."
    elif state.can_be_final_model:
        consequence = "Too few others are known, so there are no metrics."
    else:
        consequence = (
            "Too few others are known, so all were used, and the metrics are optimistically "
            "biased as far as the old labels predict the new ones."
        )
    return check_train_overlap(
        data.warm_start_overlap,
        "The warm-start model",
        consequence,
        "warn" if data.has_seen_validation_rows else "pass",
        rows_name="validation rows",
    )


def check_absent_classes(data: TrainingData) -> Finding:
    absent_classes = np.array(data.classes)[data.is_class_absent].tolist()
    check = Check(
        "warm_start_absent_class",
        "To train every layer and measure every class, add rows of these classes.",
        "The data has every class of the warm-start model.",
    )
    message = (
        f"The data has no rows of {format_names(absent_classes)}. The model still predicts them, "
        "because only its last layer was trained, but the metrics do not cover them."
    )
    return check.to_finding(absent_classes, message, classes=absent_classes)


def report_unverifiable_improvement() -> Finding:
    message = (
        "Too few validation rows are known to be new to the warm-start model, so no improvement "
        "could be verified, and nothing was trained."
    )
    advice: list[Text] = [
        KEPT_MODEL_ADVICE,
        t"Pass rows that it has not seen as {Option('eval_data')}, or train a new model.",
    ]
    return make_finding(IMPROVEMENT_CHECK.code, "warn", message, advice, rows=0)


def explain_skipped_comparison(data: TrainingData, state: WarmStartState | None) -> Finding | None:
    """Return a skipped finding if the two models cannot be compared, and otherwise None."""
    if state is None:
        reason = "The run was started by an earlier release, which stored no warm-start model."
    elif not state.has_same_label:
        reason = "The warm-start model predicts another label, so it cannot be compared."
    elif data.has_seen_validation_rows:
        reason = "The warm-start model has seen the validation rows, so it cannot be compared."
    else:
        return None
    return make_finding(IMPROVEMENT_CHECK.code, "skipped", reason)


def compare_models(
    warm_start_model: Predictor, trained_model: Predictor, data: TrainingData, state: WarmStartState
) -> Finding:
    """Check whether training improved on the warm-start model's validation loss."""
    rows = data.validation_sample
    # Absent classes are masked, so that neither model gains by forgetting them.
    mask = np.where(data.is_class_absent, -np.inf, 0)
    initial_losses, final_losses = (
        compute_row_log_losses(softmax(model.ensemble.compute_logits(rows) + mask), rows.labels)
        for model in (warm_start_model, trained_model)
    )
    improvement = WeightedMean()
    improvement.add_values(initial_losses - final_losses, rows.weights)
    if rows.row_count >= MIN_STANDARD_ERROR_ROWS:
        margin = improvement.compute_confidence_interval()[1] - improvement.value
        standard_error = margin / Z_95 * data.split.design_effect**0.5
    else:
        standard_error = abs(improvement.value)
    # A model that predicts an added class is preferred, unless it is significantly worse.
    z_score = MIN_IMPROVEMENT_Z_SCORE if state.can_be_final_model else -MIN_IMPROVEMENT_Z_SCORE
    overlap = data.warm_start_overlap
    is_verified = overlap and (overlap.is_detected or not overlap.skip_reason)
    rows_text = "rows that neither model was trained on" if is_verified else "validation rows"
    message = (
        f"On {rows.row_count:,} {rows_text}, training changed the warm-start model's log loss by "
        f"{-improvement.value:+.4f} (standard error {standard_error:.4f})."
    )
    return IMPROVEMENT_CHECK.to_finding(
        improvement.value <= z_score * standard_error,
        message,
        gain=improvement.value,
        rows=rows.row_count,
    )
