"""Checks on evaluation metrics: user-defined gates, and comparisons with baselines."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tabular.data.files.names import Header
from tabular.data.values.stream import format_unseen_label_message
from tabular.errors import InputError, format_count, quote_text
from tabular.findings import Check, Finding, Status, make_finding, make_suggestions
from tabular.messages import Option, Text
from tabular.metrics.accumulator import (
    METRICS,
    UNSEEN_CLASS_NAME,
    Z_95,
    WeightedMean,
    compute_wilson_interval,
)
from tabular.metrics.performance_estimation import ESTIMATED_METRICS
from tabular.metrics.threshold import OperatingPoint
from tabular.schema import Schema
from tabular.scores import BaselineSummary, Scores
from tabular.validation.drift import MIN_DRIFT_ROWS, DriftReport

OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
GATE_PATTERN = re.compile(
    r"\s*(?P<metric>\w+)(?:\[(?P<subscript>.*)\])?"
    r"\s*(?P<operator>[<>]=?)\s*(?P<limit>\d*\.?\d+(?:e-?\d+)?)\s*"
)
PER_CLASS_METRICS = ("precision", "recall", "f1", "auc", "rows")
LABEL_FREE_METRICS = (*ESTIMATED_METRICS, "drift", "rows")
LABEL_FREE_SUBSCRIPTED_METRICS = ("drift", "predicted")
FRACTION_METRICS = (*ESTIMATED_METRICS, "predicted")

MIN_THRESHOLD_TRUE_POSITIVES = 20
BASELINE_MODEL_TOLERANCE = 1e-6  # log loss
CLASS_PRIOR_TOLERANCE = 1e-3  # log loss
MIN_CLASS_PRIOR_ROWS = 20
MIN_CLASS_PRIOR_Z_SCORE = 3
MAX_UNSEEN_LABEL_FRACTION = 0.5  # above it, the label is probably coded differently
MAX_REPORTED_UNSEEN_LABELS = 20
UNSEEN_ROWS_ADVICE = "Evaluate on rows that were not used for training."


class GateMetrics(NamedTuple):
    """The values of the gates that do not depend on whether predictions are correct."""

    overall: Mapping[str, float | None]
    per_class: Mapping[str, Mapping[str, float | None]]
    predicted_counts: Mapping[str, int]
    drift: DriftReport

    def get_value(self, metric: str, class_or_column: str | None) -> float | None:
        """Return the value of `metric`, or None if it is undefined for the data."""
        if class_or_column is None:
            return self.overall[metric]
        if metric == "drift":
            if self.drift.overall_effect is None:
                return None
            return self.drift.column_effects.get(class_or_column, 0.0)
        if metric == "predicted":
            return self.predicted_counts[class_or_column] / sum(self.predicted_counts.values())
        return self.per_class[class_or_column][metric]


def _validate_metric(option: Option, metric: str, has_subscript: bool, labelled: bool) -> None:
    """Raise InputError unless the gate given as `option` can use `metric`."""
    label_metrics = PER_CLASS_METRICS if has_subscript else METRICS
    available = LABEL_FREE_SUBSCRIPTED_METRICS if has_subscript else LABEL_FREE_METRICS
    if labelled:
        available = label_metrics + available
    if metric in available:
        return
    if metric in label_metrics:
        reason = "needs labels, so only `evaluate` computes it"
    else:
        reason = "is not a known metric"
    raise InputError(
        t"{option}: {quote_text(metric)} {reason}.",
        f"Choose from {', '.join(available)}.",
        metric=metric,
    )


@dataclass(frozen=True)
class Gate:
    """A condition on a metric, such as "auc>=0.8" or "recall[yes]>0.5"."""

    expression: str
    metric: str
    class_or_column: str | None  # the subscript: a column for "drift", otherwise a class
    comparison_operator: str
    limit: float

    @classmethod
    def from_expression(cls, text: str, schema: Schema, labelled: bool) -> Gate:
        """Parse `text`. Metrics that need labels are accepted only if `labelled` is true."""
        option = Option("gate", text)
        match = GATE_PATTERN.fullmatch(text)
        if not match:
            raise InputError(
                t"{option} is not understood.",
                t"Pass a comparison such as {Option('gate', 'drift<0.3')}, "
                t"{Option('gate', 'auc>=0.8')} or {Option('gate', 'recall[yes]>0.5')}.",
            )
        metric = match["metric"].lower()
        subscript = match["subscript"]
        limit = float(match["limit"])
        _validate_metric(option, metric, subscript is not None, labelled)
        if metric in FRACTION_METRICS and limit > 1:
            raise InputError(t"{option}: {metric} ranges from 0 to 1.", metric=metric)
        if subscript is not None and metric == "drift":
            features = Header([column.name for column in schema.features], "The model")
            subscript = features.resolve_column_name(subscript, Option("gate"))
        elif subscript is not None and subscript not in schema.classes:
            raise InputError(t"{option}: the model has no class {quote_text(subscript)}.")
        return cls(text.strip(), metric, subscript, match["operator"], limit)

    @property
    def uses_labels(self) -> bool:
        """Whether the metric compares predictions with labels, so that seen rows bias it."""
        return self.metric in METRICS

    def compare_with_limit(self, values: Any) -> Any:
        return OPERATORS[self.comparison_operator](values, self.limit)

    def is_satisfied_by(self, value: float | None) -> bool:
        return value is not None and self.compare_with_limit(value)

    def get_score(self, scores: Scores) -> float | None:
        if self.class_or_column is None:
            return scores.metrics.get(self.metric)
        return (scores.per_class or {}).get(self.class_or_column, {}).get(self.metric)

    def _check_value(self, value: float | None, rows_text: str, advice: list[Text]) -> Finding:
        """Fail if the condition is false, or if `value` is undefined."""
        passes = self.is_satisfied_by(value)
        verdict = "holds" if passes else "does not hold"
        value_text = "not defined for these rows" if value is None else f"{value:.6g}"
        message = f"{self.expression} {verdict}{rows_text}: it is {value_text}."
        check = Check("gate", advice, severity="fail")
        return check.to_finding(not passes, message, gate=self.expression, value=value)

    def check_metrics(self, metrics: GateMetrics) -> Finding:
        """Check a gate that does not use labels."""
        value = metrics.get_value(self.metric, self.class_or_column)
        advice: list[Text] = ["Check that the data is complete."]
        if value is None:
            advice.append(f"Some metrics need {MIN_DRIFT_ROWS} rows, or rows of each class.")
        elif self.metric != "rows":
            advice = metrics.drift.get_advice(metric_uses_labels=False)
        return self._check_value(value, "", advice)

    def check_scores(
        self, scores: Scores, excludes_seen_rows: bool, get_advice: Callable[[Gate], list[Text]]
    ) -> Finding:
        """Check a gate that uses labels. `get_advice` is called only if it fails."""
        value = self.get_score(scores)
        advice: list[Text] = []
        if scores.metrics["auc"] is None and value is None:
            advice = ["Evaluate on rows of every class."]
        elif not self.is_satisfied_by(value):
            advice = get_advice(self)
        rows_text = f" on {scores.rows:,} rows outside the training data"
        return self._check_value(value, rows_text if excludes_seen_rows else "", advice)

    def to_undecidable_finding(self) -> Finding:
        message = (
            f"{self.expression} cannot be decided: too few rows are known to be outside the "
            "training data."
        )
        return make_finding(
            "gate", "fail", message, UNSEEN_ROWS_ADVICE, gate=self.expression, value=None
        )


def append_drift_advice(finding: Finding, drift: DriftReport) -> Finding:
    """Add suggestions based on `drift` if `finding` is a failed class-prior baseline check."""
    if finding.code != "worse_than_guessing" or finding.status != "fail":
        return finding
    drift_suggestions = make_suggestions(drift.get_advice(metric_uses_labels=True))
    return finding.model_copy(update={"suggestions": finding.suggestions + drift_suggestions})


def check_baseline_model(comparison: BaselineSummary, excludes_seen_rows: bool) -> Finding:
    """Fail if the model's log loss is significantly higher than the baseline model's."""
    difference = comparison["log_loss_difference"]
    lower, upper = comparison["intervals"]["log_loss_difference"]
    is_worse = lower > BASELINE_MODEL_TOLERANCE
    if is_worse:
        verdict = "worse than"
    elif upper < -BASELINE_MODEL_TOLERANCE:
        verdict = "better than"
    else:
        verdict = "not significantly different from"
    rows_text = "the same rows"
    if excludes_seen_rows:
        rows_text = f"{comparison['compared_rows']:,} rows that neither was trained on"
    message = (
        f"The model is {verdict} {comparison['model_dir']}: on {rows_text} its log loss "
        f"differs by {difference:+.4f} (95% interval {lower:+.4f} to {upper:+.4f})."
    )
    check = Check("worse_than_baseline", "Keep the baseline model in production.", severity="fail")
    return check.to_finding(is_worse, message, difference=difference, interval=[lower, upper])


def check_unseen_labels(
    unseen_counts: Counter[str], scores: Scores, classes: tuple[str, ...]
) -> Finding:
    """Report the rows of `scores` whose label is not in `classes`. `unseen_counts` names them."""
    code = "label_unseen"
    if not unseen_counts:
        return make_finding(code, "pass", "Every label was in training.")
    row_count = (scores.labels or {})[UNSEEN_CLASS_NAME]
    most_common = dict(unseen_counts.most_common(MAX_REPORTED_UNSEEN_LABELS))
    message = (
        f"Counted {format_count(row_count, 'row')} of {scores.rows:,} as errors, with a predicted "
        f"probability of 0: {format_unseen_label_message(next(iter(most_common)), classes)}."
    )
    advice: list[Text] = [
        "If the class is new, train on rows that include it; otherwise fix the labels.",
        t"To leave these rows out, pass {Option('on_bad_row', 'skip')}.",
    ]
    status: Status = "fail" if row_count > MAX_UNSEEN_LABEL_FRACTION * scores.rows else "warn"
    return make_finding(code, status, message, advice, rows=row_count, unseen=most_common)


def _format_rate_with_interval(rate: float, true_positive_count: float) -> str:
    """Format a precision or recall `rate`, whose numerator is `true_positive_count`."""
    denominator = true_positive_count / max(rate, 1e-12)
    lower, upper = compute_wilson_interval(rate, max(denominator, 1))
    return f"{rate:.3f} (95% interval {lower:.3f} to {upper:.3f})"


def check_threshold_support(rule: str, point: OperatingPoint, positive_class: str) -> Finding:
    """Report the operating `point` that `rule` selected, and warn if it has few true positives."""
    precision = _format_rate_with_interval(point.precision, point.true_positive_count)
    recall = _format_rate_with_interval(point.recall, point.true_positive_count)
    message = (
        f"For {rule}, the threshold for {quote_text(positive_class)} is {point.threshold:.4g}. "
        f"On the validation set, precision is {precision} and recall is {recall}."
    )
    check = Check(
        "threshold",
        f"The threshold is based on fewer than {MIN_THRESHOLD_TRUE_POSITIVES} true positives, "
        "so check it on new labelled data.",
    )
    return check.to_finding(
        point.true_positive_count < MIN_THRESHOLD_TRUE_POSITIVES,
        message,
        threshold=point.threshold,
        precision=point.precision,
        recall=point.recall,
    )


def check_undefined_metrics(scores: Scores) -> Finding:
    undefined_metrics = [name for name, value in scores.metrics.items() if value is None]
    present_class_count = sum(count > 0 for count in (scores.labels or {}).values())
    advice: Text
    if present_class_count == 1:
        reason = "the rows have only one class"
        advice = "Evaluate on rows of every class."
    else:
        reason = "no row is predicted to be positive"
        advice = t"Pass {Option('threshold', 'f1')}."
    check = Check("metric_undefined", advice, "Every metric is defined for these rows.")
    message = f"Not defined, because {reason}: {', '.join(undefined_metrics)}."
    return check.to_finding(undefined_metrics, message, metrics=undefined_metrics)


def check_class_prior_baseline(excess_loss: WeightedMean, scores: Scores) -> Finding:
    """Fail if the model is significantly worse than predicting the training class fractions.

    `excess_loss` is the model's log loss minus that baseline's, accumulated per row.
    """
    check = Check(
        "worse_than_guessing",
        "Do not rely on the model for these rows.",
        pass_message="The model is no worse than the class-prior baseline.",
        severity="fail",
    )
    if scores.metrics["auc"] is None or scores.rows < MIN_CLASS_PRIOR_ROWS:
        return check.to_skipped_finding(
            f"The comparison with the class-prior baseline needs {MIN_CLASS_PRIOR_ROWS} rows "
            "and two classes."
        )
    log_loss = scores.metrics["log_loss"] or 0
    _, upper = excess_loss.compute_confidence_interval()
    standard_error = (upper - excess_loss.value) / Z_95
    is_worse = excess_loss.value > MIN_CLASS_PRIOR_Z_SCORE * standard_error + CLASS_PRIOR_TOLERANCE
    message = (
        f"The model is worse than the class-prior baseline: its log loss is {log_loss:.4f}, and "
        f"always predicting the training class fractions gives {log_loss - excess_loss.value:.4f}."
    )
    return check.to_finding(is_worse, message, excess=excess_loss.value)
