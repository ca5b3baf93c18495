"""Scan training data, choose its split, and write or reuse the cache of parsed rows."""

import hashlib
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from tabular.config import CheckOptions, DataOptions, ScanOptions
from tabular.data.files import reader
from tabular.data.files.names import normalize_name
from tabular.data.files.source import Source
from tabular.data.probe.leaks import Leak, find_leaks
from tabular.data.scan.describe import DatasetProfile, build_dataset_profile
from tabular.data.scan.evaluation import scan_evaluation_data
from tabular.data.scan.scan import RowSink, require_rows, run_scan_pass, scan_sources
from tabular.data.scan.statistics import ScanStatistics
from tabular.data.split import selection
from tabular.data.split.plan import SplitPlan
from tabular.data.store.cache import Cache, CacheWriter, load_cached_scan
from tabular.data.store.training_data import compute_max_validation_sample_size
from tabular.data.values.decode import ReadPlan
from tabular.schema import Column, Schema
from tabular.util import machine
from tabular.util.deadline import NO_DEADLINE, Deadline
from tabular.util.progress import logger

CACHE_NAME_LENGTH = 16  # hexadecimal digits


class ScanResult(NamedTuple):
    sources: list[Source]
    dataset: DatasetProfile
    split: SplitPlan
    cache: Cache | None
    leaks: list[Leak] | None  # None if the data has too few rows to test


def open_data(data: reader.DataInput, options: CheckOptions) -> list[Source]:
    return reader.open_sources(data, options, [options.label])


def get_file_fingerprints(sources: list[Source]) -> list[str] | None:
    """Return the fingerprint of each source's file, or None if any source is in memory."""
    files = reader.get_source_files(sources)
    if len(files) != len(sources):
        return None
    return [file.file_fingerprint for file in files]


def uses_numeric_values(split: SplitPlan, dataset: DatasetProfile) -> bool:
    """Return whether `split` reads numeric features to assign the rows."""
    numeric_slots = dataset.statistics.decode_schema.numeric_slots
    return split.strategy == "twins" or any(name == split.column for name, _ in numeric_slots)


