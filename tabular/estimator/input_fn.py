"""The tf.data input pipelines.

They yield `(features, label)`, or the features alone for prediction. The features are "numeric",
"codes" and "weight", and also "words" if the table has free text.

Each `error_recorder` parameter receives the first exception of the pipeline's Python callbacks.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from tabular.data.split.assignment import TRAIN_ROLE
from tabular.data.store import shuffle
from tabular.data.store.text_files import TextFiles
from tabular.data.store.training_data import TrainingData
from tabular.data.values.encode import Batch
from tabular.errors import InputError
from tabular.estimator import disable_autograph
from tabular.estimator.error_recorder import ErrorRecorder
from tabular.schema import Schema
from tabular.util import machine, progress
from tabular.validation.order import MAX_INTERLEAVED_FILES

# The values of tf.estimator.ModeKeys.
TRAIN = "train"
EVAL = "eval"
PREDICT = "infer"

PREFETCH_BATCH_COUNT = 3
READ_BUFFER_BYTES = 1 << 17  # for each open text file
# Text that cannot be sharded by file is sharded in chunks of consecutive lines.
MIN_CHUNKS_PER_WORKER = 64
MAX_LINES_PER_CHUNK = 61


@disable_autograph
def input_fn(
    data: TrainingData,
    mode: str,
    batch_size: int = 256,
    seed: int = 0,
    worker_index: int = 0,
    worker_count: int = 1,
    skip_batches: int | None = None,
    error_recorder: ErrorRecorder | None = None,
) -> tf.data.Dataset:
    """Return the dataset of `data` for `mode`.

    TRAIN shuffles this worker's shard of the training rows, repeats it forever, and skips the
    first `skip_batches` batches (default: the global step). EVAL reads the validation rows (all
    rows, if there are none) and PREDICT reads every row; both once, in order.
    """
    store = data.store
    error_recorder = error_recorder or ErrorRecorder()
    skip_count = _read_global_step() if skip_batches is None else skip_batches
    make_batches = partial(make_dataset, schema=data.schema, error_recorder=error_recorder)

    if mode == EVAL and data.validation_row_count:
        batches = make_batches(partial(_iter_validation_batches, data, batch_size))
        batches = batches.rebatch(batch_size)
    elif isinstance(store, TextFiles):
        pipeline = _TextPipeline(data, store, mode, error_recorder)
        if mode == TRAIN:
            blocks = pipeline.read_shuffled_shard(seed, worker_index, worker_count)
            batches = blocks.rebatch(batch_size, drop_remainder=True).skip(skip_count)
        else:
            batches = pipeline.read_in_order().rebatch(batch_size)
    elif mode == TRAIN:

        def iter_shuffled_batches(skipped_batch_count: int) -> Iterator[Batch]:
            windows = shuffle.iter_windows(store, data.assignment, seed, worker_index, worker_count)
            windows = shuffle.skip_rows(int(skipped_batch_count) * batch_size, windows)
            return map(data.encode_rows, shuffle.iter_batches(store, batch_size, windows))

        batches = make_batches(iter_shuffled_batches, args=(skip_count,), batch_size=batch_size)
    else:
        batches = make_batches(data.iter_batches).rebatch(batch_size)
    return pop_label(batches, mode, data.class_weights if mode == TRAIN else None)


def validation_sample_input_fn(
    data: TrainingData, max_batch_size: int, error_recorder: ErrorRecorder | None = None
) -> tf.data.Dataset:
    """Return the in-memory validation sample in equal batches, padded with rows of weight 0.

    A static batch size halves the time that the estimator takes to build its metrics.
    """
    sample = data.validation_sample
    batch_count = math.ceil(sample.row_count / max_batch_size)
    batch_size = math.ceil(sample.row_count / batch_count)

    def iter_padded_batches() -> Iterator[Batch]:
        for indices in np.arange(batch_count * batch_size).reshape(batch_count, batch_size):
            batch = sample.take(indices % sample.row_count)
            yield batch._replace(weights=np.where(indices < sample.row_count, batch.weights, 0))

    batches = make_dataset(
        iter_padded_batches, data.schema, batch_size=batch_size, error_recorder=error_recorder
    )
    return pop_label(batches, EVAL)


def make_dataset(
    iter_batches: Callable[..., Iterator[Batch]],
    schema: Schema,
    *,
    args: tuple[Any, ...] = (),
    batch_size: int | None = None,
    error_recorder: ErrorRecorder | None = None,
) -> tf.data.Dataset:
    """Return a dataset of the non-empty batches of `iter_batches(*args)`, as tuples of tensors.

    `args` may hold tensors, which are evaluated first. `batch_size` is None if it varies.
    """
    recorder = error_recorder or ErrorRecorder()

    def generate_arrays(*arg_values: Any) -> Iterator[tuple[np.ndarray, ...]]:
        with recorder.record_errors():
            for batch in progress.iterate_quietly(iter_batches(*arg_values)):
                if batch.row_count:
                    yield tuple(batch)

    return tf.data.Dataset.from_generator(
        generate_arrays, args=args, output_signature=_build_batch_specs(schema, batch_size)
    )


def pop_label(
    batches: tf.data.Dataset, mode: str, class_weights: np.ndarray | None = None
) -> tf.data.Dataset:
    """Convert Batch tuples to the Estimator's input for `mode`, and prefetch them.

    `class_weights`, of shape [class_count], multiplies the row weights.
    """

    def to_estimator_input(*tensors: tf.Tensor) -> Any:
        numeric, codes, words, label, weight = tensors
        if class_weights is not None:
            weight *= tf.gather(class_weights.astype(np.float32), label)
        features = {"numeric": numeric, "codes": codes, "weight": weight}
        if words.shape[1]:
            features["words"] = words
        return features if mode == PREDICT else (features, label)

    options = tf.data.Options()
    # In a shared thread pool, parsing a block would delay the training step.
    options.threading.private_threadpool_size = machine.get_thread_count()
    options.autotune.enabled = False  # it would grow buffers to half the machine's memory
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return batches.map(to_estimator_input).prefetch(PREFETCH_BATCH_COUNT).with_options(options)


def _read_global_step() -> tf.Tensor | int:
    """Return the step as of the restored checkpoint, so each `train` call continues in the data."""
    step = None if tf.executing_eagerly() else tf.compat.v1.train.get_global_step()
    return 0 if step is None else step.read_value()


def _iter_validation_batches(data: TrainingData, batch_size: int) -> Iterator[Batch]:
    for rows in data.iter_validation_batches():
        for batch in rows.split(batch_size):
            # Copy, since TensorFlow may modify the arrays that it receives in place.
            yield Batch(*map(np.array, batch))


def _build_batch_specs(schema: Schema, batch_size: int | None = None) -> tuple[tf.TensorSpec, ...]:
    """Return a TensorSpec for each field of Batch."""
    return (
        tf.TensorSpec([batch_size, len(schema.numeric_slots)], tf.float32),
        tf.TensorSpec([batch_size, len(schema.select_columns("categorical"))], tf.int32),
        tf.TensorSpec([batch_size, len(schema.word_slots)], tf.int32),
        tf.TensorSpec([batch_size], tf.int32),
        tf.TensorSpec([batch_size], tf.float32),
    )


class _TextPipeline:
    """Reads `text_files` with TextLineDataset, and yields parsed blocks as Batch tuples."""

    def __init__(
        self, data: TrainingData, text_files: TextFiles, mode: str, error_recorder: ErrorRecorder
    ) -> None:
        self.data = data
        self.text_files = text_files
        self.mode = mode
        self.error_recorder = error_recorder

    def read_in_order(self) -> tf.data.Dataset:
        return self._parse_lines(self._list_files().flat_map(self._read_lines))

    def read_shuffled_shard(
        self, seed: int, worker_index: int, worker_count: int
    ) -> tf.data.Dataset:
        buffer_size = min(self.text_files.shuffle_buffer, self.data.rows)
        lines = self._read_shard_lines(worker_index, worker_count)
        return self._parse_lines(lines.shuffle(buffer_size, seed).repeat())

    def _list_files(self) -> tf.data.Dataset:
        sources = self.text_files.sources
        row_counts = self.text_files.row_counts
        return tf.data.Dataset.from_tensor_slices(
            {
                "path": [source.file.absolute_path for source in sources],
                "source_index": np.arange(len(sources)),
                "compression": self.text_files.compression_types,
                "header_lines": np.array([source.dialect.lines_before_data for source in sources]),
                "row_count": np.array(row_counts),
                "first_row": np.cumsum([0, *row_counts[:-1]]),
            }
        )

    def _read_lines(self, file: dict[str, tf.Tensor]) -> tf.data.Dataset:
        """Return (row index in the data, line) pairs. The index determines the row's role."""
        # An emptied file would make an endless, empty epoch.
        check = tf.numpy_function(self._require_unchanged, [file["source_index"]], [])
        with tf.control_dependencies([check]):
            path = tf.identity(file["path"])
        lines = tf.data.TextLineDataset(path, file["compression"], buffer_size=READ_BUFFER_BYTES)
        return lines.skip(file["header_lines"]).take(file["row_count"]).enumerate(file["first_row"])

    def _read_shard_lines(self, worker_index: int, worker_count: int) -> tf.data.Dataset:
        files = self._list_files()
        # No more slots than files, since interleave visits the empty slots for every line.
        cycle_length = min(len(self.text_files.sources), MAX_INTERLEAVED_FILES)
        if self.data.has_balanced_file_shards(worker_count):
            files = files.shard(worker_count, worker_index)
            return files.interleave(self._read_lines, cycle_length)
        # Shard in chunks, since every second line could be every row of one class.
        chunk_size = self.data.rows // (MIN_CHUNKS_PER_WORKER * worker_count)
        chunk_size = min(max(chunk_size, 1), MAX_LINES_PER_CHUNK)
        chunks = files.interleave(self._read_lines, cycle_length).batch(chunk_size)
        return chunks.shard(worker_count, worker_index).unbatch()

    def _parse_lines(self, lines: tf.data.Dataset) -> tf.data.Dataset:
        """Parse thousands of lines at a time, which is 50 times as fast as one at a time."""
        return lines.batch(self.text_files.lines_per_block).map(
            self._parse_block, num_parallel_calls=machine.get_thread_count(), deterministic=True
        )

    def _parse_block(self, row_indices: tf.Tensor, lines: tf.Tensor) -> tuple[tf.Tensor, ...]:
        specs = _build_batch_specs(self.data.schema)
        block = tf.strings.reduce_join(lines, separator="\n")
        dtypes = [spec.dtype for spec in specs]
        tensors = tf.numpy_function(self._encode_block, [row_indices, block], dtypes)
        return tuple(
            tf.ensure_shape(tensor, spec.shape) for tensor, spec in zip(tensors, specs, strict=True)
        )

    # TensorFlow calls the next two methods while the graph runs.

    def _require_unchanged(self, source_index: int) -> None:
        with self.error_recorder.record_errors():
            self.text_files.sources[source_index].require_unchanged()

    def _encode_block(self, row_indices: np.ndarray, block: bytes) -> list[np.ndarray]:
        with self.error_recorder.record_errors():
            try:
                batch = self.data.encode_rows(self.text_files.parse_lines(block, len(row_indices)))
            except InputError:
                self.text_files.require_unchanged()  # the scan parsed these lines without error
                raise
            if self.mode == TRAIN:
                batch = batch.take(self.data.assignment.read_roles(row_indices) == TRAIN_ROLE)
            return [np.ascontiguousarray(array) for array in batch]
