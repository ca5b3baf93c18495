"""Escape user text, so that it cannot inject terminal escape sequences or reorder a line."""

import re

# C0 and C1 controls, line and paragraph separators, bidirectional controls and lone surrogates.
CONTROL_CHARACTER_PATTERN = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_control_characters(text: str) -> str:
    return CONTROL_CHARACTER_PATTERN.sub(
        lambda match: match[0].encode("unicode_escape").decode(), text
    )
