"""Test every split that the data proposes, and choose the one that a random split overstates."""

from collections.abc import Callable, Iterator
from functools import partial

from tabular.data.probe.optimism import MIN_AUC_GAP, Optimism, has_both_classes
from tabular.data.split import groups, interpolation, near_duplicates, periods
from tabular.data.split.candidate import Candidate, ProbeSample
from tabular.data.split.plan import SplitDoubt, SplitPlan
from tabular.data.split.temporal import TemporalProbe
from tabular.util.parallel import map_in_parallel

# The row order and near-duplicates also reflect any key or time column, which is a better basis
# for a split. They are chosen only if their gap is this much larger.
MIN_UNNAMED_GAP_RATIO = 2


def _test_candidates(sample: ProbeSample) -> list[Candidate]:
    temporal_probe = TemporalProbe(sample)
    time_columns = temporal_probe.propose_time_columns()
    has_time = any(column.is_supported for column in time_columns)
    tests: list[Callable[[], Candidate | None]] = [
        *(
            partial(groups.probe_group_key, sample, key, has_time)
            for key in groups.propose_group_keys(sample)
        ),
        *(partial(temporal_probe.probe_time_column, column) for column in time_columns),
        temporal_probe.probe_adjacent_rows,
        partial(near_duplicates.probe_near_duplicates, sample),
        temporal_probe.probe_row_order,
        partial(interpolation.probe_interpolated_rows, sample),
    ]
    candidates = map_in_parallel(lambda test: test(), tests)
    return [
        candidate for candidate in candidates if candidate and candidate.optimism.is_significant
    ]


def _get_priority(candidate: Candidate) -> tuple[bool, float]:
    plan = candidate.plan
    gap = candidate.optimism.auc_gap
    # Interpolated rows distort the scores of every other split.
    return plan.strategy == "originals", gap if plan.column else gap / MIN_UNNAMED_GAP_RATIO


def _iter_doubts(candidates: list[Candidate], chosen: Candidate) -> Iterator[SplitDoubt]:
    """Yield the `candidates` against which the `chosen` split may still be optimistic."""
    for plan, optimism, is_supported in candidates:
        remaining_gap = optimism.auc_gap - chosen.optimism.auc_gap
        if plan.strategy == chosen.plan.strategy == "group":  # one may contain the other
            remaining_gap = min(remaining_gap, chosen.optimism.held_out_auc - optimism.held_out_auc)
        if (plan.column and remaining_gap > MIN_AUC_GAP) or not (plan.column or is_supported):
            yield SplitDoubt(
                strategy=plan.strategy,
                column=plan.column,
                evidence=plan.evidence,
                chosen_auc=optimism.held_out_auc + remaining_gap,
                auc=optimism.held_out_auc,
            )


def _describe_optimism(optimism: Optimism) -> str:
    if optimism.auc_gap > MIN_AUC_GAP:
        return (
            f"A random split raises a probe model's AUC from {optimism.held_out_auc:.2f} to "
            f"{optimism.random_auc:.2f}."
        )
    return "A random split understates a probe model's log loss."


def detect_split_plan(sample: ProbeSample) -> SplitPlan:
    """Return the supported split with the largest significant gap, or else a random one."""
    if not has_both_classes(sample.probe.targets):
        return SplitPlan()
    candidates = sorted(_test_candidates(sample), key=_get_priority, reverse=True)
    random_split = Candidate(SplitPlan(), Optimism())
    chosen = next((candidate for candidate in candidates if candidate.is_supported), random_split)
    if chosen.plan.strategy == "group":
        # Of nested keys, the inner one can have the larger gap, but the outer one is stricter.
        keys = [
            candidate
            for candidate in candidates
            if candidate.is_supported
            and candidate.plan.strategy == "group"
            and candidate.plan.keeps_column <= chosen.plan.keeps_column
        ]
        chosen = min(keys, key=lambda candidate: candidate.optimism.held_out_auc)
    plan = chosen.plan.model_copy(update={"doubts": tuple(_iter_doubts(candidates, chosen))})
    if plan.is_random:
        return plan
    evidence = f"{plan.evidence} {_describe_optimism(chosen.optimism)}"
    plan = plan.model_copy(update={"evidence": evidence})
    return periods.add_period_estimates(sample, plan) if plan.is_temporal else plan
