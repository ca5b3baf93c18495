"""Reduce each block of rows to the measurements that the scan keeps, in parallel."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tabular.data.files.cell_types import simplify_array_type
from tabular.data.files.source import Source
from tabular.data.scan.sketches import ValueCounts, hash_uint64
from tabular.data.scan.statistics import BlockStatistics
from tabular.data.values.decode import Decoder, ReadPlan
from tabular.data.values.numbers import contains_any_bytes
from tabular.data.values.rows import DecodedRows
from tabular.data.values.stream import ReadResult, map_blocks
from tabular.schema import Schema


class MeasuredBlock(NamedTuple):
    """The decoded rows and the measurements of one block.

    It holds no parsed cells, because the main thread would take four times as long to free them.
    """

    rows: DecodedRows
    statistics: BlockStatistics
    label_type: pa.DataType
    decoder: Decoder
    file_row_counts: dict[int, int]  # by source index
    progress_fraction: float
    # Shape [row_count, 2]: the hash of the other features, then of the identifier candidates.
    row_hashes: np.ndarray
    min_max_missing: np.ndarray  # shape [3, numeric value count]: minimum, maximum, missing count
    value_counts: list[pa.Table]  # for each string column; the label is last
    space_counts: list[int]  # for the same columns


class BlockMeasurer:
    """Measures blocks that were decoded with `schema`."""

    def __init__(self, schema: Schema, identifier_candidates: set[str]) -> None:
        # The column name of each value of a row, in the layout of DecodedRows.
        numeric_names = [name for name, _ in schema.numeric_slots]
        if schema.weight:
            numeric_names.append(schema.weight)
        names = [
            *numeric_names,
            *(column.name for column in schema.select_columns("categorical")),
            *(name for name, _ in schema.word_slots),
            schema.label.name,
        ]
        is_feature = np.array([name not in (schema.weight, schema.label.name) for name in names])
        is_identifier = np.array([name in identifier_candidates for name in names])
        multipliers = hash_uint64(np.arange(len(names))) | np.uint64(1)
        # For each of the two row hashes: the multipliers of the numeric values and of the hashes.
        # A multiplier of 0 excludes a value.
        self.hash_multipliers = [
            np.split(np.where(is_included, multipliers, np.uint64(0)), [len(numeric_names)])
            for is_included in (is_feature & ~is_identifier, is_feature & is_identifier)
        ]

    def measure_block(self, block: ReadResult) -> MeasuredBlock:
        decoded = block.decoded
        decoder = block.decoder
        value_counts = [ValueCounts.count_values(strings) for strings in decoded.string_arrays]
        label_cells = decoder.get_column_cells(decoder.plan.schema.label, decoded.parsed_chunk)
        return MeasuredBlock(
            rows=decoded.rows,
            statistics=BlockStatistics.from_block(decoded),
            label_type=simplify_array_type(label_cells).type,
            decoder=decoder,
            file_row_counts=block.row_count_by_source,
            progress_fraction=block.fraction_read,
            row_hashes=self._hash_rows(decoded.rows),
            min_max_missing=_compute_min_max_missing(decoded.rows.numeric_values),
            value_counts=value_counts,
            space_counts=[_count_spaces(counts) for counts in value_counts],
        )

    def _hash_rows(self, rows: DecodedRows) -> np.ndarray:
        """Return `MeasuredBlock.row_hashes` for `rows`."""
        arrays = (rows.numeric_values.view(np.uint32), rows.hashes)
        sums = np.zeros((len(rows.hashes), 2), np.uint64)
        for row_sums, multipliers_by_array in zip(sums.T, self.hash_multipliers, strict=True):
            for values, multipliers in zip(arrays, multipliers_by_array, strict=True):
                if multipliers.any():
                    row_sums += np.einsum("ij,j->i", values, multipliers)
        return hash_uint64(sums)


def _compute_min_max_missing(values: np.ndarray) -> np.ndarray:
    """Return the minimum, maximum and NaN count of each column of `values`, as three rows."""
    # min() propagates NaN, so a block without missing values needs no pass to count them.
    minimums = values.min(0, initial=np.inf)
    maximums = np.fmax.reduce(values, 0, initial=-np.inf)
    missing_counts = np.zeros(len(minimums))
    if np.isnan(minimums).any():
        minimums = np.fmin.reduce(values, 0, initial=np.inf)
        missing_counts = np.isnan(values).sum(0)
    return np.array([minimums, maximums, missing_counts])


def _count_spaces(value_counts: pa.Table) -> int:
    """Return the number of space characters in the cells that `value_counts` summarizes."""
    values = value_counts["value"].chunk(0)
    if not contains_any_bytes(values, b" "):
        return 0
    return int(pc.count_substring(values, " ").to_numpy() @ value_counts["count"].to_numpy())


def measure_blocks(
    sources: list[Source], plan: ReadPlan, identifier_candidates: set[str]
) -> Iterator[MeasuredBlock]:
    measurer = BlockMeasurer(plan.schema, identifier_candidates)
    return map_blocks(sources, plan, measurer.measure_block)
