"""The record that a run's history stores for each checkpoint. Field names are stored keys."""

from pydantic import BaseModel


class LossCollapse(BaseModel):
    """A window of training steps in which the loss and the label entropy are both near zero."""

    step: int  # the last step of the window
    steps: int  # the length of the window
    loss: float  # the mean training loss
    batch_entropy: float  # the mean label entropy of the batches
    expected_entropy: float  # the mean label entropy of well-shuffled batches


class CheckpointRecord(BaseModel):
    """The training statistics and validation metrics of one checkpoint."""

    step: int
    finite: bool = True  # whether the loss and all weights are finite
    train_loss: float | None = None  # the mean since the previous checkpoint
    train_curve: list[tuple[int, float]] = []  # (step, loss) pairs
    rows_per_second: float | None = None
    seconds: float = 0.0  # the training time since the previous checkpoint
    collapse: LossCollapse | None = None
    out_of_time: bool = False  # whether the time limit stopped training at this step

    # Measured on the validation set, with the averaged and calibrated weights:
    log_loss: float | None = None
    uncalibrated_log_loss: float | None = None
    accuracy: float | None = None
    auc: float | None = None
    dead_units: float | None = None  # the largest fraction of constant units in any layer
    prediction_spread: float | None = None  # the largest standard deviation of any class's logit
    threshold: float | None = None

    # The calibration, which is `logits * scale + shift`:
    scale: float = 1.0
    shift: list[float] = []


def select_best_checkpoint(records: list[CheckpointRecord]) -> CheckpointRecord | None:
    """Return the record with the lowest validation log loss, or None if none was evaluated."""
    evaluated_records = [record for record in records if record.log_loss is not None]
    return min(evaluated_records, key=lambda record: record.log_loss or 0.0, default=None)
