"""The content of models/step-N.npz.

Its keys are "averaging_weights", "member_<index>/<variable name>" and RANK_ARRAY_KEYS.
"""

from typing import NamedTuple

import numpy as np

from tabular.metrics.ranking import RankedScores
from tabular.model.embedding import Weights

AVERAGING_WEIGHTS_KEY = "averaging_weights"
RANK_ARRAY_KEYS = [f"held_out/{name}" for name in RankedScores._fields]


def _format_member_prefix(member_index: int) -> str:
    return f"member_{member_index}/"


def read_validation_ranks(arrays: dict[str, np.ndarray]) -> RankedScores | None:
    ranks = [arrays[key] for key in RANK_ARRAY_KEYS if key in arrays]
    return RankedScores(*ranks) if ranks else None


class StoredModel(NamedTuple):
    """The weights of an ensemble. A checkpoint's model has one member."""

    member_weights: list[Weights]
    averaging_weights: list[float]  # one for each member
    validation_ranks: RankedScores | None  # the positive class's scores, if there are two classes

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> StoredModel:
        averaging_weights = arrays[AVERAGING_WEIGHTS_KEY].tolist()
        member_weights = [
            {
                key.removeprefix(prefix): array
                for key, array in arrays.items()
                if key.startswith(prefix)
            }
            for prefix in map(_format_member_prefix, range(len(averaging_weights)))
        ]
        return cls(member_weights, averaging_weights, read_validation_ranks(arrays))

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = {AVERAGING_WEIGHTS_KEY: np.array(self.averaging_weights, float)}
        for member_index, weights in enumerate(self.member_weights):
            prefix = _format_member_prefix(member_index)
            arrays |= {prefix + name: array for name, array in weights.items()}
        if self.validation_ranks:
            arrays.update(zip(RANK_ARRAY_KEYS, self.validation_ranks, strict=True))
        return arrays
