"""NumPy, the Estimator and the SavedModel agree, and attributions match the true effects."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK_OPTIONS, STORED, copy_stored_run

import tabular
from tabular.config import ReadOptions
from tabular.data.files import reader
from tabular.data.scan import vocabulary
from tabular.data.values.decode import ReadPlan
from tabular.data.values.stream import map_blocks_with_progress
from tabular.estimator import input_fn, suppress_tensorflow_logs, tf
from tabular.estimator.session import build_run_config
from tabular.estimator.train import build_classifier
from tabular.estimator.weights import LoadWeightsHook
from tabular.model import hyperparameters, screening
from tabular.model.packing import pack_ensemble
from tabular.run.directory import Run
from tabular.run.predictor import Predictor


def make_mixed_type_frame(row_count, class_count, seed):
    """Return a frame with at least one column of every supported kind."""
    rng = np.random.default_rng(seed)
    words = ["good", "bad", "tea", "was", "very", "late", "and", "so", "the", "box"]
    start_time = pd.Timestamp("2024")
    frame = pd.DataFrame(
        {
            "number": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
            "noise": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
            "large": 2e9 + rng.integers(50, size=row_count),
            "flag": rng.integers(2, size=row_count),
            "code": rng.integers(40, size=row_count) * 7,
            "wait": pd.to_timedelta(rng.integers(9_999, size=row_count), "s"),
            "when": start_time + pd.to_timedelta(rng.integers(9_999, size=row_count), "h"),
            "colour": rng.choice(["red", "green", "blue", ""], row_count),
            "shop": [f"s{index}" for index in rng.integers(150, size=row_count)],
            "note": [" ".join(rng.choice(words, 8)) for _ in range(row_count)],
        }
    )
    score = frame.number.fillna(1) + (frame.colour == "red") + frame.note.str.count("good")
    labels = pd.qcut(score + rng.normal(size=row_count), class_count, labels=False)
    return frame.assign(label=labels)


def predict_with_estimator(model, frame):
    predictor = Predictor(Run(model.model_dir))
    network = pack_ensemble(predictor.ensemble)
    schema = model.schema
    plan = ReadPlan(schema, ReadOptions(), has_labels=False)
    sources = reader.open_sources_for_schema(schema, frame, plan.options)

    def encode_block(block):
        return predictor.encoder.encode_rows(block.rows, has_labels=False)

    batches = list(map_blocks_with_progress("", sources, plan, encode_block))

    def make_input(mode):
        return input_fn.pop_label(input_fn.make_dataset(lambda: iter(batches), schema), mode)

    with suppress_tensorflow_logs():
        config = build_run_config(Path("estimator"), 0)
        classifier = build_classifier(schema, network.scaling, network.hyperparameters, config)
        outputs = classifier.predict(make_input, hooks=[LoadWeightsHook(lambda: network.weights)])
        return np.array([output["probabilities"] for output in outputs])


def predict_with_saved_model(model, frame, **options):
    export_directory = Path(model.export("exported", **options).output)
    inputs = {}
    for spec in json.loads((export_directory / "signature.json").read_text())["inputs"]:
        values = frame[spec["column"]]
        if spec["kind"] == "date":
            values = pd.to_datetime(values) - pd.Timestamp(0)
        if values.dtype.kind == "m":
            values = values.dt.total_seconds()
        inputs[spec["name"]] = tf.constant(values.tolist(), spec["dtype"])
    return tf.saved_model.load(str(export_directory)).signatures["serving_default"](**inputs)


def assert_backends_agree(model, frame, **options):
    expected = model.predict(frame, **options)
    probabilities = expected.iloc[:, 1:].to_numpy()
    assert probabilities.std(0).max() > 0.05
    assert np.abs(predict_with_estimator(model, frame) - probabilities).max() < 1e-5
    outputs = predict_with_saved_model(model, frame, **options)
    assert np.abs(outputs["probabilities"] - probabilities).max() < 1e-5
    expected_labels = list(map(str, expected.prediction))
    assert outputs["prediction"].numpy().astype(str).tolist() == expected_labels


def compute_log_odds(predictions, class_indices):
    """Return the log-odds of each row's class. One row of `predictions` is broadcast."""
    probabilities = predictions.filter(like="probability_").to_numpy(float)
    selected = np.take_along_axis(probabilities, class_indices[:, None], axis=1)[:, 0]
    return np.log(selected / (1 - selected))


