"""Tell exact duplicates that are copies from those that occur by chance."""

import numpy as np

from tabular.data.scan.describe import DatasetProfile
from tabular.data.split.columns import compute_chance_agreement

MAX_DUPLICATE_PROBABILITY = 0.2  # above this, exact duplicates are expected by chance
NEGLIGIBLE_PROBABILITY = 1e-6
AGREEMENT_SAMPLE_ROWS = 5_000


def estimate_duplicate_probability(dataset: DatasetProfile) -> float:
    """Estimate the probability that a row has an exact duplicate if the features are independent.

    It is high if there are few features with few values, so that rows repeat by chance.
    """
    sample = dataset.sample
    stride = max(sample.row_count // AGREEMENT_SAMPLE_ROWS, 1)
    expected_duplicate_count = float(dataset.profile.rows)
    for values in (*sample.numeric.T, *sample.codes.T, sample.words.sum(1)):
        expected_duplicate_count *= compute_chance_agreement(values[::stride])
        if expected_duplicate_count < NEGLIGIBLE_PROBABILITY:
            break
    return min(expected_duplicate_count, 1.0)


def has_chance_duplicates(dataset: DatasetProfile) -> bool:
    return estimate_duplicate_probability(dataset) > MAX_DUPLICATE_PROBABILITY


def find_unique_row_indices(dataset: DatasetProfile) -> np.ndarray:
    """Return the sorted index of one occurrence of each distinct row in `dataset.sample`."""
    row_keys = dataset.compute_row_keys(dataset.statistics.sample_row_hashes)
    # Taking the first would move the frequent rows to the start, which looks like drift.
    order = np.random.default_rng(0).permutation(len(row_keys))
    return np.sort(order[np.unique(row_keys[order], return_index=True)[1]])
