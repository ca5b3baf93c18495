"""Null tokens: the strings, in lower case, that denote a missing value in a file."""

SPREADSHEET_ERRORS = "#n/a #na #div/0! #value! #ref! #name? #num! #null! #spill! #calc! #nv #wert!"
NULL_TOKENS = frozenset(
    ["", "na", "n/a", "nan", "null", "<na>", "nat", "?", "\\n", *SPREADSHEET_ERRORS.split()]
)
# The additional tokens could be valid categories, but they cannot be numbers or dates.
NUMERIC_NULL_TOKENS = NULL_TOKENS | {"none", "nil", "missing", "n.a.", "-", "--", "–", "—", "."}
NUMERIC_NULL_TOKENS |= {"0000-00-00", "0000-00-00 00:00:00"}
