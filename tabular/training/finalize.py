"""Finish a run: select and evaluate the final model, run the checks, and write the report."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tabular.config import TrainOptions
from tabular.data.scan.describe import compute_bin_fractions
from tabular.data.store.training_data import TrainingData
from tabular.data.values.encode import Batch
from tabular.findings import (
    Check,
    Finding,
    remove_unsupported_advice,
    select_failures,
    sort_by_severity,
)
from tabular.history import CheckpointRecord, select_best_checkpoint
from tabular.messages import Option
from tabular.metrics.accumulator import (
    METRICS,
    MetricsAccumulator,
    PredictionBatch,
    get_confidence_scores,
)
from tabular.metrics.intervals import widen_intervals
from tabular.metrics.threshold import ThresholdRule
from tabular.model import explain
from tabular.results import TrainResult
from tabular.run.directory import WARM_START_STEP, Run
from tabular.run.predictor import Predictor
from tabular.run.report_page import render_report_page
from tabular.run.state import WarmStartState
from tabular.run.stored_model import StoredModel
from tabular.scores import PredictionDistribution, Scores, TrainingSummary, ValidationDetails
from tabular.training import warm_start_validation
from tabular.training.refit import refit_ensemble
from tabular.training.scoring import ROWS_PER_THREAD, compute_ranks
from tabular.training.tracker import TrainingTracker
from tabular.util import disk, machine
from tabular.util.deadline import Deadline
from tabular.util.parallel import map_in_parallel
from tabular.validation import split
from tabular.validation.loss import check_run, run_fail_fast_checks

SELECTION_BIAS_NOTE = (
    "These validation rows also chose the checkpoint and its calibration, so the metrics are "
    "slightly optimistic. Run `tabular evaluate` on new rows for unbiased ones."
)
NO_REFIT_NOTE = (
    "The model was not trained on the validation rows: the refit on every row ran out of time, "
    "or its loss was too high."
)
SEEN_ROWS_NOTE = "The warm-start model was trained on these rows, so the metrics may be optimistic."
NO_METRICS_NOTE = (
    "There are no metrics, because the warm-start model was trained on the validation rows."
)
EXCLUDED_ROWS_NOTE = "Rows that the warm-start model was trained on are left out."
DECILE_DECIMALS = 4
DECILE_OFFSET = 1e-5  # keeps a bin edge from equaling tied predictions


def _summarize_training(
    tracker: TrainingTracker, validation_row_count: int | None, threshold: float | None
) -> TrainingSummary:
    hyperparameters = tracker.hyperparameters
    timed_records = [record for record in tracker.checkpoint_records if record.rows_per_second]
    seconds = sum(record.seconds for record in timed_records)
    row_count = sum(record.seconds * (record.rows_per_second or 0) for record in timed_records)
    return TrainingSummary(
        input=tracker.state.input_source,
        steps=tracker.step,
        epochs=tracker.step * hyperparameters.batch_size / hyperparameters.train_row_count,
        batch_size=hyperparameters.batch_size,
        hidden_units=list(hyperparameters.hidden_units),
        train_rows=hyperparameters.train_row_count,
        held_out_rows=validation_row_count,
        rows_per_second=row_count / seconds if seconds else None,
        stopped_early=not tracker.reached_max_steps,
        stop_reason=tracker.stop_reason,
        threshold=threshold,
    )


def _add_warm_start_note(note: str, data: TrainingData) -> str:
    if data.has_seen_validation_rows:
        return f"{note} {SEEN_ROWS_NOTE}"
    return f"{note} {EXCLUDED_ROWS_NOTE}" if data.excluded_rows else note


def _summarize_predictions(confidence_scores: np.ndarray) -> PredictionDistribution:
    deciles = np.quantile(confidence_scores, np.arange(1, 10) / 10)
    edges = deciles.round(DECILE_DECIMALS) + DECILE_OFFSET
    fractions = compute_bin_fractions(confidence_scores, edges)
    return PredictionDistribution(
        rows=len(confidence_scores), deciles=edges.tolist(), shares=fractions.tolist()
    )


def _predict_batches(predictor: Predictor, batches: Iterable[Batch]) -> Iterator[PredictionBatch]:
    chunks = (chunk for batch in batches for chunk in batch.split(ROWS_PER_THREAD))
    return map_in_parallel(predictor.predict, chunks)


def _compute_scores(predictor: Predictor, batches: Iterable[Batch]) -> Scores:
    accumulator = MetricsAccumulator(predictor.profile.labels, predictor.schema.positive)
    for predictions in _predict_batches(predictor, batches):
        accumulator.add_batch(predictions)
    return accumulator.compute_scores()


def _check_still_improving(tracker: TrainingTracker) -> Finding:
    if tracker.reached_time_limit:
        larger_budget = t"a longer {Option('time_limit')}, or none"
    else:
        larger_budget = t"more {Option('epochs')} or {Option('max_steps')}"
    check = Check(
        "still_improving",
        t"To continue training, run it again with {larger_budget}.",
        "No limit stopped training while the validation loss was still falling.",
    )
    reached_limit = tracker.reached_time_limit or tracker.reached_max_steps
    return check.to_finding(
        reached_limit and tracker.early_stopping.is_improving,
        f"The validation loss was still falling at step {tracker.step:,}, when "
        f"{tracker.stop_reason}.",
        step=tracker.step,
    )


def _evaluate_model(
    tracker: TrainingTracker, predictor: Predictor, warm_start_findings: list[Finding]
) -> TrainResult:
    """Return the data checks' result, extended with the metrics and findings of `predictor`."""
    data = tracker.data
    data_check_result = tracker.state.result
    record = predictor.checkpoint_record
    scores = _compute_scores(predictor, data.iter_validation_batches())
    widen_intervals(scores, data.split.design_effect, data.split.period_deviations)
    fields: dict[str, Any] = {
        name: value for name, value in scores if name not in ("rows", "labels")
    }
    fields["step"] = record.step
    fields["metrics_note"] = _add_warm_start_note(SELECTION_BIAS_NOTE, data)
    fields["training"] = _summarize_training(tracker, scores.rows, record.threshold)
    fields["importance"] = explain.compute_permutation_importance(
        predictor.ensemble, data.validation_sample
    )

    findings = warm_start_findings + check_run(tracker.training_history, scores)
    findings.append(_check_still_improving(tracker))
    if data.evaluation_data:
        option_names = TrainOptions.model_fields.keys() - {"eval_fraction"}
        findings = remove_unsupported_advice(option_names, findings)
    if not (data.split.is_random or data.evaluation_data):
        random_metrics = _compute_scores(predictor, data.iter_control_batches()).metrics
        fields["random_metrics"] = random_metrics
        findings += [
            split.check_row_dependence(data.split, scores.metrics, random_metrics),
            split.check_split_balance(data.split, scores.labels or {}, data.profile.labels),
        ]
    doubt_findings = split.check_split_doubts(data.split, scores.metrics["auc"])
    findings += [finding for finding in doubt_findings if finding.status == "warn"]
    result = TrainResult(**dict(data_check_result) | fields)
    new_codes = {finding.code for finding in findings}
    findings += [finding for finding in data_check_result.findings if finding.code not in new_codes]
    result.findings = sort_by_severity(findings)
    return result


