"""`train`: scan, check, split, fit and finalize. A run can be killed in any step and resumed."""

from tabular.commands.check import run_data_checks
from tabular.config import TrainOptions
from tabular.data.files import reader
from tabular.data.files.source import Source
from tabular.data.store.training_data import TrainingData
from tabular.errors import InputError
from tabular.findings import Finding, select_failures, sort_by_severity
from tabular.results import TrainResult
from tabular.run.directory import Run, RunState
from tabular.training import finalize, initialize, overwrite, prepare, scanning, warm_start
from tabular.training.cluster import coordination
from tabular.training.cluster.topology import Topology
from tabular.training.fit import LocalTrainer, Trainer, TrainingJob
from tabular.training.scanning import Scanner, ScanResult
from tabular.training.starting_point import StartingPoint, resolve_starting_point
from tabular.util import machine, optional
from tabular.util.deadline import Deadline
from tabular.util.progress import logger

# These failures stop training even if it is forced.
FATAL_FINDING_CODES = {"label_single_class", "label_continuous", "no_features"}
OPEN_PORTS_WARNING = (
    "TensorFlow's cluster ports are unauthenticated and listen on every interface: "
    "use them only on a private network."
)


def run_train_command(
    data: reader.DataInput,
    eval_data: reader.DataInput | None,
    options: TrainOptions,
    started: float | None = None,
) -> TrainResult:
    """Train a model in `options.model_dir`, in this process or as one task of a cluster.

    `started` is the `time.monotonic()` value from which `options.time_limit` counts.
    """
    optional.require_tensorflow()  # fail before a long scan
    deadline = Deadline.from_time_limit(options.time_limit, started)
    job = TrainingJob(data, eval_data, options, deadline)
    run = Run(options.model_dir)
    if not options.cluster:
        return _train_and_promote(run, job, LocalTrainer(job))

    topology = Topology.from_environment()
    logger.warning(OPEN_PORTS_WARNING)
    if topology.is_chief:
        return _train_and_promote(run, job, coordination.Chief(run, job, topology))
    coordination.run_worker(run, job, topology)
    return run.get_result(run.load_state())


def _train_and_promote(run: Run, job: TrainingJob, trainer: Trainer) -> TrainResult:
    """Lock `run` and train it. With `overwrite`, train a staging run that then replaces it."""
    with run.acquire_lock(), trainer.coordinate_tasks():
        with overwrite.open_staging_run(run, job.options) as target_run:
            result = _train_model(target_run, job, trainer)
        result = result.model_copy(update={"strict": job.options.strict})
        return overwrite.promote_run(run, target_run, result).raise_if_failed()


def _train_model(run: Run, job: TrainingJob, trainer: Trainer) -> TrainResult:
    options = job.options
    sources = scanning.open_data(job.data, options)
    start = resolve_starting_point(run, job, sources)
    if start.finished_state:
        return _report_finished_run(run, start.finished_state)

    # 1. Scan.
    scan = _scan_data(run, job, sources, start)
    start = start.verify_data(run, scan.dataset, options)
    if start.finished_state:
        return _report_finished_run(run, start.finished_state)

    # 2. Check.
    check_result = _enforce_data_checks(scan, options, force=options.force or start.is_resumed)

    # 3. Split.
    training_data = _split_data(run, scan, start, options)
    initialize.initialize_run(run, start, scan, training_data, check_result, options)
    trainer.publish_scan(scan.dataset.statistics)

    # 4. Fit, after freeing the scan's samples and counts, which are large.
    del sources, start, scan
    training_data.release_sample()
    machine.release_memory()
    trainer.fit_model(run, training_data)

    # 5. Finalize.
    return finalize.finalize_run(run, training_data, job.deadline)


def _scan_data(
    run: Run, job: TrainingJob, sources: list[Source], start: StartingPoint
) -> ScanResult:
    scanner = Scanner(
        sources,
        start.scan_options,
        eval_data=job.eval_data,
        fixed_schema=start.fixed_schema,
        fixed_split=start.fixed_split,
        deadline=job.deadline,
    )
    return scanner.scan_data(run.cache_directory)


def _enforce_data_checks(scan: ScanResult, options: TrainOptions, force: bool) -> TrainResult:
    """Raise CheckFailed if a data check fails. With `force`, non-fatal failures only warn."""
    result = run_data_checks(scan, options)
    failures = select_failures(result.findings)
    if not force or any(failure.code in FATAL_FINDING_CODES for failure in failures):
        result.raise_if_failed()
    findings = sort_by_severity(map(_downgrade_failure, result.findings))
    return TrainResult(**dict(result) | {"findings": findings, "strict": False})


def _downgrade_failure(finding: Finding) -> Finding:
    if finding.status != "fail":
        return finding
    message = f"{finding.message} (Overridden: training was forced.)"
    return finding.model_copy(update={"status": "warn", "message": message})


def _split_data(
    run: Run, scan: ScanResult, start: StartingPoint, options: TrainOptions
) -> TrainingData:
    training_data = prepare.build_training_data(scan, options, run.cache_directory)
    if not training_data.validation_sample.weights.any():
        raise InputError("No validation row has a known label and a weight above zero.")
    if start.is_resumed:
        return warm_start.adapt_data_to_run(training_data, scan.dataset, run)
    if model := start.warm_start_model:
        return warm_start.adapt_data_to_model(training_data, scan.dataset, model)
    return training_data


def _report_finished_run(run: Run, state: RunState) -> TrainResult:
    budget = "a longer time limit" if run.has_reached_time_limit() else "more epochs or steps"
    logger.info(f"{run.path} is already trained. To extend it, train with {budget}.")
    return run.get_result(state)
