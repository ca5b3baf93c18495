"""tf.estimator on current TensorFlow. Each script has its own process, whose `tf` it may change."""

import sys

import pytest
from helpers import QUICK_OPTIONS, SAMPLE, start_process

KERAS_3_CALLER = f"""
import numpy as np, tensorflow as tf, tabular

def fit_keras_model():
    import keras
    from tensorflow.keras import layers

    assert keras.__version__.startswith("3.")
    assert tf.keras.Model is keras.Model and layers.Dense is keras.layers.Dense
    assert tf.optimizers.Adam is keras.optimizers.Adam and not hasattr(tf, "estimator")
    x = np.linspace(-1, 1, 64)[:, None]
    model = tf.keras.Sequential([tf.keras.Input([1]), layers.Dense(1)])
    model.compile(tf.keras.optimizers.SGD(0.3), "mse")
    model.fit(x, 2 * x, epochs=25, verbose=0)
    model.save("model.keras")
    assert abs(keras.saving.load_model("model.keras")(x[-1:]).numpy().item() - 2) < 0.01

from tabular import *
fit_keras_model()
train({str(SAMPLE)!r}, "churned", "run", **{QUICK_OPTIONS}).export("exported")
fit_keras_model()
"""
V2_SCRIPT = """
import tabular.compat
import numpy as np, keras, tensorflow as tf
from tensorflow.estimator import DNNLinearCombinedClassifier
from tensorflow.keras.optimizers.legacy import Adam

assert keras.__version__.startswith("3.")
x = np.linspace(-1, 1, 200, dtype="float32")
read = lambda: tf.data.Dataset.from_tensors(({"x": x}, (x > 0).astype(int)))
columns = [tf.feature_column.numeric_column("x")]
receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(
    tf.feature_column.make_parse_example_spec(columns)
)
estimator = DNNLinearCombinedClassifier(
    "run", columns, dnn_feature_columns=columns, dnn_hidden_units=[8],
    dnn_optimizer=lambda: Adam(0.05),
    config=tf.estimator.RunConfig(train_distribute=tf.distribute.OneDeviceStrategy("/cpu:0")),
)
stop = tf.estimator.experimental.stop_if_no_decrease_hook(
    estimator, "loss", 1000, run_every_secs=None, run_every_steps=50
)
metrics, exports = tf.estimator.train_and_evaluate(
    estimator,
    tf.estimator.TrainSpec(lambda: read().repeat(), 100, [stop]),
    tf.estimator.EvalSpec(read, exporters=tf.estimator.FinalExporter("final", receiver)),
)
assert metrics["accuracy"] > 0.9
assert "predict" in tf.saved_model.load(exports[0].decode()).signatures

model = tf.keras.Sequential([tf.keras.Input([], name="x"), tf.keras.layers.Reshape([1]),
                             tf.keras.layers.Dense(1, "sigmoid")])
model.compile(Adam(0.1), "binary_crossentropy")
converted = tf.keras.estimator.model_to_estimator(model, model_dir="converted")
assert converted.train(lambda: read().repeat(100)).evaluate(read)["loss"] < 0.3
"""
V1_SCRIPT = """
import tensorflow.compat.v1 as tf
import tabular.compat
import numpy as np, pandas as pd

def model_fn(features, labels, mode):
    inputs = tf.feature_column.input_layer(features, [tf.feature_column.numeric_column("x")])
    logits = tf.layers.dense(inputs, 2)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    step = tf.train.AdamOptimizer(0.1).minimize(loss, tf.train.get_global_step())
    accuracy = tf.metrics.accuracy(labels, tf.argmax(logits, 1))
    return tf.estimator.EstimatorSpec(mode, None, loss, step, {"accuracy": accuracy})

frame = pd.DataFrame({"x": np.linspace(-1, 1, 200)})
read = tf.estimator.inputs.pandas_input_fn(frame, (frame.x > 0).astype(int), 50, 30, True)
columns = [tf.feature_column.numeric_column("x")]
for estimator in tf.estimator.Estimator(model_fn), tf.estimator.DNNClassifier([8], columns):
    assert estimator.train(read).evaluate(read)["accuracy"] > 0.9
"""


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(KERAS_3_CALLER, id="keras 3"),
        pytest.param(V2_SCRIPT, id="v2 estimators"),
        pytest.param(V1_SCRIPT, id="v1 estimators"),
    ],
)
def test_script_runs_beside_adapter(script):
    process = start_process(script, command=[sys.executable, "-c"])
    _, stderr = process.communicate(timeout=180)
    assert process.returncode == 0, stderr[-3000:]
