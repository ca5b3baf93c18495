"""Parse dates and times in common formats into seconds since 1970-01-01.

A time with a UTC offset is converted to UTC. Any other time is taken as written.
"""

import datetime
import re
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from tabular.config import DateOrder
from tabular.data.files.cell_types import to_seconds, try_cast

SECONDS_PER_DAY = 86_400
SECONDS_PER_HOUR = 3_600
DAYS_PER_YEAR = 365.2425
EPOCH = datetime.datetime(1970, 1, 1)
EPOCH_WEEKDAY = 3  # Thursday, with Monday as 0
TWO_DIGIT_YEAR_PIVOT = 40  # 39 is 2039, and 40 is 1940
MIN_DISTINCT_DAYS_PER_YEAR = 2
DATE_CACHE_SIZE = 100_000

MONTH_PATTERN = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DAY_OF_MONTH_PATTERN = r"\d{1,2}(?:st|nd|rd|th)?"
YEAR_PATTERN = r"(?:\d{4}|\d\d)"
DATE_PATTERNS = [
    r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}",
    r"(?:19|20)\d\d-\d\d|\d\d?/(?:19|20)\d\d",
    rf"\d{{1,2}}[-/]\d{{1,2}}[-/]{YEAR_PATTERN}",
    r"\d{1,2}\. ?\d{1,2}\. ?\d{4}|\d\d\.\d\d\.\d\d",
    rf"{DAY_OF_MONTH_PATTERN}\.?[-/ ]?{MONTH_PATTERN}[-/ ,]*{YEAR_PATTERN}",
    rf"{MONTH_PATTERN}[-/ ]+(?:{DAY_OF_MONTH_PATTERN}[-/ ,]+{YEAR_PATTERN}|\d{{4}})",
]
DATETIME_PATTERN = (
    rf"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?(?P<date>{'|'.join(DATE_PATTERNS)})?"
    r"(?:(?:^|[T:]|,? +)(?P<hour>\d{1,2}):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?"
    r" *(?P<half>[ap]m)? *(?:Z|UTC|GMT)?(?:(?P<zone_hours>[-+]\d\d):?(?P<zone_minutes>\d\d)?)?"
    r"(?: [A-Z]{3,4})?)?$"  # time zone abbreviations are ambiguous, so they are ignored
)
ORDER_DEPENDENT_DATE_PATTERN = r"\d\d?[-/.] ?\d\d?[-/.] ?(?:\d{4}|\d\d)"
DATE_ORDERS: tuple[DateOrder, ...] = ("mdy", "dmy", "ymd")


def compute_date_parts(seconds: Any, offset: float) -> list[Any]:
    """Return the features of DATE_PARTS: days since `offset`, day of year, weekday and hour.

    `seconds` and `offset` are epoch seconds. Uses only operators, so that `seconds` may be
    a NumPy array or a tensor.
    """
    days = seconds / SECONDS_PER_DAY
    return [
        (seconds - offset) / SECONDS_PER_DAY,
        days % DAYS_PER_YEAR,
        (days // 1 + EPOCH_WEEKDAY) % 7,
        seconds % SECONDS_PER_DAY / SECONDS_PER_HOUR,
    ]


def extract_numeric_group(matches: pa.StructArray, group_name: str) -> np.ndarray:
    """Return a capture group of `matches` as float64: 0 if it is empty, NaN for a non-match."""
    text = pc.struct_field(matches, group_name)
    text = pc.replace_substring(text, ",", ".")
    text = pc.if_else(pc.equal(text, ""), "0", text)
    return pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False)


def find_order_dependent_dates(text: pa.Array) -> set[str]:
    """Return the distinct dates in `text`, without times, whose value depends on the date order."""
    pattern = rf"^(?:[A-Za-z]+,? +)?(?P<date>{ORDER_DEPENDENT_DATE_PATTERN})(?:\D|$)"
    matches = pc.extract_regex(pc.unique(text), pattern).drop_null()
    return set(pc.unique(pc.struct_field(matches, "date")).to_pylist())


