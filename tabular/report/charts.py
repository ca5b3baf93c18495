"""Line charts for the HTML report, as inline SVG."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import leather

from tabular.history import CheckpointRecord
from tabular.report.escaping import escape_control_characters
from tabular.report.tables import ESTIMATED_METRIC_DISPLAY_NAMES, select_primary_metrics
from tabular.schema import Profile
from tabular.scores import Curves, Scores

type Points = Sequence[Sequence[float]]  # (x, y) pairs

DIAGONAL = [(0.0, 0.0), (1.0, 1.0)]
LINE_COLORS = ["#2563c9", "#e07b1a", "#1a9b74", "#b04fa8", "#c9a412", "#49a9d9", "#8a5a3c", "#333"]
REFERENCE_LINE_COLOR = "#98a2b3"
REFERENCE_LINE_DASH_PATTERN = "4 4"
CHART_WIDTH = 440
CHART_HEIGHT = 290
MAX_LEGEND_LENGTH = 24
MAX_FILE_LABEL_LENGTH = 12
LABELLED_TICK_COUNT = 4

# leather finds no ticks if the range of y is very large or very small.
MAX_Y_VALUE = 1e15
Y_DECIMALS = 5

# The y axis is padded by a fraction of its range, which is taken to be at least these minimums.
Y_PADDING_DIVISOR = 20
MIN_Y_RANGE = 1e-3
MIN_Y_RANGE_DIVISOR = 10  # of the largest value

MAX_PLOTTED_LOSS_RATIO = 1.2  # of the baseline loss or the first validation loss
ISO_DATE_LENGTH = len("YYYY-MM-DD")
MAX_FILES_PER_DATE = 2  # from this ratio on, ticks show file names instead of dates


class ReferenceLine(NamedTuple):
    name: str
    points: Points


class Chart(NamedTuple):
    title: str
    x_axis_title: str
    lines: dict[str, Points]  # by legend name
    reference_line: ReferenceLine | None = None
    x_tick_labels: Sequence[str] = ()  # for x = 1, 2, 3 and so on
    y_axis_includes_zero: bool = True

    def to_svg(self) -> str:
        """Return the chart as an SVG group element."""
        chart = leather.Chart()
        y_values = []
        for color, (name, points) in zip(LINE_COLORS, self.lines.items(), strict=False):
            points = [(x, round(min(y, MAX_Y_VALUE), Y_DECIMALS)) for x, y in points]
            legend_name = escape_control_characters(name[:MAX_LEGEND_LENGTH])
            if len(points) > 1:
                chart.add_line(points, name=legend_name, stroke_color=color)
            elif points:
                chart.add_dots(points, name=legend_name, fill_color=color)
            y_values += [y for _, y in points]
        if self.reference_line is not None:
            chart.add_line(
                self.reference_line.points,
                name=self.reference_line.name,
                stroke_color=REFERENCE_LINE_COLOR,
                width=1,
                stroke_dasharray=REFERENCE_LINE_DASH_PATTERN,
            )
            y_values += [y for _, y in self.reference_line.points]
        if not self.y_axis_includes_zero:
            chart.add_y_scale(*_compute_y_limits(y_values))
        self._add_x_axis(chart)
        return ElementTree.tostring(chart.to_svg_group(CHART_WIDTH, CHART_HEIGHT), "unicode")

    def _add_x_axis(self, chart: leather.Chart) -> None:
        if not self.x_tick_labels:
            chart.add_x_axis(None, lambda tick, *_: f"{float(tick):,.7g}", self.x_axis_title)
            return
        label_count = len(self.x_tick_labels)
        ticks = {
            round(1 + index * (label_count - 1) / (LABELLED_TICK_COUNT - 1))
            for index in range(LABELLED_TICK_COUNT)
        }
        chart.add_x_scale(0, label_count + 1)
        chart.add_x_axis(
            sorted(ticks), lambda tick, *_: self.x_tick_labels[tick - 1], self.x_axis_title
        )


def _compute_y_limits(y_values: list[float]) -> tuple[float, float]:
    """Return padded, non-negative limits for an axis that shows `y_values`."""
    minimum = min(y_values)
    maximum = max(y_values)
    padding = max(maximum - minimum, maximum / MIN_Y_RANGE_DIVISOR, MIN_Y_RANGE) / Y_PADDING_DIVISOR
    return round(max(minimum - padding, 0), Y_DECIMALS), round(maximum + padding, Y_DECIMALS)


def _build_loss_chart(records: list[CheckpointRecord], baseline_loss: float | None) -> Chart:
    train_points = [point for record in records for point in record.train_curve]
    validation_points = [
        (record.step, record.log_loss) for record in records if record.log_loss is not None
    ]
    baseline_line = None
    if baseline_loss:
        baseline_line = ReferenceLine(
            "baseline", [(0, baseline_loss), (records[-1].step, baseline_loss)]
        )
        # Omit loss spikes, which would flatten the rest of the curve.
        first_validation_loss = validation_points[0][1] if validation_points else 0
        max_loss = MAX_PLOTTED_LOSS_RATIO * max(baseline_loss, first_validation_loss)
        visible_points = [(step, loss) for step, loss in train_points if loss <= max_loss]
        train_points = visible_points or train_points
    lines: dict[str, Points] = {"training": train_points, "validation": validation_points}
    return Chart("Log loss", "step", lines, baseline_line, y_axis_includes_zero=False)


def _build_label_order_chart(profile: Profile) -> Chart:
    """Plot each class's fraction of the rows as a step function of the row position."""
    lines: dict[str, Points] = {
        class_name: [
            (100 * boundary / len(fractions), fraction)
            for index, fraction in enumerate(fractions)
            for boundary in (index, index + 1)
        ]
        for class_name, fractions in profile.label_shares_along_file.items()
    }
    return Chart("Class fraction by row position", "position, %", lines)


