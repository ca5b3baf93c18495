"""The only builder of TrainingData, for `train`, `tabular.scan` and a cluster's tasks."""

from functools import partial
from pathlib import Path

import numpy as np

from tabular.config import ScanOptions, TrainOptions
from tabular.data.scan.describe import DatasetProfile
from tabular.data.split import splitter
from tabular.data.split.assignment import ROLE_COUNT, TRAIN_ROLE, VALIDATION_ROLE, SplitAssignment
from tabular.data.split.plan import SplitPlan
from tabular.data.split.time_features import compute_time_reference_indices
from tabular.data.store.cache import Cache
from tabular.data.store.text_files import TextFiles, choose_input_mode, prepare_text_files
from tabular.data.store.training_data import TrainingData
from tabular.errors import InputError, quote_text
from tabular.messages import Option
from tabular.training.scanning import ScanResult, uses_numeric_values

ROLE_CHUNK_BYTES = 1 << 20
MIN_MEAN_WEIGHT = 1e-30


def build_training_data(
    scan: ScanResult, options: ScanOptions, scratch_directory: Path
) -> TrainingData:
    """Split the scanned rows into training and validation sets, and weight the classes.

    `scratch_directory` receives the role of each row, and any normalized copies of text files.
    """
    dataset = scan.dataset
    statistics = dataset.statistics
    store = _open_store(scan, options, scratch_directory)

    assignment = SplitAssignment()
    train_row_count = statistics.row_count
    validation_row_count = 0
    if scan.split.fraction and options.has_validation_split:
        roles_path = scratch_directory / "roles.bin"
        if not roles_path.exists():  # in a cluster, the chief has written it
            _write_roles(scan, store, roles_path)
        assignment = SplitAssignment(roles_path)
        role_counts = _count_roles(roles_path)
        _require_nonempty_split(role_counts, scan.split)
        train_row_count = int(role_counts[TRAIN_ROLE])
        validation_row_count = int(role_counts[VALIDATION_ROLE])
    if dataset.evaluation:
        validation_row_count = dataset.evaluation.statistics.row_count

    class_totals = _estimate_class_weight_totals(dataset)
    return TrainingData(
        schema=dataset.schema,
        profile=dataset.profile,
        encoder=dataset.encoder,
        store=store,
        split=scan.split,
        assignment=assignment,
        evaluation_data=dataset.evaluation,
        train_row_count=train_row_count,
        validation_row_count=validation_row_count,
        time_reference_indices=compute_time_reference_indices(dataset, scan.split),
        sample=dataset.sample.take(assignment.read_roles(statistics.sample_index) == TRAIN_ROLE),
        file_class_counts=_count_classes_by_file(dataset),
        class_weights=_compute_class_weights(class_totals, options),
        class_weight_fractions=class_totals / class_totals.sum(),
    )


def _open_store(
    scan: ScanResult, options: ScanOptions, scratch_directory: Path
) -> Cache | TextFiles:
    statistics = scan.dataset.statistics
    if scan.cache and choose_input_mode(statistics, options) == "cache":
        return scan.cache
    return prepare_text_files(scan.sources, statistics, options, scratch_directory)


def _write_roles(scan: ScanResult, store: Cache | TextFiles, path: Path) -> None:
    dataset = scan.dataset
    iter_blocks: splitter.BlockIteratorFactory
    if isinstance(store, Cache):
        iter_blocks = partial(store.iter_rows_with_hashes, uses_numeric_values(scan.split, dataset))
    else:
        iter_blocks = partial(store.iter_rows_with_hashes, dataset.statistics.identifier_candidates)
    splitter.assign_roles(dataset, scan.split, iter_blocks, path)


def _count_roles(path: Path) -> np.ndarray:
    """Return the number of rows in each role, from a file with one byte for each row."""
    counts = np.zeros(ROLE_COUNT, np.int64)
    with path.open("rb") as file:
        while chunk := file.read(ROLE_CHUNK_BYTES):
            counts += np.bincount(np.frombuffer(chunk, np.uint8), minlength=ROLE_COUNT)
    return counts


def _require_nonempty_split(role_counts: np.ndarray, split: SplitPlan) -> None:
    if role_counts[TRAIN_ROLE] and role_counts[VALIDATION_ROLE]:
        return
    row_count = int(role_counts.sum())
    if split.strategy == "group":
        subject = f"The groups of {quote_text(split.column or '')}"
    else:
        subject = f"{row_count:,} rows"
    raise InputError(
        f"{subject} are too few to hold out a validation set and still train on every class.",
        t"Add more data, or pass {Option('eval_data')}.",
        row_count=row_count,
    )


def _count_classes_by_file(dataset: DatasetProfile) -> np.ndarray:
    """Return counts of the traced rows, of shape [non-empty file count, class count]."""
    statistics = dataset.statistics
    file_ends = np.cumsum([row_count for _, row_count in statistics.file_row_counts if row_count])
    file_indices = np.searchsorted(file_ends, statistics.trace_index, side="right")
    counts = np.zeros((len(file_ends), len(dataset.schema.classes)), np.int32)
    np.add.at(counts, (file_indices, dataset.trace_class_indices), 1)
    return counts


def _estimate_class_weight_totals(dataset: DatasetProfile) -> np.ndarray:
    """Estimate the total row weight of each class, divided by the number of rows in the data."""
    sample = dataset.sample
    class_count = len(dataset.schema.classes)
    mean_weight = max(float(sample.weights.mean(dtype=float)), MIN_MEAN_WEIGHT)
    # One pseudo-row of mean weight in each class covers the classes that the sample lacks.
    weight_sums = np.bincount(sample.labels, sample.weights, minlength=class_count) + mean_weight
    row_counts = np.bincount(sample.labels, minlength=class_count) + 1
    return np.array(dataset.profile.label_fractions) * weight_sums / row_counts


def _compute_class_weights(class_totals: np.ndarray, options: ScanOptions) -> np.ndarray:
    """Return each class's multiplier of the row weights. For `train`, the mean weight becomes 1."""
    multipliers = np.ones(len(class_totals))
    if not isinstance(options, TrainOptions):
        return multipliers
    if options.class_weight == "balanced":
        multipliers = 1 / class_totals
    return multipliers / (multipliers * class_totals).sum()
