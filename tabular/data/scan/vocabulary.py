"""Choose the encoding of a string column: a vocabulary, a hashed tail, hashed words, or none."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tabular.data.scan.identifiers import is_string_identifier
from tabular.data.scan.infer import (
    INFERENCE_SAMPLE_SIZE,
    MIN_IDENTIFIER_ROWS,
    MIN_SPACES_PER_TEXT_CELL,
)
from tabular.data.scan.statistics import ScanStatistics
from tabular.data.values import categories
from tabular.data.values.hashing import hash_text
from tabular.schema import Column, ColumnProfile, IgnoreReason

MAX_VOCABULARY_SIZE = 20_000
# The two totals are divided among the columns with more than HIGH_CARDINALITY distinct values.
MAX_TOTAL_VOCABULARY_SIZE = 60_000
MAX_TOTAL_BUCKETS = 300_000
HIGH_CARDINALITY = 1_000

MIN_CATEGORY_COUNT = 3  # occurrences that a value needs to get its own embedding
LOW_CARDINALITY = 10  # a column with at most this many values keeps them all
SMALL_DATASET_ROWS = 1_000
SMALL_DATASET_MIN_CATEGORY_COUNT = 2
MAX_PROFILED_VALUES = 20

# The tail is the set of non-missing cells whose value is not in the vocabulary.
MIN_HASHED_TAIL_FRACTION = 0.01
BUCKETS_PER_TAIL_VALUE = 8
MIN_MATCHING_PAIRS = 10  # in the sample, to estimate how often tail values repeat

MIN_DISTINCT_TEXT_FRACTION = 0.5  # of INFERENCE_SAMPLE_SIZE cells
MAX_WORD_BUCKETS_PER_ROW = 16
MAX_WORD_BUCKETS = MAX_TOTAL_BUCKETS // 2  # for one column


def profile_string_column(
    column: Column, hashes: np.ndarray, statistics: ScanStatistics, is_declared_text: bool
) -> tuple[Column, ColumnProfile]:
    """Return `column` with its final encoding, and its profile.

    `hashes` are the column's values in `statistics.sample`.
    """
    decode_schema = statistics.decode_schema
    null_tokens = categories.build_null_tokens(decode_schema.na, decode_schema.not_na)
    raw_counts = {
        value: count
        for value, count in statistics.value_counts[column.name].items()
        if value not in null_tokens
    }
    missing_count = sum(statistics.value_counts[column.name].values()) - sum(raw_counts.values())
    non_missing_count = statistics.row_count - missing_count
    counts, aliases, case_sensitive = categories.merge_category_aliases(raw_counts)

    vocabulary = _select_vocabulary(column, counts, statistics)
    aliases = {alias: value for alias, value in aliases.items() if value in vocabulary}
    covered_count = sum(vocabulary.values())
    tail_count = non_missing_count - covered_count
    profile = ColumnProfile(
        kind="categorical",
        missing=missing_count,
        distinct=len(counts),
        top=dict(list(vocabulary.items())[:MAX_PROFILED_VALUES]),
        rare=tail_count,
    )

    hashes = hashes[~np.isin(hashes, categories.hash_null_tokens(decode_schema))]
    vocabulary_hashes = hash_text(np.array([*vocabulary, *aliases], object))
    tail_multiplicity = _estimate_multiplicity(
        hashes[~np.isin(hashes, vocabulary_hashes)], tail_count
    )
    has_hashed_tail = (
        tail_multiplicity >= MIN_CATEGORY_COUNT
        and tail_count > MIN_HASHED_TAIL_FRACTION * non_missing_count
    )

    reason: IgnoreReason | None = None
    if non_missing_count == 0 or (len(counts) == 1 and not missing_count):
        reason = "constant"
    elif is_declared_text or (
        column.max_words
        and _is_free_text(hashes, statistics.space_counts[column.name] / non_missing_count)
    ):
        return _make_text_column(column, statistics), profile.model_copy(update={"rare": None})
    elif not has_hashed_tail and is_string_identifier(
        non_missing_count, len(counts), covered_count
    ):
        reason = "identifier"

    column = Column(
        name=column.name,
        kind="categorical",
        reason=reason,
        values=tuple(vocabulary),
        aliases=aliases,
        case_sensitive=case_sensitive,
    )
    if has_hashed_tail:
        bucket_count = min(
            int(BUCKETS_PER_TAIL_VALUE * tail_count / tail_multiplicity) + 1,
            MAX_TOTAL_BUCKETS // _count_high_cardinality_columns(statistics),
        )
        value_format = _detect_value_format(list(raw_counts))
        column = column.model_copy(update={"bucket_count": bucket_count, **value_format})
    return column, profile


def _count_high_cardinality_columns(statistics: ScanStatistics) -> int:
    """Return the number of columns that share the total budgets, which is at least 1."""
    return max(
        sum(len(counts) > HIGH_CARDINALITY for counts in statistics.value_counts.values()), 1
    )


def _select_vocabulary(
    column: Column, counts: Mapping[str, int], statistics: ScanStatistics
) -> dict[str, int]:
    """Return the values that get their own embedding, with their `counts`, in code order."""
    if column.values:  # fixed by the warm-start model
        return {value: counts[value] for value in column.values}
    if len(counts) <= LOW_CARDINALITY:
        min_count = 1
    elif statistics.row_count < SMALL_DATASET_ROWS:
        min_count = SMALL_DATASET_MIN_CATEGORY_COUNT
    else:
        min_count = MIN_CATEGORY_COUNT
    max_size = min(
        MAX_VOCABULARY_SIZE,
        MAX_TOTAL_VOCABULARY_SIZE // _count_high_cardinality_columns(statistics),
    )
    most_frequent = sorted(counts, key=lambda value: (-counts[value], value))[:max_size]
    return {value: counts[value] for value in most_frequent if counts[value] >= min_count}


def _estimate_multiplicity(sample: np.ndarray, row_count: int) -> float:
    """Estimate how many of `row_count` rows have the same value as a random one of them.

    Returns 1 if `sample`, which is drawn from those rows, has too few repeats for an estimate.
    """
    counts = np.unique(sample, return_counts=True)[1]
    matching_pair_count = int(counts @ (counts - 1)) // 2
    if matching_pair_count < MIN_MATCHING_PAIRS:
        return 1
    return 1 + 2 * matching_pair_count * (row_count - 1) / len(sample) ** 2


def _is_free_text(hashes: np.ndarray, mean_space_count: float) -> bool:
    """Return whether the cells are mostly distinct, and have several words on average."""
    sample = np.random.default_rng(0).permutation(hashes)[:INFERENCE_SAMPLE_SIZE]
    return (
        len(sample) >= MIN_IDENTIFIER_ROWS
        and len(np.unique(sample)) > MIN_DISTINCT_TEXT_FRACTION * len(sample)
        and mean_space_count >= MIN_SPACES_PER_TEXT_CELL
    )


def _make_text_column(column: Column, statistics: ScanStatistics) -> Column:
    hashed_column_count = max(
        _count_high_cardinality_columns(statistics),
        len(statistics.decode_schema.tokenized_columns),
    )
    bucket_count = min(
        MAX_WORD_BUCKETS_PER_ROW * statistics.row_count,
        MAX_TOTAL_BUCKETS // hashed_column_count,
        MAX_WORD_BUCKETS,
    )
    return Column(
        name=column.name, kind="text", max_words=column.max_words, bucket_count=bucket_count
    )


def _detect_value_format(values: list[str]) -> dict[str, Any]:
    """Return the Column fields for the zero padding or letter case that all `values` share.

    New data is normalized to this format before it is hashed.
    """
    characters = "".join(values)
    if characters.isascii() and characters.isdecimal():
        is_padded = any(len(value) > 1 and value[0] == "0" for value in values)
        return {"zero_pad_width": min(map(len, values)) if is_padded else 1}
    if characters.islower():
        return {"case": "lower"}
    if characters.isupper():
        return {"case": "upper"}
    return {"case": None}
