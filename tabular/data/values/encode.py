"""Encode decoded rows as the arrays that the model takes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tabular.data.values import categories
from tabular.data.values.hashing import WORD_PADDING, compute_hash_buckets, hash_text
from tabular.data.values.rows import DecodedRows
from tabular.schema import FIRST_VALUE_CODE, MISSING_CODE, UNSEEN_CODE, Column, Schema


class Batch(NamedTuple):
    """The model's inputs and targets. The first axis of every array is the row."""

    numeric: np.ndarray  # float32, not scaled; NaN for a missing value
    codes: np.ndarray  # int32 category codes
    words: np.ndarray  # int32 word codes for Schema.word_slots, padded with WORD_PADDING
    labels: np.ndarray  # int32 class indices; negative for a label that was not in training
    weights: np.ndarray  # float32

    def take(self, indexer: np.ndarray | slice) -> Batch:
        """Select rows by indices, a boolean mask or a slice."""
        return Batch(*(array[indexer] for array in self))

    def is_missing(self, field: str, feature_slice: slice) -> np.ndarray:
        """Return a feature's missing-value mask, given its entry in `Schema.feature_slices`."""
        first_slot = getattr(self, field)[:, feature_slice.start]
        if field == "numeric":
            return np.isnan(first_slot)
        return first_slot == (MISSING_CODE if field == "codes" else WORD_PADDING)

    def split(self, batch_size: int) -> list[Batch]:
        starts = range(0, self.row_count, batch_size)
        return [self.take(slice(start, start + batch_size)) for start in starts]

    @property
    def row_count(self) -> int:
        return len(self.labels)

    @staticmethod
    def concatenate(batches: Sequence[Batch]) -> Batch:
        return Batch(*(np.concatenate(arrays) for arrays in zip(*batches, strict=True)))


class Encoder:
    """Selects the features of `schema` from DecodedRows, and maps their hashes to codes.

    `decode_schema` is the schema that the rows were decoded with, if it has more columns.
    `na` holds null tokens in addition to those of `schema`.
    """

    def __init__(
        self, schema: Schema, decode_schema: Schema | None = None, na: Iterable[str] = ()
    ) -> None:
        decode_schema = decode_schema or schema
        columns = schema.select_columns("categorical")
        self.has_weights = schema.weight is not None

        # Column indices into DecodedRows. The last of hash_indices is the label's.
        self.numeric_indices = _find_numeric_indices(schema, decode_schema)
        self.hash_indices = _find_hash_indices(columns, decode_schema)
        self.word_indices = _find_word_indices(schema, decode_schema)

        self.bucketed_indices = np.flatnonzero([column.bucket_count for column in columns])
        bucketed_columns = [columns[index] for index in self.bucketed_indices]
        self.first_bucket_codes = np.array(
            [column.first_bucket_code for column in bucketed_columns], np.int32
        )
        self.bucket_counts = np.array([column.bucket_count for column in bucketed_columns])
        self.word_bucket_counts = np.array(
            [
                column.bucket_count
                for column in schema.tokenized_columns
                for _ in range(column.max_words)
            ]
        )

        # All columns share one lookup table. A per-column salt keeps their keys distinct.
        self.column_salts = np.arange(len(columns) + 1, dtype=np.uint64)
        null_tokens = categories.build_null_tokens((*schema.na, *na), schema.not_na)
        self.lookup_keys, self.lookup_codes = _build_lookup_table(
            [*columns, schema.label], self.column_salts, null_tokens
        )

    def _look_up_codes(self, keys: np.ndarray) -> np.ndarray:
        return self.lookup_codes[self.lookup_keys.get_indexer(keys.ravel())].reshape(keys.shape)

    def encode_label_hashes(self, hashes: np.ndarray) -> np.ndarray:
        """Return class indices, which are negative for missing and unseen labels."""
        return self._look_up_codes(hashes + self.column_salts[-1]) - FIRST_VALUE_CODE

    def encode_class_names(self, names: Sequence[str]) -> np.ndarray:
        return self.encode_label_hashes(hash_text(np.array(names, object)))

    def _encode_categories(self, hashes: np.ndarray) -> np.ndarray:
        """Return vocabulary codes, falling back to hash buckets in the columns that have them."""
        if not hashes.size:
            return hashes.astype(np.int32)
        codes = self._look_up_codes(hashes + self.column_salts[:-1])
        if len(self.bucketed_indices):
            vocabulary_codes = codes[:, self.bucketed_indices]
            bucket_codes = self.first_bucket_codes + compute_hash_buckets(
                hashes[:, self.bucketed_indices], self.bucket_counts
            )
            is_unseen = vocabulary_codes == UNSEEN_CODE
            codes[:, self.bucketed_indices] = np.where(is_unseen, bucket_codes, vocabulary_codes)
        return codes

    def _encode_words(self, hashes: np.ndarray) -> np.ndarray:
        if not hashes.size:
            return hashes.astype(np.int32)
        codes = FIRST_VALUE_CODE + compute_hash_buckets(hashes, self.word_bucket_counts)
        return np.where(hashes == WORD_PADDING, WORD_PADDING, codes)

    def encode_rows(self, rows: DecodedRows, has_labels: bool = True) -> Batch:
        """Encode `rows`. Unless `has_labels`, every label is 0 and every weight is 1."""
        row_count = len(rows.numeric_values)
        if has_labels:
            labels = self.encode_label_hashes(rows.hashes[:, -1])
        else:
            labels = np.zeros(row_count, np.int32)
        if has_labels and self.has_weights:
            weights = rows.numeric_values[:, -1]
        else:
            weights = np.ones(row_count, np.float32)
        return Batch(
            numeric=rows.numeric_values[:, self.numeric_indices],
            codes=self._encode_categories(rows.hashes.take(self.hash_indices[:-1], axis=1)),
            words=self._encode_words(rows.hashes.take(self.word_indices, axis=1)),
            labels=labels,
            weights=weights,
        )


