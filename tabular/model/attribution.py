"""Attribute a prediction to its features, by integrated gradients (Sundararajan et al., 2017).

The path is the straight line from a reference row to the explained row, in the space of the first
layer's input. On each segment of it, a unit's gradient is replaced by its secant slope, as in
DeepLIFT, so the attributions sum exactly to the difference in log-odds.
"""

from typing import NamedTuple

import numpy as np

from tabular.data.scan.describe import decode_float32
from tabular.data.values.encode import Batch
from tabular.model.ensemble import Ensemble
from tabular.model.network import MIN_ROWS_PER_CHUNK, Network, silu
from tabular.model.preprocessing import PreprocessedFeatures
from tabular.schema import Column, Profile, Schema
from tabular.util import blas

INTEGRATION_STEPS = 4
MIN_SECANT_WIDTH = 1e-2  # float32 rounding error dominates the slope of a narrower secant
LOG_SECANT_WIDTH_RANGE = (1e-9, 1e30)
MASKED_LOGIT = -1e30  # finite, so that differences of masked logits are not NaN
MEDIAN_DECILE_INDEX = 4


def _get_reference_value(column: Column, profile: Profile) -> float | str | None:
    column_profile = profile.columns[column.name]
    missing_count = column_profile.missing or 0
    if column.kind == "categorical":
        value_counts = column_profile.top or {}
        mode, mode_count = max(value_counts.items(), key=lambda item: item[1], default=("", 0))
        return mode if mode_count > missing_count else None
    if not column_profile.deciles or 2 * missing_count > profile.rows:
        return None
    median = column_profile.deciles[MEDIAN_DECILE_INDEX]
    if column.kind == "date":
        return str(np.datetime64(round(median), "s"))
    return decode_float32(median - column.offset, 1, column.offset)


def build_reference_row(schema: Schema, profile: Profile) -> dict[str, float | str | None]:
    """Return each feature's median or mode; None for text, and if missing is more frequent."""
    return {column.name: _get_reference_value(column, profile) for column in schema.features}


