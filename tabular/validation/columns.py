"""Checks for columns that would mislead the model, or that it excludes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from tabular.config import DateOrder
from tabular.data.files.names import normalize_name
from tabular.data.scan.describe import DatasetProfile
from tabular.data.values.categories import NUMBER_PATTERN
from tabular.errors import format_count, format_names, quote_text
from tabular.findings import Check, Finding
from tabular.messages import Option, Text
from tabular.schema import Column, IgnoreReason, Profile, Schema

INTEGER_PATTERN = re.compile(r"[-+]?\d+([.,]0*)?")
DECIMAL_PATTERN = re.compile(r"-?\d+\.\d+")
QUANTITY_PATTERN = re.compile(r"[-+]?[\d.,]+( \w{1,5})?")  # a number and an optional unit

MIN_MISSING_FRACTION = 0.9
MAX_NUMERIC_CATEGORIES = 10  # distinct numbers that can still be category codes
MAX_REPORTED_ALIASES = 20  # per column
MAX_SUGGESTED_COLUMNS = 10

MIN_VARYING_ROWS = 10  # with fewer, two almost constant columns can be equal by chance
MAX_INTERDECILE_DISTANCE = 1_000  # from the median, in interdecile ranges
MEDIAN_DECILE_INDEX = 4
MAX_EXACT_SENTINEL = 10**7  # float32 keeps seven digits


def make_column_option(option_name: str, column_names: Sequence[str]) -> Option:
    """Return the option for one of `column_names`, with its value if there is only one."""
    if len(column_names) == 1:
        return Option(option_name, tuple(column_names))
    return Option(option_name)


def _make_column_finding(
    check: Check, column_names: list[str], description: str, **evidence: Any
) -> Finding:
    """Return a finding that lists `column_names`, and passes if there are none."""
    message = f"{description}: {format_names(column_names) or 'no column'}."
    return check.to_finding(column_names, message, columns=column_names, **evidence)


def _select_excluded_names(profile: Profile, reason: IgnoreReason) -> list[str]:
    return [name for name, column in profile.columns.items() if column.reason == reason]


def _make_repeated_option(option_name: str, column_names: Sequence[str]) -> Option:
    return Option(option_name, tuple(column_names[:MAX_SUGGESTED_COLUMNS]))


def _suggest_identifier_kinds(profile: Profile) -> list[Text]:
    """Return a suggestion to use the numeric identifiers, and one for the others, if they exist."""
    names_by_kind = defaultdict(list)
    for name in _select_excluded_names(profile, "identifier"):
        names_by_kind["numeric" if profile.columns[name].deciles else "categorical"].append(name)
    return [
        t"To use a {kind} identifier as a feature, pass {_make_repeated_option(kind, names)}."
        for kind, names in names_by_kind.items()
    ]


def check_identifier_columns(profile: Profile) -> Finding:
    suggestions = [
        "Identifiers do not generalize to new rows.",
        *_suggest_identifier_kinds(profile),
    ]
    check = Check("id_column", suggestions, severity="pass")
    names = _select_excluded_names(profile, "identifier")
    return _make_column_finding(check, names, "Excluded from the model as identifiers")


def check_constant_columns(profile: Profile) -> Finding:
    advice = "If they should vary, check the export that produced them."
    check = Check("constant_column", advice, severity="pass")
    names = _select_excluded_names(profile, "constant")
    return _make_column_finding(check, names, "Excluded from the model as constant")


def check_mostly_missing_columns(profile: Profile) -> Finding:
    check = Check("mostly_missing", "The model handles missing values, but check for data loss.")
    missing_fractions = {}
    for name, column in profile.columns.items():
        fraction = (column.missing or 0) / profile.rows
        if MIN_MISSING_FRACTION <= fraction < 1:
            missing_fractions[name] = fraction
    description = f"Missing in {MIN_MISSING_FRACTION:.0%} of the rows or more"
    return _make_column_finding(
        check, list(missing_fractions), description, shares=missing_fractions
    )


def check_feature_count(schema: Schema, profile: Profile) -> Finding:
    suggestions = ["Add columns, or drop fewer.", *_suggest_identifier_kinds(profile)]
    check = Check("no_features", suggestions, severity="fail")
    message = f"The model has {format_count(len(schema.features), 'feature column')}."
    return check.to_finding(not schema.features, message)


def _has_mixed_types(column: Column, value_counts: dict[str, int]) -> bool:
    """Return whether a categorical `column` holds numbers in most rows and text in others."""
    numeric_counts = [
        count for value, count in value_counts.items() if QUANTITY_PATTERN.fullmatch(value)
    ]
    has_text = any(
        not value.isdigit() and not NUMBER_PATTERN.fullmatch(value) for value in column.values
    )
    is_mostly_numeric = 2 * sum(numeric_counts) > sum(value_counts.values())
    return has_text and len(numeric_counts) > MAX_NUMERIC_CATEGORIES and is_mostly_numeric


def check_mixed_types(
    schema: Schema, declared_categorical: set[str], value_counts: dict[str, dict[str, int]]
) -> Finding:
    """Check the categorical columns whose normalized names are not in `declared_categorical`."""
    names = [
        column.name
        for column in schema.select_columns("categorical")
        if _has_mixed_types(column, value_counts[column.name])
        and normalize_name(column.name) not in declared_categorical
    ]
    numeric_option = _make_repeated_option("numeric", names)
    suggestions = [
        t"If they are numeric, pass {numeric_option} to see the first bad cell.",
        t"If they are codes, pass {_make_repeated_option('categorical', names)}.",
    ]
    check = Check("mixed_column", suggestions)
    description = "Mostly numbers, but read as categorical because many cells contain text"
    return _make_column_finding(check, names, description)


def check_category_aliases(schema: Schema) -> Finding:
    aliases_by_column: dict[str, dict[str, str]] = {}
    for column in (schema.label, *schema.columns):
        # Reading 1.0 as 1 is not worth a warning.
        aliases = [
            (alias, category)
            for alias, category in column.aliases.items()
            if not INTEGER_PATTERN.fullmatch(alias)
        ]
        if aliases:
            aliases_by_column[column.name] = dict(aliases[:MAX_REPORTED_ALIASES])

    description = "Category aliases were merged into the most frequent form"
    if aliases_by_column:
        first_aliases = next(iter(aliases_by_column.values()))
        alias, category = next(iter(first_aliases.items()))
        description += f" ({quote_text(alias)} is read as {quote_text(category)})"
    check = Check("spelling_merged", "If they are different values, rename them in the file.")
    return _make_column_finding(
        check, list(aliases_by_column), description, merged=aliases_by_column
    )


def check_numerically_equal_categories(schema: Schema) -> Finding:
    names = []
    for column in (schema.label, *schema.columns):
        decimals = [value for value in column.values if DECIMAL_PATTERN.fullmatch(value)]
        if len(set(map(float, decimals))) < len(decimals):
            names.append(column.name)
    check = Check("spelling_kept_apart", "If they are the same number, write it in one format.")
    return _make_column_finding(check, names, "Values such as 1.1 and 1.10 are separate categories")


def check_ambiguous_dates(assumed_orders: dict[str, DateOrder]) -> Finding:
    suggestions = [
        t"If the day is first, pass {Option('date_order', 'dmy')}.",
        t"If the month is, pass {Option('date_order', 'mdy')}.",
        t"If a two-digit year is, pass {Option('date_order', 'ymd')}.",
    ]
    check = Check("date_ambiguous", suggestions)
    description = "The order of day, month and year is ambiguous"
    if assumed_orders:
        description += (
            f", and was assumed to be {' or '.join(sorted(set(assumed_orders.values())))}"
        )
    return _make_column_finding(check, list(assumed_orders), description)


def _iter_sampled_features(dataset: DatasetProfile) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and sampled values of each numeric, date and categorical feature."""
    schema = dataset.schema
    for (name, part), values in zip(schema.numeric_slots, dataset.sample.numeric.T, strict=True):
        if part in ("", "day"):
            yield name, values
    categorical_columns = schema.select_columns("categorical")
    for column, codes in zip(categorical_columns, dataset.sample.codes.T, strict=True):
        yield column.name, codes


