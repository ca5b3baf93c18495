"""Parse numbers with decimal and thousands separators, currency symbols and percent signs."""

import re
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tabular.config import DecimalSeparator
from tabular.data.files.cell_types import try_cast
from tabular.data.files.missing import NUMERIC_NULL_TOKENS

DIGIT_GROUP_SEPARATOR_PATTERN = "[ '\u2019\u00a0\u202f]"
CURRENCY_OR_PERCENT_PATTERN = r"^([-+]?)\s*[A-Z]{0,2}\p{Sc}\s*|\s*(\p{Sc}|%)$"
UNAMBIGUOUS_DECIMAL_POINT_PATTERN = re.compile(r"-?(0\.\d+|\d+\.(\d\d?|\d{4,}))")
NUMBER_WITH_SEPARATOR_PATTERN = (
    rf"(?i)^[-+]?(\d|{DIGIT_GROUP_SEPARATOR_PATTERN})*[.,][\d.,]*(e[-+]?\d+)?$"
)
ACCOUNTING_NEGATIVE_PATTERN = r"^\(\s*(.*?)\s*\)$|^(\d.*)-$"  # (12) or 12-
ACCOUNTING_ZERO_PATTERN = r"^\p{Sc}\s*-$"  # $ -

FULL_WIDTH_LEAD_BYTE = b"\xef"  # in UTF-8
SEPARATOR_BYTES = b".," + FULL_WIDTH_LEAD_BYTE
SYMBOL_BYTES = b"($%\xc2\xe2"  # the last two start other currency symbols and U+2212 in UTF-8
SEPARATOR_SAMPLE_SIZE = 20

MAX_EXACT_FLOAT32_INTEGER = 2**24
MIN_CENTERING_MAGNITUDE = 1e4
MAX_MEDIAN_TO_SPREAD_RATIO = 1e3


def _build_number_pattern(decimal_separator: str) -> str:
    decimal = r"\." if decimal_separator == "." else ","
    thousands = "," if decimal_separator == "." else r"\."
    western_groups = rf"(({thousands}|{DIGIT_GROUP_SEPARATOR_PATTERN})\d{{3}})+"  # 1,234,567
    indian_groups = r"(,\d\d)+,\d{3}"  # 12,34,567
    groups = f"{western_groups}|{indian_groups}" if decimal_separator == "." else western_groups
    integer = rf"(\d+|[1-9]\d{{0,2}}({groups}))"
    return rf"(?i)^[-+]?(({integer}({decimal}\d*)?|{decimal}\d+)(e[-+]?\d+)?|inf|infinity)$"


NUMBER_PATTERN_BY_SEPARATOR = {separator: _build_number_pattern(separator) for separator in ".,"}


def contains_any_bytes(text: pa.Array, needles: Iterable[int | bytes]) -> bool:
    """Return whether the data buffer of `text` contains any of `needles`.

    This is a cheap pre-check that lets plain cells skip the regular expressions.
    """
    buffer = text.buffers()[2]
    data = buffer.to_pybytes() if buffer else b""
    return any(needle in data for needle in needles)


@lru_cache(maxsize=8)
def _build_numeric_null_tokens(na: tuple[str, ...]) -> pa.Array:
    return pa.array([*NUMERIC_NULL_TOKENS, *(token.strip().lower() for token in na)])


def replace_null_tokens(text: pa.Array, na: Iterable[str] = ()) -> pa.Array:
    """Trim `text`, and replace NUMERIC_NULL_TOKENS and `na` with null, ignoring case."""
    text = pc.utf8_trim_whitespace(text)
    is_missing = pc.is_in(pc.utf8_lower(text), _build_numeric_null_tokens(tuple(na)))
    if contains_any_bytes(text, [b"###"]):  # exported from a spreadsheet column that was too narrow
        is_missing = pc.or_(is_missing, pc.match_substring_regex(text, "^###+$"))
    return pc.if_else(is_missing, None, text) if is_missing.true_count else text


def _strip_symbols(text: pa.Array) -> pa.Array:
    """Remove currency symbols and percent signs, and convert digits and minus signs to ASCII."""
    if contains_any_bytes(text, FULL_WIDTH_LEAD_BYTE):
        text = pc.utf8_normalize(text, "NFKC")
    if contains_any_bytes(text, SYMBOL_BYTES) or pc.ends_with(text, "-").true_count:
        text = pc.replace_substring(text, "\u2212", "-")
        text = pc.replace_substring_regex(text, ACCOUNTING_ZERO_PATTERN, "0")
        # The symbol may be outside or inside the parentheses, so it is removed twice.
        text = pc.replace_substring_regex(text, CURRENCY_OR_PERCENT_PATTERN, r"\1")
        text = pc.replace_substring_regex(text, ACCOUNTING_NEGATIVE_PATTERN, r"-\1\2")
        text = pc.replace_substring_regex(text, CURRENCY_OR_PERCENT_PATTERN, r"\1")
    return text


