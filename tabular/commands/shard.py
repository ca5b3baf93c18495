"""`shard`: write globally shuffled CSV files, each with a header."""

from pathlib import Path

from tabular.config import ShardOptions
from tabular.data.files import reader
from tabular.data.write import shards
from tabular.errors import InputError
from tabular.findings import select_failures
from tabular.messages import Option
from tabular.results import ShardResult
from tabular.util import disk
from tabular.validation import files, rows


def run_shard_command(data: reader.DataInput, output: Path, options: ShardOptions) -> ShardResult:
    sources = reader.open_sources(data, options, [options.label] if options.label else [])
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(
            f"{output} exists and is not an empty directory.", t"Pass another {Option('output')}."
        )
    with disk.write_atomically(output.resolve()) as temporary_directory:
        row_count, skipped_count, shard_count, footer_lines = shards.write_shards(
            sources, options, temporary_directory
        )
    findings = select_failures([rows.check_skipped_rows(skipped_count)], strict=True)
    findings += files.check_skipped_input(sources, footer_lines)
    return ShardResult(
        output=str(output),
        rows=row_count,
        skipped_rows=skipped_count,
        shards=shard_count,
        header=sources[0].header.names,
        findings=findings,
    )
