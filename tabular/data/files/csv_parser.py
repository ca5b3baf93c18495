"""The only CSV parser of data rows: converts blocks of bytes to Arrow record batches."""

import codecs
from collections.abc import Collection
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tabular.config import ReadOptions
from tabular.data.files import records, row_filter
from tabular.data.files.cell_types import try_cast
from tabular.data.files.dialect import Dialect
from tabular.data.files.records import Block, Bytes
from tabular.data.files.source import ColumnRequest, ParsedChunk, select_columns
from tabular.errors import InputError, format_count
from tabular.messages import Option

MIN_WIDE_COLUMNS = 200
ARROW_BLOCK_BYTES = 4 << 20
ARROW_BLOCK_BYTES_PER_COLUMN = 2_500
ARROW_BLOCK_MARGIN_BYTES = 16
LINE_PROBE_INTERVAL_BYTES = ARROW_BLOCK_BYTES // 4
LINE_PROBE_BYTES = 100_000


def make_encoding_error(source_name: str, encoding: str, line_number: int) -> InputError:
    return InputError(
        f"{source_name}, line {line_number:,}: the text is not valid {encoding.upper()}.",
        t"Specify the encoding, such as {Option('encoding', 'cp1252')} or "
        t"{Option('encoding', 'utf-16')}.",
        line_number=line_number,
    )


def decode_utf8(data: Bytes, source_name: str, encoding: str, first_line: int) -> str:
    """Decode `data`, ignoring an incomplete last character.

    The other arguments are for the error message; `encoding` is that of the original file.
    """
    try:
        return codecs.getincrementaldecoder("utf-8")().decode(data)
    except UnicodeDecodeError as error:
        line_number = first_line + data.count(b"\n", 0, error.start)
        raise make_encoding_error(source_name, encoding, line_number) from None


def _has_short_lines(data: Bytes) -> bool:
    """Return whether each probe finds a line break. Arrow rejects lines longer than its block."""
    starts = range(0, len(data), LINE_PROBE_INTERVAL_BYTES)
    return all(b"\n" in bytes(data[start : start + LINE_PROBE_BYTES]) for start in starts[:-1])


def _has_one_line_per_row(block: Block, batch: pa.RecordBatch) -> bool:
    """Return whether splitting `block` at LF yields exactly the rows of `batch`."""
    if b"\r" in block.data:
        line_feed_count = np.count_nonzero(np.frombuffer(block.data, np.uint8) == records.LF)
        return batch.num_rows == block.line_count == int(line_feed_count)
    return batch.num_rows == block.line_count


