"""Early stopping, time limits, ensembles, and integer-coded, hashed and text features."""

import time
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from helpers import QUICK_OPTIONS, get_finding, make_frame, scan_dataset, write_file

import tabular
from tabular.commands.train import run_train_command
from tabular.config import parse_train_arguments
from tabular.data.scan import vocabulary
from tabular.data.values import hashing
from tabular.estimator import muon
from tabular.estimator.checkpoint_hook import CheckpointHook
from tabular.history import CheckpointRecord
from tabular.model import screening
from tabular.model.embedding import Embedding
from tabular.model.ensemble import Ensemble
from tabular.model.hyperparameters import build_default_hyperparameters, compute_size_defaults
from tabular.model.network import (
    EMBEDDING_PREFIX,
    LOGITS_BIAS_NAME,
    LOGITS_KERNEL_NAME,
    Network,
    get_hidden_variable_name,
)
from tabular.model.packing import pack_ensemble
from tabular.model.scaling import fit_scaling
from tabular.run.directory import Run
from tabular.run.predictor import Predictor
from tabular.schema import Column, Schema
from tabular.training.early_stopping import EarlyStopping
from tabular.training.tracker import TrainingTracker
from tabular.util import deadline

BINARY_LABEL = Column(name="y", kind="categorical", values=("a", "b"))


class FakeClock:
    """Advances 0.25 s on every call, so that a time limit is independent of machine speed."""

    elapsed_seconds = 0

    def read_time(self):
        self.elapsed_seconds += 0.25
        return self.elapsed_seconds


