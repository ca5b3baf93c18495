"""The training hook that reports each step to a controller, saves checkpoints and stops the run."""

import math
import time
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from tabular.errors import InputError
from tabular.estimator import checkpoints
from tabular.estimator.adapter import tf_estimator
from tabular.estimator.hooks import get_label_tensor, get_loss_tensor
from tabular.estimator.session import StopTraining
from tabular.estimator.weights import read_averaged_variables
from tabular.history import CheckpointRecord
from tabular.model.embedding import Weights
from tabular.run.directory import Run
from tabular.util import machine
from tabular.util.deadline import Deadline

ESTIMATOR_EVAL_INTERVAL_SECONDS = 60


class TrainingController(Protocol):
    """Decides when to save a checkpoint and when to stop."""

    step: int
    checkpoint_records: list[CheckpointRecord]
    received_signals: list[int]
    deadline: Deadline

    @property
    def is_finished(self) -> bool: ...

    def start_timer(self) -> None:
        """Start timing the steps up to the next checkpoint."""

    def record_step(self, step_loss: float, labels: np.ndarray) -> bool:
        """Advance `step`, and return whether a checkpoint must be saved now."""

    def record_checkpoint(self, weights: Weights | None) -> None:
        """Append to `checkpoint_records`. `weights` is None if training has diverged."""


class CheckpointHook(tf_estimator.CheckpointSaverHook):
    """Saves checkpoints at the steps that `controller` chooses.

    The base class rewrites the latest checkpoint on every resume and counts its interval from
    there. Fixed steps make a resumed run identical to an uninterrupted one. The base class is
    still needed, because train_and_evaluate attaches its evaluation to it as a listener.
    """

    def __init__(self, run: Run, model_directory: Path, controller: TrainingController) -> None:
        super().__init__(str(model_directory), save_steps=1, save_graph_def=False)
        self.run = run
        self.controller = controller
        self._last_eval_time = 0.0  # 0 until the session is created

    def begin(self) -> None:
        self._fetches = [get_loss_tensor(), get_label_tensor()]
        self._averaged_variables = read_averaged_variables()
        self._checkpoint_saver = tf.compat.v1.train.Saver(max_to_keep=None)
        for listener in self._listeners:
            listener.begin()

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        # In a second session, TensorFlow would silently go back to the last checkpoint.
        if self._last_eval_time:
            raise InputError("The connection to a peer was lost.")
        self._run_evaluation(session)  # the listener ignores its first call
        self.controller.start_timer()

    def before_run(self, run_context: Any) -> tf_estimator.SessionRunArgs:
        return tf_estimator.SessionRunArgs(self._fetches)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        controller = self.controller
        loss, labels = run_values.results
        is_checkpoint_due = controller.record_step(float(loss), labels)
        if not is_checkpoint_due:
            return
        self._save_checkpoint(run_context.session, math.isfinite(loss))
        if controller.received_signals or not controller.checkpoint_records[-1].finite:
            raise StopTraining
        if self._is_evaluation_due():
            self._run_evaluation(run_context.session)
        if controller.is_finished:
            run_context.request_stop()
        controller.start_timer()

    def end(self, session: tf.compat.v1.Session) -> None:
        """Save nothing: the last step already has a checkpoint."""

    def _is_evaluation_due(self) -> bool:
        """Return whether to run the estimator's evaluation, which is skipped near the deadline."""
        elapsed_seconds = time.monotonic() - self._last_eval_time
        if not self.controller.is_finished and elapsed_seconds <= ESTIMATOR_EVAL_INTERVAL_SECONDS:
            return False
        return self.controller.deadline.remaining_seconds > ESTIMATOR_EVAL_INTERVAL_SECONDS

    def _run_evaluation(self, session: tf.compat.v1.Session) -> None:
        machine.release_memory()
        for listener in self._listeners:
            listener.after_save(session, self.controller.step)
        self._last_eval_time = time.monotonic()

    def _save_checkpoint(self, session: tf.compat.v1.Session, is_loss_finite: bool) -> None:
        controller = self.controller
        weights = session.run(self._averaged_variables)
        # With ReLU-like activations, the loss can be finite although weights are NaN.
        if not (is_loss_finite and all(np.isfinite(array).all() for array in weights.values())):
            controller.record_checkpoint(None)
            return
        prefix = checkpoints.get_checkpoint_prefix(self.run.path, controller.step)
        self._checkpoint_saver.save(session, prefix, write_meta_graph=False, write_state=False)
        checkpoints.commit_checkpoint(self.run, controller.step)
        machine.release_memory()
        controller.record_checkpoint(weights)
        recent_records = controller.checkpoint_records[-checkpoints.MAX_CHECKPOINTS :]
        checkpoints.prune_checkpoints(self.run, [record.step for record in recent_records])
        self._write_summaries(controller.checkpoint_records[-1])

    def _write_summaries(self, record: CheckpointRecord) -> None:
        """Write `record` for TensorBoard. The estimator writes its own metrics to eval/."""
        writer = tf.compat.v1.summary.FileWriterCache.get(self._checkpoint_dir)

        def write_scalar(tag: str, step: int, value: float | None) -> None:
            if value is not None:
                scalar = tf.compat.v1.Summary.Value(tag=tag, simple_value=value)
                writer.add_summary(tf.compat.v1.Summary(value=[scalar]), step)

        for step, loss in record.train_curve:
            write_scalar("loss", step, loss)
        write_scalar("held_out/log_loss", record.step, record.log_loss)
        write_scalar("held_out/auc", record.step, record.auc)
        write_scalar("held_out/accuracy", record.step, record.accuracy)
        write_scalar("rows_per_second", record.step, record.rows_per_second)
        writer.flush()