class BlockParser:
    """A thread-safe parser of the columns in `request`, for the blocks of one CSV file."""

    def __init__(
        self, source_name: str, dialect: Dialect, options: ReadOptions, request: ColumnRequest
    ) -> None:
        self.source_name = source_name
        self.dialect = dialect
        self.options = options
        self.request = request
        self.field_names = [str(index) for index in range(dialect.field_count)]
        self.typed_conversion = self._make_conversion(text_columns=())
        self.zero_padded_conversion = self._make_conversion(set(request.zero_padding_candidates))
        self.text_conversion = self._make_conversion(text_columns=request.column_types)

    def _make_conversion(self, text_columns: Collection[int]) -> pyarrow.csv.ConvertOptions:
        """Return options that read `text_columns` as strings, and other columns as requested."""
        column_types = {
            str(index): pa.string() if index in text_columns else requested_type
            for index, requested_type in self.request.column_types.items()
        }
        if self.dialect.has_trailing_delimiter:
            # The conversion to null fails if any text follows the trailing delimiter.
            column_types[self.field_names[-1]] = pa.null()
        return pyarrow.csv.ConvertOptions(
            column_types=column_types,
            include_columns=list(column_types),
            null_values=self.request.null_values,
            decimal_point=self.request.decimal_separator,
        )

    def _select_conversion(self, block: Block) -> pyarrow.csv.ConvertOptions:
        candidates = self.request.zero_padding_candidates
        if candidates and records.may_be_zero_padded(block.data, self.dialect, candidates):
            return self.zero_padded_conversion
        return self.typed_conversion

    def _compute_arrow_block_bytes(self, data: Bytes, has_quotes: bool) -> int:
        total_bytes = len(data) + ARROW_BLOCK_MARGIN_BYTES
        field_count = self.dialect.field_count
        if has_quotes or field_count < MIN_WIDE_COLUMNS or not _has_short_lines(data):
            return total_bytes
        # Arrow traverses its block once per column, so wide rows parse faster in parts that fit in
        # the CPU cache. The parts are equal, because even a small one has the cost per column.
        target_bytes = max(ARROW_BLOCK_BYTES, ARROW_BLOCK_BYTES_PER_COLUMN * field_count)
        part_count = max(round(total_bytes / target_bytes), 1)
        return total_bytes // part_count + 1

    def _try_parse(
        self, data: Bytes, conversion: pyarrow.csv.ConvertOptions
    ) -> pa.RecordBatch | None:
        """Return the requested columns of `data`, or None if Arrow rejects a row or a cell."""
        has_quotes = records.has_quotes(data, self.dialect)
        block_bytes = self._compute_arrow_block_bytes(data, has_quotes)
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(pa.py_buffer(data or b"\n")),
                pyarrow.csv.ReadOptions(
                    column_names=self.field_names, use_threads=False, block_size=block_bytes
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.dialect.delimiter,
                    quote_char=self.dialect.quote if has_quotes else False,
                    newlines_in_values=has_quotes,
                ),
                conversion,
            )
        except pa.ArrowInvalid:
            return None
        # Table.combine_chunks would hold the GIL while it iterates over the columns.
        batches = table.to_batches() or [pa.RecordBatch.from_pylist([], table.schema)]
        batch = pa.concat_batches(batches) if len(batches) > 1 else batches[0]
        return select_columns(batch, range(len(self.request.column_types)))

    def parse_block(self, block: Block) -> ParsedChunk:
        """Parse `block` directly if possible; otherwise filter its rows and parse it again."""
        # Filtering is lazy, because a regular block needs it only to locate a row in a message.
        get_filtered_block = cache(
            partial(row_filter.filter_rows, block, self.dialect, self.request.keep_empty_rows)
        )

        def format_row_location(row_index: int) -> str:
            return f"{self.source_name}, line {get_filtered_block().line_numbers[row_index]:,}"

        conversion = self._select_conversion(block)
        batch = self._try_parse(block.data, conversion)
        if batch is None or batch.num_rows != block.line_count:
            self._reject_stray_quotes(block)

        readable_mask = None
        if batch is None or self._needs_filtering(block, batch):
            filtered = get_filtered_block()
            self._reject_ragged_rows(filtered.ragged_rows, block)
            readable_mask = filtered.readable_mask
            if batch is not None or filtered.data != block.data:  # else it would fail again
                batch = self._try_parse(filtered.data, conversion)
            if batch is None:
                batch = self._try_parse(filtered.data, self.text_conversion)
            if batch is None:
                # If the cause is invalid UTF-8, this raises a more specific error.
                decode_utf8(block.data, self.source_name, self.options.encoding, block.first_line)
                raise InputError(f"{format_row_location(0)} or later: the rows are not valid CSV.")
        return ParsedChunk(
            batch=batch,
            format_row_location=format_row_location,
            size_bytes=len(block.data),
            readable_mask=readable_mask,
            has_one_line_per_row=_has_one_line_per_row(block, batch),
            footer_lines=block.footer_lines,
        )

    def _needs_filtering(self, block: Block, batch: pa.RecordBatch) -> bool:
        # Arrow skips blank lines, which in a file of one column are rows with an empty cell.
        blank_lines_are_rows = self.request.keep_empty_rows and self.dialect.field_count == 1
        if blank_lines_are_rows and batch.num_rows != block.line_count:
            return True
        return self._may_contain_non_data_rows(batch)

    def _may_contain_non_data_rows(self, batch: pa.RecordBatch) -> bool:
        """Return whether some row is empty, or repeats the header, in every column of `batch`."""
        is_candidate = pa.scalar(True)
        for batch_index, index in enumerate(self.request.column_types):
            column = batch.column(batch_index)
            name = self.dialect.column_names[index]
            if column.type == pa.string():
                is_non_data = pc.is_in(pc.utf8_trim(column, " \t\ufeff"), pa.array(["", name]))
            else:
                # A name such as 2020 parses as a number where the header is repeated.
                header_value = try_cast(pa.array([name.strip().replace(",", ".")]), column.type)
                is_non_data = column.is_null()
                if header_value is not None:
                    is_non_data = pc.or_(is_non_data, pc.is_in(column, header_value))
            is_candidate = pc.and_(is_candidate, is_non_data)
            if not is_candidate.true_count:
                return False
        return True

    def _reject_stray_quotes(self, block: Block) -> None:
        """Raise InputError if a quoted field spans rows, unless the user specified the quote."""
        if self.options.quote or not records.has_quotes(block.data, self.dialect):
            return
        if span := row_filter.find_stray_quote_span(block, self.dialect):
            first_line, last_line = span
            raise InputError(
                f"{self.source_name}, line {first_line:,}: a quote opens a field that extends to "
                f"line {last_line:,}, over lines that look like rows.",
                t"If quotes are plain text, pass {Option('quote', 'none')}.",
                t"If it is one field, pass {Option('quote', self.dialect.quote)}.",
                first_line=first_line,
                last_line=last_line,
            )

    def _reject_ragged_rows(self, ragged_rows: list[row_filter.RaggedRow], block: Block) -> None:
        if not ragged_rows or self.options.on_bad_row != "error":
            return
        line_number, field_count = ragged_rows[0]
        expected_count = self.dialect.field_count
        if field_count == expected_count:  # text follows the trailing delimiter
            expected_count = max(field_count - 1, len(self.dialect.column_names))
        line = block.data.splitlines()[line_number - block.first_line]
        if b'\\"' in line and not self.dialect.has_backslash_escapes:
            option = Option("escape", "backslash")
        else:
            option = Option("on_bad_row", "skip")
        raise InputError(
            f"{self.source_name}, line {line_number:,}: the row has "
            f"{format_count(field_count, 'field')}, not {expected_count:,}.",
            t"Fix the row, or pass {option}.",
            line_number=line_number,
            field_count=field_count,
            expected_count=expected_count,
        )
