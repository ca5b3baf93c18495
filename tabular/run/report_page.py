"""Render a run as one self-contained HTML page."""

from pathlib import Path
from typing import NamedTuple

from tabular.errors import format_names
from tabular.findings import Status
from tabular.report import charts, histograms, tables
from tabular.report.html import TEMPLATE_ENVIRONMENT
from tabular.run import monitoring_history
from tabular.run.directory import Run, RunState
from tabular.run.monitoring_history import HistoryEntry

MAX_PLOTTED_ENTRIES = 500
MAX_LISTED_ENTRIES = 20
MAX_LISTED_FILES = 2  # per entry
TIMESTAMP_LENGTH = len("YYYY-MM-DD hh:mm")
METRIC_LABELS = {
    "accuracy": "accuracy",
    "auc": "AUC",
    **tables.ESTIMATED_METRIC_DISPLAY_NAMES,
    "drift": "drift",
}
UNRELIABLE_ESTIMATE_CODES = {"broken_column", "estimate_doubtful"}


class _Headline(NamedTuple):
    status: Status
    text: str


class _EntrySummary(NamedTuple):
    """The formatted fields that identify a history entry."""

    time: str
    data: str
    step: str
    row_count: str


def _summarize_entry(entry: HistoryEntry) -> _EntrySummary:
    file_names = (Path(path).name for path in entry["data"])
    return _EntrySummary(
        time=entry["time"][:TIMESTAMP_LENGTH].replace("T", " "),
        data=format_names(file_names, MAX_LISTED_FILES).replace('"', ""),
        step=tables.format_metric_value(entry["step"]),
        row_count=tables.format_metric_value(entry["rows"]),
    )


def _format_history_row(entry: HistoryEntry) -> list[str]:
    metric_values = [entry["metrics"].get(metric) for metric in METRIC_LABELS]
    return [
        *_summarize_entry(entry),
        *("" if value is None else tables.format_metric_value(value) for value in metric_values),
        ", ".join(dict.fromkeys(finding["code"] for finding in entry["findings"])),
    ]


def _build_history_table(history: list[HistoryEntry]) -> tables.ReportTable:
    header = ["time (UTC)", "data", "step", "rows", *METRIC_LABELS.values(), "findings"]
    rows = [_format_history_row(entry) for entry in reversed(history[-MAX_LISTED_ENTRIES:])]
    return tables.ReportTable("Latest checks", header, rows)


def _build_preview_table(preview: dict[str, list[str]]) -> tables.ReportTable:
    """Return `preview` transposed: a table row for each column, a table column for each row."""
    rows = [[column_name, *cells] for column_name, cells in preview.items()]
    example_count = len(next(iter(preview.values()), []))
    header = ["", *(f"row {index + 1}" for index in range(example_count))]
    note = "Numbers are centered on the median and scaled; categories are vocabulary entries."
    return tables.ReportTable("Encoded rows", header, rows, note)


def _remove_unreliable_estimates(entry: HistoryEntry) -> HistoryEntry:
    """Return `entry` with its estimated metrics set to None if a finding invalidates them.

    Broken input makes a model overconfident, which inflates the estimates.
    """
    if not any(finding["code"] in UNRELIABLE_ESTIMATE_CODES for finding in entry["findings"]):
        return entry
    metrics = entry["metrics"] | dict.fromkeys(tables.ESTIMATED_METRIC_DISPLAY_NAMES)
    return entry | {"metrics": metrics}


def _choose_headline(state: RunState, latest_entries: list[HistoryEntry]) -> _Headline:
    training_statuses = {finding.status for finding in state.result.findings}
    if "fail" in training_statuses:
        return _Headline("fail", "this run failed")

    # In strict mode an entry can fail on warnings alone.
    failed_entry_findings = [
        finding for entry in latest_entries if not entry["ok"] for finding in entry["findings"]
    ]
    failed_codes = {
        finding["code"] for finding in failed_entry_findings if finding["status"] == "fail"
    }
    if "broken_column" in failed_codes:
        return _Headline("fail", "its input is broken")
    if "gate" in failed_codes:
        return _Headline("fail", "a gate has failed")
    if failed_entry_findings:
        return _Headline("fail", "its last check failed")

    if state.status == "training":
        return _Headline("skipped", "training has not finished")
    if any(entry["findings"] for entry in latest_entries):
        return _Headline("warn", "its last check has warnings")
    if latest_entries:
        return _Headline("pass", "its last check passed")
    if "warn" in training_statuses:
        return _Headline("warn", "trained, with warnings")
    return _Headline("pass", "trained, and every check passed")


def render_report_page(run: Run, state: RunState) -> str:
    result = state.result
    history = [
        _remove_unreliable_estimates(entry) for entry in monitoring_history.read_entries(run)
    ]
    latest_entries = monitoring_history.select_latest_entries(history)
    # Oldest first, so that the newest entry for a column takes precedence.
    drifted_columns = {
        name: drift
        for entry in reversed(latest_entries)
        for name, drift in entry.get("drifted", {}).items()
    }
    monitoring_charts: list[charts.Chart] = []
    if len(history) > 1:
        monitoring_charts += charts.build_monitoring_charts(history[-MAX_PLOTTED_ENTRIES:], result)
    columns = result.columns if result.training else {}
    return TEMPLATE_ENVIRONMENT.get_template("page.html").render(
        view=result.to_view(),
        run_name=run.name,
        headline=_choose_headline(state, latest_entries),
        latest_entries=[(entry, _summarize_entry(entry)) for entry in latest_entries],
        metric_labels=METRIC_LABELS,
        drifted_columns=drifted_columns,
        monitoring_charts=monitoring_charts,
        history_table=_build_history_table(history),
        training_charts=charts.build_training_charts(
            result, run.read_checkpoint_records(), run.load_profile()
        ),
        importance=result.importance,
        column_table=tables.build_column_table(columns, result.rows),
        histogram_paths=[histograms.build_svg_path(column) for column in columns.values()],
        preview_table=_build_preview_table(state.details.preview),
    )
