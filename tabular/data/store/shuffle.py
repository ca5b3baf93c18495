"""Stream shuffled training batches from the cache, determined by the seed and the step alone."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tabular.data.split.assignment import TRAIN_ROLE, SplitAssignment
from tabular.data.store.cache import Cache
from tabular.data.values.rows import DecodedRows


class ShuffleWindow(NamedTuple):
    row_indices: np.ndarray  # ascending indices of the cache rows to read
    order: np.ndarray  # shuffled positions of the training rows within row_indices


def iter_windows(
    cache: Cache, assignment: SplitAssignment, seed: int, worker_index: int, worker_count: int
) -> Iterator[ShuffleWindow]:
    """Yield one worker's windows, for an unlimited number of epochs."""
    for epoch in itertools.count():
        epoch_rng = np.random.default_rng([seed, epoch])
        windows = cache.iter_window_indices(epoch_rng, worker_index, worker_count)
        for window_index, row_indices in enumerate(windows):
            order = np.flatnonzero(assignment.read_roles(row_indices) == TRAIN_ROLE)
            np.random.default_rng([seed, epoch, window_index, worker_index]).shuffle(order)
            yield ShuffleWindow(row_indices, order)


def skip_rows(skip_count: int, windows: Iterator[ShuffleWindow]) -> Iterator[ShuffleWindow]:
    """Drop the first `skip_count` training rows of `windows` without reading them."""
    for window in windows:
        if skip_count < len(window.order):
            yield window._replace(order=window.order[skip_count:])
        skip_count = max(skip_count - len(window.order), 0)


def iter_batches(
    cache: Cache, batch_size: int, windows: Iterator[ShuffleWindow]
) -> Iterator[DecodedRows]:
    """Yield batches of exactly `batch_size` rows. A batch may span several windows."""
    parts = []
    remaining_count = batch_size
    for row_indices, order in windows:
        rows = cache.read_rows(row_indices)
        while len(order):
            selected = order[:remaining_count]
            order = order[remaining_count:]
            parts.append(rows.take(selected))
            remaining_count -= len(selected)
            if not remaining_count:
                yield cache.unpack_rows(DecodedRows.concatenate(parts))
                parts = []
                remaining_count = batch_size
        del rows  # free this window before the next is read
