"""Measure how much a random split overstates the score of another split.

Both splits score the same test rows, with training sets of the same size. They differ only in
whether the neighbors of a test row, in time or in its group, are in the training set.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from tabular.data.probe.features import Feature
from tabular.data.probe.model import MAX_ROWS, Probe, ProbePredictions, draw_uniform, sample_blocks

# The standard errors cover the test rows only. Without dependence, z has a deviation of about 1.3.
MIN_Z_SCORE = 4.0
MIN_COLUMN_Z_SCORE = 3.0  # a time or key column is evidence by itself
# A smaller gap is not worth a split that is noisier and needs a refit.
MIN_AUC_GAP = 0.02
MIN_LOSS_GAP = 0.05  # relative to the label's entropy
MIN_CLASS_ROWS = 10
MIN_BLOCK_ROW_LIMIT = 8
FORWARD_ORIGINS = (0.5, 0.75)  # as fractions of the rows in time order


class Optimism(NamedTuple):
    """The probe's scores on the same rows, with and without their neighbors in training."""

    random_auc: float = 0.5
    held_out_auc: float = 0.5
    auc_z_score: float = 0.0
    loss_gap: float = 0.0
    loss_z_score: float = 0.0
    min_z_score: float = MIN_Z_SCORE

    @property
    def auc_gap(self) -> float:
        return self.random_auc - self.held_out_auc

    @property
    def is_significant(self) -> bool:
        return (self.auc_gap > MIN_AUC_GAP and self.auc_z_score > self.min_z_score) or (
            self.loss_gap > MIN_LOSS_GAP and self.loss_z_score > self.min_z_score
        )

    @property
    def is_inconclusive(self) -> bool:
        """Whether more rows might make the gap significant."""
        z_score = max(self.auc_z_score, self.loss_z_score)
        return not self.is_significant and z_score > self.min_z_score / 2


def has_both_classes(targets: np.ndarray) -> bool:
    return bool(MIN_CLASS_ROWS <= targets.sum() <= len(targets) - MIN_CLASS_ROWS)


