"""Exceptions for expected failures, with their exit codes, and helpers to format messages."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from tabular.messages import Interface, Message, Text, make_message, render_suggestions

CHECK_FAILED_EXIT_CODE = 3
SIGNAL_EXIT_CODE_BASE = 128  # shells report a signal as 128 + its number


@dataclass(frozen=True)
class Problem:
    """The cause of an error, suggestions to fix it, and the values involved."""

    cause: Message
    suggestions: tuple[Message, ...] = ()
    evidence: dict[str, Any] = field(default_factory=dict)

    def render(self, interface: Interface) -> str:
        advice = render_suggestions(self.suggestions, interface)
        return " ".join(filter(None, [self.cause.render(interface), advice]))


def make_problem(cause: Text, *suggestions: Text, **evidence: Any) -> Problem:
    """Build a Problem. Each suggestion is a sentence that an interface may omit."""
    return Problem(make_message(cause), tuple(map(make_message, suggestions)), evidence)


class TabularError(Exception):
    """The base class of the exceptions that tabular raises for expected failures.

    Takes the arguments of `make_problem`. `str()` renders options as Python keywords.

    Attributes:
        problems: The cause, suggestions and evidence of each problem.
        exit_code: The exit code of the command line for this error.
    """

    exit_code = 2

    def __init__(self, cause: Text = "", *suggestions: Text, **evidence: Any) -> None:
        self._set_problems([make_problem(cause, *suggestions, **evidence)])

    def _set_problems(self, problems: Sequence[Problem]) -> None:
        self.problems = list(problems)
        self.args = (self.render("python"),)

    @classmethod
    def from_problems(cls, problems: Sequence[Problem]) -> Self:
        """Return one error that reports `problems`, one to a line."""
        error = cls()
        error._set_problems(problems)
        return error

    def render(self, interface: Interface) -> str:
        return "\n".join(problem.render(interface) for problem in self.problems)

    def __reduce__(self) -> tuple[Any, ...]:
        """Bypass __init__, which pickle would call with the rendered message alone."""
        return type(self).__new__, (type(self), *self.args), self.__dict__


class InputError(TabularError, ValueError):
    """The data, the options or the environment is invalid."""


class MissingTensorFlowError(InputError):
    """TensorFlow is not installed. Raised before any work is done, so the call can be repeated."""


class ServerUnreachableError(InputError):
    """A server did not respond. The data may be valid, so the call can be retried."""


class Interrupted(TabularError):
    """A signal stopped training, after its state was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number
        self.exit_code = SIGNAL_EXIT_CODE_BASE + signal_number


def quote_text(text: str, limit: int = 80) -> str:
    """Return `text` in double quotes, on one line, truncated to `limit` characters."""
    truncated = text if len(text) <= limit else text[:limit] + "…"
    return '"' + truncated.replace("\n", "\\n") + '"'


def format_names(names: Iterable[str], limit: int = 8) -> str:
    """Quote and join the first `limit` of `names`, followed by the count of the others."""
    quoted_names = [quote_text(name) for name in names]
    omitted_count = len(quoted_names) - limit
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(quoted_names[:limit]) + suffix


def format_count(count: int, noun: str) -> str:
    """Return `count` and the singular or plural of `noun`, as in "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def find_closest_match(text: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the name in `known` that is most similar to `text`, ignoring case.

    Returns None if no similarity ratio reaches `cutoff`, which is between 0 and 1.
    """
    name_by_casefold = {name.casefold(): name for name in known}
    matches = difflib.get_close_matches(text.casefold(), name_by_casefold, n=1, cutoff=cutoff)
    return name_by_casefold[matches[0]] if matches else None


@contextmanager
def translate_os_errors() -> Iterator[None]:
    """Raise an OSError as an InputError, since a full disk or a denied permission is not a bug."""
    try:
        yield
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        raise InputError(f"{prefix}{error.strerror or error}.") from error
