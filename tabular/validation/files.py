"""Findings for the files, lines and columns that the reader skipped or renamed."""

import re
from collections.abc import Sequence

from tabular.data.files import partitions
from tabular.data.files.source import Source
from tabular.errors import format_names
from tabular.findings import Check, Finding, make_finding

DATA_FILE_PATTERN = re.compile(r"(?i)\.(csv|tsv|parquet|json)(\.(gz|bz2|zst|tmp|part))?$")
APPLE_DOUBLE_PREFIX = "._"  # macOS metadata, which has the extension of the file it describes


def _check_skipped_files(source: Source) -> Finding | None:
    """List the skipped files, with a warning if one of them may contain data."""
    if not source.skipped_files:
        return None
    data_files = [
        file
        for file in source.skipped_files
        if DATA_FILE_PATTERN.search(file.name) and not file.name.startswith(APPLE_DOUBLE_PREFIX)
    ]
    paths = [str(file) for file in dict.fromkeys(data_files + source.skipped_files)]
    check = Check("files_passed_over", "If one contains rows, pass its path explicitly.")
    may_contain_data = any(file.size_bytes for file in data_files)
    return check.to_finding(may_contain_data, f"Skipped files: {format_names(paths)}.", files=paths)


def _check_footer_lines(footer_lines: Sequence[str]) -> Finding | None:
    if not footer_lines:
        return None
    message = f"Skipped as a footer: {format_names(footer_lines)}."
    advice = "If that is a data row, move it up or fill in its cells."
    return make_finding("footer", "warn", message, advice, rows=len(footer_lines))


def _check_renamed_columns(sources: Sequence[Source]) -> Finding | None:
    names = list(
        dict.fromkeys(name for source in sources for name in source.header.renamed_duplicates)
    )
    if not names:
        return None
    message = f"Columns with duplicate names were renamed to {format_names(names)}."
    advice = "Use these names in options, or rename the columns."
    return make_finding("column_renamed", "warn", message, advice, columns=names)


def _check_partition_keys(sources: Sequence[Source]) -> Finding | None:
    keys = sorted(partitions.find_incomplete_keys(sources))
    if not keys:
        return None
    message = f"Partition keys that only some paths contain are not read: {format_names(keys)}."
    advice = "Put every file under a key=value directory, or exclude the other files."
    return make_finding("partition_uneven", "warn", message, advice, columns=keys)


def check_skipped_input(sources: Sequence[Source], footer_lines: Sequence[str]) -> list[Finding]:
    """Return a finding for each kind of input that was skipped or renamed, if any was."""
    findings = [
        _check_skipped_files(sources[0]),
        _check_footer_lines(footer_lines),
        _check_renamed_columns(sources),
        _check_partition_keys(sources),
    ]
    return [finding for finding in findings if finding is not None]
