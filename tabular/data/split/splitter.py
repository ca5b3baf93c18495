"""Assign a role to every row, so that each class is in both the training and the validation set."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tabular.data.scan.describe import DatasetProfile
from tabular.data.scan.sketches import hash_uint64
from tabular.data.split import interpolation, near_duplicates, neighbors, periods
from tabular.data.split.assignment import (
    CONTROL_ROLE,
    PURGED_ROLE,
    ROLE_COUNT,
    TRAIN_ROLE,
    VALIDATION_ROLE,
    map_to_unit_interval,
)
from tabular.data.split.columns import get_column_values, is_numeric_array
from tabular.data.split.plan import SplitPlan
from tabular.data.values import categories
from tabular.data.values.rows import DecodedRows
from tabular.util import disk

MAX_CONTROL_FRACTION = 0.08
MAX_CONTROL_ROWS = 20_000
MAX_TRACKED_DUPLICATES = 2_000_000
MAX_PASSES = 4
MAX_FINITE_RANK = 1e300

# Starts a pass over the data, which yields (rows, row hashes) for each block.
BlockIteratorFactory = Callable[[], Iterator[tuple[DecodedRows, np.ndarray]]]
# For each role, the keys of the groups that get it regardless of their rank.
type RoleOverrides = dict[int, np.ndarray]


class RankedRows(NamedTuple):
    """A block of rows. Low ranks are held out, and rows with one group key are moved together."""

    ranks: np.ndarray
    group_keys: np.ndarray
    labels: np.ndarray


class RowRanker:
    """Ranks rows according to `plan`. Rows that rank below `threshold` are validation rows."""

    def __init__(self, dataset: DatasetProfile, plan: SplitPlan) -> None:
        self.dataset = dataset
        self.plan = plan
        self.decode_schema = dataset.statistics.decode_schema
        self._seen_class_counts = np.zeros(len(dataset.schema.classes), np.int64)
        self.purged_indices = np.zeros(0, int)
        if plan.strategy == "time":
            times = get_column_values(
                plan.column or "", self.decode_schema, dataset.statistics.sample
            )
            self._sorted_times = np.sort(times[np.isfinite(times)])
        if plan.strategy == "originals":
            self._ranks, self.purged_indices = interpolation.rank_original_rows(dataset, plan)
            self.threshold = plan.fraction
        elif plan.strategy == "twins":
            self.feature_space = neighbors.FeatureSpace(dataset.sample)
            self.cluster_centers = near_duplicates.select_cluster_centers(
                dataset, self.feature_space, plan
            )
            self.threshold = plan.radius
        elif plan.strategy in ("group", "time"):
            self.threshold = self._estimate_threshold()
        else:
            self.threshold = plan.fraction

    def _estimate_threshold(self) -> float:
        """Return the rank that holds out closest to `plan.fraction` without separating ties."""
        statistics = self.dataset.statistics
        ranks = self.rank_rows(
            statistics.sample_index, statistics.sample, statistics.sample_row_hashes
        ).ranks
        distinct_ranks, counts = np.unique(ranks, return_counts=True)
        fractions = np.cumsum(counts)[:-1] / len(ranks)
        return distinct_ranks[np.abs(fractions - self.plan.fraction).argmin() + 1]

    def start_pass(self) -> None:
        self._seen_class_counts[:] = 0

    def rank_rows(
        self, row_indices: np.ndarray, rows: DecodedRows, row_hashes: np.ndarray
    ) -> RankedRows:
        """Rank the next block. A stratified split requires the blocks in file order."""
        plan = self.plan
        labels = self.dataset.encoder.encode_label_hashes(rows.hashes[:, -1])
        if plan.groups_duplicates:
            group_keys = self.dataset.compute_row_keys(row_hashes)
        else:
            group_keys = hash_uint64(row_indices)
        if plan.strategy == "group":
            group_keys = self._compute_group_keys(rows, default_keys=group_keys)

        if plan.strategy == "time":
            times = get_column_values(plan.column or "", self.decode_schema, rows)
            ages = periods.compute_relative_ages(times, self._sorted_times)
            ranks = periods.interleave_periods(ages, plan.period_count)
        elif plan.strategy == "last":
            ages = 1 - (row_indices + 0.5) / self.dataset.profile.rows
            ranks = periods.interleave_periods(ages, plan.period_count)
        elif plan.strategy == "originals":
            ranks = self._ranks[row_indices]
        elif plan.strategy == "twins":
            points = self.feature_space.project_rows(self.dataset.encoder.encode_rows(rows))
            ranks = neighbors.compute_min_distances(self.cluster_centers, points)
        elif plan.strategy == "position":
            ranks = map_to_unit_interval(row_indices, plan.seed)
        elif plan.strategy == "group" or plan.groups_duplicates:
            ranks = map_to_unit_interval(hash_uint64(group_keys + np.uint64(plan.seed)), plan.seed)
        else:
            ranks = map_to_unit_interval(self._assign_stratified_indices(labels), plan.seed)
        return RankedRows(ranks, group_keys, labels)

    def _compute_group_keys(self, rows: DecodedRows, default_keys: np.ndarray) -> np.ndarray:
        """Return a hash of the group column, or `default_keys` where its value is missing."""
        values = get_column_values(self.plan.column or "", self.decode_schema, rows)
        if is_numeric_array(values):
            bits = (values + 0).view(np.uint32)  # adding 0 converts -0.0 to 0.0
            return np.where(np.isnan(values), default_keys, hash_uint64(bits))
        is_missing = np.isin(values, categories.hash_null_tokens(self.decode_schema))
        return np.where(is_missing, default_keys, values)

    def _assign_stratified_indices(self, labels: np.ndarray) -> np.ndarray:
        """Return each row's index in the dataset stably sorted by label, and count it as seen.

        A class then has consecutive indices, so the same fraction of every class is held out.
        """
        order = np.argsort(labels.astype(np.int16), kind="stable")
        block_counts = np.bincount(labels, minlength=len(self._seen_class_counts))
        total_counts = np.array(list(self.dataset.profile.labels.values()))
        dataset_starts = np.cumsum(total_counts) - total_counts
        block_starts = np.cumsum(block_counts) - block_counts
        offsets = dataset_starts + self._seen_class_counts - block_starts
        indices = np.empty(len(labels), np.int64)
        indices[order] = np.arange(len(labels)) + offsets[labels[order]]
        self._seen_class_counts += block_counts
        return indices


class _ClassCoverage:
    """For each class, its row count in each role and its lowest- and highest-ranked groups."""

    def __init__(self, class_count: int) -> None:
        self.counts = np.zeros((ROLE_COUNT, class_count), np.int64)
        self.lowest_keys = np.zeros(class_count, np.uint64)
        self.highest_keys = np.zeros(class_count, np.uint64)
        self._min_ranks = np.full(class_count, np.inf)
        self._max_ranks = np.full(class_count, -np.inf)

    def add_block(self, block: RankedRows, roles: np.ndarray) -> None:
        flat_indices = roles.astype(int) * self.counts.shape[1] + block.labels
        np.add.at(self.counts.reshape(-1), flat_indices, 1)

        ranks = block.ranks.astype(float).clip(-MAX_FINITE_RANK, MAX_FINITE_RANK)
        np.minimum.at(self._min_ranks, block.labels, ranks)
        np.maximum.at(self._max_ranks, block.labels, ranks)
        # The last assignment to an element wins, so the opposite orders select different rows
        # from a tie.
        lowest_rows = np.flatnonzero(ranks == self._min_ranks[block.labels])
        highest_rows = np.flatnonzero(ranks == self._max_ranks[block.labels])[::-1]
        self.lowest_keys[block.labels[lowest_rows]] = block.group_keys[lowest_rows]
        self.highest_keys[block.labels[highest_rows]] = block.group_keys[highest_rows]

    def propose_overrides(self, forced_training_keys: np.ndarray) -> RoleOverrides:
        """Return the groups to move so that each class has training and validation rows.

        A class's lowest-ranked group goes to validation, and its highest-ranked group to training.
        They are swapped if the lowest is in `forced_training_keys`, or is a class's only group.
        """
        has_one_group = self.lowest_keys == self.highest_keys
        required_training_keys = np.append(forced_training_keys, self.lowest_keys[has_one_group])
        is_swapped = np.isin(self.lowest_keys, required_training_keys)
        validation_keys = np.where(is_swapped, self.highest_keys, self.lowest_keys)
        training_keys = np.where(is_swapped, self.lowest_keys, self.highest_keys)
        needs_validation_rows = (self.counts[VALIDATION_ROLE] == 0) & ~has_one_group
        needs_training_rows = self.counts[TRAIN_ROLE] == 0
        return {
            VALIDATION_ROLE: validation_keys[needs_validation_rows],
            TRAIN_ROLE: training_keys[needs_training_rows],
        }


def assign_roles(
    dataset: DatasetProfile, plan: SplitPlan, iter_blocks: BlockIteratorFactory, path: Path
) -> None:
    """Write the role of each row to `path`, as one byte.

    This takes one pass, unless a class lacks training or validation rows, or the last rows are
    held out together with their exact duplicates.
    """
    ranker = RowRanker(dataset, plan)
    # Overrides are applied in this order, so training takes precedence.
    overrides = {role: np.zeros(0, np.uint64) for role in (VALIDATION_ROLE, TRAIN_ROLE)}
    for pass_index in range(MAX_PASSES):
        # Duplicates of the last rows precede them in the file, so they are moved in a second pass.
        tracks_duplicates = plan.strategy == "last" and plan.groups_duplicates and pass_index == 0
        proposed = _write_roles(ranker, iter_blocks, overrides, path, tracks_duplicates)
        has_converged = all(np.isin(proposed[role], overrides[role]).all() for role in overrides)
        if plan.strategy == "position" or has_converged:
            return
        overrides = {role: np.union1d(overrides[role], proposed[role]) for role in overrides}


def _write_roles(
    ranker: RowRanker,
    iter_blocks: BlockIteratorFactory,
    overrides: RoleOverrides,
    path: Path,
    tracks_duplicates: bool,
) -> RoleOverrides:
    """Write the roles of one pass to `path`, and return the overrides that another pass needs.

    If `tracks_duplicates`, those are the groups of the validation rows.
    """
    ranker.start_pass()
    coverage = _ClassCoverage(len(ranker.dataset.schema.classes))
    validation_key_chunks: list[np.ndarray] = []
    row_count = 0
    with disk.write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        for rows, row_hashes in iter_blocks():
            row_indices = np.arange(row_count, row_count + len(row_hashes))
            row_count += len(row_hashes)
            block = ranker.rank_rows(row_indices, rows, row_hashes)
            is_control = _select_control_rows(ranker.dataset, ranker.plan, row_indices, row_hashes)
            roles = np.where(is_control, CONTROL_ROLE, TRAIN_ROLE)
            roles[np.isin(row_indices, ranker.purged_indices)] = PURGED_ROLE
            roles[block.ranks < ranker.threshold] = VALIDATION_ROLE
            for role, group_keys in overrides.items():
                roles[np.isin(block.group_keys, group_keys)] = role
            if tracks_duplicates:
                capacity = MAX_TRACKED_DUPLICATES - sum(map(len, validation_key_chunks))
                validation_key_chunks.append(block.group_keys[roles == VALIDATION_ROLE][:capacity])
            coverage.add_block(block, roles)
            file.write(roles.astype(np.uint8).tobytes())
    if validation_key_chunks:
        return overrides | {VALIDATION_ROLE: np.concatenate(validation_key_chunks)}
    return coverage.propose_overrides(overrides[TRAIN_ROLE])


def _select_control_rows(
    dataset: DatasetProfile, plan: SplitPlan, row_indices: np.ndarray, row_hashes: np.ndarray
) -> np.ndarray:
    """Return a mask of random rows to compare with a non-random split. A random split has none."""
    if plan.is_random:
        return np.zeros(len(row_indices), bool)
    fraction = min(MAX_CONTROL_FRACTION, MAX_CONTROL_ROWS / dataset.profile.rows)
    row_keys = dataset.compute_row_keys(row_hashes) if plan.groups_duplicates else row_indices
    return map_to_unit_interval(hash_uint64(row_keys), plan.seed) < fraction
