"""Track the progress of a run: when to save, what to record, and when to stop."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tabular.data.store.training_data import TrainingData
from tabular.errors import format_count
from tabular.findings import select_failures
from tabular.history import CheckpointRecord, LossCollapse
from tabular.metrics.accumulator import compute_entropy
from tabular.model import explain
from tabular.model.embedding import Weights
from tabular.model.network import Network
from tabular.run.directory import WARM_START_STEP, Run
from tabular.training import scoring, warm_start_classes
from tabular.training.early_stopping import EarlyStopping
from tabular.util import progress, signals
from tabular.util.deadline import NO_DEADLINE, Deadline
from tabular.validation.loss import CollapseDetector, TrainingHistory, run_fail_fast_checks

CURVE_POINTS_PER_CHECKPOINT = 10
FINALIZATION_OVERHEAD_SECONDS = 0.6  # to start and exit the process, and to write the report
MIN_TIMED_STEPS = 10  # the first steps are slow, so fewer give no reliable rate
REFIT_TIME_RATIO = 1.4  # the time reserved for a refit, relative to the training time so far
MIN_EARLY_EVAL_STEP = 8


class TrainingTracker:
    """Records the steps and checkpoints of `run`, continuing from its stored history.

    It is the TrainingController of the estimator's CheckpointHook.
    """

    def __init__(self, run: Run, data: TrainingData, deadline: Deadline = NO_DEADLINE) -> None:
        self.run = run
        self.data = data
        self.deadline = deadline
        self.state = run.load_state()
        self.scaling = run.load_scaling()
        self.hyperparameters = self.state.hyperparameters
        self.checkpoint_records = run.read_checkpoint_records()
        self.step = run.get_last_step()
        self.received_signals: list[int] = []
        self._collapse_detector = CollapseDetector(data.label_shares)
        self._collapse: LossCollapse | None = None
        self._step_losses: list[float] = []  # since the last checkpoint
        self._timer_start = 0.0
        self._is_out_of_time = False
        self._evaluation_seconds = 0.0  # of the last evaluation; 0 before the first
        self._update_schedule()

    @property
    def training_history(self) -> TrainingHistory:
        label_entropy = float(compute_entropy(self.data.effective_class_fractions))
        return TrainingHistory(
            self.checkpoint_records,
            label_entropy,
            self.hyperparameters.batch_size,
            self.hyperparameters.train_row_count,
            self.data.split.design_effect,
        )

    @property
    def reached_time_limit(self) -> bool:
        return self.step > self.state.extension_step and self.checkpoint_records[-1].out_of_time

    @property
    def reached_max_steps(self) -> bool:
        return self.step >= (self.hyperparameters.max_steps or math.inf)

    @property
    def skips_training(self) -> bool:
        """Whether the warm-start model is final, since no rows could verify an improvement."""
        warm_start = self.state.warm_start
        can_be_final = warm_start is not None and warm_start.can_be_final_model
        return can_be_final and self.data.has_seen_validation_rows

    @property
    def is_finished(self) -> bool:
        if self.skips_training:
            return True
        return self._has_failed_check or self.step >= self._stop_step or self.reached_time_limit

    @property
    def stop_reason(self) -> str:
        """A clause that completes "Stopped because ...". Results store it as `stop_reason`."""
        if self.skips_training:
            return "the warm-start model had seen the validation rows"
        if self._has_failed_check:
            return "a check failed"
        if self.reached_max_steps:
            return "all the steps were taken"
        if self.reached_time_limit:
            return "the time was up"
        trend = "not fallen" if self.hyperparameters.max_steps else "fallen too little"
        evaluations = format_count(self.hyperparameters.patience, "evaluation")
        reason = f"the held-out loss had {trend} in {evaluations}"
        if self.early_stopping.is_improving:
            reason += " (it was still falling: more epochs extend the run)"
        return reason

    @property
    def seconds_per_step(self) -> float:
        """Measured since the last checkpoint, or before it if too few steps have followed."""
        rates = [
            record.rows_per_second for record in self.checkpoint_records if record.rows_per_second
        ]
        step_count = len(self._step_losses)
        if rates and step_count < MIN_TIMED_STEPS:
            return self.hyperparameters.batch_size / rates[-1]
        return (time.perf_counter() - self._timer_start) / max(step_count, 1)

    @property
    def finalization_seconds(self) -> float:
        """The estimated time from the last step to the end of the command, without a refit."""
        sample_size = self.data.validation_sample.row_count
        if self._evaluation_seconds:
            seconds_per_row = self._evaluation_seconds / sample_size
        else:
            seconds_per_row = self.seconds_per_step / self.hyperparameters.batch_size
        scored_row_count = (
            2 * sample_size
            + 2 * self.data.validation_row_count
            + explain.count_importance_rows(self.data.schema, sample_size)
        )
        return FINALIZATION_OVERHEAD_SECONDS + seconds_per_row * scored_row_count

    @contextmanager
    def track_training(self) -> Iterator[None]:
        """Show a progress bar, and defer signals so that a checkpoint can be saved first."""
        trained_row_count = self.step * self.hyperparameters.batch_size
        with (
            signals.defer_signals() as self.received_signals,
            progress.create_bar("Training", self._planned_row_count, trained_row_count, 0) as bar,
        ):
            self._progress_bar = bar
            yield

    def restore_absent_classes(self, weights: Weights) -> Weights:
        """Return trained `weights` with the warm-start model's classes that the data lacks."""
        is_absent = self.data.is_class_absent
        if not is_absent.any():
            return weights
        initial_weights = self.run.load_weights(WARM_START_STEP)
        return warm_start_classes.restore_absent_classes(weights, initial_weights, is_absent)

    def start_timer(self) -> None:
        self._timer_start = time.perf_counter()

    def record_step(self, step_loss: float, labels: np.ndarray) -> bool:
        """Record one training step, and return whether a checkpoint must be saved now."""
        self.step += 1
        self._step_losses.append(step_loss)
        if self._collapse is None:
            self._collapse = self._collapse_detector.observe_step(self.step, step_loss, labels)
        self._progress_bar.update(self.hyperparameters.batch_size)
        self._is_out_of_time = self.step >= MIN_TIMED_STEPS and self._must_stop_for_deadline()
        return self._is_eval_due or bool(self.received_signals) or not math.isfinite(step_loss)

    def record_checkpoint(self, weights: Weights | None) -> None:
        """Append a checkpoint to the history, after evaluating `weights` if that is due.

        `weights` is None if they, or the loss, are not finite.
        """
        self.data.require_unchanged()  # weights trained on changed data must not be kept
        seconds = time.perf_counter() - self._timer_start
        # The finalization time is overestimated until an evaluation has been timed.
        must_recheck_deadline = self._is_out_of_time and not self._evaluation_seconds
        fields = self._measure_checkpoint(weights, seconds)
        if must_recheck_deadline:
            self._is_out_of_time = self._must_stop_for_deadline()
        record = CheckpointRecord(
            step=self.step,
            seconds=seconds,
            collapse=self._collapse,
            out_of_time=self._is_out_of_time,
            **fields,
        )
        self.run.append_event("checkpoint", **record.model_dump(mode="json"))
        self.checkpoint_records.append(record)
        self.run.prune_models(self.checkpoint_records)
        self._step_losses = []
        self._update_schedule()
        self._update_progress_bar(record)

    @property
    def _has_failed_check(self) -> bool:
        return bool(select_failures(run_fail_fast_checks(self.training_history)))

    @property
    def _is_eval_due(self) -> bool:
        if self.step >= self._next_eval_step or self._is_out_of_time or self._collapse is not None:
            return True
        # A model can overfit dependent rows before the first scheduled evaluation.
        is_early = MIN_EARLY_EVAL_STEP <= self.step < self.early_stopping.first_eval_step
        is_power_of_two = self.step.bit_count() == 1
        return is_early and is_power_of_two and not self.data.split.is_random

    @property
    def _planned_row_count(self) -> int | None:
        """The progress bar's total. Without `max_steps`, each improvement increases it."""
        last_step = self.hyperparameters.max_steps or self._stop_step
        if last_step == math.inf:
            return None
        return int(last_step) * self.hyperparameters.batch_size

    def _update_schedule(self) -> None:
        self.early_stopping = EarlyStopping(
            self.hyperparameters,
            self.checkpoint_records,
            self.training_history.label_entropy,
            self.data.validation_sample.row_count,
            self.state.extension_step,
        )
        self._stop_step = self.early_stopping.compute_stop_step(self.step) or math.inf
        scheduled_step = next(self.early_stopping.iter_eval_steps(self.step))
        self._next_eval_step = min(scheduled_step, self._stop_step)

    def _update_progress_bar(self, record: CheckpointRecord) -> None:
        self._progress_bar.total = self._planned_row_count
        if record.log_loss is not None:
            trend = "falling" if self.early_stopping.is_improving else "flat"
            status = f"validation loss {record.log_loss:.4f}, {trend}"
            self._progress_bar.set_postfix_str(status, refresh=False)

    def _must_stop_for_deadline(self) -> bool:
        """Return whether another step would leave too little time to finalize the run."""
        remaining_seconds = self.deadline.remaining_seconds
        if remaining_seconds == math.inf:
            return False
        # A refit is worth half the time only if the latest rows, or whole groups, are held out.
        refit_seconds = 0.0
        if not self.data.split.is_random:
            refit_seconds = REFIT_TIME_RATIO * self.step * self.seconds_per_step
        return remaining_seconds < self.seconds_per_step + self.finalization_seconds + refit_seconds

    def _measure_checkpoint(self, weights: Weights | None, seconds: float) -> dict[str, Any]:
        """Return the CheckpointRecord fields for `weights`, after `seconds` of training."""
        if weights is None:
            return {"finite": False}
        metrics = self._evaluate_and_save(weights) if self._is_eval_due else {}
        if metrics is None:
            return {"finite": False}
        row_count = len(self._step_losses) * self.hyperparameters.batch_size
        return metrics | {
            "train_loss": np.mean(self._step_losses),
            "train_curve": self._compute_loss_curve(),
            "rows_per_second": row_count / seconds,
        }

    def _evaluate_and_save(self, weights: Weights) -> dict[str, Any] | None:
        """Save the calibrated model and return its metrics; None if its output is not finite."""
        start_time = time.perf_counter()
        network = Network(self.data.schema, self.scaling, self.hyperparameters, weights)
        evaluation = scoring.evaluate_and_calibrate(
            network, self.data, self.hyperparameters.tune_threshold
        )
        self._evaluation_seconds = time.perf_counter() - start_time
        if evaluation is None:
            return None
        metrics, model = evaluation
        member_weights = list(map(self.restore_absent_classes, model.member_weights))
        self.run.save_model(self.step, model._replace(member_weights=member_weights))
        return metrics

    def _compute_loss_curve(self) -> list[tuple[int, float]]:
        """Return (last step, mean loss) of consecutive windows since the last checkpoint."""
        losses = self._step_losses
        window_size = max(len(losses) // CURVE_POINTS_PER_CHECKPOINT, 1)
        checkpoint_step = self.step - len(losses)
        curve = []
        for offset in range(0, len(losses), window_size):
            window = losses[offset : offset + window_size]
            curve.append((checkpoint_step + offset + len(window), float(f"{np.mean(window):.5g}")))
        return curve
