"""Detect drift in new data, and measure its effect on the model's predictions.

An effect is the mean absolute change in the predicted probabilities, divided by their mean
absolute deviation across rows.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tabular.data.values.encode import Batch
from tabular.errors import format_names, quote_text
from tabular.findings import Check, Finding, Status, make_finding
from tabular.messages import Option, Text
from tabular.report.tables import format_largest_bin_increase
from tabular.schema import Profile, Schema
from tabular.scores import DriftedColumn
from tabular.validation.anomalies import ColumnAnomaly, detect_anomaly
from tabular.validation.histograms import ABOVE_RANGE_BIN, ColumnHistogram, build_histograms

MIN_DRIFT_ROWS = 20

# Thresholds on the population stability index (PSI).
MIN_CHANGED_PSI = 0.02
MIN_SHIFTED_PSI = 0.2

# Thresholds on a column's effect.
MIN_ANOMALY_EFFECT = 0.03
MIN_HIGH_PSI_EFFECT = 0.05
MIN_LOW_PSI_EFFECT = 0.15

# Limits on the cost of measuring effects.
MAX_MEASURED_COLUMNS = 30
MAX_RESAMPLED_CELLS = 1_500_000
ROW_OVERHEAD_CELLS = 100  # the fixed cost of predicting one row, in input cells
MIN_RESAMPLED_ROWS = 60
MAX_RESAMPLED_ROWS = 1_000

IMPORTANCE_SMOOTHING = 1e-3  # so that columns of zero importance are still ordered by PSI
MIN_PROBABILITY_DEVIATION = 1e-9
MAX_DESCRIBED_HARMLESS_COLUMNS = 3
MIN_LATER_FRACTION = 0.5  # of the new values above the training range, for a column to act as time

FIX_DATA_ADVICE = "Fix the data at its source: retraining does not correct invalid input."
RETRAIN_ADVICE = (
    t"If the shift persists and metrics on labelled rows degrade, "
    t"retrain with {Option('warm_start')}."
)


def _suggest_dropping_leaks(columns: Sequence[str]) -> list[Text]:
    if not columns:
        return []
    return [
        t"Training reported that {format_names(columns)} may leak the label: if so, train a new "
        t"model with {Option('drop', tuple(columns))}."
    ]


@dataclass
class DriftReport:
    """The drift of one data set from the training data."""

    # The effect of all changes together; None if there are fewer than MIN_DRIFT_ROWS rows.
    overall_effect: float | None = None
    # The columns to report, in descending order of effect.
    drifted_columns: dict[str, DriftedColumn] = field(default_factory=dict)
    # The effect of every measured column, reported or not.
    column_effects: dict[str, float] = field(default_factory=dict)
    # The columns whose new values follow the training values, as a date or a counter does.
    time_columns: list[str] = field(default_factory=list)
    leaking_columns: Sequence[str] = ()  # those that training reported as leaking the label
    has_temporal_split: bool = False

    def get_columns_with_status(self, status: str) -> list[str]:
        return [name for name, column in self.drifted_columns.items() if column["status"] == status]

    def check_broken_columns(self, severity: Status) -> list[Finding]:
        findings = []
        for name in self.get_columns_with_status("broken"):
            column = self.drifted_columns[name]
            leaks = [name] if name in self.leaking_columns else []
            suggestions = _suggest_dropping_leaks(leaks) or [FIX_DATA_ADVICE]
            if severity == "fail":
                suggestions.append(t"If the change is intended, pass {Option('may_change', name)}.")
            findings.append(
                make_finding(
                    "broken_column",
                    severity,
                    column["message"],
                    suggestions,
                    column=name,
                    symptom=column["symptom"],
                    effect=column["effect"],
                )
            )
        return findings

    def check_distribution_shift(self, psi_by_output: Mapping[str, float]) -> Finding:
        """Warn of shifted columns or outputs ("predictions" and "labels" in `psi_by_output`)."""
        check = Check(
            "drift",
            [
                "Inspect the data first: seasonality, a population shift or a change of units "
                "can cause this.",
                *self._suggest_retraining(),
            ],
        )
        if self.overall_effect is None:
            return check.to_skipped_finding(f"Drift needs {MIN_DRIFT_ROWS} rows or more.")
        shifted_columns = self.get_columns_with_status("shifted")
        has_broken_columns = bool(self.get_columns_with_status("broken"))

        shifts = []
        if shifted_columns:
            shifts.append(f"values shifted in {format_names(shifted_columns)}")
        for output, psi in psi_by_output.items():
            is_explained = has_broken_columns and output == "predictions"
            if psi > MIN_SHIFTED_PSI and not is_explained:
                shifts.append(f"the {output} shifted")

        if shifts:
            message = f"The data differs from the training data: {'; '.join(shifts)}."
        elif has_broken_columns:
            message = "No other column that the model relies on has shifted."
        else:
            message = "No column that the model relies on has shifted."
        for name in self.get_columns_with_status("harmless")[:MAX_DESCRIBED_HARMLESS_COLUMNS]:
            description = self.drifted_columns[name]["message"]
            message += f" With little effect on the predictions, {description}"
        return check.to_finding(shifts, message, columns=shifted_columns, **psi_by_output)

    def _suggest_retraining(self) -> list[Text]:
        """Suggest how to adapt to the shifted columns.

        A warm start keeps the features, so it does not help if one of them is the cause.
        """
        shifted_columns = self.get_columns_with_status("shifted")
        if leaks := [name for name in shifted_columns if name in self.leaking_columns]:
            return _suggest_dropping_leaks(leaks)
        time_columns = [name for name in shifted_columns if name in self.time_columns]
        if not time_columns:
            return [RETRAIN_ADVICE]
        suggestions: list[Text] = [
            t"The model extrapolates beyond the training range of {format_names(time_columns)}. "
            t"If metrics on labelled rows degrade, train a new model with "
            t"{Option('drop', tuple(time_columns))}."
        ]
        if not self.has_temporal_split:
            suggestions.append(
                t"If that is a time, validation on random rows was optimistic: train with "
                t"{Option('time', time_columns[0])}."
            )
        return suggestions

    def get_advice(self, metric_uses_labels: bool) -> list[Text]:
        """Return suggestions for a metric that failed a check, based on the drift found."""
        if broken_columns := self.get_columns_with_status("broken"):
            leaks = [name for name in broken_columns if name in self.leaking_columns]
            cause = f"The likely cause is {format_names(broken_columns)}."
            return [cause, *(_suggest_dropping_leaks(leaks) or [FIX_DATA_ADVICE])]
        if shifted_columns := self.get_columns_with_status("shifted"):
            cause = f"The data has shifted in {format_names(shifted_columns)}."
            return [cause, *self._suggest_retraining()]
        suggestions: list[Text] = ["No column has drifted significantly."]
        if not metric_uses_labels:
            return [
                *suggestions,
                t"Inspect slices with {Option('by')}.",
                "Check that the gate's limit is appropriate.",
            ]
        return [
            *suggestions,
            *_suggest_dropping_leaks(self.leaking_columns),
            "Check the labels; if they are correct, their relation to the features may have "
            "changed (concept drift), so train on newer rows.",
        ]


class _Effects(NamedTuple):
    per_column: list[float]
    combined: float


def _measure_effects(
    histograms: list[ColumnHistogram],
    sample: Batch,
    predict_probabilities: Callable[[Batch], np.ndarray],
) -> _Effects:
    """Measure the effect of the drift in each of `histograms`, and in all of them together.

    Effects are relative to `sample` with all these columns resampled to their training
    distributions. A column is measured with the others resampled, because one extreme column can
    saturate the model and mask the rest.
    """
    input_width = sample.numeric.shape[1] + sample.codes.shape[1] + sample.words.shape[1]
    pass_count = len(histograms) + 2  # one per column, one with all resampled and one with none
    row_budget = MAX_RESAMPLED_CELLS / (input_width + ROW_OVERHEAD_CELLS) / pass_count
    batch = sample.take(slice(int(np.clip(row_budget, MIN_RESAMPLED_ROWS, MAX_RESAMPLED_ROWS))))
    resampled_columns = [
        histogram.resample_to_reference(batch.row_count) for histogram in histograms
    ]

    def predict_resampled(unchanged: ColumnHistogram | None) -> np.ndarray:
        resampled_batch = Batch(*map(np.copy, batch))
        for histogram, values in zip(histograms, resampled_columns, strict=True):
            if histogram is not unchanged:
                getattr(resampled_batch, histogram.batch_field)[:, histogram.feature_slice] = values
        return predict_probabilities(resampled_batch)

    reference = predict_resampled(unchanged=None)
    current = predict_probabilities(batch)
    deviation = max(
        np.abs(reference - reference.mean(0)).mean(),
        np.abs(current - current.mean(0)).mean(),
        MIN_PROBABILITY_DEVIATION,
    )

    def compute_effect(probabilities: np.ndarray) -> float:
        return round(float(np.abs(probabilities - reference).mean() / deviation), 4)

    return _Effects(
        per_column=[compute_effect(predict_resampled(histogram)) for histogram in histograms],
        combined=compute_effect(current),
    )


def _describe_column_drift(
    histogram: ColumnHistogram, effect: float, anomaly: ColumnAnomaly | None, is_exempt: bool
) -> DriftedColumn:
    bins = histogram.summarize_bins()
    if anomaly:
        description = anomaly.message
    else:
        description = f"has shifted, most in {format_largest_bin_increase(bins)}"
    status = "harmless"
    if effect >= MIN_ANOMALY_EFFECT:
        status = "broken" if anomaly and not is_exempt else "shifted"
    return DriftedColumn(
        status=status,
        symptom=anomaly.kind if anomaly else None,
        message=f"{quote_text(histogram.column.name)} {description}.",
        effect=effect,
        stability_index=round(histogram.psi, 4),
        bins=bins,
    )


@dataclass
class DriftDetector:
    """Compares new rows with a model's training profile."""

    schema: Schema
    profile: Profile
    predict_probabilities: Callable[[Batch], np.ndarray]
    importance: Mapping[str, float]  # permutation importance by column
    time_column: str | None  # the column of a temporal validation split
    exempt_columns: Collection[str]  # never reported as broken
    leaking_columns: Sequence[str] = ()
    has_temporal_split: bool = False

    @np.errstate(all="ignore")  # feature values may be infinite
    def measure_drift(
        self, sample: Batch, total_row_count: int, unseen_examples: Mapping[str, Sequence[str]]
    ) -> DriftReport:
        """Measure the drift of `sample`, a shuffled sample of `total_row_count` rows.

        `unseen_examples` maps column names to categories outside the training vocabulary.
        """
        report = DriftReport(
            leaking_columns=self.leaking_columns, has_temporal_split=self.has_temporal_split
        )
        if sample.row_count < MIN_DRIFT_ROWS:
            return report
        importance = self._normalize_importance()
        histograms = self._select_changed_columns(sample, importance)
        if not histograms:
            return replace(report, overall_effect=0.0)
        effects = _measure_effects(histograms, sample, self.predict_probabilities)

        drifted_columns = {}
        column_effects = {}
        for histogram, effect in zip(histograms, effects.per_column, strict=True):
            name = histogram.column.name
            anomaly = detect_anomaly(
                histogram, total_row_count, unseen_examples.get(name, ()), name == self.time_column
            )
            if anomaly:
                # The original values are unknown, so resampling may underestimate the effect.
                differences = histogram.current_fractions - histogram.reference_fractions
                corrupted_fraction = np.abs(differences).sum() / 2
                effect = max(effect, round(corrupted_fraction * importance.get(name, 0), 4))
            column_effects[name] = effect
            has_high_psi = histogram.psi > MIN_SHIFTED_PSI
            min_effect = MIN_HIGH_PSI_EFFECT if has_high_psi else MIN_LOW_PSI_EFFECT
            if anomaly or effect > min_effect:
                is_exempt = name in self.exempt_columns
                drifted_columns[name] = _describe_column_drift(
                    histogram, effect, anomaly, is_exempt
                )
        return replace(
            report,
            time_columns=[item.column.name for item in histograms if self._acts_as_time(item)],
            overall_effect=max(effects.combined, *column_effects.values()),
            drifted_columns=dict(
                sorted(drifted_columns.items(), key=lambda item: -item[1]["effect"])
            ),
            column_effects=column_effects,
        )

    def _acts_as_time(self, histogram: ColumnHistogram) -> bool:
        return histogram.column.name == self.time_column or (
            histogram.column.kind == "numeric"
            and histogram.current_fractions[ABOVE_RANGE_BIN] > MIN_LATER_FRACTION
        )

    def _normalize_importance(self) -> dict[str, float]:
        """Return each column's fraction of the total importance, counting negative values as 0."""
        total = sum(max(value, 0) for value in self.importance.values()) or 1
        return {name: max(value, 0) / total for name, value in self.importance.items()}

    def _select_changed_columns(
        self, sample: Batch, importance: Mapping[str, float]
    ) -> list[ColumnHistogram]:
        """Return the histograms of the changed columns with the highest PSI times `importance`."""

        def compute_priority(histogram: ColumnHistogram) -> float:
            return histogram.psi * (importance.get(histogram.column.name, 0) + IMPORTANCE_SMOOTHING)

        histograms = build_histograms(self.schema, self.profile, sample)
        changed = [histogram for histogram in histograms if histogram.psi > MIN_CHANGED_PSI]
        changed.sort(key=compute_priority, reverse=True)
        return changed[:MAX_MEASURED_COLUMNS]
