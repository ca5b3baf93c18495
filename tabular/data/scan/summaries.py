"""Accumulate the samples and counts of a scan pass in bounded memory."""

from functools import partial

import numpy as np
import pyarrow as pa

from tabular.data.scan.measure import MeasuredBlock
from tabular.data.scan.sketches import FingerprintSample, Reservoir, ValueCounts
from tabular.data.scan.statistics import ARRAY_FIELDS
from tabular.schema import Schema
from tabular.util import machine
from tabular.util.parallel import Job, map_in_parallel

# A cell is 4 bytes: a float32 takes one, and a uint64 hash takes two.
CELLS_PER_HASH = 2
MAX_SAMPLE_ROWS = 50_000
MAX_SAMPLE_CELLS = 8_000_000
MAX_RUN_SAMPLE_ROWS = 50_000
MAX_RUN_SAMPLE_CELLS = 1_000_000
RUN_LENGTH = 8  # consecutive rows
MAX_LABEL_TRACE_ROWS = 500_000

# The total is divided among the columns, within the bounds for one column.
TOTAL_COUNTER_CAPACITY = 500_000
MIN_COUNTER_CAPACITY = 2_000
MAX_COUNTER_CAPACITY = 50_000


class ScanAccumulator:
    """The value counts, row samples and numeric ranges of the blocks added so far."""

    def __init__(self, schema: Schema) -> None:
        string_columns = [*schema.select_columns("categorical", "text"), schema.label]
        self.counted_columns = [column.name for column in string_columns]
        capacity = max(TOTAL_COUNTER_CAPACITY // len(string_columns), MIN_COUNTER_CAPACITY)
        capacity = min(capacity, MAX_COUNTER_CAPACITY)
        self._counters = [ValueCounts(capacity) for _ in string_columns]

        hash_count = len(string_columns) + len(schema.word_slots)
        cells_per_row = len(schema.numeric_slots) + CELLS_PER_HASH * hash_count
        self._row_sample = Reservoir(min(MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS // cells_per_row))
        self._run_sample = Reservoir(
            min(MAX_RUN_SAMPLE_ROWS, MAX_RUN_SAMPLE_CELLS // cells_per_row), RUN_LENGTH
        )
        self._label_trace = Reservoir(MAX_LABEL_TRACE_ROWS)
        self._fingerprints = FingerprintSample()
        self._min_max_missing = np.array([[np.inf], [-np.inf], [0]])

    def make_update_jobs(self, block: MeasuredBlock) -> list[Job]:
        """Return the jobs that add `block`. They share no state, so they can run concurrently."""
        thread_count = machine.get_thread_count()
        updates = list(zip(self._counters, block.value_counts, strict=True))
        counter_jobs = [
            partial(_update_counters, updates[job_index::thread_count])
            for job_index in range(min(thread_count, len(updates)))
        ]
        return [*counter_jobs, partial(self._add_rows, block)]

    def _add_rows(self, block: MeasuredBlock) -> None:
        label_hashes = block.rows.hashes[:, -1]
        self._row_sample.add_rows(*block.rows, block.row_hashes)
        self._run_sample.add_rows(*block.rows)
        self._label_trace.add_rows(label_hashes)
        self._fingerprints.add_rows(block.row_hashes, label_hashes)

        minimums, maximums, missing_counts = self._min_max_missing
        block_minimums, block_maximums, block_missing_counts = block.min_max_missing
        self._min_max_missing = np.array(
            [
                np.minimum(minimums, block_minimums),
                np.maximum(maximums, block_maximums),
                missing_counts + block_missing_counts,
            ]
        )

    def get_value_counts(self) -> dict[str, dict[str, int]]:
        """Return the count of each value, by column name."""
        counts = map_in_parallel(ValueCounts.to_dict, self._counters)
        return dict(zip(self.counted_columns, counts, strict=True))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the values of the array fields of ScanStatistics, by field name."""
        arrays = [
            self._min_max_missing,
            *self._row_sample.get_sample(),
            *self._run_sample.get_sample(),
            *self._label_trace.get_sample(),
            self._fingerprints.to_array(),
        ]
        return dict(zip(ARRAY_FIELDS, arrays, strict=True))


def _update_counters(updates: list[tuple[ValueCounts, pa.Table]]) -> None:
    for counter, block_counts in updates:
        counter.add_counts(block_counts)
