"""Choose the split that the options declare, or else the one that the data requires."""

from collections.abc import Sequence

import numpy as np

from tabular.config import CheckOptions, ScanOptions
from tabular.data.files.names import Header
from tabular.data.probe.leaks import Leak
from tabular.data.scan.describe import DatasetProfile
from tabular.data.split import groups, periods
from tabular.data.split.candidate import ProbeSample
from tabular.data.split.columns import get_column_values
from tabular.data.split.detection import detect_split_plan
from tabular.data.split.duplicates import has_chance_duplicates
from tabular.data.split.plan import SplitPlan
from tabular.errors import InputError
from tabular.messages import Option

DEFAULT_FRACTION = 0.1
# A random split holds out less if that meets both targets.
TARGET_MINORITY_VALIDATION_ROWS = 5_000  # outside the majority class
TARGET_VALIDATION_ROWS_FACTOR = 30  # times the square root of the row count
SMALL_DATASET_ROWS = 200
SMALL_DATASET_FRACTION = 0.2
# Other splits hold out more, at no cost, because the final model is refitted on all rows.
LARGE_DATASET_ROWS = 1_000_000
DEPENDENT_SPLIT_FRACTION = 0.2
SMALL_EFFECTIVE_SAMPLE_SIZE = 500
SMALL_DEPENDENT_SPLIT_FRACTION = 0.3


def choose_split_plan(
    dataset: DatasetProfile,
    options: CheckOptions,
    leaks: Sequence[Leak],
    has_eval_data: bool,
    max_validation_rows: int,
) -> SplitPlan:
    """Return the complete split plan for `dataset`.

    If `has_eval_data`, no rows are held out. `max_validation_rows` limits the default size of a
    random split.
    """
    leak_columns = [name for leak in leaks for name in leak.suspects]
    plan = _make_declared_plan(dataset, options, leak_columns)
    if plan is None and not has_eval_data and _can_probe(dataset):
        plan = detect_split_plan(ProbeSample(dataset, leak_columns))
    plan = plan or SplitPlan()

    if has_eval_data:
        fraction = 0.0
    elif isinstance(options, ScanOptions) and options.eval_fraction:
        fraction = options.eval_fraction
    else:
        fraction = _choose_default_fraction(dataset, plan, max_validation_rows)

    row_keys = dataset.compute_row_keys(dataset.statistics.fingerprints)
    multiplicities = np.unique(row_keys, return_counts=True)[1]
    groups_duplicates = bool(multiplicities.max() > 1 and not has_chance_duplicates(dataset))
    design_effect = plan.design_effect
    if groups_duplicates:
        mean_multiplicity = float(multiplicities @ multiplicities / multiplicities.sum())
        design_effect = max(design_effect, mean_multiplicity)
    return plan.model_copy(
        update={
            "fraction": fraction,
            "groups_duplicates": groups_duplicates,
            "design_effect": design_effect,
            "seed": getattr(options, "seed", 0),
        }
    )


def _choose_default_fraction(
    dataset: DatasetProfile, plan: SplitPlan, max_validation_rows: int
) -> float:
    row_count = dataset.profile.rows
    if not plan.is_random:
        if row_count / plan.design_effect < SMALL_EFFECTIVE_SAMPLE_SIZE:
            return SMALL_DEPENDENT_SPLIT_FRACTION
        return DEPENDENT_SPLIT_FRACTION if row_count < LARGE_DATASET_ROWS else DEFAULT_FRACTION

    minority_count = max(row_count - max(dataset.profile.labels.values()), 1)
    sufficient_fraction = max(
        TARGET_VALIDATION_ROWS_FACTOR * row_count**-0.5,
        TARGET_MINORITY_VALIDATION_ROWS / minority_count,
    )
    max_fraction = SMALL_DATASET_FRACTION if row_count < SMALL_DATASET_ROWS else DEFAULT_FRACTION
    return min(max_fraction, sufficient_fraction, max_validation_rows / row_count)


def _make_declared_plan(
    dataset: DatasetProfile, options: CheckOptions, leak_columns: Sequence[str]
) -> SplitPlan | None:
    """Return the plan that `options` declares, or None if it is to be detected."""
    header = Header(dataset.statistics.decode_schema.header, "The data")
    if options.group:
        name = header.resolve_column_name(options.group, Option("group"))
        return _make_group_plan(ProbeSample(dataset, leak_columns), name)
    if options.time:
        plan = _make_time_plan(dataset, header.resolve_column_name(options.time, Option("time")))
    elif options.split == "auto":
        return None
    else:
        plan = SplitPlan(strategy=options.split)
    if plan.is_temporal and _can_probe(dataset):
        return periods.add_period_estimates(ProbeSample(dataset, leak_columns), plan)
    return plan


def _can_probe(dataset: DatasetProfile) -> bool:
    schema = dataset.schema
    return bool(dataset.statistics.is_complete and len(schema.classes) > 1 and schema.features)


def _make_group_plan(sample: ProbeSample, name: str) -> SplitPlan:
    if len(np.unique(sample.get_column_values(name))) < 2:
        raise InputError(
            t"{Option('group', name)} has only one value, so no group can be held out.", column=name
        )
    return groups.evaluate_group_key(sample, name).to_split_plan()


def _make_time_plan(dataset: DatasetProfile, name: str) -> SplitPlan:
    decode_schema = dataset.statistics.decode_schema
    times = np.zeros(0)
    if any(column.name == name for column in decode_schema.select_columns("numeric", "date")):
        times = get_column_values(name, decode_schema, dataset.statistics.sample)
    if len(np.unique(times[np.isfinite(times)])) < 2:
        raise InputError(
            t"{Option('time', name)} must hold dates or numbers, with at least 2 distinct values.",
            t"If the rows are in time order, pass {Option('split', 'last')} instead.",
            column=name,
        )
    return SplitPlan(strategy="time", column=name)
