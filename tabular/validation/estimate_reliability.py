"""Check whether the metrics estimated without labels are reliable."""

from collections.abc import Mapping
from typing import Any

from tabular.errors import format_names
from tabular.findings import Check, Finding
from tabular.metrics.performance_estimation import ESTIMATED_METRICS
from tabular.report.tables import METRIC_DISPLAY_NAMES
from tabular.scores import Metrics
from tabular.validation.drift import DriftReport

MAX_RELIABLE_DRIFT = 0.5
MAX_CALIBRATION_ERROR = 0.05
ESTIMATE_TOLERANCE = 0.02  # how far an estimate may lie outside the measured confidence interval


def _describe_estimation_error(evaluation: Mapping[str, Any]) -> str | None:
    """Describe the first estimate in the history entry `evaluation` that its labels contradict."""
    metrics = evaluation["metrics"]
    intervals = evaluation["intervals"] or {}
    for estimate_name, metric_name in ESTIMATED_METRICS.items():
        estimate = metrics.get(estimate_name)
        lower, upper = intervals.get(metric_name, (0, 1))
        if estimate and not lower - ESTIMATE_TOLERANCE <= estimate <= upper + ESTIMATE_TOLERANCE:
            return (
                f"on the last labelled rows ({format_names(evaluation['data'], 1)}), "
                f"{METRIC_DISPLAY_NAMES[metric_name]} was {metrics[metric_name]:.3f} "
                f"but the estimate was {estimate:.3f}"
            )
    return None


def check_estimate_reliability(
    drift: DriftReport,
    validation_metrics: Metrics,
    validation_row_count: int,
    last_evaluation: Mapping[str, Any] | None,
) -> Finding:
    """Warn if drift, miscalibration or a past estimation error makes the estimates unreliable.

    `last_evaluation` is the latest history entry for valid, labelled data.
    """
    reasons = []
    if broken_columns := drift.get_columns_with_status("broken"):
        reasons.append(f"the input has invalid values in {format_names(broken_columns)}")
    elif (drift.overall_effect or 0) > MAX_RELIABLE_DRIFT:
        reasons.append(f"drift is {drift.overall_effect:.2f}, above {MAX_RELIABLE_DRIFT}")

    calibration_error = validation_metrics.get("calibration_error") or 0
    sampling_noise = validation_row_count**-0.5
    if calibration_error > MAX_CALIBRATION_ERROR + sampling_noise:
        reasons.append(f"the calibration error on the validation set was {calibration_error:.2f}")

    if last_evaluation and (description := _describe_estimation_error(last_evaluation)):
        reasons.append(description)

    check = Check(
        "estimate_doubtful",
        "Measure the metrics on labelled rows with `tabular evaluate`.",
        pass_message="Nothing indicates that the estimated metrics are unreliable.",
    )
    return check.to_finding(reasons, f"The estimated metrics are unreliable: {'; '.join(reasons)}.")
