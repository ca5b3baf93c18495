"""Diagnose a run that was trained outside tabular, from its logged losses and evaluations."""

import math
from typing import Any, NamedTuple

import numpy as np

from tabular.data.files.logs import TrainingLog
from tabular.findings import (
    Cause,
    Check,
    Finding,
    Status,
    make_finding,
    select_failures,
    sort_by_severity,
)
from tabular.validation.causes import (
    Likelihoods,
    attribute_finding,
    collect_likelihoods,
    rank_causes,
)
from tabular.validation.log_summary import LogSummary, summarize_log
from tabular.validation.loss import check_throughput, has_diverged
from tabular.validation.loss_trend import FLAT_LOSS_CHECK, check_loss_decrease
from tabular.validation.model_quality import format_loss_comparison, is_overfitting

# Relative to the baseline loss.
NEAR_ZERO_LOSS_RATIO = 0.02
SPIKE_LOSS_RATIO = 0.5
SEPARABLE_LOSS_RATIO = 0.3

MAX_ROUNDING_ERROR = 1e-3  # by which a loss, even a sum, may be below zero
CROSS_ENTROPY_CHECK_CODES = (
    "loss_collapse",
    "loss_diverged",
    "loss_flat",
    "no_better_than_baseline",
    "overfitting",
)

MIN_SEPARABLE_ACCURACY = 0.97
MIN_COLLAPSE_LOSS_COUNT = 3
MIN_NEAR_ZERO_COUNT = 2
MIN_NEAR_ZERO_FRACTION = 0.1
MAX_ABRUPT_COLLAPSE_INDEX = 3  # of the first near-zero loss
MIN_RISING_LOSS_COUNT = 5
MIN_RISING_FRACTION = 0.8  # of the differences between consecutive losses
MAX_MEAN_PREDICTION_OFFSET = 0.45  # from 0.5; beyond it, the model predicts a single class
MAX_REPORTED_SPIKES = 20

MIN_DIVERGENCE_LOSS_COUNT = 4
MIN_DIVERGENCE_WINDOW_SIZE = 2
MIN_DIVERGENCE_GROWTH = 3  # final loss over early loss
FINAL_LOSS_COUNT = 3  # logged losses that represent the end of training

SEPARABLE_LIKELIHOODS = {"label_leakage": 0.4}
GRADUAL_DECREASE_LIKELIHOODS = {"label_leakage": 0.5, "overfitting": 0.4, "label_order": 0.2}
HIGH_LOSS_EXTREME_VALUES_LIKELIHOOD = 0.6


class _LossPattern(NamedTuple):
    """How the logged loss behaves before and after it first falls to near zero."""

    spike_steps: list[int]  # where it jumps from near zero
    is_rising: bool  # steadily, after the first near-zero loss
    predicts_single_class: bool  # in the last evaluation
    is_abrupt: bool  # near zero within the first logged losses


def _detect_loss_pattern(summary: LogSummary, is_near_zero: np.ndarray) -> _LossPattern:
    first_index = int(is_near_zero.argmax())
    later_losses = summary.losses[first_index:]
    is_high = summary.losses > SPIKE_LOSS_RATIO * summary.baseline_loss
    is_spike = is_near_zero[:-1] & is_high[1:]
    mean_prediction = summary.evaluation.get("prediction/mean", 0.5)
    return _LossPattern(
        spike_steps=summary.steps[1:][is_spike].astype(int).tolist(),
        is_rising=len(later_losses) >= MIN_RISING_LOSS_COUNT
        and bool(np.mean(np.diff(later_losses) > 0) > MIN_RISING_FRACTION),
        predicts_single_class=abs(mean_prediction - 0.5) > MAX_MEAN_PREDICTION_OFFSET,
        is_abrupt=first_index <= MAX_ABRUPT_COLLAPSE_INDEX,
    )


