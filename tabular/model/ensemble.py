"""An ensemble of networks whose logits are averaged."""

from collections.abc import Sequence

import numpy as np

from tabular.data.values.encode import Batch
from tabular.metrics.calibration import softmax
from tabular.model.network import Network
from tabular.model.preprocessing import PreprocessedFeatures


class Ensemble:
    """One or more networks that differ only in their weights. It is thread-safe.

    Its logits are the mean of the members' logits, weighted by `averaging_weights`, which need
    not sum to 1. `schema`, `scaling` and `hyperparameters` are those of every member.
    """

    def __init__(self, members: Sequence[Network], averaging_weights: Sequence[float]) -> None:
        self.members = list(members)
        self.averaging_weights = list(averaging_weights)
        total_weight = np.float32(sum(averaging_weights))
        self.normalized_weights = np.array(averaging_weights, np.float32) / total_weight
        self.schema = members[0].schema
        self.scaling = members[0].scaling
        self.hyperparameters = members[0].hyperparameters

    def average_logits(self, member_logits: Sequence[np.ndarray]) -> np.ndarray:
        """Return the weighted mean of `member_logits`, which has one array for each member."""
        if len(self.members) == 1:
            return member_logits[0]
        return (self.normalized_weights[:, None, None] * np.array(member_logits)).sum(0)

    def _compute_chunk_logits(self, features: PreprocessedFeatures) -> np.ndarray:
        return self.average_logits(
            [member.run_forward_pass(features)[-1] for member in self.members]
        )

    def compute_logits(self, rows: Batch) -> np.ndarray:
        """Return logits of shape [row, class]. The rows are preprocessed once for all members."""
        return self.members[0].compute_logits_in_chunks(rows, self._compute_chunk_logits)

    def predict_probabilities(self, rows: Batch) -> np.ndarray:
        return softmax(self.compute_logits(rows))
