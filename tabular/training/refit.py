"""Train the ensemble's members on all rows, for as many epochs as the best checkpoint took."""

import gc
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tabular.data.split.assignment import SplitAssignment
from tabular.data.values.encode import Batch
from tabular.history import CheckpointRecord
from tabular.metrics.accumulator import compute_row_log_losses
from tabular.model.embedding import Embedding, Weights
from tabular.model.network import EMBEDDING_PREFIX, Network
from tabular.training.fit import build_initial_weights, make_interrupted_error
from tabular.training.scoring import apply_calibration
from tabular.training.tracker import TrainingTracker
from tabular.util import disk, machine, progress, signals

MIN_STEP_FRACTION = 0.4  # of a full refit; a member with fewer steps does not help
MAX_ENSEMBLE_STEPS = 8_000  # of all refitted members together
GRAPH_BUILD_SECONDS = 3.0
# A member trains on the validation set, so its loss there must not be much above the checkpoint's.
MAX_LOSS_RATIO = 1.1
LOSS_TOLERANCE = 1e-3
SEED_MODULUS = 2**32


class RefitResult(NamedTuple):
    """The final ensemble, and a note on how it relates to the validation metrics."""

    member_weights: list[Weights]
    averaging_weights: list[float]
    metrics_note: str


def _plan_step_fractions(tracker: TrainingTracker, full_step_count: int) -> list[float]:
    """Return each member's training length, as a fraction of `full_step_count`.

    Only the last can be below 1. It shrinks as the data grows, so the gain decreases smoothly.
    """
    is_random_split = tracker.data.split.is_random
    max_members_by_steps = MAX_ENSEMBLE_STEPS / full_step_count
    if not is_random_split:  # it needs one member, regardless of MAX_ENSEMBLE_STEPS
        max_members_by_steps = max(max_members_by_steps, 1)
    available_seconds = (
        tracker.deadline.remaining_seconds - tracker.finalization_seconds - GRAPH_BUILD_SECONDS
    )
    max_members_by_time = max(available_seconds / (full_step_count * tracker.seconds_per_step), 0)
    member_count = min(
        tracker.hyperparameters.refit_count, max_members_by_steps, max_members_by_time
    )

    step_fractions = [1.0] * int(member_count)
    remainder = member_count % 1
    # A partly trained member needs a fully trained one: the checkpoint, if the split is random.
    if remainder >= MIN_STEP_FRACTION and (is_random_split or step_fractions):
        step_fractions.append(remainder)
    return step_fractions


def _train_members(tracker: TrainingTracker, step_counts: list[int]) -> list[Weights]:
    """Train a member on all rows for each of `step_counts`; fewer, if the time limit expires."""
    from tabular.estimator.train import train_without_evaluation
    from tabular.estimator.weights import EnsembleTrainingHook

    gc.collect()  # frees the graphs of the first network
    machine.release_memory()
    run = tracker.run
    data = tracker.data
    finalization_seconds = tracker.finalization_seconds
    all_data = replace(data, assignment=SplitAssignment(), train_row_count=data.rows)
    embedding = Embedding(data.schema, tracker.scaling, tracker.hyperparameters)
    seed = (tracker.hyperparameters.seed + 1) % SEED_MODULUS
    hyperparameters = tracker.hyperparameters.model_copy(
        update={"train_row_count": data.rows, "seed": seed}
    )
    batch_size = hyperparameters.batch_size

    def initialize_member(refit_index: int) -> Weights:
        embedding_weights = embedding.initialize_weights(refit_index + 1)  # 0 is the first network
        weights = {EMBEDDING_PREFIX + name: value for name, value in embedding_weights.items()}
        return weights | build_initial_weights(run, data)

    with (
        tempfile.TemporaryDirectory(disk.PARTIAL_SUFFIX, ".", run.path) as directory,
        signals.defer_signals() as received_signals,
        progress.create_bar("Training on every row", sum(step_counts) * batch_size) as bar,
    ):

        def should_continue() -> bool:
            bar.update(batch_size)
            if received_signals:
                raise make_interrupted_error(run, received_signals[0])
            return tracker.deadline.remaining_seconds > finalization_seconds

        hook = EnsembleTrainingHook(initialize_member, step_counts, should_continue)
        member_weights = train_without_evaluation(
            Path(directory), all_data, tracker.scaling, hyperparameters, hook
        )
    machine.release_memory()
    data.require_unchanged()
    return member_weights


def _compute_log_loss(network: Network, rows: Batch) -> float:
    row_losses = compute_row_log_losses(network.predict_probabilities(rows), rows.labels)
    return np.average(row_losses, weights=rows.weights)


def refit_ensemble(tracker: TrainingTracker, best_record: CheckpointRecord) -> RefitResult | None:
    """Return the final ensemble, or None if there is no time or every member's loss is too high."""
    data = tracker.data
    full_step_count = math.ceil(best_record.step * data.rows / data.train_row_count)
    step_fractions = _plan_step_fractions(tracker, full_step_count)
    if not step_fractions:
        return None
    step_counts = [math.ceil(full_step_count * fraction) for fraction in step_fractions]
    trained_weights = _train_members(tracker, step_counts)

    max_loss = MAX_LOSS_RATIO * (best_record.log_loss or 0) + LOSS_TOLERANCE
    member_weights = []
    averaging_weights = []
    for weights, step_fraction in zip(trained_weights, step_fractions, strict=False):
        weights = apply_calibration(weights, best_record.scale, np.array(best_record.shift))
        member = Network(data.schema, tracker.scaling, tracker.hyperparameters, weights)
        if _compute_log_loss(member, data.validation_sample) <= max_loss:
            # A warm start from a refitted model begins with all gates at 1, whatever its size.
            member_weights.append(tracker.restore_absent_classes(member.fold_gates()))
            averaging_weights.append(step_fraction**2)
    if not member_weights:
        return None

    note = (
        f"These metrics are for the {data.split.validation_description}, scored by the model of "
        f"step {best_record.step:,}, which was not trained on them."
    )
    if not data.split.is_random:
        # The checkpoint lacks the latest rows or whole groups, so it would not help the ensemble.
        note += " The final model was then trained in the same way on every row."
        return RefitResult(member_weights, averaging_weights, note)
    note += (
        f" The final model averages it with {len(member_weights)} more, trained in the same way "
        "on every row."
    )
    checkpoint_weights = tracker.run.load_weights(best_record.step)
    return RefitResult([checkpoint_weights, *member_weights], [1.0, *averaging_weights], note)
