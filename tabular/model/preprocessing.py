"""The part of the embedding that has no trainable weights, which an ensemble computes once."""

from collections.abc import Container
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tabular.model.hyperparameters import Hyperparameters
from tabular.model.scaling import MAX_MAGNITUDE, Scaling
from tabular.schema import FIRST_VALUE_CODE, Schema

if TYPE_CHECKING:
    from tabular.model.embedding import ArrayOps

type Array = Any  # a NumPy array or a TensorFlow tensor

MAX_SCALED_VALUE = 3
MAX_VALUE_BEFORE_SMOOTH_CLIP = 1e4  # so that its square cannot overflow
BIGRAM_HASH_MULTIPLIER = 8_191


class NumericEncoding(NamedTuple):
    """The embedded numeric inputs, encoded. A field is None if the model has no weights for it.

    Arrays have shape [input, row, channel], so one batched matmul serves every input.
    """

    scaled_values: Array
    piecewise_linear: Array | None
    is_missing: Array | None
    exact_value_indices: Array | None  # [input, row], into the table of exact-value embeddings
    is_exact_value: Array | None


class TextEncoding(NamedTuple):
    """The words of one text column, as rows of the word embedding table."""

    token_indices: Array  # [row, token]: the words, then the bigrams
    word_mask: Array  # [row, word, 1]: 1 for a word, 0 for padding
    length_normalizer: Array  # [row, 1, 1]: 1 / sqrt(1 + word count)


class PreprocessedFeatures(NamedTuple):
    """The input of `Embedding.embed_preprocessed`. A field is None if no feature uses it."""

    numeric: NumericEncoding | None
    passthrough_values: Array | None  # [row, input]
    missing_indicators: Array | None  # [row, input]
    category_indices: Array | None  # [row, column], into the category embedding table
    texts: list[TextEncoding]