def _estimate_collapse_likelihoods(pattern: _LossPattern) -> Likelihoods:
    if pattern.spike_steps or (pattern.is_rising and pattern.predicts_single_class):
        return {"label_order": 0.95, "label_single_class": 0.03, "label_leakage": 0.02}
    if pattern.is_rising:
        return {"label_order": 0.95, "label_single_class": 0.03, "label_leakage": 0.2}
    if pattern.predicts_single_class:
        return {"label_order": 0.6, "label_single_class": 0.3, "label_leakage": 0.02}
    # A label among the features also gives a loss that drops to zero immediately and stays there.
    return {"label_order": 0.45, "label_single_class": 0.3, "label_leakage": 0.44}


def _is_separable(summary: LogSummary) -> bool:
    """Return whether the last evaluation confirms a near-zero training loss."""
    if not summary.is_better_than_baseline:
        return False
    average_loss = summary.evaluation.get("average_loss", math.inf)
    return (
        average_loss < SEPARABLE_LOSS_RATIO * summary.baseline_loss
        or summary.evaluation["accuracy"] > MIN_SEPARABLE_ACCURACY
    )


def _format_collapse_message(
    summary: LogSummary, is_near_zero: np.ndarray, spike_steps: list[int]
) -> str:
    message = (
        f"The loss collapsed: {is_near_zero.sum()} of {len(is_near_zero)} logged losses are near "
        f"zero (down to {summary.losses.min():.2g})."
    )
    if spike_steps:
        message += f" It spikes at step {spike_steps[0]:,}, which suggests a change of class."
    if summary.is_better_than_baseline is False:
        message += " The evaluation is no better than the baseline."
    return message


def _check_collapse(summary: LogSummary) -> tuple[Finding, Likelihoods]:
    """Return the loss_collapse finding, and the likely causes of a near-zero loss."""
    code = "loss_collapse"
    if len(summary.losses) < MIN_COLLAPSE_LOSS_COUNT:
        reason = f"Fewer than {MIN_COLLAPSE_LOSS_COUNT} losses were logged."
        return make_finding(code, "skipped", reason), {}
    is_near_zero = summary.losses < NEAR_ZERO_LOSS_RATIO * summary.baseline_loss
    evidence: dict[str, Any] = {
        "lowest_loss": float(summary.losses.min()),
        "share_near_zero": float(is_near_zero.mean()),
    }
    if is_near_zero.sum() < MIN_NEAR_ZERO_COUNT or is_near_zero.mean() < MIN_NEAR_ZERO_FRACTION:
        return make_finding(code, "pass", "The loss did not collapse.", **evidence), {}
    if _is_separable(summary):
        message = f"The loss is near zero, and the evaluation agrees. {summary.format_evaluation()}"
        advice = "Either the classes are separable, or a feature leaks the label."
        return make_finding(code, "pass", message, advice, **evidence), SEPARABLE_LIKELIHOODS

    pattern = _detect_loss_pattern(summary, is_near_zero)
    suggests_label_order = bool(pattern.spike_steps) or pattern.predicts_single_class
    if not suggests_label_order and summary.is_better_than_baseline:
        message = f"The loss is low, but the model generalizes. {summary.format_evaluation()}"
        return make_finding(code, "pass", message, **evidence), {}
    if not suggests_label_order and not pattern.is_abrupt:
        if summary.is_better_than_baseline is None:
            message = "The loss fell gradually to near zero, and no evaluation shows why."
            advice = "Evaluate on a validation set."
            finding = make_finding(code, "warn", message, advice, **evidence)
            return finding, GRADUAL_DECREASE_LIKELIHOODS
        message = "The loss fell gradually to near zero, which suggests overfitting, not collapse."
        return make_finding(code, "pass", message, **evidence), {}

    message = _format_collapse_message(summary, is_near_zero, pattern.spike_steps)
    spike_steps = pattern.spike_steps[:MAX_REPORTED_SPIKES]
    finding = make_finding(code, "fail", message, spike_steps=spike_steps, **evidence)
    return finding, _estimate_collapse_likelihoods(pattern)


def _has_non_finite_loss(summary: LogSummary, log: TrainingLog) -> bool:
    losses = [loss for _, loss in log.losses] + [summary.evaluation.get("loss", 0.0)]
    return log.has_non_finite_loss or not all(map(math.isfinite, losses))