def _load_warm_start_model(tracker: TrainingTracker, state: WarmStartState) -> Predictor:
    """Load the run's copy of the warm-start model, and tune its threshold if that is requested."""
    record = CheckpointRecord(step=WARM_START_STEP, threshold=state.threshold)
    model = Predictor(tracker.run, record)
    if model.validation_ranks is None and not tracker.data.has_seen_validation_rows:
        rows = tracker.data.validation_sample
        probabilities = model.ensemble.predict_probabilities(rows)
        ranks = compute_ranks(probabilities, rows, model.positive_index)
        stored_model = tracker.run.load_model(WARM_START_STEP)
        tracker.run.save_model(WARM_START_STEP, stored_model._replace(validation_ranks=ranks))
        model.validation_ranks = ranks
    metric = tracker.hyperparameters.tune_threshold
    if metric and model.validation_ranks and state.threshold is None:
        point = ThresholdRule.from_expression(metric).select_operating_point(model.validation_ranks)
        return Predictor(tracker.run, record.model_copy(update={"threshold": point.threshold}))
    return model


def _check_warm_start_data(tracker: TrainingTracker) -> list[Finding]:
    state = tracker.state.warm_start
    if state is None:
        return []
    return [
        warm_start_validation.check_validation_overlap(tracker.data, state),
        warm_start_validation.check_absent_classes(tracker.data),
    ]


def _compare_with_warm_start_model(
    tracker: TrainingTracker, trained_model: Predictor
) -> tuple[Predictor, list[Finding]]:
    """Return the better of `trained_model` and any warm-start model, and the findings."""
    if tracker.state.options.warm_start is None:
        return trained_model, []
    state = tracker.state.warm_start
    findings = _check_warm_start_data(tracker)
    if skipped := warm_start_validation.explain_skipped_comparison(tracker.data, state):
        return trained_model, [*findings, skipped]
    assert state
    initial_model = _load_warm_start_model(tracker, state)
    comparison = warm_start_validation.compare_models(
        initial_model, trained_model, tracker.data, state
    )
    return trained_model if comparison.status == "pass" else initial_model, [*findings, comparison]


