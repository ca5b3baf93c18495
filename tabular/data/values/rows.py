"""Decoded rows, in which categories are still hashes rather than codes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class DecodedRows(NamedTuple):
    numeric_values: np.ndarray  # float32: Schema.numeric_slots, then the weight if there is one
    hashes: np.ndarray  # uint64: categorical columns, Schema.word_slots, then the label

    def take(self, indexer: Any) -> DecodedRows:
        """Select rows by indices, a boolean mask or a slice."""
        return DecodedRows(self.numeric_values[indexer], self.hashes[indexer])

    @staticmethod
    def concatenate(parts: Sequence[DecodedRows]) -> DecodedRows:
        if len(parts) == 1:
            return parts[0]
        return DecodedRows(
            np.concatenate([part.numeric_values for part in parts]),
            np.concatenate([part.hashes for part in parts]),
        )