def detect_decimal_separator(text: pa.Array) -> DecimalSeparator | None:
    """Return the decimal separator that `text` implies, if any: `1,5` does, `1,500` does not."""
    if not contains_any_bytes(text, SEPARATOR_BYTES):
        return None
    # Fast path: Arrow compiles a pattern on every call, which adds up over many columns and files.
    if not contains_any_bytes(text, b","):
        sample = text[:SEPARATOR_SAMPLE_SIZE].to_pylist()
        if any(UNAMBIGUOUS_DECIMAL_POINT_PATTERN.fullmatch(cell) for cell in sample if cell):
            return "."
    stripped = _strip_symbols(text.filter(pc.match_substring_regex(text, "[.,．，]")))
    matches_point = pc.match_substring_regex(stripped, NUMBER_PATTERN_BY_SEPARATOR["."])
    matches_comma = pc.match_substring_regex(stripped, NUMBER_PATTERN_BY_SEPARATOR[","])
    point_only_count = pc.and_not(matches_point, matches_comma).true_count
    comma_only_count = pc.and_not(matches_comma, matches_point).true_count
    if point_only_count == comma_only_count:
        return None
    return "." if point_only_count > comma_only_count else ","


def has_separators(text: pa.Array) -> bool:
    """Return whether any cell of `text` is a number that contains a point or a comma."""
    if not contains_any_bytes(text, SEPARATOR_BYTES):
        return False
    matches = pc.match_substring_regex(_strip_symbols(text), NUMBER_WITH_SEPARATOR_PATTERN)
    return matches.true_count > 0


def find_first_ambiguous_index(text: pa.Array, separators: str) -> int | None:
    """Return the index of the first cell such as `1,500`, which is either 1.5 or 1500.

    Only the characters in `separators` count as ambiguous.
    """
    if not contains_any_bytes(text, separators.encode()):
        return None
    pattern = rf"^[-+]?[1-9]\d{{0,2}}[{separators}]\d{{3}}$"
    is_ambiguous = pc.match_substring_regex(_strip_symbols(text), pattern)
    return pc.index(is_ambiguous, True).as_py() if is_ambiguous.true_count else None


def try_parse_plain_numbers(text: pa.Array) -> np.ndarray | None:
    """Return `text` as float64 if every cell is a plain numeric literal, and otherwise None."""
    values = try_cast(text, pa.float64())
    return None if values is None else values.to_numpy(zero_copy_only=False)


def parse_numbers(text: pa.Array, decimal_separator: str) -> np.ndarray:
    """Return float64 values, with NaN where `text` is null or not a number."""
    if decimal_separator == ".":
        plain_values = try_parse_plain_numbers(text)
        if plain_values is not None:
            return plain_values
    stripped = _strip_symbols(text)
    is_number = pc.match_substring_regex(stripped, NUMBER_PATTERN_BY_SEPARATOR[decimal_separator])
    thousands_separator = "," if decimal_separator == "." else "."
    grouping_pattern = f"{DIGIT_GROUP_SEPARATOR_PATTERN}|[{thousands_separator}]"
    literals = pc.if_else(is_number, stripped, None)
    literals = pc.replace_substring_regex(literals, grouping_pattern, "")
    literals = pc.replace_substring(literals, ",", ".")
    values = pc.cast(literals, pa.float64()).to_numpy(zero_copy_only=False)
    is_percent = pc.fill_null(pc.match_substring(text, "%"), False).to_numpy(zero_copy_only=False)
    return np.where(is_percent, values / 100, values)


def count_zero_padded(text: pa.Array) -> int:
    """Count the cells such as 007, which suggest an integer-coded categorical column."""
    candidates = text.filter(pc.starts_with(text, "0"))
    return pc.and_(pc.ascii_is_decimal(candidates), pc.not_equal(candidates, "0")).true_count


def compute_centering_offset(values: np.ndarray) -> float:
    """Return the offset to subtract from `values` so that they stay distinct in float32.

    It is the rounded median if that is large relative to the spread, as for epoch seconds,
    and otherwise 0.
    """
    sample = values[np.isfinite(values) & (values != 0)]  # 0 is a common sentinel for "never"
    if not len(sample) or np.abs(sample).max() < MIN_CENTERING_MAGNITUDE:
        return 0.0
    low, median, high = np.quantile(sample.astype(float), [0.05, 0.5, 0.95], method="nearest")
    magnitude = abs(median)
    spread = high - low
    has_small_spread = spread > 0 and magnitude > MAX_MEDIAN_TO_SPREAD_RATIO * spread
    exceeds_precision = magnitude > max(MAX_EXACT_FLOAT32_INTEGER, spread)
    return float(round(median)) if has_small_spread or exceeds_precision else 0.0
