"""Add a result of `evaluate` or `monitor` to its run's history."""

from itertools import islice
from typing import Any

from tabular.findings import select_failures
from tabular.results import EvaluateResult, MonitorResult
from tabular.run import monitoring_history
from tabular.run.directory import Run
from tabular.util.progress import logger

MAX_RECORDED_DRIFT_COLUMNS = 6
RECORDED_FIELDS = {"step", "data", "rows", "metrics", "intervals", "threshold", "predicted"}


def get_event_type(has_labels: bool) -> str:
    """Return the history's event type for a result of `evaluate` or, without labels, `monitor`."""
    if has_labels:
        return monitoring_history.EVALUATION_EVENT
    return monitoring_history.MONITORING_EVENT


def _serialize_result(result: MonitorResult) -> dict[str, Any]:
    fields = result.model_dump(mode="json", include=RECORDED_FIELDS)
    harmful_drift = (
        (name, column) for name, column in result.drifted.items() if column["status"] != "harmless"
    )
    fields["drifted"] = dict(islice(harmful_drift, MAX_RECORDED_DRIFT_COLUMNS))
    fields["findings"] = [
        finding.model_dump(mode="json") for finding in select_failures(result.findings, strict=True)
    ]
    return fields


def record_result[R: MonitorResult](run: Run, result: R, **extra_fields: Any) -> R:
    """Append `result` and `extra_fields` to the history of `run`, and return `result`.

    A write error is only logged, so that a read-only run can still be evaluated.
    """
    if not run.exists:  # a pickled model can outlive its run directory
        return result
    event_type = get_event_type(has_labels=isinstance(result, EvaluateResult))
    fields = _serialize_result(result)
    latest_entries = monitoring_history.select_latest_entries(monitoring_history.read_entries(run))
    was_ok = all(entry["ok"] for entry in latest_entries)
    try:
        run.append_event(event_type, ok=result.ok, **fields, **extra_fields)
        if not (result.ok and was_ok):  # otherwise the report's pass or fail status is still valid
            from tabular.commands.report import write_report

            write_report(run, None)
    except OSError as error:
        is_report_error = error.filename and error.filename.endswith(".html")
        destination = "report" if is_report_error else "history"
        logger.warning(
            f"{run.path} cannot be written to, so this result is not in its {destination}."
        )
    return result
