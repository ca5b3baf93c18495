"""The result of each command, and the exception for a failed check."""

from typing import Any, Self

from pydantic import BaseModel, Field

from tabular.errors import CHECK_FAILED_EXIT_CODE, Problem, TabularError, format_count, format_names
from tabular.findings import Cause, Finding, select_failures
from tabular.messages import Interface, make_message
from tabular.report import tables, text
from tabular.report.tables import ResultView
from tabular.schema import ColumnProfile
from tabular.scores import (
    BaselineSummary,
    DriftedColumn,
    Metrics,
    Scores,
    SliceSummary,
    SplitSummary,
    TrainingSummary,
    TypicalPrediction,
)

# The fields of ColumnProfile that only drift detection uses, which `to_dict` omits.
DRIFT_ONLY_FIELDS = {"edges", "shares", "rows_of_one_value", "rows_of_one_level", "rows_of_one_gap"}


class Result(BaseModel, protected_namespaces=()):
    """The base class of results. A result prints as the command's text output.

    Attributes:
        findings: The results of the checks.
        strict: Whether warnings count as failures.
    """

    findings: list[Finding] = []
    strict: bool = Field(False, exclude=True)

    @property
    def ok(self) -> bool:
        """Whether no check failed or, if `strict`, warned."""
        return not select_failures(self.findings, self.strict)

    def raise_if_failed(self) -> Self:
        """Return this result if it is `ok`, and raise CheckFailed otherwise."""
        if not self.ok:
            raise CheckFailed(self)
        return self

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that the command line prints, which omits unset fields."""
        fields = self.model_dump(mode="json", include=self.model_fields_set | {"findings"})
        for name, column in fields.get("columns", {}).items():
            public_fields = {
                key: value
                for key, value in column.items()
                if value is not None and key not in DRIFT_ONLY_FIELDS
            }
            fields["columns"][name] = public_fields | {"missing": column["missing"]}
        return {key: value for key, value in fields.items() if value not in (None, {})}

    def to_view(self) -> ResultView:
        """Return the lines, tables and findings that the text and HTML renderers display."""
        return ResultView(self.findings)

    def render(self, interface: Interface) -> str:
        """Return the result as text, with options in the syntax of `interface`."""
        return text.render_text(self.to_view(), interface)

    def __repr__(self) -> str:
        return self.render("python")

    __str__ = __repr__

    def _repr_html_(self) -> str:
        from tabular.report import html

        return html.render_fragment(self.to_view())


class CheckResult(Result):
    """The result of `check`.

    Attributes:
        data: The names of the files or tables that were read.
        rows: The number of usable rows.
        skipped_rows: The number of bad rows that were skipped.
        unlabelled_rows: The number of rows whose label is missing.
        labels: The row count of each class, or None if there are too many classes to count.
        columns: The statistics of each column.
        split: How the validation set is selected.
    """

    data: list[str] = []
    rows: int = 0
    skipped_rows: int = 0
    unlabelled_rows: int = 0
    labels: dict[str, int] | None = None
    columns: dict[str, ColumnProfile] = {}
    split: SplitSummary | None = None

    def to_view(self) -> ResultView:
        if not self.rows:
            return super().to_view()
        lines = [
            tables.format_dataset_shape(self.rows, self.columns),
            *tables.format_label_distribution(self.labels),
        ]
        column_table = tables.build_column_table(self.columns, self.rows)
        return ResultView(self.findings, lines, [column_table])


class TrainResult(CheckResult, Scores):
    """The result of `train`, with the attributes of CheckResult and Scores.

    `rows` and `labels` count all of the data. The metrics are measured on the validation set.

    Attributes:
        model_dir: The run directory.
        step: The training step of the selected checkpoint.
        training: The settings, duration and stop reason of training.
        metrics_note: A caveat that applies to `metrics`.
        random_metrics: The metrics on a random holdout, if the validation split is not random.
        importance: Permutation importance: the increase in log loss when a column is shuffled.
    """

    model_dir: str | None = None
    step: int | None = None
    training: TrainingSummary | None = None
    metrics_note: str | None = None
    random_metrics: Metrics | None = None
    importance: dict[str, float] = {}

    def to_view(self) -> ResultView:
        view = super().to_view()
        if not self.training:
            return view
        title = f"Scores on {self.training['held_out_rows'] or 0:,} held-out rows"
        score_tables = tables.build_score_tables(
            title, self, self.metrics_note or "", "random rows", self.random_metrics
        )
        importance_tables = tables.build_importance_tables(self.importance)
        lines = tables.format_training_summary(self.training, self.step, self.positive_class)
        return view._replace(
            summary_lines=[*view.summary_lines, *lines],
            tables=[*score_tables[:1], *importance_tables, *score_tables[1:]],
            footer=f"Report: {self.model_dir}/report.html",
            has_rare_positives=self.positive_class is not None and tables.has_rare_positives(self),
        )


class DiagnoseResult(TrainResult):
    """The result of `diagnose`, including the run's result or that of the data check, if any.

    Attributes:
        causes: The candidate causes of the findings, each with a verdict.
    """

    causes: list[Cause] | None = None

    def to_view(self) -> ResultView:
        return super().to_view()._replace(causes=self.causes or [])


class MonitorResult(Result):
    """The result of `monitor`.

    Attributes:
        model_dir: The run directory.
        step: The training step of the model.
        data: The names of the files or tables that were read.
        rows: The number of rows that were scored.
        skipped_rows: The number of bad rows that were skipped.
        metrics: The metrics estimated without labels, and `drift`.
        predicted: The number of rows predicted as each class.
        drifted: The columns that drifted, in descending order of effect on the predictions.
        slices: The metrics for each column in `by`, and then for each of its values.
        threshold: The decision threshold, if one is set.
        positive_class: The positive class of a binary model.
    """

    model_dir: str | None = None
    step: int
    data: list[str]
    rows: int = 0
    skipped_rows: int = 0
    metrics: Metrics = {}
    predicted: dict[str, int] = {}
    drifted: dict[str, DriftedColumn] = {}
    slices: dict[str, dict[str, SliceSummary]] | None = None
    threshold: float | None = None
    positive_class: str | None = None

    def _format_class_distribution(self) -> list[str]:
        return tables.format_label_distribution(self.predicted, "Predicted")

    def _build_metric_tables(self) -> list[tables.ReportTable]:
        return [tables.build_estimated_metrics_table(self.metrics)]

    def _select_slice_metrics(self) -> dict[str, str]:
        return tables.ESTIMATED_METRIC_DISPLAY_NAMES

    def to_view(self) -> ResultView:
        if not self.rows:
            return super().to_view()
        heading = format_count(self.rows, "row")
        if len(self.data) == 1:
            heading += f" of {self.data[0]}, scored by the model of step {self.step:,}"
        lines = [
            heading,
            *self._format_class_distribution(),
            *tables.format_threshold_summary(self.threshold, self.positive_class),
        ]
        report_tables = self._build_metric_tables()
        report_tables += tables.build_drift_tables(self.drifted, self.metrics["drift"])
        for column_name, slices in (self.slices or {}).items():
            report_tables.append(
                tables.build_slice_table(column_name, slices, self._select_slice_metrics())
            )
        return ResultView(self.findings, lines, report_tables)


class EvaluateResult(MonitorResult, Scores):
    """The result of `evaluate`, with the attributes of MonitorResult and Scores.

    Attributes:
        unlabelled_rows: The number of rows whose label is missing.
        baseline: The comparison with the `baseline` model, if one was given.
    """

    unlabelled_rows: int = 0
    baseline: BaselineSummary | None = None

    def _format_class_distribution(self) -> list[str]:
        return tables.format_label_distribution(self.labels)

    def _build_metric_tables(self) -> list[tables.ReportTable]:
        baseline_metrics = self.baseline["metrics"] if self.baseline else None
        return tables.build_score_tables("Scores", self, "", "baseline model", baseline_metrics)

    def _select_slice_metrics(self) -> dict[str, str]:
        return tables.select_primary_metrics(self)


class OutputResult(Result):
    """The result of `export` and `report`.

    Attributes:
        model_dir: The run directory.
        step: The training step of the model.
        output: The path that was written.
        threshold: The decision threshold, if one is set.
        positive_class: The positive class of a binary model.
    """

    model_dir: str | None = None
    step: int | None = None
    output: str
    threshold: float | None = None
    positive_class: str | None = None

    def to_view(self) -> ResultView:
        threshold_lines = tables.format_threshold_summary(self.threshold, self.positive_class)
        return ResultView(self.findings, [*threshold_lines, f"Wrote {self.output}"])


class PredictResult(OutputResult):
    """The result of `predict` with an output file, with the attributes of OutputResult.

    Attributes:
        rows: The number of rows that have a prediction.
        skipped_rows: The number of bad rows, which are written without a prediction.
        typical: With `explain`, the reference row of the attributions and its probabilities.
    """

    rows: int
    skipped_rows: int
    typical: TypicalPrediction | None = None

    def to_view(self) -> ResultView:
        view = super().to_view()
        return view._replace(summary_lines=[format_count(self.rows, "row"), *view.summary_lines])


class ShardResult(Result):
    """The result of `shard`.

    Attributes:
        output: The directory that was written.
        rows: The number of rows written.
        skipped_rows: The number of bad rows that were skipped.
        shards: The number of files written.
        header: The column names.
    """

    output: str
    rows: int
    skipped_rows: int
    shards: int
    header: list[str]

    def to_view(self) -> ResultView:
        lines = [
            f"{format_count(self.rows, 'row')} in {format_count(self.shards, 'shard')}",
            f"Header: {format_names(self.header)}",
            f"Wrote {self.output}",
        ]
        return ResultView(self.findings, lines)


class DoctorResult(Result):
    """The result of `doctor`. `environment` holds package versions and hardware resources."""

    environment: dict[str, Any]

    def to_view(self) -> ResultView:
        lines = [
            tables.format_environment_entry(name, value) for name, value in self.environment.items()
        ]
        return ResultView(self.findings, lines)


class CheckFailed(TabularError):
    """A check or a gate failed.

    Attributes:
        result: The result that holds the failed findings.
        findings: All of the findings of `result`.
    """

    exit_code = CHECK_FAILED_EXIT_CODE

    def __init__(self, result: Result) -> None:
        problems = []
        for finding in select_failures(result.findings, result.strict):
            cause = make_message(f"{finding.code}: {finding.message}")
            problems.append(Problem(cause, finding.suggestions, finding.evidence))
        self._set_problems(problems)
        self.result = result
        self.findings = result.findings
