"""Compute metrics for slices of the data, grouped by a column's value, quintile or period."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from tabular.config import MonitorOptions
from tabular.data.files.cell_types import simplify_array_type
from tabular.data.files.names import normalize_name
from tabular.data.files.source import Source
from tabular.data.values import categories
from tabular.data.values.decode import DecodedBlock
from tabular.messages import Option
from tabular.metrics.accumulator import MetricsAccumulator, PredictionBatch
from tabular.metrics.performance_estimation import PerformanceEstimator
from tabular.schema import ColumnProfile, Profile, Schema
from tabular.scores import SliceSummary
from tabular.validation.periods import MAX_AUTO_PERIODS_BY_UNIT, Periods, scan_periods

MAX_SLICES = 50
MAX_DISCRETE_CARDINALITY = 30  # a numeric column with more distinct values is sliced by quintile
MAX_RANKED_SCORES = 5_000_000  # shared by the slices of one column
MAX_BUFFERED_CELLS = 16_000_000
ROW_OVERHEAD_CELLS = 50  # the size of a buffered row apart from its probabilities
MISSING_SLICE_NAME = "(missing)"
OTHER_SLICE_NAME = "(other)"

type _Accumulator = MetricsAccumulator | PerformanceEstimator


class _SliceKey(NamedTuple):
    """One parsed value of the `by` option."""

    column_name: str
    period_unit: str | None

    def __str__(self) -> str:
        return f"{self.column_name}:{self.period_unit}" if self.period_unit else self.column_name


class _Slicer(Protocol):
    # Slices that have a natural order. All others are reported after them, largest first.
    ordered_names: Sequence[str]

    def assign_slices(self, block: DecodedBlock) -> tuple[Sequence[str], np.ndarray]:
        """Return slice names, and each row's index into them (-1 for a missing value)."""


class _ValueSlicer:
    """One slice per value, up to MAX_SLICES; further values share OTHER_SLICE_NAME.

    The most frequent training values take priority, followed by values in order of appearance.
    """

    def __init__(
        self, extra_column_index: int, profile: ColumnProfile | None, null_tokens: set[str]
    ) -> None:
        self.ordered_names: Sequence[str] = ()
        self.extra_column_index = extra_column_index
        self.null_tokens = null_tokens
        self.slice_names = {MISSING_SLICE_NAME}
        if profile and profile.top:
            self.slice_names.update(profile.top)

    def assign_slices(self, block: DecodedBlock) -> tuple[Sequence[str], np.ndarray]:
        array = simplify_array_type(block.passthrough_arrays[self.extra_column_index])
        encoded = categories.to_normalized_text(array.take(block.kept_indices)).dictionary_encode()
        names = []
        for value in encoded.dictionary.to_pylist():
            name = MISSING_SLICE_NAME if value in self.null_tokens else value
            if len(self.slice_names) <= MAX_SLICES:
                self.slice_names.add(name)
            names.append(name if name in self.slice_names else OTHER_SLICE_NAME)
        return names, encoded.indices.to_numpy()


class _QuintileSlicer:
    """One slice per quintile of a numeric column's training values."""

    def __init__(self, name: str, profile: ColumnProfile, layout: Schema) -> None:
        _, feature_slice = layout.feature_slices[name]
        self.feature_index = feature_slice.start
        offset = layout.select_columns("numeric")[self.feature_index].offset
        quintiles = np.unique((profile.deciles or [])[1::2])
        self.edges = (quintiles - offset).astype(np.float32)
        edge_names = [f"{quintile:.7g}" for quintile in quintiles]
        intervals = zip(["-inf", *edge_names], [*edge_names, "inf"], strict=True)
        self.ordered_names: Sequence[str] = [f"({lower}, {upper}]" for lower, upper in intervals]

    def assign_slices(self, block: DecodedBlock) -> tuple[Sequence[str], np.ndarray]:
        values = block.rows.numeric_values[:, self.feature_index]
        indices = np.where(np.isnan(values), -1, np.searchsorted(self.edges, values))
        return self.ordered_names, indices


class _PeriodSlicer:
    """One slice per calendar period of a date column."""

    def __init__(self, periods: Periods, layout: Schema) -> None:
        self.periods = periods
        self.ordered_names: Sequence[str] = periods.names
        _, self.feature_slice = layout.feature_slices[periods.column.name]

    def assign_slices(self, block: DecodedBlock) -> tuple[Sequence[str], np.ndarray]:
        date_parts = block.rows.numeric_values[:, self.feature_slice]
        names, indices = self.periods.assign_periods(date_parts)
        return names.tolist(), indices


class _BufferedBatch(NamedTuple):
    slice_names: np.ndarray  # one per row
    predictions: PredictionBatch


