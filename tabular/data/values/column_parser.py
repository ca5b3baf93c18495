"""Parse the cells of one numeric or date column, and record those that are unparsable."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tabular.data.files import cell_types
from tabular.data.files.source import ParsedChunk
from tabular.data.values import numbers, units
from tabular.data.values.format_detection import FormatDetector
from tabular.data.values.parse_errors import MAX_STORED_EXAMPLES, ParseErrors
from tabular.schema import Column


class ChunkState:
    """A chunk that is being decoded, with the errors found in it so far."""

    def __init__(self, parsed_chunk: ParsedChunk) -> None:
        self.parsed_chunk = parsed_chunk
        self.row_count = parsed_chunk.batch.num_rows
        self.parse_errors: dict[str, ParseErrors] = {}  # by column name
        self.bad_row_mask = np.zeros(self.row_count, bool)
        self.unlabelled_mask = np.zeros(self.row_count, bool)


@dataclass(frozen=True)
class ColumnParser:
    """Converts cells of any Arrow type to float64, in the formats that `format_detector` finds."""

    format_detector: FormatDetector
    optional_columns: Collection[str]  # their unparsable cells are missing values, not errors
    count_zero_padded: bool

    def parse_cells(
        self, column: Column, source_index: int | None, cells: pa.Array, state: ChunkState
    ) -> np.ndarray:
        """Return values, or epoch seconds for dates, and record parse errors in `state`.

        `source_index` is None if the source lacks `column`. Unparsable cells become NaN.
        """
        cells = cell_types.simplify_array_type(cells)
        is_date = column.kind == "date"
        if source_index is None or (not is_date and cell_types.is_numeric_type(cells.type)):
            return cell_types.to_float64(cells)
        is_duration = column.unit == "duration" and pa.types.is_duration(cells.type)
        if is_duration or (is_date and cell_types.is_datetime_type(cells.type)):
            return cell_types.to_seconds(cells)

        text = self.format_detector.normalize_cells(cells)
        typed_numbers = None
        if cells.type == cell_types.MIXED_TYPE and not is_date:
            # Cells that are already numbers must not be parsed with a decimal comma.
            typed_numbers = cells.field("number")
            text = pc.if_else(typed_numbers.is_valid(), None, text)
        values = self._parse_text(column, source_index, text)
        self._record_errors(column, text, values, state)
        if typed_numbers is None:
            return values
        return np.fmax(values, typed_numbers.to_numpy(zero_copy_only=False))

    def _parse_text(self, column: Column, source_index: int, text: pa.Array) -> np.ndarray:
        if column.kind == "date":
            values = self.format_detector.parse_dates(source_index, text)
        else:
            values = self.format_detector.parse_numbers(source_index, text)
        if column.unit:
            parse_unit = units.parse_booleans if column.unit == "flag" else units.parse_durations
            values = np.where(np.isnan(values), parse_unit(text), values)
        return values

    def _record_errors(
        self, column: Column, text: pa.Array, values: np.ndarray, state: ChunkState
    ) -> None:
        errors = ParseErrors()
        if self.count_zero_padded and column.kind != "date":
            errors.zero_padded_count = numbers.count_zero_padded(text)
        has_text = text.is_valid().to_numpy(zero_copy_only=False)
        is_unparsable = np.isnan(values) & has_text & ~state.unlabelled_mask
        if is_unparsable.any() and column.name not in self.optional_columns:
            first_row_index = int(is_unparsable.argmax())
            distinct_cells = pc.unique(text.filter(is_unparsable))
            errors.unparsable_count = int(is_unparsable.sum())
            errors.examples = distinct_cells[:MAX_STORED_EXAMPLES].to_pylist()
            errors.first_row_location = state.parsed_chunk.format_row_location(first_row_index)
            state.bad_row_mask[is_unparsable] = True
        if errors.unparsable_count or errors.zero_padded_count:
            state.parse_errors[column.name] = errors
