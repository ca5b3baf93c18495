"""Find why a gate on a labelled metric failed, and suggest what makes it pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tabular.errors import InputError
from tabular.messages import Option, Text
from tabular.metrics.ranking import RankedScores
from tabular.metrics.threshold import OBJECTIVE_BY_CONSTRAINT, TUNABLE_METRICS, ThresholdRule
from tabular.scores import Scores
from tabular.validation.drift import DriftReport
from tabular.validation.gates import Gate

THRESHOLD_METRICS = (*TUNABLE_METRICS, *OBJECTIVE_BY_CONSTRAINT)
CALIBRATION_METRICS = ("log_loss", "brier", "calibration_error")
AUC_TOLERANCE = 0.02  # between the confidence intervals of the validation AUC and the current one
# A rule is applied to the validation set, so its bound may need a margin to hold on other rows.
RULE_MARGINS = (0, 0.01, 0.02, 0.03, 0.05)
MAX_CANDIDATE_THRESHOLDS = 2_000
BETTER_MODEL_ADVICE = "Add features or training rows, or relax the gate."


def _compute_threshold_metrics(
    ranking: RankedScores, thresholds: np.ndarray
) -> dict[tuple[str, bool], np.ndarray]:
    """Return the value at each of `thresholds`, by (metric, whether of the positive class)."""
    positive_counts = np.searchsorted(-ranking.scores, -thresholds.astype(np.float32), "right")
    true_positives = np.append(0, np.cumsum(ranking.positive))[positive_counts]
    false_positives = np.append(0, np.cumsum(ranking.negative))[positive_counts]
    false_negatives = ranking.positive.sum() - true_positives
    true_negatives = ranking.negative.sum() - false_positives
    errors = false_positives + false_negatives
    metrics = {}
    with np.errstate(invalid="ignore"):  # an undefined precision is NaN, and fails every gate
        for is_positive, correct, spurious, missed in (
            (True, true_positives, false_positives, false_negatives),
            (False, true_negatives, false_negatives, false_positives),
        ):
            metrics["precision", is_positive] = correct / (correct + spurious)
            metrics["recall", is_positive] = correct / (correct + missed)
            metrics["f1", is_positive] = 2 * correct / (2 * correct + errors)
    metrics["accuracy", True] = 1 - errors / (true_positives + true_negatives + errors)
    metrics["balanced_accuracy", True] = (metrics["recall", True] + metrics["recall", False]) / 2
    return metrics


@dataclass(frozen=True)
class GateAdvisor:
    """Advises on `gates`, which were decided on `scores`. The rankings are of a binary model."""

    gates: Sequence[Gate]
    scores: Scores
    compute_ranking: Callable[[], RankedScores | None]
    validation_scores: Scores
    validation_ranking: RankedScores | None
    drift: DriftReport

    def get_advice(self, gate: Gate) -> list[Text]:
        """Return suggestions for the failed `gate`."""
        if self.drift.get_columns_with_status("broken") or not self._is_ranking_intact:
            return self.drift.get_advice(metric_uses_labels=True)
        if gate.metric in THRESHOLD_METRICS and (ranking := self.compute_ranking()):
            return self._suggest_threshold(gate, ranking)
        validation_value = gate.get_score(self.validation_scores)
        if gate.metric in CALIBRATION_METRICS and gate.is_satisfied_by(validation_value):
            return self.drift.get_advice(metric_uses_labels=True)
        return [
            "The model ranks these rows as well as its validation rows, so it has not degraded.",
            BETTER_MODEL_ADVICE,
        ]

    @property
    def _is_ranking_intact(self) -> bool:
        """Whether the AUC is above chance, and not significantly below the validation AUC."""
        lower, upper = (self.scores.intervals or {}).get("auc", (0, 0))
        validation_lower, _ = (self.validation_scores.intervals or {}).get("auc", (0, 0))
        return lower > 0.5 and upper >= validation_lower - AUC_TOLERANCE

    def _is_about_positive_class(self, gate: Gate) -> bool:
        return gate.class_or_column in (None, self.scores.positive_class)

    def _iter_validation_rules(self, gate: Gate) -> Iterator[tuple[str, float]]:
        """Yield each rule that aims at `gate`, and the threshold that it selects."""
        if not (self.validation_ranking and self._is_about_positive_class(gate)):
            return
        expressions = [gate.metric]
        if gate.metric in OBJECTIVE_BY_CONSTRAINT:
            expressions = [f"{gate.metric}>={gate.limit + margin:g}" for margin in RULE_MARGINS]
        for expression in expressions:
            with suppress(InputError):  # no threshold reaches the bound
                rule = ThresholdRule.from_expression(expression)
                yield expression, rule.select_operating_point(self.validation_ranking).threshold

    def _suggest_threshold(self, gate: Gate, ranking: RankedScores) -> list[Text]:
        """Suggest a threshold at which every gate that depends on it holds on these rows."""
        rules = dict(self._iter_validation_rules(gate))
        stride = len(ranking.scores) // MAX_CANDIDATE_THRESHOLDS + 1
        numbers = [f"{threshold:.4g}" for threshold in ranking.compute_thresholds()[::stride]]
        thresholds = np.array([*rules.values(), *map(float, numbers)])
        metrics = _compute_threshold_metrics(ranking, thresholds)
        gates = [other for other in self.gates if other.metric in THRESHOLD_METRICS]
        is_feasible = np.logical_and.reduce(
            [
                other.compare_with_limit(
                    metrics[other.metric, self._is_about_positive_class(other)]
                )
                for other in gates
            ]
        )
        if not is_feasible.any():
            expressions = " and ".join(other.expression for other in gates)
            return [f"No threshold satisfies {expressions} on these rows.", BETTER_MODEL_ADVICE]

        # A rule comes first, because it is not fitted to these rows.
        index = int(is_feasible.argmax())
        if index >= len(rules):
            index = int(np.where(is_feasible, metrics["f1", True], -1).argmax())
        option = Option("threshold", [*rules, *numbers][index])
        suggestions: list[Text] = [
            t"The ranking is intact, and the threshold is the cause: pass {option}, here and "
            t"wherever the model predicts. On these rows it gives precision "
            t"{metrics['precision', True][index]:.3f} and recall "
            t"{metrics['recall', True][index]:.3f}."
        ]
        if index >= len(rules):
            suggestions.append("It was selected on these rows, so confirm it on others.")
        return suggestions
