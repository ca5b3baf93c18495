"""The keywords of the Python API. Written by scripts/write_keywords.py: do not edit."""

from collections.abc import Sequence
from os import PathLike
from typing import Literal, TypedDict


class Keywords(TypedDict, total=False):
    quiet: bool


class ReadKeywords(Keywords, total=False):
    delimiter: str | None
    quote: Literal['"', "'", "none"] | None
    escape: Literal["double", "backslash"] | None
    encoding: str
    decimal: Literal[".", ","] | None
    date_order: Literal["dmy", "mdy", "ymd"] | None
    skip_lines: int | None
    no_header: bool
    na: str | Sequence[str]
    on_bad_row: Literal["error", "skip"]


class DataKeywords(ReadKeywords, total=False):
    positive: str | float | None
    weight: str | None
    group: str | None
    time: str | None
    drop: str | Sequence[str]
    categorical: str | Sequence[str]
    numeric: str | Sequence[str]
    text: str | Sequence[str]
    not_na: str | Sequence[str]


class CheckKeywords(DataKeywords, total=False):
    split: Literal["auto", "random", "last"]
    input: Literal["auto", "text", "cache"]
    shuffle_buffer: int
    batch_size: int | None
    strict: bool


class ScanKeywords(CheckKeywords, total=False):
    eval_fraction: float | None
    cache_dir: str | PathLike[str] | None
    seed: int
    force: bool


class TrainKeywords(ScanKeywords, total=False):
    epochs: float | None
    max_steps: int | None
    time_limit: str | float | None
    eval_every: int | None
    patience: int | None
    hidden_units: str | int | Sequence[int] | None
    dropout: float | None
    optimizer: Literal["muon", "adam", "adagrad", "proximal_adagrad", "ftrl", "sgd"] | None
    learning_rate: float | None
    l1: float
    l2: float
    class_weight: Literal["none", "balanced"]
    tune_threshold: Literal["f1", "balanced_accuracy", "accuracy"] | None
    warm_start: str | PathLike[str] | None
    freeze: bool
    cluster: bool
    cluster_timeout: float
    overwrite: bool


class DecisionKeywords(Keywords, total=False):
    threshold: str | float | None
    positive: str | float | None


class MonitorKeywords(ReadKeywords, DecisionKeywords, total=False):
    gate: str | Sequence[str]
    by: str | Sequence[str]
    may_change: str | Sequence[str]
    strict: bool


class EvaluateKeywords(MonitorKeywords, total=False):
    baseline: str | PathLike[str] | None


class MonitorWatchKeywords(MonitorKeywords, total=False):
    settle: float


class WatchKeywords(EvaluateKeywords, MonitorWatchKeywords, total=False):
    pass


class PredictKeywords(ReadKeywords, DecisionKeywords, total=False):
    explain: int
    keep: str | Sequence[str]
    force: bool


class ShardKeywords(ReadKeywords, total=False):
    label: str | None
    shards: int | None
    seed: int
