"""Shuffle data of any size into CSV shards, with a two-pass external shuffle."""

import math
import tempfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tabular.config import ShardOptions
from tabular.data.files import reader
from tabular.data.files.cell_types import to_string_array
from tabular.data.files.names import normalize_name
from tabular.data.files.source import ColumnRequest, Source
from tabular.data.values import dates, numbers
from tabular.data.values.format_detection import FormatDetector
from tabular.data.write.rewrite import format_csv_lines, format_header_line, get_string_buffer
from tabular.errors import InputError, quote_text
from tabular.schema import Column
from tabular.util.parallel import map_in_parallel

SHARD_BYTES = 64 << 20  # the target size of a bucket, and by default of a shard
DATE_SAMPLE_SIZE = 100
LINE_LENGTHS_SUFFIX = ".n"  # of the file that holds a bucket's line lengths, as int32


class FormattedChunk(NamedTuple):
    """One chunk's rows as CSV lines."""

    lines: pa.Array
    skipped_rows: int
    footer_lines: tuple[str, ...]
    fraction_read: float


class ShardSummary(NamedTuple):
    row_count: int
    skipped_count: int
    shard_count: int
    footer_lines: list[str]


class _ChunkFormatter:
    """Formats the chunks of `source` as CSV lines, in the column order of `first_source`.

    After shuffling, a cell such as 1,500 or 01/02/2024 can no longer be traced to its file's
    format. Decimal commas are therefore converted, and date orders must agree between files.
    All formatters share `date_order_by_name`, which is keyed by normalized column name.
    """

    def __init__(
        self,
        source: Source,
        first_source: Source,
        options: ShardOptions,
        date_order_by_name: dict[str, str],
    ) -> None:
        reader.require_same_columns(first_source, source)
        self._source = source
        self._date_order_by_name = date_order_by_name
        self._column_indices = [
            source.header.require_column_index(name) for name in first_source.header.names
        ]
        request = ColumnRequest(dict.fromkeys(self._column_indices, pa.string()))
        self._parse_chunk = source.make_parser(request)
        self._detector = _create_format_detector(source, options)

    def format_chunk(self, source_chunk: reader.SourceChunk) -> FormattedChunk:
        parsed_chunk = self._parse_chunk(source_chunk.chunk)
        columns = [
            self._format_column(column_index, cells)
            for column_index, cells in zip(
                self._column_indices, parsed_chunk.batch.columns, strict=False
            )
        ]
        return FormattedChunk(
            lines=format_csv_lines(columns),
            skipped_rows=parsed_chunk.skipped_count,
            footer_lines=parsed_chunk.footer_lines,
            fraction_read=source_chunk.fraction_read,
        )

    def _format_column(self, column_index: int, cells: pa.Array) -> pa.Array:
        text = to_string_array(cells)
        if cells.type not in (pa.string(), pa.large_string()):
            return text
        if column_index not in self._detector.decimal_separators:
            self._require_consistent_date_order(column_index, text)
        separator = self._detector.resolve_decimal_separator(column_index, text)
        name = self._source.header.names[column_index]
        if name in self._detector.ambiguity_errors:
            raise InputError.from_problems([self._detector.ambiguity_errors[name]])
        return _convert_decimal_commas(text) if separator == "," else text

    def _require_consistent_date_order(self, column_index: int, text: pa.Array) -> None:
        if not dates.find_order_dependent_dates(text[:DATE_SAMPLE_SIZE]):
            return
        name = self._source.header.names[column_index]
        order = self._detector.resolve_date_order(column_index, text)
        if name in self._detector.guessed_date_orders:
            return
        expected_order = self._date_order_by_name.setdefault(normalize_name(name), order)
        if order != expected_order:
            raise InputError(
                f"{self._source.name}, column {quote_text(name)}: the date order is {order}, "
                f"but {expected_order} in another file.",
                "Shard the files separately, or train on them without sharding.",
                column=name,
            )


def _create_format_detector(source: Source, options: ShardOptions) -> FormatDetector:
    """Create a detector for every column of `source`, initialized from its first rows."""
    columns = {
        index: Column(name=name, kind="text") for index, name in enumerate(source.header.names)
    }
    detector = FormatDetector(source, columns, options, is_training=True)
    for column_index, cells in enumerate(source.read_head().columns):
        if cells.type == pa.string():
            detector.observe_cells(column_index, detector.normalize_cells(cells))
    return detector


def _convert_decimal_commas(text: pa.Array) -> pa.Array:
    """Rewrite 1.234,5 as 1234.5. In a comma-delimited file, `1,500` would be read as 1500."""
    if not numbers.contains_any_bytes(text, b".,"):
        return text
    is_number = np.isfinite(numbers.parse_numbers(pc.utf8_trim_whitespace(text), ","))
    converted = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
    return pc.if_else(is_number, converted, text)


