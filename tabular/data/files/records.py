"""Find the boundaries of CSV records in bytes, without splitting the records into cells."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from tabular.data.files.dialect import Dialect
from tabular.errors import InputError
from tabular.messages import Option

MAX_RECORD_BYTES = 16 << 20
TAIL_BYTES = 2_000  # deferred to the next block, so that the last block contains the whole footer
BOUNDARY_SEARCH_BYTES = 64 << 10  # searched at a block's end for an offset outside any quotes
TRAILING_BLANK_SEARCH_BYTES = 1_000
LF = ord("\n")
CR = ord("\r")
Bytes = bytes | bytearray


@dataclass
class Block:
    """Complete CSV records, in which any quote within a quoted field is escaped by doubling."""

    data: Bytes
    first_line: int = 1  # one-based line number in the file
    line_count: int = 0
    is_last: bool = False
    footer_lines: tuple[str, ...] = ()  # removed from the end of `data`


def has_quotes(data: Bytes, dialect: Dialect) -> bool:
    return bool(dialect.quote) and ord(dialect.quote) in data


def _find_quote_transitions(data: Bytes, dialect: Dialect) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset of each odd-length run of quotes, and whether a field is open after it.

    An even-length run does not change the state. An odd-length run at the start of a field
    toggles it. Any other one closes a field or is a literal, as in `5" x`, so it resets the state.
    """
    array = np.frombuffer(data, np.uint8)
    quote_offsets = np.flatnonzero(array == ord(dialect.quote))
    run_starts = np.flatnonzero(np.diff(quote_offsets, prepend=-2) > 1)
    is_odd_run = (np.diff(run_starts, append=len(quote_offsets)) & 1) == 1
    run_offsets = quote_offsets[run_starts[is_odd_run]]
    previous_bytes = array[run_offsets - 1]
    is_toggle = (
        (run_offsets == 0)
        | (previous_bytes == ord(dialect.delimiter))
        | (previous_bytes == LF)
        | (previous_bytes == CR)
    )
    toggle_counts = np.cumsum(is_toggle)
    toggles_since_reset = toggle_counts - np.maximum.accumulate(
        np.where(is_toggle, 0, toggle_counts)
    )
    return run_offsets, (toggles_since_reset & 1) == 1


def select_unquoted_offsets(offsets: np.ndarray, data: Bytes, dialect: Dialect) -> np.ndarray:
    """Return the `offsets` into `data` that are outside quoted fields."""
    if not has_quotes(data, dialect):
        return offsets
    run_offsets, is_open = _find_quote_transitions(data, dialect)
    is_quoted = np.append(False, is_open)[np.searchsorted(run_offsets, offsets)]
    return offsets[~is_quoted]


def compute_line_end_mask(data: Bytes) -> np.ndarray:
    """Return a mask of the last byte of each line: an LF, or a CR that no LF follows."""
    array = np.frombuffer(data, np.uint8)
    is_line_end = array == LF
    if CR in data:
        is_line_end |= (array == CR) & ~np.append(is_line_end[1:], False)
    return is_line_end


def count_lines(data: Bytes) -> int:
    return int(np.count_nonzero(compute_line_end_mask(data)))


def find_record_ends(data: Bytes, dialect: Dialect) -> np.ndarray:
    """Return the exclusive end offset of each record."""
    return select_unquoted_offsets(np.flatnonzero(compute_line_end_mask(data)), data, dialect) + 1


def may_be_zero_padded(data: Bytes, dialect: Dialect, column_indices: list[int]) -> bool:
    """Return False only if no cell in `column_indices` has a leading zero, as in `007`."""
    array = np.frombuffer(data, np.uint8)
    is_delimiter = array == ord(dialect.delimiter)
    # The uint8 subtraction wraps around, so only digits give a result below 10.
    is_leading_zero = (array[:-1] == ord("0")) & (array[1:] - ord("0") < 10)
    # The bytes up to "'" include spaces, line breaks and both quote characters.
    is_leading_zero[1:] &= (array[:-2] <= ord("'")) | is_delimiter[:-2]
    if not is_leading_zero.any():
        return False
    field_ends = select_unquoted_offsets(
        np.flatnonzero(is_delimiter | compute_line_end_mask(data)), data, dialect
    )
    field_counts = np.diff(np.flatnonzero(~is_delimiter[field_ends]), prepend=-1)
    if (field_counts != dialect.field_count).any():  # offsets cannot be mapped to columns
        return True
    padded_columns = field_ends.searchsorted(np.flatnonzero(is_leading_zero)) % dialect.field_count
    return bool(np.isin(padded_columns, column_indices).any())


def _find_last_record_end(data: Bytes, dialect: Dialect, max_offset: int) -> int:
    """Return the end offset of the last record that ends by `max_offset`, or 0 if none does."""
    if not has_quotes(data, dialect):
        end = data.rfind(LF, 0, max_offset) + 1
        end = max(end, data.rfind(CR, end, max_offset) + 1)
        if end and data[end - 1 : end + 1] == b"\r\n":  # do not split a CRLF
            end += 1
        return end
    if dialect.has_backslash_escapes:
        data = re.sub(rb"\\[\\\"']", b"__", data)  # masks the escapes and preserves offsets
    # No field is open after a single quote character in the middle of a field, whatever precedes
    # it. The scan can therefore start there instead of at offset 0.
    quote = dialect.quote
    boundaries = re.escape(dialect.delimiter) + "\r\n"
    closing_quote_pattern = re.compile(f"[^{boundaries}{quote}]{quote}(?!{quote})".encode())
    closing_quote = closing_quote_pattern.search(data, max(max_offset - BOUNDARY_SEARCH_BYTES, 0))
    scan_starts = [closing_quote.end(), 0] if closing_quote else [0]
    for start in scan_starts:
        ends = start + find_record_ends(data[start:], dialect)
        end = int(ends[ends <= max_offset].max(initial=0))
        if end:
            return end
    return 0


