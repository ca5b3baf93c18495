"""The chief runs the ordinary `train` and announces training attempts, which the workers join."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from tabular.data.files import reader
from tabular.data.scan.statistics import ScanStatistics
from tabular.data.store.cache import Cache, save_scan
from tabular.data.store.training_data import TrainingData
from tabular.errors import InputError, Interrupted, Problem, TabularError, translate_os_errors
from tabular.messages import Option, Text, join_messages, make_message
from tabular.results import CheckFailed, TrainResult
from tabular.run.directory import Run
from tabular.training.cluster.protocol import (
    JobResult,
    TaskConfiguration,
    TaskStatus,
    TrainingAttempt,
)
from tabular.training.cluster.topology import Topology
from tabular.training.cluster.trainer import (
    INITIAL_WEIGHTS_FILENAME,
    SCAN_DIRECTORY_NAME,
    TrainerProcess,
)
from tabular.training.cluster.watchdog import HEARTBEAT_INTERVAL_SECONDS, Watchdog
from tabular.training.fit import LocalTrainer, TrainingJob, make_interrupted_error
from tabular.training.scanning import open_data
from tabular.training.tracker import TrainingTracker
from tabular.util import signals

SHUTDOWN_TIMEOUT_SECONDS = 5
PER_TASK_OPTIONS = {"model_dir", "cache_dir", "cluster_timeout"}


class Chief:
    """The Trainer of a cluster's first task."""

    def __init__(self, run: Run, job: TrainingJob, topology: Topology) -> None:
        self.run = run
        self.job = job
        self.topology = topology
        self.worker_names = [
            name for name in topology.trainer_task_names if name != topology.task_name
        ]
        self.watchdog = Watchdog(
            run.cluster_directory, topology.task_name, job.options.cluster_timeout
        )

    @contextmanager
    def coordinate_tasks(self) -> Iterator[None]:
        """Wait for the workers to join, and on exit publish how the job ended."""
        status = self.watchdog.local_status
        self.run.cluster_directory.mkdir(exist_ok=True)
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, self.run.cluster_directory, ignore_errors=True)
            stack.enter_context(self.watchdog.send_heartbeats())
            stack.callback(self._wait_for_worker_exit)
            try:
                status.configuration = _read_configuration(self.job)
                self._wait_for_idle_workers()
                yield
                status.job_result = JobResult()
            except Interrupted:
                raise  # without a result, the other tasks wait for this one to restart
            except CheckFailed as error:
                result = error.result.model_dump(mode="json", exclude_unset=True)
                status.job_result = JobResult(failed_result=result)
                raise
            except TabularError as error:
                status.job_result = JobResult(problems=error.problems)
                raise

    def publish_scan(self, statistics: ScanStatistics) -> None:
        save_scan(self.run.cluster_directory / SCAN_DIRECTORY_NAME, statistics)

    def fit_model(self, run: Run, data: TrainingData) -> None:
        """Start attempts until `run`, which may be a staging run, is finished."""
        if not self.worker_names:
            LocalTrainer(self.job).fit_model(run, data)
            return
        previous_attempt = None
        problems: list[Problem] = []
        while not TrainingTracker(run, data).is_finished:
            attempt = self._plan_attempt(run, data)
            if attempt == previous_attempt:  # no task was restarted, so it would fail again
                raise InputError.from_problems(problems)
            problems = self._run_attempt(attempt)
            previous_attempt = attempt

    def _plan_attempt(self, run: Run, data: TrainingData) -> TrainingAttempt:
        statuses = self._wait_for_idle_workers()
        statuses[self.topology.task_name] = self.watchdog.local_status
        store = data.store
        return TrainingAttempt(
            process_ids={name: status.process_id for name, status in statuses.items()},
            run_subdirectory=str(run.path.relative_to(self.run.path)),
            cache_directory_name=store.directory.name if isinstance(store, Cache) else None,
        )

    def _run_attempt(self, attempt: TrainingAttempt) -> list[Problem]:
        """Train until a trainer process exits or a worker restarts, and return the reason."""
        (self.run.cluster_directory / INITIAL_WEIGHTS_FILENAME).unlink(missing_ok=True)
        trainer = TrainerProcess(self.job, self.topology, attempt)
        self.watchdog.local_status.attempt = attempt
        worker_problems: list[Problem] = []
        with signals.defer_signals() as received_signals:
            try:
                while trainer.is_running and not worker_problems and not received_signals:
                    time.sleep(HEARTBEAT_INTERVAL_SECONDS)
                    worker_problems = self._find_worker_problems(attempt)
            finally:
                chief_problems = trainer.stop_training()
                self.watchdog.local_status.attempt = None
        if received_signals:
            run = Run(self.run.path / attempt.run_subdirectory)
            raise make_interrupted_error(run, received_signals[0])
        return worker_problems or chief_problems

    def _find_worker_problems(self, attempt: TrainingAttempt) -> list[Problem]:
        """Return why the first worker that has left `attempt` did so; empty if none has."""
        for name, status in self._read_worker_statuses().items():
            if status.exit_problems:
                first, *others = status.exit_problems
                cause = make_message(t"The task {name} stopped. {first.cause}")
                return [replace(first, cause=cause), *others]
            if status.process_id != attempt.process_ids[name]:
                return [Problem(make_message(f"The task {name} was restarted."))]
        return []

    def _read_worker_statuses(self, since: float = 0.0) -> dict[str, TaskStatus]:
        """Return the statuses of the workers that have sent a heartbeat after `since`."""
        statuses = {name: self.watchdog.read_heartbeat(name, since) for name in self.worker_names}
        return {name: status for name, status in statuses.items() if status}

    def _wait_for_idle_workers(self) -> dict[str, TaskStatus]:
        """Wait until every worker is alive and idle, check its configuration, and return it."""
        # Earlier heartbeats may come from a process that has since been killed.
        since = time.monotonic() + 2 * HEARTBEAT_INTERVAL_SECONDS
        while True:
            statuses = self._read_worker_statuses(since)
            if len(statuses) == len(self.worker_names) and all(map(_is_idle, statuses.values())):
                break
            time.sleep(HEARTBEAT_INTERVAL_SECONDS)
        for name, status in statuses.items():
            self._require_same_configuration(name, status)
        return statuses

    def _require_same_configuration(self, worker_name: str, status: TaskStatus) -> None:
        expected = self.watchdog.local_status.configuration
        actual = status.configuration
        assert expected and actual

        def require_equal(
            subject: Text | Option, worker_value: object, chief_value: object
        ) -> None:
            if worker_value != chief_value:
                raise InputError(
                    t"The tasks disagree on {subject}: {worker_name} has {worker_value}, and "
                    t"{self.topology.task_name} has {chief_value}.",
                    "Give every task the same data and options.",
                    task=worker_name,
                )

        require_equal("their data", actual.data_summary, expected.data_summary)
        for name, value in expected.options.items():
            require_equal(Option(name), actual.options.get(name), value)

    def _wait_for_worker_exit(self) -> None:
        """Give the other tasks time to read the job's result and remove their status files."""
        if self.watchdog.local_status.job_result is None:
            return
        expiry_time = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        while self.watchdog.count_status_files() > 1 and time.monotonic() < expiry_time:
            time.sleep(HEARTBEAT_INTERVAL_SECONDS)


