"""Compare the metrics with scikit-learn's reference implementations."""

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics
from sklearn.calibration import calibration_curve

from tabular.metrics import calibration
from tabular.metrics.accumulator import (
    METRICS,
    MetricsAccumulator,
    PredictionBatch,
    select_positive_class_index,
)
from tabular.metrics.ranking import RankingAccumulator
from tabular.metrics.threshold import ThresholdRule, predict_class_indices


def make_predictions(row_count, class_count, seed=0):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(row_count, class_count)).round(1) + np.linspace(
        0.5, 0, class_count
    )  # with ties
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    return logits, calibration.softmax(logits), labels


def compute_scores(probabilities, labels, weights=None, batch_count=7):
    accumulator = MetricsAccumulator({str(index): 1 for index in range(probabilities.shape[1])})
    weights = np.ones(len(labels)) if weights is None else weights
    for batch_indices in np.array_split(np.arange(len(labels)), batch_count):
        accumulator.add_batch(
            PredictionBatch(
                probabilities[batch_indices],
                probabilities[batch_indices].argmax(1),
                labels[batch_indices],
                weights[batch_indices],
            )
        )
    return dict(accumulator.compute_scores())


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize("weighted", [False, True])
def test_metrics_match_scikit_learn(class_count, weighted):
    _, probabilities, labels = make_predictions(4_000, class_count)
    weights = (
        np.random.default_rng(1).choice([0, 0.5, 3], len(labels))
        if weighted
        else np.ones(len(labels))
    )
    actual = compute_scores(probabilities, labels, weights)
    predicted = probabilities.argmax(1)
    weight_options = {"sample_weight": weights}
    targets, scores = (
        (labels, probabilities[:, 1])
        if class_count == 2
        else (np.eye(class_count)[labels], probabilities)
    )
    average_options = {"average": "binary" if class_count == 2 else "macro", **weight_options}
    class_priors = np.bincount(labels, weights) / weights.sum()
    expected = {
        "accuracy": sklearn_metrics.accuracy_score(labels, predicted, **weight_options),
        "baseline_accuracy": sklearn_metrics.accuracy_score(
            labels, np.full(len(labels), class_priors.argmax()), **weight_options
        ),
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(
            labels, predicted, **weight_options
        ),
        "log_loss": sklearn_metrics.log_loss(labels, probabilities, **weight_options),
        "baseline_log_loss": sklearn_metrics.log_loss(
            labels, np.tile(class_priors, (len(labels), 1)), **weight_options
        ),
        "auc": sklearn_metrics.roc_auc_score(targets, scores, **weight_options),
        "pr_auc": sklearn_metrics.average_precision_score(targets, scores, **weight_options),
        "precision": sklearn_metrics.precision_score(labels, predicted, **average_options),
        "recall": sklearn_metrics.recall_score(labels, predicted, **average_options),
        "f1": sklearn_metrics.f1_score(labels, predicted, **average_options),
        "brier": sklearn_metrics.brier_score_loss(labels, scores, **weight_options),
    }
    assert set(METRICS) - set(expected) == {"calibration_error"}
    assert {name: actual["metrics"][name] for name in expected} == pytest.approx(expected, abs=1e-9)
    assert np.allclose(
        actual["confusion_matrix"],
        sklearn_metrics.confusion_matrix(labels, predicted, **weight_options),
    )
    per_class = [
        [scores[name] for scores in actual["per_class"].values()]
        for name in ("precision", "recall", "f1")
    ]
    assert np.allclose(
        per_class,
        sklearn_metrics.precision_recall_fscore_support(
            labels, predicted, average=None, **weight_options
        )[:3],
    )


def test_calibration_matches_scikit_learn():
    probabilities = np.random.default_rng(0).random(3_000)
    labels = (np.random.default_rng(1).random(3_000) < probabilities**2).astype(int)
    observed, predicted = calibration_curve(labels, probabilities, n_bins=10, strategy="uniform")
    actual = compute_scores(np.column_stack([1 - probabilities, probabilities]), labels)
    assert np.allclose(
        actual["curves"]["calibration"], np.column_stack([predicted, observed]), atol=1e-4
    )
    expected_error = np.average(
        np.abs(observed - predicted), weights=np.histogram(probabilities, 10, (0, 1))[0]
    )
    assert actual["metrics"]["calibration_error"] == pytest.approx(expected_error)


@pytest.mark.parametrize("positive_rate", [0.5, 1e-4])
def test_bounded_memory_auc_error_is_below_1e_minus_4(positive_rate):
    rng = np.random.default_rng(0)
    labels = rng.random(600_000) < positive_rate
    scores = (1 / (1 + np.exp(9 - rng.normal(size=len(labels)) - 1.5 * labels))).astype(np.float32)
    expected_auc = sklearn_metrics.roc_auc_score(labels, scores)
    orderings = {
        "mixed": np.arange(len(labels)),
        "by label": labels.argsort(),
        "by score": scores.argsort(),
    }
    for order, indices in orderings.items():
        ranking = RankingAccumulator(capacity=50_000)
        for batch_indices in np.array_split(indices, 100):
            weights = np.ones(len(batch_indices), np.float32)
            ranking.add_scores(scores[batch_indices], labels[batch_indices], weights)
        ranked_scores = ranking.compute_ranked_scores()
        assert len(ranked_scores.scores) < 70_000, order
        assert ranked_scores.compute_auc() == pytest.approx(expected_auc, abs=1e-4), order


def test_confidence_intervals_have_95_percent_coverage():
    population_metrics = compute_scores(*make_predictions(300_000, 2)[1:])["metrics"]
    trials = [
        compute_scores(*make_predictions(400, 2, seed)[1:], batch_count=1)["intervals"]
        for seed in range(1, 301)
    ]
    for name in ("accuracy", "log_loss", "auc"):
        assert (
            0.91
            < np.mean(
                [
                    intervals[name][0] < population_metrics[name] < intervals[name][1]
                    for intervals in trials
                ]
            )
            < 0.985
        )


def test_auc_and_recall_are_undefined_for_single_class():
    metrics = compute_scores(make_predictions(50, 2)[1], np.zeros(50, int))["metrics"]
    assert [name for name, value in metrics.items() if value is None] == ["auc", "pr_auc", "recall"]


def test_calibration_scale_and_f1_threshold_are_optimal():
    logits, probabilities, labels = make_predictions(20_000, 2)
    weights = np.ones(len(labels))
    assert calibration.fit_scale(3 * logits, np.zeros(2), labels, weights) == pytest.approx(
        1 / 3, abs=0.02
    )
    ranking = RankingAccumulator(len(labels))
    ranking.add_scores(probabilities[:, 1], labels == 1, weights)
    threshold = (
        ThresholdRule.from_expression("f1")
        .select_operating_point(ranking.compute_ranked_scores())
        .threshold
    )
    precision, recall, _ = sklearn_metrics.precision_recall_curve(labels, probabilities[:, 1])
    max_f1 = (2 * precision * recall / (precision + recall).clip(1e-9)).max()
    assert sklearn_metrics.f1_score(
        labels, predict_class_indices(probabilities, 1, threshold)
    ) == pytest.approx(max_f1)


def test_default_positive_class_selection():
    assert select_positive_class_index({"0": 1, "1": 9}) == 1
    assert select_positive_class_index({"no": 1, "yes": 9}) == 1
    assert select_positive_class_index({"fraud": 1, "ok": 9}) == 0
    assert select_positive_class_index({"a": 1, "b": 1, "c": 1}) is None
