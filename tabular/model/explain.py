"""Measure which features a model relies on, and preview its encoded inputs."""

import numpy as np

from tabular.data.values.encode import Batch
from tabular.errors import format_count
from tabular.metrics.accumulator import compute_row_log_losses
from tabular.model.ensemble import Ensemble
from tabular.schema import UNSEEN_CODE, Schema
from tabular.util.parallel import map_in_parallel

MAX_REPORTED_FEATURES = 20
MAX_SAMPLE_ROWS = 2_000
MAX_SAMPLE_CELLS = 2_000_000
# With many features, a few rows first screen for those that change the prediction at all.
MAX_UNSCREENED_FEATURES = 2 * MAX_REPORTED_FEATURES
MAX_SCREENING_CELLS = 20_000_000
SCREENING_CELLS_PER_CLASS = 10  # the cost of one class probability, in input cells
SCREENING_ROW_COUNT_RANGE = (2, 200)
MAX_PREVIEW_ROWS = 5
MAX_PREVIEW_COLUMNS = 40

type FeatureSlice = tuple[str, slice]  # a value of Schema.feature_slices


def _compute_max_sample_rows(schema: Schema) -> int:
    return min(MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS // schema.input_width)


def _count_screening_rows(schema: Schema) -> int:
    """Return the number of rows on which to screen features, or 0 to skip screening."""
    feature_count = len(schema.features)
    if feature_count <= MAX_UNSCREENED_FEATURES:
        return 0
    cells_per_row = max(feature_count, SCREENING_CELLS_PER_CLASS * len(schema.classes))
    row_count = MAX_SCREENING_CELLS / feature_count / cells_per_row
    return int(np.clip(row_count, *SCREENING_ROW_COUNT_RANGE))


def count_importance_rows(schema: Schema, validation_row_count: int) -> int:
    """Return the most permuted rows that `compute_permutation_importance` scores."""
    feature_count = len(schema.features)
    screening_row_count = _count_screening_rows(schema)
    permuted_feature_count = MAX_REPORTED_FEATURES if screening_row_count else feature_count
    sample_row_count = min(_compute_max_sample_rows(schema), validation_row_count)
    return feature_count * screening_row_count + permuted_feature_count * sample_row_count


def _predict_permuted(
    ensemble: Ensemble, rows: Batch, feature_slices: list[FeatureSlice]
) -> np.ndarray:
    """Return probabilities of shape [feature, row, class], with that one feature permuted.

    `rows` are in random order, so a rotation by one row serves as the permutation.
    """
    features_per_batch = max(_compute_max_sample_rows(ensemble.schema) // rows.row_count, 1)

    def predict_batch(start: int) -> np.ndarray:
        permuted_batches = []
        for field, columns in feature_slices[start : start + features_per_batch]:
            values = getattr(rows, field).copy()
            values[:, columns] = np.roll(values[:, columns], 1, axis=0)
            permuted_batches.append(rows._replace(**{field: values}))
        return ensemble.predict_probabilities(Batch.concatenate(permuted_batches))

    starts = range(0, len(feature_slices), features_per_batch)
    probabilities = np.concatenate(list(map_in_parallel(predict_batch, starts)))
    return probabilities.reshape(len(feature_slices), rows.row_count, -1)


def _screen_features(ensemble: Ensemble, rows: Batch) -> dict[str, FeatureSlice]:
    """Return the features whose permutation changes the predictions most; all, if they are few."""
    feature_slices = ensemble.schema.feature_slices
    rows = rows.take(slice(_count_screening_rows(ensemble.schema)))
    if not rows.row_count:
        return feature_slices
    permuted = _predict_permuted(ensemble, rows, list(feature_slices.values()))
    changes = np.abs(permuted - ensemble.predict_probabilities(rows)).sum((1, 2))
    items = list(feature_slices.items())
    return dict(items[index] for index in np.argsort(-changes)[:MAX_REPORTED_FEATURES])


def compute_permutation_importance(ensemble: Ensemble, validation_rows: Batch) -> dict[str, float]:
    """Return the increase in log loss when a feature is permuted, for the top features."""
    indices = np.random.default_rng(0).permutation(np.flatnonzero(validation_rows.weights))
    rows = validation_rows.take(indices[: _compute_max_sample_rows(ensemble.schema)])
    feature_slices = _screen_features(ensemble, rows)

    def compute_loss(probabilities: np.ndarray) -> float:
        row_losses = compute_row_log_losses(probabilities, rows.labels)
        return float(np.average(row_losses, weights=rows.weights))

    def compute_permuted_loss(feature_slice: FeatureSlice) -> float:
        return compute_loss(_predict_permuted(ensemble, rows, [feature_slice])[0])

    baseline_loss = compute_loss(ensemble.predict_probabilities(rows))
    permuted_losses = map_in_parallel(compute_permuted_loss, feature_slices.values())
    importance = {
        name: loss - baseline_loss
        for name, loss in zip(feature_slices, permuted_losses, strict=True)
    }
    return dict(sorted(importance.items(), key=lambda item: -item[1])[:MAX_REPORTED_FEATURES])


def build_input_preview(ensemble: Ensemble, validation_rows: Batch) -> dict[str, list[str]]:
    """Format a few rows by column: numbers scaled, categories as codes, text as word counts."""
    schema = ensemble.schema
    indices = np.linspace(0, validation_rows.row_count - 1, MAX_PREVIEW_ROWS).astype(int)
    rows = validation_rows.take(np.unique(indices))
    preview = {schema.label.name: [schema.classes[label] for label in rows.labels]}

    scaled_values = (rows.numeric.astype(float) - ensemble.scaling.center) / ensemble.scaling.scale
    numeric_slots = schema.numeric_slots[:MAX_PREVIEW_COLUMNS]
    for (name, date_part), values in zip(numeric_slots, scaled_values.T, strict=False):
        title = f"{name} ({date_part})" if date_part else name
        preview[title] = ["(missing)" if np.isnan(value) else f"{value:+.2f}" for value in values]

    categorical_columns = schema.select_columns("categorical")[:MAX_PREVIEW_COLUMNS]
    for column, codes in zip(categorical_columns, rows.codes.T, strict=False):
        vocabulary = ("(rare or unseen)", "(missing)", *column.values)
        preview[column.name] = [
            f"#{code} {vocabulary[code if code < len(vocabulary) else UNSEEN_CODE]}"
            for code in codes
        ]

    for column in schema.tokenized_columns[:MAX_PREVIEW_COLUMNS]:
        _, word_columns = schema.feature_slices[column.name]
        word_counts = np.count_nonzero(rows.words[:, word_columns], axis=1)
        preview[column.name] = [format_count(count, "word") for count in word_counts]
    return preview