@dataclass
class Scanner:
    """Scans `sources` and `eval_data`.

    The schema and the split are inferred from the data, unless `fixed_schema` or `fixed_split`
    is given.
    """

    sources: list[Source]
    options: CheckOptions
    _: KW_ONLY
    eval_data: reader.DataInput | None = None
    fixed_schema: Schema | None = None
    fixed_split: SplitPlan | None = None
    deadline: Deadline = NO_DEADLINE
    _last_result: ScanResult | None = field(default=None, init=False)

    def scan_data(self, scratch_directory: Path | None = None) -> ScanResult:
        """Read the data. Parsed rows are cached only if `scratch_directory` is given."""
        options = self.options
        if scratch_directory and isinstance(options, ScanOptions) and options.input != "text":
            statistics, cache = self._scan_with_cache(options, scratch_directory)
            return self.build_result(statistics, cache)
        return self.build_result(self._compute_statistics(), cache=None)

    def build_result(self, statistics: ScanStatistics, cache: Cache | None) -> ScanResult:
        """Profile the training data from its `statistics`, and scan any evaluation data."""
        machine.release_memory()
        result = self._profile_dataset(statistics)
        dataset = result.dataset
        if self.eval_data is not None:
            eval_sources = reader.open_sources_for_schema(
                dataset.schema, self.eval_data, self.options
            )
            dataset.evaluation = scan_evaluation_data(
                eval_sources, dataset.schema, statistics, self.options, self.deadline
            )
        return result._replace(cache=cache)

    def _profile_dataset(self, statistics: ScanStatistics) -> ScanResult:
        """Return the profile, split and leaks, which are computed once for each `statistics`."""
        if self._last_result and self._last_result.dataset.statistics is statistics:
            return self._last_result
        dataset = build_dataset_profile(statistics, self.options, self.fixed_schema)
        leaks = find_leaks(dataset)
        split = self.fixed_split or selection.choose_split_plan(
            dataset,
            self.options,
            leaks or [],
            self.eval_data is not None,
            compute_max_validation_sample_size(dataset.schema),
        )
        if self.fixed_schema is None and (excluded := split.excluded_columns):
            dataset = build_dataset_profile(statistics, self.options, excluded_columns=excluded)
            if any(excluded.keys() & leak.columns for leak in leaks or []):
                leaks = find_leaks(dataset)
        if split.unstable_column in {column.name for column in dataset.schema.features}:
            split = split.model_copy(update={"unstable_column": None})  # an option keeps it
        self._last_result = ScanResult(self.sources, dataset, split, cache=None, leaks=leaks)
        return self._last_result

    def _build_decode_schema(self) -> Schema | None:
        """Return `fixed_schema` with the split's column, which the model may ignore, enabled."""
        if self.fixed_schema is None:
            return None
        if self.fixed_split:
            split_column = self.fixed_split.column
        else:
            split_column = self.options.group or self.options.time
        return _enable_column(self.fixed_schema, split_column, is_time=bool(self.options.time))

    def _compute_statistics(self, sink: RowSink | None = None) -> ScanStatistics:
        schema = self._build_decode_schema()
        if schema is None:
            return scan_sources(self.sources, self.options, sink, self.deadline)
        plan = ReadPlan(schema, self.options)
        statistics = run_scan_pass(self.sources, plan, set(), sink, self.deadline)
        return require_rows(statistics, self.sources)

    def _compute_cache_name(self) -> str:
        """Hash the file paths and every setting that affects how their rows are parsed."""
        settings = self.options.model_dump_json(include={*DataOptions.model_fields, "split"})
        if schema := self._build_decode_schema():
            settings += schema.model_dump_json()
        settings += "".join(f"/{key}" for key in self.sources[0].partition_values)
        paths = [file.canonical_path for file in reader.get_source_files(self.sources)]
        return hashlib.sha256(repr((paths, settings)).encode()).hexdigest()[:CACHE_NAME_LENGTH]

    def _scan_with_cache(
        self, options: ScanOptions, scratch_directory: Path
    ) -> tuple[ScanStatistics, Cache]:
        """Reuse a valid cache, or write one: in `options.cache_dir`, or `scratch_directory`."""
        name = self._compute_cache_name()
        fingerprints = get_file_fingerprints(self.sources)
        cache_key = [name, fingerprints]
        is_persistent = options.cache_dir is not None
        directory = scratch_directory
        if options.cache_dir:
            directory = options.cache_dir / f"tabular-{name}"
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / "lock") if is_persistent else nullcontext():
            statistics = load_cached_scan(directory, cache_key) if fingerprints else None
            if statistics:
                logger.info(f"Reusing the cache in {directory}.")
            else:
                writer = CacheWriter(directory, allow_bfloat16=options.weight is None)
                statistics = self._write_cache(writer)
                if statistics.is_complete:
                    writer.commit_scan(statistics, cache_key, durable=is_persistent)
            return statistics, Cache(directory, statistics)

    def _write_cache(self, writer: CacheWriter) -> ScanStatistics:
        """Scan into `writer`, and again in float32 if bfloat16 loses too much precision."""
        try:
            statistics = self._compute_statistics(writer)
            needs_exact_values = partial(self._needs_exact_values, statistics)
            if writer.has_sufficient_precision(statistics, needs_exact_values):
                return statistics
            writer.allow_bfloat16 = False
            return self._compute_statistics(writer)
        except BaseException:
            writer.reset_rows()  # free the disk space
            raise

    def _needs_exact_values(self, statistics: ScanStatistics) -> bool:
        result = self._profile_dataset(statistics)
        return uses_numeric_values(result.split, result.dataset)


def _enable_column(schema: Schema, name: str | None, is_time: bool) -> Schema:
    """Return `schema` with the column `name` decoded, even if `schema` ignores it."""
    normalized_name = normalize_name(name or "")
    columns = list(schema.columns)
    for index, column in enumerate(schema.columns):
        if column.reason and normalize_name(column.name) == normalized_name:
            columns[index] = Column(name=column.name, kind="numeric" if is_time else "categorical")
    return schema.model_copy(update={"columns": tuple(columns)})