@pytest.fixture
def small_vocabulary(monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_VOCABULARY_SIZE", 5)


def make_numeric_schema(column_count):
    columns = tuple(Column(name=f"x{index}", kind="numeric") for index in range(column_count))
    return Schema(columns=columns, label=BINARY_LABEL)


def make_shop_frame(row_count, seed=0, shop_count=1_500):
    """Return rows whose label depends on `shop`, an integer-coded categorical feature."""
    shop = np.random.default_rng(seed).integers(shop_count, size=row_count)
    shop_effects = np.random.default_rng(9).normal(0, 2, shop_count)
    label = shop_effects[shop] + np.random.default_rng(seed + 1).logistic(size=row_count) > 0
    return make_frame(row_count, seed).assign(shop=shop * 10, price=shop % 700, label=label)


def make_review_frame(row_count, seed=0):
    """Return rows whose label is determined by the last one or two words of `note`."""
    rng = np.random.default_rng(seed)
    frame = make_shop_frame(row_count, seed, shop_count=100)
    is_positive = rng.random(row_count) < 0.5
    filler = ["the", "Tea", "arrived,", "and", "it's", "İyi", "ΟΔΟΣ", "茶很好", "12.5", "so\n"]
    phrases = np.where(
        is_positive,
        rng.choice(["GREAT!", "not bad"], row_count),
        rng.choice(["bad", "not great"], row_count),
    )
    notes = [" ".join([*rng.choice(filler, rng.integers(2, 9)), phrase]) for phrase in phrases]
    zip_codes = [f"{shop:05}" for shop in frame.shop]
    keys = ["K" + zip_code for zip_code in zip_codes]
    return frame.assign(note=notes, zip=zip_codes, key=keys, label=is_positive)


def predict_probabilities(model, data):
    return model.predict(data).iloc[:, -1].to_numpy()


def load_serving_signature(model):
    return tf.saved_model.load(model.export("exported").output).signatures["serving_default"]


def predict_with_signature(signature, frame):
    input_specs = signature.structured_input_signature[1]
    tensors = {
        name: tf.constant(frame[name].to_numpy(), spec.dtype) for name, spec in input_specs.items()
    }
    return signature(**tensors)["probabilities"][:, 1].numpy()


def simulate_stop_step(hyperparameters, compute_loss, validation_row_count=10_000):
    """Return the step at which a run stops if its validation loss is `compute_loss(step)`."""
    records = []
    step = 0
    while True:
        early_stopping = EarlyStopping(hyperparameters, records, 0.7, validation_row_count)
        stop_step = early_stopping.compute_stop_step(step)
        if step >= stop_step:
            return step
        step = min(next(early_stopping.iter_eval_steps(step)), stop_step)
        records.append(CheckpointRecord(step=step, log_loss=compute_loss(step)))


def test_stop_step_depends_on_validation_loss_curve(model):
    overrides = {
        "max_steps": None,
        "eval_every": None,
        "patience": 4,
        "min_relative_improvement": 0.002,
    }
    hyperparameters = Run(model.model_dir).load_state().hyperparameters.model_copy(update=overrides)
    initial_interval = hyperparameters.initial_eval_interval
    assert simulate_stop_step(hyperparameters, lambda step: 0.5) == 5 * initial_interval
    for plateau_step in (1_000, 20_000):
        stop_step = simulate_stop_step(
            hyperparameters, lambda step, end=plateau_step: 0.7 - 0.5 * min(step / end, 1)
        )
        assert plateau_step < stop_step < 2.2 * plateau_step

    # These losses decrease indefinitely, but by less than the minimum improvement.
    assert simulate_stop_step(hyperparameters, lambda step: 1 / step**2) < 1_000
    assert simulate_stop_step(hyperparameters, lambda step: 0.1 / step**0.3, 23) < 1_000
    assert simulate_stop_step(hyperparameters, lambda step: 0.3 / step**0.01) < 10_000

    # The first epoch is always completed.
    long_epoch = {"train_row_count": 900 * hyperparameters.batch_size}
    assert simulate_stop_step(hyperparameters.model_copy(update=long_epoch), lambda _: 0.5) == 900


def test_default_run_stops_early_and_builds_ensemble():
    model = tabular.train(make_frame(600), "label", "run", hidden_units="16")
    assert "had fallen too little" in model.result.training["stop_reason"]
    assert get_finding(model.result, "still_improving")["status"] == "pass"
    members = Predictor(Run("run")).ensemble.members
    assert [member.hyperparameters.hidden_units for member in members] == [(16,)] * 5

    test_frame = make_frame(4_000, seed=1)
    evaluation = model.evaluate(test_frame)
    assert evaluation.metrics["auc"] > 0.85
    assert get_finding(evaluation, "drift")["status"] == "pass"

    expected = predict_probabilities(model, test_frame[:50])
    actual = predict_with_signature(load_serving_signature(model), test_frame[:50])
    assert actual == pytest.approx(expected, abs=1e-5)

    warm_started = tabular.train(test_frame, "label", "warm", warm_start="run", **QUICK_OPTIONS)
    assert warm_started.metrics["auc"] > 0.85


def test_truncated_run_is_reported_and_its_extension_matches_uninterrupted_run():
    frame = make_frame(3_000)
    options = {"hidden_units": "8", "learning_rate": 0.002}
    truncated = tabular.train(frame, "label", "run", max_steps=50, **options)
    assert "--max-steps" in get_finding(truncated.result, "still_improving")["advice"]
    extended = tabular.train(frame, "label", "run", max_steps=75, **options)
    uninterrupted = tabular.train(frame, "label", "other", max_steps=75, **options)
    assert extended.result.step > truncated.result.step
    assert extended.metrics == uninterrupted.metrics


def test_time_limit_yields_calibrated_model_and_can_be_removed(monkeypatch):
    frame = make_frame(3_000)
    options = {"hidden_units": "8", "max_steps": 120, "patience": 0}
    clock = FakeClock()
    monkeypatch.setattr(deadline, "time", SimpleNamespace(monotonic=clock.read_time))
    evaluation_steps = []
    monkeypatch.setattr(
        CheckpointHook,
        "_run_evaluation",
        lambda hook, _: evaluation_steps.append(hook.controller.step),
    )
    with pytest.raises(tabular.InputError, match="longer `time_limit`"):
        tabular.train(frame, "label", "run", time_limit="0.1s", **options)

    clock.elapsed_seconds = 0
    model = tabular.train(frame, "label", "run", time_limit="0.25m", **options)
    assert clock.elapsed_seconds <= 15
    assert evaluation_steps == [0]  # the first call, which the estimator ignores
    assert model.result.training["stop_reason"] == "the time was up"
    assert Run("run").read_checkpoint_records()[-1].scale != 1
    assert "--time-limit" in get_finding(model.result, "still_improving")["advice"]

    repeated = tabular.train(frame, "label", "run", time_limit=15, **options)
    assert repeated.result.training["steps"] == model.result.training["steps"] < 100

    monkeypatch.setattr(deadline, "time", time)
    assert tabular.train(frame, "label", "run", **options).result.training["steps"] == 120
    assert evaluation_steps[-1] == 120
    with pytest.raises(tabular.InputError, match="90s, 10m or 2h"):
        tabular.train(frame, "label", "run", time_limit="soon")


def test_time_limit_is_rechecked_after_first_evaluation(monkeypatch):
    overestimate = property(lambda tracker: 0 if tracker._evaluation_seconds else 1e6)
    monkeypatch.setattr(TrainingTracker, "finalization_seconds", overestimate)
    model = tabular.train(make_frame(), "label", "run", time_limit="1h", max_steps=30)
    assert [record.step for record in Run("run").read_checkpoint_records()] == [10, 25, 30]
    assert model.result.training["stop_reason"] == "all the steps were taken"


def test_time_limit_includes_import_time():
    options = {"data": make_frame(), "label": "label", "model_dir": "run", "time_limit": "1m"}
    with pytest.raises(tabular.InputError, match="longer `time_limit`"):
        run_train_command(*parse_train_arguments(options), time.monotonic() - 61)


@pytest.mark.parametrize("shape", [(40, 12), (12, 40)])
def test_muon_equalizes_singular_values_and_preserves_singular_vectors(shape):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), False)
    gradient = tf.constant(left * np.geomspace(1e-3, 5e-5, 12) @ right, tf.float32)
    update = muon.compute_update_direction(gradient, tf.Variable(tf.zeros(shape))).numpy()
    projection = left.T @ update @ right.T
    singular_values = np.diag(projection)
    assert projection == pytest.approx(np.diag(singular_values), abs=1e-2)
    assert singular_values.min() > 0.4 * projection.max()
    assert (update**2).mean() == pytest.approx(1, abs=1e-3)