@pytest.mark.parametrize("class_count", [2, 4])
def test_backends_and_attributions_agree_for_all_column_kinds(class_count, monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_VOCABULARY_SIZE", 60)
    monkeypatch.setattr(screening, "detect_integer_coded_features", lambda *_: {4: 311})
    monkeypatch.setitem(
        hyperparameters.DEFAULTS_BY_CELL_COUNT,
        "max_embedded_count",
        (5,) * len(hyperparameters.CELL_COUNT_GRID),
    )
    train_frame = make_mixed_type_frame(1_000, class_count, seed=0)
    model = tabular.train(train_frame, "label", "run", split="random", **QUICK_OPTIONS)
    features = {column.name: column for column in model.schema.features}
    assert len(features) == 10
    for name, expected_kind in {"note": "text", "shop": "categorical"}.items():
        assert features[name].kind == expected_kind
        assert features[name].bucket_count > 0

    test_frame = make_mixed_type_frame(60, class_count, seed=1)
    options = {"threshold": "recall>=0.95"} if class_count == 2 else {}
    assert_backends_agree(model, test_frame, **options)

    # The effects sum to the difference in log-odds from the typical row.
    predictions = model.predict(test_frame, explain=10)
    class_indices = predictions.prediction.to_numpy() if class_count > 2 else np.ones(60, int)
    baseline_log_odds = compute_log_odds(model.predict([model.typical_row]), class_indices)
    expected_sums = compute_log_odds(predictions, class_indices) - baseline_log_odds
    effect_sums = predictions.filter(like="effect_").sum(axis=1).tolist()
    assert effect_sums == pytest.approx(expected_sums, abs=2e-3)

    # If only one column differs from the typical row, the whole effect is attributed to it.
    for name in features:
        rows = [model.typical_row | {name: value} for value in test_frame[name][:9]]
        explanations = model.predict(rows, explain=2)
        assert set(explanations.reason_1[explanations.effect_1.abs() > 1e-5]) == {name}
        assert explanations.effect_2.abs().max() < 1e-5


def test_backends_agree_for_stored_run_of_format_1(tmp_path):
    frame = pd.read_csv(STORED / "rows.csv").fillna({"colour": ""})
    assert_backends_agree(tabular.load(copy_stored_run(tmp_path, 1)), frame)


def test_attributions_match_true_effects():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(-2, 2, (12_000, 3)), columns=["linear", "quadratic", "noise"])
    frame["colour"] = rng.choice(["red", "green"], len(frame), p=[0.3, 0.7])
    true_effects = pd.DataFrame(
        {
            "linear": 1.5 * frame.linear,
            "quadratic": frame.quadratic**2,
            "colour": -2 * (frame.colour == "red"),
            "noise": 0,
        }
    )
    frame["label"] = true_effects.sum(axis=1) + rng.logistic(size=len(frame)) > 1
    model = tabular.train(
        frame, "label", "run", max_steps=200, eval_every=200, hidden_units="32,32"
    )
    explanations = model.predict(frame[:500], explain=4)
    reasons = explanations.filter(like="reason_").to_numpy()
    effects = explanations.filter(like="effect_").to_numpy()
    expected = true_effects[:500]
    for name in expected:
        assert np.abs(effects[reasons == name] - expected[name]).mean() < 0.25, name
    assert np.mean(reasons[:, 0] == expected.abs().idxmax(axis=1)) > 0.85
