"""Normalize categorical values, merge their aliases and assign their integer codes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tabular.data.files.cell_types import to_string_array
from tabular.data.files.missing import NULL_TOKENS
from tabular.data.values.hashing import hash_text
from tabular.data.values.numbers import contains_any_bytes
from tabular.data.values.units import FALSE_TOKENS, TRUE_TOKENS
from tabular.schema import FIRST_VALUE_CODE, MAX_CLASSES, MISSING_CODE, Column, Schema

MAX_ALIAS_FRACTION = 0.05  # of the canonical value's count, for a case variant to be a typo
MAX_CASE_SAMPLE_SIZE = 2_000
MIN_MIXED_CASE_COUNT = 3
MIN_MIXED_CASE_FRACTION = 0.2
MAX_INTEGER_DIGITS = 18  # always fits in int64
FLOAT_ROUNDING_DECIMALS = (10, 15)  # as JSON writers round

ASCII_TO_FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}
UNICODE_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")
BOOLEAN_ALIASES = {"true": "1", "false": "0", "1": "true", "0": "false"}
# Case variants of null tokens that are more likely data: sodium, and two first names.
EXCLUDED_NULL_TOKENS = {"Na", "Nan", "Nat", "nat", "NAT"}

WHITESPACE_PATTERN = r"[\s\pZ]+"
# Tab, CR, LF, and the UTF-8 lead bytes of Unicode spaces.
WHITESPACE_LEAD_BYTES = b"\t\r\n\xc2\xe2\xe3"
ZERO_TIME_SUFFIX_PATTERN = r"( 00:00:00)?(\.0+)?$"
NUMBER_PATTERN = re.compile(r"[-+]?(0|[1-9]\d{0,17})(\.\d+([eE][-+]\d\d)?|\.|,0{1,2})?")
TRAILING_ZERO_PATTERN = r"\.\d*[1-9]0+$"
WORD_PATTERN = r"[^\d]{3,}"


class MergedCategories(NamedTuple):
    counts: Counter[str]  # row count by canonical value
    aliases: dict[str, str]  # canonical value by alias
    is_case_sensitive: bool


def to_normalized_text(cells: pa.Array) -> pa.Array:
    """Convert `cells` of any type to strings, with whitespace trimmed and collapsed."""
    text = pc.utf8_trim_whitespace(to_string_array(cells))
    value_type = getattr(cells.type, "value_type", cells.type)
    if pa.types.is_timestamp(value_type):  # the text must not depend on the timestamp's unit
        return pc.replace_substring_regex(text, ZERO_TIME_SUFFIX_PATTERN, "")
    if contains_any_bytes(text, WHITESPACE_LEAD_BYTES) or _has_consecutive_spaces(text):
        return pc.replace_substring_regex(text, WHITESPACE_PATTERN, " ")
    return text


def to_dictionary_array(cells: pa.Array) -> pa.DictionaryArray:
    """Return `to_normalized_text(cells)`, dictionary-encoded.

    Strings are encoded first, so that each distinct value is normalized only once.
    """
    if cells.type != pa.string():
        return to_normalized_text(cells).dictionary_encode()
    encoded = to_string_array(cells).dictionary_encode()
    normalized = to_normalized_text(encoded.dictionary)
    if normalized.equals(encoded.dictionary):
        return encoded
    return normalized.dictionary_encode().take(encoded.indices)


def _has_consecutive_spaces(text: pa.Array) -> bool:
    # A two-byte search in `bytes` is slower than NumPy, and holds the GIL.
    is_space = np.frombuffer(text.buffers()[2] or b"", np.uint8) == ord(" ")
    return bool(np.count_nonzero(is_space[1:] & is_space[:-1]))


def get_case_variants(value: str) -> set[str]:
    return {value.lower(), value.upper(), value.title(), value.capitalize()}


def build_null_tokens(na: Iterable[str], not_na: Iterable[str]) -> set[str]:
    """Return the default null tokens plus `na`, minus `not_na`. The empty string is always one."""
    tokens = {variant for token in NULL_TOKENS for variant in get_case_variants(token)}
    tokens -= EXCLUDED_NULL_TOKENS
    tokens |= {"NaN", "NaT"}
    user_tokens = {token.strip() for token in na}
    tokens |= user_tokens
    tokens |= {f"{token}.0" for token in user_tokens if token.lstrip("-").isdecimal()}
    tokens -= set(not_na)
    return tokens | {""}


def hash_null_tokens(schema: Schema) -> np.ndarray:
    return hash_text(np.array(list(build_null_tokens(schema.na, schema.not_na)), object))


def _normalize_value(value: str) -> str:
    """Remove differences that never change the meaning: Unicode form, spacing, 1 versus 1.0."""
    # 1.10 is left alone: as a version or a code, it differs from 1.1.
    if NUMBER_PATTERN.fullmatch(value) and not re.search(TRAILING_ZERO_PATTERN, value):
        return format(Decimal(value.replace(",", ".")).normalize() + 0, "f")
    return " ".join(unicodedata.normalize("NFKC", value).split())


def _has_mixed_case_codes(values: Iterable[str]) -> bool:
    """Return whether many `values` are codes such as `aB3x`, whose case cannot be a typo."""
    cased_values = [value for value in values if value.lower() != value.upper()]
    sample = cased_values[:MAX_CASE_SAMPLE_SIZE]
    mixed_case_count = sum(
        value not in get_case_variants(value) and " " not in value for value in sample
    )
    if mixed_case_count < MIN_MIXED_CASE_COUNT:
        return False
    return mixed_case_count > MIN_MIXED_CASE_FRACTION * len(sample)


def _group_by_key(counts: Mapping[str, int], key_by_value: Mapping[str, str]) -> list[list[str]]:
    """Group the values of `counts` that have the same key, most frequent first."""
    groups = defaultdict(list)
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        groups[key_by_value[value]].append(value)
    return list(groups.values())


def merge_category_aliases(counts: Mapping[str, int]) -> MergedCategories:
    """Merge the values of `counts` that denote one category into the most frequent of them."""
    groups = _group_by_key(counts, {value: _normalize_value(value) for value in counts})
    merged_counts = Counter({group[0]: sum(counts[value] for value in group) for group in groups})
    aliases = {value: group[0] for group in groups for value in group[1:]}
    if _has_mixed_case_codes(merged_counts):
        return MergedCategories(merged_counts, aliases, is_case_sensitive=True)
    return _merge_case_variants(merged_counts, aliases)


def _merge_case_variants(counts: Counter[str], aliases: dict[str, str]) -> MergedCategories:
    """Merge values that differ in case or a trailing period, unless case is significant.

    Modifies `counts` and `aliases` in place.
    """
    folded = {value: _normalize_value(value).casefold().removesuffix(".") for value in counts}
    groups = _group_by_key(counts, folded)
    collisions = [group for group in groups if len(group) > 1]
    # "Yes" and "yes" are one word at any frequency; "AA" and "Aa", or "a" and "A", may not be.
    has_word_collision = any(re.fullmatch(WORD_PATTERN, group[0]) for group in collisions)
    frequent_variant_count = sum(
        counts[group[1]] > MAX_ALIAS_FRACTION * counts[group[0]] for group in collisions
    )
    has_distinct_codes = not has_word_collision and 2 * frequent_variant_count >= len(collisions)
    if collisions and (len(groups) == 1 or has_distinct_codes):
        return MergedCategories(counts, aliases, is_case_sensitive=True)

    for canonical, *variants in collisions:
        for variant in variants:
            is_rare = counts[variant] <= MAX_ALIAS_FRACTION * counts[canonical]
            if is_rare or (has_word_collision and len(variant) > 1):
                counts[canonical] += counts.pop(variant)
                aliases[variant] = canonical
    resolved_aliases = {alias: aliases.get(target, target) for alias, target in aliases.items()}
    return MergedCategories(counts, resolved_aliases, is_case_sensitive=False)


def build_code_table(column: Column, null_tokens: Iterable[str]) -> dict[str, int]:
    """Map the values of `column`, their aliases and their likely variants to codes.

    Values and aliases take precedence over `null_tokens`, and those over generated variants.
    Text that is not in the table gets UNSEEN_CODE or a hash bucket.
    """
    codes = {value: code for code, value in enumerate(column.values, FIRST_VALUE_CODE)}
    codes |= {alias: codes[value] for alias, value in column.aliases.items()}
    is_boolean = _is_boolean_vocabulary(column.values)
    is_small_vocabulary = len(codes) <= MAX_CLASSES
    variant_codes: dict[str, int] = {}
    for value, code in codes.items():
        for variant in _generate_variants(
            value, column.case_sensitive, is_boolean, is_small_vocabulary
        ):
            variant_codes.setdefault(variant, code)
    return variant_codes | dict.fromkeys(null_tokens, MISSING_CODE) | codes


def _is_boolean_vocabulary(values: Iterable[str]) -> bool:
    lowercase_values = {value.lower() for value in values}
    return (
        len(lowercase_values) == 2
        and not lowercase_values.isdisjoint(TRUE_TOKENS)
        and not lowercase_values.isdisjoint(FALSE_TOKENS)
    )


def _generate_variants(
    value: str, is_case_sensitive: bool, is_boolean: bool, is_small_vocabulary: bool
) -> set[str]:
    """Return the forms in which other tools and locales may write `value`."""
    normalized = _normalize_value(value)
    variants = {normalized}
    if not is_case_sensitive:
        variants |= get_case_variants(normalized)
    if not value.isascii():
        variants |= {
            unicodedata.normalize(form, variant)
            for variant in {*variants, value}
            for form in UNICODE_FORMS
        }
    variants |= _generate_boolean_variants(normalized.lower(), is_boolean)
    if "." in normalized and NUMBER_PATTERN.fullmatch(normalized):
        variants |= _generate_float_variants(normalized)
    if value[4:5] == "-":  # may be an ISO timestamp
        variants.add(re.sub(ZERO_TIME_SUFFIX_PATTERN, "", value))
    if normalized.isdecimal() and len(normalized) <= MAX_INTEGER_DIGITS:
        normalized = str(int(normalized))  # pandas reads the code 007 as 7
        variants.add(normalized)
    if normalized.removeprefix("-").isdecimal():
        variants |= {normalized + suffix for suffix in (".0", ".00", ",0", ",00")}
        variants.add("+" + normalized)
    if is_small_vocabulary:
        # Some files end every line, and therefore the last column, with a period.
        variants |= {
            variant.removesuffix(".") if variant.endswith(".") else variant + "."
            for variant in variants
        }
        variants.add(normalized.translate(ASCII_TO_FULL_WIDTH))
    return variants


def _generate_boolean_variants(token: str, include_synonyms: bool) -> set[str]:
    """Return the equivalents of a lowercase `token`: true for 1, and optionally yes, y and t."""
    variants: set[str] = set()
    if token in BOOLEAN_ALIASES:
        variants |= get_case_variants(BOOLEAN_ALIASES[token])
    for synonyms in (TRUE_TOKENS, FALSE_TOKENS):
        if include_synonyms and token in synonyms:
            variants.update(*map(get_case_variants, synonyms))
    return variants


def _generate_float_variants(number: str) -> set[str]:
    """Return `number` with either separator, a trailing zero, and after a float32 round trip."""
    variants = {
        text.replace(".", separator) for text in (number, number + "0") for separator in ".,"
    }
    widened = float(np.float32(float(number)))
    rounded = [round(widened, decimals) for decimals in FLOAT_ROUNDING_DECIMALS]
    return variants | {str(value) for value in (float(number), widened, *rounded)}


def sort_classes(classes: Iterable[str]) -> tuple[str, ...]:
    """Sort `classes` numerically if all are numbers, and otherwise case-insensitively."""
    names = list(classes)
    if all(NUMBER_PATTERN.fullmatch(name) for name in names):
        return tuple(sorted(names, key=lambda name: (float(_normalize_value(name)), name)))
    return tuple(sorted(names, key=lambda name: (name.casefold(), name)))
