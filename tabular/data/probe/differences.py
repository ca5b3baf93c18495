"""Differences between columns, which trees cannot learn from the columns themselves."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from tabular.data.probe.calendar import iter_composite_dates
from tabular.data.probe.features import Feature
from tabular.data.scan.describe import DatasetProfile
from tabular.data.values.dates import SECONDS_PER_DAY

CORRELATION_SAMPLE_ROWS = 3_000
MAX_COMPARED_DATES = 10
MAX_COMPARED_NUMBERS = 100
MAX_NUMERIC_DIFFERENCES = 10
MIN_DIFFERENCE_CORRELATION = 0.9  # trees can learn the difference of less correlated columns
DATE_DIFFERENCE_DECIMALS = 2  # float32 days have rounding errors in later digits


def iter_differences(dataset: DatasetProfile, features: Sequence[Feature]) -> Iterator[Feature]:
    """Yield the differences between dates, and between the most correlated numbers.

    A difference is attributed to its later column first, since outcomes tend to be appended.
    """
    slices = dataset.schema.feature_slices
    dates = list(iter_composite_dates(dataset))
    for column in dataset.schema.select_columns("date"):
        days = features[slices[column.name][1].start]
        dates.append(
            days._replace(values=days.values + np.float64(column.offset / SECONDS_PER_DAY))
        )
    for first, second in combinations(dates[:MAX_COMPARED_DATES], 2):
        days = (second.values - first.values).round(DATE_DIFFERENCE_DECIMALS)
        yield Feature(second.columns + first.columns, days.astype(np.float32))

    numbers = features[: len(dataset.schema.select_columns("numeric"))][:MAX_COMPARED_NUMBERS]
    if len(numbers) < 2:
        return
    stride = dataset.sample.row_count // CORRELATION_SAMPLE_ROWS + 1
    matrix = np.array([feature.values[::stride] for feature in numbers], float)
    with np.errstate(all="ignore"):
        correlations = np.triu(np.nan_to_num(np.corrcoef(np.nan_to_num(matrix))), 1)
        for index in np.argsort(-correlations, None, kind="stable")[:MAX_NUMERIC_DIFFERENCES]:
            if correlations.flat[index] > MIN_DIFFERENCE_CORRELATION:
                first, second = (numbers[position] for position in divmod(index, len(numbers)))
                yield Feature(second.columns + first.columns, second.values - first.values)
