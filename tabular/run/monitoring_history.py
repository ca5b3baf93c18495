"""Query the evaluation and monitoring entries in a run's history."""

from typing import Any

from tabular.run.directory import Run
from tabular.validation.estimate_reliability import MAX_RELIABLE_DRIFT

HistoryEntry = dict[str, Any]
EVALUATION_EVENT = "evaluation"
MONITORING_EVENT = "monitoring"


def read_entries(run: Run) -> list[HistoryEntry]:
    return list(run.read_events(EVALUATION_EVENT, MONITORING_EVENT))


def select_latest_entries(history: list[HistoryEntry]) -> list[HistoryEntry]:
    """Return the latest entry of each event type in `history`, newest first.

    Both types count, because a later unlabelled check does not clear a gate that failed on labels.
    """
    last_index_by_event = {entry["event"]: index for index, entry in enumerate(history)}
    return [history[index] for index in sorted(last_index_by_event.values(), reverse=True)]


def find_last_valid_evaluation(run: Run) -> HistoryEntry | None:
    """Return the latest evaluation with no broken column and drift within MAX_RELIABLE_DRIFT."""
    for entry in reversed(list(run.read_events(EVALUATION_EVENT))):
        metrics = entry["metrics"]
        has_broken_column = any(finding["code"] == "broken_column" for finding in entry["findings"])
        if metrics and not has_broken_column and (metrics.get("drift") or 0) <= MAX_RELIABLE_DRIFT:
            return entry
    return None
