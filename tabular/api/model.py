"""A trained model."""

from typing import Unpack, overload

import pandas as pd

from tabular import config
from tabular.api.decorators import wrap_api_call
from tabular.api.keywords import (
    DecisionKeywords,
    EvaluateKeywords,
    Keywords,
    MonitorKeywords,
    PredictKeywords,
)
from tabular.commands import evaluate, export, monitor, predict, report
from tabular.commands.recording import record_result
from tabular.data.files.paths import PathLike
from tabular.data.files.reader import DataInput
from tabular.delegation import call_with_tensorflow
from tabular.findings import Finding
from tabular.model.attribution import build_reference_row
from tabular.results import EvaluateResult, MonitorResult, OutputResult, PredictResult
from tabular.run.directory import Run
from tabular.run.predictor import Predictor
from tabular.scores import Metrics
from tabular.util.disk import to_local_path


class Model:
    """A trained model, held in memory. It is thread-safe, and can be pickled.

    `tabular.train` and `tabular.load` return one. Its methods take `data` in any form that
    `tabular.train` accepts, and `quiet=True` to hide progress bars and log messages.

    Attributes:
        model_dir: The run directory.
        schema: The types and encodings of the columns.
        result: The TrainResult of the run.
    """

    def __init__(self, model_dir: PathLike) -> None:
        self.__setstate__(Predictor(Run(model_dir)))

    def __getstate__(self) -> Predictor:
        return self._predictor

    def __setstate__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._run = predictor.run
        self._scorer = predict.InMemoryScorer(predictor)
        self.model_dir = self._run.path
        self.schema = predictor.schema
        self.result = self._run.get_result(predictor.state)

    @property
    def classes(self) -> list[str] | list[int] | list[float] | list[bool]:
        """The classes, in the label's type and in the order of the probability columns."""
        return self.schema.typed_classes

    @property
    def metrics(self) -> Metrics:
        """The metrics on the validation set, which also selected the checkpoint."""
        return self.result.metrics

    @property
    def findings(self) -> list[Finding]:
        """The results of the checks of the training data and of the training."""
        return self.result.findings

    @property
    def importance(self) -> dict[str, float]:
        """The increase in validation log loss when a column is shuffled, for the top columns."""
        return self.result.importance

    @property
    def typical_row(self) -> dict[str, float | str | None]:
        """The reference row from which `predict(explain=N)` measures feature attributions."""
        return build_reference_row(self.schema, self._predictor.profile)

    def __repr__(self) -> str:
        return repr(self.result)

    def _repr_html_(self) -> str:
        return self.result._repr_html_()

    @wrap_api_call
    def evaluate(self, data: DataInput, **options: Unpack[EvaluateKeywords]) -> EvaluateResult:
        """Compute metrics and drift on labelled data, and record them in the run's history.

        Args:
            data: Rows with the model's features and its label.
            **options: The options of `tabular evaluate`, such as `gate`, `by` and `baseline`.

        Returns:
            The metrics and findings. A failed gate does not raise; it sets `ok` to False.

        Raises:
            InputError: The data cannot be read, or an option is invalid.
        """
        parsed_options = config.EvaluateOptions.parse(options)
        result = evaluate.run_evaluate_command(self._predictor, data, parsed_options)
        return record_result(self._run, result)

    @wrap_api_call
    def monitor(self, data: DataInput, **options: Unpack[MonitorKeywords]) -> MonitorResult:
        """Measure drift and estimate metrics without labels, and record them in the run's history.

        Args:
            data: Rows with the model's features.
            **options: The options of `tabular monitor`, such as `gate`, `by` and `may_change`.

        Returns:
            The drift, estimated metrics and findings. A broken column or a failed gate does not
            raise; it sets `ok` to False.

        Raises:
            InputError: The data cannot be read, or an option is invalid.
        """
        parsed_options = config.MonitorOptions.parse(options)
        result = monitor.run_monitor_command(self._predictor, data, parsed_options)
        return record_result(self._run, result)

    @overload
    def predict(
        self, data: DataInput, output: None = None, **options: Unpack[PredictKeywords]
    ) -> pd.DataFrame: ...

    @overload
    def predict(
        self, data: DataInput, output: PathLike, **options: Unpack[PredictKeywords]
    ) -> PredictResult: ...

    @wrap_api_call
    def predict(
        self, data: DataInput, output: PathLike | None = None, **options: Unpack[PredictKeywords]
    ) -> pd.DataFrame | PredictResult:
        """Predict the class and the class probabilities of each row.

        Args:
            data: Rows with the model's features.
            output: A .csv, .parquet or .jsonl path or URL to stream the predictions to.
            **options: The options of `tabular predict`, such as `keep`, `explain` and `threshold`.

        Returns:
            Without `output`, a DataFrame with one row per input row: the `keep` columns,
            `prediction`, a `probability_<class>` per class, and `reason_<n>` and `effect_<n>` for
            `explain`. With `output`, a PredictResult with the row counts and findings.

        Raises:
            CheckFailed: The run failed its checks, and `force` is not set.
            InputError: The data cannot be read, `output` cannot be written, or an option is
                invalid.
        """
        parsed_options = config.PredictOptions.parse(options)
        if output is None:
            check_data = not options.get("quiet")  # the checks only log warnings
            return self._scorer.predict_frame(data, parsed_options, check_data)
        return predict.predict_to_file(self._predictor, data, output, parsed_options)

    @wrap_api_call
    def export(
        self, output: PathLike, force: bool = False, **options: Unpack[DecisionKeywords]
    ) -> OutputResult:
        """Write a SavedModel for TensorFlow Serving.

        Args:
            output: The directory in which to create the next numbered version.
            force: Whether to export a run that failed its checks.
            **options: The `threshold` and the `positive` class of a binary model.

        Returns:
            A result whose `output` is the directory of the new version.

        Raises:
            CheckFailed: The run failed its checks, and `force` is not set.
            InputError: `output` cannot be written, or an option is invalid.
        """
        parsed_options = config.DecisionOptions.parse(options)
        return call_with_tensorflow(
            export.run_export_command, self._predictor, to_local_path(output), parsed_options, force
        )

    @wrap_api_call
    def report(self, output: PathLike | None = None, **options: Unpack[Keywords]) -> OutputResult:
        """Regenerate the HTML report, including the evaluations since training.

        Args:
            output: An .html path. Defaults to report.html in the run directory.
            **options: Only `quiet`.

        Returns:
            A result whose `output` is the path of the report.

        Raises:
            InputError: The run directory cannot be read, or `output` cannot be written.
        """
        config.Options.parse(options)  # rejects unknown keywords
        return report.write_report(self._run, to_local_path(output) if output else None)
