"""Train a run from its last valid checkpoint until it stops."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import numpy as np

from tabular.config import TrainOptions
from tabular.data.files import reader
from tabular.data.scan.statistics import ScanStatistics
from tabular.data.store.training_data import TrainingData
from tabular.errors import Interrupted
from tabular.model.embedding import Weights
from tabular.model.network import LOGITS_BIAS_NAME, to_logits_bias
from tabular.run.directory import WARM_START_STEP, Run
from tabular.training import warm_start, warm_start_classes
from tabular.training.tracker import TrainingTracker
from tabular.util.deadline import Deadline
from tabular.util.progress import logger


class TrainingJob(NamedTuple):
    """The arguments of one `train` command."""

    data: reader.DataInput
    eval_data: reader.DataInput | None
    options: TrainOptions
    deadline: Deadline


class Trainer(Protocol):
    """Fits the model of a `train` command, either in this process or on a cluster."""

    def coordinate_tasks(self) -> AbstractContextManager[None]:
        """Return a context for the whole command, whose outcome any other tasks receive."""

    def publish_scan(self, statistics: ScanStatistics) -> None:
        """Share `statistics` with any other tasks, so that they need not scan the data."""

    def fit_model(self, run: Run, data: TrainingData) -> None:
        """Train `run` until it is finished, which it may be already."""


class LocalTrainer:
    """A Trainer that runs TensorFlow in this process, and has no other tasks."""

    def __init__(self, job: TrainingJob) -> None:
        self.job = job

    def coordinate_tasks(self) -> AbstractContextManager[None]:
        return nullcontext()

    def publish_scan(self, statistics: ScanStatistics) -> None:
        pass

    def fit_model(self, run: Run, data: TrainingData) -> None:
        if TrainingTracker(run, data).is_finished:
            return
        initial_weights = prepare_resume(run, data)
        train_until_finished(run, data, initial_weights, self.job.deadline)


def prepare_resume(run: Run, data: TrainingData) -> Weights:
    """Roll `run` back to its last valid checkpoint, and return the weights to assign first.

    The result is empty if a checkpoint supplies the weights.
    """
    from tabular.estimator import checkpoints

    recorded_step = run.get_last_step()
    if step := checkpoints.roll_back_to_valid_checkpoint(run):
        logger.info(f"Resuming from step {step:,}.")
        return {}
    if recorded_step:
        logger.warning("No valid checkpoint is left, so training restarts from step 0.")
    return build_initial_weights(run, data)


def build_initial_weights(run: Run, data: TrainingData) -> Weights:
    """Return the weights that replace their random initialization."""
    state = run.load_state()
    weights = run.load_weights(WARM_START_STEP) if state.warm_start else {}
    if state.options.warm_start and not state.warm_start:  # formats 1 and 5 stored no copy
        weights = warm_start.reload_compatible_weights(run)
    if LOGITS_BIAS_NAME in weights:
        return warm_start_classes.mask_absent_classes(weights, data.is_class_absent)
    # Starting at the class priors saves hundreds of steps if a class is rare.
    log_priors = np.log(data.effective_class_fractions).astype(np.float32)
    if len(log_priors) != 2:
        log_priors = log_priors - log_priors.mean()
    return weights | {LOGITS_BIAS_NAME: to_logits_bias(log_priors)}


def train_until_finished(
    run: Run,
    data: TrainingData,
    initial_weights: Weights,
    deadline: Deadline,
    worker_count: int = 1,
) -> None:
    """Train as the first of `worker_count` workers. Raises Interrupted after a signal."""
    from tabular.estimator.train import train_classifier

    tracker = TrainingTracker(run, data, deadline)
    if tracker.is_finished:
        return
    try:
        with tracker.track_training():
            train_classifier(run, data, initial_weights, tracker, worker_count=worker_count)
    except Exception:
        data.require_unchanged()  # a changed file is the likeliest cause, and the clearest error
        raise
    if tracker.received_signals:
        raise make_interrupted_error(run, tracker.received_signals[0])


def make_interrupted_error(run: Run, signal_number: int) -> Interrupted:
    message = f"Stopped at step {run.get_last_step():,}, which is saved. The same command resumes."
    return Interrupted(message, signal_number)
