"""Inference with a stored run. These tests also run on the latest Python, without TensorFlow."""

import json
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import STORED, copy_stored_run, get_finding, start_process
from threadpoolctl import ThreadpoolController

import tabular
from tabular import delegation
from tabular.errors import InputError
from tabular.metrics.ranking import RankingAccumulator
from tabular.metrics.threshold import ThresholdRule
from tabular.run.migrations import FORMAT_VERSION, READABLE_VERSIONS
from tabular.util import blas, optional

ROWS_PATH = STORED / "rows.csv"
FRAME = pd.read_csv(ROWS_PATH)
ALL_COMMANDS_SCRIPT = """
import sys, tabular.cli, tabular.commands.serve
run, rows = sys.argv[1:]
for line in (
    f"predict {run} {rows} --output a.parquet --explain 2 --threshold f1",
    f"evaluate {run} {rows} --by colour",
    f"monitor {run} {rows}",
    f"report {run}",
    f"diagnose {run}",
    f"check {rows} --label label",
    f"shard {rows} --output shards",
):
    assert tabular.cli.run_cli(line.split()) == 0, line
tabular.load(run).predict(rows)
assert not [name for name in sys.modules if name.startswith(("tensorflow", "keras", "sklearn"))]
"""


@pytest.fixture
def stored_model(tmp_path):
    return tabular.load(copy_stored_run(tmp_path))


@pytest.mark.parametrize("version", READABLE_VERSIONS)
def test_readable_formats_reproduce_recorded_predictions(version, tmp_path):
    model = tabular.load(copy_stored_run(tmp_path, version))
    expected = json.loads((STORED / f"format-{version}.json").read_text())["yes"]
    assert model.predict(FRAME[:8]).probability_yes.tolist() == pytest.approx(expected, abs=1e-5)
    assert model.predict(FRAME[:8], explain=1, threshold=0.3).reason_1[0] in FRAME


def test_scoring_does_not_import_tensorflow(stored_model):
    process = start_process(
        ALL_COMMANDS_SCRIPT, stored_model.model_dir, ROWS_PATH, command=[sys.executable, "-c"]
    )
    _, stderr = process.communicate(timeout=120)
    assert process.returncode == 0, stderr


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_scan_is_cached_for_all_line_terminators(line_end, tmp_path):
    (tmp_path / "a.csv").write_bytes(FRAME.to_csv(index=False, lineterminator=line_end).encode())
    assert tabular.scan("a.csv", "label", input="cache").rows == len(FRAME)


def test_missing_tensorflow_error_includes_install_command(stored_model, cli, monkeypatch):
    monkeypatch.setattr(optional, "find_spec", lambda name: None)
    monkeypatch.setattr(delegation, "IS_NEEDED", False)  # as on an Intel Mac under Python 3.14
    for name in [name for name in sys.modules if name.startswith("tabular.estimator")]:
        monkeypatch.delitem(sys.modules, name)
    for command in (["train", ROWS_PATH, "--label", "label"], ["export", "run", "--output", "out"]):
        exit_code, result = cli(*command)
        assert exit_code == 2
        assert "python3.14 -m pip install ." in result["error"]
    with pytest.raises(InputError, match="needs TensorFlow"):
        tabular.LossCheckHook()
    assert get_finding(cli("doctor")[1], "gpu")["status"] == "skipped"


@pytest.mark.parametrize(
    ("rule", "positive_count"),
    [("f1", 4), ("accuracy", 2), ("precision>=1", 2), ("Precision >= .7", 4), ("recall>=0.9", 7)],
)
def test_threshold_rule_selects_operating_point(rule, positive_count):
    scores = np.float32([0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2])
    ranking = RankingAccumulator(100)
    ranking.add_scores(scores, np.array([1, 1, 0, 1, 0, 0, 1, 0], bool), np.ones(8))
    assert ThresholdRule.from_expression(rule).select_operating_point(
        ranking.compute_ranked_scores()
    ).threshold == pytest.approx(0.95 - positive_count / 10)


def test_threshold_applies_to_predict_and_evaluate(stored_model, cli):
    default_predictions = stored_model.predict(FRAME)
    strict_predictions = stored_model.predict(FRAME, threshold=0.7)
    assert (strict_predictions.prediction == "yes").equals(
        default_predictions.probability_yes >= 0.7
    )
    assert strict_predictions.probability_yes.equals(default_predictions.probability_yes)
    inverted_predictions = stored_model.predict(FRAME, threshold=0.7, positive="NO")
    assert (inverted_predictions.prediction == "no").equals(
        default_predictions.probability_no >= 0.7
    )

    for positive in ("yes", "no"):
        options = ["--threshold", "recall>=0.9", "--positive", positive]
        result = cli("evaluate", "run", ROWS_PATH, *options)[1]
        evidence = get_finding(result, "threshold")["evidence"]
        is_positive = FRAME.label == positive
        is_predicted_positive = (
            default_predictions[f"probability_{positive}"] >= result["threshold"]
        )
        assert result["positive_class"] == positive
        assert evidence["recall"] >= 0.9
        assert result["metrics"]["recall"] == pytest.approx(
            is_predicted_positive[is_positive].mean()
        )
        assert result["metrics"]["recall"] > 0.7
        predict_result = cli("predict", "run", ROWS_PATH, "--output", "a.csv", *options)[1]
        assert predict_result["threshold"] == result["threshold"]
        assert (pd.read_csv("a.csv").prediction == positive).equals(is_predicted_positive)


