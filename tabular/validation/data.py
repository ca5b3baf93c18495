"""Run every check of the training data."""

from collections import Counter

from tabular.config import CheckOptions
from tabular.data.files.names import normalize_name
from tabular.data.scan.describe import DatasetProfile
from tabular.data.scan.statistics import ScanStatistics
from tabular.data.store.text_files import choose_input_mode, compute_shuffle_buffer_size
from tabular.findings import Finding, make_finding, remove_unsupported_advice, sort_by_severity
from tabular.validation import columns, labels, order, rows, segment_consistency


def _check_evaluation_classes(
    dataset: DatasetProfile, evaluation: ScanStatistics | None
) -> Finding:
    if evaluation is None:
        return make_finding("label_mismatch", "skipped", "No separate evaluation rows to compare.")
    classes = dataset.schema.classes
    label_counts = evaluation.value_counts[dataset.schema.label.name]
    class_indices = dataset.encoder.encode_class_names(list(label_counts))
    evaluated_classes = set()
    unseen_counts: Counter[str] = Counter()
    for (label, count), class_index in zip(label_counts.items(), class_indices, strict=True):
        if class_index >= 0:
            evaluated_classes.add(classes[class_index])
        else:
            unseen_counts[label] = count
    return labels.check_class_mismatch(
        classes, evaluated_classes, dict(unseen_counts.most_common())
    )


def _check_row_order(
    dataset: DatasetProfile, options: CheckOptions, batch_size: int, is_random_split: bool
) -> Finding:
    statistics = dataset.statistics
    sequence = order.LabelSequence(
        labels=dataset.trace_class_indices,
        row_indices=statistics.trace_index,
        file_row_counts=[row_count for _, row_count in statistics.file_row_counts],
        classes=dataset.schema.classes,
    )
    return order.check_label_order(
        sequence,
        input_mode=choose_input_mode(statistics, options),
        buffer_size=compute_shuffle_buffer_size(statistics, options),
        batch_size=batch_size,
        is_default_split=is_random_split and options.split == "auto" and not dataset.evaluation,
    )


def check_data(
    dataset: DatasetProfile,
    evaluation: ScanStatistics | None,
    options: CheckOptions,
    batch_size: int,
    is_random_split: bool,
) -> list[Finding]:
    """Return the findings for `dataset` and any separate `evaluation` data, most severe first."""
    statistics = dataset.statistics
    profile = dataset.profile
    schema = dataset.schema
    continuous_finding = labels.check_continuous_label(profile.labels)
    if continuous_finding.status == "fail":
        reason = "The other checks need a categorical label."
        return [continuous_finding, make_finding("label_order", "skipped", reason)]

    scans = [statistics, evaluation] if evaluation else [statistics]
    declared_categorical = set(map(normalize_name, options.categorical))
    date_names = {column.name for column in schema.select_columns("date")}
    assumed_date_orders = {
        name: date_order
        for name, date_order in statistics.assumed_date_orders.items()
        if name in date_names
    }
    findings = [
        labels.check_single_class(profile.labels),
        continuous_finding,
        _check_row_order(dataset, options, batch_size, is_random_split),
        labels.check_class_imbalance(profile.labels),
        labels.check_rare_classes(profile.labels),
        labels.check_missing_labels(
            unlabelled_row_count=sum(scan.unlabelled_row_count for scan in scans),
            labelled_row_count=sum(scan.row_count for scan in scans),
        ),
        _check_evaluation_classes(dataset, evaluation),
        columns.check_feature_count(schema, profile),
        columns.check_identifier_columns(profile),
        columns.check_constant_columns(profile),
        columns.check_mostly_missing_columns(profile),
        columns.check_duplicate_columns(dataset, options.referenced_columns),
        columns.check_extreme_values(dataset),
        segment_consistency.check_segment_consistency(dataset),
        columns.check_mixed_types(schema, declared_categorical, statistics.value_counts),
        columns.check_category_aliases(schema),
        columns.check_numerically_equal_categories(schema),
        columns.check_ambiguous_dates(assumed_date_orders),
        rows.check_skipped_rows(sum(scan.skipped_row_count for scan in scans)),
        *rows.check_duplicate_rows(dataset, evaluation.fingerprints if evaluation else None),
    ]
    return sort_by_severity(remove_unsupported_advice(type(options).model_fields, findings))
