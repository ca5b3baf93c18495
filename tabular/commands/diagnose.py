"""`diagnose`: analyze a run, an Estimator's model directory, or a saved console log."""

from pathlib import Path
from typing import Any

from tabular.commands.check import run_check_command
from tabular.config import CheckOptions
from tabular.data.files import reader
from tabular.data.files.logs import TrainingLog, read_training_log
from tabular.errors import InputError
from tabular.findings import Finding, make_finding, sort_by_severity
from tabular.messages import Option
from tabular.results import DiagnoseResult, Result
from tabular.run.directory import Run
from tabular.validation import training_log


def _collect_run_findings(run: Run, data_findings: list[Finding]) -> list[Finding]:
    """Return the stored findings of `run`. `data_findings` replace those with the same code."""
    state = run.load_state()
    replaced_codes = {finding.code for finding in data_findings}
    findings = [finding for finding in state.result.findings if finding.code not in replaced_codes]
    findings += data_findings
    if state.status == "training":
        message = f"Training has not finished: it is at step {run.get_last_step():,}."
        findings.append(
            make_finding("run_unfinished", "warn", message, "Run `train` again to resume.")
        )
    return sort_by_severity(findings)


def _load_training_log(path: Path, encoding: str) -> TrainingLog:
    """Read the event files in the directory `path`, or the console log at `path`."""
    if not path.exists():
        raise InputError(f"{path}: no such run, model directory or log file.")
    if path.is_dir():
        from tabular.estimator.events import read_event_files

        log = read_event_files(path)
        expected_content = "event files with a loss"
    else:
        log = read_training_log(path, encoding)
        expected_content = "lines such as `loss = 0.6, step = 100`"
    if not (log.losses or log.evaluations or log.has_non_finite_loss):
        raise InputError(f"{path} holds no {expected_content}, so there is nothing to diagnose.")
    return log


def run_diagnose_command(
    path: Path, data: reader.DataInput | None, raw_options: dict[str, Any]
) -> DiagnoseResult:
    """Diagnose the run at `path`, and check its training `data` if that is given.

    `raw_options` are unparsed CheckOptions, in which `label` is required only with `data`.
    Their `shuffle_buffer` and `batch_size` describe the diagnosed run.
    """
    label = raw_options.get("label")
    if (data is None) != (label is None):
        raise InputError(t"{Option('data')} and {Option('label')} must be given together.")
    run = Run(path)
    options = CheckOptions.parse(raw_options | {"label": label or ""})
    log = None if run.exists else _load_training_log(run.path, options.encoding)
    check_result = Result() if data is None else run_check_command(data, None, options)

    base_result: Result
    if log is None:
        base_result = run.get_result(run.load_state())
        findings = _collect_run_findings(run, check_result.findings)
        causes = training_log.infer_causes(findings) or None
    else:
        base_result = check_result
        findings, causes = training_log.diagnose_log(log, check_result.findings)
    diagnosis = {"findings": findings, "causes": causes, "strict": options.strict}
    return DiagnoseResult(**dict(base_result) | diagnosis)
