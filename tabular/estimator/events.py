"""Read the event files of any Estimator's model directory."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import tensorflow as tf

from tabular.data.files.logs import TrainingLog
from tabular.estimator import suppress_tensorflow_logs
from tabular.estimator.checkpoints import (
    CHECKPOINT_READ_ERRORS,
    get_checkpoint_prefix,
    open_glob_safe_path,
)

EVENT_FILE_PATTERN = "events.out.tfevents.*"
STEP_RATE_TAG = "global_step/sec"


def read_event_files(model_directory: Path) -> TrainingLog:
    training = _read_scalars(model_directory.glob(EVENT_FILE_PATTERN))
    evaluations = _read_scalars(model_directory.glob(f"eval*/{EVENT_FILE_PATTERN}"))
    checkpoint_step = _find_last_checkpoint_step(model_directory)
    return TrainingLog(
        last_checkpoint_step=checkpoint_step,
        has_non_finite_loss=_has_non_finite_weights(model_directory, checkpoint_step or 0),
        losses=[(step, scalars["loss"]) for step, scalars in training.items() if "loss" in scalars],
        step_rates=[
            scalars[STEP_RATE_TAG] for scalars in training.values() if STEP_RATE_TAG in scalars
        ],
        evaluations=list(evaluations.values()),
    )


def _read_scalars(paths: Iterable[Path]) -> dict[int, dict[str, float]]:
    """Return the scalar summaries in the event files `paths`, by ascending step and by tag."""
    scalars_by_step: dict[int, dict[str, float]] = defaultdict(dict)
    for path in sorted(paths):
        # The last record of a killed run may be truncated.
        with suppress_tensorflow_logs(), suppress(tf.errors.DataLossError):
            for event in tf.compat.v1.train.summary_iterator(str(path)):
                for value in event.summary.value:
                    if value.HasField("simple_value"):
                        scalars_by_step[event.step][value.tag] = value.simple_value
    return dict(sorted(scalars_by_step.items()))


def _find_last_checkpoint_step(model_directory: Path) -> int | None:
    suffixes = [path.stem.rsplit("-", 1)[1] for path in model_directory.glob("model.ckpt-*.index")]
    return max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=None)


def _has_non_finite_weights(model_directory: Path, step: int) -> bool:
    """Return whether the checkpoint of `step` has NaN or infinity; False if it is unreadable."""
    try:
        with open_glob_safe_path(model_directory) as directory:
            reader = tf.compat.v1.train.NewCheckpointReader(get_checkpoint_prefix(directory, step))
            return any(
                dtype.is_floating and not np.isfinite(reader.get_tensor(name)).all()
                for name, dtype in reader.get_variable_to_dtype_map().items()
            )
    except CHECKPOINT_READ_ERRORS:
        return False
