"""Select and apply the decision threshold of a binary classifier."""

import re
from typing import Any, NamedTuple

import numpy as np

from tabular.errors import InputError
from tabular.messages import Option
from tabular.metrics.ranking import RankedScores

TUNABLE_METRICS = ("f1", "balanced_accuracy", "accuracy")
# A lower bound on either metric means that the other is maximized.
OBJECTIVE_BY_CONSTRAINT = {"precision": "recall", "recall": "precision"}
NUMBER_PATTERN = r"\d*\.?\d+(?:e-?\d+)?"
RULE_PATTERN = re.compile(
    rf"(?P<objective>{'|'.join(TUNABLE_METRICS)})"
    rf"|(?:(?P<constraint>precision|recall)>=)?(?P<number>{NUMBER_PATTERN})"
)
EPSILON = 1e-12


class OperatingPoint(NamedTuple):
    """A threshold, and its metrics on the rows that it was selected on."""

    threshold: float
    precision: float
    recall: float
    true_positive_count: float  # weighted


class ThresholdRule(NamedTuple):
    """A fixed threshold, or a metric to maximize with an optional lower bound on another."""

    objective_metric: str | None  # None for a fixed threshold
    constrained_metric: str | None
    bound_or_threshold: float  # the lower bound on `constrained_metric`, or the fixed threshold

    @classmethod
    def from_expression(cls, text: str) -> ThresholdRule:
        """Parse a rule such as "0.3", "f1" or "precision>=0.9"."""
        match = RULE_PATTERN.fullmatch(text.lower().replace(" ", ""))
        number = float(match["number"] or 0) if match else 0.0
        if not match or number > 1:
            raise InputError(
                t"{Option('threshold', text)} is not understood.",
                t"Pass a probability from 0 to 1, a metric ({', '.join(TUNABLE_METRICS)}), or a "
                t"constraint such as {Option('threshold', 'precision>=0.9')} or "
                t"{Option('threshold', 'recall>=0.8')}.",
            )
        constraint = match["constraint"]
        objective = match["objective"] or OBJECTIVE_BY_CONSTRAINT.get(constraint)
        return cls(objective, constraint, number)

    def select_operating_point(self, ranking: RankedScores) -> OperatingPoint:
        """Return the point of `ranking` that maximizes the objective under the constraint."""
        recall, false_positive_rate, precision = ranking.compute_rates()
        true_positives = recall * ranking.positive.sum()
        # The last three are only linear in their metrics, which is sufficient for argmax.
        metrics = {
            "precision": precision,
            "recall": recall,
            "f1": precision * recall / (precision + recall).clip(EPSILON),
            "balanced_accuracy": recall - false_positive_rate,
            "accuracy": true_positives - false_positive_rate * ranking.negative.sum(),
        }
        objective = metrics[str(self.objective_metric)]
        if self.constrained_metric:
            is_feasible = metrics[self.constrained_metric] >= self.bound_or_threshold - EPSILON
            if not is_feasible.any():  # a bound on recall is always feasible
                raise InputError(
                    f"No threshold reaches a precision of {self.bound_or_threshold:g} on the "
                    f"validation set; the highest is {precision.max():.4f}.",
                    max_precision=float(precision.max()),
                )
            objective = np.where(is_feasible, objective, -np.inf)
        best_index = objective.argmax()
        return OperatingPoint(
            threshold=float(ranking.compute_thresholds()[best_index]),
            precision=float(precision[best_index]),
            recall=float(recall[best_index]),
            true_positive_count=float(true_positives[best_index]),
        )


def predict_class_indices(
    probabilities: Any, positive_index: int | None, threshold: float | None, xp: Any = np
) -> Any:
    """Return each row's predicted class index: by `threshold` if it applies, else by argmax.

    `xp` is the array module: NumPy, or TensorFlow for the exported model.
    """
    if positive_index is None or threshold is None:
        return xp.argmax(probabilities, 1)
    is_positive = probabilities[:, positive_index] >= threshold
    return xp.where(is_positive, positive_index, 1 - positive_index)
