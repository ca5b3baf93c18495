"""Partition columns, which Hive and Spark store in directory names such as `year=2024/`."""

import os
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from urllib.parse import unquote

from tabular.data.files.location import Location
from tabular.data.files.names import Header, normalize_name
from tabular.data.files.source import Source

HIVE_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@lru_cache(maxsize=16)
def _parse_partition_path(directory: str) -> dict[str, str]:
    partition_values = {}
    for component in os.path.normpath(directory).split("/"):
        encoded_key, equals_sign, encoded_value = component.partition("=")
        key = unquote(encoded_key).strip()
        if equals_sign and key:
            value = unquote(encoded_value)
            partition_values[key] = "" if value == HIVE_NULL_PARTITION else value
    return partition_values


def get_partition_values(entry: Location) -> dict[str, str]:
    """Return the partition values, by key, of all directories in the absolute path of `entry`."""
    if entry.file_type == "directory":
        return _parse_partition_path(entry.absolute_path)
    return _parse_partition_path(os.path.dirname(entry.absolute_path))


def find_incidental_keys(
    files: Sequence[Location],
    pattern_roots: Sequence[Location],
    referenced_columns: Collection[str],
) -> set[str]:
    """Return the keys that merely locate the data, such as `attempt` in /jobs/attempt=3/data/.

    Such a key is in one of `pattern_roots`, is not in `referenced_columns`, and has at most one
    distinct value among `files`.
    """
    referenced_names = set(map(normalize_name, referenced_columns))
    unreferenced_keys = {
        key
        for root in pattern_roots
        for key in get_partition_values(root)
        if normalize_name(key) not in referenced_names
    }
    return {
        key
        for key in unreferenced_keys
        if len({get_partition_values(file).get(key) for file in files} - {None}) <= 1
    }


def _get_unshadowed_partitions(source: Source) -> dict[str, str]:
    """Return the partition values of `source`, except where it stores a column of that name."""
    partition_values = get_partition_values(source.file) if source.file else {}
    if not partition_values:
        return {}
    stored_header = Header(source.stored_column_names, source.name)
    return {
        key: value
        for key, value in partition_values.items()
        if stored_header.find_column_index(key) is None
    }


def find_incomplete_keys(sources: Sequence[Source]) -> set[str]:
    """Return the keys that some source has neither in its path nor as a column."""
    partitions_by_source = [_get_unshadowed_partitions(source) for source in sources]
    all_keys = {key for partition_values in partitions_by_source for key in partition_values}
    return {
        key
        for source, partition_values in zip(sources, partitions_by_source, strict=True)
        for key in all_keys - partition_values.keys()
        if normalize_name(key) not in map(normalize_name, partition_values)
        and source.header.find_column_index(key) is None
    }


def select_partition_columns(sources: Sequence[Source], is_selected: Callable[[str], bool]) -> None:
    """Expose as columns the partition keys that satisfy `is_selected` and are not incomplete."""
    incomplete_keys = find_incomplete_keys(sources)
    for source in sources:
        selected_values = {
            key: value
            for key, value in _get_unshadowed_partitions(source).items()
            if is_selected(key) and key not in incomplete_keys
        }
        source.set_columns(source.stored_column_names, selected_values)


def match_training_partitions(header: Collection[str], sources: Sequence[Source]) -> None:
    """Expose only the keys in an existing run's `header`, which may predate partition support."""
    training_names = set(map(normalize_name, header))
    select_partition_columns(sources, lambda key: normalize_name(key) in training_names)


def assign_training_column_names(source: Source, header: Sequence[str], label: str) -> None:
    """Name the columns of a headerless `source` after the training `header`, if the counts match.

    The file may omit the trailing partition columns, the `label` column, or both.
    """
    partition_names = set(map(normalize_name, source.partition_values))
    stored_names = list(header)
    while stored_names and normalize_name(stored_names[-1]) in partition_names:
        stored_names.pop()
    candidates = [
        stored_names,
        header,
        [name for name in stored_names if name != label],
        [name for name in header if name != label],
    ]
    for names in candidates:
        if len(names) == len(source.stored_column_names):
            assigned_names = set(map(normalize_name, names))
            remaining_partitions = {
                key: value
                for key, value in source.partition_values.items()
                if normalize_name(key) not in assigned_names
            }
            source.set_columns(names, remaining_partitions)
            return
