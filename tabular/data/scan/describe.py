"""Build the model's schema and the data's profile from the scan statistics."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tabular.config import DataOptions
from tabular.data.files.names import normalize_name
from tabular.data.scan.autocorrelation import add_run_lengths
from tabular.data.scan.evaluation import EvaluationData
from tabular.data.scan.identifiers import is_numeric_identifier
from tabular.data.scan.statistics import ScanStatistics, get_first_slot_indices
from tabular.data.scan.vocabulary import profile_string_column
from tabular.data.values import categories
from tabular.data.values.dates import SECONDS_PER_DAY
from tabular.data.values.encode import Batch, Encoder
from tabular.errors import InputError, format_names
from tabular.messages import Option
from tabular.schema import Column, ColumnProfile, IgnoreReason, LabelType, Profile, Schema
from tabular.util.parallel import map_in_parallel

BIN_EDGE_PERCENTILES = np.array([1, *range(10, 100, 10), 99])
FREQUENT_VALUE_FRACTION = 0.05  # a more frequent value gets its own bin
MAX_TIME_COLUMNS = 3  # date columns by which the sample is sorted to estimate run lengths
# Limits for the class fractions along the file.
MAX_SEGMENTS = 50
MIN_SEGMENT_ROWS = 20
MAX_TRACED_CLASSES = 8

NUMERIC_LABEL_PATTERN = re.compile(r"[-+]?(0|[1-9]\d{0,17})(\.\d*)?(e[-+]?\d+)?")


@dataclass
class DatasetProfile:
    """A scanned dataset, as the data checks and the model use it."""

    statistics: ScanStatistics
    schema: Schema
    profile: Profile
    encoder: Encoder
    sample: Batch  # a uniform sample, in file order
    trace_class_indices: np.ndarray  # the class of each row in statistics.trace_index
    evaluation: EvaluationData | None = None

    @property
    def digests(self) -> list[int]:
        """The digest of the training rows, then that of the evaluation rows if there are any."""
        if self.evaluation:
            return [self.statistics.digest, self.evaluation.statistics.digest]
        return [self.statistics.digest]

    def compute_row_keys(self, row_hashes: np.ndarray) -> np.ndarray:
        """Return a uint64 key for each row of `row_hashes` that is equal for exact duplicates.

        The identifier candidates are part of the key only if the model uses one of them.
        """
        feature_names = (column.name for column in self.schema.features)
        if self.statistics.identifier_candidates.isdisjoint(feature_names):
            return row_hashes[:, 0].copy()
        return row_hashes[:, 0] + row_hashes[:, 1]


def build_dataset_profile(
    statistics: ScanStatistics,
    options: DataOptions,
    warm_start_schema: Schema | None = None,
    excluded_columns: Mapping[str, IgnoreReason] | None = None,
) -> DatasetProfile:
    """Select and profile the features, determine the classes, and encode the sample.

    `warm_start_schema` fixes everything but the classes. `excluded_columns` are those that the
    split rules out as features, with their reasons.
    """
    decode_schema = statistics.decode_schema
    columns, column_profiles = _profile_columns(
        statistics, options, warm_start_schema, excluded_columns or {}
    )
    class_counts, aliases, case_sensitive = categories.merge_category_aliases(
        statistics.value_counts[decode_schema.label.name]
    )
    classes = categories.sort_classes(class_counts)
    label = decode_schema.label.model_copy(
        update={"values": classes, "aliases": aliases, "case_sensitive": case_sensitive}
    )
    label_type = infer_label_type(classes, statistics.label_arrow_type)
    schema = decode_schema.model_copy(
        update={"columns": tuple(columns), "label": label, "label_type": label_type}
    )
    encoder = Encoder(schema, decode_schema)
    positive_class = _select_positive_class(schema, encoder, options.positive)
    schema = schema.model_copy(update={"positive": positive_class})

    trace_class_indices = encoder.encode_label_hashes(statistics.trace_label_hashes)
    label_counts = {name: class_counts[name] for name in classes}
    profile = Profile(
        rows=statistics.row_count,
        labels=label_counts,
        columns=column_profiles,
        label_shares_along_file=_compute_segment_class_fractions(trace_class_indices, label_counts),
    )
    sample = encoder.encode_rows(statistics.sample)
    add_run_lengths(schema, profile, sample, _select_time_columns(statistics, options.time))
    return DatasetProfile(statistics, schema, profile, encoder, sample, trace_class_indices)


def _profile_columns(
    statistics: ScanStatistics,
    options: DataOptions,
    warm_start_schema: Schema | None,
    excluded_columns: Mapping[str, IgnoreReason],
) -> tuple[list[Column], dict[str, ColumnProfile]]:
    """Return the columns of the model's schema, and their profiles by name."""
    decode_schema = statistics.decode_schema
    declared_names = {normalize_name(name) for name in options.numeric + options.categorical}
    text_names = {normalize_name(name) for name in options.text}
    # A dropped time column was decoded for the split, so it is dropped only here.
    time_name = normalize_name(options.time or "")
    is_time_dropped = time_name in map(normalize_name, options.drop)
    hash_indices = {
        column.name: index
        for index, column in enumerate(decode_schema.select_columns("categorical"))
    }
    numeric_results = _profile_numeric_columns(statistics)

    columns = []
    profiles = {}
    for index, column in enumerate(decode_schema.columns):
        normalized_name = normalize_name(column.name)
        if column.kind == "categorical":
            hashes = statistics.sample.hashes[:, hash_indices[column.name]]
            column, profile = profile_string_column(
                column, hashes, statistics, is_declared_text=normalized_name in text_names
            )
        elif column.name in numeric_results:
            column, profile = numeric_results[column.name]
        else:
            profile = ColumnProfile(kind=column.kind)

        reason = excluded_columns.get(column.name, column.reason)
        if is_time_dropped and normalized_name == time_name:
            reason = "dropped"

        if warm_start_schema:
            column = warm_start_schema.columns[index]
        elif normalized_name in declared_names:
            column = column.model_copy(update={"reason": None})
        elif reason:
            column = Column(name=column.name, kind="ignored", reason=reason)

        if column.kind != "categorical":
            profile.top = None
        profile.kind = column.kind
        profile.reason = column.reason
        columns.append(column)
        profiles[column.name] = profile
    return columns, profiles


