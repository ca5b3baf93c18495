"""The types of the metrics and summaries in results. Their field names are JSON keys."""

from typing import TypedDict

from pydantic import BaseModel

Metrics = dict[str, float | None]
Intervals = dict[str, list[float]]  # the [lower, upper] 95% confidence interval of each metric
CurvePoints = list[list[float]]  # [x, y] pairs


class ClassCurves(TypedDict):
    """The ROC and precision-recall curves of one class."""

    roc: CurvePoints
    pr: CurvePoints
    thresholds: list[float]  # one for each point, except the origin of the ROC curve


class Curves(TypedDict):
    by_class: dict[str, ClassCurves]
    calibration: CurvePoints


class Scores(BaseModel):
    """The classification metrics of a model on labelled rows.

    Attributes:
        rows: The number of rows.
        labels: The row count of each class.
        metrics: The value of each metric, or None where it is undefined.
        intervals: The 95% confidence interval of each metric that has one.
        positive_class: The positive class of a binary model.
        per_class: The metrics of each class.
        confusion_matrix: Counts indexed by [actual class][predicted class].
        curves: The ROC, precision-recall and calibration curves.
    """

    rows: int = 0
    labels: dict[str, int] | None = None
    metrics: Metrics = {}
    intervals: Intervals | None = None
    positive_class: str | None = None
    per_class: dict[str, dict[str, int | float | None]] | None = None
    confusion_matrix: list[list[int | float]] | None = None
    curves: Curves | None = None


class SliceSummary(TypedDict):
    """The metrics on the rows that share one value, or one range of values, of a column."""

    rows: int
    metrics: Metrics
    intervals: Intervals


class BaselineSummary(TypedDict):
    """A paired comparison with a baseline model. Differences are this model minus the baseline."""

    model_dir: str
    metrics: Metrics  # on all rows
    compared_rows: int  # of the differences, which leave out rows that a model was trained on
    log_loss_difference: float
    accuracy_difference: float
    intervals: Intervals


class TrainingSummary(TypedDict):
    input: str
    steps: int
    epochs: float
    batch_size: int
    hidden_units: list[int]
    train_rows: int
    held_out_rows: int | None
    rows_per_second: float | None
    stopped_early: bool
    stop_reason: str
    threshold: float | None


class SplitSummary(TypedDict):
    way: str  # "random", "group", "twins" (near-duplicates), "originals", "time" or "last"
    column: str | None
    found: bool  # whether split="auto" detected the strategy


class TypicalPrediction(TypedDict):
    """The reference row of feature attributions, and the model's prediction for it."""

    row: dict[str, float | str | None]
    probabilities: dict[str, float]


class PredictionDistribution(TypedDict):
    """A histogram of predicted probabilities: bin edges, and the fraction of rows in each bin."""

    rows: int
    deciles: list[float]
    shares: list[float]


class DriftBin(TypedDict):
    values: str
    then: float  # the bin's fraction of the reference (training) rows
    now: float  # the bin's fraction of the current rows


class DriftedColumn(TypedDict):
    status: str  # "broken", "shifted" or "harmless"
    symptom: str | None
    message: str
    effect: float
    stability_index: float  # the population stability index (PSI)
    bins: list[DriftBin]


class ValidationDetails(BaseModel):
    """Outputs of the selected model on the validation set, for the report and drift detection."""

    predictions: PredictionDistribution | None = None
    preview: dict[str, list[str]] = {}
