"""Access decoded rows by column, and measure the agreement between pairs of rows."""

from collections.abc import Iterator

import numpy as np

from tabular.data.values.rows import DecodedRows
from tabular.schema import Schema

PRIMARY_SLOT_PARTS = ("", "day")  # the slot of a numeric column, and the first slot of a date


def get_column_values(name: str, decode_schema: Schema, rows: DecodedRows) -> np.ndarray:
    """Return column `name` of `rows`: float32 numbers or days, or uint64 category hashes."""
    slots = decode_schema.numeric_slots
    for part in PRIMARY_SLOT_PARTS:
        if (name, part) in slots:
            return rows.numeric_values[:, slots.index((name, part))]
    categorical_names = [column.name for column in decode_schema.select_columns("categorical")]
    return rows.hashes[:, categorical_names.index(name)]


def iter_columns(decode_schema: Schema, rows: DecodedRows) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and values of each numeric, date and categorical column of `rows`."""
    # The arrays end with values that are not needed here: the weight, the words and the label.
    slots = decode_schema.numeric_slots
    for (name, part), values in zip(slots, rows.numeric_values.T, strict=False):
        if part in PRIMARY_SLOT_PARTS:
            yield name, values
    categorical_columns = decode_schema.select_columns("categorical")
    for column, values in zip(categorical_columns, rows.hashes.T, strict=False):
        yield column.name, values


def is_numeric_array(values: np.ndarray) -> bool:
    """Return whether a column's `values` are numbers or days, rather than category hashes."""
    return values.dtype.kind == "f"


def compute_chance_agreement(values: np.ndarray) -> float:
    """Return the probability that two `values`, drawn without replacement, are equal."""
    counts = np.unique(values, return_counts=True)[1].astype(float)
    return float((counts * (counts - 1)).sum() / max(len(values) * (len(values) - 1), 1))
