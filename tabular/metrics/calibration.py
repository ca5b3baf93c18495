"""Calibrate probabilities on a validation set, as softmax(scale * logits + shift).

`logits` has shape [row_count, class_count] and `shift` has shape [class_count]. `scale` is the
inverse temperature.
"""

import numpy as np

# The L2 penalty on scale - 1. Without it, a few separable rows would drive the scale to infinity.
SCALE_PRIOR_STRENGTH = 10.0
SCALE_RANGE = (0.2, 4.0)
SCALE_TOLERANCE = 1e-3
MAX_SCALE_INCREASE = 0.5  # per iteration
MAX_SCALE_ITERATIONS = 20

SHIFT_ITERATIONS = 15
MAX_SHIFT_STEP = 2
FRACTION_SMOOTHING = 1e-9

ALTERNATING_ITERATIONS = 3
MAX_PRIOR_INVARIANT_ROWS = 20_000
MIN_WEIGHT = 1e-30


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(1, keepdims=True))
    return exponentials / exponentials.sum(1, keepdims=True)


def fit_scale(
    logits: np.ndarray, shift: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> float:
    """Return the scale that minimizes the penalized log loss for a fixed `shift`.

    Uses Newton's method, since the loss is convex in the scale.
    """
    weights = weights / max(weights.mean(), MIN_WEIGHT)
    true_class_logits = logits[np.arange(len(labels)), labels]
    scale = 1.0
    for _ in range(MAX_SCALE_ITERATIONS):
        probabilities = softmax(scale * logits + shift)
        logit_means = (probabilities * logits).sum(1)
        logit_variances = (probabilities * (logits - logit_means[:, None]) ** 2).sum(1)
        loss_gradient = (weights * (logit_means - true_class_logits)).sum()
        gradient = loss_gradient + SCALE_PRIOR_STRENGTH * (scale - 1)
        hessian = (weights * logit_variances).sum() + SCALE_PRIOR_STRENGTH
        step = np.clip(gradient / hessian, -MAX_SCALE_INCREASE, scale / 2)
        previous_scale = scale
        scale = float(np.clip(scale - step, *SCALE_RANGE))
        if abs(scale - previous_scale) < SCALE_TOLERANCE:
            break
    return scale


def fit_logit_shift(
    class_fractions: np.ndarray, logits: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the zero-mean shift that makes the mean probabilities equal `class_fractions`."""
    shift = np.zeros(logits.shape[1])
    for _ in range(SHIFT_ITERATIONS):
        mean_probabilities = np.average(softmax(logits + shift), axis=0, weights=weights)
        ratios = (class_fractions + FRACTION_SMOOTHING) / (mean_probabilities + FRACTION_SMOOTHING)
        shift += np.log(ratios).clip(-MAX_SHIFT_STEP, MAX_SHIFT_STEP)
    return shift - shift.mean()


def fit_prior_invariant_calibration(
    logits: np.ndarray, shift: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return a scale and a shift that do not depend on the class fractions of `labels`.

    A validation set of a few groups, or of one time period, has unrepresentative class fractions.
    The scale is fitted with a shift that matches them, but the returned shift preserves the mean
    probabilities of the uncalibrated model.
    """
    stride = len(labels) // MAX_PRIOR_INVARIANT_ROWS + 1
    logits = logits[::stride]
    labels = labels[::stride]
    weights = weights[::stride] + MIN_WEIGHT
    predicted_fractions = np.average(softmax(logits + shift), axis=0, weights=weights)
    # Smooth with one row's weight, so that no class has a fraction of zero.
    class_weights = np.bincount(labels, weights, len(shift)) + weights.mean() * predicted_fractions
    observed_fractions = class_weights / class_weights.sum()
    centered_logits = logits - np.average(logits, axis=0, weights=weights)
    scale = 1.0
    for _ in range(ALTERNATING_ITERATIONS):
        observed_shift = fit_logit_shift(observed_fractions, scale * centered_logits, weights)
        scale = fit_scale(centered_logits, observed_shift, labels, weights)
    # Underconfidence in one period does not justify more confidence in the next.
    scale = min(scale, 1.0)
    return scale, fit_logit_shift(predicted_fractions, scale * logits, weights)
