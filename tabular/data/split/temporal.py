"""Propose orderings in time: a column of dates or periods, and the order of the rows."""

from collections.abc import Iterator
from threading import Lock
from typing import NamedTuple

import numpy as np
import pandas as pd

from tabular.data.probe.calendar import get_year_length, iter_composite_dates
from tabular.data.probe.model import MAX_ROWS, draw_uniform, sample_blocks
from tabular.data.probe.optimism import (
    MIN_COLUMN_Z_SCORE,
    Optimism,
    compare_predictions,
    compare_with_all_rows,
    find_period_starts,
    measure_block_optimism,
    predict_forward,
)
from tabular.data.scan.name_hints import has_time_suffix
from tabular.data.scan.summaries import RUN_LENGTH
from tabular.data.split.candidate import Candidate, ProbeSample
from tabular.data.split.columns import is_numeric_array, iter_columns
from tabular.data.split.plan import SplitPlan
from tabular.data.values.rows import DecodedRows
from tabular.errors import quote_text

MAX_PROBED_COLUMNS = 3
SAMPLE_SIZES = (MAX_ROWS, 4 * MAX_ROWS)
MIN_SAMPLE_GROWTH = 1.5
MAX_MISSING_FRACTION = 0.05
MIN_ORDER_CORRELATION = 0.9
MIN_STEP_AGREEMENT = 0.6  # the mean sign of the nonzero steps between rows
# Unless the rows are in its order, a longer or more tapered range of dates is an attribute, such
# as a date of birth, and not the period in which the rows were collected.
MAX_SPAN_YEARS = 35
MAX_RANGE_TO_IQR_RATIO = 3  # 2 for a uniform distribution, and 3.5 for a normal one
# A split must not leave out a class, as it would in a file that is sorted by label.
HELD_OUT_START = 0.8
MIN_CLASS_REPRESENTATION = 0.05
MAX_UNREPRESENTED_FRACTION = 0.1
LOCAL_BLOCK_COUNT = 40
ORDER_SAMPLE_ROWS = 2_000
MIN_ORDER_AUC_GAP = 0.03  # every file has a row order, so that needs more evidence than a column


class TimeColumn(NamedTuple):
    name: str
    is_supported: bool  # see Candidate