def test_default_hyperparameters_vary_smoothly_with_data_shape():
    def compute_defaults(row_count, column_count):
        defaults = compute_size_defaults(make_numeric_schema(column_count), int(row_count))
        names = ("batch_size", "learning_rate", "muon_rate_multiplier")
        return [defaults["hidden_units"][0], *(defaults[name] for name in names)]

    by_row_count = [compute_defaults(count, 20) for count in np.geomspace(500, 1e8, 600)]
    by_column_count = [compute_defaults(50_000, count) for count in range(20, 300)]
    for previous, current in (*pairwise(by_row_count), *pairwise(by_column_count)):
        assert current == pytest.approx(previous, rel=0.12)


def test_nonlinear_features_are_selected_for_embedding():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(4_000, 40))).add_prefix("x")
    logits = 2 * frame.x3 + 2 * frame.x17.abs() + np.sin(3 * frame.x31) - 1.6
    sample = scan_dataset(frame.assign(label=logits + rng.logistic(size=4_000) > 0)).sample
    assert screening.select_nonlinear_features(sample, 2) == (17, 31)


def test_integer_coded_and_hashed_features_match_vocabulary_auc(monkeypatch):
    columns = ["x", "shop", "label"]
    train_frame = make_shop_frame(9_000, seed=0)[columns]
    test_frame = make_shop_frame(9_000, seed=2)[columns]
    options = QUICK_OPTIONS | {
        "max_steps": 90,
        "eval_every": 30,
        "batch_size": 256,
        "split": "random",
        "input": "cache",
    }

    def compute_test_auc(model_directory, **overrides):
        model = tabular.train(train_frame, "label", model_directory, **options, **overrides)
        return model.evaluate(test_frame).metrics["auc"]

    vocabulary_auc = compute_test_auc("declared", categorical="shop")
    integer_coded_auc = compute_test_auc("undeclared")
    monkeypatch.setattr(vocabulary, "MAX_VOCABULARY_SIZE", 5)
    hashed_auc = compute_test_auc("hashed", categorical="shop")
    assert vocabulary_auc > 0.77
    assert integer_coded_auc > vocabulary_auc - 0.02
    assert hashed_auc > vocabulary_auc - 0.02


