"""Propose group keys: columns, such as a patient number, whose equal values share their label."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from tabular.data.probe.model import draw_uniform
from tabular.data.probe.optimism import MIN_COLUMN_Z_SCORE, measure_block_optimism
from tabular.data.scan.describe import DatasetProfile
from tabular.data.scan.name_hints import has_key_suffix
from tabular.data.split import columns
from tabular.data.split.candidate import Candidate, ProbeSample
from tabular.data.split.plan import SplitPlan
from tabular.data.values import categories
from tabular.errors import quote_text

MIN_GROUPS = 20  # fewer cannot be held out and still represent the rest
MIN_Z_SCORE = 3.0
MAX_PROBED_KEYS = 3
INTEGER_TEST_ROWS = 100
MAX_RECURRENCE = 0.5
MIN_CONSTANT_LABEL_KAPPA = 0.8
MIN_DOUBTFUL_KEY_GAP = 0.04  # in AUC; a smaller risk does not justify a split on weak evidence


class GroupKey(NamedTuple):
    """The groups that column `name` defines."""

    name: str
    group_size: float  # the expected size of a random row's group
    group_count: float  # the effective number of groups (inverse Simpson index)
    kappa: float  # the label agreement within groups, beyond chance
    # The z-score of that agreement beyond the one between adjacent values, as a quantity has.
    z_score: float

    def to_split_plan(self) -> SplitPlan:
        design_effect = 1 + (self.group_size - 1) * max(self.kappa, 0)  # Kish's formula
        return SplitPlan(strategy="group", column=self.name, design_effect=design_effect)


def _encode_groups(values: np.ndarray, dataset: DatasetProfile) -> np.ndarray:
    """Return the rank of each value among the distinct `values`, or -1 if it is missing."""
    codes = pd.factorize(values, sort=True)[0]
    if not columns.is_numeric_array(values):
        codes[np.isin(values, categories.hash_null_tokens(dataset.statistics.decode_schema))] = -1
    return codes


def evaluate_group_key(sample: ProbeSample, name: str) -> GroupKey:
    """Measure the label agreement between rows that have the same value in column `name`."""
    codes = _encode_groups(sample.get_column_values(name), sample.dataset)
    order = np.argsort(codes + draw_uniform(np.arange(len(codes))) / 2)[np.sum(codes < 0) :]
    codes = codes[order]
    labels = sample.labels[order]
    chance_agreement = columns.compute_chance_agreement(labels)
    rows = np.flatnonzero(codes[1:] == codes[:-1])
    agrees_within = labels[rows] == labels[rows + 1]
    other_rows = (rows + np.bincount(codes)[codes[rows]]) % max(len(codes), 1)  # the next group
    if has_key_suffix(name):  # keys that were assigned in order resemble a quantity
        other_rows = np.random.default_rng(0).permutation(other_rows)
    gains = agrees_within.astype(int) - (labels[rows] == labels[other_rows])

    same_group_probability = columns.compute_chance_agreement(codes)
    dataset = sample.dataset
    grouped_row_count = dataset.profile.rows * len(codes) / dataset.sample.row_count
    agreement = agrees_within.mean() if len(rows) else chance_agreement
    return GroupKey(
        name=name,
        group_size=1 + same_group_probability * (grouped_row_count - 1),
        group_count=1 / max(same_group_probability, 1e-12),
        kappa=(agreement - chance_agreement) / max(1 - chance_agreement, 1e-12),
        z_score=gains.sum() / max(np.abs(gains).sum(), 1) ** 0.5,  # McNemar's test
    )


def _iter_key_names(dataset: DatasetProfile) -> Iterator[str]:
    statistics = dataset.statistics
    for name, values in columns.iter_columns(statistics.decode_schema, statistics.sample):
        profile = dataset.profile.columns[name]
        head = values[:INTEGER_TEST_ROWS]
        has_fractions = columns.is_numeric_array(head) and np.any(np.floor(head) < head)
        if profile.kind != "date" and (profile.distinct or 0) >= MIN_GROUPS and not has_fractions:
            yield name


def propose_group_keys(sample: ProbeSample) -> list[GroupKey]:
    """Return the most promising keys. The probe is too slow to test every column."""
    keys = [evaluate_group_key(sample, name) for name in _iter_key_names(sample.dataset)]
    keys = [key for key in keys if key.z_score > MIN_Z_SCORE and key.group_count >= MIN_GROUPS]
    return sorted(keys, key=lambda key: -key.z_score)[:MAX_PROBED_KEYS]


def _measure_recurrence(codes: np.ndarray) -> float:
    """Return the fraction of the second half of `codes` that also occurs in the first half."""
    first_half, second_half = np.array_split(codes, 2)
    return np.isin(second_half, first_half).mean()


def _explain_new_groups(
    key: GroupKey, codes: np.ndarray, has_time: bool, auc_gap: float
) -> tuple[str, bool]:
    """Return why new rows may have new values of `key` (or ""), and whether old ones may recur."""
    if key.kappa >= MIN_CONSTANT_LABEL_KAPPA:
        return "a group rarely changes its label", False
    if has_time and key.group_size > key.group_count:  # a few series, not a sample of subjects
        return "", True
    shuffled_codes = np.random.default_rng(0).permutation(codes)
    if _measure_recurrence(codes) < MAX_RECURRENCE * _measure_recurrence(shuffled_codes):
        return "later rows have other values than earlier ones", has_time
    if auc_gap < MIN_DOUBTFUL_KEY_GAP:
        return "", True
    # Independent rows give Poisson sizes for a fixed set of keys, and a long tail for an open one.
    sizes = np.unique(codes, return_counts=True)[1]
    poisson_z_score = (sizes.var() / sizes.mean() - 1) * (len(sizes) / 2) ** 0.5
    if abs(poisson_z_score) > MIN_Z_SCORE and sizes.std() < sizes.mean():
        return "their sizes suggest that whole groups were sampled", True
    return "its name suggests a key" if has_key_suffix(key.name) else "", True


def probe_group_key(sample: ProbeSample, key: GroupKey, has_time: bool) -> Candidate:
    """Test a split by `key`. `has_time` tells whether the rows also have a date or a period."""
    values = sample.get_column_values(key.name)
    codes = _encode_groups(values, sample.dataset)
    is_used = codes >= 0
    if sample.dataset.sample.row_count < sample.dataset.profile.rows:
        # The rest of a group was probably not sampled, rather than absent from the data.
        is_used &= np.bincount(codes + 1)[codes + 1] > 1
    indices = np.flatnonzero(is_used)
    # An unseen category is useless, but an unseen quantity lies between seen ones.
    probe = sample.probe
    if not columns.is_numeric_array(values) or has_key_suffix(key.name):
        probe = probe.exclude_columns([key.name])
    optimism = measure_block_optimism(probe.take(indices), codes[indices], is_feature=True)
    optimism = optimism._replace(min_z_score=MIN_COLUMN_Z_SCORE)
    reason, may_recur = _explain_new_groups(key, codes[codes >= 0], has_time, optimism.auc_gap)
    may_recur |= sample.dataset.profile.columns[key.name].kind == "text"  # its words do
    evidence = f"{quote_text(key.name)} repeats, in groups of about {key.group_size:,.0f} rows"
    evidence += f", and {reason}." if reason else "."
    plan = key.to_split_plan().model_copy(update={"evidence": evidence, "keeps_column": may_recur})
    return Candidate(plan, optimism, is_supported=bool(reason))