def _is_sorted(values: np.ndarray) -> bool:
    """Return whether a column's `values` rise or fall along the rows, or each form one run."""
    if not is_numeric_array(values):
        distinct_count = len(np.unique(values))
        return np.count_nonzero(np.diff(values)) == distinct_count - 1 < len(values) / 2
    values = values[:: len(values) // ORDER_SAMPLE_ROWS + 1]
    ranks = pd.Series(values).dropna().rank().to_numpy()
    if len(ranks) < (1 - MAX_MISSING_FRACTION) * len(values) or not np.ptp(ranks):
        return False
    is_monotonic = abs(np.sign(np.diff(ranks)).sum()) == np.count_nonzero(np.diff(ranks))
    correlation = np.corrcoef(ranks, np.arange(len(ranks)))[0, 1]
    return bool(is_monotonic or abs(correlation) > MIN_ORDER_CORRELATION)


def _is_collection_period(times: np.ndarray, year_length: float) -> bool:
    steps = np.sign(np.diff(times))
    if abs(steps.sum()) > MIN_STEP_AGREEMENT * np.count_nonzero(steps) or _is_sorted(times):
        return True
    first, lower, upper, last = np.quantile(times, [0.01, 0.25, 0.75, 0.99])
    is_year = year_length == 1
    is_tapered = is_year and last - first + 1 > MAX_RANGE_TO_IQR_RATIO * (upper - lower + 1)
    return bool(last - first < MAX_SPAN_YEARS * year_length and not is_tapered)


def _make_order_candidate(plan: SplitPlan, optimism: Optimism) -> Candidate | None:
    return Candidate(plan, optimism) if optimism.auc_gap > MIN_ORDER_AUC_GAP else None


class TemporalProbe:
    """Tests orderings of the sampled rows against one shared random split."""

    def __init__(self, sample: ProbeSample) -> None:
        self.sample = sample
        self.dataset = sample.dataset
        self._random_logits: dict[int, np.ndarray] = {}  # by sample size
        self._lock = Lock()
        statistics = self.dataset.statistics
        feature_names = {column.name for column in self.dataset.schema.features}
        self.sorted_names = [
            name
            for name, values in iter_columns(statistics.decode_schema, statistics.sample)
            if name in feature_names and _is_sorted(values)
        ]

    def _iter_time_columns(self) -> Iterator[TimeColumn]:
        # Within one year, the month of a date that is spread over three columns orders the rows.
        month_names = [
            date.columns[1]
            for date in iter_composite_dates(self.dataset)
            if self.dataset.profile.columns[date.columns[0]].reason == "constant"
        ]
        for column in self.dataset.schema.select_columns("date", "numeric"):
            year_length = (
                12 if column.name in month_names else get_year_length(self.dataset, column)
            )
            is_sorted = column.name in self.sorted_names
            if column.name in self.sample.leak_columns or not (year_length or is_sorted):
                continue
            times = self.sample.get_column_values(column.name)
            is_present = np.isfinite(times)
            times = times[is_present]
            if 1 - is_present.mean() > MAX_MISSING_FRACTION or not np.ptp(times):
                continue
            if year_length:
                if _is_collection_period(times, year_length):
                    yield TimeColumn(column.name, is_supported=True)
            elif has_time_suffix(column.name):
                yield TimeColumn(column.name, is_supported=True)
            elif np.all(np.diff(np.unique(times)) == 1) and column.unit != "flag":
                yield TimeColumn(column.name, is_supported=False)  # periods, or a sorted count

    def propose_time_columns(self) -> list[TimeColumn]:
        columns = list(self._iter_time_columns())
        supported_columns = [column for column in columns if column.is_supported]
        # If the rows are in the order of one date, the other dates are attributes.
        sorted_columns = [
            column for column in supported_columns if column.name in self.sorted_names
        ]
        return (sorted_columns or supported_columns or columns)[:MAX_PROBED_COLUMNS]

    def _keeps_classes(self, times: np.ndarray) -> bool:
        """Return whether the classes are both before and after the start of the latest rows."""
        [start] = find_period_starts(times, [HELD_OUT_START])
        labels = self.sample.labels
        fractions = np.bincount(labels) / len(labels)
        return all(
            fractions[
                np.bincount(part, minlength=len(fractions))
                < MIN_CLASS_REPRESENTATION * fractions * len(part)
            ].sum()
            <= MAX_UNREPRESENTED_FRACTION
            for part in (labels[times < start], labels[times >= start])
        )

    def _measure_optimism(self, times: np.ndarray, time_columns: list[str]) -> Optimism:
        """Test a small sample, and a larger one only if the result is inconclusive."""
        targets = self.sample.probe.targets
        for row_count in SAMPLE_SIZES:
            indices = sample_blocks(np.arange(len(targets)), targets, row_count)
            probe = self.sample.probe.take(indices)
            with self._lock:
                if row_count not in self._random_logits:
                    is_first_fold = draw_uniform(indices + len(targets)) < 0.5
                    self._random_logits[row_count] = probe.cross_predict(is_first_fold).logits
            logits = predict_forward(probe.exclude_columns(time_columns), times[indices]).logits
            predictions = self._random_logits[row_count], logits, probe.targets
            optimism = compare_predictions(*predictions)
            if time_columns:
                tests = [
                    test._replace(min_z_score=MIN_COLUMN_Z_SCORE)
                    for test in (optimism, compare_with_all_rows(*predictions))
                ]
                optimism = max(tests, key=lambda test: (test.is_significant, test.is_inconclusive))
            if not optimism.is_inconclusive or len(targets) < MIN_SAMPLE_GROWTH * row_count:
                break
        return optimism

    def probe_time_column(self, column: TimeColumn) -> Candidate | None:
        times = self.sample.get_column_values(column.name)
        if not self._keeps_classes(times):
            return None
        evidence = f"The data changes over {quote_text(column.name)}."
        plan = SplitPlan(strategy="time", column=column.name, evidence=evidence)
        return Candidate(plan, self._measure_optimism(times, [column.name]), column.is_supported)

    def probe_row_order(self) -> Candidate | None:
        """Test for drift along the file, unless that is just the effect of a sorted feature."""
        times = self.sample.indices.astype(float)
        if self.sorted_names or not self._keeps_classes(times):
            return None
        plan = SplitPlan(strategy="last", evidence="The data changes along the rows.")
        return _make_order_candidate(plan, self._measure_optimism(times, []))

    def probe_adjacent_rows(self) -> Candidate | None:
        """Test runs of consecutive rows, which the uniform sample of a large file lacks."""
        if not self._keeps_classes(self.sample.indices.astype(float)):
            return None
        statistics = self.dataset.statistics
        rows = self.dataset.encoder.encode_rows(
            DecodedRows(statistics.runs_numbers, statistics.runs_hashes)
        )
        probe = self.sample.make_probe(rows)
        cells = np.hstack([rows.numeric.view(np.int32), rows.codes, rows.words])
        indices = np.flatnonzero(np.diff(cells, axis=0).any(1)) + 1  # without exact duplicates
        if not len(indices):
            return None
        runs = statistics.runs_index[indices] // RUN_LENGTH
        indices = indices[sample_blocks(runs, probe.targets[indices])]
        probe = probe.exclude_columns(self.sorted_names)
        blocks = np.arange(len(indices)) * LOCAL_BLOCK_COUNT // len(indices)
        plan = SplitPlan(strategy="last", evidence="Adjacent rows resemble each other.")
        return _make_order_candidate(plan, measure_block_optimism(probe.take(indices), blocks))
