"""Compare a model with the `baseline` model of `evaluate`."""

from itertools import product

import numpy as np

from tabular.commands.monitor import MonitoringPass
from tabular.data.scan.seen_rows import Overlap
from tabular.data.values.decode import DecodedBlock, ReadPlan
from tabular.errors import InputError, format_names
from tabular.findings import Finding, make_finding
from tabular.messages import Option
from tabular.metrics.accumulator import MetricsAccumulator, PredictionBatch
from tabular.metrics.comparison import PairedComparison
from tabular.run.predictor import Predictor
from tabular.scores import BaselineSummary
from tabular.validation import gates
from tabular.validation.overlap import check_train_overlap

MIN_SHARED_CLASSES = 2


def _map_baseline_classes(baseline: Predictor, predictor: Predictor) -> np.ndarray:
    """Return the index in `predictor` of each class of `baseline`; negative if it has none."""
    baseline_classes = baseline.schema.classes
    classes = predictor.schema.classes
    class_indices = predictor.encoder.encode_class_names(baseline_classes)
    if len(set(class_indices[class_indices >= 0])) < MIN_SHARED_CLASSES:
        raise InputError(
            t"The {Option('baseline')} model has the classes {format_names(baseline_classes)}, "
            t"but this model has {format_names(classes)}.",
            baseline_classes=list(baseline_classes),
            classes=list(classes),
        )
    return class_indices


class BaselineEvaluator:
    """Scores a baseline model on the same blocks as a MonitoringPass, and compares the two."""

    def __init__(self, baseline: Predictor, monitoring_pass: MonitoringPass) -> None:
        predictor = monitoring_pass.predictor
        self._model_dir = str(baseline.run.path)
        self._class_indices = _map_baseline_classes(baseline, predictor)
        positive_class = baseline.schema.positive
        for name, index in zip(baseline.schema.classes, self._class_indices, strict=True):
            if index == predictor.positive_index:
                positive_class = name
        self._accumulator = MetricsAccumulator(baseline.profile.labels, positive_class)
        self._overlap = Overlap(baseline.load_seen_rows())
        # By whether the seen rows of the model, and of the baseline, are excluded. That is known
        # only after the pass.
        self._comparisons = {key: PairedComparison() for key in product((False, True), repeat=2)}
        # Both models must read blocks of the same size, so that their rows can be paired.
        self.max_block_rows = min(
            ReadPlan(
                schema, monitoring_pass.options, outputs_per_row=len(schema.classes)
            ).max_block_rows
            for schema in (predictor.schema, baseline.schema)
        )
        self._scored_blocks = monitoring_pass.score_blocks(baseline, self.max_block_rows)

    def compare_next_block(
        self, block: DecodedBlock, predictions: PredictionBatch, is_unseen: np.ndarray
    ) -> None:
        """Score the baseline's next block, and pair it with the main model's `predictions`.

        `is_unseen` masks the rows that the main model is known not to have been trained on.
        """
        baseline_block, batch, baseline_predictions = next(self._scored_blocks)
        if not np.array_equal(block.kept_indices, baseline_block.kept_indices):
            raise InputError("The two models skip different rows, so they cannot be paired.")
        is_known = (batch.labels >= 0) & (predictions.labels >= 0)
        if (self._class_indices[batch.labels[is_known]] != predictions.labels[is_known]).any():
            raise InputError("The two models read different labels, so they cannot be paired.")
        self._accumulator.add_batch(baseline_predictions)
        is_unseen_by_baseline = self._overlap.add_rows(batch)
        for (excludes_main, excludes_baseline), comparison in self._comparisons.items():
            mask = (is_unseen | (not excludes_main)) & (
                is_unseen_by_baseline | (not excludes_baseline)
            )
            comparison.add_batches(predictions.take(mask), baseline_predictions.take(mask))

    def compare_models(self, main_overlap: Overlap) -> tuple[BaselineSummary, list[Finding]]:
        """Return the comparison on the rows that neither model was trained on, and its findings.

        If they are too few, the summary is of all rows and the comparison fails.
        """
        overlaps = (main_overlap, self._overlap)
        comparison = self._comparisons[tuple(overlap.is_detected for overlap in overlaps)]
        detected = [overlap for overlap in overlaps if overlap.is_detected]
        is_decidable = all(overlap.can_be_excluded(comparison.row_count) for overlap in detected)
        if not is_decidable:
            comparison = self._comparisons[False, False]
        metrics = self._accumulator.compute_scores().metrics
        summary = comparison.compute_summary(self._model_dir, metrics)
        if is_decidable:
            verdict = gates.check_baseline_model(summary, excludes_seen_rows=bool(detected))
        else:
            message = (
                f"The model cannot be compared with {self._model_dir}: too few rows are known "
                "to be outside the training data of both."
            )
            verdict = make_finding("worse_than_baseline", "fail", message, gates.UNSEEN_ROWS_ADVICE)
        overlap_finding = check_train_overlap(
            self._overlap,
            "The baseline model",
            "Its metrics are optimistically biased, so those rows cannot decide the comparison.",
            model_dir=self._model_dir,
        )
        return summary, [verdict, overlap_finding]
