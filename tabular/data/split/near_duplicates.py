"""Propose clusters of near-duplicates: rows far closer to each other than to any other row."""

import numpy as np

from tabular.data.probe.optimism import measure_block_optimism
from tabular.data.scan.describe import DatasetProfile
from tabular.data.split.candidate import Candidate, ProbeSample
from tabular.data.split.neighbors import (
    FeatureSpace,
    find_nearest_neighbors,
    iter_squared_distances,
)
from tabular.data.split.plan import SplitPlan

# Limits on memory and time.
MAX_QUERY_ROWS = 600
MAX_REFERENCE_ROWS = 20_000
MAX_NEIGHBORS = 100
MAX_CLUSTER_CENTERS = 3_000

# Detection.
MIN_NEIGHBORS = 2
MIN_CLUSTERS = 20
MIN_DISTANCE_RATIO = 1.6  # of the first row outside a cluster to the last row inside it
MIN_NEAR_DUPLICATE_ROWS = 20
MIN_NEAR_DUPLICATE_FRACTION = 0.08
MAX_RADIUS_RATIO = 4  # of the radius to the median distance of a cluster's last row


def _count_near_duplicates(distances: np.ndarray) -> np.ndarray:
    """Return how many neighbors of each query precede its largest jump in `distances`.

    The count is 0 if that jump does not exceed MIN_DISTANCE_RATIO.
    """
    # Even among independent rows, a jump after the first one or two neighbors is common.
    discounts = 1 + 1 / np.arange(1, distances.shape[1]) ** 2
    ratios = distances[:, 1:] / distances[:, :-1].clip(1e-9) / discounts
    return np.where(ratios.max(1) > MIN_DISTANCE_RATIO, ratios.argmax(1) + 1, 0)


def _estimate_radius(points: np.ndarray, sampling_rate: float) -> tuple[float, float] | None:
    """Return the distance that separates near-duplicates, and the mean size of a row's cluster.

    `points` are in random order, and are `sampling_rate` of the data. Returns None if few have a
    near-duplicate.
    """
    max_neighbors = min(MAX_NEIGHBORS, len(points) // MIN_CLUSTERS)
    if max_neighbors < MIN_NEIGHBORS:
        return None
    _, distances = find_nearest_neighbors(points[:MAX_QUERY_ROWS], points, max_neighbors + 2)
    distances = distances[:, 1:]  # the nearest point is the query itself
    duplicate_counts = _count_near_duplicates(distances)
    queries = np.flatnonzero(duplicate_counts)
    min_fraction = MIN_NEAR_DUPLICATE_FRACTION * sampling_rate
    if len(queries) < max(MIN_NEAR_DUPLICATE_ROWS, min_fraction * len(distances)):
        return None
    inside_distances = distances[queries, duplicate_counts[queries] - 1]
    outside_distances = distances[queries, duplicate_counts[queries]]
    radius = min(
        np.median(np.sqrt(inside_distances * outside_distances)),
        MAX_RADIUS_RATIO * np.median(inside_distances),
    )
    return float(radius), 1 + duplicate_counts.mean() / sampling_rate


def probe_near_duplicates(sample: ProbeSample) -> Candidate | None:
    """Test a split by clusters of near-duplicates, if the rows form such clusters."""
    # Rows that agree on a leak have the same label anyway.
    if sample.leak_columns or sample.has_chance_duplicates:
        return None
    dataset = sample.dataset
    indices = np.random.default_rng(0).permutation(len(sample.indices))[:MAX_REFERENCE_ROWS]
    points = FeatureSpace(dataset.sample).project_rows(dataset.sample.take(sample.indices[indices]))
    sampling_rate = len(indices) / len(sample.indices) * dataset.sample.row_count
    sampling_rate /= dataset.profile.rows
    estimate = _estimate_radius(points, sampling_rate)
    if estimate is None:
        return None
    radius, cluster_size = estimate

    # Each point joins the first center within the radius.
    clusters = np.concatenate(
        [
            np.where((squares <= radius**2).any(1), (squares <= radius**2).argmax(1), -1)
            for squares in iter_squared_distances(points, points[:MAX_CLUSTER_CENTERS])
        ]
    )
    is_used = clusters >= 0
    optimism = measure_block_optimism(sample.probe.take(indices[is_used]), clusters[is_used])
    evidence = f"Rows have near-duplicates, in clusters of about {cluster_size:,.0f}."
    plan = SplitPlan(strategy="twins", radius=radius, design_effect=cluster_size, evidence=evidence)
    return Candidate(plan, optimism)


def select_cluster_centers(
    dataset: DatasetProfile, feature_space: FeatureSpace, plan: SplitPlan
) -> np.ndarray:
    """Return points whose neighborhoods of `plan.radius` cover `plan.fraction` of the rows.

    A large cluster is no more likely to be selected than a small one.
    """
    rng = np.random.default_rng(plan.seed)
    row_indices = rng.permutation(dataset.sample.row_count)[:MAX_REFERENCE_ROWS]
    points = feature_space.project_rows(dataset.sample.take(row_indices))
    center_indices: list[int] = []
    is_covered = np.zeros(len(points), bool)
    # Only the first point of a cluster can be its center. The points are visited in an independent
    # random order, because a large cluster's first point tends to have a low index.
    for index in rng.permutation(len(points)):
        if is_covered[index]:
            continue
        is_near = np.linalg.norm(points - points[index], axis=1) <= plan.radius
        if is_near.argmax() != index:
            continue
        center_indices.append(index)
        is_covered |= is_near
        if is_covered.mean() >= plan.fraction or len(center_indices) == MAX_CLUSTER_CENTERS:
            break
    return points[center_indices]
