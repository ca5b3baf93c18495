"""Progress bars and log messages on stderr.

Messages go to the `tabular` logger. It has its own handler and does not propagate, so it prints
without any logging configuration and leaves the caller's unchanged.
"""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

TERMINAL_REFRESH_SECONDS = 0.2
LOG_REFRESH_SECONDS = 10
MAX_REFRESH_SECONDS = 60
# Per call rather than a logger level, since threads may call the API with different `quiet`.
_is_hidden: ContextVar[bool] = ContextVar("is_hidden", default=False)


def is_output_hidden() -> bool:
    """Return `quiet`, to pass it to a child process. It must affect only what is displayed."""
    return _is_hidden.get()


@contextmanager
def hide_output(quiet: bool = True) -> Iterator[None]:
    """If `quiet`, hide progress bars and log messages in the current context."""
    token = _is_hidden.set(quiet or _is_hidden.get())
    try:
        yield
    finally:
        _is_hidden.reset(token)


def iterate_quietly[T](items: Iterator[T], quiet: bool = True) -> Iterator[T]:
    """Yield `items`, hiding output while each is produced but not while the caller holds it."""
    while True:
        with hide_output(quiet):
            item = next(items, None)
        if item is None:
            return
        yield item


class _SafeStderr:
    """The current sys.stderr, ignoring write errors so that a closed pipe cannot abort a run."""

    def write(self, text: str) -> None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            with suppress(OSError):  # otherwise Python retries the flush at exit
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())

    def flush(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


STDERR = _SafeStderr()


class _ProgressBar(tqdm):
    """tqdm without its monitor thread and inter-process lock, which outlive the bar."""

    monitor_interval = 0
    _lock = threading.RLock()


def create_bar(title: str, total: int | None = None, initial: int = 0, delay: float = 1.0) -> tqdm:
    """Return a bar at `initial` of `total` rows, which appears after `delay` seconds."""
    return _ProgressBar(
        desc=title,
        file=STDERR,
        dynamic_ncols=True,
        total=total,
        initial=initial,
        unit=" rows",
        unit_scale=True,
        delay=delay,
        mininterval=TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else LOG_REFRESH_SECONDS,
        maxinterval=MAX_REFRESH_SECONDS,
        disable=_is_hidden.get(),
    )


def write_notice(message: str) -> None:
    """Write `message` to stderr above any progress bar, even if output is hidden."""
    _ProgressBar.write(message, file=STDERR)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not _is_hidden.get():
            write_notice(self.format(record))


logger = logging.getLogger("tabular")
logger.addHandler(_StderrHandler())
logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
