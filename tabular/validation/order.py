"""Check whether the rows are ordered by label, and whether the input mode can shuffle them."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tabular.errors import quote_text
from tabular.findings import Finding, make_finding
from tabular.messages import Option
from tabular.metrics.accumulator import compute_entropy

MAX_INTERLEAVED_FILES = 256  # that the text input mode reads at a time

# A label change is a pair of adjacent rows with different labels. The ratios are relative to the
# number of changes expected in random order.
MIN_EXPECTED_LABEL_CHANGES = 8  # with fewer, an order cannot be distinguished from chance
OUT_OF_ORDER_TOLERANCE_RATIO = 0.02
MAX_ORDERED_CHANGE_RATIO = 0.5
MAX_SORTED_CHANGES_PER_CLASS = 2
MIN_RUNS_Z_SCORE = 2

DRIFT_SEGMENT_COUNT = 10
MIN_EXPECTED_SEGMENT_ROWS = 2  # floor of a chi-squared denominator
MIN_DRIFT_CHI_SQUARED = 40  # with DRIFT_SEGMENT_COUNT - 1 degrees of freedom
MIN_DRIFT_FRACTION_DIFFERENCE = 0.1
MIN_DRIFT_FRACTION_RATIO = 2

MIN_SIMULATED_BATCH_SIZE = 64
MAX_CLASS_COUNT_CELLS = 1_000_000  # batches times classes, above which batches are subsampled
MIN_BATCH_ENTROPY_RATIO = 0.7
MAX_EXCESS_SINGLE_CLASS_FRACTION = 0.1
MIN_REPORTED_SINGLE_CLASS_FRACTION = 0.01

SHUFFLE_SUGGESTIONS = (
    t"Pass {Option('input', 'cache')}.",
    "Alternatively, shuffle the data once with `tabular shard`.",
)


@dataclass(frozen=True)
class LabelSequence:
    """A uniform sample of the labels, in file order."""

    labels: np.ndarray  # indices into `classes`
    row_indices: np.ndarray  # of the sampled rows, in the concatenated files
    file_row_counts: list[int]
    classes: tuple[str, ...]

    @property
    def file_indices(self) -> np.ndarray:
        return np.searchsorted(np.cumsum(self.file_row_counts), self.row_indices, side="right")

    def get_interleaved_labels(self) -> np.ndarray:
        """Return the labels in the order in which the text input mode reads them."""
        file_indices = self.file_indices
        file_starts = np.append(0, np.cumsum(self.file_row_counts))
        row_offsets = self.row_indices - file_starts[file_indices]
        file_groups = file_indices // MAX_INTERLEAVED_FILES
        return self.labels[np.lexsort((file_indices, row_offsets, file_groups))]


class BatchLabelStatistics(NamedTuple):
    single_class_fraction: float  # of the batches
    mean_entropy: float  # of the labels in a batch, in nats


class _OrderPattern(NamedTuple):
    name: Literal["per_file", "sorted", "runs", "drift", "mixed"]
    description: str


def _compute_expected_label_changes(labels: np.ndarray) -> float:
    """Return the expected number of adjacent pairs of `labels` that differ, in random order."""
    class_fractions = np.bincount(labels) / len(labels)
    return (len(labels) - 1) * (1 - (class_fractions**2).sum())


def _count_classes_by_group(
    group_indices: np.ndarray, labels: np.ndarray, class_count: int
) -> np.ndarray:
    """Return row counts of shape [group_count, class_count]. `group_indices` must be sorted."""
    cell_count = (group_indices[-1] + 1) * class_count
    counts = np.bincount(group_indices * class_count + labels, minlength=cell_count)
    return counts.reshape(-1, class_count)


def compute_batch_label_statistics(labels: np.ndarray, batch_size: int) -> BatchLabelStatistics:
    """Summarize the consecutive batches of `labels`; a last, partial batch is dropped."""
    class_count = int(labels.max()) + 1
    batch_size = min(batch_size, len(labels))
    batch_count = len(labels) // batch_size
    batches = labels[: batch_count * batch_size].reshape(batch_count, batch_size)
    stride = max(batch_count * class_count // MAX_CLASS_COUNT_CELLS, 1)
    batches = batches[::stride]
    batch_indices = np.arange(batches.size) // batch_size
    fractions = _count_classes_by_group(batch_indices, batches.ravel(), class_count) / batch_size
    return BatchLabelStatistics(
        single_class_fraction=float(np.mean(fractions.max(axis=1) == 1)),
        mean_entropy=float(compute_entropy(fractions).mean()),
    )


def simulate_shuffle_buffer(labels: np.ndarray, buffer_size: float) -> np.ndarray:
    """Reorder `labels` as a shuffle buffer does: once it is full, delays are exponential."""
    delays = np.random.default_rng(0).exponential(buffer_size, len(labels))
    return labels[np.argsort(np.maximum(np.arange(len(labels)), buffer_size) + delays)]


def _detect_label_drift(sequence: LabelSequence) -> _OrderPattern | None:
    """Test whether the fraction of a class differs between equal segments of `sequence`."""
    labels = sequence.labels
    class_count = len(sequence.classes)
    segment_indices = np.arange(len(labels)) * DRIFT_SEGMENT_COUNT // len(labels)
    counts = _count_classes_by_group(segment_indices, labels, class_count)
    expected_counts = np.outer(counts.sum(axis=1), counts.sum(axis=0) / len(labels))
    squared_errors = (counts - expected_counts) ** 2
    chi_squared = (squared_errors / expected_counts.clip(MIN_EXPECTED_SEGMENT_ROWS)).sum(axis=0)
    # Each class is a separate test, so the threshold has a Bonferroni correction.
    is_significant = chi_squared > MIN_DRIFT_CHI_SQUARED + 2 * np.log(class_count)

    fractions = counts / counts.sum(axis=1, keepdims=True).clip(1)
    min_fractions = fractions.min(axis=0)
    max_fractions = fractions.max(axis=0)
    has_large_difference = max_fractions - min_fractions > MIN_DRIFT_FRACTION_DIFFERENCE
    has_large_ratio = max_fractions > MIN_DRIFT_FRACTION_RATIO * min_fractions
    is_drifting = is_significant & (has_large_difference | has_large_ratio)
    if not is_drifting.any():
        return None
    index = int(np.argmax(np.where(is_drifting, chi_squared, 0)))
    return _OrderPattern(
        "drift",
        f"The label distribution drifts with row position: {quote_text(sequence.classes[index])} "
        f"ranges from {min_fractions[index]:.1%} to {max_fractions[index]:.1%} of the rows.",
    )


def _detect_order_pattern(
    sequence: LabelSequence, change_count: int, expected_changes: float
) -> _OrderPattern:
    labels = sequence.labels
    class_count = len(sequence.classes)
    tolerance = OUT_OF_ORDER_TOLERANCE_RATIO * expected_changes
    max_ordered_changes = MAX_ORDERED_CHANGE_RATIO * expected_changes

    file_counts = _count_classes_by_group(sequence.file_indices, labels, class_count)
    file_counts = file_counts[file_counts.any(axis=1)]
    if len(file_counts) > 1 and file_counts.max(axis=1).sum() >= len(labels) - tolerance:
        return _OrderPattern("per_file", "Each file contains a single class.")

    max_sorted_changes = min(MAX_SORTED_CHANGES_PER_CLASS * class_count, max_ordered_changes)
    if change_count <= class_count - 1 + tolerance and change_count < max_sorted_changes:
        return _OrderPattern("sorted", "The rows are sorted by label.")

    if change_count < max_ordered_changes - MIN_RUNS_Z_SCORE * expected_changes**0.5:
        run_length = sum(sequence.file_row_counts) / (change_count + 1)
        return _OrderPattern(
            "runs", f"The rows come in runs of one label, about {run_length:,.0f} rows long."
        )

    return _detect_label_drift(sequence) or _OrderPattern(
        "mixed", "The labels are in random order."
    )


def _simulate_batches(
    sequence: LabelSequence, buffer_size: int, batch_size: int
) -> tuple[BatchLabelStatistics, BatchLabelStatistics]:
    """Return the statistics with a shuffle buffer of `buffer_size` rows, and of all the rows."""
    labels = sequence.labels
    # The labels are a sample, so both sizes are scaled by the sampling rate.
    sampling_rate = len(labels) / sum(sequence.file_row_counts)
    scaled_batch_size = max(
        round(batch_size * sampling_rate), min(batch_size, MIN_SIMULATED_BATCH_SIZE)
    )
    streamed = simulate_shuffle_buffer(
        sequence.get_interleaved_labels(), buffer_size * sampling_rate
    )
    streamed_statistics = compute_batch_label_statistics(streamed, scaled_batch_size)
    shuffled = simulate_shuffle_buffer(labels, len(labels))
    return streamed_statistics, compute_batch_label_statistics(shuffled, scaled_batch_size)


def check_label_order(
    sequence: LabelSequence,
    input_mode: str,
    buffer_size: int,
    batch_size: int,
    is_default_split: bool,
) -> Finding:
    """Describe the order of the labels; fail if the text input mode would not shuffle them enough.

    `is_default_split` is whether validation rows are random although no option requested that.
    """
    code = "label_order"
    expected_changes = _compute_expected_label_changes(sequence.labels)
    if expected_changes < MIN_EXPECTED_LABEL_CHANGES:
        return make_finding(code, "skipped", "Too few minority-class rows to test the row order.")
    change_count = int(np.count_nonzero(np.diff(sequence.labels)))
    pattern, message = _detect_order_pattern(sequence, change_count, expected_changes)
    streamed, shuffled = _simulate_batches(sequence, buffer_size, batch_size)
    evidence: dict[str, Any] = {
        "pattern": pattern,
        "source": input_mode,
        "shuffle_buffer": buffer_size,
        "batch_size": batch_size,
        "label_changes": change_count,
        "label_changes_if_mixed": round(expected_changes),
        "single_class_batches": streamed.single_class_fraction,
        "single_class_batches_if_mixed": shuffled.single_class_fraction,
    }
    if pattern == "mixed":
        return make_finding(code, "pass", message, **evidence)

    max_single_class_fraction = shuffled.single_class_fraction + MAX_EXCESS_SINGLE_CLASS_FRACTION
    is_buffer_too_small = buffer_size < sum(sequence.file_row_counts) and (
        streamed.mean_entropy < MIN_BATCH_ENTROPY_RATIO * shuffled.mean_entropy
        or streamed.single_class_fraction > max_single_class_fraction
    )
    if is_buffer_too_small and streamed.single_class_fraction >= MIN_REPORTED_SINGLE_CLASS_FRACTION:
        message += (
            f" With a shuffle buffer of {buffer_size:,} rows, {streamed.single_class_fraction:.0%} "
            f"of the batches of {batch_size:,} rows would contain a single class."
        )
    if input_mode == "text" and is_buffer_too_small:
        consequence = "The loss would collapse, and the model would predict only the last class."
        return make_finding(code, "fail", message, [consequence, *SHUFFLE_SUGGESTIONS], **evidence)
    if pattern == "drift" and is_default_split:
        advice = t"If the rows are in time order, pass {Option('split', 'last')}."
        return make_finding(code, "warn", message, advice, **evidence)
    if pattern == "drift":
        return make_finding(code, "pass", message, **evidence)
    note = "tabular shuffles the rows for training. For other tools, run `tabular shard`."
    return make_finding(code, "pass", message, note, **evidence)
