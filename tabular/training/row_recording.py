"""Record the hashes of a run's rows, by which `evaluate` and warm starts recognize them."""

import numpy as np

from tabular.data.scan.describe import DatasetProfile
from tabular.data.scan.seen_rows import MAX_STORED_HASHES, SeenRows, compute_row_hashes
from tabular.data.scan.sketches import HashCounts
from tabular.data.split.assignment import TRAIN_ROLE
from tabular.data.store.training_data import TrainingData
from tabular.data.values.encode import Batch
from tabular.run.recorded_rows import RecordedRows
from tabular.util.parallel import map_in_parallel

MAX_CHANCE_REPEATS = 0.01  # expected for one row; a repeat of a less likely row is a copy
RAREST_VALUE_COUNT = 3  # more would compound the error of assuming independent features
MAX_COPY_CONFLICT_FRACTION = 0.05  # copies have the same label, unlike chance repeats
MIN_COPY_RATE = 0.01  # a lower rate of copies is normal, and counts as chance
MAX_TESTED_REPEATS = 1_000


def _estimate_copy_fraction(sample: Batch, row_count: int) -> float:
    """Return the fraction of the repeated rows of `sample` that chance does not explain.

    `row_count` is the size of the data. Without this correction, oversampled training rows would
    make an overlap look like chance.
    """
    _, first_indices, group_indices, group_sizes = np.unique(
        compute_row_hashes(sample), return_index=True, return_inverse=True, return_counts=True
    )
    indices = np.flatnonzero(group_sizes[group_indices] > 1)
    if not len(indices):
        return 0.0
    indices = indices[:: len(indices) // MAX_TESTED_REPEATS + 1]
    groups = group_indices[indices]
    frequencies = []
    for values in (*sample.numeric.T, *sample.codes.T, sample.words.sum(1)):
        ordered = np.sort(values)
        value_counts = ordered.searchsorted(values[indices], "right")
        value_counts -= ordered.searchsorted(values[indices])
        frequencies.append((value_counts - group_sizes[groups] + 1) / sample.row_count)
    probabilities = np.sort(frequencies, axis=0)[:RAREST_VALUE_COUNT].prod(0)
    is_copy = row_count * probabilities < MAX_CHANCE_REPEATS
    has_conflict = sample.labels[indices] != sample.labels[first_indices[groups]]
    if has_conflict[is_copy].sum() > MAX_COPY_CONFLICT_FRACTION * is_copy.sum():
        return 0.0
    return float(is_copy.mean())


def _count_hashes(data: TrainingData) -> tuple[HashCounts, HashCounts]:
    """Return the hash counts of all rows and of the training set, from one pass."""
    all_counts = HashCounts(MAX_STORED_HASHES)
    training_counts = HashCounts(MAX_STORED_HASHES)
    start = 0
    for hashes in map_in_parallel(compute_row_hashes, data.iter_batches()):
        roles = data.assignment.read_roles(np.arange(start, start + len(hashes)))
        start += len(hashes)
        all_counts.add_hashes(hashes)
        training_counts.add_hashes(hashes[roles == TRAIN_ROLE])
    return all_counts, training_counts


def record_rows(dataset: DatasetProfile, data: TrainingData, inherited: SeenRows) -> RecordedRows:
    """Hash the rows of `data`. `inherited` are those that its warm-start model has seen."""
    if data.has_exact_values:
        all_counts, training_counts = _count_hashes(data)
        weight = 1.0
    else:  # only the scan's sample has the values that a later reader will parse
        all_counts = HashCounts(MAX_STORED_HASHES)
        all_counts.add_hashes(compute_row_hashes(dataset.sample))
        training_counts = HashCounts(MAX_STORED_HASHES)
        training_counts.add_hashes(compute_row_hashes(data.sample))
        weight = data.rows / dataset.sample.row_count
    hashes, counts = all_counts.to_arrays()
    is_training = np.isin(hashes, training_counts.to_arrays()[0], assume_unique=True)

    # The Good-Turing estimate: a new row repeats as often as each row repeats another.
    repeat_rate = float(np.average(counts > 1, weights=counts))
    copy_fraction = _estimate_copy_fraction(dataset.sample, data.rows)
    chance_rate = max(repeat_rate * (1 - copy_fraction), min(repeat_rate, MIN_COPY_RATE))
    if data.warm_start_overlap and not data.warm_start_overlap.is_detected:
        chance_rate += (1 - chance_rate) * data.warm_start_overlap.fraction

    def select_rows(mask: np.ndarray) -> SeenRows:
        weights = np.full(mask.sum(), weight, np.float32)
        return SeenRows(hashes[mask], weights, all_counts.max_hash, chance_rate)

    return RecordedRows(inherited, select_rows(is_training), select_rows(~is_training))
