"""The evaluation schedule and early stopping. Both count steps, never seconds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from tabular.history import CheckpointRecord
from tabular.model.hyperparameters import Hyperparameters

# The interval between evaluations grows to the steps so far, divided by this.
EVAL_INTERVAL_DIVISOR = 6
MAX_EVAL_INTERVAL = 2_000  # steps
MIN_RELATIVE_IMPROVEMENT = 0.003  # of the loss, for `is_improving`
# A loss near 0 can halve forever, so an improvement must also exceed two absolute limits.
MIN_IMPROVEMENT_ENTROPY_FRACTION = 0.0005  # of the label entropy, capped at 1
MIN_TOTAL_IMPROVEMENT = 0.1  # summed over the validation rows
# Later intervals cost more, so from this step the required improvement grows in proportion.
IMPROVEMENT_SCALING_START_STEP = 2_000


@dataclass(frozen=True)
class EarlyStopping:
    """Decides from `checkpoint_records` when a run is evaluated and when it stops."""

    hyperparameters: Hyperparameters
    checkpoint_records: list[CheckpointRecord]
    label_entropy: float
    validation_row_count: int
    extension_step: int = 0  # evaluations without improvement are counted from this step

    @property
    def first_eval_step(self) -> int:
        return self.hyperparameters.eval_every or self.hyperparameters.initial_eval_interval

    @property
    def is_improving(self) -> bool:
        """Whether the last loss is the best, and the last two evaluations improved enough.

        Two are used because the last evaluation may closely follow the one before.
        """
        is_last_best = self._count_plateau_evaluations(0) == 0
        return is_last_best and self._count_plateau_evaluations(MIN_RELATIVE_IMPROVEMENT) < 2

    def iter_eval_steps(self, step: int) -> Iterator[int]:
        """Yield the scheduled evaluation steps after `step`, endlessly, capped at `max_steps`."""
        eval_step = 0
        while True:
            eval_step += self._compute_eval_interval(eval_step)
            if eval_step > step:
                yield self._clip_to_max_steps(eval_step)

    def compute_stop_step(self, step: int) -> int | None:
        """Return the step at which the run stops if the loss does not improve after `step`.

        Returns None if there is neither early stopping nor `max_steps`.
        """
        hyperparameters = self.hyperparameters
        if not hyperparameters.patience:
            return hyperparameters.max_steps
        plateau_count = self._count_plateau_evaluations(
            0 if hyperparameters.max_steps else hyperparameters.min_relative_improvement,
            start_step=max(self.extension_step, self.first_eval_step),
        )
        remaining_count = hyperparameters.patience - plateau_count
        if not self._losses_by_step:
            remaining_count += 1  # the first evaluation only sets the loss to improve on
        stop_step = step
        if remaining_count > 0:
            stop_step = next(islice(self.iter_eval_steps(step), remaining_count - 1, None))
        steps_per_epoch = math.ceil(hyperparameters.train_row_count / hyperparameters.batch_size)
        return self._clip_to_max_steps(max(stop_step, steps_per_epoch))

    def _compute_eval_interval(self, step: int) -> int:
        if self.hyperparameters.eval_every:
            return self.hyperparameters.eval_every
        interval = max(self.hyperparameters.initial_eval_interval, step // EVAL_INTERVAL_DIVISOR)
        return min(interval, MAX_EVAL_INTERVAL)

    def _clip_to_max_steps(self, step: int) -> int:
        return min(step, self.hyperparameters.max_steps or step)

    @cached_property
    def _losses_by_step(self) -> list[tuple[int, float]]:
        """(step, validation loss) of each evaluation."""
        return [
            (record.step, record.log_loss)
            for record in self.checkpoint_records
            if record.log_loss is not None
        ]

    def _count_plateau_evaluations(self, relative_tolerance: float, start_step: int = 0) -> int:
        """Count the latest evaluations after `start_step` that together improved too little.

        `relative_tolerance` is a fraction of the best loss. If it is 0, any improvement is enough.
        """
        if not self._losses_by_step:
            return 0
        steps, losses = zip(*self._losses_by_step, strict=True)
        plateau_loss = min(losses)
        if relative_tolerance:
            tolerance = max(
                relative_tolerance * min(losses),
                MIN_IMPROVEMENT_ENTROPY_FRACTION * min(self.label_entropy, 1),
                MIN_TOTAL_IMPROVEMENT / self.validation_row_count,
            )
            plateau_loss += tolerance * max(steps[-1] / IMPROVEMENT_SCALING_START_STEP, 1)
        plateau_step = next(step for step, loss in self._losses_by_step if loss <= plateau_loss)
        return sum(step > max(plateau_step, start_step) for step in steps)
