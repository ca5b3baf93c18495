"""Rank the possible causes of a run's failed checks."""

from typing import NamedTuple

from tabular.findings import Cause, Finding, make_suggestions
from tabular.messages import Option, Text

type Likelihoods = dict[str, float]  # by cause code; rough values, only for ranking

LIKELY_THRESHOLD = 0.5
VERDICT_ORDER = ("confirmed", "likely", "possible", "ruled out")
# A data check cannot rule out the other causes: input_fn may leak the label, or omit the scaling.
REFUTABLE_CAUSE_CODES = ("label_order", "label_single_class")
CONFIRMABLE_CAUSE_CODES = (*REFUTABLE_CAUSE_CODES, "label_leakage", "extreme_values")
UNATTRIBUTED_FINDING_CODES = ("throughput_decay", "run_unfinished")


class CauseDescription(NamedTuple):
    message: str
    advice: str


CAUSE_DESCRIPTIONS = {
    "label_order": CauseDescription(
        "rows ordered by label", "Shuffle the whole file once with `tabular shard`."
    ),
    "label_single_class": CauseDescription(
        "only one class in the data", "Check the label column and the files."
    ),
    "label_leakage": CauseDescription(
        "a feature that leaks the label, or the label itself among the features",
        "Pop the label in input_fn, and drop columns that are unknown at prediction time.",
    ),
    "overfitting": CauseDescription(
        "overfitting to the training rows", "Add rows or dropout, or stop earlier."
    ),
    "learning_rate": CauseDescription("too high a learning rate", "Lower the learning rate."),
    "extreme_values": CauseDescription(
        "unscaled, infinite or NaN inputs", "Scale the inputs and impute missing values."
    ),
    "no_signal": CauseDescription(
        "features that are independent of the label",
        "Check that the labels are aligned with their rows.",
    ),
    "no_updates": CauseDescription(
        "too low a learning rate, or weights that receive no gradient",
        "Raise the learning rate, and check that train_op minimizes this loss.",
    ),
    "label_range": CauseDescription(
        "labels outside 0..1", "Map the labels to 0 and 1 in input_fn."
    ),
    "loss_function": CauseDescription(
        "the wrong loss function", "Use a sigmoid or softmax cross-entropy of the logits."
    ),
}
# If several findings have the same cause, the later entry takes precedence.
CAUSE_LIKELIHOODS_BY_FINDING: dict[str, Likelihoods] = {
    "loss_flat": {"no_signal": 0.4, "no_updates": 0.35, "extreme_values": 0.3},
    "no_better_than_baseline": {"no_signal": 0.4, "extreme_values": 0.3},
    "run_unfinished": {"extreme_values": 0.3, "learning_rate": 0.3},
    "overfitting": {"overfitting": 0.8},
    "constant_predictions": {"learning_rate": 0.6},
    "loss_not_finite": {"extreme_values": 0.85, "learning_rate": 0.55},
    "loss_diverged": {"learning_rate": 0.9, "extreme_values": 0.5},
    "loss_collapse": {"label_order": 0.9},
    # Such a loss is unbounded, so it also explains a later overflow.
    "loss_negative": {"label_range": 0.95, "loss_function": 0.5},
}


def collect_likelihoods(finding_codes: set[str]) -> Likelihoods:
    """Return the likelihood of each cause that could explain one of `finding_codes`."""
    likelihoods: Likelihoods = {}
    for code, cause_likelihoods in CAUSE_LIKELIHOODS_BY_FINDING.items():
        if code in finding_codes:
            likelihoods |= cause_likelihoods
    return likelihoods


def _is_confirmation(finding: Finding) -> bool:
    if finding.code == "label_order":  # it passes on ordered rows that tabular would shuffle
        return finding.evidence.get("pattern", "mixed") != "mixed"
    return finding.status in ("fail", "warn")


def _make_cause(code: str, likelihood: float, finding: Finding | None) -> Cause:
    """Build the cause `code`, which the `finding` with the same code may confirm or rule out."""
    description = CAUSE_DESCRIPTIONS[code]
    cause = Cause(
        code=code,
        verdict="likely" if likelihood > LIKELY_THRESHOLD else "possible",
        message=description.message,
        suggestions=make_suggestions(description.advice),
    )
    if finding and _is_confirmation(finding):
        cause.verdict = "confirmed"
        cause.evidence = finding.message
    elif finding and finding.status == "pass" and code in REFUTABLE_CAUSE_CODES:
        cause.verdict = "ruled out"
        cause.evidence = finding.message
    return cause


def rank_causes(likelihoods: Likelihoods, findings: list[Finding]) -> list[Cause]:
    """Return the causes in `likelihoods`, sorted by verdict and then by likelihood."""
    findings_by_code = {finding.code: finding for finding in findings}
    causes = [
        _make_cause(code, likelihood, findings_by_code.get(code))
        for code, likelihood in likelihoods.items()
    ]
    return sorted(
        causes, key=lambda cause: (VERDICT_ORDER.index(cause.verdict), -likelihoods[cause.code])
    )


def attribute_finding(finding: Finding, ranked_causes: list[Cause], has_data: bool) -> Finding:
    """Return `finding` with the first of `ranked_causes`, or all possible ones, in its message."""
    if finding.code in UNATTRIBUTED_FINDING_CODES:
        return finding
    top_cause = ranked_causes[0]
    possible_causes = [cause for cause in ranked_causes if cause.verdict == "possible"]
    suggestions: list[Text]
    if top_cause.verdict == "possible" and len(possible_causes) > 1:
        descriptions = "; ".join(cause.message for cause in possible_causes)
        attribution = f"The log cannot distinguish these causes: {descriptions}."
        suggestions = list(finding.suggestions)
    else:
        attribution = f"{top_cause.verdict.capitalize()} cause: {top_cause.message}."
        suggestions = list(finding.suggestions or top_cause.suggestions)
    if not has_data and any(cause.code in CONFIRMABLE_CAUSE_CODES for cause in ranked_causes):
        suggestions.append(
            t"Pass {Option('data')} and {Option('label')} to confirm or rule out a cause."
        )
    return finding.model_copy(
        update={
            "message": f"{finding.message} {attribution}",
            "suggestions": make_suggestions(suggestions),
        }
    )
