"""Scan the data to determine the column kinds, compute statistics and optionally fill a cache."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from tabular.config import DataOptions
from tabular.data.files import reader
from tabular.data.files.names import normalize_name
from tabular.data.files.source import Source
from tabular.data.files.table_source import ColumnarSource
from tabular.data.scan import infer
from tabular.data.scan.initial_schema import infer_schema
from tabular.data.scan.measure import MeasuredBlock, measure_blocks
from tabular.data.scan.statistics import ScanStatistics, get_first_slot_indices
from tabular.data.scan.summaries import ScanAccumulator
from tabular.data.values.decode import ReadPlan
from tabular.data.values.parse_errors import ParseErrors
from tabular.data.values.rows import DecodedRows
from tabular.errors import InputError, Problem
from tabular.messages import Option
from tabular.schema import MAX_CLASSES, Column, Schema
from tabular.util.deadline import NO_DEADLINE, Deadline
from tabular.util.parallel import open_job_group_runner

MAX_PASSES = 4
MAX_RAW_LABEL_VALUES = 2 * MAX_CLASSES  # aliases of one class are merged only after the scan
FORMAT_FIELD_BY_KIND = {"numeric": "decimal", "date": "date_order"}


class RowSink(Protocol):
    """A consumer of the rows of a pass. It is reset at the start of each pass."""

    def reset_rows(self) -> None: ...

    def write_rows(
        self, rows: DecodedRows, row_hashes: np.ndarray, progress_fraction: float, /
    ) -> None: ...


def scan_sources(
    sources: list[Source],
    options: DataOptions,
    sink: RowSink | None = None,
    deadline: Deadline = NO_DEADLINE,
) -> ScanStatistics:
    """Infer the schema of `sources` and return their statistics.

    The data is read more than once only if a pass contradicts what the first rows showed.
    """
    schema, identifier_candidates = infer_schema(sources, options)
    plan = ReadPlan(schema, options, is_inferring_schema=True)
    for _ in range(MAX_PASSES):
        statistics = run_scan_pass(sources, plan, identifier_candidates, sink, deadline)
        revised_schema = _revise_schema(statistics, options)
        if revised_schema == plan.schema or not statistics.is_complete:
            break
        plan = replace(plan, schema=revised_schema)
    if statistics.is_complete and (problems := _find_column_problems(statistics, options)):
        raise InputError.from_problems(problems)
    statistics.decode_schema = _apply_formats(statistics.decode_schema, statistics, options)
    return require_rows(statistics, sources)


def require_rows(statistics: ScanStatistics, sources: list[Source]) -> ScanStatistics:
    """Return `statistics`, or raise InputError if the scan of `sources` kept no rows."""
    if not statistics.row_count:
        raise reader.make_no_rows_error(
            sources, statistics.unlabelled_row_count, statistics.skipped_row_count
        )
    return statistics


def run_scan_pass(
    sources: list[Source],
    plan: ReadPlan,
    identifier_candidates: set[str],
    sink: RowSink | None = None,
    deadline: Deadline = NO_DEADLINE,
) -> ScanStatistics:
    """Read `sources` once with `plan`, write the rows to `sink`, and return their statistics.

    Stops early, with `is_complete` False, if the label exceeds MAX_RAW_LABEL_VALUES values.
    """
    statistics = ScanStatistics(
        decode_schema=plan.schema, identifier_candidates=identifier_candidates
    )
    accumulator = ScanAccumulator(plan.schema)
    file_row_counts = Counter[int]()
    space_counts = np.zeros(len(accumulator.counted_columns), int)
    label_values: set[str] = set()
    decoder = None
    if sink:
        sink.reset_rows()

    blocks = (
        (block, len(block.row_hashes), block.progress_fraction)
        for block in measure_blocks(sources, plan, identifier_candidates)
    )
    with open_job_group_runner() as start_jobs:
        for block in reader.iter_with_progress("Scanning", blocks):
            statistics.add_block(block.rows, block.row_hashes, block.statistics)
            if decoder is not None and decoder is not block.decoder:
                statistics.add_formats(decoder.format_detector)
            decoder = block.decoder
            space_counts += block.space_counts
            file_row_counts.update(block.file_row_counts)
            label_values.update(block.value_counts[-1]["value"].to_pylist())
            statistics.is_complete = len(label_values) <= MAX_RAW_LABEL_VALUES

            jobs = accumulator.make_update_jobs(block)
            if sink and statistics.is_complete:
                write_job = partial(
                    sink.write_rows, block.rows, block.row_hashes, block.progress_fraction
                )
                jobs.insert(0, write_job)
            start_jobs(jobs)
            if not statistics.is_complete:
                break
            _check_deadline(deadline, block.progress_fraction)

    if decoder is None:
        raise reader.make_no_rows_error(sources)
    statistics.add_formats(decoder.format_detector)
    statistics.label_arrow_type = _get_label_arrow_type(block, plan.schema.label.name)
    statistics.space_counts = dict(
        zip(accumulator.counted_columns, space_counts.tolist(), strict=True)
    )
    statistics.file_row_counts = [
        (source.name, file_row_counts[index]) for index, source in enumerate(sources)
    ]
    statistics.value_counts = accumulator.get_value_counts()
    return statistics.model_copy(update=accumulator.to_arrays())


def _check_deadline(deadline: Deadline, progress_fraction: float) -> None:
    if deadline.remaining_seconds < 0:
        raise InputError(
            f"The time limit expired during the data scan ({progress_fraction:.0%} read); "
            "training did not start.",
            t"Pass a longer {Option('time_limit')}.",
            progress_fraction=progress_fraction,
        )


def _get_label_arrow_type(block: MeasuredBlock, label_name: str) -> str:
    """Return the label's stored type, or "" if it comes from a CSV file or a partition path."""
    source = block.decoder.source
    label_index = source.header.require_column_index(label_name)
    if isinstance(source, ColumnarSource) and label_index < len(source.stored_column_names):
        return str(block.label_type)
    return ""


