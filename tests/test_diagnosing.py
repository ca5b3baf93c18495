"""Diagnosis of external logs and model directories, and run checks on synthetic histories."""

from pathlib import Path

import numpy as np
import pytest
from helpers import get_finding, make_frame, write_file

import tabular
import tabular.compat
from tabular.estimator import suppress_tensorflow_logs, tf
from tabular.history import CheckpointRecord
from tabular.scores import Scores
from tabular.validation import loss

INFO_PREFIX = "INFO:tensorflow:"
ABSL_PREFIX = "I0102 10:00:00.123456 1400 basic_session_run_hooks.py:262] "
BASELINE_METRICS = {"accuracy": 0.5, "auc": 0.5, "average_loss": 5.2, "prediction/mean": 0.999}
GOOD_METRICS = {"accuracy": 0.8, "auc": 0.88, "average_loss": 0.42}
PERFECT_METRICS = {"accuracy": 1.0, "auc": 1.0, "average_loss": 0.001}
DECREASING_LOSSES = [0.69, 0.4, 0.2, 0.1, 0.03, 0.01, 0.004, 0.002]
COLLAPSED_LOSSES = [0.69, 0, 0, 0, 0]
OVERFIT_FIELDS = {"train_loss": 0.02, "log_loss": 0.6, "uncalibrated_log_loss": 0.9}
SORTED_LABELS = np.arange(5_000) // 2_500
ALTERNATING_LABELS = np.arange(5_000) % 2


def format_console_log(losses, evaluation=None, prefix=INFO_PREFIX, batch_size=1):
    """Return an Estimator's console log, in which each loss is a sum over `batch_size` rows."""
    lines = [
        f"loss = {mean_loss * batch_size}, step = {100 * index} (0.2 sec)"
        for index, mean_loss in enumerate(losses)
    ]
    if evaluation:
        metrics = {"accuracy_baseline": 0.5, "label/mean": 0.5, **evaluation}
        metrics["loss"] = metrics["average_loss"] * batch_size
        pairs = ", ".join(f"{name} = {value}" for name, value in metrics.items())
        lines.append(f"Saving dict for global step 700: {pairs}")
    return "".join(f"{prefix}{line}\n" for line in lines)


def train_linear_classifier(model_directory, labels, hooks=(), nan_index=None, learning_rate=20.0):
    """Train a canned Estimator on `labels` in order, and return its final global step."""
    x = (labels * 2.0 - 1 + np.random.default_rng(0).normal(0, 0.1, len(labels))).astype("float32")
    if nan_index is not None:
        x[nan_index] = np.nan

    def make_dataset():
        return tf.data.Dataset.from_tensor_slices(({"x": x}, labels)).batch(50)

    with suppress_tensorflow_logs():
        estimator = tf.estimator.LinearClassifier(
            [tf.feature_column.numeric_column("x")],
            optimizer=lambda: tf.keras.optimizers.legacy.SGD(learning_rate),
            config=tf.estimator.RunConfig(model_directory, save_summary_steps=10),
        )
        return estimator.train(make_dataset, hooks=hooks).get_variable_value("global_step")


@pytest.mark.parametrize(("prefix", "batch_size"), [(INFO_PREFIX, 200), (ABSL_PREFIX, 1)])
@pytest.mark.parametrize(
    ("losses", "evaluation", "expected_failure", "expected_cause"),
    [
        ([0.69, 0, 0, 0, 3.0, 0.01, 0.001], BASELINE_METRICS, "loss_collapse", "label_order"),
        ([1e-8, 1e-7, 5e-7, 2e-6, 6e-6, 1e-5], None, "loss_collapse", "label_order"),
        ([0.69, 0.6, 2, 9, 40, 300], None, "loss_diverged", "learning_rate"),
        ([0.69, 0.6, float("nan")], None, "loss_not_finite", "extreme_values"),
        (
            [0.69] * 6,
            BASELINE_METRICS | {"average_loss": 0.7},
            "no_better_than_baseline",
            "no_signal",
        ),
        (DECREASING_LOSSES, GOOD_METRICS | {"average_loss": 0.9}, None, "overfitting"),
        (DECREASING_LOSSES, PERFECT_METRICS, None, "label_leakage"),
        ([0.69, 0.5, 0.45, 0.41, 0.43], GOOD_METRICS, None, None),
    ],
)
def test_console_log_yields_expected_failure_and_cause(
    losses, evaluation, expected_failure, expected_cause, prefix, batch_size, tmp_path
):
    log_text = format_console_log(losses, evaluation, prefix, batch_size)
    result = tabular.diagnose(write_file(tmp_path / "a.log", log_text))
    failure_codes = (finding.code for finding in result.findings if finding.status == "fail")
    assert next(failure_codes, None) == expected_failure
    assert next((cause.code for cause in result.causes), None) == expected_cause


