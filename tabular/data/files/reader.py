"""Open the input data as sources, and iterate over their chunks in order."""

import os
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from tabular.config import ReadOptions
from tabular.data.files import partitions, paths
from tabular.data.files.csv_source import CsvSource
from tabular.data.files.dialect import EmptyFileError
from tabular.data.files.frames import is_in_memory_data
from tabular.data.files.location import Location
from tabular.data.files.records import Block
from tabular.data.files.source import Source
from tabular.data.files.table_source import MemorySource, ParquetSource, is_parquet
from tabular.errors import InputError, format_names
from tabular.schema import Schema
from tabular.util import progress

# A file, directory or glob pattern, or a list of them; a DataFrame, Arrow table or list of dicts.
DataInput = Any

MAX_CONCURRENT_REQUESTS = 16
MIN_FRACTION_READ = 1e-9  # avoids division by zero when extrapolating the row count


def to_path_patterns(data: DataInput) -> list[paths.PathLike]:
    patterns = list(data) if isinstance(data, list | tuple) else [data]
    if not patterns or not all(isinstance(item, str | os.PathLike) for item in patterns):
        raise InputError("Give data: paths, a pandas, Polars or Arrow frame, or a list of dicts.")
    return patterns


def _open_file(
    file: Location,
    options: ReadOptions,
    expected_columns: Collection[str],
    reference_source: CsvSource | None = None,
) -> Source | EmptyFileError:
    """Open `file`. If it is empty, return the error so that the caller can skip or raise it."""
    try:
        if is_parquet(file):
            return ParquetSource(file)
        return CsvSource(file, options, expected_columns, reference_source)
    except EmptyFileError as error:
        return error


def _open_files(
    files: list[Location], options: ReadOptions, expected_columns: Collection[str]
) -> tuple[list[Source], list[Location]]:
    """Return the sources and the empty files. Raise EmptyFileError if all `files` are empty."""
    open_file = partial(_open_file, options=options, expected_columns=expected_columns)
    results = []
    for file in files:
        result = open_file(file)
        results.append(result)
        if isinstance(result, Source):
            break
    if isinstance(result, EmptyFileError):
        raise result

    # The remaining files reuse the dialect of the first source if it matches.
    if isinstance(result, CsvSource):
        open_file = partial(open_file, reference_source=result)
    remaining_files = files[len(results) :]
    if files[-1].is_remote:
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as executor:
            results.extend(executor.map(open_file, remaining_files))
    else:
        results.extend(map(open_file, remaining_files))

    sources = [result for result in results if isinstance(result, Source)]
    empty_files = [
        file
        for file, result in zip(files, results, strict=True)
        if isinstance(result, EmptyFileError)
    ]
    return sources, empty_files


def open_sources(
    data: DataInput,
    options: ReadOptions,
    expected_columns: Collection[str] = (),
    keep_incidental_keys: bool = False,
) -> list[Source]:
    """Return one source for in-memory `data`, or one for each of its non-empty files.

    `expected_columns` are the names that the caller will look up. `keep_incidental_keys` also
    exposes the partition keys of `partitions.find_incidental_keys` as columns. The first source
    lists all skipped files.
    """
    if is_in_memory_data(data):
        return [MemorySource(data)]
    files, skipped_files, pattern_roots = paths.expand_patterns(to_path_patterns(data))
    sources, empty_files = _open_files(files, options, expected_columns)
    sources[0].skipped_files = skipped_files + empty_files
    if any(map(partitions.get_partition_values, files)):
        excluded_keys = set()
        if not keep_incidental_keys:
            columns = [*expected_columns, *options.referenced_columns]
            excluded_keys = partitions.find_incidental_keys(files, pattern_roots, columns)
        partitions.select_partition_columns(sources, lambda key: key not in excluded_keys)
    return sources


def open_sources_for_schema(schema: Schema, data: DataInput, options: ReadOptions) -> list[Source]:
    """Open new data for a trained model. Headerless files follow the training column order."""
    sources = open_sources(data, options, schema.header, keep_incidental_keys=True)
    was_trained_without_header = schema.header[:1] == ("c0",)
    if was_trained_without_header or options.no_header:
        for source in sources:
            if isinstance(source, CsvSource) and not source.dialect.raw_header:
                partitions.assign_training_column_names(source, schema.header, schema.label.name)
    return sources


def require_same_columns(first: Source, other: Source) -> None:
    """Raise InputError unless both sources have the same columns, in any order."""
    if other.header.names != first.header.names:
        other.header.require_columns(first.header.names)
        for name in other.header.names:
            first.header.require_column_index(name, f"but {other.name} has")


def get_source_files(sources: Iterable[Source]) -> list[Location]:
    return [source.file for source in sources if source.file]


def compute_checksum(sources: Sequence[Source]) -> str:
    """Describe the size and CRC-32 of the rows, which are equal for every copy of the data."""
    size_bytes = 0
    checksum = 0
    for source_index, chunk, _ in iter_source_chunks(sources):
        data = chunk.data if isinstance(chunk, Block) else chunk.batch.serialize()
        partition_text = "".join(sources[source_index].partition_values.values())
        size_bytes += len(data)
        checksum = zlib.crc32(data, checksum)
        checksum = zlib.crc32(partition_text.encode(), checksum)
    return f"{size_bytes:,} bytes of rows with the checksum {checksum:08x}"


def make_no_rows_error(
    sources: Sequence[Source], unlabelled_count: int = 0, skipped_count: int = 0
) -> InputError:
    names = (
        sources[0].name if len(sources) == 1 else format_names(source.name for source in sources)
    )
    if unlabelled_count or skipped_count:
        return InputError(
            f"{names}: no usable rows ({unlabelled_count:,} without a label, "
            f"{skipped_count:,} skipped as invalid)."
        )
    return InputError(f"{names} has a header but no rows.")


class SourceChunk(NamedTuple):
    source_index: int
    chunk: Any
    fraction_read: float  # of the bytes of all sources


def iter_source_chunks(
    sources: Sequence[Source], max_rows: int | None = None
) -> Iterator[SourceChunk]:
    """Yield chunks of at most `max_rows` rows. Raise InputError if a file changes meanwhile."""
    for source in sources:
        source.require_unchanged()
    sizes = [source.size_bytes for source in sources]
    total_bytes = sum(sizes)
    completed_bytes = 0
    for index, source in enumerate(sources):
        for chunk, source_fraction in source.iter_chunks(max_rows):
            bytes_read = completed_bytes + source_fraction * sizes[index]
            yield SourceChunk(index, chunk, bytes_read / total_bytes)
        source.require_unchanged()
        completed_bytes += sizes[index]


def iter_with_progress[T](title: str, results: Iterable[tuple[T, int, float]]) -> Iterator[T]:
    """Yield the result of each (result, row count, fraction read), and show a progress bar."""
    rows_read = 0
    with ExitStack() as stack:
        bar = None
        for result, row_count, fraction_read in results:
            rows_read += row_count
            if bar is None and fraction_read < 1:
                bar = stack.enter_context(progress.create_bar(title))
            if bar is not None:
                estimated_rows = int(rows_read / max(fraction_read, MIN_FRACTION_READ))
                bar.total = max(estimated_rows, rows_read)
                bar.update(row_count)
            yield result
