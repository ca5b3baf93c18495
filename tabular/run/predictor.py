"""A run's model, loaded for prediction."""

import tempfile
from pathlib import Path
from typing import Any

from tabular.config import DecisionOptions
from tabular.data.scan.describe import resolve_positive_class
from tabular.data.scan.seen_rows import UNRECORDED_ROWS, SeenRows
from tabular.data.values.encode import Batch, Encoder
from tabular.errors import InputError, format_names
from tabular.findings import Finding, make_finding, select_failures
from tabular.history import CheckpointRecord
from tabular.messages import Option
from tabular.metrics.accumulator import PredictionBatch, select_positive_class_index
from tabular.metrics.threshold import ThresholdRule, predict_class_indices
from tabular.model.ensemble import Ensemble
from tabular.model.network import Network
from tabular.results import CheckFailed, TrainResult
from tabular.run.directory import Run
from tabular.run.stored_model import StoredModel
from tabular.validation import gates


class Predictor:
    """The model of `record` (by default, the run's best), with its encoder and threshold.

    Everything is held in memory, so later changes to the run directory do not affect it.
    """

    def __init__(self, run: Run, record: CheckpointRecord | None = None) -> None:
        self.run = run
        # An overwrite can replace the run between two reads. Any other error recurs on the retry.
        try:
            self._load_files(record)
            should_retry = self.state is not run.load_state()
        except InputError:
            should_retry = True
        if should_retry:
            self._load_files(record)

    def _load_files(self, record: CheckpointRecord | None) -> None:
        run = self.run
        self.state = run.load_state()
        self.schema = run.load_schema()
        self.checkpoint_record = record or run.get_best_checkpoint()
        self.profile = run.load_profile()
        self.encoder = Encoder(self.schema)
        self.positive_index = select_positive_class_index(self.profile.labels, self.schema.positive)
        self.threshold = self.checkpoint_record.threshold
        self._threshold_findings: list[Finding] = []

        model = run.load_model(self.checkpoint_record.step)
        scaling = run.load_scaling()
        members = [
            Network(self.schema, scaling, self.state.hyperparameters, weights)
            for weights in model.member_weights
        ]
        self.ensemble = Ensemble(members, model.averaging_weights)
        self.validation_ranks = model.validation_ranks

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the files of a run, which later releases migrate and any Python can read."""
        model = StoredModel(
            [member.weights for member in self.ensemble.members],
            self.ensemble.averaging_weights,
            self.validation_ranks,
        )
        with tempfile.TemporaryDirectory() as directory:
            run = Run(directory)
            run.save_json("run.json", self.state)
            run.save_json("schema.json", self.schema)
            run.save_json("profile.json", self.profile)
            run.save_arrays("scaling.npz", self.ensemble.scaling._asdict())
            run.save_model(self.checkpoint_record.step, model)
            paths = filter(Path.is_file, run.path.rglob("*"))
            files = {str(path.relative_to(run.path)): path.read_bytes() for path in paths}
        return unpickled, (str(self.run.path), files, self.checkpoint_record.model_dump_json())

    @property
    def positive_label(self) -> str | None:
        return None if self.positive_index is None else self.schema.classes[self.positive_index]

    def apply_decision_options(self, options: DecisionOptions) -> Predictor:
        """Return this model with the threshold and positive class in `options`."""
        if options.threshold is None and options.positive is None:
            return self
        predictor = object.__new__(Predictor)  # copy.copy would write files, through __reduce__
        vars(predictor).update(vars(self))
        if options.positive is not None:
            positive_class = resolve_positive_class(self.schema, self.encoder, options.positive)
            predictor.schema = self.schema.model_copy(update={"positive": positive_class})
            predictor.positive_index = self.schema.classes.index(positive_class)
        if predictor.positive_index != self.positive_index:
            if self.validation_ranks:
                predictor.validation_ranks = self.validation_ranks.swap_classes()
            if self.threshold is not None:
                predictor.threshold = 1 - self.threshold
        if options.threshold is not None:
            predictor._set_threshold(options.threshold)
        return predictor

    def _set_threshold(self, expression: str) -> None:
        """Set the threshold from a probability, or from a rule such as "recall>=0.9"."""
        rule = ThresholdRule.from_expression(expression)
        if self.positive_label is None:
            classes = format_names(self.schema.classes)
            raise InputError(
                t"{Option('threshold')} needs two classes, and this model has {classes}."
            )
        if not rule.objective_metric:
            self.threshold = rule.bound_or_threshold
        elif self.validation_ranks:
            operating_point = rule.select_operating_point(self.validation_ranks)
            self.threshold = operating_point.threshold
            self._threshold_findings = [
                gates.check_threshold_support(expression, operating_point, self.positive_label)
            ]
        else:
            raise InputError(
                f"{self.run.path} stores no validation scores of both classes.",
                t"Train it again, or pass a number as {Option('threshold')}: the `curves` of an "
                t"`evaluate` result list candidates.",
            )

    def load_seen_rows(self) -> SeenRows:
        """Read the hashes of the rows that the model was trained on, which scoring does not need.

        They are unknown if the run was removed or replaced after this model was loaded.
        """
        state = self.state
        if not self.run.exists:
            return UNRECORDED_ROWS
        stored_state = self.run.load_state()
        if (stored_state.digests, stored_state.split) != (state.digests, state.split) or (
            self.run.load_schema().columns != self.schema.columns
        ):
            return UNRECORDED_ROWS
        step = self.checkpoint_record.step
        training = state.result.training
        is_refitted = training is not None and step > training["steps"]
        return self.run.load_recorded_rows().get_seen_rows(step, is_refitted)

    def get_encoder(self, na: tuple[str, ...]) -> Encoder:
        """Return an encoder that also treats the tokens in `na` as missing."""
        return Encoder(self.schema, na=na) if na else self.encoder

    def predict(self, batch: Batch) -> PredictionBatch:
        probabilities = self.ensemble.predict_probabilities(batch)
        predicted = predict_class_indices(probabilities, self.positive_index, self.threshold)
        return PredictionBatch(probabilities, predicted, batch.labels, batch.weights)

    def get_findings(self) -> list[Finding]:
        """Return the findings about the threshold and about the run's status."""
        return self._threshold_findings + self._check_run_status()

    def _check_run_status(self) -> list[Finding]:
        if self.state.status == "finished":
            return []
        if self.state.status == "failed":
            failures = select_failures(self.state.result.findings)
            codes = ", ".join(finding.code for finding in failures)
            message = f"This model comes from a run that failed its checks: {codes}."
            return [make_finding("run_failed", "warn", message, "See `tabular diagnose`.")]
        step = self.checkpoint_record.step
        message = f"Training has not finished; this is the model of step {step:,}."
        advice = "Wait, or run `train` again to resume."
        return [make_finding("run_unfinished", "warn", message, advice)]

    def raise_if_failed(self, force: bool) -> None:
        """Raise CheckFailed if the run failed a check, unless `force` is set."""
        failures = select_failures(self.state.result.findings)
        if force or not failures:
            return
        finding = make_finding(
            "run_failed",
            "fail",
            f"{self.run.path} failed its checks, so its model is unreliable.",
            t"Train again, or pass {Option('force', True)}.",
        )
        raise CheckFailed(TrainResult(model_dir=str(self.run.path), findings=[finding, *failures]))


def unpickled(run_path: str, files: dict[str, bytes], record_json: str) -> Predictor:
    """Rebuild a pickled Predictor. Released pickles name this function: never move or rename it."""
    with tempfile.TemporaryDirectory() as directory:
        for name, content in files.items():
            path = Path(directory, name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        predictor = Predictor(Run(directory), CheckpointRecord.model_validate_json(record_json))
    predictor.run = Run(run_path)
    return predictor
