"""Findings about evaluation rows that a model was trained on."""

from typing import Any

from tabular.data.scan.seen_rows import Overlap
from tabular.findings import Check, Finding, Status
from tabular.validation.gates import UNSEEN_ROWS_ADVICE

MIN_REPORTED_CHANCE_RATE = 0.001


def check_train_overlap(
    overlap: Overlap,
    model_name: str,
    consequence: str,
    severity: Status = "warn",
    rows_name: str = "rows",
    **evidence: Any,
) -> Finding:
    """Report the `overlap` of the model `model_name`. `consequence` is added if it is detected."""
    check = Check(
        "train_overlap", "" if severity == "pass" else UNSEEN_ROWS_ADVICE, severity=severity
    )
    chance_rate = overlap.seen_rows.chance_rate
    fraction_text = f"{overlap.fraction:.1%} of the {overlap.row_count:,} {rows_name}"
    if overlap.is_estimated:
        fraction_text = f"an estimated {fraction_text}"
    if overlap.is_detected:
        message = f"{model_name} was trained on {fraction_text}"
        if chance_rate >= MIN_REPORTED_CHANCE_RATE:
            message += f" ({chance_rate:.1%} would repeat by chance)"
        message += f". {consequence}"
    elif reason := overlap.skip_reason:
        skipped = check.to_skipped_finding(f"{model_name} may have seen the {rows_name}. {reason}")
        return skipped.model_copy(update={"evidence": evidence})
    elif overlap.fraction:
        message = f"{model_name} has seen {fraction_text}, which chance repeats explain."
    else:
        message = f"{model_name} has seen none of {overlap.checked_count:,} checked {rows_name}."
    return check.to_finding(
        overlap.is_detected, message, fraction=overlap.fraction, chance_rate=chance_rate, **evidence
    )
