"""`report`: regenerate the HTML report, including the evaluations since training."""

from pathlib import Path

from tabular.data.files import paths
from tabular.errors import InputError
from tabular.messages import Option
from tabular.results import OutputResult
from tabular.run.directory import Run
from tabular.run.report_page import render_report_page
from tabular.util import disk


def write_report(run: Run, output: Path | None) -> OutputResult:
    path = output or run.path / "report.html"
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(t"{Option('output', str(path))}: the name must end in .html.")
    paths.validate_output_location(paths.resolve_location(path), [])
    disk.write_text(path, render_report_page(run, run.load_state()))
    return OutputResult(model_dir=str(run.path), output=str(path))
