"""Scanned and split training data, which can be iterated repeatedly."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tabular.data.scan.evaluation import EvaluationData
from tabular.data.scan.seen_rows import Overlap, SeenRows
from tabular.data.scan.sketches import hash_uint64
from tabular.data.split.assignment import (
    CONTROL_ROLE,
    VALIDATION_ROLE,
    SplitAssignment,
    map_to_unit_interval,
)
from tabular.data.split.plan import SplitPlan
from tabular.data.store.cache import Cache
from tabular.data.store.text_files import TextFiles
from tabular.data.values.encode import Batch, Encoder
from tabular.data.values.rows import DecodedRows
from tabular.data.values.stream import map_blocks_with_progress
from tabular.errors import InputError
from tabular.schema import Profile, Schema

# The validation sample stays in memory, and is evaluated at every checkpoint.
MAX_VALIDATION_SAMPLE_ROWS = 100_000
MAX_VALIDATION_SAMPLE_CELLS = 8_000_000

# A worker's class count may differ from the mean by the sum of these two tolerances.
SHARD_BALANCE_RELATIVE_TOLERANCE = 0.02
SHARD_BALANCE_STANDARD_DEVIATIONS = 3  # of a Poisson count


def compute_max_validation_sample_size(schema: Schema) -> int:
    cells_per_row = max(schema.input_width, 2 * len(schema.classes))
    return min(MAX_VALIDATION_SAMPLE_ROWS, MAX_VALIDATION_SAMPLE_CELLS // cells_per_row)


@dataclass
class TrainingData:
    """The stored rows, with their schema and split. Only `tabular.training.prepare` creates it."""

    schema: Schema
    profile: Profile
    encoder: Encoder
    store: Cache | TextFiles
    split: SplitPlan
    assignment: SplitAssignment
    evaluation_data: EvaluationData | None  # a separate validation set, used instead of a split
    train_row_count: int
    validation_row_count: int
    time_reference_indices: np.ndarray  # per numeric input: the input to subtract from it, or -1
    sample: Batch  # training rows, for choosing hyperparameters and fitting the scaling
    file_class_counts: np.ndarray  # sampled rows, of shape [file_count, class_count]
    class_weights: np.ndarray  # multiplied with the row weights during training
    class_weight_fractions: np.ndarray  # each class's fraction of the total row weight
    # Set by a warm start:
    warm_start_overlap: Overlap | None = None  # of the validation set with the model's seen rows
    excluded_rows: SeenRows | None = None  # left out of the validation and control rows

    @property
    def classes(self) -> tuple[str, ...]:
        return self.schema.classes

    @property
    def label_shares(self) -> list[float]:
        return self.profile.label_fractions

    @property
    def rows(self) -> int:
        return self.profile.rows

    @property
    def effective_class_fractions(self) -> np.ndarray:
        """Each class's fraction of the total weight, after applying `class_weights`."""
        weighted = self.class_weight_fractions * self.class_weights
        return weighted / weighted.sum()

    @property
    def is_class_absent(self) -> np.ndarray:
        """A mask of the classes without rows, which come from a warm-start model."""
        return np.array(list(self.profile.labels.values())) == 0

    @property
    def has_exact_values(self) -> bool:
        return not (isinstance(self.store, Cache) and self.store.uses_bfloat16)

    @property
    def has_seen_validation_rows(self) -> bool:
        """Whether the validation set includes rows that the warm-start model was trained on."""
        overlap = self.warm_start_overlap
        return overlap is not None and overlap.is_detected and self.excluded_rows is None

    @cached_property
    def validation_sample(self) -> Batch:
        """The validation set, subsampled if it is too large to keep in memory."""
        if self.evaluation_data:
            return self._encode_known_labels(self.evaluation_data.statistics.sample)
        fraction = compute_max_validation_sample_size(self.schema) / self.validation_row_count
        return Batch.concatenate(list(self.iter_batches(VALIDATION_ROLE, fraction)))

    def release_sample(self) -> None:
        """Replace `sample` with an empty batch, to free its memory."""
        self.sample = self.sample.take(np.arange(0))

    def iter_control_batches(self) -> Iterator[Batch]:
        """Iterate over the rows with CONTROL_ROLE. A random split has none."""
        return iter([]) if self.split.is_random else self.iter_batches(CONTROL_ROLE)

    def iter_validation_batches(self) -> Iterator[Batch]:
        """Iterate over the whole validation set, from memory if `validation_sample` covers it."""
        if self.validation_sample.row_count == self.validation_row_count:
            return iter([self.validation_sample])
        if self.evaluation_data:
            return map_blocks_with_progress(
                "Scoring",
                self.evaluation_data.sources,
                self.evaluation_data.plan,
                lambda block: self._encode_known_labels(block.rows),
            )
        return self.iter_batches(VALIDATION_ROLE)

    def require_unchanged(self) -> None:
        if isinstance(self.store, TextFiles):
            self.store.require_unchanged()

    def _drop_excluded_rows(self, rows: Batch) -> Batch:
        return self.excluded_rows.select_unseen_rows(rows) if self.excluded_rows else rows

    def _encode_known_labels(self, rows: DecodedRows) -> Batch:
        """Encode evaluation `rows`, dropping those whose label was not in training.

        Such labels fail a data check, so they occur here only if the run was forced.
        """
        batch = self.encoder.encode_rows(rows)
        return self._drop_excluded_rows(batch.take(batch.labels >= 0))

    def encode_rows(self, rows: DecodedRows) -> Batch:
        """Encode `rows` from `store`. A label that the scan did not see raises InputError."""
        batch = self.encoder.encode_rows(rows)
        if batch.labels.min(initial=0) < 0:
            raise InputError(
                "The data, or its cache, changed while it was being read.", "Run again."
            )
        return batch

    def has_balanced_file_shards(self, worker_count: int) -> bool:
        """Return whether assigning files round-robin gives the workers similar class counts."""
        if len(self.file_class_counts) < worker_count:
            return False
        class_counts = np.array(
            [
                self.file_class_counts[worker_index::worker_count].sum(axis=0)
                for worker_index in range(worker_count)
            ]
        )
        mean_counts = class_counts.mean(axis=0)
        return np.allclose(
            class_counts,
            mean_counts,
            rtol=SHARD_BALANCE_RELATIVE_TOLERANCE,
            atol=SHARD_BALANCE_STANDARD_DEVIATIONS * mean_counts**0.5,
        )

    def iter_batches(self, role: int | None = None, fraction: float = 1.0) -> Iterator[Batch]:
        """Yield every row in order or, given `role`, a deterministic `fraction` of its rows."""

        def select_rows(row_indices: np.ndarray) -> np.ndarray | slice:
            if role is None:
                return slice(None)
            has_role = self.assignment.read_roles(row_indices) == role
            return has_role & (map_to_unit_interval(hash_uint64(row_indices), 0) < fraction)

        def encode_selected_rows(rows: DecodedRows) -> Batch:
            batch = self.encode_rows(rows)
            return batch if role is None else self._drop_excluded_rows(batch)

        store = self.store
        if isinstance(store, Cache):
            for row_indices in store.iter_sequential_indices():
                selected_indices = row_indices[select_rows(row_indices)]
                yield encode_selected_rows(store.unpack_rows(store.read_rows(selected_indices)))
            return

        start = 0
        for rows in map_blocks_with_progress(
            "Reading", list(store.sources), store.decoder.plan, lambda block: block.rows
        ):
            end = start + len(rows.hashes)
            yield encode_selected_rows(rows.take(select_rows(np.arange(start, end))))
            start = end
