"""The names of a model's inputs in TensorFlow Serving."""

import keyword
import re

from tabular.schema import Schema

SIGNATURE_NAME = "serving_default"


def _to_argument_name(input_name: str) -> str:
    """Return the name that TensorFlow gives to `input_name` when it loads a signature."""
    name = re.sub(r"\W", "_", input_name)
    return name if name[:1].isalpha() else f"arg_{name}"


def build_input_names(schema: Schema) -> dict[str, str]:
    """Map each feature to its input name: the column name, unless that is invalid or collides."""
    input_names = {}
    used_names = {"self", *keyword.kwlist}
    # Columns that TensorFlow does not rename come first, so they keep their names in a collision.
    columns = sorted(
        schema.features, key=lambda column: column.name != _to_argument_name(column.name)
    )
    for column in columns:
        name = column.name if _to_argument_name(column.name).isidentifier() else "column"
        while _to_argument_name(name) in used_names:
            name += "_"
        input_names[column.name] = name
        used_names.add(_to_argument_name(name))
    return input_names
