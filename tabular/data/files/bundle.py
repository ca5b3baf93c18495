"""Read many small CSV files as one source, since each block has milliseconds of fixed cost."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tabular.data.files.csv_source import BLOCK_BYTES, CsvSource
from tabular.data.files.records import Block
from tabular.data.files.source import ColumnRequest, ParsedChunk, Source
from tabular.errors import InputError

MIN_BUNDLE_FILES = 8


class BundleChunk(NamedTuple):
    """Blocks of several files that are parsed together."""

    source_indices: list[int]  # for each block, the index of its file among all sources
    blocks: list[Block]


class BundledSource(Source):
    """CSV files with the same dialect and header. `members` is keyed by source index."""

    def __init__(self, members: dict[int, CsvSource]) -> None:
        self.members = members
        self.first_member = next(iter(members.values()))
        super().__init__(self.first_member.file)
        self.header = self.first_member.header
        self.partition_values = self.first_member.partition_values
        self.ambiguous_separators = self.first_member.ambiguous_separators

    @property
    def size_bytes(self) -> int:
        return sum(member.size_bytes for member in self.members.values())

    def may_contain_commas(self) -> bool:
        return any(member.may_contain_commas() for member in self.members.values())

    def iter_chunks(self, max_rows: int | None = None) -> Iterator[tuple[BundleChunk, float]]:
        max_lines = max_rows or np.inf
        chunk = BundleChunk([], [])
        line_count = size_bytes = 0
        for files_read, (source_index, member) in enumerate(self.members.items()):
            for block, _ in member.iter_chunks():
                is_full = size_bytes > BLOCK_BYTES or line_count + block.line_count > max_lines
                if line_count and is_full:
                    yield chunk, files_read / len(self.members)
                    chunk = BundleChunk([], [])
                    line_count = size_bytes = 0
                chunk.source_indices.append(source_index)
                chunk.blocks.append(block)
                line_count += block.line_count
                size_bytes += len(block.data)
            member.require_unchanged()
        if line_count:
            yield chunk, 1.0

    def _read_stored_head(self) -> pa.RecordBatch:
        return self.first_member._read_stored_head()

    def _make_stored_column_parser(
        self, request: ColumnRequest
    ) -> Callable[[BundleChunk], ParsedChunk]:
        parse_block = self.first_member._make_stored_column_parser(request)

        def parse_chunk(chunk: BundleChunk) -> ParsedChunk:
            end_rows = np.cumsum([block.line_count for block in chunk.blocks])
            line_count = int(end_rows[-1])
            data = b"".join(block.data for block in chunk.blocks)
            parsed = parse_block(Block(data, first_line=1, line_count=line_count))
            if len(parsed.batch) != line_count:
                raise InputError(
                    f"The bundled files have {line_count:,} lines but {len(parsed.batch):,} rows, "
                    "so they must be read separately."
                )

            def format_row_location(row_index: int) -> str:
                block_index = int(end_rows.searchsorted(row_index, "right"))
                block = chunk.blocks[block_index]
                start_row = end_rows[block_index] - block.line_count
                line_number = block.first_line + (row_index - start_row)
                member = self.members[chunk.source_indices[block_index]]
                return f"{member.name}, line {line_number:,}"

            footer_lines = tuple(line for block in chunk.blocks for line in block.footer_lines)
            return replace(
                parsed, format_row_location=format_row_location, footer_lines=footer_lines
            )

        return parse_chunk

    def _make_partition_column(
        self, name: str, chunk: BundleChunk | None, row_count: int
    ) -> pa.Array:
        if chunk is None:
            return super()._make_partition_column(name, chunk, row_count)
        block_values = pa.array(
            [self.members[index].partition_values[name] for index in chunk.source_indices]
        )
        line_counts = [block.line_count for block in chunk.blocks]
        return block_values.take(np.repeat(range(len(block_values)), line_counts))


def bundle_sources(sources: Sequence[Source], max_rows: int) -> Iterator[tuple[int, Source]]:
    """Bundle consecutive CSV files that share a format and have at most `max_rows` lines each.

    Yields every bundle or unbundled source with the index in `sources` of its first file.
    """

    def get_group_key(index: int) -> object:
        source = sources[index]
        if isinstance(source, CsvSource) and source.max_line_count <= max_rows:
            return source.dialect, source.header.names
        return index  # unique, so the source stays separate

    for _, indices in groupby(range(len(sources)), get_group_key):
        members: dict = {index: sources[index] for index in indices}
        if len(members) >= MIN_BUNDLE_FILES:
            yield min(members), BundledSource(members)
        else:
            yield from members.items()
