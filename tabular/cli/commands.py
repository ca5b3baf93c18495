"""The click commands. Each imports its implementation lazily, so that --help is fast."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from tabular import __version__, config
from tabular.cli.options import MultiPathCommand, MultiPathOption, add_model_options
from tabular.cli.printing import print_result
from tabular.errors import CHECK_FAILED_EXIT_CODE, InputError, Interrupted
from tabular.messages import Option
from tabular.util import optional
from tabular.util.disk import to_local_path

if TYPE_CHECKING:
    from tabular.results import Result
    from tabular.run.predictor import Predictor

PATH_TYPE = click.Path()
run_argument = click.argument("run", type=PATH_TYPE)
data_argument = click.argument("data", nargs=-1, required=True, type=PATH_TYPE)
eval_data_option = click.option("--eval-data", cls=MultiPathOption, help="Separate held-out data.")
force_option = click.option("--force", is_flag=True, help="Use a run that failed its checks.")


def _load_predictor(run: str) -> Predictor:
    from tabular.run.directory import Run
    from tabular.run.predictor import Predictor

    return Predictor(Run(run))


def _run_evaluate_or_monitor(
    run: str, data: tuple[str, ...], watch: bool, options: config.MonitorWatchOptions
) -> Result | Iterator[Result]:
    """Return one result or, with `watch`, an infinite iterator of results."""
    from tabular.commands.recording import record_result
    from tabular.commands.watch import evaluate_or_monitor, watch_run
    from tabular.run.directory import Run

    if watch:
        return watch_run(Run(run), list(data), options)
    if "settle" in options.model_fields_set:
        raise InputError(t"{Option('settle')} needs {Option('watch')}.")
    return record_result(Run(run), evaluate_or_monitor(_load_predictor(run), data, options))


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__)
def tabular() -> None:
    """A classifier for CSV files too big for memory.

    DATA is one or more files, directories or globs, also s3:// or gs://. RUN is a run directory.

    Exit codes: 0 done, 1 a bug, 2 bad input, 3 a check or a gate failed.
    """


def register_command(function: Callable[..., Result | Iterator[Result]]) -> click.Command:
    """Register `function` as a command that has --json and --quiet, and prints its results.

    A single result determines the exit code. An iterator is printed until a signal arrives or
    stdout is closed, and the exit code is 0.
    """

    @tabular.command(cls=MultiPathCommand)
    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
    @click.option("--quiet", is_flag=True, help="Show no progress.")
    @wraps(function)
    def run_command(as_json: bool, quiet: bool, **arguments: Any) -> int:
        from tabular.util import progress

        with progress.hide_output(quiet):
            output = function(**arguments)
            if not isinstance(output, Iterator):
                print_result(output, as_json)
                return 0 if output.ok else CHECK_FAILED_EXIT_CODE
            with suppress(KeyboardInterrupt, Interrupted):
                for result in output:
                    if not print_result(result, as_json):
                        break
        return 0

    return run_command


@register_command
@data_argument
@add_model_options(config.CheckOptions)
@eval_data_option
def check(data: tuple[str, ...], eval_data: list[str] | None, **options: Any) -> Result:
    """Profile and validate data."""
    from tabular.commands.check import run_check_command

    return run_check_command(data, eval_data, config.CheckOptions.parse(options))


@register_command
@click.argument("data", nargs=-1, type=PATH_TYPE)
@eval_data_option
@add_model_options(config.TrainOptions)
@click.option(
    "--config", type=PATH_TYPE, metavar="FILE.toml", help="Read options from a TOML file."
)
def train(data: tuple[str, ...], **options: Any) -> Result:
    """Train a model, or resume or extend a run."""
    start_time = time.monotonic()  # the imports count toward a time limit
    arguments = config.parse_train_arguments(options | {"data": data or None})
    optional.require_tensorflow()  # before the imports, which delegation would repeat
    from tabular.commands.train import run_train_command

    return run_train_command(*arguments, start_time)


@register_command
@run_argument
@data_argument
@click.option("--watch", is_flag=True, help="Evaluate each new checkpoint and file, until stopped.")
@add_model_options(config.WatchOptions)
def evaluate(
    run: str, data: tuple[str, ...], watch: bool, **options: Any
) -> Result | Iterator[Result]:
    """Compute a model's metrics on labelled data."""
    return _run_evaluate_or_monitor(run, data, watch, config.WatchOptions.parse(options))


