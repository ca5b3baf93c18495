"""Configure TensorFlow sessions, and translate their errors."""

import errno
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import tensorflow as tf

from tabular.errors import InputError, translate_os_errors
from tabular.estimator import suppress_tensorflow_logs
from tabular.estimator.adapter import tf_estimator
from tabular.estimator.checkpoints import open_glob_safe_path
from tabular.estimator.error_recorder import ErrorRecorder
from tabular.util import machine

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
MAX_PEER_ERROR_LENGTH = 200  # characters
_environment_lock = threading.Lock()


class StopTraining(Exception):
    """Exits train_and_evaluate without the evaluation that a normal stop would start."""


def build_session_config() -> tf.compat.v1.ConfigProto:
    thread_count = machine.get_thread_count()
    config = tf.compat.v1.ConfigProto(
        allow_soft_placement=True,
        intra_op_parallelism_threads=max(thread_count - 1, 1),  # the input pipeline needs a core
        inter_op_parallelism_threads=thread_count,
    )
    config.gpu_options.allow_growth = True
    # The meta-optimizer takes half a second for each graph, and makes the steps no faster.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config


def build_run_config(
    model_directory: Path, seed: int, is_distributed: bool = False
) -> tf_estimator.RunConfig:
    """Return a RunConfig, which joins the cluster in TF_CONFIG only if `is_distributed`."""
    settings = {
        "model_dir": str(model_directory),
        "tf_random_seed": seed,
        "session_config": build_session_config(),
        # CheckpointHook saves checkpoints and summaries, at a fraction of the cost.
        "save_checkpoints_secs": None,
        "save_summary_steps": 0,
        "log_step_count_steps": None,
        "checkpoint_save_graph_def": False,
    }
    if is_distributed:
        tf.compat.v1.disable_eager_execution()  # safe, since a trainer has its own process
        strategy = tf.compat.v1.distribute.experimental.MultiWorkerMirroredStrategy()
        return tf_estimator.RunConfig(train_distribute=strategy, **settings)
    with _environment_lock:  # RunConfig always reads TF_CONFIG, and would then open ports
        tf_config = os.environ.pop("TF_CONFIG", None)
        try:
            return tf_estimator.RunConfig(**settings)
        finally:
            if tf_config is not None:
                os.environ["TF_CONFIG"] = tf_config


@contextmanager
def open_model_directory(
    path: Path, error_recorder: ErrorRecorder, is_distributed: bool = False
) -> Iterator[Path]:
    """Yield the estimator's `model_dir` for `path`, and translate TensorFlow's errors.

    An OpError is replaced by the input pipeline's exception in `error_recorder`, if there is one.
    """
    with suppress_tensorflow_logs(), suppress(StopTraining), open_glob_safe_path(path) as directory:
        try:
            yield directory
        except tf.errors.OpError as error:
            if error_recorder.error is not None:
                with translate_os_errors():
                    raise error_recorder.error from error_recorder.error.__cause__
            if input_error := _translate_op_error(error, path, is_distributed):
                raise input_error from None
            raise
        finally:
            _close_summary_writers(directory)


def _translate_op_error(
    error: tf.errors.OpError, path: Path, is_distributed: bool
) -> InputError | None:
    """Return an InputError if the environment caused `error`, or None if it may be a bug."""
    # An OpError has no errno, and its type is ambiguous: ResourceExhaustedError also means out of
    # memory, and EFBIG becomes OutOfRangeError. Only the OS's text identifies a full disk.
    for description in map(os.strerror, DISK_FULL_ERRNOS):
        if description in str(error):
            return InputError(
                f"{path}: {description}.", "Free some space and run the same command to resume."
            )
    if is_distributed:
        first_line = error.message.strip().splitlines()[0][:MAX_PEER_ERROR_LENGTH]
        return InputError(f"A peer was lost, or a port is in use: {first_line}")
    return None


def _close_summary_writers(model_directory: Path) -> None:
    # The cache's public clear() would close the caller's writers too.
    writers = tf.compat.v1.summary.FileWriterCache._cache
    for directory in (model_directory, model_directory / "eval"):
        with suppress(KeyError, tf.errors.OpError):
            writers.pop(str(directory)).close()