def diagnose_losses(losses, evaluation=None, batch_size=1, skipped_line_count=0):
    lines = format_console_log(losses, evaluation, batch_size=batch_size).splitlines(keepends=True)
    return tabular.diagnose(write_file(Path("a.log"), "".join(lines[skipped_line_count:])))


@pytest.mark.parametrize("batch_size", [1, 128])
@pytest.mark.parametrize("last_loss", [-40, float("nan")])
def test_negative_loss_is_attributed_to_labels_or_loss_function(batch_size, last_loss):
    result = diagnose_losses([0.69, 0.4, -1, -3, -9, -20, last_loss], batch_size=batch_size)
    assert result.findings[0].code == "loss_negative"
    assert not result.ok
    assert get_finding(result, "loss_collapse")["status"] == "skipped"
    assert result.causes[0].code == "label_range"
    assert "loss_function" in {cause.code for cause in result.causes}
    assert "huffle" not in str(result)


def test_rounding_error_is_not_a_negative_loss():
    result = diagnose_losses([*DECREASING_LOSSES, -1e-7], PERFECT_METRICS)
    assert get_finding(result, "loss_negative")["status"] == "pass"


@pytest.mark.parametrize("batch_size", [1, 128])
@pytest.mark.parametrize(
    ("mean_losses", "noise", "skipped_line_count", "expected_statuses"),
    [
        pytest.param(np.full(40, 0.693), 0, 0, {"warn"}, id="constant"),
        pytest.param(np.full(40, 0.693), 0.002, 0, {"warn"}, id="flat"),
        pytest.param(np.full(40, 1.609), 0.005, 0, {"warn"}, id="flat with five classes"),
        pytest.param(np.linspace(0.693, 0.67, 40), 0.003, 0, {"pass"}, id="slow"),
        pytest.param(np.linspace(0.693, 0.45, 40), 0.1, 0, {"pass", "skipped"}, id="noisy"),
        pytest.param(np.r_[0.693, np.full(39, 0.5)], 0.03, 0, {"pass"}, id="fast"),
        pytest.param(np.full(40, 0.35), 0.03, 10, {"pass", "skipped"}, id="resumed"),
        pytest.param(np.full(5, 0.693), 0.002, 0, {"skipped"}, id="short"),
    ],
)
def test_only_flat_loss_is_reported(
    mean_losses, noise, skipped_line_count, expected_statuses, batch_size
):
    for seed in range(10):
        losses = mean_losses + np.random.default_rng(seed).normal(0, noise, len(mean_losses))
        result = diagnose_losses(losses, None, batch_size, skipped_line_count)
        assert get_finding(result, "loss_flat")["status"] in expected_statuses


def test_flat_loss_passes_if_evaluation_beats_baseline():
    result = diagnose_losses([0.42] * 20, GOOD_METRICS, batch_size=128)  # as after a warm start
    assert get_finding(result, "loss_flat")["status"] == "pass"


def test_flat_loss_is_detected_in_external_model_directory():
    train_linear_classifier("frozen", ALTERNATING_LABELS, learning_rate=1e-6)
    result = tabular.diagnose("frozen")
    assert get_finding(result, "loss_flat")["status"] == "warn"
    assert "no_updates" in {cause.code for cause in result.causes}


def test_data_confirms_or_rules_out_causes(tmp_path):
    log_path = write_file(tmp_path / "a.log", format_console_log(COLLAPSED_LOSSES))

    def get_verdicts(frame):
        causes = tabular.diagnose(log_path, frame, "label").causes
        return {cause.code: cause.verdict for cause in causes}

    sorted_frame = make_frame().sort_values("label")
    assert get_verdicts(sorted_frame)["label_order"] == "confirmed"
    result = tabular.diagnose(log_path, sorted_frame, "label")
    assert get_finding(result, "label_order")["status"] == "warn"
    assert get_verdicts(make_frame().assign(label="no"))["label_single_class"] == "confirmed"
    leakage_verdicts = get_verdicts(make_frame().assign(leak=lambda frame: frame.label))
    assert leakage_verdicts["label_order"] == "ruled out"
    assert leakage_verdicts["label_leakage"] == "confirmed"


