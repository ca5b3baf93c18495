"""Use rolling origins to measure how scores and features hold up from one period to the next."""

from itertools import pairwise

import numpy as np

from tabular.data.probe.model import sample_blocks
from tabular.data.probe.optimism import (
    Optimism,
    compare_predictions,
    compute_log_losses,
    compute_placements,
    find_period_starts,
    has_both_classes,
    predict_forward,
)
from tabular.data.split.candidate import ProbeSample
from tabular.data.split.plan import SplitPlan
from tabular.data.split.time_features import is_time_proxy
from tabular.util.parallel import map_in_parallel

type Metrics = dict[str, float]

ORIGINS = (0.4, 0.6, 0.8)  # as fractions of the rows in time order
HELD_OUT_FRACTION = 1 - ORIGINS[-1]
RECENT_FRACTION = 0.5  # of the rows; several periods are spread over these
PERIOD_COUNTS = (2, 3)
MAX_TESTED_COLUMNS = 3
# The last period is the best single guide to the next, unless its AUC is this far below the rest.
MAX_LAST_PERIOD_DEFICIT = 0.05


def compute_relative_ages(times: np.ndarray, sorted_times: np.ndarray) -> np.ndarray:
    """Return the fraction of `sorted_times` that is later than each time; infinity for NaN."""
    ranks = sum(np.searchsorted(sorted_times, times, side) for side in ("left", "right")) / 2
    return np.where(np.isnan(times), np.inf, 1 - ranks / len(sorted_times))


def interleave_periods(ages: np.ndarray, period_count: int) -> np.ndarray:
    """Return ranks whose lowest values form `period_count` evenly spaced recent periods."""
    spacing = RECENT_FRACTION / period_count
    return np.where(ages < RECENT_FRACTION, ages.clip(0, 1) % spacing * period_count, ages)


class _PeriodScorer:
    def __init__(self, sample: ProbeSample, column: str | None) -> None:
        targets = sample.probe.targets
        times = sample.get_column_values(column) if column else sample.indices.astype(float)
        indices = sample_blocks(np.arange(len(targets)), targets)
        self.ages = compute_relative_ages(times, np.sort(times[np.isfinite(times)]))[indices]
        probe = sample.probe.take(indices)
        proxy_names = [  # the model does not use them as they are either
            feature.columns[0]
            for feature in probe.features
            if feature.is_numeric and is_time_proxy(feature.values, times[indices])
        ]
        self.probe = probe.exclude_columns([column or "", *proxy_names])
        # The weights of the two targets, which undo the oversampling of the rarer one.
        counts = np.bincount(self.probe.targets, minlength=2).clip(1)
        self.target_weights = np.bincount(targets, minlength=2).clip(1) / counts

    def score_split(self, masks: tuple[np.ndarray, np.ndarray]) -> Metrics | None:
        """Return the probe's metrics for (training rows, test rows), if both have both targets."""
        train_indices, test_indices = map(np.flatnonzero, masks)
        targets = self.probe.targets[test_indices]
        if not has_both_classes(targets) or not has_both_classes(self.probe.targets[train_indices]):
            return None
        logits = self.probe.fit_predict(train_indices, test_indices).logits
        logits += np.diff(np.log(self.target_weights))
        weights = self.target_weights[targets.astype(int)]
        return {
            "auc": compute_placements(logits, targets)[targets].mean(),
            "log_loss": np.average(compute_log_losses(logits, targets), weights=weights),
            "accuracy": np.average((logits > 0) == targets, weights=weights),
        }

    def score_rolling_origins(self) -> list[Metrics]:
        times = -self.ages
        starts = find_period_starts(times, ORIGINS)
        splits = [
            (times < start, (times >= start) & (times < end))
            for start, end in pairwise([*starts, np.inf])
        ]
        return [metrics for metrics in map_in_parallel(self.score_split, splits) if metrics]

    def choose_period_count(self, aucs: list[float]) -> int:
        """Return the number of periods whose AUC is closest to that of the last two origins."""
        if aucs[-1] > np.mean(aucs[:-1]) - MAX_LAST_PERIOD_DEFICIT:
            return 1
        errors = {1: abs(aucs[-1] - np.mean(aucs[-2:]))}
        for period_count in PERIOD_COUNTS:
            is_test = interleave_periods(self.ages, period_count) < HELD_OUT_FRACTION
            if metrics := self.score_split((~is_test, is_test)):
                errors[period_count] = abs(metrics["auc"] - np.mean(aucs[-2:]))
        return min(errors, key=errors.__getitem__)

    def find_unstable_column(self) -> str | None:
        """Return a column without which later rows get significantly better scores."""
        times = np.where(np.isfinite(self.ages), -self.ages, np.nan)
        logits, gains = predict_forward(self.probe, times)
        features = [self.probe.features[index] for index in np.argsort(-gains, kind="stable")]
        names = list(dict.fromkeys(feature.columns[0] for feature in features))

        def measure_harm(name: str) -> Optimism:
            reduced_logits = predict_forward(self.probe.exclude_columns([name]), times).logits
            return compare_predictions(reduced_logits, logits, self.probe.targets)

        candidates = names[: min(MAX_TESTED_COLUMNS, len(names) - 1)]
        harms = dict(zip(candidates, map_in_parallel(measure_harm, candidates), strict=True))
        harmful_names = [
            name for name, harm in harms.items() if harm.is_significant and harm.auc_gap > 0
        ]
        return max(harmful_names, key=lambda name: harms[name].loss_gap, default=None)


def add_period_estimates(sample: ProbeSample, plan: SplitPlan) -> SplitPlan:
    """Return the temporal `plan` with its `period_deviations`.

    A detected plan also gets its `period_count` and `unstable_column`.
    """
    scorer = _PeriodScorer(sample, plan.column)
    if plan.evidence and (name := scorer.find_unstable_column()):
        plan = plan.model_copy(update={"unstable_column": name})
        scorer.probe = scorer.probe.exclude_columns([name])
    scores = scorer.score_rolling_origins()
    if len(scores) < 2:
        return plan
    series = {name: [metrics[name] for metrics in scores] for name in scores[0]}
    deviations = {name: float(np.std(values, ddof=1)) for name, values in series.items()}
    period_count = scorer.choose_period_count(series["auc"]) if plan.evidence else 1
    return plan.model_copy(update={"period_deviations": deviations, "period_count": period_count})
