"""Widen confidence intervals for rows that are not independent."""

from collections.abc import Mapping

import numpy as np

from tabular.metrics.accumulator import Z_95
from tabular.scores import Scores


def widen_intervals(
    scores: Scores, design_effect: float, period_deviations: Mapping[str, float]
) -> None:
    """Widen `scores.intervals` in place.

    `design_effect` is the number of rows that is equivalent to one independent row.
    `period_deviations` has the standard deviation of a metric between periods. It counts twice,
    because both the validation period and the next one deviate from the mean.
    """
    if design_effect <= 1 and not period_deviations:
        return
    for name, interval in (scores.intervals or {}).items():
        estimate = scores.metrics[name] or 0
        squared_margins = (np.array(interval) - estimate) ** 2 * max(design_effect, 1)
        squared_margins += 2 * (Z_95 * period_deviations.get(name, 0)) ** 2
        maximum = np.inf if name == "log_loss" else 1
        interval[:] = (estimate + np.sqrt(squared_margins) * [-1, 1]).clip(0, maximum).tolist()