def _compute_silu_secants(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return the secant slope of SiLU between `start` and `end`."""
    midpoint = (start + end) / 2
    half_width = np.copysign(np.maximum(np.abs(end - midpoint), MIN_SECANT_WIDTH / 2), end - start)
    return (silu(midpoint + half_width) - silu(midpoint - half_width)) / (2 * half_width)


def _compute_log_exp_secants(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return the logarithm of the secant slope of exp between `start` and `end`."""
    width = np.abs(end - start).clip(*LOG_SECANT_WIDTH_RANGE)
    return np.maximum(start, end) + np.log(-np.expm1(-width) / width)


def _compute_log_odds_slopes(
    start_logits: np.ndarray, end_logits: np.ndarray, is_target: np.ndarray
) -> np.ndarray:
    """Return the secant slope of the target class's one-vs-rest log-odds for each logit.

    All arrays have shape [row, class].
    """
    relative_logits = [
        np.where(is_target, MASKED_LOGIT, logits - logits[is_target][:, None].astype(float))
        for logits in (start_logits, end_logits)
    ]
    log_sums = [np.logaddexp.reduce(logits, 1, keepdims=True) for logits in relative_logits]
    fractions = np.exp(
        _compute_log_exp_secants(*relative_logits) - _compute_log_exp_secants(*log_sums)
    )
    return np.where(is_target, fractions.sum(1, keepdims=True), -fractions).astype(np.float32)


class _IntegrationPath(NamedTuple):
    """One network's values along the path from the reference row to each explained row."""

    input_deltas: np.ndarray  # [row, input]: the end of the path minus its start
    preactivations: list[list[np.ndarray]]  # by point, then by layer; the last layer is the logits


def _compute_path(network: Network, features: PreprocessedFeatures) -> _IntegrationPath:
    """Evaluate `network` along the path. The first row of `features` is the reference row."""
    inputs = network.embed_features(features)
    input_deltas = inputs[1:] - inputs[:1]
    start_products = inputs[:1] @ network.kernels[0]
    product_deltas = input_deltas @ network.kernels[0]
    preactivations = [
        network.compute_preactivations(start_products + product_deltas * step / INTEGRATION_STEPS)
        for step in range(INTEGRATION_STEPS + 1)
    ]
    return _IntegrationPath(input_deltas, preactivations)


def _integrate_path(
    network: Network, path: _IntegrationPath, logit_slopes: list[np.ndarray]
) -> np.ndarray:
    """Backpropagate each step's `logit_slopes`, and return attributions of shape [row, input]."""
    first_kernel, *later_kernels = network.kernels
    output_count = later_kernels[-1].shape[1]  # 1 for two classes
    total_slopes = np.zeros_like(path.preactivations[0][0])
    for step in range(INTEGRATION_STEPS):
        start, end = path.preactivations[step : step + 2]
        slopes = logit_slopes[step][:, -output_count:]
        for layer in reversed(range(len(later_kernels))):
            secants = _compute_silu_secants(start[layer], end[layer])
            slopes = slopes @ later_kernels[layer].T * secants
        total_slopes += slopes
    return path.input_deltas * (total_slopes @ first_kernel.T) / INTEGRATION_STEPS


class IntegratedGradients:
    """Explains the predictions of `ensemble` relative to `reference_row`, a batch of one row."""

    def __init__(self, ensemble: Ensemble, reference_row: Batch) -> None:
        self.ensemble = ensemble
        self.reference_row = reference_row
        self.column_names = [column.name for column in ensemble.schema.features]
        network = ensemble.members[0]
        # Sorted by feature, each feature's inputs are one range for `np.add.reduceat`.
        feature_indices = network.embedding.compute_feature_indices(ensemble.schema)
        self._input_order = np.argsort(feature_indices, kind="stable")
        self._feature_starts = np.searchsorted(
            feature_indices[self._input_order], np.arange(len(self.column_names))
        )
        # The paths of all members are in memory together.
        rows_per_chunk = network.rows_per_chunk // len(ensemble.members)
        self._rows_per_chunk = max(rows_per_chunk, MIN_ROWS_PER_CHUNK)

    def compute_attributions(self, rows: Batch, target_classes: np.ndarray) -> np.ndarray:
        """Return attributions of shape [row, feature], in log-odds of each row's target class."""
        attributions = np.zeros((rows.row_count, len(self.column_names)), np.float32)
        with blas.limit_blas_threads():
            for start in range(0, rows.row_count, self._rows_per_chunk):
                chunk = slice(start, start + self._rows_per_chunk)
                by_input = self._attribute_to_inputs(rows.take(chunk), target_classes[chunk])
                attributions[chunk] = np.add.reduceat(
                    by_input[:, self._input_order], self._feature_starts, axis=1
                )
        return attributions

    def _attribute_to_inputs(self, rows: Batch, target_classes: np.ndarray) -> np.ndarray:
        """Return attributions to the first layer's inputs, summed over the members."""
        ensemble = self.ensemble
        # In one batch with the reference row, equal cells round equally and so contribute 0.
        batch = Batch.concatenate([self.reference_row, rows])
        features = ensemble.members[0].preprocess_rows(batch)
        paths = [_compute_path(member, features) for member in ensemble.members]

        # With more than two classes, log-odds are nonlinear in the logits, so average those first.
        logits = [
            ensemble.average_logits([path.preactivations[point][-1] for path in paths])
            for point in range(INTEGRATION_STEPS + 1)
        ]
        is_target = target_classes[:, None] == np.arange(len(ensemble.schema.classes))
        logit_slopes = [
            _compute_log_odds_slopes(logits[step], logits[step + 1], is_target)
            for step in range(INTEGRATION_STEPS)
        ]
        attributions = np.zeros_like(paths[0].input_deltas)
        for member, weight, path in zip(
            ensemble.members, ensemble.normalized_weights, paths, strict=True
        ):
            attributions += weight * _integrate_path(member, path, logit_slopes)
        return attributions
