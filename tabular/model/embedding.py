"""Map raw numbers and codes to the input of the first hidden layer.

The same code runs on TensorFlow tensors in training and on NumPy arrays in scoring. The names of
the weights are stored in every run:

    gate              a multiplier for each numeric input; an L1 penalty drives it to 0 for noise
    linear            the embedding of the scaled value
    ramps             the embedding of the piecewise-linear encoding
    frequency, phase  the parameters of the periodic features
    waves             the embedding of the periodic features
    missing           the embedding of a missing value
    exact             the embedding table of frequent exact values
    categories        the embedding table of all categorical and integer-coded features
    words             the embedding table of all words and bigrams
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tabular.model.hyperparameters import Hyperparameters
from tabular.model.preprocessing import (
    Array,
    NumericEncoding,
    PreprocessedFeatures,
    Preprocessor,
    TextEncoding,
)
from tabular.model.scaling import Scaling
from tabular.schema import Schema

type Weights = dict[str, Array]

MAX_LOW_CARDINALITY = 32
MISSING_INIT_STDDEV = 0.3
PERIODIC_INIT_STDDEV = 0.5  # divided by the square root of frequency_count
WORD_DROPOUT = 0.4
BIGRAM_WEIGHT = 0.6  # relative to a word


def _search_sorted_rows(tables: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Apply `searchsorted` to each pair of rows of `tables` and `values`."""
    if values.shape[1] == 1:  # one comparison is faster than a call for each row
        return (tables < values).argmin(1)[:, None]
    return np.array(list(map(np.ndarray.searchsorted, tables, values, strict=False)))


class ArrayOps(NamedTuple):
    """The operations that differ between NumPy and TensorFlow. The defaults are NumPy's."""

    where: Callable = np.where
    isnan: Callable = np.isnan
    nan_to_zero: Callable = lambda values: np.where(np.isnan(values), np.float32(0), values)
    equal: Callable = np.equal
    clip: Callable = np.ndarray.clip  # methods have less call overhead than functions
    cos: Callable = np.cos
    take: Callable = np.ndarray.take
    sum: Callable = np.sum
    concatenate: Callable = np.concatenate
    reshape: Callable = np.ndarray.reshape
    transpose: Callable = np.ndarray.transpose
    add_all: Callable = lambda terms: sum(terms[1:], terms[0])
    rsqrt: Callable = lambda values: 1 / np.sqrt(values)
    to_float: Callable = lambda values: values.astype(np.float32)
    to_int: Callable = lambda values: values.astype(np.int32)
    search_rows: Callable = _search_sorted_rows
    apply_dropout: Callable = lambda vectors, rate: vectors  # dropout applies only in training


class InputSegment(NamedTuple):
    """A contiguous range of the first layer's input: `vector_count` vectors of `width` values."""

    vector_count: int
    width: int = 1
    is_learned: bool = True
    gate_indices: np.ndarray | None = None  # the gate that multiplies each vector

    @property
    def size(self) -> int:
        return self.vector_count * self.width


