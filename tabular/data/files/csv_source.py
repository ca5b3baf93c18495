"""A CSV file as a source: detect its dialect, and read it in blocks of complete records."""

import codecs
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from math import inf

import pyarrow as pa

from tabular.config import ReadOptions
from tabular.data.files import records, row_filter
from tabular.data.files.archives import open_utf8
from tabular.data.files.csv_parser import (
    MIN_WIDE_COLUMNS,
    BlockParser,
    decode_utf8,
    make_encoding_error,
)
from tabular.data.files.dialect import Dialect, matches_dialect, sniff_dialect
from tabular.data.files.location import Location
from tabular.data.files.names import Header
from tabular.data.files.records import Block
from tabular.data.files.source import HEAD_ROWS, ColumnRequest, ParsedChunk, Source
from tabular.errors import InputError

BLOCK_BYTES = 4 << 20
WIDE_BLOCK_FACTOR = 2  # each block has a fixed cost per column, so wide files use larger blocks
HEAD_BYTES = 1 << 20
MIN_HEAD_LINE_BREAKS = 30  # with fewer, dialect detection reads beyond HEAD_BYTES
UTF16_PROBE_CHARACTERS = 20
LINE_PATTERN = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
AMBIGUOUS_SEPARATORS_BY_DELIMITER = {",": "", ";": ".,"}


class CsvSource(Source):
    """A delimited text file, which may be compressed.

    `expected_columns` helps to locate the header. `reference_source` is another file of the same
    dataset; its dialect is reused if it matches, which skips detection.
    """

    file: Location

    def __init__(
        self,
        file: Location,
        options: ReadOptions,
        expected_columns: Collection[str] = (),
        reference_source: CsvSource | None = None,
    ) -> None:
        super().__init__(file)
        self.options = options
        with self._translate_errors(lambda: 1), open_utf8(file, options.encoding) as (stream, _):
            head = stream.read(HEAD_BYTES)
            line_break_count = head.count(b"\n") + head.count(b"\r")
            is_whole_file = len(head) < HEAD_BYTES
            if line_break_count < MIN_HEAD_LINE_BREAKS and not is_whole_file:
                head += stream.read(records.MAX_RECORD_BYTES)
        self.max_line_count = line_break_count + 1 if is_whole_file else inf
        self._max_text_bytes = len(head) if is_whole_file else inf

        self.dialect: Dialect
        self._preamble: bytes  # everything before the first data row: BOM, titles and header
        if reference_source and reference_source._matches_head(head):
            self.dialect = reference_source.dialect
            self._preamble = reference_source._preamble
        else:
            self.dialect, self._preamble = self._detect_dialect(head, expected_columns)
        self.header = Header(self.dialect.column_names, self.name)
        self.ambiguous_separators = AMBIGUOUS_SEPARATORS_BY_DELIMITER.get(
            self.dialect.delimiter, ","
        )
        self.data_offset = len(self._preamble)
        self.has_lf_line_endings = not re.search(rb"\r(?!\n)", self._preamble)

    def _matches_head(self, head: bytes) -> bool:
        """Return whether a file that starts with `head` has this file's preamble and dialect."""
        return head.startswith(self._preamble) and matches_dialect(
            self.dialect, head, len(self._preamble)
        )

    def _detect_dialect(
        self, head: bytes, expected_columns: Collection[str]
    ) -> tuple[Dialect, bytes]:
        """Return the dialect and the preamble of a file that starts with `head`."""
        content = head.removeprefix(codecs.BOM_UTF8)
        if _is_utf16(content):
            raise make_encoding_error(self.name, self.options.encoding, line_number=1)
        text = decode_utf8(content, self.name, self.options.encoding, first_line=1)
        dialect = sniff_dialect(self.name, text, self.options, expected_columns)
        bom_size = len(head) - len(content)
        preamble_lines = islice(LINE_PATTERN.finditer(content), dialect.lines_before_data)
        return dialect, head[: bom_size + sum(len(line[0]) for line in preamble_lines)]

    @contextmanager
    def _translate_errors(self, get_line_number: Callable[[], int]) -> Iterator[None]:
        """Report decoding and decompression failures as InputError, at the current line."""
        try:
            yield
        except UnicodeError:
            raise make_encoding_error(self.name, self.options.encoding, get_line_number()) from None
        except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            if isinstance(error, OSError) and error.errno:  # from the OS, not the decompressor
                raise
            raise InputError(
                f"{self.name}, line {get_line_number():,} or later: the archive is truncated or "
                f"corrupt ({error}).",
                "Copy it again.",
            ) from None

    def _get_default_block_bytes(self) -> int:
        if self.dialect.field_count >= MIN_WIDE_COLUMNS:
            return BLOCK_BYTES * WIDE_BLOCK_FACTOR
        return BLOCK_BYTES

    def iter_chunks(
        self, max_rows: int | None = None, block_bytes: int = 0
    ) -> Iterator[tuple[Block, float]]:
        """Yield (block, fraction read). A nonzero `block_bytes` also disables prefetching."""
        prefetch = not block_bytes
        block_bytes = block_bytes or self._get_default_block_bytes()
        block_bytes = int(min(block_bytes, self._max_text_bytes + 1))
        line_number = 1
        with (
            self._translate_errors(lambda: line_number),
            open_utf8(self.file, self.options.encoding, prefetch) as (stream, raw_file),
        ):
            stream.read(self.data_offset)
            for block in records.iter_blocks(self.name, stream, self.dialect, block_bytes):
                line_number = block.first_line + block.line_count
                if block.is_last:
                    block = row_filter.split_footer(block, self.dialect)
                for part in records.split_block(block, self.dialect, max_rows or block.line_count):
                    yield part, raw_file.tell() / self.size_bytes

    def may_contain_commas(self) -> bool:
        if self.dialect.delimiter != ",":
            return True
        return any(records.has_quotes(block.data, self.dialect) for block, _ in self.iter_chunks())

    def _read_stored_head(self) -> pa.RecordBatch:
        block, _ = next(self.iter_chunks(block_bytes=HEAD_BYTES), (Block(b""), 0))
        request = ColumnRequest(dict.fromkeys(range(len(self.dialect.column_names)), pa.string()))
        parse_block = self._make_stored_column_parser(request)
        return parse_block(block).batch[:HEAD_ROWS]

    def _make_stored_column_parser(self, request: ColumnRequest) -> Callable[[Block], ParsedChunk]:
        return BlockParser(self.name, self.dialect, self.options, request).parse_block


def _is_utf16(content: bytes) -> bool:
    """Detect UTF-16 without a BOM by its zero bytes, since it can also be valid UTF-8."""
    high_bytes = content[1 : 2 * UTF16_PROBE_CHARACTERS : 2]
    return b"\0" in content[:2] or high_bytes == b"\0" * UTF16_PROBE_CHARACTERS