def _keep_warm_start_model(tracker: TrainingTracker) -> tuple[TrainResult, Predictor]:
    """Return the result and the model of a run that skipped training."""
    assert tracker.state.warm_start
    model = _load_warm_start_model(tracker, tracker.state.warm_start)
    findings = [
        warm_start_validation.report_unverifiable_improvement(),
        *_check_warm_start_data(tracker),
        *tracker.state.result.findings,
    ]
    fields = {
        "step": WARM_START_STEP,
        "metrics": dict.fromkeys(METRICS),
        "metrics_note": NO_METRICS_NOTE,
        "positive_class": model.positive_label,
        "training": _summarize_training(tracker, 0, model.threshold),
        # Drift detection needs it.
        "importance": explain.compute_permutation_importance(
            model.ensemble, tracker.data.validation_sample
        ),
        "findings": sort_by_severity(findings),
    }
    return TrainResult(**dict(tracker.state.result) | fields), model


def _select_final_model(
    tracker: TrainingTracker, best_record: CheckpointRecord
) -> tuple[TrainResult, Predictor]:
    """Return the run's result, and the model whose predictions are the reference for drift.

    The final model is the warm-start model if training did not improve on it. Otherwise it is an
    ensemble refitted on all rows or, failing that, the best checkpoint.
    """
    run = tracker.run
    split_plan = tracker.data.split
    predictor, warm_start_findings = _compare_with_warm_start_model(
        tracker, Predictor(run, best_record)
    )
    result = _evaluate_model(tracker, predictor, warm_start_findings)

    should_refit = (
        tracker.hyperparameters.refit_count
        and result.step != WARM_START_STEP
        and not select_failures(run_fail_fast_checks(tracker.training_history))
    )
    if not should_refit:
        return result, predictor
    refit = refit_ensemble(tracker, best_record)
    if refit is None:
        if not split_plan.is_random:
            result.metrics_note = f"{result.metrics_note} {NO_REFIT_NOTE}"
        return result, predictor

    result.metrics_note = _add_warm_start_note(refit.metrics_note, tracker.data)
    result.step = tracker.step + 1
    model = StoredModel(refit.member_weights, refit.averaging_weights, predictor.validation_ranks)
    run.save_model(result.step, model)
    # The drift reference is normally the checkpoint, for which the validation rows are unseen.
    # With a trend over time it is the refitted model, which has learned the latest rows.
    if split_plan.is_temporal:
        predictor = Predictor(run, best_record.model_copy(update={"step": result.step}))
    return result, predictor


def _build_validation_details(predictor: Predictor, rows: Batch) -> ValidationDetails:
    confidence_scores = [
        get_confidence_scores(predictions.probabilities, predictor.positive_index)
        for predictions in _predict_batches(predictor, [rows])
    ]
    return ValidationDetails(
        predictions=_summarize_predictions(np.concatenate(confidence_scores)),
        preview=explain.build_input_preview(predictor.ensemble, rows),
    )


def _build_result_without_model(tracker: TrainingTracker) -> TrainResult:
    """Return the result of a run that never reached an evaluation."""
    data_check_result = tracker.state.result
    findings = check_run(tracker.training_history, None) + data_check_result.findings
    return data_check_result.model_copy(
        update={
            "training": _summarize_training(tracker, validation_row_count=None, threshold=None),
            "findings": sort_by_severity(findings),
        }
    )


def finalize_run(run: Run, data: TrainingData, deadline: Deadline) -> TrainResult:
    """Write the final model, report.html and run.json, and return the run's result."""
    machine.release_memory()
    tracker = TrainingTracker(run, data, deadline)
    best_record = select_best_checkpoint(tracker.checkpoint_records)
    if best_record or tracker.skips_training:
        if best_record:
            result, predictor = _select_final_model(tracker, best_record)
        else:
            result, predictor = _keep_warm_start_model(tracker)
        details = _build_validation_details(predictor, data.validation_sample)
    else:
        result = _build_result_without_model(tracker)
        details = ValidationDetails()
    status = "finished" if result.ok else "failed"
    state = tracker.state.model_copy(
        update={"status": status, "result": result, "details": details}
    )
    disk.write_text(run.path / "report.html", render_report_page(run, state))
    run.save_json("run.json", state)  # last, so that a run marked as finished has all its files
    return run.get_result(state)
