"""Summaries of a stream that use bounded memory."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MAX_CATEGORY_BYTES = 1_000  # longer values are evicted from a full counter
MAX_MEAN_CATEGORY_BYTES = 100  # a counter's byte budget, per unit of capacity
# A counter is compacted when its buffered tables exceed this multiple of its capacity or of its
# byte budget, or this number of tables.
COMPACTION_FACTOR = 4
MAX_BUFFERED_TABLES = 64
MAX_HASH = 2**64 - 1


def hash_uint64(values: np.ndarray) -> np.ndarray:
    """Return a fast, well-mixed 64-bit hash of each integer in `values`."""
    mixed = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return mixed ^ (mixed >> np.uint64(32))


class Reservoir:
    """A uniform sample of up to `capacity` rows, in runs of `run_length` consecutive rows.

    The draws are hashes of the row indices, so the sample does not depend on the block boundaries.
    """

    def __init__(self, capacity: int, run_length: int = 1) -> None:
        self.capacity = max(capacity // run_length, 1) * run_length
        self.run_length = run_length
        self.seen_row_count = 0
        self._buffers: list[np.ndarray] = []  # the row indices, then one for each added array

    def add_rows(self, *arrays: np.ndarray) -> None:
        """Add the next rows of the stream. All `arrays` have the same length."""
        row_indices = np.arange(self.seen_row_count, self.seen_row_count + len(arrays[0]))
        self.seen_row_count += len(row_indices)
        arrays = (row_indices, *arrays)
        if not self._buffers:
            self._buffers = [
                np.empty((self.capacity, *array.shape[1:]), array.dtype) for array in arrays
            ]
        slots = self._draw_slots(row_indices)
        selected = np.flatnonzero(slots < self.capacity)
        for buffer, array in zip(self._buffers, arrays, strict=True):
            buffer[slots[selected]] = array[selected]

    def _draw_slots(self, row_indices: np.ndarray) -> np.ndarray:
        """Return each row's buffer slot (Algorithm R). A slot beyond `capacity` discards it."""
        run_indices = row_indices
        offsets: np.ndarray | int = 0
        if self.run_length > 1:
            run_indices, offsets = np.divmod(row_indices, self.run_length)
        draws = (hash_uint64(run_indices) >> np.uint64(1)).view(np.int64) % (run_indices + 1)
        return np.where(row_indices < self.capacity, row_indices, draws * self.run_length + offsets)

    def get_sample(self) -> list[np.ndarray]:
        """Return the indices of the sampled rows, then each sampled array, in stream order."""
        order = np.argsort(self._buffers[0][: self.seen_row_count])
        return [buffer[order] for buffer in self._buffers]


class ValueCounts:
    """A counter that is exact up to `capacity` distinct values, and then evicts the rarest."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._byte_budget = MAX_MEAN_CATEGORY_BYTES * capacity
        self._tables: list[pa.Table] = []
        self._buffered_rows = 0
        self._buffered_bytes = 0

    @staticmethod
    def count_values(column: pa.DictionaryArray) -> pa.Table:
        """Return a table with the columns "value" and "count"."""
        counts = np.bincount(column.indices.to_numpy(), minlength=len(column.dictionary))
        return pa.table([column.dictionary, counts], ["value", "count"])

    def add_counts(self, counts: pa.Table) -> None:
        """Add a table that `count_values` returned."""
        self._tables.append(counts)
        self._buffered_rows += counts.num_rows
        self._buffered_bytes += counts.nbytes
        if (
            self._buffered_rows > COMPACTION_FACTOR * self.capacity
            or self._buffered_bytes > COMPACTION_FACTOR * self._byte_budget
            or len(self._tables) > MAX_BUFFERED_TABLES
        ):
            self._compact_tables()

    def _compact_tables(self) -> pa.Table:
        """Merge the buffered tables into one that fits the capacity and the byte budget."""
        groups = pa.concat_tables(self._tables).group_by("value", use_threads=False)
        table = groups.aggregate([("count", "sum")]).rename_columns(["value", "count"])
        lengths = pc.binary_length(table["value"]).to_numpy()
        if len(table) > self.capacity or lengths.sum() > self._byte_budget:
            order = np.argsort(-table["count"].to_numpy(), kind="stable")[: self.capacity]
            order = order[lengths[order] <= MAX_CATEGORY_BYTES]
            table = table.take(order[np.cumsum(lengths[order]) <= self._byte_budget])
        self._tables = [table]
        self._buffered_rows = table.num_rows
        self._buffered_bytes = table.nbytes
        return table

    def to_dict(self) -> dict[str, int]:
        table = self._compact_tables()
        return dict(zip(table["value"].to_pylist(), table["count"].to_pylist(), strict=True))


class HashCounts:
    """Exact counts of the `capacity` lowest distinct hashes, which are at most `max_hash`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.max_hash = MAX_HASH
        self._hashes = np.zeros(0, np.uint64)
        self._counts = np.zeros(0, np.int64)
        self._buffer = [self._hashes]

    def add_hashes(self, hashes: np.ndarray) -> None:
        self._buffer.append(hashes[hashes <= self.max_hash])
        if sum(map(len, self._buffer)) > self.capacity:
            self._flush_buffer()

    def _flush_buffer(self) -> None:
        new_hashes, new_counts = np.unique(np.concatenate(self._buffer), return_counts=True)
        self._buffer = [np.zeros(0, np.uint64)]
        hashes = np.append(self._hashes, new_hashes)
        order = np.argsort(hashes, kind="stable")  # merges the two sorted runs in linear time
        hashes = hashes[order]
        starts = np.flatnonzero(np.append(len(hashes) > 0, hashes[1:] != hashes[:-1]))
        counts = np.add.reduceat(np.append(self._counts, new_counts)[order], starts)
        self._hashes = hashes[starts[: self.capacity]]
        self._counts = counts[: self.capacity]
        if len(starts) > self.capacity:
            self.max_hash = int(self._hashes[-1])

    def to_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct hashes in ascending order, and their counts."""
        self._flush_buffer()
        return self._hashes, self._counts


class FingerprintSample:
    """A bottom-k sample of (row hash, identifier hash, label hash), selected by row hash.

    Exact duplicates have the same row hash, so they are kept or dropped together, in any file.
    """

    CAPACITY = 200_000

    def __init__(self) -> None:
        self.max_hash = np.uint64(MAX_HASH)
        self._chunks: list[np.ndarray] = []
        self._row_count = 0

    def add_rows(self, row_hashes: np.ndarray, label_hashes: np.ndarray) -> None:
        """Add `row_hashes`, of shape [row_count, 2], and `label_hashes`, of shape [row_count]."""
        is_selected = row_hashes[:, 0] <= self.max_hash
        self._chunks.append(np.column_stack([row_hashes[is_selected], label_hashes[is_selected]]))
        self._row_count += len(self._chunks[-1])
        if self._row_count > 2 * self.CAPACITY:
            fingerprints = self.to_array()
            fingerprints = fingerprints[np.argsort(fingerprints[:, 0])[: self.CAPACITY]]
            self.max_hash = fingerprints[-1, 0]
            self._chunks = [fingerprints]
            self._row_count = len(fingerprints)

    def to_array(self) -> np.ndarray:
        return np.concatenate(self._chunks)