def test_quantity_is_not_integer_coded_and_repeated_key_is_not_identifier(small_vocabulary):
    frame = make_shop_frame(9_000).assign(serial=[f"s{index}" for index in range(9_000)])
    frame["price"] = np.random.default_rng(5).integers(1_500, size=9_000) + 300 * frame.label
    dataset = scan_dataset(frame.assign(name="shop" + frame.shop.astype(str)))
    coded_indices = screening.detect_integer_coded_features(dataset.sample, 4, 9_000)
    assert [dataset.schema.numeric_slots[index][0] for index in coded_indices] == ["shop"]
    columns = {column.name: column for column in dataset.schema.columns}
    assert columns["serial"].reason == "identifier"
    assert columns["name"].reason is None
    assert columns["name"].bucket_count > 1_500


def test_text_and_hashed_values_encode_identically_in_predict_and_export(
    small_vocabulary, tmp_path
):
    path = write_file(tmp_path / "a.csv", make_review_frame(2_000))
    options = QUICK_OPTIONS | {"max_steps": 200, "eval_every": 200}
    model = tabular.train(path, "label", "run", split="random", **options)
    columns = {column.name: column for column in Run("run").load_schema().columns}
    for name, expected_kind in {"note": "text", "zip": "categorical", "key": "categorical"}.items():
        assert columns[name].kind == expected_kind
        assert columns[name].bucket_count > 0
    assert model.metrics["accuracy"] > 0.95  # requires bigrams
    assert next(iter(model.result.importance)) == "note"

    original = make_review_frame(40, seed=1)
    original.loc[:5, "note"] = ["", "N/A", "...", "great " * 500, " not\u00a0great ", "x" * 5_000]
    original.loc[:1, ["zip", "key"]] = [["NaN", "NaT"], ["99999", ""]]
    expected = predict_probabilities(model, original)
    reformatted = original.assign(
        key=original.key.str.replace("K", "k"),
        zip=original.zip.str.replace(r"^0+(\d+)", r"\1.0", regex=True),
        note=original.note.str.replace("the", "THE"),
    )
    signature = load_serving_signature(model)
    for frame in (original, reformatted):
        assert predict_with_signature(signature, frame) == pytest.approx(expected, abs=1e-5)
        csv_path = write_file(tmp_path / "b.csv", frame)
        assert predict_probabilities(model, csv_path) == pytest.approx(expected, abs=1e-6)
    assert predict_probabilities(model, original[3:4]) == pytest.approx(expected[3:4], abs=1e-6)


def test_text_and_categorical_options_override_inferred_kind():
    tags = [f"tag {index % 7}" for index in range(300)]
    frame = make_review_frame(300).assign(tag=tags)[["note", "tag", "label"]]
    columns = scan_dataset(frame, text="tag", categorical="note").schema.columns
    assert [column.kind for column in columns] == ["categorical", "text"]
    assert tabular.check(frame[["note", "label"]], "label").ok


