"""Build the schema of the first scan pass from the options and the first rows."""

from collections import Counter
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from tabular.config import DataOptions
from tabular.data.files import reader
from tabular.data.files.cell_types import simplify_array_type, to_string_array
from tabular.data.files.dialect import ROW_NAMES_COLUMN
from tabular.data.files.names import Header
from tabular.data.files.source import Source
from tabular.data.scan import infer
from tabular.data.scan.name_hints import has_key_suffix
from tabular.data.values import categories, numbers
from tabular.errors import InputError, quote_text
from tabular.messages import Option
from tabular.schema import Column, Schema

# The name of the option that declares how a column is used.
type ColumnRole = Literal["label", "weight", "drop", "categorical", "numeric", "text"]

PARTITION_VALUE_REPEATS = 20  # so that partition values do not look like identifiers or free text
FIRST_UNNAMED_COLUMN = "c0"  # in a file without a header


def infer_schema(sources: list[Source], options: DataOptions) -> tuple[Schema, set[str]]:
    """Return the initial schema, and the names of the columns that may be identifiers."""
    header = sources[0].header
    label_name = header.resolve_column_name(options.label, Option("label"))
    weight_name = None
    if options.weight:
        weight_name = header.resolve_column_name(options.weight, Option("weight"))
    roles = _resolve_column_roles(header, options)
    for source in sources:
        reader.require_same_columns(sources[0], source)

    source, head = _read_first_nonempty_head(sources)
    declared_categorical = source.get_declared_categorical_columns()
    columns = []
    identifier_candidates = set()
    for name in header.names:
        column_index = source.header.require_column_index(name)
        role = roles.get(name)
        if role is None and name == ROW_NAMES_COLUMN:
            role = "drop"
        elif role is None and name in declared_categorical:
            role = "categorical"

        if role == "drop":
            columns.append(Column(name=name, kind="ignored", reason="dropped"))
        elif role == "categorical":
            columns.append(Column(name=name, kind="categorical"))
        elif role not in ("label", "weight"):
            cells = simplify_array_type(head.column(column_index))
            if name in source.partition_values:
                cells = _collect_partition_cells(name, sources)
            column = _infer_feature_column(name, cells, role, options)
            if role is None and _is_identifier_candidate(column, cells):
                identifier_candidates.add(name)
            columns.append(column)

    schema = Schema(
        columns=tuple(columns),
        label=Column(name=label_name, kind="categorical"),
        weight=weight_name,
        na=options.na,
        not_na=options.not_na,
        header=tuple(header.names),
    )
    return schema, identifier_candidates


def _resolve_column_roles(header: Header, options: DataOptions) -> dict[str, ColumnRole]:
    """Return the role of each column that `options` names, by its name in `header`."""
    names_by_role: dict[ColumnRole, tuple[str, ...]] = {
        "label": (options.label,),
        "weight": (options.weight,) if options.weight else (),
        "drop": options.drop,
        "categorical": options.categorical,
        "numeric": options.numeric,
        "text": options.text,
    }
    roles: dict[str, ColumnRole] = {}
    for role, given_names in names_by_role.items():
        for given_name in given_names:
            name = header.resolve_column_name(given_name, Option(role))
            if roles.setdefault(name, role) != role:
                raise _make_conflict_error(name, roles[name], role)

    # The split needs the time and group columns, so they are read even if they are dropped.
    if options.time:
        name = header.resolve_column_name(options.time, Option("time"))
        if roles.get(name) == "drop":
            del roles[name]
    if options.group:
        name = header.resolve_column_name(options.group, Option("group"))
        if roles.get(name) in ("label", "weight", "numeric", "text"):
            raise _make_conflict_error(name, roles[name], "group")
        roles[name] = "categorical"
    return roles


def _make_conflict_error(column_name: str, first_option: str, second_option: str) -> InputError:
    return InputError(
        t"{quote_text(column_name)} is given to both {Option(first_option)} and "
        t"{Option(second_option)}.",
        column=column_name,
    )


def _read_first_nonempty_head(sources: list[Source]) -> tuple[Source, pa.RecordBatch]:
    """Return the first source that has rows (or else the last source), and its first rows."""
    for source in sources:
        head = source.read_head()
        if head.num_rows:
            break
    return source, head


def _collect_partition_cells(name: str, sources: list[Source]) -> pa.Array:
    """Return cells of partition column `name` from all `sources`, since each has one value."""
    values = list(dict.fromkeys(source.partition_values.get(name, "") for source in sources))
    return pa.array(values[: infer.INFERENCE_SAMPLE_SIZE] * PARTITION_VALUE_REPEATS)


def _infer_feature_column(
    name: str, cells: pa.Array, role: ColumnRole | None, options: DataOptions
) -> Column:
    if role == "text":
        column = Column(name=name, kind="categorical")
    else:
        column = infer.infer_column(name, cells, options, is_declared_numeric=role == "numeric")
    if column.kind != "categorical":
        return column
    value_counts = Counter(categories.to_normalized_text(cells).to_pylist())
    return infer.infer_max_words(column, value_counts, len(cells), options)


def _is_identifier_candidate(column: Column, cells: pa.Array) -> bool:
    """Return whether `column` could be an identifier, and its `cells` are distinct."""
    is_named_as_key = column.name == FIRST_UNNAMED_COLUMN or has_key_suffix(column.name)
    if column.max_words or not (column.kind == "categorical" or is_named_as_key):
        return False
    strings = numbers.replace_null_tokens(to_string_array(cells)).drop_null()
    return len(strings) >= infer.MIN_IDENTIFIER_ROWS and len(pc.unique(strings)) == len(strings)
