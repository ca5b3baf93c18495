"""`predict`: produce one output row for each input row, in order, in memory or in a file."""

from collections.abc import Iterator
from functools import lru_cache, partial

import numpy as np
import pandas as pd
import pyarrow as pa

from tabular.commands.prediction_pipeline import PredictionPipeline
from tabular.config import PredictOptions
from tabular.data.files import paths, reader
from tabular.data.files.location import LocalLocation
from tabular.data.files.source import Source
from tabular.data.files.table_source import MemorySource
from tabular.data.write import predictions
from tabular.findings import Finding, select_failures, sort_by_severity
from tabular.messages import Option
from tabular.report.escaping import escape_control_characters
from tabular.results import PredictResult
from tabular.run.directory import RUN_FILE_PATTERNS
from tabular.run.drift_sampler import DriftSampler
from tabular.run.predictor import Predictor
from tabular.util.progress import logger
from tabular.validation import files, rows
from tabular.validation.drift import MIN_DRIFT_ROWS

MAX_CACHED_PIPELINES = 8
# pandas takes longer to infer this dtype than the model takes to score a row.
PANDAS_STRING_DTYPE = pd.StringDtype("pyarrow", np.nan)


def _check_drift(drift_sampler: DriftSampler) -> list[Finding]:
    """Return warnings for broken columns and distribution shift. Drift never fails `predict`."""
    drift, psi_by_output = drift_sampler.compute_drift()
    return [
        *drift.check_broken_columns("warn"),
        *select_failures([drift.check_distribution_shift(psi_by_output)], strict=True),
    ]


def _open_sources(
    predictor: Predictor, data: reader.DataInput, options: PredictOptions
) -> tuple[list[Source], PredictOptions]:
    """Return the sources of `data`, and `options` with `keep` resolved to unique header names."""
    sources = reader.open_sources_for_schema(predictor.schema, data, options)
    if not options.keep:
        return sources, options
    header = sources[0].header
    keep_names = [header.resolve_column_name(name, Option("keep")) for name in options.keep]
    return sources, options.model_copy(update={"keep": tuple(dict.fromkeys(keep_names))})


class InMemoryScorer:
    """Returns predictions in memory. Caches pipelines, whose setup dominates single-row calls."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self._get_pipeline = lru_cache(MAX_CACHED_PIPELINES)(partial(PredictionPipeline, predictor))

    def _predict_sources(
        self, sources: list[Source], options: PredictOptions, check_data: bool
    ) -> pa.Table:
        """Score `sources`. With `check_data`, log drift and skipped files or lines as warnings."""
        pipeline = self._get_pipeline(options)
        has_too_few_rows = (
            isinstance(sources[0], MemorySource) and sources[0].row_count < MIN_DRIFT_ROWS
        )
        drift_sampler = None
        if check_data and not has_too_few_rows:
            drift_sampler = DriftSampler(pipeline.predictor)

        batches = []
        footer_lines: list[str] = []
        for batch, block in pipeline.predict_batches(sources, drift_sampler):
            batches.append(batch)
            footer_lines += block.parsed_chunk.footer_lines

        findings = files.check_skipped_input(sources, footer_lines) if check_data else []
        if drift_sampler:
            findings += _check_drift(drift_sampler)
        for finding in select_failures(findings, strict=True):
            logger.warning(escape_control_characters(finding.message))
        if not batches:
            column_names = (*options.keep, *pipeline.output_column_names)
            return pa.table({name: pa.nulls(0) for name in column_names})
        return pa.Table.from_batches(batches)

    def predict_table(self, data: reader.DataInput, options: PredictOptions) -> pa.Table:
        """Return the predictions for `data` as an Arrow table, without checking for drift."""
        sources, options = _open_sources(self.predictor, data, options)
        return self._predict_sources(sources, options, check_data=False)

    def predict_frame(
        self, data: reader.DataInput, options: PredictOptions, check_data: bool
    ) -> pd.DataFrame:
        """Return the predictions for `data`. A DataFrame keeps its index and its `keep` dtypes."""
        sources, options = _open_sources(self.predictor, data, options)
        table = self._predict_sources(sources, options, check_data)
        is_frame = isinstance(data, pd.DataFrame)
        arrays = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            is_passthrough = name in options.keep
            if is_passthrough and is_frame:
                arrays[name] = data.iloc[:, sources[0].header.require_column_index(name)].array
            elif is_passthrough or column.null_count:
                types_mapper = predictions.get_nullable_dtype if column.null_count else None
                arrays[name] = column.to_pandas(types_mapper=types_mapper).array
            elif column.type == pa.string():
                arrays[name] = PANDAS_STRING_DTYPE.__from_arrow__(column)
            else:
                arrays[name] = column.to_numpy()
        index = data.index if is_frame else pd.RangeIndex(len(table))
        return pd.DataFrame(arrays, index, copy=False)


def predict_to_file(
    predictor: Predictor,
    data: reader.DataInput,
    output_path: paths.PathLike,
    options: PredictOptions,
) -> PredictResult:
    """Stream the predictions for `data` to `output_path`, in the format of its suffix."""
    output = paths.resolve_location(output_path)
    write_batches = predictions.get_writer(output)
    sources, options = _open_sources(predictor, data, options)
    pipeline = PredictionPipeline(predictor, options, classes_as_text=output.suffixes[-1] == ".csv")
    run_files = [
        LocalLocation(path)
        for pattern in RUN_FILE_PATTERNS
        for path in predictor.run.path.glob(pattern)
    ]
    paths.validate_output_location(output, [*reader.get_source_files(sources), *run_files])

    drift_sampler = DriftSampler(pipeline.predictor)
    scored_count = 0
    skipped_count = 0
    footer_lines: list[str] = []

    def iter_output_batches() -> Iterator[pa.RecordBatch]:
        nonlocal scored_count, skipped_count
        for batch, block in pipeline.predict_batches(sources, drift_sampler):
            scored_count += len(batch) - block.skipped_count
            skipped_count += block.skipped_count
            footer_lines.extend(block.parsed_chunk.footer_lines)
            yield batch

    with output.open_atomic_writer() as output_file:
        write_batches(output_file, iter_output_batches())
        if not scored_count:
            raise reader.make_no_rows_error(sources, skipped_count=skipped_count)

    findings = [
        *_check_drift(drift_sampler),
        *pipeline.predictor.get_findings(),
        *select_failures([rows.check_skipped_rows(skipped_count)], strict=True),
        *files.check_skipped_input(sources, footer_lines),
    ]
    return PredictResult(
        model_dir=str(predictor.run.path),
        step=predictor.checkpoint_record.step,
        output=str(output),
        rows=scored_count,
        skipped_rows=skipped_count,
        threshold=pipeline.predictor.threshold,
        positive_class=pipeline.predictor.positive_label,
        typical=pipeline.predict_typical_row() if pipeline.reason_count else None,
        findings=sort_by_severity(findings),
    )