class Preprocessor:
    """Scales and bins numeric inputs, and maps category and word codes to table indices."""

    def __init__(self, schema: Schema, scaling: Scaling, hyperparameters: Hyperparameters) -> None:
        self.scaling = scaling
        self.numeric_count = len(scaling.center)
        self.embedded_indices = np.array(hyperparameters.embedded_indices, np.int32)
        self._embedded_center = scaling.center[self.embedded_indices]
        self._embedded_inverse_scale = 1 / scaling.scale[self.embedded_indices]

        # If any input is not embedded, all pass through: that is cheaper than selecting columns.
        are_all_embedded = len(self.embedded_indices) >= self.numeric_count
        self.passthrough_count = 0 if are_all_embedded else self.numeric_count
        self.missing_indicator_indices = np.flatnonzero(
            scaling.has_missing[: self.passthrough_count]
        )

        bucket_counts = hyperparameters.integer_code_buckets
        self.integer_coded_indices = np.array(list(bucket_counts), np.int32)
        self._integer_bucket_counts = np.array(list(bucket_counts.values()), np.float32)
        table_sizes = [
            column.first_bucket_code + column.bucket_count
            for column in schema.select_columns("categorical")
        ]
        table_sizes += [1 + count for count in bucket_counts.values()]  # 0 is the missing value
        self.category_table_size = sum(table_sizes)
        self.category_offsets = np.array([0, *accumulate(table_sizes)][:-1], np.int32)

        text_columns = schema.tokenized_columns
        self.max_words = [column.max_words for column in text_columns]
        word_table_sizes = [FIRST_VALUE_CODE + column.bucket_count for column in text_columns]
        self.word_table_size = sum(word_table_sizes)
        self._word_offsets = [0, *accumulate(word_table_sizes)]

    def preprocess_features(
        self, xp: ArrayOps, weight_names: Container[str], numbers: Array, codes: Array, words: Array
    ) -> PreprocessedFeatures:
        """Encode the fields of a Batch. Skips the encodings that are not in `weight_names`."""
        numeric = passthrough_values = missing_indicators = category_indices = None
        if self.numeric_count:
            numbers = self._adjust_time_inputs(xp, numbers)
        if len(self.embedded_indices):
            numeric = self._encode_embedded_inputs(xp, weight_names, numbers)
        if self.passthrough_count:
            passthrough_values = self._scale_passthrough_inputs(xp, numbers)
        if len(self.missing_indicator_indices):
            nullable_numbers = xp.take(numbers, self.missing_indicator_indices, axis=1)
            missing_indicators = xp.to_float(xp.isnan(nullable_numbers))
        if len(self.integer_coded_indices):
            codes = xp.concatenate([codes, self._hash_integer_codes(xp, numbers)], 1)
        if self.category_table_size:
            category_indices = codes + self.category_offsets
        texts = [
            self._encode_text(xp, words[:, start:end], text_index)
            for text_index, (start, end) in enumerate(pairwise([0, *accumulate(self.max_words)]))
        ]
        return PreprocessedFeatures(
            numeric, passthrough_values, missing_indicators, category_indices, texts
        )

    def _adjust_time_inputs(self, xp: ArrayOps, numbers: Array) -> Array:
        """Subtract each input's time reference, and clip dates to their range in training."""
        reference_indices = self.scaling.time_reference_indices
        has_reference = reference_indices >= 0
        if has_reference.any():
            references = xp.take(numbers, reference_indices.clip(0), axis=1)
            numbers = xp.where(has_reference, numbers - references, numbers)
        if self.scaling.limits.size:
            numbers = xp.clip(numbers, *self.scaling.limits)
        return numbers

    def _scale_passthrough_inputs(self, xp: ArrayOps, numbers: Array) -> Array:
        scaled_values = (numbers - self.scaling.center) * (1 / self.scaling.scale)
        return xp.nan_to_zero(xp.clip(scaled_values, -MAX_SCALED_VALUE, MAX_SCALED_VALUE))

    def _hash_integer_codes(self, xp: ArrayOps, numbers: Array) -> Array:
        """Return a bucket from 1 up for each integer-coded value, or 0 if it is missing."""
        values = xp.take(numbers, self.integer_coded_indices, axis=1)
        integers = xp.clip(values, -MAX_MAGNITUDE, MAX_MAGNITUDE) // 1
        return xp.to_int(xp.nan_to_zero(1 + integers % self._integer_bucket_counts))

    def _encode_embedded_inputs(
        self, xp: ArrayOps, weight_names: Container[str], numbers: Array
    ) -> NumericEncoding:
        if self.passthrough_count:
            numbers = xp.take(numbers, self.embedded_indices, axis=1)
        missing_mask = xp.isnan(numbers)
        numbers = xp.where(missing_mask, self._embedded_center, numbers)
        raw_values = xp.transpose(xp.clip(numbers, -MAX_MAGNITUDE, MAX_MAGNITUDE))
        missing_mask = xp.transpose(missing_mask)
        scaled_values = self._scale_embedded_inputs(xp, numbers)

        piecewise_linear = is_missing = exact_value_indices = is_exact_value = None
        if "ramps" in weight_names:
            piecewise_linear = self._encode_piecewise_linear(xp, raw_values)
        if "missing" in weight_names:
            is_missing = xp.to_float(missing_mask)[:, :, None]
        if "exact" in weight_names:  # small integer codes, and frequent values such as 0 or 99999
            table = self.scaling.exact_values
            offsets = np.arange(0, table.size, table.shape[1], dtype=np.int32)[:, None]
            exact_value_indices = xp.search_rows(table, raw_values) + offsets
            candidates = xp.take(table.ravel(), exact_value_indices, axis=0)
            is_match = xp.equal(candidates, raw_values) & ~missing_mask
            is_exact_value = xp.to_float(is_match)[:, :, None]
        return NumericEncoding(
            scaled_values, piecewise_linear, is_missing, exact_value_indices, is_exact_value
        )

    def _scale_embedded_inputs(self, xp: ArrayOps, numbers: Array) -> Array:
        """Scale `numbers` [row, input] and clip them smoothly, to shape [input, row, 1]."""
        values = (numbers - self._embedded_center) * self._embedded_inverse_scale
        values = xp.clip(values, -MAX_VALUE_BEFORE_SMOOTH_CLIP, MAX_VALUE_BEFORE_SMOOTH_CLIP)
        values = xp.transpose(values)[:, :, None]
        values *= xp.rsqrt(1 + values * values / MAX_SCALED_VALUE**2)
        return values

    def _encode_piecewise_linear(self, xp: ArrayOps, raw_values: Array) -> Array:
        """Return the centered encoding of `raw_values` [input, row], as [input, row, bin]."""
        starts = self.scaling.bin_starts[:, None]
        positions = (raw_values[:, :, None] - starts) * self.scaling.bin_slopes[:, None]
        return xp.clip(positions, 0, 1) - self.scaling.bin_means[:, None]

    def _encode_text(self, xp: ArrayOps, words: Array, text_index: int) -> TextEncoding:
        """Encode `words` [row, word]. Bigrams are hashed into the same buckets as words."""
        table_start, table_end = self._word_offsets[text_index : text_index + 2]
        bucket_count = table_end - table_start - FIRST_VALUE_CODE
        bigram_hashes = words[:, :-1] * BIGRAM_HASH_MULTIPLIER + words[:, 1:]
        bigrams = FIRST_VALUE_CODE + bigram_hashes % bucket_count
        word_mask = xp.to_float(words >= FIRST_VALUE_CODE)[:, :, None]
        return TextEncoding(
            token_indices=xp.concatenate([words, bigrams], 1) + table_start,
            word_mask=word_mask,
            length_normalizer=xp.rsqrt(1 + xp.sum(word_mask, 1))[:, None],
        )
