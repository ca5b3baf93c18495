"""Evaluate and calibrate a checkpoint's averaged weights on the validation sample.

These metrics select the best checkpoint. The estimator's own evaluation is not used: it takes
most of a second to rebuild its graph, and its AUC, from 200 thresholds, can be off by 0.3.
"""

from typing import Any

import numpy as np

from tabular.data.store.training_data import TrainingData
from tabular.data.values.encode import Batch
from tabular.metrics import calibration
from tabular.metrics.accumulator import MetricsAccumulator, PredictionBatch, compute_row_log_losses
from tabular.metrics.ranking import RankedScores, RankingAccumulator
from tabular.metrics.threshold import ThresholdRule, predict_class_indices
from tabular.model.embedding import Weights
from tabular.model.network import LOGITS_BIAS_NAME, LOGITS_KERNEL_NAME, Network, to_logits_bias
from tabular.run.stored_model import StoredModel
from tabular.util.parallel import map_in_parallel

MIN_DIAGNOSTIC_ROWS = 20  # validation rows needed to measure dead units and prediction spread
MAX_DEAD_UNIT_RANGE = 1e-3  # a unit whose activations vary by less is dead
DEAD_UNIT_SAMPLE_ROWS = 1_000
ROWS_PER_THREAD = 4_096
MAX_STORED_SCORES = 20_000


def _compute_dead_unit_fraction(network: Network, validation_rows: Batch) -> float:
    """Return the largest fraction of dead units in any hidden layer."""
    stride = validation_rows.row_count // DEAD_UNIT_SAMPLE_ROWS + 1
    rows = validation_rows.take(slice(None, None, stride))
    return max(
        float(np.mean(np.ptp(activations, 0) < MAX_DEAD_UNIT_RANGE))
        for activations in network.compute_hidden_activations(rows)
    )


def compute_ranks(
    probabilities: np.ndarray, rows: Batch, positive_index: int | None
) -> RankedScores | None:
    """Rank the positive class's scores, for choosing a threshold.

    Returns None unless there are two classes and `rows` contains both.
    """
    if positive_index is None:
        return None
    accumulator = RankingAccumulator(MAX_STORED_SCORES)
    scores = probabilities[:, positive_index].astype(np.float32)
    accumulator.add_scores(scores, rows.labels == positive_index, rows.weights)
    ranks = accumulator.compute_ranked_scores()
    return ranks if ranks.has_both_classes else None


def _fit_calibration(
    logits: np.ndarray, class_weight_shift: np.ndarray, data: TrainingData
) -> tuple[float, np.ndarray]:
    """Return the scale and shift that calibrate `logits` on the validation sample."""
    rows = data.validation_sample
    if data.split.is_random:
        scale = calibration.fit_scale(logits, class_weight_shift, rows.labels, rows.weights)
        return scale, class_weight_shift
    return calibration.fit_prior_invariant_calibration(
        logits, class_weight_shift, rows.labels, rows.weights
    )


def evaluate_and_calibrate(
    network: Network, data: TrainingData, threshold_metric: str | None
) -> tuple[dict[str, Any], StoredModel] | None:
    """Return a CheckpointRecord's validation fields, and the calibrated model.

    The threshold is tuned for `threshold_metric`, if given. Returns None if the logits overflow.
    """
    rows = data.validation_sample
    logit_chunks = list(map_in_parallel(network.compute_logits, rows.split(ROWS_PER_THREAD)))
    # Column-major order makes sums over a few classes faster.
    logits = np.concatenate(logit_chunks).astype(float, order="F")
    if not np.isfinite(logits).all():
        return None
    # Adding this to the logits undoes the class weighting of the training loss.
    class_weight_shift = -np.log(data.class_weights / data.class_weights.mean())
    scale, shift = _fit_calibration(logits, class_weight_shift, data)
    probabilities = calibration.softmax(scale * logits + shift)

    accumulator = MetricsAccumulator(data.profile.labels, data.schema.positive)
    ranks = compute_ranks(probabilities, rows, accumulator.positive_index)
    threshold = None
    if threshold_metric and ranks:
        rule = ThresholdRule.from_expression(threshold_metric)
        threshold = rule.select_operating_point(ranks).threshold
    predicted = predict_class_indices(probabilities, accumulator.positive_index, threshold)
    accumulator.add_batch(PredictionBatch(probabilities, predicted, rows.labels, rows.weights))
    metrics = accumulator.compute_scores().metrics

    uncalibrated_losses = compute_row_log_losses(calibration.softmax(logits), rows.labels)
    training_weights = rows.weights * np.exp(-class_weight_shift)[rows.labels]
    has_enough_rows = rows.row_count >= MIN_DIAGNOSTIC_ROWS
    fields = {name: metrics[name] for name in ("log_loss", "accuracy", "auc")} | {
        "uncalibrated_log_loss": np.average(uncalibrated_losses, weights=training_weights),
        "dead_units": _compute_dead_unit_fraction(network, rows) if has_enough_rows else None,
        "prediction_spread": logits.std(0).max() if has_enough_rows else None,
        "threshold": threshold,
        "scale": scale,
        "shift": shift.tolist(),
    }
    calibrated_weights = apply_calibration(network.weights, scale, shift)
    return fields, StoredModel([calibrated_weights], [1.0], ranks)


def apply_calibration(weights: Weights, scale: float, shift: np.ndarray) -> Weights:
    """Fold `scale` and `shift` into the logits layer, so that every interface applies them."""
    return weights | {
        LOGITS_KERNEL_NAME: scale * weights[LOGITS_KERNEL_NAME],
        LOGITS_BIAS_NAME: scale * weights[LOGITS_BIAS_NAME] + to_logits_bias(shift),
    }
