"""Every option, defined once. The CLI, the Python API and TOML files all fill these models."""

import codecs
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from tabular.errors import InputError, find_closest_match
from tabular.messages import Option
from tabular.util.disk import to_local_path

SECONDS_BY_UNIT = {"": 1, "s": 1, "m": 60, "h": 3_600}
# If one option of a pair is given directly, the config file's values for both are ignored.
MUTUALLY_EXCLUSIVE_OPTIONS = ({"epochs", "max_steps"}, {"eval_data", "eval_fraction"})


def _to_string_list(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple | set) else [value]
    return [str(item) for item in items]


def _split_on_commas(value: Any) -> Any:
    return str(value).split(",") if isinstance(value, str | int) else value


def _parse_duration(value: Any) -> Any:
    """Convert a string such as "90s", "10m" or "2h" to seconds. Other types pass through."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d*\.?\d+) *([smh]?)", value.strip().lower())
    if not match:
        raise ValueError("give a duration such as 90s, 10m or 2h")
    return float(match[1]) * SECONDS_BY_UNIT[match[2]]


def _to_absolute_path(value: Any) -> Any:
    return to_local_path(value).absolute() if isinstance(value, str | os.PathLike) else value


Seconds = Annotated[float, BeforeValidator(_parse_duration), Field(gt=0)]
StringTuple = Annotated[tuple[str, ...], BeforeValidator(_to_string_list)]
Label = Annotated[str, BeforeValidator(str)]
LocalPath = Annotated[Path, BeforeValidator(_to_absolute_path)]
LayerSizes = Annotated[
    tuple[PositiveInt, ...], BeforeValidator(_split_on_commas), Field(min_length=1)
]
DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalSeparator = Literal[".", ","]
ThresholdMetric = Literal["f1", "balanced_accuracy", "accuracy"]
OptimizerName = Literal["muon", "adam", "adagrad", "proximal_adagrad", "ftrl", "sgd"]


def define_option(default: Any, help_text: str, metavar: str | None = None, **bounds: Any) -> Any:
    """Return an option's field. The metavar "COL" also marks its values as column names."""
    return Field(default, description=help_text, title=metavar, **bounds)


def _drop_none_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


class Options(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        defer_build=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, ignoring None and `quiet`, which the interfaces apply themselves."""
        given = _drop_none_values(values)
        given.pop("quiet", None)
        try:
            return cls(**given)
        except ValidationError as error:
            raise cls._to_input_error(error) from None

    @classmethod
    def _to_input_error(cls, error: ValidationError) -> InputError:
        """Convert the first of pydantic's errors to an InputError that names the option."""
        details = error.errors()[0]
        cause = details.get("ctx", {}).get("error")
        if isinstance(cause, InputError):
            return cause
        name = str(details["loc"][0])
        suggestions = []
        if details["type"] == "missing":
            reason = "this option is required"
        elif details["type"] == "extra_forbidden":
            reason = "no such option"
            if closest_name := find_closest_match(name, cls.model_fields):
                suggestions.append(t"Did you mean {Option(closest_name)}?")
        else:
            reason = str(cause or details["msg"])
        return InputError(t"{Option(name)}: {reason}.", *suggestions, option=name)


class ReadOptions(Options):
    """Options for parsing files. Most override a format that is otherwise detected."""

    delimiter: str | None = define_option(None, "Field separator. Default: detected.", "CHAR")
    quote: Literal['"', "'", "none"] | None = define_option(
        None, "Quote character. Default: detected."
    )
    escape: Literal["double", "backslash"] | None = define_option(
        None, 'Escape of a quote in a quoted field: "" or \\". Default: detected.'
    )
    encoding: str = define_option("utf-8", "Text encoding.", "NAME")
    decimal: DecimalSeparator | None = define_option(
        None, "Decimal separator. Default: detected per column."
    )
    date_order: DateOrder | None = define_option(None, "How to read 01/02/03. Default: detected.")
    skip_lines: int | None = define_option(None, "Lines above the header. Default: detected.", ge=0)
    no_header: bool = define_option(False, "The file has no header; columns are c0, c1, ...")
    na: StringTuple = define_option(
        (), "An additional token for a missing value. Repeatable.", "TEXT"
    )
    on_bad_row: Literal["error", "skip"] = define_option("error", "Stop at a bad row, or skip it.")

    @property
    def referenced_columns(self) -> list[str]:
        """The column names in the values of all options whose metavar is "COL"."""
        column_names = []
        for option_name, field in type(self).model_fields.items():
            if field.title == "COL" and (value := getattr(self, option_name)):
                column_names += _to_string_list(value)
        return column_names

    @field_validator("delimiter")
    @classmethod
    def _validate_delimiter(cls, value: str) -> str:
        value = {"tab": "\t", "\\t": "\t"}.get(value, value)
        if len(value.encode()) != 1 or value in '"\r\n':
            raise ValueError('give one ASCII character, or "tab"')
        return value

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, value: str) -> str:
        try:
            "".encode(value)
        except LookupError:
            raise ValueError(f'there is no text encoding called "{value}"') from None
        return codecs.lookup(value).name


