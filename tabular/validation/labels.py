"""Checks that a classifier can be trained and evaluated on the label.

`class_counts` maps each class name to its row count.
"""

from tabular.data.values.categories import NUMBER_PATTERN
from tabular.data.values.stream import format_unseen_label_message
from tabular.errors import format_count, format_names, quote_text
from tabular.findings import Check, Finding, make_finding
from tabular.messages import Option, Text
from tabular.schema import MAX_CLASSES

MAX_IMBALANCE_RATIO = 20
MIN_CLASS_ROWS = 10
MAX_REPORTED_UNSEEN_LABELS = 20

MIN_NUMERIC_LABEL_FRACTION = 0.95  # of the distinct values
MAX_UNCHECKED_CLASSES = 20  # so few distinct values are always accepted as classes
MIN_MEAN_CLASS_ROWS = 3
MAX_NONCONSECUTIVE_CLASSES = 30  # more numeric classes should be numbered from 0 or 1


def check_single_class(class_counts: dict[str, int]) -> Finding:
    class_count = len(class_counts)
    suggestions: list[Text] = [
        t"Check {Option('label')}.",
        "Check that the files of the other classes are included.",
    ]
    check = Check(
        "label_single_class", suggestions, f"The label has {class_count:,} classes.", "fail"
    )
    name, row_count = next(iter(class_counts.items()))
    message = (
        f"All {row_count:,} labelled rows have the label {quote_text(name)}; "
        "training needs two classes."
    )
    return check.to_finding(class_count == 1, message, classes=class_count)


def check_continuous_label(class_counts: dict[str, int]) -> Finding:
    """Check whether the label is a regression target or an identifier."""
    class_count = len(class_counts)
    row_count = sum(class_counts.values())
    numbers = [
        float(name.replace(",", ".")) for name in class_counts if NUMBER_PATTERN.fullmatch(name)
    ]
    is_numeric = len(numbers) > MIN_NUMERIC_LABEL_FRACTION * class_count
    has_non_integers = is_numeric and not all(number.is_integer() for number in numbers)
    has_tiny_classes = class_count > row_count / MIN_MEAN_CLASS_ROWS
    is_unusable = class_count > MAX_CLASSES or (
        class_count > MAX_UNCHECKED_CLASSES and (has_non_integers or has_tiny_classes)
    )
    is_nonconsecutive = (
        is_numeric
        and class_count > MAX_NONCONSECUTIVE_CLASSES
        and (min(numbers) > 1 or max(numbers) > class_count)
    )

    check = Check(
        "label_continuous",
        t"Check {Option('label')}, or group its values into at most {MAX_CLASSES:,} classes.",
        pass_message="The label's values look like classes.",
        severity="fail" if is_unusable else "warn",
    )
    label_kind = "a regression target" if is_numeric else "an identifier"
    message = (
        f"The label has {class_count:,} distinct values in {row_count:,} rows, "
        f"so it looks like {label_kind}."
    )
    return check.to_finding(
        is_unusable or is_nonconsecutive, message, classes=class_count, rows=row_count
    )


def check_class_imbalance(class_counts: dict[str, int]) -> Finding:
    suggestions: list[Text] = ["Evaluate by PR AUC or log loss, not accuracy."]
    if len(class_counts) == 2:
        suggestions.append(
            t"To tune the decision threshold, pass {Option('tune_threshold', 'f1')}."
        )
    else:
        # Class weights would not help: calibration restores the true prior.
        suggestions.append(
            "A rare class is seldom the most probable one, so find its rows by sorting the "
            "predictions by its probability."
        )
    check = Check("label_imbalance", suggestions)
    if len(class_counts) < 2:
        return check.to_skipped_finding("Class balance needs two classes.")
    row_count = sum(class_counts.values())
    majority_count = max(class_counts.values())
    rarest_class = min(class_counts, key=class_counts.__getitem__)
    rarest_fraction = class_counts[rarest_class] / row_count
    ratio = majority_count / class_counts[rarest_class]
    message = (
        f"The rarest class, {quote_text(rarest_class)}, is {rarest_fraction:.2%} of the rows. "
        f"Always predicting the majority class is {majority_count / row_count:.1%} accurate."
    )
    return check.to_finding(
        ratio > MAX_IMBALANCE_RATIO, message, ratio=ratio, rarest_share=rarest_fraction
    )


def check_rare_classes(class_counts: dict[str, int]) -> Finding:
    advice = "Check these labels for typos, merge them into another class, or add rows."
    check = Check("label_rare_class", advice, f"Every class has {MIN_CLASS_ROWS} rows or more.")
    rare_counts = {name: count for name, count in class_counts.items() if count < MIN_CLASS_ROWS}
    message = (
        f"Too few rows to train or evaluate (under {MIN_CLASS_ROWS}): {format_names(rare_counts)}."
    )
    return check.to_finding(rare_counts, message, classes=rare_counts)


def check_missing_labels(unlabelled_row_count: int, labelled_row_count: int) -> Finding:
    suggestions: list[Text] = [
        t"If NA is a class, pass {Option('not_na', ('NA',))}.",
        "If an empty cell is a class, give it a name in the file.",
    ]
    check = Check("label_missing", suggestions, "Every row has a label.")
    fraction = unlabelled_row_count / (unlabelled_row_count + labelled_row_count)
    message = (
        f"Skipped {format_count(unlabelled_row_count, 'row')} without a label ({fraction:.1%})."
    )
    return check.to_finding(
        unlabelled_row_count, message, rows=unlabelled_row_count, share=fraction
    )


def check_class_mismatch(
    classes: tuple[str, ...], evaluated_classes: set[str], unseen_counts: dict[str, int]
) -> Finding:
    """Compare the training `classes` with those of the evaluation data.

    `unseen_counts` has the evaluation labels that are not in `classes`, most frequent first.
    """
    check = Check(
        "label_mismatch",
        "Sample the evaluation rows at random from all the classes.",
        "Training and evaluation data have the same classes.",
    )
    if unseen_counts:
        description = format_unseen_label_message(next(iter(unseen_counts)), classes)
        return make_finding(
            check.code,
            "fail",
            f"In the evaluation data, {description}.",
            "Use the same class names in both, or move some of these rows to the training data.",
            unseen=dict(list(unseen_counts.items())[:MAX_REPORTED_UNSEEN_LABELS]),
        )
    absent_classes = [name for name in classes if name not in evaluated_classes]
    message = (
        f"The evaluation data has no rows of {format_names(absent_classes)}, "
        "so the metrics exclude them."
    )
    return check.to_finding(absent_classes, message, absent=absent_classes)
