"""Hyperparameters, whose defaults vary smoothly with the data's shape. See docs/model.md."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel

from tabular.config import OptimizerName, ThresholdMetric, TrainOptions
from tabular.data.store.training_data import TrainingData
from tabular.model import screening
from tabular.schema import Schema

# Each table gives defaults at the sizes in its grid, which are interpolated in log(size). A row
# of integers gives an integer; one float in the row makes the result a float.
ROW_COUNT_GRID = (1e3, 1e4, 1e5, 1e6, 1e7)
DEFAULTS_BY_ROW_COUNT = {
    "batch_size": (192, 320, 768, 2_048, 4_096),
    "multiplications_per_row": (30_000, 55_000, 100_000, 30_000, 30_000),  # in the hidden layers
    "numeric_width": (6, 6, 6, 6, 4),
    "bin_count": (24, 32, 32, 16, 16),
    "frequency_count": (6, 6, 6, 0, 0),
    "learning_rate": (0.006, 0.009, 0.015, 0.018, 0.015),
    "muon_rate_multiplier": (0.05, 0.08, 0.1, 0.12, 0.12),
    "embedding_rate_multiplier": (1, 1, 0.45, 0.2, 0.2),
    "value_init_stddev": (0, 0, 0.4, 0.8, 0.8),
    "dropout": (0.15, 0.15, 0.05, 0, 0),
    "label_smoothing": (0.02, 0.02, 0.005, 0, 0),
    "averaging_fraction": (0.5, 0.35, 0.2, 0.15, 0.15),
    "refit_count": (4, 2, 2, 0.0, 0),
    "patience": (4, 4, 4, 2, 2),
}
CELL_COUNT_GRID = (1e6, 1e7, 1e8, 1e9)
DEFAULTS_BY_CELL_COUNT = {  # the more a step costs, the more it must improve the loss
    "min_relative_improvement": (0.001, 0.002, 0.005, 0.03),
    "max_embedded_count": (96, 64, 48, 20),
    "muon_boost": (1.0, 1, 1, 2),  # the largest tables are trained for only one epoch
}
ROWS_PER_COLUMN_GRID = (30, 100, 300, 1_000, 3_000)
DEFAULTS_BY_ROWS_PER_COLUMN = {
    "column_dropout": (0.3, 0.25, 0.02, 0, 0),
}
NUMERIC_COUNT_GRID = (12, 32, 128, 512)
DEFAULTS_BY_NUMERIC_COUNT = {
    "gate_l1": (0, 0.02, 0.05, 0.1),
}

HIDDEN_UNITS_RANGE = (64, 256)
MIN_HIDDEN_UNITS = 32  # when MAX_FIRST_LAYER_WEIGHTS overrides that range
HIDDEN_UNITS_MULTIPLE = 8
OUTPUT_COUNT_RANGE = (1, 9)  # over which more classes get more hidden units
CATEGORY_WIDTH_RANGE = (1, 8)
MIN_BATCH_SIZE = 32
MIN_BATCHES_PER_EPOCH = 4
INITIAL_EVALUATIONS_PER_EPOCH = 8
INITIAL_EVAL_INTERVAL_RANGE = (25, 150)

# These bound the memory of a training step.
MAX_BATCH_VALUES = 2_000_000
MAX_TOTAL_CATEGORY_WIDTH = 2_048
MAX_FIRST_LAYER_WEIGHTS = 700_000
VALUES_PER_CATEGORY = 2
VALUES_PER_WORD = 32
WIDE_TABLE_INPUT_WIDTH = 800  # above it, the raw columns take much of the memory

DEFAULT_EARLY_STOPPING_EVALUATIONS = 7  # when max_steps is set
DEFAULT_LEARNING_RATES = {"adagrad": 0.1, "proximal_adagrad": 0.1, "ftrl": 0.1, "sgd": 0.1}
# A warm start inherits these.
ARCHITECTURE_FIELDS = {
    "hidden_units",
    "embedded_indices",
    "integer_code_buckets",
    "category_scales",
    "numeric_width",
    "category_width",
    "word_width",
    "bin_count",
    "frequency_count",
    "gate_l1",
}


class Hyperparameters(BaseModel, frozen=True):
    """The architecture of one network, and how it is trained."""

    hidden_units: tuple[int, ...]
    # The numeric inputs that are embedded. The others pass through as one scaled value each.
    embedded_indices: tuple[int, ...]
    # The bucket count of each numeric input that is also embedded as a categorical feature.
    integer_code_buckets: dict[int, int] = {}
    # A multiplier for the embedding of each categorical feature, then each integer-coded one.
    category_scales: tuple[float, ...] = ()
    numeric_width: int  # the embedding dimension of a numeric input
    category_width: int
    word_width: int = 16
    bin_count: int  # of the piecewise-linear encoding
    frequency_count: int  # of the periodic embedding
    gate_l1: float  # the L1 penalty on the gates of numeric inputs; 0 disables the gates
    batch_size: int
    learning_rate: float
    muon_rate_multiplier: float = 0.1  # of learning_rate; a typical Adam update is 0.2 of it
    # Numeric embeddings that start distinct and change slowly stay distinct, so that a rare
    # pattern can use them later. The next two fields control that.
    embedding_rate_multiplier: float = 1.0  # of learning_rate, for numeric embeddings
    value_init_stddev: float = 0.0  # of the exact-value embeddings of a low-cardinality input
    dropout: float
    column_dropout: float
    prior_strength: float = 1.0
    label_smoothing: float = 0.0  # toward the class prior
    averaging_fraction: float  # the fraction of the steps so far over which weights are averaged
    optimizer: OptimizerName = "muon"
    l1: float = 0.0
    l2: float = 0.0
    max_steps: int | None = None
    initial_eval_interval: int  # in steps; later intervals grow
    eval_every: int | None = None  # a fixed interval that replaces the growing ones
    patience: int  # the number of evaluations without improvement before early stopping
    min_relative_improvement: float = 0.0  # the fraction of the loss that they must remove
    refit_count: float = 0.0  # ensemble members trained at the end, on the validation set too
    train_row_count: int
    seed: int = 0
    freeze: bool = False
    tune_threshold: ThresholdMetric | None = None


def _interpolate_defaults(
    table: Mapping[str, Sequence[float]], grid: Sequence[float], size: float
) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for name, row in table.items():
        value = float(np.interp(np.log(max(size, 1)), np.log(grid), row))
        is_integer = all(isinstance(entry, int) for entry in row)
        defaults[name] = round(value) if is_integer else round(value, 4)
    return defaults


def _choose_hidden_units(input_count: int, class_count: int, multiplications_per_row: int) -> int:
    """Return the width of both hidden layers, given the first layer's `input_count`."""
    budget = multiplications_per_row * np.clip(class_count - 1, *OUTPUT_COUNT_RANGE) ** 0.5
    # Solves input_count * units + units**2 == budget.
    units = (input_count**2 / 4 + budget) ** 0.5 - input_count / 2
    units = np.clip(units, *HIDDEN_UNITS_RANGE)
    max_units = max(MAX_FIRST_LAYER_WEIGHTS / max(input_count, 1), MIN_HIDDEN_UNITS)
    return int(min(units, max_units)) // HIDDEN_UNITS_MULTIPLE * HIDDEN_UNITS_MULTIPLE


