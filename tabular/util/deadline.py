"""The time by which a command must finish."""

import math
import time
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Deadline:
    """A `time.monotonic()` value, which all processes on a machine share."""

    expiry_time: float = math.inf

    @classmethod
    def from_time_limit(cls, seconds: float | None, start_time: float | None = None) -> Self:
        """Return the deadline `seconds` after `start_time` (default: now). None never expires."""
        if seconds is None:
            return cls()
        return cls((start_time or time.monotonic()) + seconds)

    @property
    def remaining_seconds(self) -> float:
        return self.expiry_time - time.monotonic()


NO_DEADLINE = Deadline()
