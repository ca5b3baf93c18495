"""Input functions and feature columns for a user's own Estimator. See docs/estimator.md."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from tabular.api.decorators import wrap_api_call
from tabular.api.keywords import ReadKeywords, ScanKeywords
from tabular.commands.check import run_data_checks
from tabular.config import ReadOptions, ScanOptions
from tabular.data.files import reader
from tabular.data.store.training_data import TrainingData
from tabular.data.values.decode import ReadPlan
from tabular.data.values.encode import Batch, Encoder
from tabular.data.values.stream import encode_with_known_labels, map_blocks_with_progress
from tabular.errors import InputError
from tabular.model.embedding import Embedding
from tabular.model.hyperparameters import build_default_hyperparameters
from tabular.model.scaling import fit_scaling
from tabular.schema import Schema
from tabular.training.prepare import build_training_data
from tabular.training.scanning import Scanner, open_data
from tabular.util import optional

# Piecewise-linear encodings, exact-value embeddings and integer-code embeddings overfit without
# the priors that only our optimizer applies.
CUSTOM_ESTIMATOR_HYPERPARAMETERS = {
    "bin_count": 0,
    "integer_code_buckets": {},
    "category_scales": (),
    "column_dropout": 0.0,
}


@wrap_api_call
def scan(data: reader.DataInput, label: str, **options: Unpack[ScanKeywords]) -> TrainingData:
    """Read and check training data, and return the table that `input_fn` reads.

    Raises CheckFailed if a data check fails, for example if the rows cannot be shuffled enough.
    """
    scan_options = ScanOptions.parse({"label": label, **options})
    if not scan_options.has_validation_split:  # then dependent rows cannot bias any metric
        scan_options = scan_options.model_copy(update={"split": "random"})
    sources = open_data(data, scan_options)
    # The system's temporary directory is often in memory, so use the working directory.
    scratch_directory = Path(tempfile.mkdtemp(prefix=".tabular-", dir=".")).absolute()
    try:
        scan_result = Scanner(sources, scan_options).scan_data(scratch_directory)
        if not scan_options.force:
            run_data_checks(scan_result, scan_options).raise_if_failed()
        table = build_training_data(scan_result, scan_options, scratch_directory)
    except BaseException:
        shutil.rmtree(scratch_directory)
        raise
    weakref.finalize(table, shutil.rmtree, scratch_directory, ignore_errors=True)
    if optional.has_tensorflow():  # the caller's next statement is likely to use tf.estimator
        from tabular.estimator.adapter import install_globally

        install_globally()
    return table


@wrap_api_call
def input_fn(
    table: TrainingData,
    mode: str,
    batch_size: int = 256,
    data: reader.DataInput | None = None,
    *,
    seed: int = 0,
    worker: int = 0,
    workers: int = 1,
    skip_batches: int | None = None,
    columns: Mapping[str, Any] | None = None,
    **options: Unpack[ReadKeywords],
) -> Any:
    """Return a tf.data.Dataset of `table` for `mode`, one of tf.estimator.ModeKeys.

    To evaluate or predict on other rows, pass them as `data`; they are read with the table's
    schema. Training reads shard `worker` of `workers`, shuffled with `seed`, and skips
    `skip_batches` batches (default: the global step).

    Features are available by column name. Those in `columns`, a mapping from name to dtype, are
    also listed by `features.keys()`.
    """
    from tabular.estimator import input_fn as pipeline
    from tabular.estimator.named_features import make_feature_mapper

    if not isinstance(table, TrainingData):
        raise InputError("input_fn reads a table.", "Call tabular.scan(data, label) first.")
    read_options = ReadOptions.parse(options)
    if mode not in (pipeline.TRAIN, pipeline.EVAL, pipeline.PREDICT):
        raise InputError(f"The mode must be one of tf.estimator.ModeKeys, not {mode!r}.")
    add_names = make_feature_mapper(table, columns or {})
    if data is None:
        dataset = pipeline.input_fn(table, mode, batch_size, seed, worker, workers, skip_batches)
    elif mode == pipeline.TRAIN:
        raise InputError("To train on other data, call tabular.scan on it.")
    else:
        batches = _read_new_data(data, table.schema, read_options, has_labels=mode == pipeline.EVAL)
        dataset = pipeline.pop_label(batches.rebatch(batch_size), mode)
    return dataset.map(add_names)


def _read_new_data(
    data: reader.DataInput, schema: Schema, options: ReadOptions, has_labels: bool
) -> Any:
    """Return a tf.data.Dataset of the batches of `data`, encoded with `schema`."""
    from tabular.estimator.input_fn import make_dataset

    plan = ReadPlan(
        schema,
        options,
        has_labels,
        optional_columns=[schema.weight or ""],
        keep_empty_rows=not has_labels,
    )
    sources = reader.open_sources_for_schema(schema, data, options)
    encoder = Encoder(schema, na=options.na)

    def iter_batches() -> Iterator[Batch]:
        return map_blocks_with_progress(
            "Reading", sources, plan, lambda block: encode_with_known_labels(block, encoder, plan)
        )

    # Most errors occur in the first block. Raised here, they are not wrapped by TensorFlow.
    next(iter_batches(), None)
    return make_dataset(iter_batches, schema)


def feature_columns(table: TrainingData) -> list[Any]:
    """Return feature columns that scale and embed the features that `input_fn` yields.

    They work with any canned DNN estimator, and with DenseFeatures.
    """
    from tabular.estimator.feature_column import TableColumn
    from tabular.estimator.named_features import get_packed_key

    defaults = build_default_hyperparameters(table)
    hyperparameters = defaults.model_copy(update=CUSTOM_ESTIMATOR_HYPERPARAMETERS)
    embedding = Embedding(table.schema, fit_scaling(table, hyperparameters), hyperparameters)
    get_key = partial(get_packed_key, table.schema)
    return [TableColumn(embedding, randomize_zero_weights=True, get_key=get_key)]
