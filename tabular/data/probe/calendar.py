"""Recognize points in time by their values, whatever the column's name or type."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from tabular.data.probe.features import Feature
from tabular.data.scan.describe import DatasetProfile
from tabular.data.values.dates import SECONDS_PER_DAY
from tabular.schema import FIRST_VALUE_CODE, Column

DAYS_PER_YEAR = 365.25
# The range of each numeric notation for a time, and the length of a year in it.
NUMERIC_NOTATIONS = (
    (1800, 2100, 1),  # 2024
    (1800_01, 2100_12, 100),  # 202401
    (1800_01_01, 2100_12_31, 100_00),  # 20240131
    (5e8, 4e9, DAYS_PER_YEAR * SECONDS_PER_DAY),  # Unix seconds
    (5e11, 4e12, DAYS_PER_YEAR * SECONDS_PER_DAY * 1_000),  # Unix milliseconds
)
MONTH_ABBREVIATIONS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
MIN_MONTH_DAYS = 28
MAX_DATE_PART_DISTANCE = 3  # in columns, from the year to the month and the day


def get_year_length(dataset: DatasetProfile, column: Column) -> float | None:
    """Return the length of a year in the unit of `column`, or None if it holds no times."""
    profile = dataset.profile.columns[column.name]
    if profile.minimum is None or profile.maximum is None:
        return None
    if column.kind == "date":
        is_time_of_day = 0 <= profile.minimum <= profile.maximum <= SECONDS_PER_DAY
        return None if is_time_of_day else DAYS_PER_YEAR
    for minimum, maximum, year_length in NUMERIC_NOTATIONS:
        if minimum <= profile.minimum and profile.maximum <= maximum:
            return year_length
    return None


def _read_date_part(dataset: DatasetProfile, column: Column, maximum: int) -> np.ndarray | None:
    """Return the sampled values of `column` if they fit a month (`maximum` 12) or a day (31)."""
    field, slots = dataset.schema.feature_slices.get(column.name, ("", slice(0)))
    profile = dataset.profile.columns[column.name]
    if field == "numeric":
        low, high = profile.minimum or 0, profile.maximum or 0
        is_range = 1 <= low < high <= maximum and profile.distinct == high - low + 1
        is_match = is_range and (maximum == 12 or high >= MIN_MONTH_DAYS)
        return dataset.sample.numeric[:, slots.start] if is_match else None
    names = [value[:3].lower() for value in column.values]
    if field == "codes" and maximum == 12 and set(names) <= set(MONTH_ABBREVIATIONS):
        months = [np.nan] * FIRST_VALUE_CODE + [MONTH_ABBREVIATIONS.index(x) + 1 for x in names]
        return np.take(months, dataset.sample.codes[:, slots.start], mode="clip")
    return None


def iter_composite_dates(dataset: DatasetProfile) -> Iterator[Feature]:
    """Yield the epoch days of the sample for each nearby year, month and day column."""
    columns = dataset.schema.columns
    for index, year_column in enumerate(columns):
        if get_year_length(dataset, year_column) != 1:
            continue
        # A constant year is not a feature.
        years = np.full(dataset.sample.row_count, dataset.profile.columns[year_column.name].minimum)
        if year_column.kind == "numeric":
            slots = dataset.schema.feature_slices[year_column.name][1]
            years = dataset.sample.numeric[:, slots.start] + year_column.offset
        names = {"year": year_column.name}
        parts = {"year": years}
        following = columns[index + 1 :][:MAX_DATE_PART_DISTANCE]
        for column in (*following, *columns[:index][::-1][:MAX_DATE_PART_DISTANCE]):
            for part, maximum in (("month", 12), ("day", 31)):
                values = _read_date_part(dataset, column, maximum)
                if values is not None and part not in parts:
                    names[part] = column.name
                    parts[part] = values
        if parts.keys() == {"year", "month", "day"}:
            dates = pd.to_datetime(pd.DataFrame(parts, dtype=float), errors="coerce")
            days = (dates - pd.Timestamp(0)).dt.days.to_numpy(np.float32)
            yield Feature((names["year"], names["month"], names["day"]), days)
