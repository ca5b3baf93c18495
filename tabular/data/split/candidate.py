"""A split that the data proposes, and the rows on which the probe tests it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tabular.data.probe.features import exclude_columns, list_features
from tabular.data.probe.model import Probe
from tabular.data.probe.optimism import Optimism
from tabular.data.scan.describe import DatasetProfile
from tabular.data.split.columns import get_column_values
from tabular.data.split.duplicates import find_unique_row_indices, has_chance_duplicates
from tabular.data.split.plan import SplitPlan
from tabular.data.values.encode import Batch


class Candidate(NamedTuple):
    """A split `plan`, and how much a random split overstates the probe's score against it."""

    plan: SplitPlan
    optimism: Optimism
    # False if the data fits an ordinary feature as well: a key that recurs, or a sorted quantity.
    is_supported: bool = True


@dataclass
class ProbeSample:
    """The rows of `dataset.sample` without copies, which would resemble any dependence."""

    dataset: DatasetProfile
    leak_columns: Sequence[str]  # not features, because every split would score perfectly

    def __post_init__(self) -> None:
        self.has_chance_duplicates = has_chance_duplicates(self.dataset)
        self.indices = np.arange(self.dataset.sample.row_count)
        if not self.has_chance_duplicates:
            self.indices = find_unique_row_indices(self.dataset)
        self.labels = self.dataset.sample.labels[self.indices]
        self._is_target_class = _partition_classes(list(self.dataset.profile.labels.values()))
        self.probe = self.make_probe(self.dataset.sample).take(self.indices)

    def make_probe(self, rows: Batch) -> Probe:
        features = exclude_columns(list_features(self.dataset.schema, rows), self.leak_columns)
        return Probe(features, self._is_target_class[rows.labels]).select_features()

    def get_column_values(self, name: str) -> np.ndarray:
        statistics = self.dataset.statistics
        return get_column_values(name, statistics.decode_schema, statistics.sample)[self.indices]


def _partition_classes(class_counts: list[int]) -> np.ndarray:
    """Divide the classes into two sets of similar size, so that one binary probe covers all."""
    is_target = np.zeros(len(class_counts), bool)
    excess_count = 0
    for index in np.argsort(class_counts, kind="stable")[::-1]:
        is_target[index] = excess_count < 0
        excess_count += class_counts[index] if is_target[index] else -class_counts[index]
    return is_target
