"""Store float32 values in 16 bits, as bfloat16 offsets from each column's center.

This halves the size of a wide cache. Integers may be category codes, so they must stay exact.
Values have shape [row_count, column_count], and centers have shape [column_count].
"""

import numpy as np
import pyarrow as pa

MAX_RELATIVE_ERROR = 0.02  # median rounding error, as a fraction of the interquartile range
MAX_ERROR_SAMPLE_ROWS = 1_000
TRUNCATED_BITS = 16  # bfloat16 is the upper half of a float32
ROUNDING_BIAS = 1 << (TRUNCATED_BITS - 1)  # makes truncation round to nearest


def compute_centers(values: np.ndarray) -> np.ndarray:
    """Return each column's median as float32, or 0 where it is not finite. NaN sorts last."""
    medians = np.sort(values, axis=0)[len(values) // 2]
    return np.where(np.isfinite(medians), medians, 0).astype(np.float32)


def pack_numbers(values: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return the bfloat16 bits of `values - centers`, as uint16."""
    with np.errstate(over="ignore"):
        bits = (values - centers).view(np.uint32)
    bits += ROUNDING_BIAS
    bits >>= TRUNCATED_BITS
    return bits.astype(np.uint16)


def unpack_numbers(packed: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Invert `pack_numbers`, returning float32."""
    # Arrow's buffers are aligned, so TensorFlow can use them without a copy.
    buffer = pa.allocate_buffer(np.dtype(np.uint32).itemsize * packed.size)
    bits = np.frombuffer(buffer, np.uint32).reshape(packed.shape)
    values = np.left_shift(packed, TRUNCATED_BITS, out=bits, dtype=np.uint32).view(np.float32)
    values += centers
    return values


def _apply_round_trip(values: np.ndarray, centers: np.ndarray) -> np.ndarray:
    return unpack_numbers(pack_numbers(values, centers), centers)


def preserves_integers(values: np.ndarray, centers: np.ndarray) -> bool:
    """Return whether packing is lossless for every column of `values` that has only integers."""
    integer_columns = np.flatnonzero(~np.any(np.floor(values) < values, axis=0))
    if not integer_columns.size:
        return True
    integers = values.take(integer_columns, axis=1)
    restored = _apply_round_trip(integers, centers[integer_columns])
    return np.array_equal(restored, integers, equal_nan=True)


def has_sufficient_precision(sample: np.ndarray, centers: np.ndarray) -> bool:
    """Return whether packing `sample` keeps integers exact and errors within MAX_RELATIVE_ERROR.

    `centers` come from the first rows, so a sentinel such as -999 can put them far from the rest.
    """
    if not preserves_integers(sample, centers):
        return False
    stride = len(sample) // MAX_ERROR_SAMPLE_ROWS + 1
    sample = sample[::stride]
    is_finite = np.isfinite(sample)
    fill_values = np.where(is_finite.any(axis=0), np.nan, 0)  # NumPy warns about all-NaN columns
    values = np.where(is_finite, sample, fill_values).astype(np.float32)
    median_errors = np.nanmedian(np.abs(_apply_round_trip(values, centers) - values), axis=0)
    low, high = np.nanquantile(values, [0.25, 0.75], axis=0)
    spreads = np.where(high > low, high - low, np.nanstd(values, axis=0, dtype=float))
    return not np.any((median_errors > MAX_RELATIVE_ERROR * spreads) & (spreads > 0))