def _iter_formatted_chunks(
    sources: list[Source], options: ShardOptions
) -> Iterator[FormattedChunk]:
    """Format the chunks of `sources` in parallel, with a progress bar."""
    date_order_by_name: dict[str, str] = {}

    @lru_cache(1)
    def get_formatter(source_index: int) -> _ChunkFormatter:
        return _ChunkFormatter(sources[source_index], sources[0], options, date_order_by_name)

    def run_task(
        task: tuple[_ChunkFormatter, reader.SourceChunk],
    ) -> tuple[FormattedChunk, int, float]:
        formatter, source_chunk = task
        chunk = formatter.format_chunk(source_chunk)
        return chunk, len(chunk.lines), chunk.fraction_read

    tasks = (
        (get_formatter(source_chunk.source_index), source_chunk)
        for source_chunk in reader.iter_source_chunks(sources)
    )
    return reader.iter_with_progress("Shuffling", map_in_parallel(run_task, tasks))


def write_shards(
    sources: list[Source], options: ShardOptions, output_directory: Path
) -> ShardSummary:
    """Create `output_directory`, and write the rows of `sources` to it as shuffled shards.

    The first pass scatters rows at random into bucket files that each fit in memory. The second
    shuffles each bucket and appends it to a shard.
    """
    rng = np.random.default_rng(options.seed)
    shard_count = options.shards
    bucket_paths: list[Path] = []
    row_count = 0
    skipped_count = 0
    footer_lines: list[str] = []
    output_directory.mkdir()
    with tempfile.TemporaryDirectory(dir=output_directory) as bucket_directory:
        for chunk in _iter_formatted_chunks(sources, options):
            if not bucket_paths:
                min_bucket_count = _estimate_bucket_count(sources, chunk)
                shard_count = shard_count or min_bucket_count
                bucket_count = shard_count * math.ceil(min_bucket_count / shard_count)
                bucket_paths = [Path(bucket_directory, str(index)) for index in range(bucket_count)]
            row_count += len(chunk.lines)
            skipped_count += chunk.skipped_rows
            footer_lines += chunk.footer_lines
            _scatter_lines(chunk.lines, bucket_paths, rng)
        if not row_count or not shard_count:
            raise reader.make_no_rows_error(sources, skipped_count=skipped_count)

        for shard_index in range(shard_count):
            with (output_directory / f"part-{shard_index:05}.csv").open("wb") as file:
                file.write(format_header_line(sources[0].header.names))
                for bucket_path in bucket_paths[shard_index::shard_count]:
                    file.write(_pop_shuffled_bucket(bucket_path, rng))
    return ShardSummary(row_count, skipped_count, shard_count, footer_lines)


def _estimate_bucket_count(sources: list[Source], first_chunk: FormattedChunk) -> int:
    """Return how many buckets of SHARD_BYTES the formatted rows of `sources` will need."""
    file_bytes = sum(file.size_bytes for file in reader.get_source_files(sources))
    extrapolated_bytes = first_chunk.lines.nbytes / first_chunk.fraction_read
    return math.ceil(max(extrapolated_bytes, file_bytes, 1) / SHARD_BYTES)


def _scatter_lines(lines: pa.Array, bucket_paths: list[Path], rng: np.random.Generator) -> None:
    """Append a random partition of `lines` to the buckets."""
    # Equal partitions, assigned to the buckets in random order, keep the shards the same size.
    partitions = np.array_split(rng.permutation(len(lines)), len(bucket_paths))
    bucket_indices = rng.permutation(len(bucket_paths))
    for bucket_index, line_indices in zip(bucket_indices, partitions, strict=True):
        bucket_path = bucket_paths[bucket_index]
        bucket_lines = lines.take(line_indices)
        with bucket_path.open("ab") as file:
            file.write(get_string_buffer(bucket_lines))
        with bucket_path.with_suffix(LINE_LENGTHS_SUFFIX).open("ab") as file:
            file.write(pc.binary_length(bucket_lines).to_numpy().tobytes())


def _pop_shuffled_bucket(bucket_path: Path, rng: np.random.Generator) -> pa.Buffer | bytes:
    """Delete the file at `bucket_path`, and return its lines in random order."""
    lengths = np.fromfile(bucket_path.with_suffix(LINE_LENGTHS_SUFFIX), np.int32)
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    data = pa.py_buffer(bucket_path.read_bytes())
    bucket_path.unlink()
    lines = pa.StringArray.from_buffers(len(lengths), pa.py_buffer(offsets), data)
    return get_string_buffer(lines.take(rng.permutation(len(lengths))))