def _find_numeric_indices(schema: Schema, decode_schema: Schema) -> slice | np.ndarray:
    index_by_slot = {slot: index for index, slot in enumerate(decode_schema.numeric_slots)}
    indices = [index_by_slot[slot] for slot in schema.numeric_slots]
    if indices == list(range(len(indices))):
        return slice(len(indices))  # selects without a copy
    return np.array(indices)


def _find_hash_indices(columns: list[Column], decode_schema: Schema) -> np.ndarray:
    decoded_columns = decode_schema.select_columns("categorical")
    index_by_name = {column.name: index for index, column in enumerate(decoded_columns)}
    return np.array([*(index_by_name[column.name] for column in columns), -1])


def _find_word_indices(schema: Schema, decode_schema: Schema) -> np.ndarray:
    start = len(decode_schema.select_columns("categorical"))
    index_by_slot = {slot: index for index, slot in enumerate(decode_schema.word_slots, start)}
    return np.array([index_by_slot[slot] for slot in schema.word_slots], int)


def _build_lookup_table(
    columns: list[Column], salts: np.ndarray, null_tokens: set[str]
) -> tuple[pd.Index, np.ndarray]:
    """Return an index of salted hashes, and their codes.

    The codes end with an extra UNSEEN_CODE, which `get_indexer`'s -1 for an absent key selects.
    """
    keys = []
    codes = []
    for column, salt in zip(columns, salts, strict=True):
        code_table = categories.build_code_table(column, null_tokens)
        keys.append(hash_text(np.array(list(code_table), object)) + salt)
        codes.append(np.fromiter(code_table.values(), np.int32))
    key_index = pd.Index(np.concatenate(keys))
    key_index.get_indexer(keys[-1])  # build the lazy hash table before threads can race to do so
    return key_index, np.concatenate([*codes, [UNSEEN_CODE]], dtype=np.int32)