class DataOptions(ReadOptions):
    """Options that assign roles and types to columns."""

    label: str = define_option(..., "The column to predict.", "COL")
    positive: Label | None = define_option(None, "The positive class, for binary metrics.", "LABEL")
    weight: str | None = define_option(None, "The column of sample weights.", "COL")
    group: str | None = define_option(None, "Hold out whole groups, such as people.", "COL")
    time: str | None = define_option(None, "Hold out the latest rows by this column.", "COL")
    drop: StringTuple = define_option((), "Exclude a column. Repeatable.", "COL")
    categorical: StringTuple = define_option((), "Use a column as categorical. Repeatable.", "COL")
    numeric: StringTuple = define_option((), "Use a column as numeric. Repeatable.", "COL")
    text: StringTuple = define_option((), "Use a column as free text. Repeatable.", "COL")
    not_na: StringTuple = define_option(
        (), "A category or class, such as NA, that is not missing.", "TEXT"
    )


class CheckOptions(DataOptions):
    """Options for the validation split and the input pipeline."""

    split: Literal["auto", "random", "last"] = define_option(
        "auto", "Hold out random rows or the last rows; auto adapts to dependence between rows."
    )
    input: Literal["auto", "text", "cache"] = define_option(
        "auto", "Stream text, or a shuffled cache."
    )
    shuffle_buffer: int = define_option(10_000, "Shuffle buffer size for text input.", "ROWS", ge=1)
    batch_size: int | None = define_option(
        None, "Rows per step. Default: from the data's size.", ge=1
    )
    strict: bool = define_option(False, "Treat warnings as failures (exit 3).")

    @model_validator(mode="after")
    def _validate_split_options(self) -> Self:
        if bool(self.group) + bool(self.time) + (self.split != "auto") > 1:
            raise InputError(
                t"Give only one of {Option('split')}, {Option('group')} and {Option('time')}."
            )
        return self


class ScanOptions(CheckOptions):
    """Options for scanning and caching data, for `train` or for a custom Estimator."""

    eval_fraction: float | None = define_option(
        None, "Fraction of rows held out. Default: 0.1, or less for large data.", "F", gt=0, lt=1
    )
    cache_dir: LocalPath | None = define_option(
        None, "Keep the parsed rows here, for reuse.", "DIR"
    )
    seed: int = define_option(0, "Seed of the split, the shuffle and the weights.", ge=0, lt=2**32)
    force: bool = define_option(False, "Train even though a data check failed.")

    @property
    def has_validation_split(self) -> bool:
        """Whether rows are held out. For a custom Estimator, an option must request it."""
        return bool(self.eval_fraction or self.group or self.time or self.split == "last")