def check_duplicate_columns(dataset: DatasetProfile, referenced_columns: list[str]) -> Finding:
    """Find equal features. One in `referenced_columns`, which an option names, is to be kept."""
    columns = {column.name: column for column in dataset.schema.features}
    names_by_content = defaultdict(list)
    for name, values in _iter_sampled_features(dataset):
        varying_row_count = np.count_nonzero(values != values[0])
        if varying_row_count >= MIN_VARYING_ROWS and values.min() != values.max():
            # The sampled values are relative to the column's offset, or index its vocabulary.
            column = columns[name]
            content = (column.kind, column.offset, column.values, hash(values.tobytes()))
            names_by_content[content].append(name)
    referenced_names = set(map(normalize_name, referenced_columns))
    groups = [
        sorted(names, key=lambda name: normalize_name(name) not in referenced_names)
        for names in names_by_content.values()
        if len(names) > 1
    ]
    option = _make_repeated_option("drop", [name for names in groups for name in names[1:]])
    check = Check("duplicate_column", t"Pass {option} to keep one column of each group.")
    description = "Equal to another column in every sampled row"
    return _make_column_finding(check, list(chain(*groups)), description, groups=groups)


def check_extreme_values(dataset: DatasetProfile) -> Finding:
    statistics = dataset.statistics
    ranges_by_slot = dict(
        zip(statistics.decode_schema.numeric_slots, statistics.min_max_missing.T, strict=False)
    )
    outliers: dict[str, dict[str, Any]] = {}
    for column in dataset.schema.select_columns("numeric"):
        deciles = dataset.profile.columns[column.name].deciles
        if not deciles:
            continue
        minimum, maximum, _ = ranges_by_slot[column.name, ""]
        median = deciles[MEDIAN_DECILE_INDEX]
        interdecile_range = deciles[-1] - deciles[0]
        extremes = (minimum + column.offset, maximum + column.offset)
        farthest = max(extremes, key=lambda value: abs(value - median))
        max_distance = MAX_INTERDECILE_DISTANCE * interdecile_range
        if np.isinf(farthest) or (interdecile_range and abs(farthest - median) > max_distance):
            outliers[column.name] = {"value": f"{farthest:.7g}", "median": median}

    description = "Values far outside the interdecile range"
    suggestions: list[Text] = ["The model clips them."]
    if outliers:
        example = next(iter(outliers.values()))["value"]
        description += f", such as {example}"
        if abs(float(example)) < MAX_EXACT_SENTINEL:
            suggestions.append(
                t"If it stands for a missing value, pass {Option('na', (example,))}."
            )
        else:
            suggestions.append(
                t"If one stands for a missing value, pass it to {Option('na')} with all its digits."
            )
    check = Check("extreme_values", suggestions)
    return _make_column_finding(check, list(outliers), description, values=outliers)
