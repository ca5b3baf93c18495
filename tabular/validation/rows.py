"""Checks for rows that are duplicated, have conflicting labels, or could not be read."""

import numpy as np

from tabular.data.scan.describe import DatasetProfile
from tabular.data.split.duplicates import MAX_DUPLICATE_PROBABILITY, estimate_duplicate_probability
from tabular.errors import format_count
from tabular.findings import Check, Finding
from tabular.messages import Option

MAX_DUPLICATE_FRACTION = 0.05
MAX_CONFLICTING_FRACTION = 0.01
MAX_OVERLAP_FRACTION = 0.01
CHANCE_DUPLICATE_FACTOR = 2  # times the probability of a chance duplicate, added to each limit

# Columns of ScanStatistics.fingerprints.
ROW_HASH_INDEX = 0
LABEL_HASH_INDEX = 2

DUPLICATE_ROWS_CHECK = Check(
    "duplicate_rows",
    [
        "Duplicates stay on one side of the split, but each counts as a row.",
        "Remove them if that is unintended.",
    ],
)
CONFLICTING_LABELS_CHECK = Check("conflicting_labels", "Look for a bad join or a missing column.")
EVAL_OVERLAP_CHECK = Check(
    "eval_overlap",
    ["Metrics on these rows are optimistically biased.", "Remove them from one of the datasets."],
)


def check_skipped_rows(row_count: int) -> Finding:
    advice = t"Pass {Option('on_bad_row', 'error')} to see the first one."
    check = Check("rows_skipped", advice, "Every row could be read.")
    message = f"Skipped {format_count(row_count, 'bad row')}."
    return check.to_finding(row_count, message, rows=row_count)


def _compute_overlap_fraction(
    dataset: DatasetProfile, training_keys: np.ndarray, evaluation_fingerprints: np.ndarray
) -> float | None:
    """Return the fraction of evaluation rows in `training_keys`, or None if none is comparable."""
    fingerprints = dataset.statistics.fingerprints
    if len(fingerprints) != dataset.profile.rows:
        # Each scan samples the row hashes below its own limit, so compare the common range.
        max_hash = fingerprints[:, ROW_HASH_INDEX].max()
        is_comparable = evaluation_fingerprints[:, ROW_HASH_INDEX] <= max_hash
        evaluation_fingerprints = evaluation_fingerprints[is_comparable]
    evaluation_keys = dataset.compute_row_keys(evaluation_fingerprints)
    if len(evaluation_keys) == 0:
        return None
    return float(np.isin(evaluation_keys, training_keys).mean())


def check_duplicate_rows(
    dataset: DatasetProfile, evaluation_fingerprints: np.ndarray | None
) -> list[Finding]:
    """Check for exact duplicates, conflicting labels and overlap with the evaluation data."""
    duplicate_probability = estimate_duplicate_probability(dataset)
    if duplicate_probability > MAX_DUPLICATE_PROBABILITY:
        reason = "The columns have so few distinct values that rows repeat by chance."
        return [
            check.to_skipped_finding(reason)
            for check in (DUPLICATE_ROWS_CHECK, CONFLICTING_LABELS_CHECK, EVAL_OVERLAP_CHECK)
        ]

    def check_fraction(check: Check, fraction: float, limit: float, description: str) -> Finding:
        exceeds_limit = fraction > limit + CHANCE_DUPLICATE_FACTOR * duplicate_probability
        return check.to_finding(exceeds_limit, f"{fraction:.1%} {description}.", share=fraction)

    fingerprints = dataset.statistics.fingerprints
    row_keys = dataset.compute_row_keys(fingerprints)
    labels = dataset.encoder.encode_label_hashes(fingerprints[:, LABEL_HASH_INDEX])
    unique_keys, key_indices = np.unique(row_keys, return_inverse=True)
    # The first row of each distinct (features, label) pair.
    _, first_indices = np.unique(row_keys + labels.astype(np.uint64), return_index=True)
    label_count_by_key = np.bincount(key_indices[first_indices])
    duplicate_finding = check_fraction(
        DUPLICATE_ROWS_CHECK,
        1 - len(first_indices) / len(fingerprints),
        MAX_DUPLICATE_FRACTION,
        "of the rows are exact duplicates of another row",
    )
    conflict_finding = check_fraction(
        CONFLICTING_LABELS_CHECK,
        float(np.mean(label_count_by_key[key_indices] > 1)),
        MAX_CONFLICTING_FRACTION,
        "of the rows have the same features as a row with a different label",
    )

    overlap_finding = EVAL_OVERLAP_CHECK.to_skipped_finding(
        "No separate evaluation rows to compare."
    )
    if evaluation_fingerprints is not None:
        overlap_fraction = _compute_overlap_fraction(dataset, unique_keys, evaluation_fingerprints)
        if overlap_fraction is not None:
            overlap_finding = check_fraction(
                EVAL_OVERLAP_CHECK,
                overlap_fraction,
                MAX_OVERLAP_FRACTION,
                "of the evaluation rows are also in the training data",
            )
    return [duplicate_finding, conflict_finding, overlap_finding]