def strip_space_before_quotes(data: Bytes, dialect: Dialect) -> Bytes:
    """Remove spaces before opening quotes, which Arrow recognizes only right after a delimiter."""
    if not dialect.skip_initial_space or not has_quotes(data, dialect):
        return data
    quote = dialect.quote
    field_start = f"(?<![^{re.escape(dialect.delimiter)}\r\n])"
    quoted_field = f"{quote}[^{quote}]*(?:{quote}{quote}[^{quote}]*)*(?:{quote}|\\Z)"
    return bytearray(re.sub(f"{field_start} *({quoted_field})".encode(), rb"\1", data))


def unescape_quoted_fields(data: Bytes, dialect: Dialect) -> Bytes:
    """Convert the backslash escapes in quoted fields to standard CSV.

    Arrow's `escape_char` option would also remove the backslashes of unquoted fields.
    """
    if not dialect.has_backslash_escapes or b"\\" not in data:
        return data
    quote = dialect.quote.encode()
    quoted_field = rb"(?s)%b(?:[^%b\\]++|\\.)*+%b" % (quote, quote, quote)
    replacements = {b"\\" + quote: quote * 2, b"\\\\": b"\\"}

    def unescape_field(field: re.Match[bytes]) -> bytes:
        return re.sub(rb"\\.", lambda escape: replacements.get(escape[0], escape[0]), field[0])

    return re.sub(quoted_field, unescape_field, data)


def _read_buffer(stream: BinaryIO, prefix: Bytes, size_bytes: int) -> tuple[bytearray, bool]:
    """Return `prefix` plus up to `size_bytes` from `stream`, and whether the stream ended first."""
    data = bytearray(len(prefix) + size_bytes)
    offset = len(prefix)
    data[:offset] = prefix
    while offset < len(data):
        bytes_read = stream.readinto(memoryview(data)[offset:])  # type: ignore[attr-defined]
        if not bytes_read:
            del data[offset:]
            return data, True
        offset += bytes_read
    return data, False


def _normalize_file_end(data: bytearray) -> None:
    """Remove trailing blank lines in place, and end non-empty `data` with one LF."""
    blank_suffix = re.search(rb"[\r\n][ \r\n]*\Z", data[-TRAILING_BLANK_SEARCH_BYTES:])
    if blank_suffix:
        del data[-len(blank_suffix[0]) :]
    if data:
        data.append(LF)


def _make_unterminated_record_error(source_name: str, line_number: int, is_eof: bool) -> InputError:
    if is_eof:
        reason = "extends to the end of the file"
    else:
        reason = f"is longer than the limit of {MAX_RECORD_BYTES >> 20} MB"
    return InputError(
        f"{source_name}, line {line_number:,}: the record {reason}.",
        "Look for a quote that is never closed.",
        t"If quotes are plain text, pass {Option('quote', 'none')}.",
        line_number=line_number,
    )


def iter_blocks(
    source_name: str, stream: BinaryIO, dialect: Dialect, block_bytes: int
) -> Iterator[Block]:
    """Split `stream`, positioned at the first data row, into blocks of about `block_bytes`."""
    line_number = dialect.lines_before_data + 1
    remainder = bytearray()
    is_eof = False
    while not is_eof:
        data, is_eof = _read_buffer(stream, remainder, block_bytes)
        if is_eof:
            _normalize_file_end(data)
        stripped_data = strip_space_before_quotes(data, dialect)
        if stripped_data is not data:
            data = bytearray(stripped_data)
        max_offset = len(data) if is_eof else max(len(data) - TAIL_BYTES, 0)
        block_end = _find_last_record_end(data, dialect, max_offset)
        remainder = data[block_end:]
        del data[block_end:]
        line_count = count_lines(data)
        if remainder and (is_eof or len(remainder) > MAX_RECORD_BYTES + TAIL_BYTES):
            raise _make_unterminated_record_error(source_name, line_number + line_count, is_eof)
        if block_end:
            yield Block(unescape_quoted_fields(data, dialect), line_number, line_count, is_eof)
        line_number += line_count


def split_block(block: Block, dialect: Dialect, max_rows: int) -> Iterator[Block]:
    """Split `block` evenly into blocks of at most `max_rows` records."""
    if block.line_count <= max_rows:
        yield block
        return
    record_ends = find_record_ends(block.data, dialect)
    start = 0
    line_number = block.first_line
    for part_ends in np.array_split(record_ends, math.ceil(len(record_ends) / max_rows)):
        end = part_ends[-1]
        data = block.data[start:end]
        line_count = count_lines(data)
        footer_lines = block.footer_lines if end == record_ends[-1] else ()
        yield Block(data, line_number, line_count, footer_lines=footer_lines)
        start = end
        line_number += line_count
