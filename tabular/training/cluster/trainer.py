"""The child process in which a task runs TensorFlow for one training attempt."""

import logging
import os
import pickle
import subprocess
import sys
import time
import warnings
from contextlib import suppress

import numpy as np
from pydantic import ValidationError

from tabular.data.store.cache import Cache, load_scan
from tabular.data.store.training_data import TrainingData
from tabular.errors import Problem, TabularError, make_problem, translate_os_errors
from tabular.run.directory import Run
from tabular.training import fit, prepare, scanning, warm_start
from tabular.training.cluster.protocol import TrainerFailure, TrainingAttempt, serialize_model
from tabular.training.cluster.topology import Topology
from tabular.training.cluster.watchdog import HEARTBEAT_INTERVAL_SECONDS
from tabular.training.fit import TrainingJob
from tabular.util import machine, progress, signals
from tabular.util.deadline import Deadline

SAVE_TIMEOUT_SECONDS = 5
# Both are in the run's cluster directory.
SCAN_DIRECTORY_NAME = "scan"
INITIAL_WEIGHTS_FILENAME = "start.npz"


class TrainerProcess:
    """Starts this module as a child process, which trains in `attempt`."""

    def __init__(self, job: TrainingJob, topology: Topology, attempt: TrainingAttempt) -> None:
        environment = os.environ | {
            "TF_CONFIG": topology.to_tf_config(),
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # Ctrl-C reaches only the parent, which forwards it
        )
        assert self._process.stdin
        pickle.dump((job, topology, attempt, progress.is_output_hidden()), self._process.stdin)
        self._process.stdin.flush()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def stop_training(self) -> list[Problem]:
        """End the process, allowing it time to save a checkpoint, and return why it exited."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(SAVE_TIMEOUT_SECONDS)
        self._process.kill()
        output, _ = self._process.communicate()
        last_line = output.strip().rpartition(b"\n")[2]
        try:
            return TrainerFailure.model_validate_json(last_line).problems
        except ValidationError:
            code = self._process.returncode
            return [make_problem(f"Its trainer process exited with code {code}.", exit_code=code)]


def _load_training_data(run: Run, job: TrainingJob, attempt: TrainingAttempt) -> TrainingData:
    """Rebuild the chief's TrainingData from the scan that it published."""
    options = job.options
    statistics = load_scan(Run(options.model_dir).cluster_directory / SCAN_DIRECTORY_NAME)
    cache = None
    if attempt.cache_directory_name:
        cache = Cache((options.cache_dir or run.path) / attempt.cache_directory_name, statistics)
    scanner = scanning.Scanner(
        scanning.open_data(job.data, options),
        options,
        eval_data=job.eval_data,
        fixed_schema=run.load_schema(),
        fixed_split=run.load_state().split,
    )
    scan = scanner.build_result(statistics, cache)
    data = prepare.build_training_data(scan, options, run.cache_directory)
    return warm_start.adapt_data_to_run(data, scan.dataset, run)


def _run_attempt(job: TrainingJob, topology: Topology, attempt: TrainingAttempt) -> None:
    from tabular.estimator.train import train_classifier

    options = job.options
    run = Run(options.model_dir / attempt.run_subdirectory)
    data = _load_training_data(run, job, attempt)
    worker_count = len(topology.trainer_task_names)
    # The chief writes this file after it has chosen the checkpoint that every task will load.
    weights_path = Run(options.model_dir).cluster_directory / INITIAL_WEIGHTS_FILENAME
    if topology.is_chief:
        initial_weights = fit.prepare_resume(run, data)
        run.save_arrays(str(weights_path), initial_weights)
        deadline = Deadline(job.deadline.expiry_time - SAVE_TIMEOUT_SECONDS)
        fit.train_until_finished(run, data, initial_weights, deadline, worker_count)
        return
    while not weights_path.exists():
        time.sleep(HEARTBEAT_INTERVAL_SECONDS)
    train_classifier(
        run,
        data,
        dict(np.load(weights_path)),
        controller=None,
        worker_index=topology.rank,
        worker_count=worker_count,
    )


def main() -> None:
    job, topology, attempt, quiet = pickle.load(sys.stdin.buffer)
    signals.exit_with_parent()
    machine.configure_process()
    # The strategy builds the graph in its own threads, where `suppress_tensorflow_logs` is unset.
    warnings.filterwarnings("ignore", module="tensorflow|keras")
    logging.getLogger("tensorflow").disabled = True
    try:
        with progress.hide_output(quiet), translate_os_errors():
            _run_attempt(job, topology, attempt)
    except TabularError as error:
        report = serialize_model(TrainerFailure(problems=error.problems))
        sys.stdout.buffer.write(f"\n{report}\n".encode())
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
