"""Command-line options, made from the models in `tabular.config`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from tabular import config
from tabular.messages import format_flag

CommandFunction = Callable[..., Any]


def _make_click_option(name: str, field: FieldInfo) -> Callable[[CommandFunction], CommandFunction]:
    """Return a click option that gives pydantic a string to validate, or None if absent."""
    types = (field.annotation, *get_args(field.annotation))
    choices = next((get_args(type_) for type_ in types if get_origin(type_) is Literal), None)
    help_text = field.description or ""
    if field.default and not field.is_required():
        help_text += f" Default: {field.default}."
    settings: dict[str, Any] = {"metavar": field.title or "N"}
    if field.annotation is bool:
        settings = {"is_flag": True}
    elif field.default == ():
        settings["multiple"] = True
        settings["callback"] = lambda _context, _parameter, values: values or None
    elif Path in types or config.LocalPath in types:
        settings["type"] = click.Path()
    elif choices:
        settings["metavar"] = "|".join(choices)
        settings["shell_complete"] = lambda _context, _parameter, prefix: [
            choice for choice in choices if choice.startswith(prefix)
        ]
    return click.option(format_flag(name), help=help_text, default=None, **settings)


def add_model_options(
    options_class: type[config.Options],
) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that adds an option per field, with the ReadOptions last in --help."""

    def add_options(command: CommandFunction) -> CommandFunction:
        fields = options_class.model_fields
        read_names = []
        if issubclass(options_class, config.ReadOptions):
            read_names = list(config.ReadOptions.model_fields)
        other_names = [name for name in fields if name not in read_names]
        for name in reversed(other_names + read_names):  # decorators apply from the bottom up
            command = _make_click_option(name, fields[name])(command)
        return command

    return add_options


class MultiPathOption(click.Option):
    """An option that takes all following paths, as a shell expands `--eval-data parts/*.csv`."""

    def __init__(self, *names: Any, **settings: Any) -> None:
        settings |= {"multiple": True, "metavar": "DATA", "type": click.Path()}
        super().__init__(
            *names, callback=lambda _context, _parameter, paths: list(paths) or None, **settings
        )


class MultiPathCommand(click.Command):
    """A command that rewrites `--flag a b` as `--flag a --flag b` for each MultiPathOption."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        multi_path_flags = {
            flag
            for parameter in self.params
            if isinstance(parameter, MultiPathOption)
            for flag in parameter.opts
        }
        expanded_args: list[str] = []
        for argument in args:
            preceding_flag = expanded_args[-2] if len(expanded_args) > 1 else ""
            if preceding_flag in multi_path_flags and not argument.startswith("-"):
                expanded_args.append(preceding_flag)
            expanded_args.append(argument)
        return super().parse_args(context, expanded_args)
