"""`export`: write a SavedModel in TensorFlow Serving's layout, OUTPUT/<version>/."""

import json
from pathlib import Path

from tabular.config import DecisionOptions
from tabular.errors import InputError
from tabular.messages import Option
from tabular.results import OutputResult
from tabular.run.predictor import Predictor
from tabular.util import disk


def run_export_command(
    predictor: Predictor, output: Path, options: DecisionOptions, force: bool
) -> OutputResult:
    predictor = predictor.apply_decision_options(options)
    predictor.raise_if_failed(force)
    if output.exists() and not output.is_dir():
        raise InputError(f"{output} is a file.", t"Pass a directory as {Option('output')}.")
    from tabular.estimator.export import write_saved_model

    versions = [int(path.name) for path in output.glob("*") if path.name.isdecimal()]
    version_directory = output / str(max(versions, default=0) + 1)
    # The write is atomic so that a server that polls `output` never loads an incomplete model.
    with disk.write_atomically(version_directory) as temporary_directory:
        signature = write_saved_model(temporary_directory, predictor)
        (temporary_directory / "signature.json").write_text(json.dumps(signature, indent=1))
    return OutputResult(
        model_dir=str(predictor.run.path),
        step=predictor.checkpoint_record.step,
        output=str(version_directory),
        threshold=predictor.threshold,
        positive_class=predictor.positive_label,
        findings=predictor.get_findings(),
    )
