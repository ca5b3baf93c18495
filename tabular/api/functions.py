"""The functions of the public API. The commands that need a model are methods of Model."""

from collections.abc import Iterator
from typing import Literal, Unpack, overload

from tabular import config
from tabular.api import keywords
from tabular.api.decorators import wrap_api_call
from tabular.api.model import Model
from tabular.commands.check import run_check_command
from tabular.commands.diagnose import run_diagnose_command
from tabular.commands.shard import run_shard_command
from tabular.commands.train import run_train_command
from tabular.commands.watch import watch_run
from tabular.config import parse_train_arguments
from tabular.data.files.paths import PathLike
from tabular.data.files.reader import DataInput, to_path_patterns
from tabular.delegation import call_with_tensorflow
from tabular.errors import translate_os_errors
from tabular.results import CheckResult, DiagnoseResult, EvaluateResult, MonitorResult, ShardResult
from tabular.run.directory import Run
from tabular.util import progress
from tabular.util.disk import to_local_path


@translate_os_errors()
def load(model_dir: PathLike) -> Model:
    """Load the best checkpoint of a run. This does not need TensorFlow.

    Args:
        model_dir: The run directory.

    Returns:
        The model, which no longer depends on the directory to predict.

    Raises:
        InputError: `model_dir` is not a run, is damaged, or has no checkpoint yet.
    """
    return Model(model_dir)


@wrap_api_call
def check(
    data: DataInput,
    label: str,
    eval_data: DataInput | None = None,
    **options: Unpack[keywords.CheckKeywords],
) -> CheckResult:
    """Profile and validate data without training.

    Args:
        data: A path, glob or URL, a list of them, a DataFrame, an Arrow table or a list of dicts.
        label: The column to predict.
        eval_data: Separate validation data, in any form that `data` accepts.
        **options: The options of `tabular check`, with underscores. `quiet` hides progress.

    Returns:
        The column statistics and findings. A failed check does not raise; it sets `ok` to False.

    Raises:
        InputError: The data cannot be read, or an option is invalid.

    >>> result = check([{"x": n, "y": "same"} for n in range(9)], label="y")
    >>> result.ok, result.findings[0].code
    (False, 'label_single_class')
    """
    parsed_options = config.CheckOptions.parse({"label": label, **options})
    return run_check_command(data, eval_data, parsed_options)


@wrap_api_call
def train(
    data: DataInput | None = None,
    label: str | None = None,
    model_dir: PathLike | None = None,
    *,
    eval_data: DataInput | None = None,
    config: PathLike | None = None,
    **options: Unpack[keywords.TrainKeywords],
) -> Model:
    """Train a model, or resume or extend the run in `model_dir`.

    Args:
        data: A path, glob or URL, a list of them, a DataFrame, an Arrow table or a list of dicts.
        label: The column to predict.
        model_dir: The run directory. Defaults to "runs/model".
        eval_data: Separate validation data. By default, a part of `data` is held out.
        config: A TOML file that may set any other argument. Direct arguments override it.
        **options: The options of `tabular train`, with underscores. `quiet` hides progress.

    Returns:
        The trained model.

    Raises:
        CheckFailed: A check of the data or of the training failed. See its `findings`.
        InputError: The data cannot be read, or an option is invalid.

    >>> rows = [{"hours": n % 10, "passed": n % 10 > 4} for n in range(200)]
    >>> model = train(rows, "passed", "runs/exam", max_steps=50, quiet=True)
    >>> model.predict([{"hours": 1}, {"hours": 8}]).prediction.tolist()
    [False, True]
    """
    arguments = {
        "data": data,
        "label": label,
        "model_dir": model_dir,
        "eval_data": eval_data,
        "config": config,
        **options,
    }
    result = call_with_tensorflow(run_train_command, *parse_train_arguments(arguments))
    return Model(str(result.model_dir))


@wrap_api_call
def diagnose(
    path: PathLike,
    data: DataInput | None = None,
    label: str | None = None,
    **options: Unpack[keywords.CheckKeywords],
) -> DiagnoseResult:
    """Find the problems of a training run, and their likely causes.

    Args:
        path: A run directory, the model directory of any Estimator, or a saved console log.
        data: The run's training data, to confirm or rule out causes. Requires `label`.
        label: The label column of `data`.
        **options: The options of `tabular diagnose`, with underscores. `shuffle_buffer` and
            `batch_size` are the values that the diagnosed run used.

    Returns:
        The findings and their `causes`. A failed check does not raise; it sets `ok` to False.

    Raises:
        InputError: `path` has no loss values, `data` cannot be read, or an option is invalid.
    """
    return call_with_tensorflow(
        run_diagnose_command, to_local_path(path), data, {"label": label, **options}
    )


@wrap_api_call
def shard(
    data: DataInput, output: PathLike, **options: Unpack[keywords.ShardKeywords]
) -> ShardResult:
    """Shuffle data globally, and write it as CSV files that each have a header.

    Args:
        data: The rows to shuffle, in any form that `train` accepts.
        output: A new or empty directory.
        **options: The options of `tabular shard`, with underscores, such as `shards` and `seed`.

    Returns:
        The numbers of rows and files written.

    Raises:
        InputError: `output` is not empty, the data cannot be read, or an option is invalid.
    """
    return run_shard_command(data, to_local_path(output), config.ShardOptions.parse(options))


@overload
def watch(
    model_dir: PathLike,
    data: DataInput,
    labelled: Literal[True] = True,
    **options: Unpack[keywords.WatchKeywords],
) -> Iterator[EvaluateResult]: ...


@overload
def watch(
    model_dir: PathLike, data: DataInput, labelled: bool, **options: Unpack[keywords.WatchKeywords]
) -> Iterator[MonitorResult]: ...


@wrap_api_call
def watch(
    model_dir: PathLike,
    data: DataInput,
    labelled: bool = True,
    **options: Unpack[keywords.WatchKeywords],
) -> Iterator[MonitorResult]:
    """Evaluate or monitor each new checkpoint of a run and each new file.

    Args:
        model_dir: The run directory, which may still be training.
        data: The paths, directories, globs or URLs to poll.
        labelled: Whether to run `evaluate`, which needs labels, or `monitor`.
        **options: The options of that command, with underscores, and `settle`.

    Returns:
        An infinite iterator of results. An unreadable file gives a failed `bad_file` finding.

    Raises:
        InputError: An option is invalid, or the run has no model and is not training. The
            iterator raises the errors that depend on the run.
    """
    options_class = config.WatchOptions if labelled else config.MonitorWatchOptions
    parsed_options = options_class.parse(options)
    results = watch_run(Run(model_dir), to_path_patterns(data), parsed_options)
    return progress.iterate_quietly(results, bool(options.get("quiet")))
