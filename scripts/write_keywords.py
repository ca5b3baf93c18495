"""Write tabular/api/keywords.py from tabular/config.py, so that editors know each keyword."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from tabular import config

TARGET = Path(config.__file__).parent / "api" / "keywords.py"
FILE_HEADER = '''\
"""The keywords of the Python API. Written by scripts/write_keywords.py: do not edit."""

from collections.abc import Sequence
from os import PathLike
from typing import Literal, TypedDict


class Keywords(TypedDict, total=False):
    quiet: bool
'''


def format_literal(choices: tuple[str, ...]) -> str:
    """Return a Literal annotation, quoted as ruff formats it."""
    quoted_choices = [repr(choice) if choice == '"' else json.dumps(choice) for choice in choices]
    return f"Literal[{', '.join(quoted_choices)}]"


def format_annotation(field: FieldInfo) -> str:
    """Return the type that `field` accepts, which is wider than its own if it converts values."""
    types = (field.annotation, *get_args(field.annotation))
    choices = next((get_args(type_) for type_ in types if get_origin(type_) is Literal), None)
    if choices:
        annotation = format_literal(choices)
    elif field.default == ():
        annotation = "str | Sequence[str]"
    elif Path in types or config.LocalPath in types:
        annotation = "str | PathLike[str]"
    elif config.Seconds in types:
        annotation = "str | float"
    elif config.LayerSizes in types:
        annotation = "str | int | Sequence[int]"
    elif field.title in ("LABEL", "RULE"):
        annotation = "str | float"
    else:
        annotation = next(type_ for type_ in (bool, int, float, str) if type_ in types).__name__
    return f"{annotation} | None" if field.default is None else annotation


def get_keywords_class_name(options_class: type) -> str:
    return options_class.__name__.replace("Options", "Keywords")


def format_typed_dict(options_class: type[config.Options]) -> str:
    """Return the source of a TypedDict with the options that `options_class` adds to its bases."""
    bases = [base for base in options_class.__bases__ if issubclass(base, config.Options)]
    lines = []
    for name, field in options_class.model_fields.items():
        is_positional = field.is_required() or name == "model_dir"
        is_inherited = any(name in base.model_fields for base in bases)
        if not is_positional and not is_inherited:
            lines.append(f"    {name}: {format_annotation(field)}\n")
    class_name = get_keywords_class_name(options_class)
    base_names = ", ".join(map(get_keywords_class_name, bases))
    body = "".join(lines) or "    pass\n"
    return f"\n\nclass {class_name}({base_names}, total=False):\n{body}"


def generate_source() -> str:
    """Return the source of tabular/api/keywords.py."""
    options_classes = [
        value
        for value in vars(config).values()
        if isinstance(value, type) and config.Options in value.__mro__[1:]
    ]
    return FILE_HEADER + "".join(map(format_typed_dict, options_classes))


if __name__ == "__main__":
    TARGET.write_text(generate_source())
