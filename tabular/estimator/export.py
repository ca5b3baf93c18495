"""Export a SavedModel that takes raw columns and does not depend on this package."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tabular.data.values import categories, dates, hashing, numbers
from tabular.estimator import disable_autograph, suppress_tensorflow_logs
from tabular.estimator.input_fn import PREDICT
from tabular.estimator.session import build_run_config, build_session_config
from tabular.estimator.train import build_classifier
from tabular.estimator.weights import LoadWeightsHook
from tabular.metrics.threshold import predict_class_indices
from tabular.model.packing import pack_ensemble
from tabular.model.signature import SIGNATURE_NAME, build_input_names
from tabular.run.predictor import Predictor
from tabular.schema import MISSING_CODE, UNSEEN_CODE, Column, Schema

v1 = tf.compat.v1


def _get_input_dtype(column: Column) -> tf.DType:
    if column.kind in ("categorical", "text"):
        return tf.string
    return tf.float64 if column.offset or column.kind == "date" else tf.float32


def _look_up_codes(cells: tf.Tensor, code_table: dict[str, int]) -> tf.Tensor:
    """Return the code of each of `cells`, or UNSEEN_CODE if it is not in `code_table`."""
    initializer = tf.lookup.KeyValueTensorInitializer(list(code_table), list(code_table.values()))
    return v1.lookup.StaticHashTable(initializer, UNSEEN_CODE).lookup(cells)


def _is_missing(cells: tf.Tensor, null_tokens: set[str]) -> tf.Tensor:
    codes = _look_up_codes(cells, dict.fromkeys(sorted(null_tokens), MISSING_CODE))
    return tf.equal(codes, MISSING_CODE)


def _apply_regex_rules(text: tf.Tensor, rules: Iterable[tuple[str, str]]) -> tf.Tensor:
    for pattern, replacement in rules:
        text = tf.strings.regex_replace(text, pattern, replacement)
    return text


def _normalize_whitespace(cells: tf.Tensor) -> tf.Tensor:
    return tf.strings.strip(tf.strings.regex_replace(cells, categories.WHITESPACE_PATTERN, " "))


def _hash_to_codes(text: tf.Tensor, column: Column) -> tf.Tensor:
    key = np.frombuffer(hashing.SIPHASH_KEY.encode(), "<i8").tolist()
    buckets = tf.strings.to_hash_bucket_strong(text, column.bucket_count, key)
    return column.first_bucket_code + tf.cast(buckets, tf.int32)


def _encode_numbers(values: tf.Tensor, column: Column, sentinels: np.ndarray) -> tf.Tensor:
    """Replace `sentinels` in `values` with NaN, and subtract the column's offset."""
    for sentinel in sentinels:
        values = tf.where(tf.equal(values, sentinel), tf.constant(np.nan, values.dtype), values)
    return values - column.offset if column.offset else values


def _encode_categories(cells: tf.Tensor, column: Column, null_tokens: set[str]) -> tf.Tensor:
    cells = _normalize_whitespace(cells)
    code_table = categories.build_code_table(column, null_tokens)
    if not column.bucket_count:
        return _look_up_codes(cells, code_table)
    # A hashed value must have the case and the integer format that it had in training.
    normalized = getattr(tf.strings, column.case)(cells) if column.case else cells
    normalized = _apply_regex_rules(normalized, hashing.build_integer_format_rules(column))
    codes = _look_up_codes(normalized, code_table)
    codes = tf.where(tf.equal(codes, UNSEEN_CODE), _hash_to_codes(normalized, column), codes)
    return tf.where(_is_missing(cells, null_tokens), MISSING_CODE, codes)


def _encode_words(cells: tf.Tensor, column: Column, null_tokens: set[str]) -> tf.Tensor:
    """Tokenize and hash `cells`, to codes of shape [row, column.max_words]."""
    cells = _normalize_whitespace(cells)
    text = tf.where(_is_missing(cells, null_tokens), "", cells)
    max_length = column.max_words * hashing.CHARACTERS_PER_WORD
    text = tf.strings.substr(text, 0, max_length, unit="UTF8_CHAR")
    text = _apply_regex_rules(tf.strings.lower(text, "utf-8"), hashing.UNICODE_TOKENIZER_RULES)
    words = tf.strings.split(text)
    codes = words.with_flat_values(_hash_to_codes(words.flat_values, column))
    return codes.to_tensor(hashing.WORD_PADDING, shape=[None, column.max_words])