def _build_curve_charts(curves: Curves) -> Iterator[Chart]:
    class_curves = curves["by_class"].items()
    roc_lines: dict[str, Points] = {name: curve["roc"] for name, curve in class_curves}
    yield Chart("ROC", "false-positive rate", roc_lines, ReferenceLine("chance", DIAGONAL))
    pr_lines: dict[str, Points] = {name: curve["pr"] for name, curve in class_curves}
    yield Chart("Precision and recall", "recall", pr_lines)
    yield Chart(
        "Calibration",
        "predicted probability",
        {"observed": curves["calibration"]},
        ReferenceLine("ideal", DIAGONAL),
    )


def build_training_charts(
    scores: Scores, records: list[CheckpointRecord], profile: Profile
) -> Iterator[Chart]:
    yield _build_loss_chart(records, scores.metrics.get("baseline_log_loss"))
    yield _build_label_order_chart(profile)
    if scores.curves:
        yield from _build_curve_charts(scores.curves)


def _choose_history_axis(history: list[dict[str, Any]]) -> tuple[str, list[str]]:
    """Return the x axis title and a tick label for each entry: its date or its file name."""
    dates = [entry["time"][:ISO_DATE_LENGTH] for entry in history]
    file_names = [
        escape_control_characters(Path(entry["data"][0]).stem[-MAX_FILE_LABEL_LENGTH:])
        for entry in history
    ]
    if len(set(file_names)) < MAX_FILES_PER_DATE * len(set(dates)):
        return "date of the check", dates
    return "data", file_names


def _build_history_chart(
    title: str,
    history: list[dict[str, Any]],
    legend_names: dict[str, str],
    validation_value: float | None,
) -> Chart:
    """Plot the metrics that are the keys of `legend_names`, and a line at `validation_value`."""
    lines: dict[str, Points] = {
        legend_name: [
            (position, entry["metrics"][metric])
            for position, entry in enumerate(history, start=1)
            if entry["metrics"].get(metric) is not None
        ]
        for metric, legend_name in legend_names.items()
    }
    reference_line = None
    if validation_value is not None:
        points = [(0.5, validation_value), (len(history) + 0.5, validation_value)]
        reference_line = ReferenceLine("validation set", points)
    axis_title, tick_labels = _choose_history_axis(history)
    return Chart(title, axis_title, lines, reference_line, tick_labels, y_axis_includes_zero=False)


def build_monitoring_charts(history: list[dict[str, Any]], scores: Scores) -> Iterator[Chart]:
    """Yield a chart for each metric, with one point for each entry of `history`."""
    for metric, display_name in select_primary_metrics(scores).items():
        legend_names = {metric: "with labels"}
        estimated_metric = f"expected_{metric}"
        if estimated_metric in ESTIMATED_METRIC_DISPLAY_NAMES:
            legend_names[estimated_metric] = "expected"
        title = f"{display_name[0].upper()}{display_name[1:]} over time"
        yield _build_history_chart(title, history, legend_names, scores.metrics.get(metric))
    yield _build_history_chart("Drift over time", history, {"drift": "drift"}, 0.0)
