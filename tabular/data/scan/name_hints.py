"""The only use of column names: their last token breaks ties that the data cannot."""

import re

KEY_TOKENS = {"id", "uuid", "guid", "key", "index", "idx", "row", "rownum", "rownames", "serial"}
TIME_TOKENS = {"date", "time", "timestamp", "period", "step", "trend", "wave"}
TIME_TOKENS |= {"year", "quarter", "month", "week", "day"}
TOKEN_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
PANDAS_INDEX_NAME = "Unnamed: 0"


def _get_last_token(name: str) -> str:
    """Return "id" for "user_id", "userId" or "User ID"."""
    return ["", *TOKEN_PATTERN.findall(name)][-1].lower()


def has_key_suffix(name: str) -> bool:
    return _get_last_token(name) in KEY_TOKENS or name.endswith(PANDAS_INDEX_NAME)


def has_time_suffix(name: str) -> bool:
    return _get_last_token(name) in TIME_TOKENS
