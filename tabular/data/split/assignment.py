"""Store each row's role as one byte on disk, so that all readers and workers agree on it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

TRAIN_ROLE = 0
VALIDATION_ROLE = 1
CONTROL_ROLE = 2  # held out at random, to measure the optimistic bias of a random split
PURGED_ROLE = 3  # derived from validation rows, so only the refit trains on it
ROLE_COUNT = 4

GOLDEN_RATIO_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio


def map_to_unit_interval(integers: np.ndarray, seed: int) -> np.ndarray:
    """Map `integers` to [0, 1) with the golden-ratio sequence, offset at random by `seed`.

    The sequence has low discrepancy: any range of consecutive integers is spread evenly.
    """
    offset = np.random.default_rng(seed).integers(2**64, dtype=np.uint64)
    fixed_point = integers.astype(np.uint64) * GOLDEN_RATIO_MULTIPLIER + offset
    fixed_point >>= np.uint64(11)  # keep the 53 bits that a float64 represents exactly
    return fixed_point / 2**53


@dataclass(frozen=True)
class SplitAssignment:
    """The roles stored at `path`. If `path` is None, every row is a training row."""

    path: Path | None = None

    def read_roles(self, row_indices: np.ndarray) -> np.ndarray:
        if self.path is None:
            return np.full(len(row_indices), TRAIN_ROLE, np.uint8)
        # Map the file on each call, because pages that stay mapped count as resident memory.
        return np.asarray(np.memmap(self.path, np.uint8, "r")[row_indices])