def _check_termination(summary: LogSummary, log: TrainingLog) -> list[Finding]:
    """Check that every loss is finite, and that the last logged step has a checkpoint."""
    check = Check("loss_not_finite", "", "Every logged loss is finite.", "fail")
    has_non_finite_loss = _has_non_finite_loss(summary, log)
    last_step = max((step for step, _ in log.losses), default=0)
    checkpoint_step = log.last_checkpoint_step
    if has_non_finite_loss or checkpoint_step is None or checkpoint_step >= last_step:
        return [check.to_finding(has_non_finite_loss, "The loss became NaN or infinite.")]
    message = (
        f"The run did not end normally: it logged step {last_step:,}, but its last checkpoint is "
        f"at step {checkpoint_step:,}. It is still running, was killed, or stopped on a NaN loss."
    )
    return [
        check.to_skipped_finding("A NaN loss ends a run before it is logged."),
        make_finding("run_unfinished", "warn", message, "Diagnose its console log."),
    ]


def _check_loss_sign(log: TrainingLog) -> Finding:
    check = Check(
        "loss_negative",
        [
            "Encode two classes as 0 and 1, not as -1 and 1 or as 1 and 2.",
            "Check the sign of the loss function and of the sample weights, and whether the "
            "function expects logits or probabilities.",
        ],
        pass_message="No logged loss is negative.",
        severity="fail",
    )
    losses = [loss for _, loss in log.losses]
    losses += [evaluation["loss"] for evaluation in log.evaluations if "loss" in evaluation]
    lowest_loss = min(filter(math.isfinite, losses), default=None)
    if lowest_loss is None:
        return check.to_skipped_finding("No finite loss was logged.")
    message = f"The loss is negative (down to {lowest_loss:.3g}), which a cross-entropy cannot be."
    return check.to_finding(lowest_loss < -MAX_ROUNDING_ERROR, message, lowest_loss=lowest_loss)


