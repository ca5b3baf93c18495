"""Test whether the loss in an external run's log decreased.

Decreases are fractions of the untrained model's loss, so a loss may be a sum or a mean.
"""

import math
from typing import NamedTuple

import numpy as np

from tabular.data.files.logs import TrainingLog
from tabular.findings import Check, Finding
from tabular.validation.log_summary import DEFAULT_BASELINE_LOSS, MAX_INITIAL_STEP
from tabular.validation.model_quality import MAX_BASELINE_LOSS_RATIO

MIN_LOSS_COUNT = 10
Z_SCORE = 2
# Learning only the prior of nearly balanced classes lowers the loss by less than this.
NEGLIGIBLE_DECREASE = 0.01
USEFUL_DECREASE = 1 - MAX_BASELINE_LOSS_RATIO
MAX_INITIAL_BINARY_LOSS = 1  # below ln(3), the loss of an untrained model of three classes

FLAT_LOSS_CHECK = Check(
    "loss_flat",
    "Check that the optimizer updates the weights, and that the labels match their rows.",
)


class _Estimate(NamedTuple):
    value: float
    standard_error: float

    @property
    def lower_bound(self) -> float:
        return self.value - Z_SCORE * self.standard_error

    @property
    def upper_bound(self) -> float:
        return self.value + Z_SCORE * self.standard_error


def _estimate_trend_decrease(losses: np.ndarray) -> _Estimate:
    """Return the decrease from the first of `losses` to the last, along their regression line."""
    positions = np.linspace(-0.5, 0.5, len(losses))
    sum_of_squares = positions @ positions
    slope = positions @ losses / sum_of_squares
    residuals = losses - slope * positions
    return _Estimate(-slope, math.sqrt(residuals.var(ddof=2) / sum_of_squares))


def check_loss_decrease(log: TrainingLog, is_better_than_baseline: bool | None) -> Finding:
    """Warn if the losses of `log`, which must be finite, rule out a useful decrease.

    A trend that is not significant is no evidence of a flat loss. The warning therefore also needs
    an equivalence test, and a log that is too noisy for either result is skipped.
    """
    check = FLAT_LOSS_CHECK
    if len(log.losses) < MIN_LOSS_COUNT:
        return check.to_skipped_finding(f"Fewer than {MIN_LOSS_COUNT} losses were logged.")
    steps, losses = np.array(log.losses).T
    # The loss of one batch is noisy, so the exact value is used where it is known.
    untrained_loss = DEFAULT_BASELINE_LOSS if losses[0] < MAX_INITIAL_BINARY_LOSS else losses[0]
    late_losses = losses[len(losses) // 2 :]
    trend = _estimate_trend_decrease(losses[1:] / untrained_loss)
    # A loss that converges before its second logged value has a low level, but no trend.
    level = _Estimate(
        1 - late_losses.mean() / untrained_loss,
        late_losses.std(ddof=1) / untrained_loss / math.sqrt(len(late_losses)),
    )
    description = (
        f"{losses[0]:.3g} at step {steps[0]:,.0f}, and {late_losses.mean():.3g} on average over "
        f"the second half of the log, up to step {steps[-1]:,.0f}"
    )
    evidence = {"first_loss": float(losses[0]), "late_loss": float(late_losses.mean())}
    if is_better_than_baseline or max(trend.lower_bound, level.lower_bound) > NEGLIGIBLE_DECREASE:
        return check.to_finding(False, f"The loss is {description}.", **evidence)
    if steps[0] > MAX_INITIAL_STEP:
        return check.to_skipped_finding(
            f"The log starts at step {steps[0]:,.0f}, so the loss may have converged earlier."
        )
    if level.upper_bound > USEFUL_DECREASE:
        return check.to_skipped_finding("The logged losses are too noisy to show a trend.")
    message = f"The loss did not decrease below that of an untrained model: it is {description}."
    return check.to_finding(True, message, **evidence)