class _ColumnSliceAccumulator:
    """Accumulates metrics for each slice of one column.

    Batches are buffered because each update has a fixed cost per slice and class.
    """

    def __init__(self, slicer: _Slicer, create_accumulator: Callable[[], _Accumulator]) -> None:
        self.slicer = slicer
        self.create_accumulator = create_accumulator
        self.accumulators: dict[str, _Accumulator] = {}
        self._buffer: list[_BufferedBatch] = []

    def add_batch(self, block: DecodedBlock, predictions: PredictionBatch) -> None:
        names, indices = self.slicer.assign_slices(block)
        row_slice_names = np.array([*names, MISSING_SLICE_NAME], object)[indices]
        self._buffer.append(_BufferedBatch(row_slice_names, predictions))
        buffered_row_count = sum(len(batch.slice_names) for batch in self._buffer)
        class_count = predictions.probabilities.shape[1]
        if buffered_row_count * (class_count + ROW_OVERHEAD_CELLS) > MAX_BUFFERED_CELLS:
            self._flush_buffer()

    def _flush_buffer(self) -> None:
        if not self._buffer:
            return
        name_arrays, prediction_batches = zip(*self._buffer, strict=True)
        slice_indices, names = pd.factorize(np.concatenate(name_arrays))
        arrays = list(map(np.concatenate, zip(*prediction_batches, strict=True)))
        for slice_index, name in enumerate(names):
            if name not in self.accumulators:
                self.accumulators[name] = self.create_accumulator()
            is_in_slice = slice_indices == slice_index
            self.accumulators[name].add_batch(
                PredictionBatch(*(array[is_in_slice] for array in arrays))
            )
        self._buffer = []

    def compute_slice_scores(self) -> dict[str, SliceSummary]:
        """Return each slice's metrics. Accumulators are released one by one to limit memory."""
        self._flush_buffer()
        names = [name for name in self.slicer.ordered_names if name in self.accumulators]
        names += sorted(
            self.accumulators.keys() - names,
            key=lambda name: (-self.accumulators[name].class_counts.sum(), name),
        )
        summaries = {}
        for name in names:
            scores = self.accumulators.pop(name).compute_scores()
            summaries[name] = SliceSummary(
                rows=scores.rows, metrics=scores.metrics, intervals=scores.intervals or {}
            )
        return summaries


def _parse_slice_key(text: str, source: Source) -> _SliceKey:
    """Parse "COLUMN" or "COLUMN:UNIT". A column named exactly `text` takes priority."""
    header = source.header
    name, _, unit = text.rpartition(":")
    is_column_name = header.find_column_index(text) is not None
    if not is_column_name and name and unit.lower() in MAX_AUTO_PERIODS_BY_UNIT:
        return _SliceKey(header.resolve_column_name(name, Option("by")), unit.lower())
    return _SliceKey(header.resolve_column_name(text, Option("by")), None)


class SlicedMetricsAccumulator:
    """Accumulates metrics for the slices of every column in `options.by`.

    Blocks must be decoded with the schema `layout`, and with `extra_columns` passed through.
    `layout` is the model's schema plus `added_date_columns`, which the model does not use.
    """

    def __init__(
        self,
        schema: Schema,
        profile: Profile,
        sources: list[Source],
        options: MonitorOptions,
        labelled: bool,
    ) -> None:
        keys = dict.fromkeys(_parse_slice_key(text, sources[0]) for text in options.by)
        periods_by_key = {
            key: scan_periods(key.column_name, key.period_unit, schema, sources, options)
            for key in keys
        }
        added_columns = {
            periods.column.name: periods.column
            for periods in periods_by_key.values()
            if periods and periods.column not in schema.columns
        }
        self.added_date_columns = list(added_columns)
        self.extra_columns: list[str] = []
        self.layout = schema
        if added_columns:
            columns = (*schema.columns, *added_columns.values())
            self.layout = schema.model_copy(update={"columns": columns})

        null_tokens = categories.build_null_tokens(schema.na + options.na, schema.not_na)
        self._accumulators: dict[str, _ColumnSliceAccumulator] = {}
        for key, periods in periods_by_key.items():
            slicer = self._create_slicer(key.column_name, periods, profile, null_tokens)
            create_accumulator: Callable[[], _Accumulator]
            if labelled:
                capacity = MAX_RANKED_SCORES // max(len(slicer.ordered_names), MAX_SLICES)
                create_accumulator = partial(
                    MetricsAccumulator, profile.labels, schema.positive, capacity=capacity
                )
            else:
                create_accumulator = partial(PerformanceEstimator, profile.labels, schema.positive)
            self._accumulators[str(key)] = _ColumnSliceAccumulator(slicer, create_accumulator)

    def _create_slicer(
        self, name: str, periods: Periods | None, profile: Profile, null_tokens: set[str]
    ) -> _Slicer:
        """Return a slicer for the column `name`, adding it to `extra_columns` if necessary."""
        if periods:
            return _PeriodSlicer(periods, self.layout)
        training_names = {normalize_name(column): column for column in profile.columns}
        training_name = training_names.get(normalize_name(name), name)
        column_profile = profile.columns.get(training_name)
        if (
            column_profile
            and column_profile.kind == "numeric"
            and (column_profile.distinct or 0) > MAX_DISCRETE_CARDINALITY
        ):
            return _QuintileSlicer(training_name, column_profile, self.layout)
        slicer = _ValueSlicer(len(self.extra_columns), column_profile, null_tokens)
        self.extra_columns.append(name)
        return slicer

    def add_batch(self, block: DecodedBlock, predictions: PredictionBatch) -> None:
        for accumulator in self._accumulators.values():
            accumulator.add_batch(block, predictions)

    def compute_slice_scores(self) -> dict[str, dict[str, SliceSummary]]:
        """Return metrics by `by` value and slice name. This can be called only once."""
        return {
            key: accumulator.compute_slice_scores()
            for key, accumulator in self._accumulators.items()
        }
