"""Features by column name, computed from the packed matrices only when a script asks for one."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf

from tabular.data.store.training_data import TrainingData
from tabular.data.values.dates import SECONDS_PER_DAY
from tabular.errors import InputError, quote_text
from tabular.estimator import disable_autograph
from tabular.messages import Option
from tabular.schema import Column, Schema

PACKED_PREFIX = "tabular/"
OTHER_VALUE = "(other)"


def get_packed_key(schema: Schema, name: str) -> str:
    """Return the key of the packed feature `name`, which is prefixed if a column has that name."""
    is_taken = any(column.name == name for column in schema.features)
    return PACKED_PREFIX + name if is_taken else name


class _ColumnExtractor:
    """Decodes single columns of `table` from the packed features."""

    def __init__(self, table: TrainingData) -> None:
        self.table = table
        self.schema = table.schema
        self.columns = {column.name: column for column in table.schema.columns}

    def extract_column(self, features: Mapping[str, Any], name: str) -> tf.Tensor:
        """Return the values of the column `name`, of shape [batch_size]."""
        if name == self.schema.weight:
            return tf.convert_to_tensor(features[get_packed_key(self.schema, "weight")])
        column = self.columns[name]
        if column.reason or column.kind == "text":
            raise InputError(
                f"The column {quote_text(name)} is not available by name, because tabular.scan "
                f"treats it as {column.reason or 'free text'}.",
                t"Pass {Option('categorical', name)} or {Option('numeric', name)} to tabular.scan.",
                column=name,
            )
        field, feature_slice = self.schema.feature_slices[name]
        values = features[get_packed_key(self.schema, field)][:, feature_slice.start]
        if column.kind == "categorical":
            return _decode_categories(values, column)
        return self._decode_numbers(values, column, feature_slice.start)

    def _decode_numbers(self, values: tf.Tensor, column: Column, index: int) -> tf.Tensor:
        # One NaN would turn a stock Estimator's weights to NaN without any error.
        sample = self.table.sample.numeric[:, index]
        finite = sample[np.isfinite(sample)]
        median = np.quantile(finite, 0.5, method="lower") if finite.size else np.float32(0)
        values = tf.where(tf.math.is_finite(values), values, median)
        if column.kind == "date":
            return tf.cast(values, tf.float64) * SECONDS_PER_DAY + column.offset
        return tf.cast(values, tf.float64) + column.offset if column.offset else values


def _decode_categories(codes: tf.Tensor, column: Column) -> tf.Tensor:
    """Return the category names. A hashed value gets its bucket's name, to keep it distinct."""
    vocabulary = tf.constant([OTHER_VALUE, "", *column.values])
    bucket_names = tf.strings.join([OTHER_VALUE, tf.strings.as_string(codes)])
    known_names = tf.gather(vocabulary, tf.minimum(codes, column.first_bucket_code - 1))
    return tf.where(codes < column.first_bucket_code, known_names, bucket_names)


class _LazyFeatures(dict[str, Any]):
    """A features dict that computes a column when it is looked up.

    tf.data rebuilds a dict from its type and items, so each table needs a subclass of its own.
    """

    extractor: ClassVar[_ColumnExtractor]

    def __contains__(self, name: object) -> bool:
        extractor = self.extractor
        is_column = name in extractor.columns or name == extractor.schema.weight
        return is_column or super().__contains__(name)

    def __missing__(self, name: str) -> Any:
        if super().__contains__(PACKED_PREFIX + str(name)):
            raise InputError(
                f"{quote_text(name)} names both a column and one of tabular's features.",
                f'For the column, pass columns={{"{name}": None}} to tabular.input_fn.',
                f'For the feature, use the key "{PACKED_PREFIX}{name}".',
                column=name,
            )
        values = self.extractor.extract_column(self, name)
        is_numpy = isinstance(next(iter(self.values()), None), np.ndarray)
        return values.numpy() if is_numpy else values

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default

    def pop(self, name: str, *default: Any) -> Any:
        is_lazy = name in self and not super().__contains__(name)
        return self[name] if is_lazy else super().pop(name, *default)

    def copy(self) -> Self:
        return type(self)(self)


def _convert_values(values: tf.Tensor, dtype: Any) -> tf.Tensor:
    dtype = tf.as_dtype(dtype or values.dtype)
    if values.dtype == tf.string and dtype != tf.string:
        values = tf.strings.to_number(tf.strings.regex_replace(values, "^$", "-1"), tf.float64)
    if dtype == tf.string and values.dtype != tf.string:
        return tf.strings.as_string(values, precision=15, shortest=True)
    return tf.cast(values, dtype)


def make_feature_mapper(table: TrainingData, dtypes: Mapping[str, Any]) -> Callable[..., Any]:
    """Return a `Dataset.map` function that makes the columns of `table` available by name.

    The columns in `dtypes` become real entries, of their dtype (None keeps the default).
    """
    extractor = _ColumnExtractor(table)
    features_type = type("Features", (_LazyFeatures,), {"extractor": extractor})
    for name in dtypes:
        if name not in features_type():
            raise InputError(f"columns: the table has no feature column {quote_text(name)}.")

    @disable_autograph
    def add_names(packed: dict[str, tf.Tensor], *label: tf.Tensor) -> Any:
        features = features_type(
            {get_packed_key(table.schema, name): values for name, values in packed.items()}
        )
        for name, dtype in dtypes.items():
            features[name] = _convert_values(extractor.extract_column(features, name), dtype)
        return (features, *label) if label else features

    return add_names