def _check_divergence(summary: LogSummary) -> Finding:
    """Compare the median loss of the last third of the log with the minimum of the first third."""
    code = "loss_diverged"
    losses = summary.losses
    if len(losses) < MIN_DIVERGENCE_LOSS_COUNT:
        reason = f"Fewer than {MIN_DIVERGENCE_LOSS_COUNT} losses were logged."
        return make_finding(code, "skipped", reason)
    window_size = max(len(losses) // 3, MIN_DIVERGENCE_WINDOW_SIZE)
    early_loss = losses[:window_size].min()
    final_loss = float(np.median(losses[-window_size:]))
    is_divergent = (
        final_loss > MIN_DIVERGENCE_GROWTH * early_loss
        and has_diverged(final_loss, summary.baseline_loss)
        and early_loss > NEAR_ZERO_LOSS_RATIO * summary.baseline_loss
    )
    message = f"The loss went from {early_loss:.3g} to {final_loss:.3g}."
    return make_finding(code, "fail" if is_divergent else "pass", message, late=final_loss)


def _explain_missing_baseline(summary: LogSummary) -> str:
    if summary.evaluation.get("accuracy_baseline") == 1:
        return "The evaluation had only one class; EvalSpec reads only 100 batches by default."
    return "The log contains no evaluation with a baseline."


def _check_baseline_improvement(summary: LogSummary) -> Finding:
    code = "no_better_than_baseline"
    if summary.is_better_than_baseline is None:
        return make_finding(code, "skipped", _explain_missing_baseline(summary))
    status: Status = "pass" if summary.is_better_than_baseline else "fail"
    return make_finding(code, status, summary.format_evaluation())


def _check_overfitting(summary: LogSummary, log: TrainingLog, has_collapsed: bool) -> Finding:
    code = "overfitting"
    if has_collapsed:  # the collapse itself explains the gap between the losses
        return make_finding(code, "skipped", "Overfitting cannot be measured after a collapse.")
    if summary.is_better_than_baseline is None:
        return make_finding(code, "skipped", _explain_missing_baseline(summary))
    validation_losses = [
        evaluation["average_loss"] for evaluation in log.evaluations if "average_loss" in evaluation
    ]
    if not validation_losses or len(summary.losses) == 0 or not summary.is_per_row:
        return make_finding(code, "skipped", "No losses of a known scale to compare.")
    train_loss = float(np.median(summary.losses[-FINAL_LOSS_COUNT:]))
    validation_loss = validation_losses[-1]
    has_overfit = is_overfitting(train_loss, validation_loss, summary.baseline_loss)
    message = format_loss_comparison(train_loss, validation_loss)
    return make_finding(code, "warn" if has_overfit else "pass", message)


def _estimate_failure_likelihoods(summary: LogSummary, failed_codes: set[str]) -> Likelihoods:
    likelihoods = collect_likelihoods(failed_codes)
    if "no_better_than_baseline" in failed_codes:
        final_loss = summary.losses[-FINAL_LOSS_COUNT:].max(initial=0)
        if has_diverged(final_loss, summary.baseline_loss):
            likelihoods["extreme_values"] = max(
                likelihoods["extreme_values"], HIGH_LOSS_EXTREME_VALUES_LIKELIHOOD
            )
    return likelihoods


def _check_cross_entropy(
    summary: LogSummary, log: TrainingLog
) -> tuple[list[Finding], Likelihoods]:
    """Return the findings of CROSS_ENTROPY_CHECK_CODES, and the causes of a near-zero loss."""
    collapse_finding, likelihoods = _check_collapse(summary)
    findings = [collapse_finding, _check_divergence(summary)]
    if select_failures(findings) or _has_non_finite_loss(summary, log):
        findings.append(FLAT_LOSS_CHECK.to_skipped_finding("An unstable loss has no trend."))
    else:
        findings.append(check_loss_decrease(log, summary.is_better_than_baseline))
    findings.append(_check_baseline_improvement(summary))
    findings.append(_check_overfitting(summary, log, collapse_finding.status == "fail"))
    return findings, likelihoods


def diagnose_log(
    log: TrainingLog, data_findings: list[Finding] | None = None
) -> tuple[list[Finding], list[Cause]]:
    """Return the findings for `log` and their ranked causes.

    `data_findings`, from a check of the run's data, confirm or rule out causes, and are included in
    the returned findings.
    """
    data_findings = data_findings or []
    summary = summarize_log(log)
    sign_finding = _check_loss_sign(log)
    likelihoods: Likelihoods = {}
    if sign_finding.status == "fail":
        reason = "A negative loss cannot be compared with the baseline."
        loss_findings = [
            make_finding(code, "skipped", reason) for code in CROSS_ENTROPY_CHECK_CODES
        ]
    else:
        loss_findings, likelihoods = _check_cross_entropy(summary, log)
    has_collapsed = any(
        finding.code == "loss_collapse" for finding in select_failures(loss_findings)
    )
    findings = [
        sign_finding,
        *loss_findings,
        *_check_termination(summary, log),
        check_throughput(log.step_rates, "steps/s"),
    ]
    failed_codes = {finding.code for finding in select_failures(findings, strict=True)}
    if not has_collapsed:
        # Not |=, which would modify the module's constants.
        likelihoods = likelihoods | _estimate_failure_likelihoods(summary, failed_codes)
    causes = rank_causes(likelihoods, data_findings)
    if any(cause.verdict != "ruled out" for cause in causes):
        findings = [
            attribute_finding(finding, causes, has_data=bool(data_findings))
            if finding.code in failed_codes
            else finding
            for finding in findings
        ]
    # Unlike tabular, the diagnosed run did not handle what a passing data check describes.
    confirmed_codes = {cause.code for cause in causes if cause.verdict == "confirmed"}
    for finding in data_findings:
        is_unhandled = finding.status == "pass" and finding.code in confirmed_codes
        findings.append(finding.model_copy(update={"status": "warn"}) if is_unhandled else finding)
    return sort_by_severity(findings), causes


def infer_causes(findings: list[Finding]) -> list[Cause]:
    """Rank the causes of the failed `findings` of a tabular run, including its data checks."""
    likelihoods = collect_likelihoods({finding.code for finding in select_failures(findings)})
    likelihoods.pop("extreme_values", None)  # tabular scales its inputs
    return rank_causes(likelihoods, findings)
