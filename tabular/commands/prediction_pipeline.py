"""Read, score and explain blocks of rows, and assemble the output columns of `predict`."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tabular.config import PredictOptions, ReadOptions
from tabular.data.files import reader
from tabular.data.files.cell_types import MIXED_TYPE, simplify_array_type, to_string_array
from tabular.data.files.source import Source
from tabular.data.values.decode import DecodedBlock, ReadPlan
from tabular.data.values.encode import Batch
from tabular.data.values.stream import map_blocks_with_progress
from tabular.errors import InputError
from tabular.messages import Option
from tabular.model.attribution import IntegratedGradients, build_reference_row
from tabular.run.drift_sampler import DriftSampler, ScoredBlock
from tabular.run.predictor import Predictor
from tabular.scores import TypicalPrediction


def _build_output_column_names(classes: tuple[str, ...], reason_count: int) -> list[str]:
    names = ["prediction", *(f"probability_{name}" for name in classes)]
    for rank in range(1, reason_count + 1):
        names += [f"reason_{rank}", f"effect_{rank}"]
    return names


def _scatter_rows(
    columns: list[pa.Array], row_indices: np.ndarray, row_count: int
) -> list[pa.Array]:
    """Expand `columns` to `row_count` rows, with value i at `row_indices[i]` and null elsewhere."""
    source_indices = np.full(row_count, -1)
    source_indices[row_indices] = np.arange(len(row_indices))
    take_indices = pa.array(source_indices, mask=source_indices < 0)
    return [column.take(take_indices) for column in columns]


def _restore_skipped_rows(
    block: DecodedBlock, passthrough_columns: list[pa.Array], output_columns: list[pa.Array]
) -> list[pa.Array]:
    """Return both lists of columns with nulls for bad rows, so that they align with the input.

    `passthrough_columns` cover the rows that could be parsed. `output_columns` cover the subset
    of those that could also be decoded.
    """
    chunk = block.parsed_chunk
    if chunk.readable_mask is None:
        parsed_indices = np.arange(len(chunk.batch))
    else:
        parsed_indices = np.flatnonzero(chunk.readable_mask)
    row_count = len(parsed_indices) + chunk.skipped_count
    passthrough_columns = [  # Arrow's `take` does not support view types
        simplify_array_type(column) if "view" in str(column.type) else column
        for column in passthrough_columns
    ]
    return [
        *_scatter_rows(passthrough_columns, parsed_indices, row_count),
        *_scatter_rows(output_columns, parsed_indices[block.kept_indices], row_count),
    ]


class PredictionPipeline:
    """Predicts with one model and one set of options. It can be reused for any sources.

    With `classes_as_text`, the `prediction` column holds each class as the text of the training
    data, instead of as a value of the label's type.
    """

    def __init__(
        self, predictor: Predictor, options: PredictOptions, classes_as_text: bool = False
    ) -> None:
        predictor.raise_if_failed(options.force)
        schema = predictor.schema
        self.predictor = predictor.apply_decision_options(options)
        self.options = options
        self.encoder = predictor.get_encoder(options.na)
        self.reason_count = min(options.explain, len(schema.features))
        self.output_column_names = _build_output_column_names(schema.classes, self.reason_count)
        if conflicting_names := set(options.keep) & set(self.output_column_names):
            name = conflicting_names.pop()
            raise InputError(
                t"{Option('keep', (name,))}: the output has a column of that name.", column=name
            )
        self.classes = pa.array(schema.classes if classes_as_text else schema.typed_classes)
        self.read_plan = ReadPlan(
            schema,
            options,
            has_labels=False,
            passthrough_columns=options.keep,
            keep_empty_rows=True,
            outputs_per_row=2 * len(self.output_column_names),
        )
        if self.reason_count:
            self.explainer = IntegratedGradients(predictor.ensemble, self._encode_reference_row())

    def _encode_reference_row(self) -> Batch:
        """Return the reference row of the attributions, encoded in the same way as input rows."""
        schema = self.predictor.schema
        read_options = ReadOptions()
        reference_row = build_reference_row(schema, self.predictor.profile)
        sources = reader.open_sources_for_schema(schema, [reference_row], read_options)
        plan = ReadPlan(schema, read_options, has_labels=False)
        block = next(map_blocks_with_progress("", sources, plan, lambda block: block))
        return self.predictor.encoder.encode_rows(block.rows, False)

    def predict_typical_row(self) -> TypicalPrediction:
        """Return the reference row and its probabilities. Requires `reason_count` > 0."""
        schema = self.predictor.schema
        probabilities = self.predictor.predict(self.explainer.reference_row).probabilities[0]
        return TypicalPrediction(
            row=build_reference_row(schema, self.predictor.profile),
            probabilities=dict(zip(schema.classes, probabilities.tolist(), strict=True)),
        )

    def _build_reason_columns(self, batch: Batch, predicted_labels: np.ndarray) -> list[pa.Array]:
        """Return the columns reason_1, effect_1, ..., in descending order of absolute effect.

        The effects are on the positive class if there is one, and otherwise on the predicted class.
        """
        positive_index = self.predictor.positive_index
        if positive_index is None:
            target_classes = predicted_labels
        else:
            target_classes = np.full(batch.row_count, positive_index)
        effects = self.explainer.compute_attributions(batch, target_classes)
        top_features = np.argsort(-np.abs(effects), axis=1, kind="stable")[:, : self.reason_count]
        feature_names = pa.array(self.explainer.column_names)
        row_indices = np.arange(batch.row_count)
        columns = []
        for feature_indices in top_features.T.copy():
            columns.append(feature_names.take(feature_indices))
            # Adding 0 turns -0.0 into 0.0.
            columns.append(pa.array(effects[row_indices, feature_indices] + 0))
        return columns

    def _score_block(
        self, has_mixed_types: list[bool], block: DecodedBlock
    ) -> tuple[pa.RecordBatch, ScoredBlock]:
        """Return the output rows of `block`. `has_mixed_types` has a flag per `keep` column."""
        batch = self.encoder.encode_rows(block.rows, False)
        predictions = self.predictor.predict(batch)
        predicted_labels = predictions.predicted_labels
        # Calling the kernel directly is faster than `Array.take`.
        output_columns = [
            pc.call_function("array_take", [self.classes, pa.array(predicted_labels)])
        ]
        output_columns += map(pa.array, predictions.probabilities.T.copy())
        if self.reason_count:
            output_columns += self._build_reason_columns(batch, predicted_labels)
        passthrough_columns = [
            to_string_array(column) if is_mixed or column.type == MIXED_TYPE else column
            for column, is_mixed in zip(block.passthrough_arrays, has_mixed_types, strict=True)
        ]
        if block.skipped_count:
            columns = _restore_skipped_rows(block, passthrough_columns, output_columns)
        else:
            columns = passthrough_columns + output_columns
        output = pa.record_batch(columns, [*self.options.keep, *self.output_column_names])
        return output, (block, batch, predictions)

    def predict_batches(
        self, sources: list[Source], drift_sampler: DriftSampler | None = None
    ) -> Iterator[tuple[pa.RecordBatch, DecodedBlock]]:
        """Yield each block's output with the decoded block, and add it to `drift_sampler`."""
        # A `keep` column whose type differs between sources is written as text.
        has_mixed_types = [
            len({source.get_column_type(name) for source in sources}) > 1
            for name in self.options.keep
        ]
        score_block = partial(self._score_block, has_mixed_types)
        results = map_blocks_with_progress("Predicting", sources, self.read_plan, score_block)
        for output, (block, batch, predictions) in results:
            if drift_sampler:
                drift_sampler.add_block(block, batch, predictions)
            yield output, block