def compute_placements(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the fraction of the other class that each row is ranked correctly against.

    The mean over either class is the AUC (DeLong et al., 1988).
    """
    scores = pd.Series(logits)
    lower_counts = (scores.rank() - scores.groupby(targets).rank()).to_numpy()
    return np.where(targets, lower_counts / (~targets).sum(), 1 - lower_counts / targets.sum())


def _compute_auc_variance(placements: np.ndarray, targets: np.ndarray) -> float:
    return sum(placements[mask].var() / mask.sum() for mask in (targets, ~targets))


def compute_log_losses(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, np.where(targets, -logits, logits))


def compare_predictions(
    random_logits: np.ndarray, held_out_logits: np.ndarray, targets: np.ndarray
) -> Optimism:
    """Test the paired differences in AUC and in log loss, on the rows that have logits."""
    is_test = np.isfinite(held_out_logits)
    random_logits = random_logits[is_test]
    held_out_logits = held_out_logits[is_test]
    targets = targets[is_test]
    if not has_both_classes(targets):
        return Optimism()
    random_placements = compute_placements(random_logits, targets)
    held_out_placements = compute_placements(held_out_logits, targets)
    differences = random_placements - held_out_placements
    auc_variance = _compute_auc_variance(differences, targets)
    loss_gaps = compute_log_losses(held_out_logits, targets)
    loss_gaps -= compute_log_losses(random_logits, targets)
    priors = np.array([targets.mean(), 1 - targets.mean()])
    return Optimism(
        random_auc=float(random_placements[targets].mean()),
        held_out_auc=float(held_out_placements[targets].mean()),
        auc_z_score=float(differences[targets].mean() / max(auc_variance**0.5, 1e-9)),
        loss_gap=float(loss_gaps.mean() / -(priors @ np.log(priors))),
        loss_z_score=float(loss_gaps.mean() * len(targets) ** 0.5 / max(loss_gaps.std(), 1e-9)),
    )


def compare_with_all_rows(
    random_logits: np.ndarray, held_out_logits: np.ndarray, targets: np.ndarray
) -> Optimism:
    """Test the random split's AUC on all rows against the AUC on the rows that have logits.

    The first also counts telling one period from another, which is of no use on new rows.
    """
    is_test = np.isfinite(held_out_logits)
    if not has_both_classes(targets[is_test]):
        return Optimism()
    aucs = []
    variance = 1e-18
    for logits, labels in ((random_logits, targets), (held_out_logits[is_test], targets[is_test])):
        placements = compute_placements(logits, labels)
        aucs.append(float(placements[labels].mean()))
        variance += _compute_auc_variance(placements, labels)
    return Optimism(aucs[0], aucs[1], auc_z_score=(aucs[0] - aucs[1]) / variance**0.5)


def measure_block_optimism(probe: Probe, blocks: np.ndarray, is_feature: bool = False) -> Optimism:
    """Compare a random split with holding out whole `blocks`, which has an integer for each row.

    If `is_feature`, the random split can also memorize each block, as an embedding would.
    """
    blocks = np.unique(blocks, return_inverse=True)[1]
    order = np.argsort(draw_uniform(np.arange(len(blocks))))
    ranks = np.empty(len(blocks), int)  # a random order within each block
    ranks[order] = pd.Series(blocks[order]).groupby(blocks[order]).cumcount()
    row_limit = max(MAX_ROWS // (blocks.max() + 1), MIN_BLOCK_ROW_LIMIT)
    indices = np.flatnonzero(ranks < row_limit)
    indices = indices[sample_blocks(blocks[indices], probe.targets[indices])]
    probe = probe.take(indices)
    if not has_both_classes(probe.targets):
        return Optimism()

    blocks = blocks[indices]
    # Alternating within a block separates even a pair of rows.
    block_features = [Feature((), blocks[:, None])] if is_feature else []
    random_probe = Probe([*probe.features, *block_features], probe.targets)
    random_logits = random_probe.cross_predict((ranks[indices] + blocks) % 2 == 0).logits
    held_out_logits = probe.cross_predict(_deal_blocks(blocks, probe.targets)).logits
    return compare_predictions(random_logits, held_out_logits, probe.targets)


def _deal_blocks(blocks: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Divide `blocks` into two folds of similar size and class balance; return the first's mask."""
    _, codes, sizes = np.unique(blocks, return_inverse=True, return_counts=True)
    excess_counts = np.bincount(codes, targets) - sizes * targets.mean()
    order = np.lexsort([draw_uniform(np.arange(len(sizes))), excess_counts])
    return (np.argsort(order) % 2 == 0)[codes]


def find_period_starts(times: np.ndarray, fractions: Sequence[float]) -> np.ndarray:
    """Return the distinct times that have closest to `fractions` of the rows before them."""
    distinct_times, counts = np.unique(times[np.isfinite(times)], return_counts=True)
    if len(distinct_times) < 2:
        return distinct_times[:0]
    preceding_fractions = counts.cumsum()[:-1] / counts.sum()
    indices = np.abs(preceding_fractions[:, None] - fractions).argmin(0)
    return distinct_times[np.unique(indices) + 1]


def predict_forward(probe: Probe, times: np.ndarray) -> ProbePredictions:
    """Score the later half of the rows from earlier `times`. The other rows get NaN."""
    order = np.argsort(draw_uniform(np.arange(len(times))))
    logits = np.full(len(times), np.nan)
    gains = np.zeros(len(probe.features))
    for start, end in pairwise([*find_period_starts(times, FORWARD_ORIGINS), np.inf]):
        train_indices = order[times[order] < start][: len(times) // 2]
        test_indices = np.flatnonzero((times >= start) & (times < end))
        if has_both_classes(probe.targets[train_indices]):
            logits[test_indices], fold_gains = probe.fit_predict(train_indices, test_indices)
            gains += fold_gains
    return ProbePredictions(logits, gains)
