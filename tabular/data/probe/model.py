"""The probe: a binary gradient-boosted classifier that takes milliseconds to fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tabular.data.probe.features import (
    Feature,
    compute_class_aucs,
    discretize_feature,
    exclude_columns,
)
from tabular.data.scan.sketches import hash_uint64
from tabular.data.values.hashing import WORD_PADDING

MAX_ROWS = 6_000
MAX_FEATURES = 32
TREE_COUNT = 20
BOOSTER_PARAMETERS = {
    "objective": "binary:logistic",
    "learning_rate": 0.3,
    "max_depth": 6,
    "max_bin": 64,
    "nthread": 1,  # the result must not depend on the machine; probes run in parallel instead
}
ENCODING_FOLD_COUNT = 4
ENCODING_PRIOR_ROWS = 2  # for each slot, since the errors of all the words add up


class ProbePredictions(NamedTuple):
    logits: np.ndarray  # for each test row
    gains: np.ndarray  # for each feature, the total reduction in loss from its splits


@dataclass(frozen=True)
class Probe:
    """The task of predicting the boolean `targets` from `features`."""

    features: Sequence[Feature]
    targets: np.ndarray

    def take(self, indices: np.ndarray) -> Probe:
        return Probe([feature.take(indices) for feature in self.features], self.targets[indices])

    def exclude_columns(self, names: Sequence[str]) -> Probe:
        return Probe(exclude_columns(self.features, names), self.targets)

    def select_features(self) -> Probe:
        """Keep the MAX_FEATURES features that are the most predictive by themselves."""
        if len(self.features) <= MAX_FEATURES:
            return self
        sample = self.take(sample_blocks(np.arange(len(self.targets)), self.targets))
        labels = sample.targets.astype(int)
        aucs = [
            compute_class_aucs(discretize_feature(feature), labels, 2)[1]
            for feature in sample.features
        ]
        indices = np.sort(np.argsort(aucs, kind="stable")[-MAX_FEATURES:])
        return Probe([self.features[index] for index in indices], self.targets)

    def fit_predict(self, train_indices: np.ndarray, test_indices: np.ndarray) -> ProbePredictions:
        """Fit a model on the rows at `train_indices`, and score those at `test_indices`."""
        import xgboost  # only the data checks need it

        if not self.features:
            return ProbePredictions(np.zeros(len(test_indices)), np.zeros(0))
        targets = self.targets[train_indices]
        indices = np.concatenate([train_indices, test_indices])
        columns = [
            feature.values[indices]
            if feature.is_numeric
            else _encode_target_means(feature.values[indices], targets)
            for feature in self.features
        ]
        limit = np.finfo(np.float32).max  # XGBoost rejects infinity
        matrix = np.column_stack(columns).astype(np.float32).clip(-limit / 4, limit / 4)
        train_matrix, test_matrix = np.split(matrix, [len(targets)])
        data = xgboost.QuantileDMatrix(
            train_matrix, targets, max_bin=BOOSTER_PARAMETERS["max_bin"], nthread=1
        )
        prior = (targets.sum() + 1) / (len(targets) + 2)
        booster = xgboost.train(BOOSTER_PARAMETERS | {"base_score": prior}, data, TREE_COUNT)
        gains = booster.get_score(importance_type="total_gain")
        return ProbePredictions(
            booster.inplace_predict(test_matrix, predict_type="margin").astype(float),
            np.array([gains.get(f"f{index}", 0) for index in range(len(columns))]),
        )

    def cross_predict(self, is_first_fold: np.ndarray) -> ProbePredictions:
        """Score each of two folds with a model that is fitted on the other."""
        first, second = np.flatnonzero(is_first_fold), np.flatnonzero(~is_first_fold)
        logits = np.empty(len(self.targets))
        logits[first], first_gains = self.fit_predict(second, first)
        logits[second], second_gains = self.fit_predict(first, second)
        return ProbePredictions(logits, first_gains + second_gains)


def _encode_target_means(codes: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Replace `codes`, of shape [row_count, slot_count], by their mean target, summed over slots.

    `targets` belong to the first rows. Those rows get out-of-fold means, so none sees its own.
    """
    train_count = len(targets)
    folds = np.full(len(codes), ENCODING_FOLD_COUNT)
    folds[:train_count] = hash_uint64(np.arange(train_count)) % ENCODING_FOLD_COUNT
    distinct_codes, indices = np.unique(codes, return_inverse=True)
    cells = indices.reshape(codes.shape) * (ENCODING_FOLD_COUNT + 1) + folds[:, None]

    def sum_other_folds(weights: np.ndarray) -> np.ndarray:
        sums = np.bincount(
            cells[:train_count].ravel(),
            weights.repeat(codes.shape[1]),
            len(distinct_codes) * (ENCODING_FOLD_COUNT + 1),
        ).reshape(len(distinct_codes), -1)
        return (sums.sum(1, keepdims=True) - sums).ravel()

    means = sum_other_folds(targets - targets.mean())
    means /= sum_other_folds(np.ones(train_count)) + ENCODING_PRIOR_ROWS * codes.shape[1]
    is_token = (codes != WORD_PADDING) | (np.arange(codes.shape[1]) == 0)
    return (means[cells] * is_token).sum(1)


def draw_uniform(keys: np.ndarray) -> np.ndarray:
    """Return a reproducible random number in [0, 1] for each integer in `keys`."""
    return hash_uint64(keys) / 2**64


def sample_blocks(blocks: np.ndarray, targets: np.ndarray, row_count: int = MAX_ROWS) -> np.ndarray:
    """Return the sorted indices of up to `row_count` rows, in whole `blocks`.

    Blocks with a row of the rarer target are oversampled, so that it gets about half the rows.
    """
    blocks = np.unique(blocks, return_inverse=True)[1]
    is_rare = targets == (targets.mean() < 0.5)
    has_rare_row = (np.bincount(blocks, is_rare) > 0)[blocks]
    weight = max(1 / max(has_rare_row.mean(), 1e-9) - 1, 1)
    priorities = draw_uniform(blocks) / np.where(has_rare_row, weight, 1)
    return np.sort(np.argsort(priorities, kind="stable")[:row_count])