def _revise_schema(statistics: ScanStatistics, options: DataOptions) -> Schema:
    """Return `statistics.decode_schema` with the corrections that the full pass calls for."""
    schema = statistics.decode_schema
    declared_names = {normalize_name(name) for name in options.numeric + options.categorical}
    slot_indices = get_first_slot_indices(schema)
    _, _, missing_counts = statistics.min_max_missing
    columns = []
    for column in schema.columns:
        is_kind_declared = normalize_name(column.name) in declared_names
        if column.name in slot_indices:
            slot_index = slot_indices[column.name]
            column = infer.revise_column(
                column,
                statistics.parse_errors.get(column.name, ParseErrors()),
                parsed_count=statistics.row_count - int(missing_counts[slot_index]),
                sample=statistics.sample.numeric_values[:, slot_index],
                is_kind_declared=is_kind_declared,
            )
        elif column.kind == "categorical" and not is_kind_declared:
            column = infer.infer_max_words(
                column, statistics.value_counts[column.name], statistics.row_count, options
            )
        columns.append(column)
    revised_schema = schema.model_copy(update={"columns": tuple(columns)})
    # A file whose format is ambiguous is read again, with the format detected in the other files.
    if any(_needs_detected_format(column, statistics) for column in schema.columns):
        return _apply_formats(revised_schema, statistics, options)
    return revised_schema


def _needs_detected_format(column: Column, statistics: ScanStatistics) -> bool:
    """Return whether a format detected in one file resolves or corrects `column` in another."""
    detected_formats = statistics.detected_formats.get(column.name, {})
    is_ambiguous = column.name in statistics.ambiguity_problems
    for field, assumed_values in statistics.assumed_formats.get(column.name, {}).items():
        detected_values = detected_formats.get(field)
        if not detected_values or getattr(column, field) is not None:
            continue
        if is_ambiguous or set(assumed_values) != {detected_values[0]}:
            return True
    return False


def _apply_formats(schema: Schema, statistics: ScanStatistics, options: DataOptions) -> Schema:
    """Return `schema` with the number and date formats that all later readers use.

    In order of precedence, a format comes from `options`, from the column's own cells, or from
    the other columns if they all agree.
    """
    detected_values: dict[str, set[Any]] = defaultdict(set)
    for column_formats in statistics.detected_formats.values():
        for field, values in column_formats.items():
            detected_values[field].update(values)

    columns = []
    for column in schema.columns:
        if column.kind in FORMAT_FIELD_BY_KIND:
            main_field = FORMAT_FIELD_BY_KIND[column.kind]
            formats = {}
            if len(detected_values[main_field]) == 1:
                formats[main_field] = next(iter(detected_values[main_field]))
            for field, values in statistics.get_column_formats(column.name).items():
                formats[field] = values[0]
            formats |= options.model_dump(include={main_field}, exclude_none=True)
            column = column.model_copy(update=formats)
        columns.append(column)
    return schema.model_copy(update={"columns": tuple(columns)})


def _find_column_problems(statistics: ScanStatistics, options: DataOptions) -> list[Problem]:
    """Return the ambiguous formats and unparsable cells that the user has to resolve."""
    schema = statistics.decode_schema
    columns = schema.select_columns("numeric", "date")
    if schema.weight:
        columns.append(Column(name=schema.weight, kind="numeric"))
    problems = [
        statistics.ambiguity_problems[column.name]
        for column in columns
        if column.name in statistics.ambiguity_problems
    ]
    if options.on_bad_row != "error":
        return problems

    declared_names = {normalize_name(name) for name in options.numeric}
    for column in columns:
        errors = statistics.parse_errors.get(column.name)
        if errors and errors.unparsable_count:
            is_kind_inferred = (
                normalize_name(column.name) not in declared_names and column.name != schema.weight
            )
            problems.append(errors.to_problem(column, suggest_categorical=is_kind_inferred))
    return problems