def test_log_without_losses_is_rejected(tmp_path):
    with pytest.raises(tabular.InputError, match="nothing to diagnose"):
        tabular.diagnose(write_file(tmp_path / "a.log", "hello"))


def test_loss_check_hook_stops_collapsed_run_but_not_separable_run():
    hook = tabular.LossCheckHook()
    assert train_linear_classifier("sorted", SORTED_LABELS, [hook]) < 20
    assert hook.finding.code == "loss_collapse"
    assert train_linear_classifier("alternating", ALTERNATING_LABELS, [hook]) == 100
    assert hook.finding is None


def test_collapse_is_detected_in_external_model_directory():
    train_linear_classifier("external", SORTED_LABELS)
    result = tabular.diagnose("external")
    assert get_finding(result, "loss_collapse")["status"] == "fail"
    assert result.causes[0].code == "label_order"


def test_rare_positives_do_not_trigger_collapse_detector():
    detector = loss.CollapseDetector([0.999, 0.001])
    rng = np.random.default_rng(0)
    steps = range(3_000)
    assert not any(detector.observe_step(step, 1e-5, rng.random(256) < 0.001) for step in steps)
    assert any(detector.observe_step(step, 1e-5, np.zeros(256)) for step in steps)


@pytest.mark.parametrize(
    ("expected_codes", "get_overrides", "row_count"),
    [
        ([], lambda _: {}, 1_000),
        (["overfitting"], lambda _: OVERFIT_FIELDS, 1_000),
        ([], lambda index: OVERFIT_FIELDS if index > 5 else {}, 1_000),  # after the kept checkpoint
        (["dead_units"], lambda _: {"dead_units": 0.8}, 1_000),
        (["throughput_decay"], lambda index: {"rows_per_second": 1_000 / index}, 1_000),
        (["partial_data"], lambda _: {}, 1_000_000),
    ],
)
def test_training_history_triggers_only_expected_warning(expected_codes, get_overrides, row_count):
    default_fields = {
        "train_loss": 0.4,
        "log_loss": 0.4,
        "uncalibrated_log_loss": 0.4,
        "dead_units": 0,
        "prediction_spread": 1,
        "rows_per_second": 1_000,
        "seconds": 5,
    }
    records = [
        CheckpointRecord(step=100 * index, **default_fields | get_overrides(index))
        for index in range(1, 10)
    ]
    metrics = {"log_loss": 0.4, "baseline_log_loss": 0.69, "auc": 0.9}
    scores = Scores(metrics=metrics, labels={"a": 500, "b": 500})
    findings = loss.check_run(loss.TrainingHistory(records, 0.69, 32, row_count), scores)
    assert [finding.code for finding in findings if finding.status != "pass"] == expected_codes


@pytest.mark.parametrize("skipped_line_count", [0, 5])
def test_larger_evaluation_batch_is_not_reported_as_collapse(skipped_line_count, tmp_path):
    training_log = format_console_log([0.69, 0.5, 0.45, 0.41, 0.43] + [0.42] * 9, batch_size=32)
    training_lines = training_log.splitlines(keepends=True)[skipped_line_count:]
    log_text = "".join(training_lines) + format_console_log([], GOOD_METRICS, batch_size=10_000)
    result = tabular.diagnose(write_file(tmp_path / "a.log", log_text))
    assert [finding.code for finding in result.findings if finding.status in ("fail", "warn")] == []
    assert result.causes == []


def test_ambiguous_collapse_reports_label_order_and_leakage_as_possible(tmp_path):
    log_text = format_console_log(COLLAPSED_LOSSES, prefix="")
    result = tabular.diagnose(write_file(tmp_path / "a.log", log_text))
    verdicts = {cause.code: cause.verdict for cause in result.causes}
    assert verdicts["label_order"] == "possible"
    assert verdicts["label_leakage"] == "possible"
    assert "--data" in get_finding(result, "loss_collapse")["advice"]


def test_nan_crash_between_summaries_fails_strict_diagnosis():
    train_linear_classifier("completed", ALTERNATING_LABELS)
    assert get_finding(tabular.diagnose("completed"), "loss_not_finite")["status"] == "pass"
    with pytest.raises(tf.estimator.NanLossDuringTrainingError):
        train_linear_classifier("crashed", ALTERNATING_LABELS, nan_index=2_725)
    tf.compat.v1.summary.FileWriterCache.clear()
    result = tabular.diagnose("crashed", strict=True)
    assert not result.ok
    assert get_finding(result, "loss_not_finite")["status"] == "skipped"
    assert "NaN" in get_finding(result, "run_unfinished")["message"]
