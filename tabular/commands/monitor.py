"""`monitor`: detect drift and estimate metrics without labels. `evaluate` extends this pass."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from tabular.config import MonitorOptions
from tabular.data.files import reader
from tabular.data.values.decode import DecodedBlock, ReadPlan
from tabular.data.values.encode import Encoder
from tabular.data.values.stream import encode_with_known_labels, map_blocks_with_progress
from tabular.findings import Finding, remove_redundant_advice, sort_by_severity
from tabular.metrics.performance_estimation import PerformanceEstimator
from tabular.results import MonitorResult
from tabular.run import monitoring_history
from tabular.run.drift_sampler import DriftSampler, ScoredBlock
from tabular.run.predictor import Predictor
from tabular.scores import Scores
from tabular.validation import files, gates, rows
from tabular.validation.drift import DriftReport
from tabular.validation.estimate_reliability import check_estimate_reliability
from tabular.validation.histograms import compute_psi
from tabular.validation.slices import SlicedMetricsAccumulator


class MonitoringPass:
    """One pass of a model over new data, which accumulates drift, estimated and sliced metrics.

    Exhaust `iter_scored_blocks`, then call `build_result_fields`.
    """

    def __init__(
        self,
        predictor: Predictor,
        data: reader.DataInput,
        options: MonitorOptions,
        has_labels: bool,
    ) -> None:
        self.predictor = predictor.apply_decision_options(options)
        self.options = options
        self.has_labels = has_labels
        schema = self.predictor.schema
        profile = self.predictor.profile
        self.gates = [
            gates.Gate.from_expression(expression, schema, has_labels)
            for expression in options.gate
        ]
        self.drift_sampler = DriftSampler(self.predictor, options.may_change)
        self.sources = reader.open_sources_for_schema(schema, data, options)
        self.slice_accumulator = SlicedMetricsAccumulator(
            schema, profile, self.sources, options, has_labels
        )
        self.performance_estimator = PerformanceEstimator(profile.labels, schema.positive)
        self.footer_lines: list[str] = []
        self.skipped_row_count = 0
        self.unlabelled_row_count = 0

    def score_blocks(self, predictor: Predictor, max_block_rows: int) -> Iterator[ScoredBlock]:
        """Read and score the data with `predictor`, which is `self.predictor` or a baseline."""
        schema = predictor.schema
        read_schema = schema
        optional_columns = [schema.weight or ""]
        if predictor is self.predictor:  # only the main model's metrics are sliced
            read_schema = self.slice_accumulator.layout
            optional_columns += self.slice_accumulator.added_date_columns
        plan = ReadPlan(
            read_schema,
            self.options,
            has_labels=self.has_labels,
            optional_columns=optional_columns,
            passthrough_columns=self.slice_accumulator.extra_columns,
            outputs_per_row=len(schema.classes),
        )
        if read_schema is schema:
            encoder = predictor.get_encoder(self.options.na)
        else:
            encoder = Encoder(schema, read_schema, self.options.na)

        def score_block(block: DecodedBlock) -> ScoredBlock:
            if self.options.on_bad_row == "skip":
                batch = encode_with_known_labels(block, encoder, plan)
            else:  # a label that was not in training counts as an error of the model
                batch = encoder.encode_rows(block.rows, self.has_labels)
            return block, batch, predictor.predict(batch)

        title = "Evaluating" if self.has_labels else "Monitoring"
        return map_blocks_with_progress(title, self.sources, plan, score_block, max_block_rows)

    def iter_scored_blocks(self, max_block_rows: int = 0) -> Iterator[ScoredBlock]:
        """Accumulate and yield each block. `max_block_rows=0` uses the default."""
        for block, batch, predictions in self.score_blocks(self.predictor, max_block_rows):
            self.drift_sampler.add_block(block, batch, predictions)
            self.performance_estimator.add_batch(predictions)
            self.slice_accumulator.add_batch(block, predictions)
            self.skipped_row_count += block.skipped_count
            self.footer_lines += block.parsed_chunk.footer_lines
            self.unlabelled_row_count += block.unlabelled_count
            yield block, batch, predictions
        if not self.drift_sampler.row_count:
            raise reader.make_no_rows_error(
                self.sources, self.unlabelled_row_count, self.skipped_row_count
            )

    @cached_property
    def drift_and_psi(self) -> tuple[DriftReport, dict[str, float]]:
        return self.drift_sampler.compute_drift()

    def _compute_label_psi(self, label_counts: dict[str, int], row_count: int) -> float:
        """Return the population stability index of `label_counts` against the training labels."""
        profile = self.predictor.profile
        reference_fractions = np.array([profile.labels.get(name, 0) for name in label_counts])
        reference_fractions = reference_fractions / profile.rows
        current_fractions = np.array(list(label_counts.values())) / row_count
        return compute_psi(reference_fractions, current_fractions, (profile.rows, row_count))

    def _check_estimate_reliability(self, drift: DriftReport) -> Finding:
        last_evaluation = monitoring_history.find_last_valid_evaluation(self.predictor.run)
        train_result = self.predictor.state.result
        validation_row_count = (
            train_result.training["held_out_rows"] if train_result.training else 0
        )
        return check_estimate_reliability(
            drift, train_result.metrics, validation_row_count or 1, last_evaluation
        )

    def build_result_fields(
        self,
        scores: Scores,
        metric_findings: list[Finding],
        gate_findings: Mapping[gates.Gate, Finding],
    ) -> dict[str, Any]:
        """Return the fields of a MonitorResult.

        The arguments are computed from labels, and are empty without them.
        """
        predictor = self.predictor
        estimated_scores = self.performance_estimator.compute_scores()
        drift, psi_by_output = self.drift_and_psi
        if scores.labels:
            psi_by_output["labels"] = self._compute_label_psi(scores.labels, scores.rows)
        else:
            metric_findings = [self._check_estimate_reliability(drift)]
        metrics = scores.metrics | estimated_scores.metrics | {"drift": drift.overall_effect}
        gate_metrics = gates.GateMetrics(
            overall=metrics | {"rows": estimated_scores.rows},
            per_class=scores.per_class or {},
            predicted_counts=estimated_scores.labels or {},
            drift=drift,
        )
        findings = [
            *drift.check_broken_columns("fail"),
            *(gate_findings.get(gate) or gate.check_metrics(gate_metrics) for gate in self.gates),
            *(gates.append_drift_advice(finding, drift) for finding in metric_findings),
            *predictor.get_findings(),
            drift.check_distribution_shift(psi_by_output),
            rows.check_skipped_rows(self.skipped_row_count),
            *files.check_skipped_input(self.sources, self.footer_lines),
        ]
        # A threshold that was given may be the reason for a finding, so another is still advised.
        given_options = dict(predictor.state.resolved_options) | dict(self.options)
        del given_options["threshold"]
        return {
            "model_dir": str(predictor.run.path),
            "step": predictor.checkpoint_record.step,
            "data": [source.name for source in self.sources],
            "rows": estimated_scores.rows,
            "skipped_rows": self.skipped_row_count,
            "metrics": metrics,
            "predicted": estimated_scores.labels,
            "drifted": drift.drifted_columns,
            "slices": self.slice_accumulator.compute_slice_scores() or None,
            "threshold": predictor.threshold,
            "positive_class": predictor.positive_label,
            "findings": sort_by_severity(remove_redundant_advice(given_options, findings)),
            "strict": self.options.strict,
        }


def run_monitor_command(
    predictor: Predictor, data: reader.DataInput, options: MonitorOptions
) -> MonitorResult:
    monitoring_pass = MonitoringPass(predictor, data, options, has_labels=False)
    for _ in monitoring_pass.iter_scored_blocks():
        pass
    return MonitorResult(**monitoring_pass.build_result_fields(Scores(), [], {}))
