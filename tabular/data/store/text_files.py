"""Prepare CSV files for TextLineDataset: one row per line, and the same dialect in every file."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tabular.config import CheckOptions, ReadOptions
from tabular.data.files import records
from tabular.data.files.archives import COMPRESSION_BY_SUFFIX
from tabular.data.files.csv_source import CsvSource
from tabular.data.files.location import LocalLocation
from tabular.data.files.source import Source
from tabular.data.scan.measure import measure_blocks
from tabular.data.scan.statistics import ScanStatistics
from tabular.data.values.decode import Decoder, ReadPlan
from tabular.data.values.rows import DecodedRows
from tabular.data.write import rewrite
from tabular.util import machine

MAX_SHUFFLE_BUFFER_BYTES = 64 << 20
# Larger blocks parse faster, but each thread holds one in memory.
BLOCK_BYTES = max(16 // machine.get_thread_count(), 4) << 20
MAX_LINES_PER_BLOCK = 8_192
# Above either limit, parsing the text in every epoch costs too much.
MAX_TEXT_INPUT_BYTES = 16 << 20
MAX_TEXT_INPUT_COLUMNS = 256


def compute_shuffle_buffer_size(statistics: ScanStatistics, options: CheckOptions) -> int:
    """Return the buffer size in rows. Only the default is capped by MAX_SHUFFLE_BUFFER_BYTES."""
    if options.shuffle_buffer != CheckOptions.model_fields["shuffle_buffer"].default:
        return options.shuffle_buffer
    max_rows = int(MAX_SHUFFLE_BUFFER_BYTES / statistics.max_bytes_per_row) + 1
    return min(options.shuffle_buffer, max_rows)


def choose_input_mode(statistics: ScanStatistics, options: CheckOptions) -> str:
    """Resolve `options.input` to "text" or "cache".

    "auto" selects text only for small data that fits in the buffer, so the shuffle is uniform.
    """
    if options.input != "auto":
        return options.input
    is_small = (
        statistics.byte_count <= MAX_TEXT_INPUT_BYTES
        and len(statistics.decode_schema.header) <= MAX_TEXT_INPUT_COLUMNS
    )
    return "text" if is_small and statistics.row_count <= options.shuffle_buffer else "cache"


@dataclass
class TextFiles:
    """CSV files that TextLineDataset can read, and the decoder for their lines."""

    sources: list[CsvSource]
    row_counts: list[int]  # one for each of `sources`
    decoder: Decoder
    shuffle_buffer: int  # in rows
    lines_per_block: int  # lines to parse in one call

    @property
    def compression_types(self) -> list[str]:
        """TextLineDataset's `compression_type` for each of `sources`."""
        return ["GZIP" if _get_compression(source) else "" for source in self.sources]

    def parse_lines(self, lines: bytes, line_count: int) -> DecodedRows:
        dialect = self.sources[0].dialect
        data = records.strip_space_before_quotes(lines, dialect)
        data = records.unescape_quoted_fields(data, dialect)
        return self.decoder.decode_chunk(records.Block(data, line_count=line_count)).rows

    def iter_rows_with_hashes(
        self, identifier_candidates: set[str]
    ) -> Iterator[tuple[DecodedRows, np.ndarray]]:
        """Yield (rows, row hashes) in order, hashing the rows as the scan did."""
        for block in measure_blocks(list(self.sources), self.decoder.plan, identifier_candidates):
            yield block.rows, block.row_hashes

    def require_unchanged(self) -> None:
        for source in self.sources:
            source.require_unchanged()


def _get_compression(source: CsvSource) -> str | None:
    suffix = source.file.suffixes[-1]
    return "zip" if suffix == ".zip" else COMPRESSION_BY_SUFFIX.get(suffix)


def _is_directly_readable(source: CsvSource, options: ReadOptions) -> bool:
    """Return whether TextLineDataset can read the lines of `source` without conversion."""
    if options.encoding != "utf-8" or source.file.is_remote:
        return False
    has_bom_in_first_row = source.data_offset and not source.dialect.lines_before_data
    return (
        _get_compression(source) in (None, "gzip")
        and source.has_lf_line_endings
        and not has_bom_in_first_row
    )


def _have_same_dialect(sources: list[CsvSource]) -> bool:
    """Return whether `sources` have exactly one dialect, ignoring the lines before the data."""
    dialects = {replace(source.dialect, raw_header=None, lines_before_data=0) for source in sources}
    return len(dialects) == 1


def prepare_text_files(
    sources: list[Source], statistics: ScanStatistics, options: CheckOptions, copy_directory: Path
) -> TextFiles:
    """Use `sources` in place if possible, and otherwise normalized copies in `copy_directory`."""
    schema = statistics.decode_schema
    plan = ReadPlan(schema, options)
    nonempty_sources = []
    row_counts = []
    for source, (_, row_count) in zip(sources, statistics.file_row_counts, strict=True):
        if row_count:
            nonempty_sources.append(source)
            row_counts.append(row_count)

    csv_sources = [
        source
        for source in nonempty_sources
        if isinstance(source, CsvSource) and _is_directly_readable(source, options)
    ]
    if (
        len(csv_sources) == len(nonempty_sources)
        and _have_same_dialect(csv_sources)
        and statistics.has_uniform_formats
        and statistics.has_one_line_per_row
    ):
        decoder = Decoder(csv_sources[0], plan)
    else:
        copy_options = ReadOptions(
            delimiter=",", quote='"', escape="double", decimal=".", skip_lines=0
        )
        csv_sources = [
            CsvSource(LocalLocation(path), copy_options, schema.header)
            for path in _write_normalized_copies(nonempty_sources, plan, copy_directory)
        ]
        decoder = Decoder(csv_sources[0], ReadPlan(schema, copy_options))

    lines_in_block_bytes = int(BLOCK_BYTES / statistics.max_bytes_per_row) + 1
    return TextFiles(
        sources=csv_sources,
        row_counts=row_counts,
        decoder=decoder,
        shuffle_buffer=compute_shuffle_buffer_size(statistics, options),
        lines_per_block=min(lines_in_block_bytes, plan.max_block_rows, MAX_LINES_PER_BLOCK),
    )


def _write_normalized_copies(sources: list[Source], plan: ReadPlan, directory: Path) -> list[Path]:
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"clean-{index}.csv" for index in range(len(sources))]
    for source, path in zip(sources, paths, strict=True):
        if not path.exists():  # in a cluster, the chief has already written it
            rewrite.write_normalized_csv(source, plan, path)
    return paths
