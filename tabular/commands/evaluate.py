"""`evaluate`: compute a model's metrics on labelled data, in one pass."""

import copy
from collections import Counter
from typing import Any

import numpy as np

from tabular.commands.baseline import BaselineEvaluator
from tabular.commands.monitor import MonitoringPass
from tabular.config import EvaluateOptions
from tabular.data.files import reader
from tabular.data.scan.seen_rows import Overlap
from tabular.data.values.decode import DecodedBlock
from tabular.data.values.encode import Batch
from tabular.errors import InputError
from tabular.findings import Finding
from tabular.metrics.accumulator import (
    MetricsAccumulator,
    PredictionBatch,
    WeightedMean,
    compute_row_log_losses,
)
from tabular.results import EvaluateResult
from tabular.run.directory import Run
from tabular.run.predictor import Predictor
from tabular.schema import MAX_CLASSES
from tabular.scores import Scores
from tabular.validation import gates, labels
from tabular.validation.gate_advice import GateAdvisor
from tabular.validation.overlap import check_train_overlap


class _Evaluation:
    """Accumulates the metrics of `predictor` on all rows, and on those it was not trained on."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self.overlap = Overlap(predictor.load_seen_rows())
        self.all_rows = MetricsAccumulator(predictor.profile.labels, predictor.schema.positive)
        self.unseen_rows = self.all_rows  # one accumulator, until a row has to be left out
        self.excess_loss = WeightedMean()  # the log loss minus that of the class-prior baseline
        self.unseen_label_counts = Counter[str]()
        # A class that only a warm-start model was trained on counts as one row.
        class_counts = np.maximum(list(predictor.profile.labels.values()), 1)
        self._priors = class_counts / class_counts.sum()

    def add_block(
        self, block: DecodedBlock, batch: Batch, predictions: PredictionBatch
    ) -> np.ndarray:
        """Add a block, and return a mask of its rows that are known to be unseen."""
        is_unseen = self.overlap.add_rows(batch)
        if self.unseen_rows is self.all_rows and not is_unseen.all():
            self.unseen_rows = copy.deepcopy(self.all_rows)
        self.all_rows.add_batch(predictions)
        if self.unseen_rows is not self.all_rows:
            self.unseen_rows.add_batch(predictions.take(is_unseen))

        priors = np.broadcast_to(self._priors, predictions.probabilities.shape)
        losses = compute_row_log_losses(predictions.probabilities, batch.labels)
        prior_losses = compute_row_log_losses(priors, batch.labels)
        self.excess_loss.add_values(losses - prior_losses, batch.weights)
        if batch.labels.min(initial=0) < 0 and len(self.unseen_label_counts) < MAX_CLASSES:
            unseen_labels = block.string_arrays[-1].filter(batch.labels < 0)
            self.unseen_label_counts.update(unseen_labels.to_pylist())
        return is_unseen

    def compute_unbiased_scores(self, scores: Scores) -> Scores | None:
        """Return `scores`, of all rows, without any overlap; None if too few rows remain."""
        if not self.overlap.is_detected:
            return scores
        unseen_scores = self.unseen_rows.compute_scores()
        has_weight = unseen_scores.metrics["log_loss"] is not None
        is_usable = has_weight and self.overlap.can_be_excluded(unseen_scores.rows)
        return unseen_scores if is_usable else None

    def check_overlap(self, unbiased_scores: Scores | None) -> Finding:
        consequence = "The metrics are optimistically biased."
        evidence: dict[str, Any] = {}
        if unbiased_scores and self.overlap.is_detected:
            metrics = unbiased_scores.metrics
            evidence = {"unseen_rows": unbiased_scores.rows, "unseen_metrics": metrics}
            consequence += f" On {unbiased_scores.rows:,} other rows, which decide any gate, "
            if metrics["auc"] is not None:
                consequence += f"AUC is {metrics['auc']:.3f} and "
            consequence += f"log loss is {metrics['log_loss']:.4f}."
        return check_train_overlap(
            self.overlap,
            "The model",
            consequence,
            model_dir=str(self.predictor.run.path),
            **evidence,
        )

    def check_gates(
        self, monitoring_pass: MonitoringPass, unbiased_scores: Scores | None
    ) -> dict[gates.Gate, Finding]:
        """Return the finding of each gate that uses labels."""
        label_gates = [gate for gate in monitoring_pass.gates if gate.uses_labels]
        if unbiased_scores is None or not label_gates:
            return {gate: gate.to_undecidable_finding() for gate in label_gates}
        excludes_seen_rows = self.overlap.is_detected
        accumulator = self.unseen_rows if excludes_seen_rows else self.all_rows
        advisor = GateAdvisor(
            gates=label_gates,
            scores=unbiased_scores,
            compute_ranking=accumulator.compute_positive_ranking,
            validation_scores=self.predictor.state.result,
            validation_ranking=self.predictor.validation_ranks,
            drift=monitoring_pass.drift_and_psi[0],
        )
        return {
            gate: gate.check_scores(unbiased_scores, excludes_seen_rows, advisor.get_advice)
            for gate in label_gates
        }


def run_evaluate_command(
    predictor: Predictor, data: reader.DataInput, options: EvaluateOptions
) -> EvaluateResult:
    monitoring_pass = MonitoringPass(predictor, data, options, has_labels=True)
    evaluation = _Evaluation(monitoring_pass.predictor)
    baseline_evaluator = None
    max_block_rows = 0  # the default block size
    if options.baseline:
        baseline_evaluator = BaselineEvaluator(Predictor(Run(options.baseline)), monitoring_pass)
        max_block_rows = baseline_evaluator.max_block_rows
    for block, batch, predictions in monitoring_pass.iter_scored_blocks(max_block_rows):
        is_unseen = evaluation.add_block(block, batch, predictions)
        if baseline_evaluator:
            baseline_evaluator.compare_next_block(block, predictions, is_unseen)

    scores = evaluation.all_rows.compute_scores()
    if scores.metrics["log_loss"] is None:
        raise InputError("Every row has the weight zero, so there is nothing to score.")
    unbiased_scores = evaluation.compute_unbiased_scores(scores)
    findings = [evaluation.check_overlap(unbiased_scores)]
    baseline_summary = None
    if baseline_evaluator:
        baseline_summary, baseline_findings = baseline_evaluator.compare_models(evaluation.overlap)
        findings += baseline_findings
    unlabelled_row_count = monitoring_pass.unlabelled_row_count
    findings += [
        gates.check_unseen_labels(evaluation.unseen_label_counts, scores, predictor.schema.classes),
        gates.check_class_prior_baseline(evaluation.excess_loss, scores),
        gates.check_undefined_metrics(scores),
        labels.check_missing_labels(unlabelled_row_count, scores.rows),
    ]
    gate_findings = evaluation.check_gates(monitoring_pass, unbiased_scores)
    fields = dict(scores) | monitoring_pass.build_result_fields(scores, findings, gate_findings)
    return EvaluateResult(**fields, unlabelled_rows=unlabelled_row_count, baseline=baseline_summary)
