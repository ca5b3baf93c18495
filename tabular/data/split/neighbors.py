"""Map rows to points, and search for their nearest neighbors in bounded memory."""

from collections.abc import Iterator

import numpy as np

from tabular.data.scan.sketches import hash_uint64
from tabular.data.values.encode import Batch
from tabular.util import blas

# The feature space.
PROJECTION_DIMENSIONS = 32
DIMENSIONS_PER_CATEGORY = 4  # each takes 16 bits of the category's 64-bit hash
SCALING_SAMPLE_ROWS = 2_000
SCALING_PERCENTILES = (5, 50, 95)
NORMAL_PERCENTILE_RANGE = 3.3  # standard deviations from the 5th to the 95th percentile
MAX_SCALED_VALUE = 4

# Limits on memory and time.
MAX_PROJECTION_CHUNK_CELLS = 250_000
MIN_PROJECTION_CHUNK_ROWS = 16
MAX_DISTANCE_CHUNK_CELLS = 2_000_000


class FeatureSpace:
    """A mapping from rows to points in which all columns have a similar scale.

    Numeric features are standardized with percentiles of `sample`, and categories are hashed to
    random coordinates. Wide rows are reduced with a Gaussian random projection.
    """

    @np.errstate(over="ignore")  # an infinite scale excludes the column
    def __init__(self, sample: Batch) -> None:
        stride = sample.row_count // SCALING_SAMPLE_ROWS + 1
        sorted_values = np.sort(sample.numeric[::stride], axis=0)
        finite_counts = np.isfinite(sorted_values).sum(0)
        column_indices = np.arange(sorted_values.shape[1])
        low, median, high = (
            np.nan_to_num(sorted_values[finite_counts * percentile // 100, column_indices])
            for percentile in SCALING_PERCENTILES
        )
        self.center = median
        self.scale = np.where(high > low, (high - low) / NORMAL_PERCENTILE_RANGE, np.abs(high) + 1)
        self.projection: np.ndarray | None = None
        dimension_count = _count_dimensions(sample)
        if dimension_count > PROJECTION_DIMENSIONS:
            shape = (dimension_count, PROJECTION_DIMENSIONS)
            rng = np.random.default_rng(0)
            self.projection = rng.normal(size=shape) / PROJECTION_DIMENSIONS**0.5

    def project_rows(self, rows: Batch) -> np.ndarray:
        """Return float32 points of shape [row_count, at most PROJECTION_DIMENSIONS]."""
        chunk_size = max(
            MAX_PROJECTION_CHUNK_CELLS // (1 + _count_dimensions(rows)), MIN_PROJECTION_CHUNK_ROWS
        )
        chunks = rows.split(chunk_size) or [rows]
        return np.concatenate([self._project_chunk(chunk) for chunk in chunks])

    def _project_chunk(self, rows: Batch) -> np.ndarray:
        with np.errstate(all="ignore"):
            scaled_values = np.nan_to_num((rows.numeric - self.center) / self.scale)
        coordinates = [scaled_values.clip(-MAX_SCALED_VALUE, MAX_SCALED_VALUE)]
        hashes = hash_uint64(rows.codes)
        for dimension in range(DIMENSIONS_PER_CATEGORY):
            bits = (hashes >> np.uint64(16 * dimension)) & np.uint64(0xFFFF)
            coordinates.append(bits / 2**15 - 1)  # uniform in [-1, 1)
        points = np.hstack(coordinates, dtype=np.float32)
        if self.projection is None:
            return points
        return points @ self.projection.astype(np.float32)


def _count_dimensions(rows: Batch) -> int:
    """Return the number of coordinates of a row before the projection."""
    return rows.numeric.shape[1] + DIMENSIONS_PER_CATEGORY * rows.codes.shape[1]


def iter_squared_distances(queries: np.ndarray, references: np.ndarray) -> Iterator[np.ndarray]:
    """Yield arrays of shape [chunk_size, len(references)] for consecutive chunks of `queries`."""
    squared_norms = (references**2).sum(1)
    chunk_size = max(MAX_DISTANCE_CHUNK_CELLS // len(references), 1)
    for start in range(0, len(queries), chunk_size):
        chunk = queries[start : start + chunk_size]
        with blas.limit_blas_threads():
            products = chunk @ references.T
        yield (squared_norms - 2 * products + (chunk**2).sum(1)[:, None]).clip(0)


def compute_min_distances(centers: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the float64 distance from each of `points` to the nearest of `centers`."""
    minimums = [squares.min(1) for squares in iter_squared_distances(points, centers)]
    return np.sqrt(np.concatenate([np.zeros(0), *minimums]))


def find_nearest_neighbors(
    queries: np.ndarray, points: np.ndarray, neighbor_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and distances of the `points` that are nearest to each of `queries`.

    Both have shape [query_count, neighbor_count], and are sorted by distance.
    """
    chunks = []
    for squares in iter_squared_distances(queries, points):
        nearest = np.argpartition(squares, neighbor_count - 1, axis=1)[:, :neighbor_count]
        order = np.take_along_axis(squares, nearest, 1).argsort(1)
        chunks.append(np.take_along_axis(nearest, order, 1))
    indices = np.concatenate(chunks)
    return indices, np.linalg.norm(points[indices] - queries[:, None], axis=2)
