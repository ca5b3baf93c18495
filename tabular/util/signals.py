"""Process termination on SIGTERM, on SIGINT, or when the parent process exits."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from tabular.errors import Interrupted


def raise_interrupted(signal_number: int, frame: Any) -> NoReturn:
    """Handle a signal by raising Interrupted, so that unwinding removes partial files."""
    raise Interrupted("Stopped by a signal.", signal_number)


def exit_with_parent() -> None:
    """Kill this process when its stdin, a pipe that the parent holds open, is closed."""

    def wait_for_eof() -> None:
        os.read(sys.stdin.fileno(), 1)
        signal.raise_signal(signal.SIGKILL)

    threading.Thread(target=wait_for_eof, daemon=True).start()


@contextmanager
def defer_signals(on_signal: Callable[[int], None] | None = None) -> Iterator[list[int]]:
    """Record SIGTERM and SIGINT in the yielded list, instead of running their handlers.

    Each is deferred once: its second occurrence runs the original handler. `on_signal` is called
    with the number of each deferred signal. Has no effect outside the main thread.
    """
    original_handlers: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            handler = signal.getsignal(signal_number)
            if handler not in (signal.SIG_IGN, None):
                original_handlers[signal_number] = handler
    received_signals: list[int] = []

    def record_signal(number: int, frame: Any) -> None:
        received_signals.append(number)
        signal.signal(number, original_handlers[number])
        if on_signal:
            on_signal(number)

    for number in original_handlers:
        signal.signal(number, record_signal)
    try:
        yield received_signals
    finally:
        for number, handler in original_handlers.items():
            signal.signal(number, handler)
