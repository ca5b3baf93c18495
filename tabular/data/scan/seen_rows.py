"""Recognize the rows that a model was trained on, from a bounded set of row hashes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tabular.data.scan.sketches import MAX_HASH, hash_uint64
from tabular.data.values.encode import Batch

MAX_STORED_HASHES = 500_000
MIN_UNSEEN_ROWS = 20  # to compute metrics on, if most rows are excluded
MIN_EXPECTED_MATCHES = 20  # if every row were seen, for a sample to rule that out
MAX_CHANCE_RATE = 0.9  # above it, a match says nothing about a row
MIN_OVERLAP_Z_SCORE = 3
# New rows from a shifted population can repeat more often than the training rows did.
CHANCE_RATE_TOLERANCE = 0.5


def compute_row_hashes(rows: Batch) -> np.ndarray:
    """Hash each row's model input, which is the same for any file format and column order.

    A warm start keeps the encoding, so its hashes are comparable with its starting model's.
    """
    numbers = rows.numeric + 0  # turns -0.0 into 0.0
    numbers[np.isnan(numbers)] = np.nan  # one bit pattern
    cells = np.hstack([values.view(np.uint32) for values in (numbers, rows.codes, rows.words)])
    multipliers = hash_uint64(np.arange(cells.shape[1])) | np.uint64(1)
    return hash_uint64(np.einsum("ij,j->i", cells, multipliers))


class SeenRows(NamedTuple):
    """A set of row hashes. It is a bottom-k sample: hashes above `max_hash` are left out.

    A weight above 1 marks a hash from a uniform sample of rows, and is the inverse of its
    sampling fraction. Such hashes measure an overlap, but do not identify the rows outside it.
    """

    hashes: np.ndarray = np.zeros(0, np.uint64)  # distinct, in ascending order
    weights: np.ndarray = np.zeros(0, np.float32)
    max_hash: int = MAX_HASH
    chance_rate: float = 0.0  # the probability that a new row equals one of the set
    is_complete: bool = True  # False if the model has also seen rows that were not recorded

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], prefix: str) -> SeenRows:
        hashes, weights, *scalars = (arrays[f"{prefix}/{name}"] for name in cls._fields)
        return cls(hashes, weights, *(scalar.item() for scalar in scalars))

    def to_arrays(self, prefix: str) -> dict[str, np.ndarray]:
        return {f"{prefix}/{name}": np.asarray(value) for name, value in self._asdict().items()}

    def merge_with(self, other: SeenRows) -> SeenRows:
        """Return the union, reduced to MAX_STORED_HASHES."""
        hashes, indices = np.unique(np.append(self.hashes, other.hashes), return_index=True)
        max_hash = min(self.max_hash, other.max_hash)
        if len(hashes) > MAX_STORED_HASHES:
            max_hash = min(max_hash, int(hashes[MAX_STORED_HASHES - 1]))
        is_kept = hashes <= max_hash
        return SeenRows(
            hashes[is_kept],
            np.append(self.weights, other.weights)[indices[is_kept]],
            max_hash,
            max(self.chance_rate, other.chance_rate),
            self.is_complete and other.is_complete,
        )

    def look_up_weights(self, hashes: np.ndarray) -> np.ndarray:
        """Return the weight of each of `hashes`: 0 if it is absent, NaN if above `max_hash`."""
        weights = np.where(hashes <= self.max_hash, 0, np.nan)
        if len(self.hashes):
            order = np.argsort(hashes)  # sorted queries are several times as fast
            indices = self.hashes.searchsorted(hashes[order]).clip(max=len(self.hashes) - 1)
            is_match = self.hashes[indices] == hashes[order]
            weights[order[is_match]] = self.weights[indices[is_match]]
        return weights

    def select_unseen_rows(self, rows: Batch) -> Batch:
        """Return the `rows` that are known not to be in the set."""
        return rows.take(self.look_up_weights(compute_row_hashes(rows)) == 0)


UNRECORDED_ROWS = SeenRows(is_complete=False)


@dataclass
class Overlap:
    """Measures how many rows of a stream are in `seen_rows`."""

    seen_rows: SeenRows
    row_count: int = 0
    checked_count: int = 0  # rows whose hash is at most `seen_rows.max_hash`
    _match_count: float = 0.0  # estimated, if a weight exceeds 1
    _match_count_variance: float = 0.0

    def add_rows(self, rows: Batch) -> np.ndarray:
        """Count `rows`, and return a mask of those that are known to be unseen."""
        self.row_count += rows.row_count
        if self.seen_rows.chance_rate > MAX_CHANCE_RATE:
            return np.ones(rows.row_count, bool)
        weights = self.seen_rows.look_up_weights(compute_row_hashes(rows))
        checked_weights = weights[~np.isnan(weights)]
        self.checked_count += len(checked_weights)
        self._match_count += float(checked_weights.sum())
        self._match_count_variance += float((checked_weights * (checked_weights - 1)).sum())
        return weights == 0

    @property
    def fraction(self) -> float:
        """The fraction of the rows that equal a seen row."""
        return min(self._match_count / max(self.checked_count, 1), 1.0)

    @property
    def is_detected(self) -> bool:
        """Whether `fraction` is significantly above the rate of chance repeats."""
        if not self._match_count:
            return False
        seen_count = len(self.seen_rows.hashes)
        chance_rate = self.seen_rows.chance_rate
        # Both rates are estimates. A rate below 1 / seen_count cannot be told from 0.
        variance = max(chance_rate * (1 - chance_rate), 1 / (seen_count + 100))
        variance *= 1 / self.checked_count + 1 / seen_count
        variance += self._match_count_variance / self.checked_count**2
        tolerance = CHANCE_RATE_TOLERANCE * chance_rate * (1 - chance_rate)
        return self.fraction - chance_rate > max(MIN_OVERLAP_Z_SCORE * variance**0.5, tolerance)

    @property
    def is_estimated(self) -> bool:
        return self.checked_count < self.row_count or self._match_count_variance > 0

    def can_be_excluded(self, remaining_count: int) -> bool:
        """Return whether the masks of `add_rows`, which leave `remaining_count` rows, are usable.

        A match in a uniform sample implies other seen rows, which the masks miss.
        """
        has_enough_rows = remaining_count >= min(MIN_UNSEEN_ROWS, self.row_count / 2)
        return has_enough_rows and not self._match_count_variance

    @property
    def skip_reason(self) -> str | None:
        """Why an overlap that was not detected cannot be ruled out, or None if it can."""
        seen_rows = self.seen_rows
        if seen_rows.chance_rate > MAX_CHANCE_RATE:
            return "The features have so few distinct values that rows repeat by chance."
        if not seen_rows.is_complete:
            return "The run has no record of some or all of the rows that it was trained on."
        expected_matches = self.checked_count / seen_rows.weights.max(initial=1)
        if expected_matches < min(MIN_EXPECTED_MATCHES, self.row_count):
            return "The rows are too few to compare with the run's sample of its training rows."
        return None
