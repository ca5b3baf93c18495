"""A disk cache of decoded rows, which are read back in a different global order every epoch.

Rows are stored in source order, as fixed-width records. Each epoch divides them into contiguous
chunks and distributes the chunks over windows, so that every window has rows from the whole
length of the data. Each window is then shuffled in memory.
"""

import json
import math
import os
import shutil
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np

from tabular.data.scan.statistics import ARRAY_FIELDS, ScanStatistics
from tabular.data.store import bfloat16
from tabular.data.values.rows import DecodedRows
from tabular.errors import InputError
from tabular.messages import Option
from tabular.util import disk

CACHE_FORMAT_VERSION = 4
MANIFEST_FILENAME = "manifest.json"
ARRAYS_FILENAME = "scan.npz"
CENTER_FILENAME = "centre.npy"
# DecodedRows.numeric_values, DecodedRows.hashes, and the scan's row hashes.
DATA_FILENAMES = ("numbers.bin", "hashes.bin", "keys.bin")
NUMERIC_FILE_INDEX, HASH_FILE_INDEX, ROW_HASH_FILE_INDEX = range(len(DATA_FILENAMES))
CACHE_FILENAMES = (MANIFEST_FILENAME, ARRAYS_FILENAME, CENTER_FILENAME, *DATA_FILENAMES)

# Numeric values are stored as bfloat16 only if they exceed both thresholds.
BFLOAT16_THRESHOLD_BYTES = 1 << 30
BFLOAT16_THRESHOLD_COLUMNS = 256

WINDOW_BYTES = 16 << 20
MIN_WINDOW_ROWS = 64
MAX_WINDOW_ROWS = 1 << 17
CHUNKS_PER_WINDOW = 512
RESERVED_DISK_BYTES = 20 << 20  # for checkpoints
MIN_FRACTION_READ = 1e-9  # avoids division by zero


class CacheWriter:
    """Appends decoded rows to the cache in `directory` during the scan."""

    def __init__(self, directory: Path, allow_bfloat16: bool) -> None:
        self.directory = directory
        self.allow_bfloat16 = allow_bfloat16
        self.bytes_written = 0
        self.center: np.ndarray | None = None  # per column; None unless stored as bfloat16

    def reset_rows(self) -> None:
        """Invalidate any existing cache, and create empty data files."""
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / MANIFEST_FILENAME).unlink(missing_ok=True)
        (self.directory / CENTER_FILENAME).unlink(missing_ok=True)
        for filename in DATA_FILENAMES:
            # Unlink rather than truncate: another run may still have the old file open.
            (self.directory / filename).unlink(missing_ok=True)
            (self.directory / filename).touch()
        self.bytes_written = 0
        self.center = None

    def write_rows(self, rows: DecodedRows, row_hashes: np.ndarray, fraction_read: float) -> None:
        """Append `rows`. `fraction_read`, which includes them, extrapolates the final size."""
        numeric_values = rows.numeric_values
        if self.allow_bfloat16 and not self.bytes_written:
            self._enable_bfloat16_if_large(numeric_values, fraction_read)
        if self.center is not None:
            numeric_values = bfloat16.pack_numbers(numeric_values, self.center)
        arrays = (numeric_values, rows.hashes, row_hashes)
        block_bytes = sum(array.nbytes for array in arrays)
        self._require_disk_space(block_bytes, fraction_read)
        for filename, array in zip(DATA_FILENAMES, arrays, strict=True):
            with (self.directory / filename).open("ab") as file:
                file.write(np.ascontiguousarray(array).data if array.size else b"")
        self.bytes_written += block_bytes

    def _enable_bfloat16_if_large(self, first_values: np.ndarray, fraction_read: float) -> None:
        is_wide = first_values.shape[1] > BFLOAT16_THRESHOLD_COLUMNS
        is_large = first_values.nbytes > BFLOAT16_THRESHOLD_BYTES * fraction_read
        if not (is_wide and is_large):
            return
        centers = bfloat16.compute_centers(first_values)
        if bfloat16.preserves_integers(first_values, centers):
            self.center = centers
            np.save(self.directory / CENTER_FILENAME, centers)

    def _require_disk_space(self, block_bytes: int, fraction_read: float) -> None:
        total_bytes = (self.bytes_written + block_bytes) / max(fraction_read, MIN_FRACTION_READ)
        required_bytes = total_bytes - self.bytes_written + RESERVED_DISK_BYTES
        free_bytes = shutil.disk_usage(self.directory).free
        if required_bytes > free_bytes:
            raise InputError(
                f"Not enough disk space in {self.directory}: the cache needs about "
                f"{required_bytes / 1e6:,.0f} MB and {free_bytes / 1e6:,.0f} MB are free.",
                t"Free some space, or set {Option('cache_dir')} to a directory on another disk.",
                t"If the rows are already shuffled, pass {Option('input', 'text')}.",
                required_bytes=int(required_bytes),
                free_bytes=free_bytes,
            )

    def has_sufficient_precision(
        self, statistics: ScanStatistics, requires_exact_values: Callable[[], bool]
    ) -> bool:
        """Return False if the cache uses bfloat16 and must be rewritten as float32."""
        if self.center is None:
            return True
        if requires_exact_values():
            return False
        return bfloat16.has_sufficient_precision(statistics.sample.numeric_values, self.center)

    def commit_scan(self, statistics: ScanStatistics, cache_key: Any, durable: bool) -> None:
        """Make the cache valid by writing its manifest. If `durable`, fsync the data first."""
        if durable:
            for filename in DATA_FILENAMES:
                disk.fsync_path(self.directory / filename)
        save_scan(self.directory, statistics, cache_key)