def test_curve_thresholds_reproduce_curve_points(stored_model):
    curves = stored_model.evaluate(FRAME).curves["by_class"]["yes"]
    points = list(zip(curves["thresholds"], curves["pr"], curves["roc"][1:], strict=True))
    for threshold, (recall, precision), roc_point in points[::20]:
        metrics = stored_model.evaluate(FRAME, threshold=threshold).metrics
        assert [metrics["recall"], metrics["precision"], metrics["recall"]] == pytest.approx(
            [recall, precision, roc_point[1]], abs=1e-4
        )


@pytest.mark.parametrize(
    ("version", "options", "message"),
    [
        (FORMAT_VERSION, {"threshold": 50}, "a probability from 0 to 1"),
        (FORMAT_VERSION, {"threshold": "precision"}, "not understood"),
        (FORMAT_VERSION, {"positive": "maybe"}, '"no", "yes"'),
        (1, {"threshold": "f1"}, "stores no validation scores"),
    ],
)
def test_invalid_or_unavailable_threshold_is_rejected(version, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        tabular.load(copy_stored_run(tmp_path, version)).predict(FRAME, **options)


def test_unreachable_precision_error_reports_maximum():
    ranking = RankingAccumulator(100)
    ranking.add_scores(np.float32([0.9, 0.5]), np.array([False, True]), np.ones(2))
    with pytest.raises(InputError, match=r"the highest is 0\.5"):
        ThresholdRule.from_expression("precision>=0.9").select_operating_point(
            ranking.compute_ranked_scores()
        )


@pytest.mark.parametrize("positive", ["yes", "no"])
def test_effects_sum_to_log_odds_difference_from_typical_row(stored_model, positive):
    def compute_log_odds(predictions):
        probabilities = predictions[f"probability_{positive}"].to_numpy(float)
        return np.log(probabilities / (1 - probabilities))

    predictions = stored_model.predict(FRAME, explain=99, positive=positive)
    effects = predictions.filter(like="effect_").to_numpy()
    assert list(predictions)[3:5] == ["reason_1", "effect_1"]
    assert sorted(predictions.filter(like="reason_").iloc[0]) == sorted(stored_model.typical_row)
    assert np.all(np.diff(np.abs(effects)) <= 0)
    log_odds_difference = compute_log_odds(predictions) - compute_log_odds(
        stored_model.predict([stored_model.typical_row])
    )
    assert effects.sum(1) == pytest.approx(log_odds_difference, abs=1e-3)
    single_prediction = stored_model.predict(FRAME[5:6], explain=2, positive=positive)
    pd.testing.assert_frame_equal(single_prediction, predictions.iloc[5:6, :7], atol=1e-4)


def test_skipped_row_has_no_reasons_and_result_includes_typical_row(stored_model, cli):
    FRAME[:3].assign(x=["1", "one", "2"]).to_csv("a.csv", index=False)
    options = ["--explain", 1, "--on-bad-row", "skip", "--output", "b.csv"]
    assert cli("predict", "run", "a.csv", *options)[1]["typical"]["row"] == stored_model.typical_row
    assert pd.read_csv("b.csv").reason_1.isna().tolist() == [False, True, False]


def test_unpickled_model_works_without_run_directory(stored_model):
    expected = stored_model.predict(FRAME, threshold="f1")
    pickled = pickle.dumps(stored_model)
    shutil.rmtree(stored_model.model_dir)
    model = pickle.loads(pickled)
    pd.testing.assert_frame_equal(model.predict(FRAME, threshold="f1"), expected)
    assert model.importance == stored_model.result.importance
    assert model.evaluate(FRAME).ok
    assert not stored_model.model_dir.exists()


def test_predict_accepts_arrow_record_batch_stream(stored_model):
    expected = stored_model.predict(FRAME)
    pd.testing.assert_frame_equal(
        stored_model.predict(pa.table(FRAME).to_reader(7)), expected, atol=1e-6
    )
    with pytest.raises(InputError, match="cannot be read as a table"):
        stored_model.predict(pa.chunked_array([[1.0]]))


def test_blas_thread_limit_applies_in_any_thread_and_is_restored():
    def get_thread_counts():
        return {
            library["num_threads"]
            for library in ThreadpoolController().select(user_api="blas").info()
        }

    def get_limited_thread_counts():
        with blas.limit_blas_threads():
            return get_thread_counts()

    original_counts = get_thread_counts()
    with ThreadPoolExecutor(1) as first_pool, ThreadPoolExecutor(1) as second_pool:
        assert min(get_limited_thread_counts()) == 1
        assert min(first_pool.submit(get_limited_thread_counts).result()) == 1
        assert min(second_pool.submit(get_limited_thread_counts).result()) == 1
    assert get_thread_counts() == original_counts