class TrainOptions(ScanOptions):
    model_dir: LocalPath = define_option(Path("runs/model"), "The run directory.", "RUN")
    epochs: float | None = define_option(
        None, "Passes over the data. Default: until early stopping.", gt=0, le=1e6
    )
    max_steps: int | None = define_option(None, "Steps to train, instead of --epochs.", ge=1)
    time_limit: Seconds | None = define_option(
        None, "Finish within this time, and keep the best model.", "90s|10m|2h"
    )
    eval_every: int | None = define_option(
        None, "Steps between evaluations. Default: an increasing interval.", "STEPS", ge=1
    )
    patience: int | None = define_option(
        None, "Evaluations without improvement before early stopping; 0 disables it.", ge=0
    )
    hidden_units: LayerSizes | None = define_option(
        None, "Layer sizes. Default: from the data.", "256,128"
    )
    dropout: float | None = define_option(
        None, "Fraction of units dropped in training.", "F", ge=0, lt=1
    )
    optimizer: OptimizerName | None = define_option(None, "The optimizer. Default: muon.")
    learning_rate: float | None = define_option(None, "The learning rate.", "R", gt=0)
    l1: float = define_option(0.0, "L1 strength, for proximal_adagrad and ftrl.", "F", ge=0)
    l2: float = define_option(0.0, "L2 strength, for proximal_adagrad and ftrl.", "F", ge=0)
    class_weight: Literal["none", "balanced"] = define_option("none", "Weight the classes equally.")
    tune_threshold: ThresholdMetric | None = define_option(
        None, "Choose the binary threshold that maximizes this metric on the validation set."
    )
    warm_start: LocalPath | None = define_option(None, "Start from this run's model.", "RUN")
    freeze: bool = define_option(False, "With --warm-start, train only the last layer.")
    cluster: bool = define_option(False, "Join the cluster that TF_CONFIG describes.")
    cluster_timeout: float = define_option(
        120.0, "Seconds to wait for a missing peer.", "SECONDS", gt=0
    )
    overwrite: bool = define_option(False, "Replace the run in --model-dir.")

    @property
    def has_validation_split(self) -> bool:
        return True

    @field_validator("optimizer", mode="before")
    @classmethod
    def _normalize_optimizer_name(cls, value: Any) -> str:
        name = str(value).lower().replace("-", "").replace("_", "")
        return "proximal_adagrad" if name == "proximaladagrad" else name

    @model_validator(mode="after")
    def _validate_training_options(self) -> Self:
        if self.epochs and self.max_steps:
            raise InputError(t"Give {Option('epochs')} or {Option('max_steps')}, not both.")
        if self.freeze and not self.warm_start:
            raise InputError(t"{Option('freeze')} needs {Option('warm_start')}.")
        if (self.l1 or self.l2) and self.optimizer not in ("proximal_adagrad", "ftrl"):
            raise InputError(
                t"{Option('l1')} and {Option('l2')} need the optimizer proximal_adagrad or ftrl."
            )
        return self


class DecisionOptions(Options):
    """Options that convert a binary classifier's probabilities to predictions."""

    threshold: str | None = define_option(
        None, "Decision threshold of the positive class: a number, f1, or 'precision>=0.9'.", "RULE"
    )
    positive: Label | None = define_option(None, "The positive class of a binary model.", "LABEL")


class MonitorOptions(ReadOptions, DecisionOptions):
    gate: StringTuple = define_option(
        (), "Exit 3 unless this holds, as in 'drift<0.3' or 'auc>=0.8'. Repeatable.", "RULE"
    )
    by: StringTuple = define_option(
        (), "Also score each value of a column, or DATE:week. Repeatable.", "COL"
    )
    may_change: StringTuple = define_option(
        (), "A change in this column is only a warning. Repeatable.", "COL"
    )
    strict: bool = define_option(False, "Treat warnings as failures (exit 3).")


class EvaluateOptions(MonitorOptions):
    baseline: LocalPath | None = define_option(
        None, "Exit 3 if worse than this run's model.", "RUN"
    )


class MonitorWatchOptions(MonitorOptions):
    settle: float = define_option(
        10.0, "With --watch, seconds a file must stay unchanged.", "SECONDS", ge=0
    )


class WatchOptions(EvaluateOptions, MonitorWatchOptions):
    pass


class PredictOptions(ReadOptions, DecisionOptions):
    explain: int = define_option(0, "Report each row's N largest feature attributions.", ge=0)
    keep: StringTuple = define_option((), "Copy this column to the output. Repeatable.", "COL")
    force: bool = define_option(False, "Predict even though the run failed its checks.")


class ShardOptions(ReadOptions):
    label: str | None = define_option(None, "Any column's name, to help find the header.", "COL")
    shards: int | None = define_option(
        None, "Number of files. Default: about 64 MB each.", ge=1, le=10_000
    )
    seed: int = define_option(0, "Seed of the shuffle.", ge=0)


def _merge_config_file(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the options in the TOML file `arguments["config"]`, overridden by `arguments`."""
    given = _drop_none_values(arguments)
    path = given.pop("config", None)
    if path is None:
        return given
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    file_options = {name.replace("-", "_"): value for name, value in table.items()}
    for exclusive_names in MUTUALLY_EXCLUSIVE_OPTIONS:
        if exclusive_names & given.keys():
            for name in exclusive_names:
                file_options.pop(name, None)
    return file_options | given


def parse_train_arguments(arguments: dict[str, Any]) -> tuple[Any, Any, TrainOptions]:
    """Return (data, eval_data, options), any of which may come from the `config` file."""
    arguments = _merge_config_file(arguments)
    data = arguments.pop("data", None)
    eval_data = arguments.pop("eval_data", None)
    options = TrainOptions.parse(arguments)
    if eval_data is not None and options.eval_fraction:
        raise InputError(t"Give {Option('eval_data')} or {Option('eval_fraction')}, not both.")
    return data, eval_data, options
