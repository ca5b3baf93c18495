"""The result of one scan pass: exact counts, and samples of bounded size."""

from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from tabular.config import DateOrder
from tabular.data.scan.sketches import hash_uint64
from tabular.data.values.decode import DecodedBlock
from tabular.data.values.format_detection import FormatDetector
from tabular.data.values.parse_errors import ParseErrors
from tabular.data.values.rows import DecodedRows
from tabular.errors import Problem
from tabular.schema import Schema

# Column name -> format field of Column (such as "decimal") -> the distinct values seen.
ColumnFormats = dict[str, dict[str, list[Any]]]

EMPTY_ARRAY = np.zeros(0)


class BlockStatistics(NamedTuple):
    """The counts and parse errors of one decoded block."""

    byte_count: int
    read_row_count: int
    has_one_line_per_row: bool
    unlabelled_row_count: int
    skipped_row_count: int
    parse_errors: dict[str, ParseErrors]
    footer_lines: tuple[str, ...]

    @staticmethod
    def from_block(block: DecodedBlock) -> BlockStatistics:
        chunk = block.parsed_chunk
        return BlockStatistics(
            byte_count=chunk.size_bytes,
            read_row_count=len(chunk.batch),
            has_one_line_per_row=chunk.has_one_line_per_row,
            unlabelled_row_count=block.unlabelled_count,
            skipped_row_count=block.skipped_count,
            parse_errors=block.parse_errors,
            footer_lines=chunk.footer_lines,
        )


class ScanStatistics(BaseModel, arbitrary_types_allowed=True):
    """The measurements of one pass over the data. The field names are keys of the stored cache."""

    # Instances are cache keys, and are compared by identity.
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    decode_schema: Schema  # the schema with which the rows were decoded
    identifier_candidates: set[str]  # possible identifier columns, which are hashed separately
    row_count: int = 0
    unlabelled_row_count: int = 0
    skipped_row_count: int = 0
    byte_count: int = 0
    max_bytes_per_row: float = 1.0  # the largest mean row size of any block
    has_one_line_per_row: bool = True
    parse_errors: dict[str, ParseErrors] = {}
    detected_formats: ColumnFormats = {}
    assumed_formats: ColumnFormats = {}
    assumed_date_orders: dict[str, DateOrder] = {}
    ambiguity_problems: dict[str, Problem] = {}
    label_arrow_type: str = ""  # empty if the labels come from a CSV file
    file_row_counts: list[tuple[str, int]] = []  # (source name, row count)
    footer_lines: list[str] = []
    value_counts: dict[str, dict[str, int]] = {}  # by column name, including the label
    space_counts: dict[str, int] = {}  # space characters, by column name
    is_complete: bool = True  # False if the pass stopped because the label has too many values
    digest: int = 0  # an order-dependent hash of all rows

    # ScanAccumulator.to_arrays returns the array fields in the order of their definition.
    min_max_missing: np.ndarray = EMPTY_ARRAY  # shape [3, numeric value count]
    # A uniform sample of rows, in file order.
    sample_index: np.ndarray = EMPTY_ARRAY
    sample_numbers: np.ndarray = EMPTY_ARRAY
    sample_hashes: np.ndarray = EMPTY_ARRAY
    sample_row_hashes: np.ndarray = EMPTY_ARRAY
    # A sample of short runs of consecutive rows, to measure autocorrelation.
    runs_index: np.ndarray = EMPTY_ARRAY
    runs_numbers: np.ndarray = EMPTY_ARRAY
    runs_hashes: np.ndarray = EMPTY_ARRAY
    # A larger sample that holds only the labels.
    trace_index: np.ndarray = EMPTY_ARRAY
    trace_label_hashes: np.ndarray = EMPTY_ARRAY
    fingerprints: np.ndarray = EMPTY_ARRAY  # see FingerprintSample

    @property
    def sample(self) -> DecodedRows:
        return DecodedRows(self.sample_numbers, self.sample_hashes)

    def add_block(self, rows: DecodedRows, row_hashes: np.ndarray, block: BlockStatistics) -> None:
        """Update the digest, the counts and the parse errors with the next block."""
        self._update_digest(rows, row_hashes)
        row_count = len(rows.hashes)
        self.row_count += row_count
        self.unlabelled_row_count += block.unlabelled_row_count
        self.skipped_row_count += block.skipped_row_count
        self.byte_count += block.byte_count
        self.footer_lines += block.footer_lines
        bytes_per_row = block.byte_count / max(block.read_row_count, 1)
        self.max_bytes_per_row = max(self.max_bytes_per_row, bytes_per_row)
        if not block.has_one_line_per_row or row_count != block.read_row_count:
            self.has_one_line_per_row = False
        for name, errors in block.parse_errors.items():
            self.parse_errors.setdefault(name, ParseErrors()).merge_errors(errors)

    def _update_digest(self, rows: DecodedRows, row_hashes: np.ndarray) -> None:
        """Add the features, label, weight and index of `rows`, which start at `row_count`."""
        index_hashes = hash_uint64(np.arange(self.row_count, self.row_count + len(rows.hashes)))
        contents = row_hashes.sum(1) + rows.hashes[:, -1]
        if self.decode_schema.weight:
            contents += rows.numeric_values[:, -1].view(np.uint32)
        block_digest = (hash_uint64(contents) * index_hashes).sum()
        self.digest = (self.digest + int(block_digest)) % 2**64

    def add_formats(self, detector: FormatDetector) -> None:
        """Merge the formats that `detector` found. Its source must have been read to the end."""
        _merge_formats(self.detected_formats, detector.detected_formats)
        _merge_formats(self.assumed_formats, detector.assumed_formats)
        self.assumed_date_orders |= detector.guessed_date_orders
        self.ambiguity_problems = detector.ambiguity_errors | self.ambiguity_problems

    def get_column_formats(self, name: str) -> dict[str, list[Any]]:
        """Return the values of each format field of column `name`, detected before assumed."""
        detected = self.detected_formats.get(name, {})
        assumed = self.assumed_formats.get(name, {})
        return {
            field: list(dict.fromkeys(detected.get(field, []) + assumed.get(field, [])))
            for field in detected | assumed
        }

    @property
    def has_uniform_formats(self) -> bool:
        """Whether each column has the same format in every source."""
        return all(
            len(values) == 1
            for name in self.detected_formats | self.assumed_formats
            for values in self.get_column_formats(name).values()
        )


ARRAY_FIELDS = [
    name for name, field in ScanStatistics.model_fields.items() if field.annotation is np.ndarray
]


def _merge_formats(formats: ColumnFormats, source_formats: dict[tuple[str, str], Any]) -> None:
    """Add `source_formats`, which is keyed by (column name, format field), to `formats`."""
    for (name, field), value in source_formats.items():
        values = formats.setdefault(name, {}).setdefault(field, [])
        if value not in values:
            values.append(value)


def get_first_slot_indices(schema: Schema) -> dict[str, int]:
    """Return the index of each column's first numeric slot, which is the day for a date."""
    indices: dict[str, int] = {}
    for index, (name, _) in enumerate(schema.numeric_slots):
        indices.setdefault(name, index)
    return indices
