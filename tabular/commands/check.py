"""`check`: scan data and run the checks that `train` runs before it fits a model."""

from tabular.config import CheckOptions
from tabular.data.files import reader
from tabular.data.split.plan import SplitPlan
from tabular.findings import Finding, remove_redundant_advice, sort_by_severity
from tabular.model.hyperparameters import compute_size_defaults
from tabular.results import CheckResult
from tabular.scores import SplitSummary
from tabular.training.scanning import Scanner, ScanResult, open_data
from tabular.validation.data import check_data
from tabular.validation.files import check_skipped_input
from tabular.validation.leakage import check_label_leakage
from tabular.validation.split import check_row_dependence, check_split_doubts


def run_check_command(
    data: reader.DataInput, eval_data: reader.DataInput | None, options: CheckOptions
) -> CheckResult:
    scanner = Scanner(open_data(data, options), options, eval_data=eval_data)
    return run_data_checks(scanner.scan_data(), options)


def run_data_checks(scan: ScanResult, options: CheckOptions) -> CheckResult:
    """Return a summary of the scanned data, with the findings of every data check."""
    dataset = scan.dataset
    statistics = dataset.statistics
    given_options = options.model_dump(exclude_defaults=True) | {"eval_data": dataset.evaluation}
    findings = remove_redundant_advice(given_options, _collect_findings(scan, options))
    return CheckResult(
        data=[name for name, _ in statistics.file_row_counts],
        rows=statistics.row_count,
        skipped_rows=statistics.skipped_row_count,
        unlabelled_rows=statistics.unlabelled_row_count,
        labels=dataset.profile.labels if statistics.is_complete else None,
        columns=dataset.profile.columns,
        split=None if dataset.evaluation else _summarize_split(scan.split),
        findings=sort_by_severity(findings),
        strict=options.strict,
    )


def _collect_findings(scan: ScanResult, options: CheckOptions) -> list[Finding]:
    dataset = scan.dataset
    statistics = dataset.statistics
    eval_statistics = dataset.evaluation.statistics if dataset.evaluation else None
    batch_size = options.batch_size
    if batch_size is None:
        batch_size = compute_size_defaults(dataset.schema, statistics.row_count)["batch_size"]
    return [
        *check_data(dataset, eval_statistics, options, batch_size, scan.split.is_random),
        check_label_leakage(scan.leaks, dataset.schema),
        *check_skipped_input(scan.sources, statistics.footer_lines),
        *_check_split(scan, options),
    ]


def _check_split(scan: ScanResult, options: CheckOptions) -> list[Finding]:
    """Check whether the validation rows would be independent of the training rows."""
    if scan.dataset.evaluation:
        return []
    findings = [check_row_dependence(scan.split)]
    is_automatic = options.split == "auto" and not (options.time or options.group)
    if is_automatic and scan.dataset.statistics.is_complete:
        findings += check_split_doubts(scan.split)
    return findings


def _summarize_split(split: SplitPlan) -> SplitSummary:
    return SplitSummary(
        way="random" if split.is_random else split.strategy,
        column=split.column,
        found=bool(split.evidence),
    )
