"""Propose a split for rows that were interpolated between others of their class, as by SMOTE.

Such rows are not held out, and those derived from a held-out row are not trained on.
"""

import numpy as np
import pandas as pd

from tabular.data.probe.model import draw_uniform, sample_blocks
from tabular.data.probe.optimism import compare_predictions, has_both_classes
from tabular.data.scan.describe import DatasetProfile
from tabular.data.split.candidate import Candidate, ProbeSample
from tabular.data.split.neighbors import find_nearest_neighbors
from tabular.data.split.plan import SplitPlan
from tabular.errors import format_names

MIN_DISTINCT_VALUES = 30  # rounding moves a row of a coarser column off its segment
MIN_DIMENSIONS = 4  # in fewer, rows are collinear by chance
MAX_DIMENSIONS = 32
MAX_TESTED_CLASSES = 10
MAX_REFERENCE_ROWS = 25_000
QUERY_ROWS = 50
CHUNK_ROWS = 1_000

NEIGHBOR_COUNT = 64
ANCHOR_COUNT = 8  # one end of a segment is among this many nearest neighbors
# A point's distance from a segment, over the segment's length. The limit is lower in few
# dimensions, so that the volume around a segment stays below MAX_RELATIVE_VOLUME.
MAX_RELATIVE_OFFSET = 0.05
MAX_RELATIVE_VOLUME = 1e-6
MAX_COSINE = -0.7  # of the angle between the directions to the two ends
MIN_INTERPOLATED_FRACTION = 0.2  # of a class, beyond twice the fraction in the least affected one
MAX_REPEAT_DISTANCE_RATIO = 0.25  # to the upper quartile of nearest-neighbor distances
NO_SEGMENT = -1


def _get_points(dataset: DatasetProfile) -> np.ndarray:
    """Return the standardized continuous features of `dataset.sample`."""
    indices = [
        index
        for index, column in enumerate(dataset.schema.select_columns("numeric"))
        if (dataset.profile.columns[column.name].distinct or 0) >= MIN_DISTINCT_VALUES
    ]
    points = np.nan_to_num(
        dataset.sample.numeric[:, indices[:MAX_DIMENSIONS]].astype(float), posinf=0, neginf=0
    )
    return ((points - points.mean(0)) / points.std(0).clip(1e-30)).astype(np.float32)


