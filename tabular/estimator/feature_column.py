"""One trainable feature column for the whole table; one per CSV column would be far slower."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from tabular.estimator import disable_autograph, dropout
from tabular.model.embedding import ArrayOps, Embedding

RANDOM_INITIALIZER_STDDEV = 0.05


def _replace_nan_with_zero(values: tf.Tensor) -> tf.Tensor:
    # The v1 op does not broadcast, and is several times as fast as tf.where.
    return tf.compat.v1.where(tf.math.is_nan(values), tf.zeros_like(values), values)


TENSOR_OPS = ArrayOps(
    where=tf.where,
    isnan=tf.math.is_nan,
    nan_to_zero=_replace_nan_with_zero,
    equal=tf.equal,
    clip=tf.clip_by_value,
    cos=tf.cos,
    take=tf.gather,
    sum=tf.reduce_sum,
    concatenate=tf.concat,
    reshape=tf.reshape,
    transpose=tf.transpose,
    add_all=tf.add_n,
    rsqrt=tf.math.rsqrt,
    to_float=partial(tf.cast, dtype=tf.float32),
    to_int=partial(tf.cast, dtype=tf.int32),
    search_rows=tf.searchsorted,
    apply_dropout=partial(dropout.apply_dropout, drop_whole_embeddings=True),
)


class TableColumn(tf.__internal__.feature_column.DenseColumn):
    """Maps numeric values, category codes and word codes to the first layer's input.

    With `randomize_zero_weights`, variables that would start at 0, where a ReLU passes no
    gradient, start at random. `get_key` maps a packed feature's name to its key in the features.
    """

    name = "table"
    parse_example_spec: dict[str, Any] = {}  # noqa: RUF012
    _is_v2_column = True

    def __init__(
        self,
        embedding: Embedding,
        randomize_zero_weights: bool = False,
        get_key: Callable[[str], str] = str,
    ) -> None:
        self.embedding = embedding
        self.initial_weights = embedding.initialize_weights()
        self.randomize_zero_weights = randomize_zero_weights
        self._get_key = get_key

    @property
    def parents(self) -> tuple[str, ...]:
        names = ("numeric", "codes", "words") if self.embedding.max_words else ("numeric", "codes")
        return tuple(map(self._get_key, names))

    @property
    def variable_shape(self) -> tf.TensorShape:
        return tf.TensorShape([self.embedding.width])

    def create_state(self, state_manager: Any) -> None:
        for name, value in self.initial_weights.items():
            if value.any():
                initializer = tf.constant_initializer(value.astype(np.float32))
            elif self.randomize_zero_weights:
                initializer = tf.random_normal_initializer(stddev=RANDOM_INITIALIZER_STDDEV)
            else:  # a scalar, because an array of zeros would be copied into the graph
                initializer = tf.constant_initializer(0)
            state_manager.create_variable(
                self, name, value.shape, tf.float32, trainable=True, initializer=initializer
            )

    def transform_feature(self, transformation_cache: Any, state_manager: Any) -> list[tf.Tensor]:
        return [transformation_cache.get(key, state_manager) for key in self.parents]

    @disable_autograph
    def get_dense_tensor(
        self, transformation_cache: Any, state_manager: Any, training: bool | None = None
    ) -> tf.Tensor:
        if training:
            dropout.enable_dropout(self.embedding.hyperparameters.seed)
        weights = {name: state_manager.get_variable(self, name) for name in self.initial_weights}
        return self.embedding.embed_features(
            TENSOR_OPS, weights, *transformation_cache.get(self, state_manager)
        )
