"""Watch mode of `evaluate` and `monitor`: process each new checkpoint and each new file once.

The run's history records what has been processed, so a restarted watcher repeats nothing.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

import psutil

from tabular.commands.evaluate import run_evaluate_command
from tabular.commands.monitor import run_monitor_command
from tabular.commands.recording import get_event_type, record_result
from tabular.config import EvaluateOptions, MonitorOptions, MonitorWatchOptions
from tabular.data.files import paths, reader
from tabular.data.files.location import Location
from tabular.errors import InputError, ServerUnreachableError, format_names, translate_os_errors
from tabular.findings import make_finding
from tabular.history import CheckpointRecord
from tabular.metrics.threshold import ThresholdRule
from tabular.report.escaping import escape_control_characters
from tabular.results import EvaluateResult, MonitorResult
from tabular.run.directory import WARM_START_STEP, Run
from tabular.run.drift_sampler import DriftSampler
from tabular.run.predictor import Predictor
from tabular.util.disk import LOCK_FILE_NAME
from tabular.util.progress import logger
from tabular.validation.gates import Gate

POLL_INTERVAL_SECONDS = 1.0
BUCKET_POLL_INTERVAL_SECONDS = 10.0  # longer, because each listing of a bucket is billed


def evaluate_or_monitor(
    predictor: Predictor, data: reader.DataInput, options: MonitorOptions
) -> MonitorResult:
    """Run `evaluate` if `options` are EvaluateOptions, and `monitor` otherwise."""
    if isinstance(options, EvaluateOptions):
        return run_evaluate_command(predictor, data, options)
    return run_monitor_command(predictor, data, options)


def _list_paths_open_for_writing() -> set[str]:
    """Return the paths that local processes are writing. `settle` covers remote writers."""
    open_paths = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            open_paths |= {
                file.path for file in process.open_files() if getattr(file, "mode", "w") != "r"
            }
    return open_paths


def _has_changed(file: Location, version: str) -> bool:
    """Return whether `file` was removed, or no longer has the content version `version`."""
    current_file = paths.resolve_location(file.display_path)
    return not current_file.file_type or current_file.content_version != version


class Watcher:
    """Polls a run for new checkpoints, and `patterns` for new or changed files."""

    def __init__(
        self, run: Run, patterns: list[paths.PathLike], options: MonitorWatchOptions
    ) -> None:
        self.run = run
        self.patterns = patterns
        self.options = options
        self.has_labels = isinstance(options, EvaluateOptions)
        self._validate_options()
        # Only later steps are due for a file version. None marks a version that was unreadable.
        self._last_step_by_file_version: dict[str, int | None] = {
            entry["watched"]: entry["follow_from"]
            for entry in run.read_events(get_event_type(self.has_labels))
            if "watched" in entry
        }
        # The cache key is the record's JSON, because a CheckpointRecord is not hashable.
        self._load_predictor = lru_cache(1)(
            lambda record_json: Predictor(run, CheckpointRecord.model_validate_json(record_json))
        )
        self._previous_wait_reasons: set[str] = set()
        self._wait_reasons: set[str] = set()

    def _validate_options(self) -> None:
        """Raise InputError for an invalid option now, instead of reporting it for each file."""
        options = self.options
        for expression in options.gate:
            Gate.from_expression(expression, self.run.load_schema(), self.has_labels)
        if self.run.list_stored_checkpoints():
            DriftSampler(Predictor(self.run).apply_decision_options(options), options.may_change)
        elif options.threshold is not None:
            ThresholdRule.from_expression(options.threshold)
        if isinstance(options, EvaluateOptions) and options.baseline:
            Run(options.baseline).get_best_checkpoint()

    def _log_waiting(self, reason: str) -> None:
        """Log `reason`, unless this poll or the previous one has already reported it."""
        if reason not in self._previous_wait_reasons | self._wait_reasons:
            logger.info(escape_control_characters(f"Waiting for {reason}."))
        self._wait_reasons.add(reason)

    def _list_settled_files(self) -> dict[Location, str]:
        """Return the content version of each non-empty file unchanged for `settle` seconds."""
        files = []
        with suppress(FileNotFoundError):  # a directory was moved during the listing
            files = paths.expand_patterns(self.patterns, must_exist=False).files
            if not files:
                self._log_waiting(f"a file in {format_names(map(str, self.patterns))}")
        version_by_file = {}
        for file in files:
            if not file.file_type:  # it does not exist
                continue
            if time.time() - file.change_time < self.options.settle:
                self._log_waiting(f"{file} to stop changing")
            elif file.file_type == "file" and not file.size_bytes:
                self._log_waiting(f"{file}, which is empty")
            else:
                version_by_file[file] = file.content_version
        return version_by_file

    def _select_due_checkpoints(
        self, version: str, checkpoints: list[CheckpointRecord], is_training: bool
    ) -> list[CheckpointRecord]:
        """Return the `checkpoints` that have yet to be run on the file version `version`.

        A new file starts with the latest checkpoint during training, and with the best after it.
        """
        if not checkpoints:
            return []
        if version not in self._last_step_by_file_version:
            return [checkpoints[-1] if is_training else self.run.get_best_checkpoint()]
        last_step = self._last_step_by_file_version[version]
        if last_step is None:
            return []
        return [record for record in checkpoints if record.step > last_step]

    def _iter_due_pairs(
        self, checkpoints: list[CheckpointRecord], is_training: bool
    ) -> Iterator[tuple[CheckpointRecord, Location, str]]:
        """Yield each due (checkpoint, file, file version), by step so each model loads once."""
        version_by_file = self._list_settled_files()
        due_records_by_file = {
            file: self._select_due_checkpoints(version, checkpoints, is_training)
            for file, version in version_by_file.items()
        }
        unique_records = {
            record.model_dump_json(): record
            for records in due_records_by_file.values()
            for record in records
        }
        open_paths = _list_paths_open_for_writing() if unique_records else set()
        for record in sorted(unique_records.values(), key=lambda record: record.step):
            for file, version in version_by_file.items():
                if record not in due_records_by_file[file]:
                    continue
                if file.canonical_path in open_paths:
                    self._log_waiting(f"{file}, which is open for writing")
                else:
                    yield record, file, version

    def poll_results(self) -> Iterator[MonitorResult]:
        """Poll once, and yield the result of each checkpoint and file that is due."""
        self._previous_wait_reasons = self._wait_reasons
        self._wait_reasons = set()
        try:
            yield from self._process_due_pairs()
        except ServerUnreachableError:
            self._log_waiting("the bucket's server, which does not answer")

    def _process_due_pairs(self) -> Iterator[MonitorResult]:
        was_locked = self.run.is_locked()
        is_training = self.run.load_state().status == "training"
        checkpoints = self.run.list_stored_checkpoints()
        if not checkpoints and self.run.load_state().result.step == WARM_START_STEP:
            checkpoints = [self.run.get_best_checkpoint()]  # kept without any training
        if not checkpoints and not was_locked:
            raise InputError(f"{self.run.path} holds no model, and nothing is training it.")
        if not checkpoints:
            self._log_waiting("training to store its first model")
        elif is_training and not was_locked:
            self._log_waiting("training to be resumed: it has stopped. New files are still read")

        for record, file, version in self._iter_due_pairs(checkpoints, is_training):
            try:
                predictor = self._load_predictor(record.model_dump_json())
            except InputError:
                if not (was_locked or self.run.is_locked()):
                    raise
                # The trainer is replacing this checkpoint, or has pruned it.
                self._log_waiting("training to replace a model that cannot be read")
                continue
            result = self._process_file(predictor, file.display_path)
            if _has_changed(file, version):
                continue  # a later poll processes the new version

            if not result.metrics:  # the file is unreadable, for any checkpoint
                last_step = None
            elif is_training or version in self._last_step_by_file_version:
                last_step = record.step
            else:  # `record` is the best checkpoint, so skip the stored ones that follow it
                last_step = checkpoints[-1].step
            self._last_step_by_file_version[version] = last_step
            yield record_result(self.run, result, watched=version, follow_from=last_step)

    def _process_file(self, predictor: Predictor, path: str) -> MonitorResult:
        """Evaluate or monitor `path`. An InputError becomes a failed `bad_file` finding."""
        try:
            with translate_os_errors():
                return evaluate_or_monitor(predictor, path, self.options)
        except ServerUnreachableError:
            raise
        except InputError as error:
            message = "\n".join(problem.cause.render("terminal") for problem in error.problems)
            suggestions = [text for problem in error.problems for text in problem.suggestions]
            finding = make_finding(
                "bad_file", "fail", message, [*suggestions, "The file is retried if it changes."]
            )
            result_class = EvaluateResult if self.has_labels else MonitorResult
            step = predictor.checkpoint_record.step
            return result_class(data=[path], step=step, findings=[finding])


def _wait_for_scan(run: Run) -> None:
    """Block while a trainer is scanning its data, which it does before it creates `run`."""
    if not run.exists and run.is_locked():
        logger.info("Waiting for training to finish its scan.")
        while not run.exists and run.is_locked():
            time.sleep(POLL_INTERVAL_SECONDS)
    if not run.exists and (run.path / LOCK_FILE_NAME).exists():
        raise InputError(f"Training in {run.path} was stopped during its scan.", "Run it again.")


def watch_run(
    run: Run, patterns: list[paths.PathLike], options: MonitorWatchOptions
) -> Iterator[MonitorResult]:
    """Yield a result for each new checkpoint of `run` and each new file, indefinitely."""
    with translate_os_errors():
        roots = paths.expand_patterns(patterns, must_exist=False).pattern_roots
        is_remote = any(root.is_remote for root in roots)
        _wait_for_scan(run)
        watcher = Watcher(run, patterns, options)
        while True:
            yield from watcher.poll_results()
            time.sleep(BUCKET_POLL_INTERVAL_SECONDS if is_remote else POLL_INTERVAL_SECONDS)
