"""Group dates by day, week, month or year."""

from typing import NamedTuple

import numpy as np

from tabular.config import ReadOptions
from tabular.data.files.cell_types import simplify_array_type
from tabular.data.files.source import Source
from tabular.data.scan import infer
from tabular.data.values import dates
from tabular.data.values.decode import DecodedBlock, ReadPlan
from tabular.data.values.stream import map_blocks_with_progress
from tabular.errors import InputError, quote_text
from tabular.messages import Option
from tabular.schema import Column, Schema

# If no unit is given, the first one that yields at most this many periods is used.
MAX_AUTO_PERIODS_BY_UNIT = {"day": 31, "week": 27, "month": 120, "year": 10_000}
MAX_PERIODS = 400
DATETIME_DTYPE_BY_UNIT = {
    "day": "datetime64[D]",
    "week": "datetime64[D]",
    "month": "datetime64[M]",
    "year": "datetime64[Y]",
}
EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday, and Monday is 0


class Periods(NamedTuple):
    """The calendar periods that a date column spans."""

    column: Column
    unit: str
    names: list[str]  # of the periods that occur in the data, in chronological order

    def assign_periods(self, date_parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the period name of each distinct day, and each row's index into those names.

        `date_parts` has shape [row_count, 4]. A missing date has index -1.
        """
        days = _compute_epoch_days(date_parts, self.column)
        distinct_days, indices = np.unique(days, return_inverse=True)
        names = _format_periods(distinct_days[np.isfinite(distinct_days)], self.unit)
        return names, np.where(np.isnan(days), -1, indices)


def _compute_epoch_days(date_parts: np.ndarray, column: Column) -> np.ndarray:
    """Return whole days since 1970-01-01 for `date_parts`, of shape [row_count, 4].

    Subtracts the hour before rounding, so float32 error cannot move 23:59 to the next day.
    """
    fractional_days = date_parts[:, 0].astype(float) + column.offset / dates.SECONDS_PER_DAY
    hours = date_parts[:, 3]
    return np.round(fractional_days - hours / 24)


def _format_periods(epoch_days: np.ndarray, unit: str) -> np.ndarray:
    """Return the ISO 8601 name of each day's period. A week is named by the date of its Monday."""
    if unit == "week":
        epoch_days = epoch_days - (epoch_days + EPOCH_WEEKDAY) % 7
    calendar_dates = epoch_days.astype(int).astype("datetime64[D]")
    return calendar_dates.astype(DATETIME_DTYPE_BY_UNIT[unit]).astype(str)


def _find_date_column(
    name: str, schema: Schema, source: Source, options: ReadOptions
) -> Column | None:
    """Return the column `name` if it holds dates. Its kind is inferred if the model ignores it."""
    column_index = source.header.require_column_index(name, Option("by"))
    for column in (*schema.features, schema.label):
        if source.header.find_column_index(column.name) == column_index:
            break
    else:
        values = simplify_array_type(source.read_head().column(column_index))
        column = infer.infer_column(name, values, options)
    return column if column.kind == "date" else None


def _read_distinct_days(
    column: Column, schema: Schema, sources: list[Source], options: ReadOptions
) -> np.ndarray:
    """Read only `column` from `sources`, and return its sorted, distinct epoch days."""
    column_schema = schema.model_copy(update={"columns": (column,)})
    plan = ReadPlan(column_schema, options, has_labels=False, optional_columns=[column.name])

    def extract_days(block: DecodedBlock) -> np.ndarray:
        return _compute_epoch_days(block.rows.numeric_values, column)

    distinct_days = np.zeros(0)
    for days in map_blocks_with_progress("Reading dates", sources, plan, extract_days):
        distinct_days = np.union1d(distinct_days, days[np.isfinite(days)])
    return distinct_days


def _select_unit(epoch_days: np.ndarray) -> str:
    return next(
        unit
        for unit, max_periods in MAX_AUTO_PERIODS_BY_UNIT.items()
        if len(set(_format_periods(epoch_days, unit))) <= max_periods
    )


def scan_periods(
    name: str, unit: str | None, schema: Schema, sources: list[Source], options: ReadOptions
) -> Periods | None:
    """Return the periods that the column `name` spans, or None if it holds no dates.

    This takes a separate pass over `sources`. If `unit` is None, it is chosen from the dates.
    """
    column = _find_date_column(name, schema, sources[0], options)
    days = _read_distinct_days(column, schema, sources, options) if column else np.zeros(0)
    if not column or not days.any():  # a time of day without a date is parsed as day 0
        if unit:
            raise InputError(
                t"{Option('by', f'{name}:{unit}')}: the column {quote_text(name)} holds no dates.",
                column=name,
            )
        return None
    unit = unit or _select_unit(days)
    period_names = np.unique(_format_periods(days, unit)).tolist()
    if len(period_names) > MAX_PERIODS:
        raise InputError(
            t"{Option('by', f'{name}:{unit}')}: the column spans {len(period_names):,} {unit}s, "
            t"and the limit is {MAX_PERIODS}.",
            "Use a longer period.",
            column=name,
            period_count=len(period_names),
        )
    return Periods(column, unit, period_names)
