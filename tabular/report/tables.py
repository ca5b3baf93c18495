"""Summary lines and tables of a result, shared by the text and HTML renderers."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tabular.errors import format_count
from tabular.findings import Cause, Finding
from tabular.schema import ColumnProfile
from tabular.scores import DriftBin, DriftedColumn, Metrics, Scores, SliceSummary, TrainingSummary

METRIC_DISPLAY_NAMES = {
    "accuracy": "accuracy",
    "log_loss": "log loss",
    "auc": "AUC",
    "pr_auc": "PR AUC",
    "balanced_accuracy": "balanced accuracy",
    "calibration_error": "calibration error",
}
ESTIMATED_METRIC_DISPLAY_NAMES = {
    "expected_accuracy": "expected accuracy",
    "expected_auc": "expected AUC",
}

# If the majority class has more of the rows, accuracy barely differs from the class prior's.
MAX_INFORMATIVE_BASELINE_ACCURACY = 0.85

MAX_CONFUSION_MATRIX_CLASSES = 12
MAX_LISTED_MISCLASSIFICATIONS = 10
MAX_LISTED_CLASSES = 6
MAX_LISTED_FEATURES = 5
MAX_LISTED_CATEGORIES = 4

MAX_CLASS_NAME_LENGTH = 30
MAX_CATEGORY_LENGTH = 20
MAX_BIN_NAME_LENGTH = 24

SECONDS_PER_DAY = 86_400


class ReportTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    has_bar_chart: bool = False  # page.html draws a bar chart instead of this table


class ResultView(NamedTuple):
    """The content of a result, independent of the output format."""

    findings: list[Finding]
    summary_lines: Sequence[str] = ()
    tables: Sequence[ReportTable] = ()
    causes: Sequence[Cause] = ()
    footer: str = ""
    has_rare_positives: bool = False  # in a binary model's validation set

    @property
    def status_summary(self) -> str:
        counts = Counter(finding.status for finding in self.findings)
        parts = [
            f"{counts['fail']} failed",
            format_count(counts["warn"], "warning"),
            f"{counts['pass']} passed",
        ]
        if counts["skipped"]:
            parts.append(f"{counts['skipped']} skipped")
        return ", ".join(parts)


def format_metric_value(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"


def format_dataset_shape(row_count: int, columns: dict[str, ColumnProfile]) -> str:
    kind_counts = Counter(column.kind for column in columns.values())
    column_summary = ", ".join(f"{count:,} {kind}" for kind, count in kind_counts.items())
    return f"{format_count(row_count, 'row')}; columns: {column_summary}"


def format_label_distribution(
    class_counts: dict[str, int] | None, title: str = "Labels"
) -> list[str]:
    """Return one line with the most frequent classes, or no line if there are no counts."""
    if not class_counts:
        return []
    row_count = sum(class_counts.values())
    fractions = ", ".join(
        f"{name[:MAX_CLASS_NAME_LENGTH]} {count / row_count:.1%}"
        for name, count in Counter(class_counts).most_common(MAX_LISTED_CLASSES)
    )
    line = f"{title}: {fractions}"
    if len(class_counts) > MAX_LISTED_CLASSES:
        line += f" and {len(class_counts) - MAX_LISTED_CLASSES:,} more"
    return [line]


def format_training_summary(
    training: TrainingSummary, model_step: int | None, positive_class: str | None
) -> list[str]:
    """Return the lines that describe `training`. `model_step` is the step of the final model."""
    progress_line = (
        f"Trained {training['steps']:,} steps ({training['epochs']:.1f} epochs) "
        f"from {training['input']}"
    )
    if training["rows_per_second"]:
        progress_line += f" at {training['rows_per_second']:,.0f} rows/s"
    stop_line = f"Stopped because {training['stop_reason']}"
    # A later step belongs to the refit on all the rows, not to a checkpoint of this training.
    if model_step is not None and model_step <= training["steps"]:
        stop_line += f"; kept step {model_step:,}"
    threshold_lines = format_threshold_summary(training["threshold"], positive_class)
    return [progress_line, stop_line, *threshold_lines]


def format_threshold_summary(threshold: float | None, positive_class: str | None) -> list[str]:
    if threshold is None:
        return []
    return [f"Predicts {positive_class} at a probability threshold of {threshold:.4g}"]


def format_environment_entry(name: str, value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{key} {item}" for key, item in value.items()]
    if isinstance(value, list):
        value = ", ".join(value) or "none"
    return f"{name.replace('_', ' ')}: {value}"


def _compute_baseline_pr_auc(scores: Scores) -> float | None:
    """Return the PR AUC of a constant score: the mean weighted fraction of the ranked classes."""
    if scores.metrics.get("pr_auc") is None or not scores.per_class or not scores.confusion_matrix:
        return None
    class_weights = np.sum(scores.confusion_matrix, axis=1)
    if scores.positive_class is None:
        return 1 / int(np.count_nonzero(class_weights))
    positive_index = list(scores.per_class).index(scores.positive_class)
    return float(class_weights[positive_index] / class_weights.sum())


def has_rare_positives(scores: Scores) -> bool:
    """Return whether one class has most of the rows, and PR AUC describes the other classes."""
    baseline_pr_auc = _compute_baseline_pr_auc(scores)
    baseline_accuracy = scores.metrics.get("baseline_accuracy") or 0
    return (
        baseline_pr_auc is not None
        and baseline_pr_auc < MAX_INFORMATIVE_BASELINE_ACCURACY < baseline_accuracy
    )


def select_primary_metrics(scores: Scores) -> dict[str, str]:
    """Return the display names of the metrics that summarize `scores`, most informative first."""
    names = ("pr_auc" if has_rare_positives(scores) else "accuracy", "log_loss", "auc")
    return {name: METRIC_DISPLAY_NAMES[name] for name in names}


def build_score_tables(
    title: str,
    scores: Scores,
    note: str,
    comparison_name: str,
    comparison_metrics: Metrics | None,
) -> list[ReportTable]:
    """Return the tables of metrics, of classes and of the confusion matrix.

    `comparison_metrics`, if given, fill an extra column with the header `comparison_name`.
    """
    if not scores.metrics:
        return []
    header = ["", "model", "95% interval", "class prior"]
    if comparison_metrics:
        header.append(comparison_name)
    intervals = scores.intervals or {}
    rows = []
    metrics = {"baseline_pr_auc": _compute_baseline_pr_auc(scores)} | scores.metrics
    for metric, display_name in (select_primary_metrics(scores) | METRIC_DISPLAY_NAMES).items():
        baseline_value = metrics.get(f"baseline_{metric}")
        row = [
            display_name,
            format_metric_value(scores.metrics[metric]),
            "–".join(f"{bound:.3f}" for bound in intervals.get(metric, [])),
            "" if baseline_value is None else format_metric_value(baseline_value),
        ]
        if comparison_metrics:
            row.append(format_metric_value(comparison_metrics[metric]))
        rows.append(row)
    return [ReportTable(title, header, rows, note), *_build_class_tables(scores)]


def build_importance_tables(importance: dict[str, float]) -> list[ReportTable]:
    """Return a table of the first features in `importance`, or none if no value is positive."""
    rows = [
        [name, f"{loss_increase:+.4f}"]
        for name, loss_increase in list(importance.items())[:MAX_LISTED_FEATURES]
        if loss_increase > 0
    ]
    if not rows:
        return []
    header = ["", "log loss increase"]
    return [ReportTable("Permutation importance", header, rows, has_bar_chart=True)]


def _format_weighted_count(count: float) -> str:
    return f"{count:,.6g}" if count % 1 else f"{int(count):,}"


def _build_confusion_table(
    title: str, class_names: list[str], matrix: list[list[float]]
) -> ReportTable:
    """Return `matrix` as a table, or its largest off-diagonal cells if it has many classes."""
    if len(class_names) <= MAX_CONFUSION_MATRIX_CLASSES:
        rows = [
            [name, *map(_format_weighted_count, counts)]
            for name, counts in zip(class_names, matrix, strict=True)
        ]
        return ReportTable(title, ["actual \\ predicted", *class_names], rows)
    misclassifications = [
        (count, class_names[actual_index], class_names[predicted_index])
        for actual_index, counts in enumerate(matrix)
        for predicted_index, count in enumerate(counts)
        if count and actual_index != predicted_index
    ]
    misclassifications.sort(reverse=True)
    rows = [
        [actual, predicted, f"{count:,.0f}"]
        for count, actual, predicted in misclassifications[:MAX_LISTED_MISCLASSIFICATIONS]
    ]
    return ReportTable(f"{title}: most frequent errors", ["actual", "predicted", "rows"], rows)


def _build_class_tables(scores: Scores) -> list[ReportTable]:
    if not scores.per_class or not scores.confusion_matrix:
        return []
    rows = [
        [name, *map(format_metric_value, metrics.values())]
        for name, metrics in scores.per_class.items()
    ]
    row_count = sum(metrics["rows"] or 0 for metrics in scores.per_class.values())
    is_weighted = sum(map(sum, scores.confusion_matrix)) != row_count
    title = "Weighted confusion matrix" if is_weighted else "Confusion matrix"
    return [
        ReportTable("Classes", ["", "rows", "precision", "recall", "F1", "AUC"], rows),
        _build_confusion_table(title, list(scores.per_class), scores.confusion_matrix),
    ]


def _format_date(epoch_seconds: float) -> str:
    return str(np.datetime64(int(epoch_seconds // SECONDS_PER_DAY), "D"))


def _format_column_values(column: ColumnProfile) -> str:
    """Return the reason that `column` is excluded, its most frequent categories, or its range."""
    if column.reason:
        return f"excluded: {column.reason}"
    if column.top:
        categories = [
            category[:MAX_CATEGORY_LENGTH] for category in list(column.top)[:MAX_LISTED_CATEGORIES]
        ]
        if (column.distinct or 0) > MAX_LISTED_CATEGORIES:
            categories.append("…")
        return ", ".join(categories)
    if column.kind in ("text", "categorical"):
        return ""
    if column.kind == "date" and column.minimum is not None and column.maximum is not None:
        return f"{_format_date(column.minimum)} to {_format_date(column.maximum)}"
    bounds = (column.minimum, column.maximum)
    return " to ".join("infinite" if bound is None else f"{bound:.7g}" for bound in bounds)


def build_column_table(columns: dict[str, ColumnProfile], row_count: int) -> ReportTable:
    rows = [
        [
            name,
            column.kind,
            "" if column.missing is None else f"{column.missing / row_count:.1%}",
            f"{column.distinct:,}" if column.top else "",
            _format_column_values(column),
        ]
        for name, column in columns.items()
    ]
    return ReportTable("Columns", ["", "kind", "missing", "distinct", "values"], rows)


def build_slice_table(
    column_name: str, slices: dict[str, SliceSummary], display_names: dict[str, str]
) -> ReportTable:
    """Return the metrics that are the keys of `display_names`, for each value of a column."""
    rows = [
        [
            value,
            format_metric_value(summary["rows"]),
            *(format_metric_value(summary["metrics"][metric]) for metric in display_names),
        ]
        for value, summary in slices.items()
    ]
    return ReportTable(f"By {column_name}", ["", "rows", *display_names.values()], rows)


def build_estimated_metrics_table(metrics: Metrics) -> ReportTable:
    rows = [
        [display_name, format_metric_value(metrics[metric])]
        for metric, display_name in ESTIMATED_METRIC_DISPLAY_NAMES.items()
    ]
    rows.append(["drift", format_metric_value(metrics["drift"])])
    note = "Estimated from the predicted probabilities, assuming no concept drift."
    return ReportTable("Estimated metrics", ["", "model"], rows, note)


def build_drift_tables(
    drifted_columns: dict[str, DriftedColumn], overall_effect: float | None
) -> list[ReportTable]:
    """Return a table of `drifted_columns`, or none if there are no such columns."""
    if not drifted_columns:
        return []
    header = ["", "", "effect", "largest change"]
    rows = [
        [
            name,
            drift["status"],
            f"{drift['effect']:.2f}",
            format_largest_bin_increase(drift["bins"]),
        ]
        for name, drift in drifted_columns.items()
    ]
    note = (
        f"Together they shift the predictions by {overall_effect or 0:.2f} of their usual spread."
    )
    return [ReportTable("Drifted columns", header, rows, note, has_bar_chart=True)]


def format_largest_bin_increase(bins: list[DriftBin]) -> str:
    """Describe the bin whose fraction of the rows has increased most since training."""
    largest = max(bins, key=lambda drift_bin: drift_bin["now"] - drift_bin["then"])
    bin_name = largest["values"][:MAX_BIN_NAME_LENGTH]
    return f"{bin_name}: {largest['then']:.0%} of rows, now {largest['now']:.0%}"
