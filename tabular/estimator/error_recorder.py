"""Recover the exceptions of Python callbacks, which TensorFlow reduces to an OpError's text."""

from collections.abc import Iterator
from contextlib import contextmanager


class ErrorRecorder:
    """Holds the first exception that a callback of an input pipeline raised."""

    def __init__(self) -> None:
        self.error: Exception | None = None

    @contextmanager
    def record_errors(self) -> Iterator[None]:
        """Record an exception from the block, and let it propagate so that TensorFlow stops."""
        try:
            yield
        except Exception as error:
            if self.error is None:
                self.error = error
            raise
