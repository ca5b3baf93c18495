"""Parse the console log of any tf.estimator run."""

import re
from dataclasses import dataclass, field
from pathlib import Path

FLOAT_PATTERN = r"[-+]?(?:nan|inf|\d+\.?\d*(?:e[-+]?\d+)?)"
KEY_VALUE_PATTERN = re.compile(rf"([\w/]+) = ({FLOAT_PATTERN})", re.IGNORECASE)
STEP_RATE_PATTERN = re.compile(rf"global_step/sec: ({FLOAT_PATTERN})")


@dataclass
class TrainingLog:
    """The values that a run logged. A loss may be a sum or a mean over the batch."""

    losses: list[tuple[int, float]] = field(default_factory=list)  # (step, loss)
    step_rates: list[float] = field(default_factory=list)  # steps per second
    evaluations: list[dict[str, float]] = field(default_factory=list)
    has_non_finite_loss: bool = False
    last_checkpoint_step: int | None = None  # known only for a model directory


def read_training_log(path: Path, encoding: str) -> TrainingLog:
    """Parse the log at `path`, ignoring line prefixes such as `INFO:tensorflow:` or absl's."""
    log = TrainingLog()
    with path.open(encoding=encoding, errors="replace") as lines:
        for line in lines:
            values = {name: float(value) for name, value in KEY_VALUE_PATTERN.findall(line)}
            if "Saving dict for global step" in line:
                _append_unless_repeated(log.evaluations, values)
            elif "loss" in values and "step" in values:
                _append_unless_repeated(log.losses, (int(values["step"]), values["loss"]))
            elif rate_match := STEP_RATE_PATTERN.search(line):
                _append_unless_repeated(log.step_rates, float(rate_match[1]))
            elif "NanLossDuringTrainingError" in line or "Model diverged with loss = NaN" in line:
                log.has_non_finite_loss = True
    return log


def _append_unless_repeated(entries: list, entry: object) -> None:
    """Append `entry` unless it equals the last one: with absl, TensorFlow logs each line twice."""
    if entries[-1:] != [entry]:
        entries.append(entry)