def _compute_max_batch_size(schema: Schema, row_count: int, encoded_value_count: int) -> int:
    """Return the largest batch size that memory and `row_count` allow.

    `encoded_value_count` is the number of first-layer inputs and bins for one row.
    """
    values_per_row: float = (
        encoded_value_count
        + VALUES_PER_CATEGORY * len(schema.select_columns("categorical"))
        + VALUES_PER_WORD * len(schema.word_slots)
    )
    values_per_row *= max(schema.input_width / WIDE_TABLE_INPUT_WIDTH, 1)
    memory_limit = max(int(MAX_BATCH_VALUES / max(values_per_row, 1)), MIN_BATCH_SIZE)
    return min(memory_limit, max(row_count // MIN_BATCHES_PER_EPOCH, 1))


def compute_size_defaults(schema: Schema, row_count: int) -> dict[str, Any]:
    """Return the defaults that depend only on `schema` and the training set's `row_count`."""
    numeric_count = len(schema.numeric_slots)
    categorical_count = len(schema.select_columns("categorical"))
    class_count = len(schema.classes)
    cell_count = row_count * schema.input_width
    rows_per_column = row_count / max(len(schema.features), 1)
    defaults = (
        _interpolate_defaults(DEFAULTS_BY_ROW_COUNT, ROW_COUNT_GRID, row_count)
        | _interpolate_defaults(DEFAULTS_BY_NUMERIC_COUNT, NUMERIC_COUNT_GRID, numeric_count)
        | _interpolate_defaults(DEFAULTS_BY_CELL_COUNT, CELL_COUNT_GRID, cell_count)
        | _interpolate_defaults(DEFAULTS_BY_ROWS_PER_COLUMN, ROWS_PER_COLUMN_GRID, rows_per_column)
    )
    defaults["muon_rate_multiplier"] *= defaults.pop("muon_boost")
    # With many classes, most pairs are never confused, so less smoothing is needed.
    defaults["label_smoothing"] /= max(class_count - 1, 1)
    category_width = MAX_TOTAL_CATEGORY_WIDTH // max(categorical_count, 1)
    defaults["category_width"] = int(np.clip(category_width, *CATEGORY_WIDTH_RANGE))

    embedded_count = min(numeric_count, defaults["max_embedded_count"])
    input_count = (
        numeric_count
        + embedded_count * (defaults["numeric_width"] - 1)
        + categorical_count * defaults["category_width"]
    )
    units = _choose_hidden_units(input_count, class_count, defaults["multiplications_per_row"])
    defaults["hidden_units"] = (units, units)

    encoded_value_count = input_count + embedded_count * defaults["bin_count"]
    max_batch_size = _compute_max_batch_size(schema, row_count, encoded_value_count)
    defaults["batch_size"] = min(defaults["batch_size"], max_batch_size)
    eval_interval = row_count / defaults["batch_size"] / INITIAL_EVALUATIONS_PER_EPOCH
    defaults["initial_eval_interval"] = int(np.clip(eval_interval, *INITIAL_EVAL_INTERVAL_RANGE))
    return defaults


def build_default_hyperparameters(data: TrainingData) -> Hyperparameters:
    """Combine the size defaults with the feature encodings that screening chooses."""
    sample = data.sample
    row_count = data.train_row_count
    defaults = compute_size_defaults(data.schema, row_count)
    integer_code_buckets = screening.detect_integer_coded_features(
        sample, len(data.schema.select_columns("numeric")), row_count
    )
    category_columns = [*sample.codes.T, *sample.numeric[:, list(integer_code_buckets)].T]
    return Hyperparameters(
        embedded_indices=screening.select_nonlinear_features(
            sample, defaults["max_embedded_count"]
        ),
        integer_code_buckets=integer_code_buckets,
        category_scales=screening.compute_category_scales(
            category_columns, sample.labels, row_count
        ),
        train_row_count=row_count,
        **defaults,
    )


def resolve_max_steps(options: TrainOptions, row_count: int, batch_size: int) -> int | None:
    if options.epochs:
        return math.ceil(options.epochs * row_count / batch_size)
    return options.max_steps


def resolve_early_stopping_evaluations(
    requested_count: int, max_steps: int | None, options: TrainOptions
) -> int:
    """Return `requested_count`, unless it is 0 (no early stopping) and no limit ends the run."""
    if requested_count or max_steps or options.time_limit:
        return requested_count
    return DEFAULT_EARLY_STOPPING_EVALUATIONS


def _resolve_refit_count(
    data: TrainingData, default_count: float, max_steps: int | None, is_warm_start: bool
) -> float:
    if data.evaluation_data:
        return 0
    refit_count = 0 if max_steps or is_warm_start else default_count
    # A non-random split holds out the latest rows or whole groups, which the model must learn.
    return refit_count if data.split.is_random else max(refit_count, 1)


def resolve_hyperparameters(
    data: TrainingData, options: TrainOptions, warm_start_hyperparameters: Hyperparameters | None
) -> Hyperparameters:
    """Return the defaults, overridden by `options` and then by a warm start's architecture."""
    defaults = build_default_hyperparameters(data)
    batch_size = options.batch_size or defaults.batch_size
    max_steps = resolve_max_steps(options, data.train_row_count, batch_size)
    overrides: dict[str, Any] = {
        "learning_rate": DEFAULT_LEARNING_RATES.get(
            options.optimizer or "", defaults.learning_rate
        ),
        "patience": DEFAULT_EARLY_STOPPING_EVALUATIONS if max_steps else defaults.patience,
    }
    overrides |= options.model_dump(include=set(Hyperparameters.model_fields), exclude_none=True)
    if warm_start_hyperparameters:
        overrides |= warm_start_hyperparameters.model_dump(include=ARCHITECTURE_FIELDS)
    overrides["max_steps"] = max_steps
    overrides["patience"] = resolve_early_stopping_evaluations(
        overrides["patience"], max_steps, options
    )
    overrides["refit_count"] = _resolve_refit_count(
        data, defaults.refit_count, max_steps, is_warm_start=warm_start_hyperparameters is not None
    )
    return defaults.model_copy(update=overrides)