def _profile_numeric_columns(statistics: ScanStatistics) -> dict[str, tuple[Column, ColumnProfile]]:
    """Profile the numeric and date columns in parallel, and return the results by name."""
    slot_indices = get_first_slot_indices(statistics.decode_schema)
    columns = [column for column in statistics.decode_schema.columns if column.name in slot_indices]
    results = map_in_parallel(
        lambda column: _profile_numeric_column(column, slot_indices[column.name], statistics),
        columns,
    )
    return {column.name: (column, profile) for column, profile in results}


def _profile_numeric_column(
    column: Column, slot_index: int, statistics: ScanStatistics
) -> tuple[Column, ColumnProfile]:
    """Return the numeric or date `column` with its `reason` and `unit` set, and its profile."""
    minimum, maximum, missing_count = statistics.min_max_missing[:, slot_index]
    values = np.ascontiguousarray(statistics.sample.numeric_values[:, slot_index])
    sorted_values = np.sort(values[np.isfinite(values)])
    deciles = sorted_values
    distinct_count = 0
    if len(sorted_values):
        deciles = sorted_values[np.arange(1, 10) * len(sorted_values) // 10]
        distinct_count = int(np.count_nonzero(np.diff(sorted_values))) + 1
    edges = _compute_bin_edges(sorted_values)
    # Dates are decoded as days, and profiled as seconds.
    scale = SECONDS_PER_DAY if column.kind == "date" else 1
    profile = ColumnProfile(
        kind=column.kind,
        missing=int(missing_count),
        distinct=distinct_count,
        minimum=decode_float32(minimum, scale, column.offset),
        maximum=decode_float32(maximum, scale, column.offset),
        deciles=(deciles.astype(float) * scale + column.offset).tolist(),
        edges=(edges.astype(float) * scale + column.offset).tolist(),
        shares=compute_bin_fractions(sorted_values, edges).round(5).tolist(),
    )

    reason: IgnoreReason | None = None
    if missing_count == statistics.row_count or (minimum == maximum and not missing_count):
        reason = "constant"
    elif column.kind == "numeric" and is_numeric_identifier(
        column.name, values.astype(float) + column.offset, statistics
    ):
        reason = "identifier"
    unit = "flag" if is_flag(profile) and not column.unit else column.unit
    return column.model_copy(update={"reason": reason, "unit": unit}), profile


def decode_float32(stored_value: float, scale: int, offset: float) -> float | None:
    """Return `stored_value * scale + offset`, or None if that is not finite.

    Uses the shortest decimal that rounds to the same float32: 506.6, not 506.6000061.
    """
    value = float(str(np.float32(stored_value))) * scale + offset
    return value if np.isfinite(value) else None


def compute_bin_fractions(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the fraction of `values` in each of `len(edges) + 1` right-inclusive bins."""
    counts = np.bincount(np.searchsorted(edges, values), minlength=len(edges) + 1)
    return counts / max(len(values), 1)


def _compute_bin_edges(sorted_values: np.ndarray) -> np.ndarray:
    """Return the upper edges of percentile bins.

    A frequent value gets its own bin, as does every value if there are few distinct ones.
    """
    if np.count_nonzero(np.diff(sorted_values)) < len(BIN_EDGE_PERCENTILES):
        return np.unique(sorted_values)
    edges = sorted_values[BIN_EDGE_PERCENTILES * len(sorted_values) // 100]
    starts = sorted_values.searchsorted(edges)
    ends = sorted_values.searchsorted(edges, "right")
    is_frequent = ends - starts > FREQUENT_VALUE_FRACTION * len(sorted_values)
    preceding_indices = starts[is_frequent & (starts > 0)] - 1
    return np.union1d(edges, sorted_values[preceding_indices])


def is_flag(profile: ColumnProfile) -> bool:
    """Return whether `profile` describes a numeric column whose only values are 0 and 1."""
    return (
        profile.kind == "numeric"
        and profile.minimum == 0
        and profile.maximum == 1
        and profile.distinct == 2
    )


def infer_label_type(classes: tuple[str, ...], arrow_type: str) -> LabelType:
    """Return the type that `arrow_type` declares or, if it is empty, that pandas would infer."""
    if "string" in arrow_type and "struct" not in arrow_type:
        return "text"
    if sorted(name.lower() for name in classes) == ["false", "true"]:
        return "bool"
    if not all(map(NUMERIC_LABEL_PATTERN.fullmatch, classes)):
        return "text"
    are_integers = all(name.lstrip("-+").isdecimal() for name in classes)
    if are_integers and arrow_type not in ("float", "double"):
        return "int"
    are_distinct_floats = len(set(map(float, classes))) == len(classes)
    return "float" if are_distinct_floats else "text"


def _select_positive_class(schema: Schema, encoder: Encoder, class_name: str | None) -> str | None:
    """Return the class named `class_name`, or else the warm-start model's positive class."""
    if class_name is not None:
        return resolve_positive_class(schema, encoder, class_name)
    return schema.positive if schema.positive in schema.classes else None


def resolve_positive_class(schema: Schema, encoder: Encoder, class_name: str) -> str:
    """Return the class of the binary `schema` that `class_name` or its alias refers to."""
    class_index = encoder.encode_class_names([class_name.strip()])[0]
    if class_index < 0 or len(schema.classes) > 2:
        raise InputError(
            t"{Option('positive', class_name)} must be one of two classes; the classes are "
            t"{format_names(schema.classes)}."
        )
    return schema.classes[class_index]


def _compute_segment_class_fractions(
    class_indices: np.ndarray, class_counts: Mapping[str, int]
) -> dict[str, list[float]]:
    """Return the fraction of each frequent class in consecutive segments of `class_indices`.

    `class_counts` is in class index order.
    """
    classes = list(class_counts)
    segment_count = np.clip(len(class_indices) // MIN_SEGMENT_ROWS, 1, MAX_SEGMENTS)
    fractions_by_segment = [
        np.bincount(segment, minlength=len(classes)) / max(len(segment), 1)
        for segment in np.array_split(class_indices[class_indices >= 0], segment_count)
    ]
    by_frequency = np.argsort([-count for count in class_counts.values()], kind="stable")
    return {
        classes[index]: [round(float(fractions[index]), 4) for fractions in fractions_by_segment]
        for index in sorted(by_frequency[:MAX_TRACED_CLASSES])
    }


def _select_time_columns(statistics: ScanStatistics, time_column: str | None) -> list[np.ndarray]:
    """Return the sampled values of the first date columns, and of `time_column`."""
    slot_indices = get_first_slot_indices(statistics.decode_schema)
    date_columns = statistics.decode_schema.select_columns("date")[:MAX_TIME_COLUMNS]
    names = [column.name for column in date_columns]
    time_name = normalize_name(time_column or "")
    names += [name for name in slot_indices if normalize_name(name) == time_name]
    return [statistics.sample.numeric_values[:, slot_indices[name]] for name in names]
