"""The check for columns that leak the label."""

from tabular.data.probe.leaks import Leak
from tabular.errors import format_names
from tabular.findings import Check, Finding
from tabular.messages import Option
from tabular.schema import Schema


def _format_feature(columns: tuple[str, ...]) -> str:
    """Name a column, or the difference between the first of `columns` and the others."""
    return f"{columns[0]} minus {'/'.join(columns[1:])}" if len(columns) > 1 else columns[0]


def _describe_leak(leak: Leak, schema: Schema) -> str:
    names = format_names(map(_format_feature, leak.mechanisms))
    classes = format_names(schema.classes[index] for index in leak.class_indices)
    verb = "reveals" if len(leak.mechanisms) == 1 else "reveal"
    mechanisms = " or ".join(sorted(set(leak.mechanisms.values())))
    extent = f" in {leak.coverage:.0%} of its rows" if leak.coverage < 1 else ""
    return (
        f"{names} {verb} the label {classes}{extent}, by {mechanisms}: the error rate is "
        f"{leak.error:.1%}, against {leak.remaining_error:.1%} from the other columns."
    )


def check_label_leakage(leaks: list[Leak] | None, schema: Schema) -> Finding:
    """Report `leaks`, which is None if the data could not be tested."""
    suspects = tuple(dict.fromkeys(name for leak in leaks or [] for name in leak.suspects))
    check = Check(
        "label_leakage",
        t"If a value is unknown at prediction time, the metrics are invalid: "
        t"pass {Option('drop', suspects)}.",
        "No small set of columns reveals a class that the others do not.",
    )
    if leaks is None:
        return check.to_skipped_finding("Too few minority-class rows to test for leakage.")
    details = {
        _format_feature(columns): {
            "by": mechanism,
            "purity": round(1 - 2 * leak.error, 4),
            "classes": [schema.classes[index] for index in leak.class_indices],
        }
        for leak in leaks
        for columns, mechanism in leak.mechanisms.items()
    }
    message = " ".join(_describe_leak(leak, schema) for leak in leaks)
    return check.to_finding(leaks, message, columns=list(suspects), leaks=details)
