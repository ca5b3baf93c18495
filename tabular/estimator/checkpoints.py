"""Commit, prune and validate the TensorFlow checkpoints of a run."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tensorflow as tf

from tabular.run.directory import CHECKPOINT_FILE_PATTERNS, Run
from tabular.util import disk

MAX_CHECKPOINTS = 2
GLOB_CHARACTERS = "[*?\\"
# What reading a missing or damaged checkpoint raises.
CHECKPOINT_READ_ERRORS = (tf.errors.OpError, RuntimeError, IndexError, ValueError)


@contextmanager
def open_glob_safe_path(directory: Path) -> Iterator[Path]:
    """Yield `directory`, or a temporary symlink to it if its path has glob characters.

    TensorFlow treats a checkpoint's path as a glob pattern, and cannot find one in `runs[1]`.
    """
    if set(str(directory)).isdisjoint(GLOB_CHARACTERS):
        yield directory
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        link = Path(temporary_directory, "run")
        link.symlink_to(directory)
        yield link


def get_checkpoint_prefix(directory: Path, step: int) -> str:
    return str(directory / f"model.ckpt-{step}")


def commit_checkpoint(run: Run, step: int) -> None:
    """Make the checkpoint of `step` durable, and mark it as the one that TensorFlow loads."""
    for path in _list_checkpoint_files(run, step):
        disk.fsync_path(path)
    disk.write_text(run.path / "checkpoint", f'model_checkpoint_path: "model.ckpt-{step}"\n')


def prune_checkpoints(run: Run, kept_steps: list[int]) -> None:
    kept_paths = {path for step in kept_steps for path in _list_checkpoint_files(run, step)}
    for path in set(run.path.glob("model.ckpt-*")) - kept_paths:
        disk.remove_path(path)


def roll_back_to_valid_checkpoint(run: Run) -> int:
    """Make the newest valid checkpoint in the history current. Return its step, or 0 if none."""
    steps = [record.step for record in run.read_checkpoint_records()]
    while steps and not _is_checkpoint_valid(run, steps[-1]):
        steps.pop()
    run.append_event("start", step=steps[-1] if steps else 0)
    if not steps:
        run.remove_files(*CHECKPOINT_FILE_PATTERNS)
        return 0
    commit_checkpoint(run, steps[-1])
    prune_checkpoints(run, steps[-MAX_CHECKPOINTS:])
    return steps[-1]


def _list_checkpoint_files(run: Run, step: int) -> list[Path]:
    return list(run.path.glob(f"model.ckpt-{step}.*"))


def _is_checkpoint_valid(run: Run, step: int) -> bool:
    """Read every tensor of the checkpoint, which verifies their checksums."""
    try:
        with open_glob_safe_path(run.path) as directory:
            reader = tf.compat.v1.train.NewCheckpointReader(get_checkpoint_prefix(directory, step))
            tensors = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    except CHECKPOINT_READ_ERRORS:
        return False
    return bool(tensors.get("global_step") == step)