def run_worker(run: Run, job: TrainingJob, topology: Topology) -> None:
    """Train in every attempt that includes this process, and raise the chief's error, if any."""
    watchdog = Watchdog(run.cluster_directory, topology.task_name, job.options.cluster_timeout)
    with watchdog.send_heartbeats():
        watchdog.local_status.configuration = _read_configuration(job)
        result = _follow_chief(watchdog, job, topology)
    if result.failed_result:
        raise CheckFailed(TrainResult(**result.failed_result, strict=job.options.strict))
    if result.problems:
        raise InputError.from_problems(result.problems)


def _follow_chief(watchdog: Watchdog, job: TrainingJob, topology: Topology) -> JobResult:
    """Start and stop trainer processes as the chief's attempt changes, until the job ends."""
    status = watchdog.local_status
    trainer = None
    try:
        while True:
            chief_status = watchdog.read_heartbeat(topology.chief_task_name)
            if chief_status and chief_status.job_result:
                return chief_status.job_result
            attempt = chief_status.attempt if chief_status else None
            if attempt and status.process_id not in attempt.process_ids.values():
                attempt = None
            is_attempt_changed = attempt != status.attempt
            if trainer and (is_attempt_changed or not trainer.is_running):
                status.exit_problems = trainer.stop_training()
                trainer = None
            if is_attempt_changed:
                status.exit_problems = []
                status.attempt = attempt
                if attempt:
                    trainer = TrainerProcess(job, topology, attempt)
            time.sleep(HEARTBEAT_INTERVAL_SECONDS)
    finally:
        if trainer:
            trainer.stop_training()


def _is_idle(status: TaskStatus) -> bool:
    return status.configuration is not None and status.attempt is None


def _read_configuration(job: TrainingJob) -> TaskConfiguration:
    """Checksum the data. A read error is stored, so that the chief reports it for every task."""
    try:
        with translate_os_errors():
            data_summary = make_message(reader.compute_checksum(open_data(job.data, job.options)))
    except InputError as error:
        data_summary = join_messages(
            " ", (text for item in error.problems for text in (item.cause, *item.suggestions))
        )
    options = job.options.model_dump(mode="json", exclude=PER_TASK_OPTIONS)
    return TaskConfiguration(
        data_summary=data_summary, options={name: str(value) for name, value in options.items()}
    )
