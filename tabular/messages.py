"""Messages that refer to options, and how each interface renders them.

>>> message = make_message(t"Fix the cell, or pass {Option('on_bad_row', 'skip')}.")
>>> message.render("terminal")
'Fix the cell, or pass --on-bad-row skip.'
>>> message.render("python")
'Fix the cell, or pass on_bad_row="skip".'
"""

import json
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from string.templatelib import Template, convert
from typing import Literal

type Interface = Literal["terminal", "python", "http"]
type Text = str | Template | Message


def format_flag(option_name: str) -> str:
    return "--" + option_name.replace("_", "-")


@dataclass(frozen=True)
class Option:
    """An option's keyword name, and its value: True for a switch, a tuple if it is repeated."""

    name: str
    value: bool | int | float | str | tuple[str, ...] | None = None

    def render(self, interface: Interface) -> str:
        if interface == "terminal":
            flag = format_flag(self.name)
            if self.value is None or self.value is True:
                return flag
            values = self.value if isinstance(self.value, tuple) else [str(self.value)]
            return " ".join(f"{flag} {shlex.quote(value)}" for value in values)
        if self.value is None:
            return f"`{self.name}`"
        if isinstance(self.value, bool):
            return f"{self.name}={self.value}"
        return f"{self.name}={json.dumps(self.value, ensure_ascii=False)}"


@dataclass(frozen=True)
class Message:
    """A format string with one `{}` for each of `options`."""

    text: str
    options: tuple[Option, ...] = ()

    def render(self, interface: Interface) -> str:
        return self.text.format(*(option.render(interface) for option in self.options))


def make_message(text: Text) -> Message:
    """Convert a string, or a t-string whose interpolations may be Options or other Text."""
    if isinstance(text, Message):
        return text
    if isinstance(text, str):
        return Message(text.replace("{", "{{").replace("}", "}}"))
    parts = []
    for item in text:
        if isinstance(item, str):
            parts.append(make_message(item))
        elif isinstance(item.value, Option):
            parts.append(Message("{}", (item.value,)))
        elif isinstance(item.value, Template | Message):
            parts.append(make_message(item.value))
        else:
            value = convert(item.value, item.conversion)
            parts.append(make_message(format(value, item.format_spec)))
    return join_messages("", parts)


def join_messages(separator: str, texts: Iterable[Text]) -> Message:
    messages = [make_message(text) for text in texts]
    return Message(
        make_message(separator).text.join(message.text for message in messages),
        tuple(option for message in messages for option in message.options),
    )


def render_suggestions(suggestions: Iterable[Message], interface: Interface) -> str:
    """Join `suggestions`. An HTTP client has no options, so it gets only those that name none."""
    return " ".join(
        suggestion.render(interface)
        for suggestion in suggestions
        if interface != "http" or not suggestion.options
    )
