"""Print results to stdout, and errors to stderr."""

import io
import json
import os
import signal
import sys
from typing import TYPE_CHECKING, TextIO

from tabular.errors import TabularError
from tabular.report.escaping import escape_control_characters
from tabular.util import machine, signals

if TYPE_CHECKING:
    from tabular.results import Result


def prepare_process() -> None:
    """Configure SIGTERM, memory management and stdout for a command-line process."""
    signal.signal(signal.SIGTERM, signals.raise_interrupted)
    machine.configure_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _try_print(text: str, stream: TextIO) -> bool:
    """Print `text`, and return whether that succeeded.

    A closed pipe, as after `| head`, is not an error. Any other failure to write to stdout, such
    as a full disk, exits the process.
    """
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        # Redirect the stream, because Python would otherwise retry the flush at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, BrokenPipeError) and stream is not sys.stderr:
            _try_print(f"error: The result cannot be printed: {error.strerror}.", sys.stderr)
            raise SystemExit(TabularError.exit_code) from None
        return False
    return True


def print_result(result: Result, as_json: bool) -> bool:
    """Print `result`, and return whether stdout is still open."""
    text = json.dumps(result.to_dict()) if as_json else result.render("terminal")
    return _try_print(text, sys.stdout)


def print_error(error: TabularError, as_json: bool) -> int:
    """Print `error`, or the result that a CheckFailed holds, and return the exit code."""
    if result := getattr(error, "result", None):
        print_result(result, as_json)
        return error.exit_code
    message = error.render("terminal")
    for line in message.split("\n"):
        _try_print(f"error: {escape_control_characters(line)}", sys.stderr)
    if as_json:
        _try_print(json.dumps({"error": message, "exit_code": error.exit_code}), sys.stdout)
    return error.exit_code
