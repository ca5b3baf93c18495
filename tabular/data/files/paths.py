"""Expand paths, URLs and glob patterns into data files."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from tabular.data.files.location import LocalLocation, Location
from tabular.errors import InputError
from tabular.messages import Option
from tabular.util.disk import URL_PATTERN

# Every other entry of a directory counts as data: an error on an unrelated file is better than
# silently omitting part of the dataset.
IGNORED_DIRECTORY_PATTERN = re.compile(r"\.|(_temporary|_spark_metadata|__MACOSX|__pycache__)$")
MARKER_FILE_PATTERN = re.compile(
    r"\.|~\$|_(SUCCESS|(common_)?metadata|(started|committed)_\w+)$|Thumbs\.db$|.*_\$folder\$$"
)
NON_DATA_FILE_PATTERN = re.compile(
    r"(?i)((readme|licen[cs]e|notes)(\.txt)?|.*\.(md|json|toml|html|log|crc|tmp|part))$"
)
# These formats keep replaced and deleted rows in their files; only their log identifies them.
TABLE_FORMAT_BY_LOG_PATH = {
    "_delta_log": "Delta",
    ".hoodie": "Hudi",
    "metadata/*.metadata.json": "Iceberg",
}
SCHEME_ALIASES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}
URL_CREDENTIALS_PATTERN = re.compile(r"\w+://[^/]*[:@]|.*\?[\w-]+=")
SORT_KEY_DIGITS = 20

PathLike = str | os.PathLike[str]


class ExpandedPaths(NamedTuple):
    files: list[Location]
    skipped_files: list[Location]  # files and directories that matched but are not data
    pattern_roots: list[Location]  # for each pattern, the prefix without wildcards


class _Match(NamedTuple):
    location: Location
    is_data: bool


def resolve_location(path: PathLike) -> Location:
    """Return the Location of a path or URL. Errors omit the URL, which may contain a secret."""
    text = os.fspath(path)
    url_match = URL_PATTERN.match(text)
    if not url_match:
        return LocalLocation(Path(text).expanduser())
    scheme = SCHEME_ALIASES.get(url_match[1].lower())
    if not scheme:
        raise InputError(
            "Unsupported URL scheme: only s3:// and gs:// can be read.", "Download the file first."
        )
    object_path = text[url_match.end() :]
    url = f"{scheme}://{object_path}"
    if not object_path.strip("/") or URL_CREDENTIALS_PATTERN.match(url):
        raise InputError(
            f"The URL must have the form {scheme}://BUCKET/KEY.",
            "Set credentials and other settings in environment variables.",
        )
    from tabular.data.files.bucket import RemoteLocation  # local runs avoid the import time

    return RemoteLocation(url)


def expand_patterns(patterns: Sequence[PathLike], must_exist: bool = True) -> ExpandedPaths:
    """Return the distinct data files of `patterns`, in natural sort order within each pattern.

    If `must_exist`, each pattern must match a data file, and each data file must be regular.
    """
    data_files: dict[str, Location] = {}  # both are keyed by canonical path
    non_data_files: dict[str, Location] = {}
    pattern_roots = []
    for pattern in patterns:
        root, components = _split_pattern(resolve_location(pattern))
        matches = sorted(
            _iter_matches(root, components),
            key=lambda match: _make_natural_sort_key(match.location),
        )
        if must_exist and not any(match.is_data for match in matches):
            raise InputError(f"{os.fspath(pattern)}: no such file, or no data file in it.")
        for location, is_data in matches:
            if is_data:
                if must_exist:
                    _require_regular_file(location)
                data_files.setdefault(location.canonical_path, location)
            else:
                non_data_files[location.canonical_path] = location
        pattern_roots.append(root)
    skipped_files = [file for path, file in non_data_files.items() if path not in data_files]
    return ExpandedPaths(list(data_files.values()), skipped_files, pattern_roots)


def _split_pattern(pattern: Location) -> tuple[Location, list[str]]:
    """Return the longest prefix of `pattern` that exists, and the path components after it."""
    root = pattern
    components: list[str] = []
    while not root.file_type:
        parent_path, slash, name = root.display_path.rpartition("/")
        root = resolve_location(parent_path or slash or ".")
        components.insert(0, name)
    return root, components


def _iter_matches(root: Location, components: list[str]) -> Iterator[_Match]:
    """Yield the entries that the glob `components` match under `root`.

    A file that is named without wildcards is always data. Wildcard matches are filtered like the
    entries of a directory.
    """
    if root.file_type == "directory":
        for parent in root.iter_parents():
            _reject_versioned_table(parent, ignore_access_errors=True)
    if not components:
        yield from _walk_entry(root)
        return
    has_explicit_suffix = not glob.has_magic(Path(components[-1]).suffix or "*")
    is_data_by_directory: dict[Location, bool] = {}
    for *directories, entry in _iter_glob_paths([root], components):
        for directory in directories:
            if directory not in is_data_by_directory:
                _reject_versioned_table(directory)
                is_data_by_directory[directory] = directory is root or _is_data(directory)
            if not is_data_by_directory[directory]:
                yield _Match(directory, is_data=False)
                break
        else:
            if entry is root or _is_data(entry, has_explicit_suffix):
                yield from _walk_entry(entry)
            else:
                yield _Match(entry, is_data=False)


def _iter_glob_paths(path: list[Location], components: Sequence[str]) -> Iterator[list[Location]]:
    """Yield each extension of `path`, a chain of nested entries, that matches `components`.

    As in a shell, a wildcard does not match a hidden name.
    """
    if not components:
        yield path
        return
    directory = path[-1]
    if directory.file_type != "directory":
        return
    component = components[0]
    if glob.has_magic(component):
        children = directory.list_children(recursive="**" in components)
    else:
        children = [directory.get_child(component)]
    if component == "**":
        yield from _iter_glob_paths(path, components[1:])
        child_components = components
    else:
        child_components = components[1:]
    for child in children:
        is_hidden = child.name.startswith(".") and not component.startswith(".")
        if fnmatchcase(child.name, component) and not is_hidden and child.file_type:
            yield from _iter_glob_paths([*path, child], child_components)


def _is_data(entry: Location, has_explicit_suffix: bool = False) -> bool:
    """Classify `entry`. A pattern with an explicit suffix overrides NON_DATA_FILE_PATTERN."""
    if entry.file_type == "directory":
        return not (IGNORED_DIRECTORY_PATTERN.match(entry.name) or entry.is_run_directory())
    if MARKER_FILE_PATTERN.match(entry.name):
        return False
    return has_explicit_suffix or not NON_DATA_FILE_PATTERN.match(entry.name)


def _walk_entry(entry: Location) -> Iterator[_Match]:
    """Yield `entry` if it is a file, or its contents, recursively, if it is a directory."""
    if entry.file_type == "directory":
        # List first, so that a bucket answers the checks below from the cached listing.
        children = list(entry.list_children(recursive=True))
        _reject_versioned_table(entry)
        if entry.is_run_directory():
            return
        for child in children:
            if _is_data(child):
                yield from _walk_entry(child)
            else:
                yield _Match(child, is_data=False)
    elif entry.file_type:
        yield _Match(entry, is_data=True)


def _require_regular_file(file: Location) -> None:
    if file.file_type == "broken_symlink":
        raise InputError(f"{file} is a broken symbolic link.", "Fix it or remove it.")
    if file.file_type != "file":
        raise InputError(
            f"{file} is not a regular file.", "Save the data to a file: it is read more than once."
        )


def _reject_versioned_table(directory: Location, ignore_access_errors: bool = False) -> None:
    for log_path, table_format in TABLE_FORMAT_BY_LOG_PATH.items():
        try:
            has_log = any(_iter_glob_paths([directory], log_path.split("/")))
        except PermissionError, InputError:
            if not ignore_access_errors:
                raise
            continue
        if has_log:
            raise InputError(
                f"{directory} is a {table_format} table, whose files also contain replaced and "
                "deleted rows.",
                "Export its current rows as CSV or Parquet.",
            )


def _make_natural_sort_key(entry: Location) -> list[str]:
    """Return a key under which `part-2` sorts before `part-10`."""
    return [
        part.zfill(SORT_KEY_DIGITS) if part.isdigit() else part
        for part in re.split(r"(\d+)", entry.display_path)
    ]


def validate_output_location(output: Location, inputs: Iterable[Location]) -> None:
    """Raise InputError unless `output` can be written as a file that is not one of `inputs`."""
    suggestion = t"Set {Option('output')} to a file path."
    if output.file_type == "directory":
        raise InputError(f"{output} is a directory.", suggestion)
    if output.file_type == "special":
        raise InputError(f"{output} is not a regular file.", suggestion)
    if output.file_type and any(map(output.is_same_file, inputs)):
        raise InputError(
            f"{output} is one of the inputs.", t"Set {Option('output')} to a different path."
        )