class Embedding:
    """The model's input layer. It holds no weights: its methods take them as an argument."""

    def __init__(self, schema: Schema, scaling: Scaling, hyperparameters: Hyperparameters) -> None:
        self.scaling = scaling
        self.hyperparameters = hyperparameters
        preprocessor = Preprocessor(schema, scaling, hyperparameters)
        self.preprocessor = preprocessor
        self.max_words = preprocessor.max_words
        self.segments = [
            InputSegment(
                len(preprocessor.embedded_indices),
                hyperparameters.numeric_width,
                gate_indices=preprocessor.embedded_indices,
            ),
            InputSegment(
                preprocessor.passthrough_count,
                is_learned=False,
                gate_indices=np.arange(preprocessor.passthrough_count),
            ),
            InputSegment(len(preprocessor.missing_indicator_indices), is_learned=False),
            InputSegment(len(preprocessor.category_offsets), hyperparameters.category_width),
            InputSegment(len(self.max_words), hyperparameters.word_width),
        ]
        self.width = sum(segment.size for segment in self.segments)

        self._category_scales = None
        if min(hyperparameters.category_scales, default=1) < 1:
            scales = np.array(hyperparameters.category_scales, np.float32)
            self._category_scales = scales.repeat(hyperparameters.category_width)

    def compute_feature_indices(self, schema: Schema) -> np.ndarray:
        """Return, for each input of the first layer, its column's index in `schema.features`."""
        preprocessor = self.preprocessor
        index_by_name = {column.name: index for index, column in enumerate(schema.features)}
        numeric = np.array([index_by_name[name] for name, _ in schema.numeric_slots], int)
        categorical = [
            index_by_name[column.name] for column in schema.select_columns("categorical")
        ]
        indices_by_segment: list[Array] = [
            numeric[preprocessor.embedded_indices],
            numeric[: preprocessor.passthrough_count],
            numeric[preprocessor.missing_indicator_indices],
            [*categorical, *numeric[preprocessor.integer_coded_indices]],
            [index_by_name[column.name] for column in schema.tokenized_columns],
        ]
        repeated_indices = [
            np.repeat(indices, segment.width)
            for indices, segment in zip(indices_by_segment, self.segments, strict=True)
        ]
        return np.concatenate(repeated_indices).astype(int)

    def initialize_weights(self, member_index: int = 0) -> Weights:
        """Return initial weights, determined by the seed and the ensemble's `member_index`."""
        hyperparameters = self.hyperparameters
        preprocessor = self.preprocessor
        weights = {}
        if preprocessor.numeric_count and hyperparameters.gate_l1:
            weights["gate"] = np.ones(preprocessor.numeric_count)
        if len(preprocessor.embedded_indices):
            rng = np.random.default_rng([hyperparameters.seed, member_index])
            weights |= self._initialize_numeric_weights(rng)
        # The tables start at 0, so a value that never occurs in training contributes nothing.
        if preprocessor.category_table_size:
            shape = (preprocessor.category_table_size, hyperparameters.category_width)
            weights["categories"] = np.zeros(shape, np.float32)
        if self.max_words:
            shape = (preprocessor.word_table_size, hyperparameters.word_width)
            weights["words"] = np.zeros(shape, np.float32)
        return weights

    def _initialize_numeric_weights(self, rng: np.random.Generator) -> Weights:
        hyperparameters = self.hyperparameters
        embedded_indices = self.preprocessor.embedded_indices
        input_count = len(embedded_indices)
        width = hyperparameters.numeric_width
        frequency_count = hyperparameters.frequency_count

        weights = {"linear": rng.normal(0, width**-0.5, (input_count, 1, width))}
        if hyperparameters.bin_count:
            weights["ramps"] = np.zeros((input_count, hyperparameters.bin_count, width))
        if frequency_count:
            weights["frequency"] = rng.normal(0, 1, (input_count, 1, frequency_count))
            weights["phase"] = rng.uniform(-np.pi, np.pi, (input_count, 1, frequency_count))
            stddev = PERIODIC_INIT_STDDEV / frequency_count**0.5
            weights["waves"] = rng.normal(0, stddev, (input_count, frequency_count, width))
        has_missing = self.scaling.has_missing[embedded_indices]
        if has_missing.any():
            weights["missing"] = rng.normal(0, MISSING_INIT_STDDEV, (input_count, 1, width))
            weights["missing"] *= has_missing[:, None, None]
        table = self.scaling.exact_values
        if table.shape[1] > 1:  # the last column is padding
            is_value = np.isfinite(table)
            is_low_cardinality = is_value.sum(1, keepdims=True) <= MAX_LOW_CARDINALITY
            stddevs = np.where(is_value & is_low_cardinality, hyperparameters.value_init_stddev, 0)
            weights["exact"] = rng.normal(0, stddevs.reshape(-1, 1), (table.size, width))
        return weights

    def embed_features(
        self, xp: ArrayOps, weights: Weights, numbers: Array, codes: Array, words: Array = None
    ) -> Array:
        """Return the first layer's input, of shape [row, self.width], for the fields of a Batch."""
        features = self.preprocessor.preprocess_features(xp, weights, numbers, codes, words)
        return self.embed_preprocessed(xp, weights, features)

    def embed_preprocessed(
        self, xp: ArrayOps, weights: Weights, features: PreprocessedFeatures
    ) -> Array:
        """Apply `weights` to `features`, which are not modified. Follows `self.segments`."""
        outputs = []
        if features.numeric is not None:
            outputs.append(self._embed_numeric(xp, weights, features.numeric))
        if features.passthrough_values is not None:
            values = features.passthrough_values
            outputs.append(values * weights["gate"] if "gate" in weights else values)
        if features.missing_indicators is not None:
            outputs.append(features.missing_indicators)
        if features.category_indices is not None:
            outputs.append(self._embed_categories(xp, weights, features.category_indices))
        for text in features.texts:
            outputs.append(self._embed_text(xp, weights, text))
        return xp.concatenate(outputs, 1) if len(outputs) > 1 else outputs[0]

    def _embed_numeric(self, xp: ArrayOps, weights: Weights, encoding: NumericEncoding) -> Array:
        embedded_indices = self.preprocessor.embedded_indices
        terms = [encoding.scaled_values @ weights["linear"]]
        if "ramps" in weights:
            terms.append(encoding.piecewise_linear @ weights["ramps"])
        if "waves" in weights:
            periodic = xp.cos(encoding.scaled_values @ weights["frequency"] + weights["phase"])
            terms.append(periodic @ weights["waves"])
        if "missing" in weights:
            terms.append(encoding.is_missing @ weights["missing"])
        vectors = xp.add_all(terms)  # [input, row, channel]
        if "exact" in weights:
            exact_vectors = xp.take(weights["exact"], encoding.exact_value_indices, axis=0)
            vectors += exact_vectors * encoding.is_exact_value
        if "gate" in weights:
            vectors *= xp.take(weights["gate"], embedded_indices, axis=0)[:, None, None]
        vectors = xp.apply_dropout(vectors, self.hyperparameters.column_dropout)
        size = len(embedded_indices) * self.hyperparameters.numeric_width
        return xp.reshape(xp.transpose(vectors, [1, 0, 2]), [-1, size])

    def _embed_categories(self, xp: ArrayOps, weights: Weights, indices: Array) -> Array:
        vectors = xp.take(weights["categories"], indices, axis=0)
        vectors = xp.apply_dropout(vectors, self.hyperparameters.column_dropout)
        size = len(self.preprocessor.category_offsets) * self.hyperparameters.category_width
        output = xp.reshape(vectors, [-1, size])
        if self._category_scales is not None:
            output *= self._category_scales
        return output

    def _embed_text(self, xp: ArrayOps, weights: Weights, text: TextEncoding) -> Array:
        """Return the sum of the word and bigram embeddings, normalized by the text's length."""
        word_weights = xp.apply_dropout(text.word_mask, WORD_DROPOUT) * text.length_normalizer
        token_weights = xp.concatenate([word_weights, BIGRAM_WEIGHT * word_weights[:, 1:]], 1)
        vectors = xp.take(weights["words"], text.token_indices, axis=0)
        return (xp.transpose(token_weights, [0, 2, 1]) @ vectors)[:, 0]
