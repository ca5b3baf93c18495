"""`tabular.input_fn` supplies features by column name."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import make_frame

import tabular

ROW_COUNT = 600
FRAME = make_frame(ROW_COUNT).rename(columns={"x": "Age"})
FRAME = FRAME.assign(
    rank=np.arange(ROW_COUNT) % 3 + 1,
    account=10**9 + np.arange(ROW_COUNT) % 50,
    seen=pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(ROW_COUNT) % 40 * 6, "h"),
    key=[f"k{index}" for index in range(ROW_COUNT)],
)


def read_features(table, **options):
    return next(tabular.input_fn(table, "infer", ROW_COUNT, **options).as_numpy_iterator())


@pytest.mark.parametrize("source", ["text", "cache"])
def test_columns_have_their_original_values(source):
    frame = FRAME.assign(Age=FRAME.Age.mask(FRAME.index < 3), colour=FRAME.colour[1:])
    table = tabular.scan(frame, "label", input=source, numeric="account")
    for features in (read_features(table), read_features(table, data=frame)):
        expected_ages = frame.Age.fillna(frame.Age.median())
        assert features["Age"].tolist() == pytest.approx(expected_ages.tolist(), abs=1e-6)
        assert features["colour"].astype(str).tolist() == frame.colour.fillna("").tolist()
        assert features["account"].tolist() == frame.account.tolist()
        assert pd.to_datetime(features["seen"], unit="s").tolist() == frame.seen.tolist()
        assert features.get("label") is None


def test_unused_names_add_no_tensors():
    table = tabular.scan(FRAME, "label")
    assert set(tabular.input_fn(table, "infer").element_spec) == {"numeric", "codes", "weight"}


def test_script_keeps_its_feature_columns():
    table = tabular.scan(FRAME.assign(Age=FRAME.Age[5:]), "label", eval_fraction=0.3)
    factory = tf.feature_column
    columns = [
        factory.numeric_column("Age"),
        factory.indicator_column(
            factory.categorical_column_with_vocabulary_list("colour", ["red"])
        ),
        factory.indicator_column(factory.categorical_column_with_identity("rank", 4)),
    ]

    def read(mode):
        return tabular.input_fn(table, mode, 64, columns={"rank": tf.int64})

    estimator = tf.estimator.DNNClassifier(
        [8], columns, "run", optimizer=lambda: tf.keras.optimizers.legacy.Adam(0.03)
    )
    assert estimator.train(read, steps=100).evaluate(read)["auc"] > 0.8


def test_declared_columns_are_listed_with_their_dtype():
    table = tabular.scan(FRAME, "label", categorical="account")
    features = dict(read_features(table, columns={"rank": tf.string, "account": tf.int64}))
    assert features["rank"][:3].tolist() == [b"1", b"2", b"3"]
    assert features["account"].tolist() == FRAME.account.tolist()


def test_unavailable_column_raises_with_cause():
    table = tabular.scan(FRAME, "label")
    with pytest.raises(tabular.InputError, match=r'"key" .* identifier'):
        read_features(table)["key"]
    with pytest.raises(tabular.InputError, match='no feature column "label"'):
        read_features(table, columns={"label": None})


def test_column_named_weight_is_not_confused_with_example_weights():
    table = tabular.scan(FRAME.rename(columns={"Age": "weight", "noise": "numeric"}), "label")
    with pytest.raises(tabular.InputError, match="names both a column"):
        read_features(table)["weight"]
    features = read_features(table, columns={"weight": None})
    assert features["weight"].tolist() == pytest.approx(FRAME.Age.tolist())
    assert set(features["tabular/weight"]) == {1}
    layer = tf.keras.layers.DenseFeatures(tabular.feature_columns(table))
    assert np.isfinite(layer(next(iter(tabular.input_fn(table, "infer"))))).all()