def _find_segments(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the indices of two `points` between which each query lies, or NO_SEGMENT twice."""
    segments = np.full((len(queries), 2), NO_SEGMENT)
    if len(points) < ANCHOR_COUNT:
        return segments
    max_offset = min(MAX_RELATIVE_OFFSET, MAX_RELATIVE_VOLUME ** (1 / (points.shape[1] - 1)))
    for start in range(0, len(queries), CHUNK_ROWS):
        chunk = queries[start : start + CHUNK_ROWS]
        neighbors, distances = find_nearest_neighbors(
            chunk, points, min(NEIGHBOR_COUNT, len(points))
        )
        vectors = points[neighbors] - chunk[:, None]
        # These have shape [query, anchor, neighbor].
        products = np.einsum("qad,qnd->qan", vectors[:, :ANCHOR_COUNT], vectors).astype(float)
        near, far = distances[:, :ANCHOR_COUNT, None], distances[:, None]
        areas = np.sqrt(((near * far) ** 2 - products**2).clip(0))
        offsets = areas / (near**2 + far**2 - 2 * products).clip(1e-30)
        offsets[products >= MAX_COSINE * near * far] = np.inf
        offsets = offsets.reshape(len(chunk), -1)
        ends = np.column_stack(np.divmod(offsets.argmin(1), neighbors.shape[1]))
        is_found = offsets.min(1, keepdims=True) < max_offset
        segments[start : start + CHUNK_ROWS] = np.where(
            is_found, np.take_along_axis(neighbors, ends, 1), NO_SEGMENT
        )
    return segments


def _is_interpolated(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    return _find_segments(queries, points[:MAX_REFERENCE_ROWS])[:, 0] != NO_SEGMENT


def _is_repeated(points: np.ndarray) -> np.ndarray:
    """Return which `points` nearly equal an earlier one, as those at the end of a segment do."""
    if len(points) < 2:
        return np.zeros(len(points), bool)
    neighbors, distances = find_nearest_neighbors(points, points, 2)
    is_near = distances[:, 1] < MAX_REPEAT_DISTANCE_RATIO * np.quantile(distances[:, 1], 0.75)
    return is_near & (neighbors.min(1) < np.arange(len(points)))


def _find_oversampled_classes(points: np.ndarray, labels: np.ndarray) -> list[int]:
    """Return the classes with many interpolated rows. Oversampling leaves one class as it was."""
    if points.shape[1] < MIN_DIMENSIONS:
        return []
    counts = np.bincount(labels)
    fractions = {}
    for label in np.argsort(-counts, kind="stable")[:MAX_TESTED_CLASSES]:
        if counts[label] >= QUERY_ROWS:
            class_points = np.random.default_rng(0).permutation(points[labels == label])
            fractions[int(label)] = _is_interpolated(class_points[:QUERY_ROWS], class_points).mean()
    limit = MIN_INTERPOLATED_FRACTION + 2 * min(fractions.values(), default=0)
    return [label for label, fraction in fractions.items() if fraction > limit]


def _mark_interpolated_rows(
    points: np.ndarray, labels: np.ndarray, classes: list[int]
) -> np.ndarray:
    is_interpolated = np.zeros(len(labels), bool)
    for label in classes:
        class_points = points[labels == label]
        is_between = _is_interpolated(class_points, class_points)
        is_between[~is_between] = _is_repeated(class_points[~is_between])
        is_interpolated[labels == label] = is_between
    return is_interpolated


def probe_interpolated_rows(sample: ProbeSample) -> Candidate | None:
    """Score the original rows with and without the interpolated ones in the training set."""
    dataset = sample.dataset
    points = _get_points(dataset)[sample.indices]
    classes = _find_oversampled_classes(points, sample.labels)
    if not classes:
        return None
    is_interpolated = _mark_interpolated_rows(points, sample.labels, classes)
    originals = np.flatnonzero(~is_interpolated)
    originals = originals[sample_blocks(originals, sample.probe.targets[originals])]
    probe = sample.probe.take(np.concatenate([originals, np.flatnonzero(is_interpolated)]))
    targets = probe.targets[: len(originals)]
    if not has_both_classes(targets):
        return None
    is_first_fold = draw_uniform(np.arange(len(probe.targets))) < 0.5
    optimism = compare_predictions(
        probe.cross_predict(is_first_fold).logits[: len(originals)],
        sample.probe.take(originals).cross_predict(is_first_fold[: len(originals)]).logits,
        targets,
    )
    fraction = is_interpolated[np.isin(sample.labels, classes)].mean()
    names = format_names(dataset.schema.classes[label] for label in classes)
    evidence = f"{fraction:.0%} of the rows of {names} lie between two others, as after SMOTE."
    # The originals cannot be identified from a sample, which lacks most ends of the segments.
    is_complete = dataset.sample.row_count == dataset.profile.rows
    return Candidate(SplitPlan(strategy="originals", evidence=evidence), optimism, is_complete)


def rank_original_rows(dataset: DatasetProfile, plan: SplitPlan) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's rank, and the indices of the rows derived from those that are held out.

    Ranks are uniform among the originals of a class. `dataset.sample` must hold every row.
    """
    points = _get_points(dataset)
    labels = dataset.sample.labels
    classes = _find_oversampled_classes(points, labels)
    is_interpolated = _mark_interpolated_rows(points, labels, classes)
    row_keys = dataset.compute_row_keys(dataset.statistics.sample_row_hashes)
    draws = pd.Series(draw_uniform(row_keys + np.uint64(plan.seed))).mask(is_interpolated)
    ranks = draws.groupby(labels).rank(pct=True).fillna(np.inf).to_numpy()

    is_purged = np.zeros(len(labels), bool)
    for label in classes:
        is_original = (labels == label) & ~is_interpolated
        is_derived = (labels == label) & is_interpolated
        segments = _find_segments(points[is_derived], points[is_original])
        is_held_out = np.append(ranks[is_original] < plan.fraction, True)  # last: NO_SEGMENT
        is_purged[is_derived] = is_held_out[segments].any(1)
    return ranks, np.flatnonzero(is_purged)
