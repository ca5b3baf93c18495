"""Checks of the validation split, and of the metrics that were computed on it."""

from tabular.data.split.plan import SplitDoubt, SplitPlan, SplitStrategy
from tabular.errors import format_names, quote_text
from tabular.findings import Check, Finding, make_finding
from tabular.messages import Option, Text
from tabular.scores import Metrics
from tabular.validation.model_quality import CHANCE_AUC

RANDOM_SPLIT_OPTION = Option("split", "random")

# The finding code of each kind of doubt, and the rows on which the score is lower.
DOUBT_DESCRIPTIONS: dict[SplitStrategy, tuple[str, str]] = {
    "group": ("repeated_key", "for unseen values"),
    "time": ("later_rows_differ", "for later rows"),
    "originals": ("interpolated_rows", "for original rows"),
}

MIN_COMMON_CLASS_FRACTION = 0.1  # of all the rows
MIN_CLASS_REPRESENTATION = 0.05  # a class's validation rows, relative to a stratified split
# A validation set is too large if it exceeds both of these.
MAX_VALIDATION_FRACTION = 0.5
MAX_VALIDATION_SIZE_RATIO = 2  # relative to the planned size


def _suggest_explicit_split(plan: SplitPlan) -> list[Text]:
    """Return the suggestion to request `plan` explicitly, and the condition under which to."""
    drop = t" {Option('drop', (plan.unstable_column,))}" if plan.unstable_column else ""
    match plan.strategy:
        case "group":
            return [t"If new rows come from new groups, pass {Option('group', plan.column)}."]
        case "twins":
            return [t"If a column identifies the subject of a row, pass it to {Option('group')}."]
        case "time":
            return [t"If the model is for later rows, pass {Option('time', plan.column)}{drop}."]
        case "last":
            return [t"If the rows are in time order, pass {Option('split', 'last')}{drop}."]
        case "originals":
            return ["Oversample only the training rows, or train on the original data."]
        case _:
            return [
                t"If new rows will resemble a random sample of these, pass {RANDOM_SPLIT_OPTION}."
            ]


def check_row_dependence(
    plan: SplitPlan,
    validation_metrics: Metrics | None = None,
    random_metrics: Metrics | None = None,
) -> Finding:
    """Describe the split, with a warning if it was detected rather than requested.

    `random_metrics` are of randomly held-out rows, and show the bias of a random split.
    """
    message = "Validation rows are sampled at random."
    if not plan.is_random:
        description = f"Metrics are computed on the {plan.validation_description}."
        message = f"{plan.evidence} {description}".strip()
    if plan.unstable_column:
        message += f" {quote_text(plan.unstable_column)} is not used: it misleads on later rows."
    if validation_metrics and random_metrics:
        validation_auc = validation_metrics["auc"]
        random_auc = random_metrics["auc"]
        if validation_auc is not None and random_auc is not None:
            message += f" Their AUC is {validation_auc:.3f}; on random rows it is {random_auc:.3f}."
    suggestions = [*_suggest_explicit_split(plan), *_suggest_explicit_split(SplitPlan())]
    return Check("rows_dependent", suggestions).to_finding(
        plan.evidence, message, way=plan.strategy, column=plan.column, random_metrics=random_metrics
    )


def _describe_doubt(doubt: SplitDoubt, auc: float | None, condition: str) -> str:
    """Give both scores: the model's `auc` and an estimate, or else the probe's own."""
    if auc is None:
        scores = f"A probe model's AUC of {doubt.chosen_auc:.2f} falls to {doubt.auc:.2f}"
    else:
        estimate = max(auc - (doubt.chosen_auc - doubt.auc), min(auc, CHANCE_AUC))
        scores = f"By a probe model, the AUC of {auc:.3f} falls to about {estimate:.2f}"
    return f"{doubt.evidence} {scores} {condition}."


def check_split_doubts(plan: SplitPlan, auc: float | None = None) -> list[Finding]:
    """Report each dependence that `plan` ignores. `auc` is the model's, once it is trained."""
    findings = []
    for strategy, (code, condition) in DOUBT_DESCRIPTIONS.items():
        doubts = [doubt for doubt in plan.doubts if doubt.strategy == strategy]
        if not doubts:
            findings.append(make_finding(code, "pass", "The probe found no such dependence."))
            continue
        doubt = doubts[0]
        suggestions: list[Text]
        if strategy == "originals":
            suggestions = [
                "The file is too large to tell which rows are the original ones.",
                t"Train on the data from before oversampling, or pass such rows as "
                t"{Option('eval_data')}.",
            ]
        else:
            suggestions = [
                *_suggest_explicit_split(SplitPlan(strategy=strategy, column=doubt.column)),
                *_suggest_explicit_split(plan),
            ]
        findings.append(
            make_finding(
                code,
                "fail" if strategy == "originals" else "warn",
                _describe_doubt(doubt, auc, condition),
                suggestions,
                columns=[doubt.column for doubt in doubts if doubt.column],
                auc_gap=doubt.chosen_auc - doubt.auc,
            )
        )
    return findings


def check_split_balance(
    plan: SplitPlan, validation_counts: dict[str, int], class_counts: dict[str, int]
) -> Finding:
    """Compare the rows per class in the validation set with `class_counts`, of all the data."""
    row_count = sum(class_counts.values())
    validation_fraction = sum(validation_counts.values()) / row_count
    underrepresented_classes = [
        name
        for name, count in class_counts.items()
        if count > MIN_COMMON_CLASS_FRACTION * row_count
        and validation_counts[name] < MIN_CLASS_REPRESENTATION * validation_fraction * count
    ]
    max_fraction = max(MAX_VALIDATION_SIZE_RATIO * plan.fraction, MAX_VALIDATION_FRACTION)

    message = f"The validation set has {validation_fraction:.0%} of the rows"
    if underrepresented_classes:
        message += f", but almost none of {format_names(underrepresented_classes)}"
    suggestions: list[Text] = [
        "The metrics are unreliable.",
        t"If the file is sorted by label, pass {RANDOM_SPLIT_OPTION}.",
    ]
    return Check("split_uneven", suggestions).to_finding(
        underrepresented_classes or validation_fraction > max_fraction,
        f"{message}.",
        share=validation_fraction,
    )
