"""Detect the decimal separator and date order of each column of a source.

In a file, and in any training data, a column has one format: if a cell is ambiguous and the
first rows did not determine the format, the rest of the source is searched for evidence. The
rows of an in-memory frame or a request are independent, and default to the schema's format.
"""

import threading
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tabular.config import DateOrder, ReadOptions
from tabular.data.files.cell_types import is_datetime_type, is_numeric_type, to_string_array
from tabular.data.files.source import ColumnRequest, Source
from tabular.data.values import dates, numbers
from tabular.errors import InputError, Problem, make_problem, quote_text
from tabular.messages import Option, Text
from tabular.schema import Column

type FormatField = Literal["decimal", "date_order"]  # a field of both Column and ReadOptions

OPPOSITE_SEPARATOR = {".": ",", ",": "."}
MIN_DATES_FOR_YEAR_DETECTION = 20


class FormatDetector:
    """Detects the formats of one source, and parses its numbers and dates with them.

    `columns` maps the source's column indices to columns. A column of kind `text` is examined
    for both numbers and dates.
    """

    def __init__(
        self, source: Source, columns: dict[int, Column], options: ReadOptions, is_training: bool
    ) -> None:
        self.source = source
        self.columns = columns
        self.options = options
        self.is_training = is_training
        self.uses_whole_source = is_training or source.file is not None
        # Detected formats, by column index.
        self.decimal_separators: dict[int, Any] = {}
        self.date_orders: dict[int, Any] = {}
        # For the scan, by (column name, Column field): formats used with and without evidence.
        self.detected_formats: dict[tuple[str, str], Any] = {}
        self.assumed_formats: dict[tuple[str, str], Any] = {}
        # By column name.
        self.guessed_date_orders: dict[str, DateOrder] = {}
        self.ambiguity_errors: dict[str, Problem] = {}

        self._observed_dates: dict[int, set[str]] = {}
        self._search_lock = threading.Lock()
        self._search_steps = self._iter_search_steps()

    @property
    def differs_from_training(self) -> bool:
        """Whether a format detected in new data differs from that of the training data."""
        detected_by_field = {"decimal": self.decimal_separators, "date_order": self.date_orders}
        return not self.is_training and any(
            getattr(self.columns[column_index], field) not in (detected_format, None)
            for field, detected in detected_by_field.items()
            for column_index, detected_format in detected.copy().items()
        )

    def normalize_cells(self, cells: pa.Array) -> pa.Array:
        """Convert `cells` to trimmed strings, with null in place of null tokens."""
        return numbers.replace_null_tokens(to_string_array(cells), self.options.na)

    def observe_cells(self, column_index: int, text: pa.Array) -> None:
        """Detect the column's formats from `text`. A detected format is never revised."""
        column = self.columns[column_index]
        if column.kind != "date" and column_index not in self.decimal_separators:
            self._observe_numbers(column_index, text)
        if column.kind != "numeric" and column_index not in self.date_orders:
            self._observe_dates(column_index, text)

    def _observe_numbers(self, column_index: int, text: pa.Array) -> None:
        separator = numbers.detect_decimal_separator(text)
        if separator:
            self.decimal_separators[column_index] = separator
            self.detected_formats[self.columns[column_index].name, "decimal"] = separator

    def _observe_dates(self, column_index: int, text: pa.Array) -> None:
        previous_dates = self._observed_dates.get(column_index, set())
        observed_dates = previous_dates | dates.find_order_dependent_dates(text)
        self._observed_dates[column_index] = observed_dates
        orders = dates.find_possible_date_orders(observed_dates)
        can_detect_year = len(observed_dates) >= MIN_DATES_FOR_YEAR_DETECTION
        if len(orders) == 1 or ("mdy" not in orders and can_detect_year):
            self._select_date_order(column_index, orders)

    def _select_date_order(self, column_index: int, orders: set[DateOrder]) -> None:
        """Record the most likely of `orders`, preferring that of the training data."""
        column = self.columns[column_index]
        order = column.date_order if column.date_order in orders else min(orders)
        is_undetermined = not column.date_order and len(orders) > 1
        if is_undetermined and dates.is_likely_year_first(self._observed_dates[column_index]):
            order = "ymd"
            self.guessed_date_orders[column.name] = order
        self.detected_formats[column.name, "date_order"] = order
        self.date_orders[column_index] = order

    def _needs_search(self, column_index: int) -> bool:
        if column_index in self.decimal_separators or column_index in self.date_orders:
            return False
        column_type = self.source.get_column_type(self.source.header.names[column_index])
        return not (is_numeric_type(column_type) or is_datetime_type(column_type))

    def _iter_search_steps(self) -> Iterator[bool]:
        """Observe the columns that have no format yet, yielding True after each chunk."""
        column_indices = [index for index in self.columns if self._needs_search(index)]
        request = ColumnRequest(dict.fromkeys(column_indices, pa.string()))
        parse_chunk = self.source.make_parser(request)
        for chunk, _ in self.source.iter_chunks():
            for index, cells in zip(column_indices, parse_chunk(chunk).batch.columns, strict=True):
                self.observe_cells(index, self.normalize_cells(cells))
            yield True
        # No more evidence will come, so MIN_DATES_FOR_YEAR_DETECTION no longer applies.
        for index, observed_dates in self._observed_dates.items():
            if index in self.date_orders:
                continue
            orders = dates.find_possible_date_orders(observed_dates)
            if "mdy" not in orders:
                self._select_date_order(index, orders)

    def _search_until_detected(self, column_index: int, detected: dict[int, Any]) -> None:
        """Resume the search until `column_index` is in `detected` or the source is exhausted."""
        with self._search_lock:
            while self.uses_whole_source and column_index not in detected:
                if not next(self._search_steps, False):
                    break

    def _infer_format(self, column_index: int, field: FormatField, detected: dict[int, Any]) -> Any:
        """Return the column's value for `field`, or None if it is unknown.

        In order of precedence: the option, the column's entry in `detected`, a change from the
        training format on which the other columns agree, and the training format.
        """
        known_format = getattr(self.options, field) or detected.get(column_index)
        if known_format:
            return known_format
        changed_formats = {
            detected_format
            for index, detected_format in list(detected.items())
            if detected_format != getattr(self.columns[index], field)
        }
        if len(changed_formats) == 1:
            return changed_formats.pop()
        return getattr(self.columns[column_index], field)

    @cached_property
    def _may_contain_commas(self) -> bool:
        return self.source.may_contain_commas()

    def resolve_decimal_separator(self, column_index: int, text: pa.Array) -> str:
        """Return the decimal separator for `text`, searching the source if necessary."""
        column = self.columns[column_index]
        known_separator = self.options.decimal or self.decimal_separators.get(column_index)
        if known_separator:
            return known_separator
        if not numbers.has_separators(text):
            return "."

        uses_decimal_comma = "," in (column.decimal, *self.decimal_separators.values())
        if not uses_decimal_comma and not self._may_contain_commas:
            self.decimal_separators[column_index] = "."
        self._search_until_detected(column_index, self.decimal_separators)
        separator = self._infer_format(column_index, "decimal", self.decimal_separators)
        self._check_ambiguous_numbers(column_index, text, separator)
        separator = separator or "."
        self.assumed_formats[column.name, "decimal"] = separator
        return separator

    def _get_ambiguous_separators(self, column_index: int, inferred_separator: str | None) -> str:
        """Return the characters that may be either a decimal or a thousands separator."""
        if not inferred_separator:
            return self.source.ambiguous_separators
        column = self.columns[column_index]
        if (
            column_index in self.decimal_separators
            or inferred_separator != column.decimal
            or column.has_thousands_separator
            or not self.source.file
        ):
            return ""
        # The training data had no thousands separator, so one here may be a decimal separator.
        if inferred_separator == ",":
            return "."
        return self.source.ambiguous_separators.replace(".", "")

    def _check_ambiguous_numbers(
        self, column_index: int, text: pa.Array, inferred_separator: str | None
    ) -> None:
        separators = self._get_ambiguous_separators(column_index, inferred_separator)
        if not separators:
            return
        row_index = numbers.find_first_ambiguous_index(text, separators)
        if row_index is not None:
            cell = quote_text(text[row_index].as_py())
            self._report_ambiguity(
                self.columns[column_index],
                f"{cell} may have a decimal or a thousands separator.",
                t"Pass {Option('decimal', ',')} or {Option('decimal', '.')}.",
            )

    def parse_numbers(self, column_index: int, text: pa.Array) -> np.ndarray:
        """Return float64 values, with NaN where `text` is null or not a number."""
        separator = self.resolve_decimal_separator(column_index, text)
        other_separator = OPPOSITE_SEPARATOR[separator]
        values = numbers.parse_numbers(text, separator)
        if self.is_training and numbers.contains_any_bytes(text, other_separator.encode()):
            is_grouped = pc.match_substring(text, other_separator).filter(np.isfinite(values))
            if is_grouped.true_count:
                column_name = self.columns[column_index].name
                self.detected_formats[column_name, "has_thousands_separator"] = True
        if not self.uses_whole_source and not self.options.decimal:
            # Rows are independent, and a cell such as 0,5 is valid in only one format.
            fallback_values = numbers.parse_numbers(text, other_separator)
            values = np.where(np.isnan(values), fallback_values, values)
        return values

    def resolve_date_order(self, column_index: int, text: pa.Array) -> DateOrder:
        """Return the date order for `text`, searching the source if necessary."""
        column = self.columns[column_index]
        known_order = self.options.date_order or self.date_orders.get(column_index)
        if known_order:
            return known_order
        order_dependent_dates = dates.find_order_dependent_dates(text)
        if not order_dependent_dates:
            return "mdy"

        self._search_until_detected(column_index, self.date_orders)
        order = self._infer_format(column_index, "date_order", self.date_orders)
        if order:
            self.assumed_formats[column.name, "date_order"] = order
            return order

        self.assumed_formats[column.name, "date_order"] = "mdy"
        self.guessed_date_orders[column.name] = "mdy"
        if not self.is_training and any(map(_is_ambiguous_date, order_dependent_dates)):
            self._report_ambiguity(
                column,
                "day and month cannot be told apart.",
                "Write the dates as 2024-01-31.",
                t"Or pass {Option('date_order', 'dmy')} or {Option('date_order', 'mdy')}.",
            )
        return "mdy" if self.uses_whole_source else "dmy"

    def parse_dates(self, column_index: int, text: pa.Array) -> np.ndarray:
        """Return float64 epoch seconds, with NaN where `text` is null or not a date."""
        values = dates.parse_dates(text, self.resolve_date_order(column_index, text))
        if self.uses_whole_source or self.options.date_order:
            return values
        # Rows are independent, and a cell such as 13/01/2024 is valid in only one order.
        for order in ("dmy", "mdy"):
            if np.isnan(values).sum() > text.null_count:
                values = np.where(np.isnan(values), dates.parse_dates(text, order), values)
        return values

    def _report_ambiguity(self, column: Column, cause: str, *suggestions: Text) -> None:
        """Record the problem, and raise it for new data. The scan reports all columns at once."""
        problem = make_problem(
            f"{self.source.name}, column {quote_text(column.name)}: {cause}",
            *suggestions,
            column=column.name,
        )
        self.ambiguity_errors[column.name] = problem
        if not self.is_training:
            raise InputError.from_problems([problem])


def _is_ambiguous_date(date: str) -> bool:
    return {"dmy", "mdy"} <= dates.find_possible_date_orders({date})
