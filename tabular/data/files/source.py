"""The common interface of CSV files, Parquet files and in-memory tables."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tabular.data.files.location import Location
from tabular.data.files.names import Header

HEAD_ROWS = 20_000
INTEGER_PATTERN = re.compile("0|-?[1-9][0-9]{0,14}")  # no leading zeros, and exact in float64


@dataclass
class ColumnRequest:
    """The columns to read, by index. The types are hints: a column may be returned as text."""

    column_types: dict[int, pa.DataType]
    null_values: list[str] = field(default_factory=lambda: [""])
    decimal_separator: str = "."
    # These columns are read as text from any chunk in which they may have a value such as 007.
    zero_padding_candidates: list[int] = field(default_factory=list)
    keep_empty_rows: bool = False  # whether to return rows in which every cell is empty


@dataclass
class ParsedChunk:
    batch: pa.RecordBatch  # the requested columns, in the order of the request
    format_row_location: Callable[[int], str]  # maps a row index to its file and line
    size_bytes: int = 0  # of the unparsed chunk
    readable_mask: np.ndarray | None = None  # which of the chunk's rows `batch` has; None if all
    has_one_line_per_row: bool = False  # whether a TextLineDataset would yield exactly these rows
    footer_lines: tuple[str, ...] = ()  # skipped lines that followed these rows

    @property
    def skipped_count(self) -> int:
        return 0 if self.readable_mask is None else int((~self.readable_mask).sum())


def select_columns(batch: pa.RecordBatch, indices: Iterable[int]) -> pa.RecordBatch:
    """Return `batch.select(indices)`, avoiding its cost per column if that selects everything."""
    indices = list(indices)
    return batch if indices == list(range(batch.num_columns)) else batch.select(indices)


class Source(ABC):
    """A table that is read in chunks.

    Subclasses read the stored columns. This class appends the partition columns, whose values
    come from the names of the file's parent directories.
    """

    header: Header  # the stored columns, followed by the partition columns
    # Characters that may be either a decimal or a thousands separator, unless the values decide it.
    ambiguous_separators: str = ""

    def __init__(self, file: Location | None) -> None:
        self.name = str(file or "the data")
        self.file = file
        self.partition_values: dict[str, str] = {}  # by column name
        self.skipped_files: list[Location] = []

    @property
    def size_bytes(self) -> int:
        """The file size, or 1 if there is none, so that it is safe as a divisor."""
        return max(self.file.size_bytes, 1) if self.file else 1

    @property
    def stored_column_names(self) -> list[str]:
        return self.header.names[: len(self.header.names) - len(self.partition_values)]

    def set_columns(self, stored_names: Sequence[str], partition_values: dict[str, str]) -> None:
        """Rename the stored columns, and replace the partition columns."""
        if (
            stored_names != self.stored_column_names
            or partition_values.keys() != self.partition_values.keys()
        ):
            renamed_duplicates = self.header.renamed_duplicates
            self.header = Header([*stored_names, *partition_values], self.name)
            self.header.renamed_duplicates = renamed_duplicates
        self.partition_values = partition_values

    def require_unchanged(self) -> None:
        if self.file:
            self.file.require_unchanged()

    def get_declared_categorical_columns(self) -> set[str]:
        return set()

    def get_column_type(self, name: str) -> pa.DataType:
        return pa.string()

    def may_contain_commas(self) -> bool:
        """Return False only if no cell contains a comma."""
        return True

    @abstractmethod
    def iter_chunks(self, max_rows: int | None = None) -> Iterator[tuple[Any, float]]:
        """Yield unparsed chunks of at most `max_rows` rows, each with the fraction read so far."""

    @abstractmethod
    def _make_stored_column_parser(self, request: ColumnRequest) -> Callable[[Any], ParsedChunk]:
        """Implement `make_parser` for a `request` without partition columns."""

    @abstractmethod
    def _read_stored_head(self) -> pa.RecordBatch:
        """Implement `read_head` without the partition columns."""

    def make_parser(self, request: ColumnRequest) -> Callable[[Any], ParsedChunk]:
        """Return a thread-safe function that parses the columns in `request` from a chunk."""
        if not self.partition_values:
            return self._make_stored_column_parser(request)
        names = self.header.names
        stored_count = len(self.stored_column_names)
        stored_types = {
            index: data_type
            for index, data_type in request.column_types.items()
            if index < stored_count
        }
        # At least one stored column must be parsed to obtain the row count.
        parse_stored_columns = self._make_stored_column_parser(
            replace(request, column_types=stored_types or {0: pa.string()})
        )

        def parse_chunk(chunk: Any) -> ParsedChunk:
            parsed = parse_stored_columns(chunk)
            row_count = len(parsed.batch)
            stored_columns = iter(parsed.batch.columns)
            columns = []
            for index, data_type in request.column_types.items():
                if index in stored_types:
                    columns.append(next(stored_columns))
                else:
                    column = self._make_partition_column(names[index], chunk, row_count)
                    columns.append(_cast_partition_column(column, data_type))
            batch = pa.record_batch(columns, list(map(str, request.column_types)))
            return replace(parsed, batch=batch, has_one_line_per_row=False)

        return parse_chunk

    def read_head(self) -> pa.RecordBatch:
        """Return up to HEAD_ROWS first rows of every column, as text unless the source is typed."""
        head = self._read_stored_head()
        for name in self.partition_values:
            head = head.append_column(name, self._make_partition_column(name, None, len(head)))
        return head

    def _make_partition_column(self, name: str, chunk: Any, row_count: int) -> pa.Array:
        return pa.repeat(self.partition_values[name], row_count)


def _cast_partition_column(column: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Cast the string `column` to `data_type` if all of its values are integers.

    One text column among the numeric columns would slow down the decoding of all of them.
    """
    if data_type == pa.string():
        return column
    if all(map(INTEGER_PATTERN.fullmatch, pc.unique(column).to_pylist())):
        return column.cast(data_type)
    return column
