"""Choose the columns that the CSV parser can safely convert to numbers. The rest stay strings."""

from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from tabular.data.files.source import ColumnRequest
from tabular.data.values import numbers
from tabular.data.values.format_detection import FormatDetector

BOTH_SEPARATORS = ".,"


class ColumnRequestBuilder:
    """Builds ColumnRequests from `head`, the first rows of a source.

    `head` is also passed to `format_detector` as its first evidence. `number_type` is the type
    to request for columns that have a decimal separator.
    """

    def __init__(
        self, format_detector: FormatDetector, head: pa.RecordBatch | None, number_type: pa.DataType
    ) -> None:
        self.format_detector = format_detector
        self.number_type = number_type
        # By column index: the decimal separators with which every cell of `head` is a plain number.
        self.compatible_separators: dict[int, str] = {}
        self.null_tokens = {""}
        if head is not None:
            self._observe_head(head)

    def _observe_head(self, head: pa.RecordBatch) -> None:
        for column_index, column in self.format_detector.columns.items():
            cells = head.column(column_index)
            if cells.type != pa.string():
                continue
            text = self.format_detector.normalize_cells(cells)
            self.format_detector.observe_cells(column_index, text)
            if column.kind != "numeric":
                continue
            self.compatible_separators[column_index] = _find_compatible_separators(text)
            if text.null_count:
                null_tokens = pc.unique(cells.filter(text.is_null())).drop_null()
                self.null_tokens.update(null_tokens.to_pylist())

    def build_request(
        self, numeric_indices: list[int], string_indices: list[int], keep_empty_rows: bool
    ) -> ColumnRequest:
        """Request `numeric_indices`, then `string_indices`, using the formats detected so far."""
        detector = self.format_detector
        detected_separators = detector.decimal_separators.copy()  # other threads may add to it
        most_common = Counter(detected_separators.values()).most_common(1)
        parser_separator = detector.options.decimal or (most_common[0][0] if most_common else ".")

        column_types = dict.fromkeys(numeric_indices + string_indices, pa.string())
        zero_padding_candidates = []
        for column_index, compatible in self.compatible_separators.items():
            has_only_integers = compatible == BOTH_SEPARATORS
            if has_only_integers and detector.is_training:
                zero_padding_candidates.append(column_index)
            if column_index in string_indices:
                continue
            separator = detector.options.decimal or detected_separators.get(column_index)
            if separator == parser_separator and separator in compatible:
                column_types[column_index] = self.number_type
            elif has_only_integers:
                # The conversion fails at the first separator, which the detector must then examine.
                column_types[column_index] = pa.int64()
        return ColumnRequest(
            column_types=column_types,
            null_values=sorted(self.null_tokens),
            decimal_separator=parser_separator,
            zero_padding_candidates=zero_padding_candidates,
            keep_empty_rows=keep_empty_rows,
        )


def _find_compatible_separators(text: pa.Array) -> str:
    """Return the decimal separators with which every cell of `text` is a plain number."""
    has_point = numbers.contains_any_bytes(text, b".")
    has_comma = numbers.contains_any_bytes(text, b",")
    if has_point and has_comma:
        return ""
    if has_comma:
        text = pc.replace_substring(text, ",", ".")
    if numbers.try_parse_plain_numbers(text) is None:
        return ""
    if has_point:
        return "."
    return "," if has_comma else BOTH_SEPARATORS