def save_scan(directory: Path, statistics: ScanStatistics, cache_key: Any = None) -> None:
    """Save `statistics`. `cache_key` is a JSON value that identifies the data and read options."""
    with (
        disk.write_atomically(directory / ARRAYS_FILENAME) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        np.savez(file, **{name: getattr(statistics, name) for name in ARRAY_FIELDS})
    json_fields = statistics.model_dump(mode="json", exclude=set(ARRAY_FIELDS))
    manifest = {"format": CACHE_FORMAT_VERSION, "key": cache_key, "statistics": json_fields}
    disk.write_text(directory / MANIFEST_FILENAME, json.dumps(manifest))


def load_scan(directory: Path, cache_key: Any = None) -> ScanStatistics:
    """Load what `save_scan` saved. Raise ValueError if the format or `cache_key` differs."""
    manifest = json.loads((directory / MANIFEST_FILENAME).read_text())
    if (manifest["format"], manifest["key"]) != (CACHE_FORMAT_VERSION, cache_key):
        raise ValueError(f"The scan in {directory} has a different format version or cache key.")
    with np.load(directory / ARRAYS_FILENAME) as arrays:
        return ScanStatistics(**manifest["statistics"], **arrays)


class _CacheLayout(NamedTuple):
    centers: np.ndarray | None  # None unless numeric values are stored as bfloat16
    example_records: list[np.ndarray]  # one row of each of DATA_FILENAMES, for its width and dtype


def _load_layout(directory: Path, statistics: ScanStatistics) -> _CacheLayout:
    numeric_values, hashes = statistics.sample.take([0])
    centers = None
    if (directory / CENTER_FILENAME).exists():
        centers = np.load(directory / CENTER_FILENAME)
        numeric_values = bfloat16.pack_numbers(numeric_values, centers)
    return _CacheLayout(centers, [numeric_values, hashes, statistics.sample_row_hashes[:1]])


def load_cached_scan(directory: Path, cache_key: Any) -> ScanStatistics | None:
    """Return the statistics of a complete cache for `cache_key`, or None if there is none."""
    try:
        statistics = load_scan(directory, cache_key)
        layout = _load_layout(directory, statistics)
        file_sizes = [(directory / filename).stat().st_size for filename in DATA_FILENAMES]
    except OSError, ValueError, KeyError, EOFError, BadZipFile:
        return None
    expected_sizes = [statistics.row_count * record.nbytes for record in layout.example_records]
    return statistics if file_sizes == expected_sizes else None


class Cache:
    """Reads rows by index from the cache in `directory`."""

    def __init__(self, directory: Path, statistics: ScanStatistics) -> None:
        self.directory = directory
        self.row_count = statistics.row_count
        self._layout = _load_layout(directory, statistics)
        row_bytes = sum(array[0].nbytes for array in statistics.sample)
        self.rows_per_window = max(min(WINDOW_BYTES // row_bytes, MAX_WINDOW_ROWS), MIN_WINDOW_ROWS)
        # The files stay open, so that another run can rebuild a shared cache in the meantime.
        self._descriptors = [os.open(directory / name, os.O_RDONLY) for name in DATA_FILENAMES]
        for descriptor in self._descriptors:
            weakref.finalize(self, os.close, descriptor)

    @property
    def uses_bfloat16(self) -> bool:
        return self._layout.centers is not None

    def read_rows(self, row_indices: np.ndarray) -> DecodedRows:
        """Read the rows at ascending `row_indices` as stored. See `unpack_rows`."""
        return DecodedRows(*self._read_arrays(row_indices, (NUMERIC_FILE_INDEX, HASH_FILE_INDEX)))

    def _read_arrays(
        self, row_indices: np.ndarray, file_indices: tuple[int, ...]
    ) -> Iterator[np.ndarray]:
        """Yield an array for each of `file_indices`, with one read per run of consecutive rows.

        The files are not memory-mapped, because mapped pages count as resident memory.
        """
        run_starts = np.flatnonzero(np.diff(row_indices, prepend=-2) != 1)
        boundaries = [*run_starts.tolist(), len(row_indices)]
        runs = list(zip(row_indices[run_starts].tolist(), boundaries, boundaries[1:], strict=False))
        for file_index in file_indices:
            record = self._layout.example_records[file_index]
            array = np.empty((len(row_indices), record.shape[1]), record.dtype)
            if array.size:
                self._read_runs(self._descriptors[file_index], runs, array)
            yield array

    def _read_runs(
        self, descriptor: int, runs: list[tuple[int, int, int]], output: np.ndarray
    ) -> None:
        """Fill `output` from `runs`, each (first row in the file, start and end in `output`)."""
        record_bytes = output.strides[0]
        for first_row, start, end in runs:
            destination = output[start:end]
            bytes_read = os.preadv(descriptor, [destination.data], first_row * record_bytes)
            if bytes_read < destination.nbytes:
                raise InputError(f"The cache in {self.directory} is truncated.", "Run again.")

    def iter_sequential_indices(self) -> Iterator[np.ndarray]:
        """Yield every row index in order, `rows_per_window` at a time."""
        for start in range(0, self.row_count, self.rows_per_window):
            yield np.arange(start, min(start + self.rows_per_window, self.row_count))

    def iter_rows_with_hashes(
        self, include_numeric: bool
    ) -> Iterator[tuple[DecodedRows, np.ndarray]]:
        """Yield (rows, row hashes) in order. Unless `include_numeric`, rows have only hashes."""
        for indices in self.iter_sequential_indices():
            hashes, row_hashes = self._read_arrays(indices, (HASH_FILE_INDEX, ROW_HASH_FILE_INDEX))
            if include_numeric:
                yield self.unpack_rows(self.read_rows(indices)), row_hashes
            else:
                yield DecodedRows(hashes[:, :0], hashes), row_hashes

    def unpack_rows(self, rows: DecodedRows) -> DecodedRows:
        """Convert the numeric values of `rows` to float32, if they are stored as bfloat16."""
        centers = self._layout.centers
        if centers is None:
            return rows
        return rows._replace(numeric_values=bfloat16.unpack_numbers(rows.numeric_values, centers))

    def iter_window_indices(
        self, rng: np.random.Generator, worker_index: int, worker_count: int
    ) -> Iterator[np.ndarray]:
        """Yield the ascending row indices of each window in one epoch of one worker.

        A stripe is `window_count` consecutive chunks, one for each window, assigned by a random
        rotation. The workers divide the stripes, so with equally seeded `rng`s they read each
        row exactly once.
        """
        window_count = math.ceil(self.row_count / self.rows_per_window)
        rows_per_chunk = math.ceil(self.row_count / (window_count * CHUNKS_PER_WINDOW))
        stripe_count = math.ceil(self.row_count / (window_count * rows_per_chunk))
        rotations = rng.integers(window_count, size=stripe_count)
        stripes = np.sort(rng.permutation(stripe_count)[worker_index::worker_count])
        for window in rng.permutation(window_count):
            chunks = stripes * window_count + (window + rotations[stripes]) % window_count
            row_indices = (chunks[:, None] * rows_per_chunk + np.arange(rows_per_chunk)).ravel()
            yield row_indices[row_indices < self.row_count]