@register_command
@run_argument
@data_argument
@click.option("--watch", is_flag=True, help="Check each new checkpoint and file, until stopped.")
@add_model_options(config.MonitorWatchOptions)
def monitor(
    run: str, data: tuple[str, ...], watch: bool, **options: Any
) -> Result | Iterator[Result]:
    """Detect drift and estimate metrics, without labels."""
    return _run_evaluate_or_monitor(run, data, watch, config.MonitorWatchOptions.parse(options))


@register_command
@run_argument
@data_argument
@click.option(
    "--output", required=True, type=PATH_TYPE, metavar="FILE", help=".csv, .parquet or .jsonl"
)
@add_model_options(config.PredictOptions)
def predict(run: str, data: tuple[str, ...], output: str, **options: Any) -> Result:
    """Write a prediction for each row."""
    from tabular.commands.predict import predict_to_file

    parsed_options = config.PredictOptions.parse(options)
    return predict_to_file(_load_predictor(run), data, output, parsed_options)


@register_command
@click.argument("path", metavar="RUN|ESTIMATOR_DIR|LOG_FILE", type=PATH_TYPE)
@click.option(
    "--data", cls=MultiPathOption, help="The run's training data, to confirm or rule out causes."
)
@add_model_options(config.CheckOptions)
def diagnose(path: str, data: list[str] | None, **options: Any) -> Result:
    """Find the causes of a failed run, of any Estimator."""
    from tabular.commands.diagnose import run_diagnose_command

    return run_diagnose_command(to_local_path(path), data, options)


@register_command
@run_argument
@click.option("--output", type=PATH_TYPE, metavar="FILE", help="Default: report.html in the run.")
def report(run: str, output: str | None) -> Result:
    """Write a run's HTML report."""
    from tabular.commands.report import write_report
    from tabular.run.directory import Run

    return write_report(Run(run), to_local_path(output) if output else None)


@register_command
@data_argument
@click.option(
    "--output", required=True, type=PATH_TYPE, metavar="DIR", help="A new or empty directory."
)
@add_model_options(config.ShardOptions)
def shard(data: tuple[str, ...], output: str, **options: Any) -> Result:
    """Write globally shuffled CSV shards, each with a header."""
    from tabular.commands.shard import run_shard_command

    return run_shard_command(data, to_local_path(output), config.ShardOptions.parse(options))


@register_command
@run_argument
@click.option(
    "--output",
    required=True,
    type=PATH_TYPE,
    metavar="DIR",
    help="Where to add a numbered version.",
)
@add_model_options(config.DecisionOptions)
@force_option
def export(run: str, output: str, force: bool, **options: Any) -> Result:
    """Write a SavedModel for TensorFlow Serving."""
    from tabular.commands.export import run_export_command

    return run_export_command(
        _load_predictor(run), to_local_path(output), config.DecisionOptions.parse(options), force
    )


@tabular.command()
@run_argument
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", default=8501, show_default=True, type=click.IntRange(0, 65535))
@add_model_options(config.DecisionOptions)
@force_option
def serve(run: str, host: str, port: int, force: bool, **options: Any) -> None:
    """Serve predictions with TensorFlow Serving's REST API."""
    try:
        from tabular.commands.serve import run_server
    except ModuleNotFoundError as error:
        raise InputError(f"{error}.", "Install the `serve` extra: pip install '.[serve]'") from None
    with suppress(KeyboardInterrupt, Interrupted):
        predictor = _load_predictor(run)
        predictor = predictor.apply_decision_options(config.DecisionOptions.parse(options))
        run_server(predictor, host, port, force)


@register_command
def doctor() -> Result:
    """Check this machine's packages and resources."""
    from tabular.commands.doctor import run_doctor_command

    return run_doctor_command()


@tabular.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the shell completion script: eval "$(tabular completion bash)"."""
    from click.shell_completion import shell_complete

    shell_complete(tabular, {}, "tabular", "_TABULAR_COMPLETE", f"{shell}_source")
