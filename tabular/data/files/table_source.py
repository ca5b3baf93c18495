"""Columnar sources: Parquet files, DataFrames, Arrow tables and lists of dicts."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa

from tabular.data.files.frames import ObjectColumns, to_arrow_table
from tabular.data.files.location import Location
from tabular.data.files.names import Header
from tabular.data.files.source import HEAD_ROWS, ColumnRequest, ParsedChunk, Source, select_columns
from tabular.errors import InputError

CHUNK_CELLS = 1_000_000
CHUNK_BYTES = 8 << 20
MIN_CHUNK_ROWS = 64  # overrides CHUNK_CELLS, but not CHUNK_BYTES
REMOTE_BUFFER_BYTES = 64 << 20
MIN_COLUMN_BUFFER_BYTES = 64 << 10
PARQUET_SUFFIXES = {".parquet", ".pq"}
PARQUET_SIGNATURE = b"PAR1\x15"  # the magic number, and the first byte of a page header


class TableChunk(NamedTuple):
    batch: pa.RecordBatch
    row_offset: int  # the index in the source of the batch's first row
    size_bytes: int  # estimated


@lru_cache(maxsize=8)
def _make_header(names: tuple[str, ...], source_name: str) -> Header:
    return Header([name.strip() for name in names], source_name)


class ColumnarSource(Source):
    """A source whose columns already have Arrow types."""

    schema: pa.Schema
    row_count: int
    bytes_per_row: float

    def _set_metadata(self, schema: pa.Schema, row_count: int, size_bytes: int) -> None:
        self.schema = schema
        self.row_count = row_count
        self.bytes_per_row = max(size_bytes / max(row_count, 1), 1)
        self.header = _make_header(tuple(schema.names), self.name)

    def get_declared_categorical_columns(self) -> set[str]:
        # In Parquet, only the pandas metadata records that a numeric column was categorical.
        pandas_columns = (self.schema.pandas_metadata or {}).get("columns", [])
        categorical_names = {
            column["field_name"]
            for column in pandas_columns
            if column["pandas_type"] == "categorical"
        }
        return {
            name
            for name, field in zip(self.stored_column_names, self.schema, strict=True)
            if field.name in categorical_names or pa.types.is_dictionary(field.type)
        }

    def get_column_type(self, name: str) -> pa.DataType:
        index = self.header.require_column_index(name)
        is_stored = index < len(self.schema)
        return self.schema.field(index).type if is_stored else pa.string()

    @abstractmethod
    def _iter_batches(self, max_rows: int) -> Iterator[pa.RecordBatch]: ...

    def _compute_chunk_rows(self, max_rows: int | None) -> int:
        rows_within_cell_limit = max(CHUNK_CELLS // max(len(self.schema), 1), MIN_CHUNK_ROWS)
        chunk_rows = min(rows_within_cell_limit, CHUNK_BYTES / self.bytes_per_row)
        if max_rows:
            chunk_rows = min(chunk_rows, max_rows)
        return max(int(chunk_rows), 1)

    def iter_chunks(self, max_rows: int | None = None) -> Iterator[tuple[TableChunk, float]]:
        rows_read = 0
        for batch in self._iter_batches(self._compute_chunk_rows(max_rows)):
            if len(batch) == 0:
                continue
            chunk = TableChunk(batch, rows_read, int(len(batch) * self.bytes_per_row))
            rows_read += len(batch)
            yield chunk, rows_read / self.row_count

    def _make_stored_column_parser(
        self, request: ColumnRequest
    ) -> Callable[[TableChunk], ParsedChunk]:
        def parse_chunk(chunk: TableChunk) -> ParsedChunk:
            # The lambda must not capture `chunk`, which would keep unselected columns in memory.
            batch, row_offset, size_bytes = chunk
            return ParsedChunk(
                select_columns(batch, request.column_types),
                lambda row_index: self._format_row_location(row_offset + row_index),
                size_bytes,
            )

        return parse_chunk

    def _format_row_location(self, row_index: int) -> str:
        return f"{self.name}, row {row_index + 1:,}"

    def _read_stored_head(self) -> pa.RecordBatch:
        for chunk, _ in self.iter_chunks():
            return chunk.batch[:HEAD_ROWS]
        return pa.RecordBatch.from_pylist([], self.schema)


class ParquetSource(ColumnarSource):
    """A Parquet file, without the unnamed index columns that pandas writes."""

    file: Location

    def __init__(self, file: Location) -> None:
        super().__init__(file)
        with self._open_parquet() as parquet:
            stored_schema = parquet.schema_arrow
            metadata = parquet.metadata
            self._row_group_sizes = [
                metadata.row_group(index).total_byte_size
                for index in range(metadata.num_row_groups)
            ]
        fields = [field for field in stored_schema if not field.name.startswith("__index_level_")]
        if not fields:
            raise InputError(f"{self.name} has no columns.")
        schema = pa.schema(fields, stored_schema.metadata)
        self._set_metadata(schema, metadata.num_rows, sum(self._row_group_sizes))

    @contextmanager
    def _open_parquet(self, **buffer_options: Any) -> Iterator[Any]:
        import pyarrow.parquet

        try:
            with self.file.open() as raw_file:
                # In nanoseconds, Spark's timestamps would overflow after the year 2262.
                yield pyarrow.parquet.ParquetFile(
                    raw_file, coerce_int96_timestamp_unit="us", **buffer_options
                )
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self.name} cannot be read as Parquet: {error}") from None

    def _iter_batches(self, max_rows: int) -> Iterator[pa.RecordBatch]:
        # Each read of a remote file is a request, so reads are as large as memory allows.
        budget_bytes = REMOTE_BUFFER_BYTES if self.file.is_remote else 0
        pre_buffer = max(self._row_group_sizes, default=0) < budget_bytes
        column_bytes = min(budget_bytes // len(self.schema), CHUNK_BYTES)
        buffer_size = max(column_bytes, MIN_COLUMN_BUFFER_BYTES)
        with self._open_parquet(pre_buffer=pre_buffer, buffer_size=buffer_size) as parquet:
            if pre_buffer:  # Arrow buffers every requested row group, so request one at a time
                for index in range(len(self._row_group_sizes)):
                    yield from parquet.iter_batches(max_rows, [index], self.schema.names)
            else:
                yield from parquet.iter_batches(max_rows, columns=self.schema.names)


def is_parquet(file: Location) -> bool:
    if file.size_bytes and PARQUET_SUFFIXES.intersection(file.suffixes):
        return True
    with file.open() as raw_file:
        return raw_file.read(len(PARQUET_SIGNATURE)) == PARQUET_SIGNATURE


class MemorySource(ColumnarSource):
    """In-memory data of any type that `to_arrow_table` accepts."""

    def __init__(self, data: Any) -> None:
        super().__init__(None)
        self.json_key = data.json_key if isinstance(data, ObjectColumns) else None
        self.name = self.json_key or self.name
        self.table = to_arrow_table(data)
        row_count = len(self.table)
        # A single row is always one chunk, so its size need not be measured.
        size_bytes = self.table.get_total_buffer_size() if row_count > 1 else 1
        self._set_metadata(self.table.schema, row_count, size_bytes)

    def _iter_batches(self, max_rows: int) -> Iterator[pa.RecordBatch]:
        return iter(self.table.to_batches(max_rows))

    def _format_row_location(self, row_index: int) -> str:
        if self.json_key:
            return f"{self.json_key}[{row_index}]"
        return super()._format_row_location(row_index)