def _encode_features(schema: Schema, inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Convert `inputs`, a raw tensor for each column name, to the estimator's features."""

    def stack_columns(columns: list[tf.Tensor], dtype: tf.DType) -> tf.Tensor:
        if not columns:
            row_count = tf.shape(next(iter(inputs.values())))[0]
            return tf.zeros([row_count, 0], dtype)
        return tf.stack([tf.cast(column, dtype) for column in columns], axis=1)

    na_values = numbers.parse_numbers(pa.array(schema.na, pa.string()), ".")
    sentinels = na_values[np.isfinite(na_values)]
    values = [
        _encode_numbers(inputs[column.name], column, sentinels)
        for column in schema.select_columns("numeric")
    ]
    for column in schema.select_columns("date"):
        values += dates.compute_date_parts(inputs[column.name], column.offset)
    null_tokens = categories.build_null_tokens(schema.na, schema.not_na)
    codes = [
        _encode_categories(inputs[column.name], column, null_tokens)
        for column in schema.select_columns("categorical")
    ]
    features = {
        "numeric": stack_columns(values, tf.float32),
        "codes": stack_columns(codes, tf.int32),
    }
    words = [
        _encode_words(inputs[column.name], column, null_tokens)
        for column in schema.tokenized_columns
    ]
    if words:
        features["words"] = tf.concat(words, 1)
    return features


def _describe_preparation(column: Column) -> str | None:
    """Return what a client must do to the values of `column` before it sends them."""
    if column.kind == "date":
        return "Convert to seconds since 1970-01-01; a time without a zone counts as UTC."
    if column.unit == "duration":
        return "Convert to seconds."
    if column.kind == "text":
        return "Normalise to Unicode form NFC."
    return None


def _describe_signature(predictor: Predictor, input_names: dict[str, str]) -> dict[str, Any]:
    schema = predictor.schema
    return {
        "signature": SIGNATURE_NAME,
        "label": schema.label.name,
        "classes": schema.classes,
        "threshold": predictor.threshold,
        "positive_class": predictor.positive_label,
        "inputs": [
            {
                "name": input_names[column.name],
                "column": column.name,
                "kind": column.kind,
                "dtype": _get_input_dtype(column).name,
                "missing": "" if _get_input_dtype(column) == tf.string else "NaN",
                "prepare": _describe_preparation(column),
            }
            for column in schema.features
        ],
        "outputs": {
            "probabilities": "float32 [rows, classes], calibrated, in the order of `classes`",
            "prediction": "string [rows]",
        },
    }


@disable_autograph
def write_saved_model(output_directory: Path, predictor: Predictor) -> dict[str, Any]:
    """Write the ensemble as one packed DNNClassifier, and return its signature's description."""
    network = pack_ensemble(predictor.ensemble)
    schema = predictor.schema
    input_names = build_input_names(schema)
    with (
        suppress_tensorflow_logs(),
        tf.Graph().as_default(),
        v1.Session(config=build_session_config()) as session,
    ):
        config = build_run_config(Path(), network.hyperparameters.seed)
        classifier = build_classifier(schema, network.scaling, network.hyperparameters, config)
        inputs = {
            column.name: v1.placeholder(_get_input_dtype(column), [None])
            for column in schema.features
        }
        features = _encode_features(schema, inputs)
        spec = classifier.model_fn(features, None, PREDICT, classifier.config)
        probabilities = spec.predictions["probabilities"]
        class_indices = predict_class_indices(
            probabilities, predictor.positive_index, predictor.threshold, tf
        )
        load_hook = LoadWeightsHook(lambda: network.weights)
        load_hook.begin()
        load_hook.after_create_session(session)
        v1.saved_model.simple_save(
            session,
            str(output_directory),
            inputs={input_names[name]: tensor for name, tensor in inputs.items()},
            outputs={
                "probabilities": probabilities,
                "prediction": tf.gather(tf.constant(schema.classes), class_indices),
            },
            legacy_init_op=v1.tables_initializer(),
        )
    return _describe_signature(predictor, input_names)
