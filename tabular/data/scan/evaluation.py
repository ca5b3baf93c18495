"""Scan separate evaluation data with the schema of the training data."""

from dataclasses import dataclass

from tabular.config import ReadOptions
from tabular.data.files.source import Source
from tabular.data.scan import scan
from tabular.data.scan.statistics import ScanStatistics
from tabular.data.values.decode import ReadPlan
from tabular.schema import Schema
from tabular.util.deadline import Deadline


@dataclass(frozen=True)
class EvaluationData:
    """Scanned evaluation sources, and the plan with which to read them again."""

    sources: list[Source]
    plan: ReadPlan
    statistics: ScanStatistics


def scan_evaluation_data(
    sources: list[Source],
    schema: Schema,
    training_statistics: ScanStatistics,
    options: ReadOptions,
    deadline: Deadline,
) -> EvaluationData:
    """Scan `sources`, which may lack the weight column and the columns that `schema` ignores."""
    optional_columns = {column.name for column in schema.select_columns("ignored")}
    optional_columns.add(schema.weight or "")
    # Decode as in training, so that a row in both datasets has the same fingerprint.
    plan = ReadPlan(training_statistics.decode_schema, options, optional_columns=optional_columns)
    statistics = scan.run_scan_pass(
        sources, plan, training_statistics.identifier_candidates, None, deadline
    )
    return EvaluationData(sources, plan, scan.require_rows(statistics, sources))
