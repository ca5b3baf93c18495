"""Parse durations and booleans as numeric values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tabular.data.values.dates import extract_numeric_group

TRUE_TOKENS = ("true", "1", "t", "yes", "y")
FALSE_TOKENS = ("false", "0", "f", "no", "n")
# The format of pandas.Timedelta and datetime.timedelta: 2 days 03:04:05
CLOCK_DURATION_PATTERN = (
    r"^(?:(?P<d>-?\d+) days?,? ?\+?)?(?:(?P<h>\d+):(?P<m>\d\d):(?P<s>\d\d(?:[.,]\d+)?))?$"
)
# ISO 8601: P2DT3H4M5S
ISO_DURATION_PATTERN = (
    r"^P(?:(?P<d>-?\d+)D)?(?:T(?:(?P<h>\d+)H)?(?:(?P<m>\d+)M)?(?:(?P<s>\d+(?:\.\d+)?)S)?)?$"
)
UNAMBIGUOUS_DURATION_PATTERN = r"^-?\d+ days?\b|^P(-?\d+D|T\d)"
SECONDS_PER_UNIT = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
MIN_DURATION_FRACTION = 0.9


def is_duration_column(text: pa.Array) -> bool:
    """Return whether `text` holds durations. HH:MM:SS alone is taken to be a time of day."""
    if not pc.match_substring_regex(text, UNAMBIGUOUS_DURATION_PATTERN).true_count:
        return False
    return bool(np.isfinite(parse_durations(text)).mean() > MIN_DURATION_FRACTION)


def parse_durations(text: pa.Array) -> np.ndarray:
    """Return seconds, with NaN where `text` is null or not a duration."""
    clock_seconds = _extract_seconds(text, CLOCK_DURATION_PATTERN)
    iso_seconds = _extract_seconds(text, ISO_DURATION_PATTERN)
    return np.fmax(clock_seconds, iso_seconds)


def _extract_seconds(text: pa.Array, pattern: str) -> np.ndarray:
    matches = pc.extract_regex(text, pattern)
    total_seconds = np.zeros(len(text))
    for unit, unit_seconds in SECONDS_PER_UNIT.items():
        total_seconds += extract_numeric_group(matches, unit) * unit_seconds
    return total_seconds


def parse_booleans(text: pa.Array) -> np.ndarray:
    """Return 1 for TRUE_TOKENS, 0 for FALSE_TOKENS and NaN for other cells, ignoring case."""
    lowercase = pc.utf8_lower(text)
    is_true = pc.is_in(lowercase, pa.array(TRUE_TOKENS)).to_numpy(zero_copy_only=False)
    is_false = pc.is_in(lowercase, pa.array(FALSE_TOKENS)).to_numpy(zero_copy_only=False)
    return np.select([is_true, is_false], [1.0, 0.0], np.nan)