def find_possible_date_orders(dates: set[str]) -> set[DateOrder]:
    """Return the date orders under which the largest number of `dates` are valid."""
    valid_counts = {
        order: sum(_parse_date(date, order) > -np.inf for date in dates) for order in DATE_ORDERS
    }
    max_count = max(valid_counts.values())
    orders = {order for order in DATE_ORDERS if valid_counts[order] == max_count}
    if len(orders) > 1 and any("." in date for date in dates):
        orders.discard("mdy")  # month-first dates are not written with dots
    return orders


def is_likely_year_first(dates: set[str]) -> bool:
    """Return whether `dates` such as 22-02-28 start with the year, which varies less than days."""
    first_fields = {date[:2] for date in dates}
    last_fields = {date[-2:] for date in dates}
    return len(last_fields) > MIN_DISTINCT_DAYS_PER_YEAR * len(first_fields)


class _FixedCenturyParserInfo(parser.parserinfo):
    """Expands two-digit years with a fixed pivot. dateutil's pivot depends on the current date."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        if year >= 100 or century_specified:
            return year
        return year + (2000 if year < TWO_DIGIT_YEAR_PIVOT else 1900)


PARSER_INFO = _FixedCenturyParserInfo()
DATE_PARSER = parser.parser(PARSER_INFO)


@lru_cache(maxsize=DATE_CACHE_SIZE)
def _parse_date(date: str | None, order: DateOrder) -> float:
    """Return the epoch seconds of midnight on `date`, or NaN if it is None or invalid."""
    if date is None:
        return np.nan
    if not date:  # the cell has only a time of day
        return 0.0
    numeric_match = re.fullmatch(r"(\d\d?)\D+(\d\d?)\D+(\d+)", date)
    try:
        if numeric_match:  # dateutil would silently swap day and month
            if order == "ymd" and len(date) != len("YY-MM-DD"):
                return np.nan
            fields = dict(zip(order, numeric_match.groups(), strict=True))
            year = PARSER_INFO.convertyear(int(fields["y"]), century_specified=len(fields["y"]) > 2)
            midnight = datetime.datetime(year, int(fields["m"]), int(fields["d"]))
        else:
            midnight = DATE_PARSER.parse(date, default=EPOCH)
    except ValueError, OverflowError:
        return np.nan
    return (midnight.replace(tzinfo=None) - EPOCH).total_seconds()


def parse_dates(text: pa.Array, order: DateOrder) -> np.ndarray:
    """Return float64 epoch seconds, with NaN where `text` is null or not a date."""
    timestamps = try_cast(text, pa.timestamp("us"))
    if timestamps is not None:
        return to_seconds(timestamps)
    encoded = pc.dictionary_encode(text, null_encoding="encode")
    return _parse_with_pattern(encoded.dictionary, order)[encoded.indices.to_numpy()]


def _parse_with_pattern(text: pa.Array, order: DateOrder) -> np.ndarray:
    """Return the epoch seconds of the cells that match DATETIME_PATTERN, and NaN for the rest."""
    text = pc.replace_substring_regex(text, r"(-\d\d[T ]\d\d)$", r"\1:00")  # hour without minutes
    matches = pc.extract_regex(text, DATETIME_PATTERN)
    dates = pc.dictionary_encode(pc.struct_field(matches, "date"), null_encoding="encode")
    midnights = np.array([_parse_date(date, order) for date in dates.dictionary.to_pylist()])

    meridiem = pc.utf8_lower(pc.struct_field(matches, "half")).to_numpy(zero_copy_only=False)
    hours = extract_numeric_group(matches, "hour")
    hours = np.where(meridiem == "", hours, hours % 12 + np.where(meridiem == "pm", 12, 0))

    zone_hours = extract_numeric_group(matches, "zone_hours")
    zone_minutes = np.copysign(extract_numeric_group(matches, "zone_minutes"), zone_hours)
    utc_offset_minutes = zone_hours * 60 + zone_minutes
    minutes = hours * 60 + extract_numeric_group(matches, "minute") - utc_offset_minutes
    seconds = extract_numeric_group(matches, "second")
    return midnights[dates.indices.to_numpy()] + minutes * 60 + seconds