@pytest.mark.parametrize("embedded_indices", [(0, 1, 2, 3), (1, 3)])
def test_ensemble_and_packed_network_compute_weighted_mean_of_member_logits(embedded_indices):
    frame = make_review_frame(400)
    frame = frame.assign(x=frame.x.mask(frame.x > 1), noise=frame.noise.mask(frame.x < -1))
    data = tabular.scan(frame, "label")
    architecture = {
        "embedded_indices": embedded_indices,
        "integer_code_buckets": {2: 31},
        "category_scales": (),
        "gate_l1": 0.1,
        "hidden_units": (6, 5),
    }
    hyperparameters = build_default_hyperparameters(data).model_copy(update=architecture)
    scaling = fit_scaling(data, hyperparameters)
    embedding = Embedding(data.schema, scaling, hyperparameters)
    shapes = {
        EMBEDDING_PREFIX + name: value.shape
        for name, value in embedding.initialize_weights().items()
    }
    shapes |= {LOGITS_KERNEL_NAME: (5, 1), LOGITS_BIAS_NAME: (1,)}
    for layer_index, kernel_shape in enumerate(pairwise([embedding.width, 6, 5])):
        shapes[get_hidden_variable_name(layer_index, "kernel")] = kernel_shape
        shapes[get_hidden_variable_name(layer_index, "bias")] = kernel_shape[1:]
    rng = np.random.default_rng(0)

    def make_random_network():
        weights = {name: rng.normal(0, 0.3, shape).astype("f") for name, shape in shapes.items()}
        return Network(data.schema, scaling, hyperparameters, weights)

    members = [make_random_network() for _ in range(3)]
    averaging_weights = [1, 2, 0.5]
    member_logits = [member.compute_logits(data.sample) for member in members]
    expected = np.average(member_logits, axis=0, weights=averaging_weights)
    ensemble = Ensemble(members, averaging_weights)
    assert ensemble.compute_logits(data.sample) == pytest.approx(expected, abs=1e-4)
    assert pack_ensemble(ensemble).compute_logits(data.sample) == pytest.approx(expected, abs=1e-4)


def test_only_low_cardinality_features_get_nonzero_initial_value_embeddings():
    indices = np.arange(20_000)
    frame = pd.DataFrame({"suit": indices % 4, "age": indices * 7 % 90, "label": indices % 3})
    data = tabular.scan(frame.sample(frac=1, random_state=0), "label", split="random")
    hyperparameters = build_default_hyperparameters(data)
    embedding = Embedding(data.schema, fit_scaling(data, hyperparameters), hyperparameters)
    value_embeddings = embedding.initialize_weights()["exact"]
    assert np.flatnonzero(value_embeddings.any(1)).tolist() == [0, 1, 2, 3]


def test_canned_estimator_learns_without_numeric_features():
    data = tabular.scan(make_review_frame(600)[["colour", "note", "label"]], "label")
    classifier = tf.estimator.DNNClassifier(
        [16], tabular.feature_columns(data), "estimator", optimizer="Adam"
    )
    classifier.train(lambda mode: tabular.input_fn(data, mode, 64), steps=300)
    assert classifier.evaluate(lambda mode: tabular.input_fn(data, mode))["accuracy"] > 0.9


def test_composed_and_decomposed_accents_hash_identically():
    notes = ["un caf\u00e9 \u017cywy", "un cafe\u0301 z\u0307ywy", "un cafe zywy"]
    frame = pd.DataFrame({"note": notes * 9, "label": [0, 1, 1] * 9})
    composed, decomposed, unaccented = scan_dataset(frame, text="note").sample.words[:3].tolist()
    assert composed == decomposed
    assert decomposed != unaccented


def test_ascii_word_hashes_are_unaffected_by_non_ascii_cells():
    def hash_cells(cells):
        return hashing.hash_words(pa.array(cells).dictionary_encode(), 8, pa.array([""]))

    ascii_cells = [f"It's a{chr(code)}b_9" for code in range(128)]
    assert np.array_equal(hash_cells(ascii_cells), hash_cells([*ascii_cells, "é"])[:-1])


def test_very_wide_table_gets_minimum_hidden_units():
    assert compute_size_defaults(make_numeric_schema(20_000), 3_000)["hidden_units"] == (32, 32)
