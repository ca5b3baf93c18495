"""Every option that a finding suggests is accepted, and has the effect that the advice promises."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest
from advice_index import find_codes_with_options
from helpers import QUICK_OPTIONS, get_finding, make_frame, write_file

import tabular
from tabular.commands.doctor import DISK_CHECK
from tabular.config import MUTUALLY_EXCLUSIVE_OPTIONS
from tabular.results import Result
from tabular.validation.labels import check_class_imbalance

ROW_COUNT = 1_000
RNG = np.random.default_rng(0)
FRAME = make_frame(ROW_COUNT)
IDENTIFIERS = {"number": RNG.permutation(ROW_COUNT), "key": [f"u{n:x}" for n in range(ROW_COUNT)]}
NOISE_COLUMNS = {f"n{index}": RNG.normal(size=ROW_COUNT).round(2) for index in range(30)}
FRAMES = {
    "valid": FRAME,
    "sorted": FRAME.sort_values("label"),
    "rare": make_frame(3_000).assign(label=lambda frame: frame.x + RNG.normal(size=3_000) * 2 > 4),
    "wide": FRAME.join(pd.DataFrame(NOISE_COLUMNS)),
}
GROUPS = RNG.integers(50, size=ROW_COUNT)
GROUPED_FRAME = FRAME.assign(
    shop=[f"k{group}" for group in GROUPS],
    label=2 * RNG.normal(size=50)[GROUPS] + RNG.logistic(size=ROW_COUNT) > 0,
)
PERIODS = np.arange(ROW_COUNT) // 100
DRIFTING_FRAME = FRAME.assign(x=FRAME.x.where(PERIODS < 5, -FRAME.x))
SMALL_BUFFER = {"input": "text", "shuffle_buffer": 20, "batch_size": 32}
HIGH_LEARNING_RATE = {"learning_rate": 20}
HIGH_PENALTY = {"optimizer": "ftrl", "l1": 100}
PARTIAL_EPOCH = {"batch_size": 32, "eval_every": 30}  # of the "rare" frame
FEW_ROWS = {"eval_fraction": 0.9, "hidden_units": 64, "dropout": 0, "learning_rate": 0.05}


class Commands:
    """Runs the command of a scenario. Scenarios share each training run with the same options."""

    def __init__(self, directory):
        self.directory = directory
        self.train_results = {}

    def check(self, data, label="label", **options):
        if isinstance(data, str):
            data = write_file(Path("data.csv"), data)
        return tabular.check(data, label, **options)

    def train(self, frame_name, **options):
        key = json.dumps([frame_name, options], sort_keys=True)
        if key not in self.train_results:
            model_dir = tempfile.mkdtemp(dir=self.directory)
            try:
                result = tabular.train(FRAMES[frame_name], "label", model_dir, **options).result
            except tabular.CheckFailed as error:
                result = error.result
            self.train_results[key] = result
        return self.train_results[key]

    def load_model(self, frame_name, **options):
        return tabular.load(self.train(frame_name, **QUICK_OPTIONS | options).model_dir)

    def evaluate(self, data, **options):
        return self.load_model("rare", **PARTIAL_EPOCH).evaluate(data, **options)

    def predict_with_failed_run(self, **options):
        try:
            self.load_model("valid", **HIGH_LEARNING_RATE).predict(FRAME, **options)
        except tabular.CheckFailed as error:
            return error.result
        return Result()

    def diagnose_collapse(self, **options):
        lines = [f"loss = {0 if step else 0.69}, step = {step}\n" for step in range(0, 500, 100)]
        return tabular.diagnose(write_file(Path("a.log"), "".join(lines)), **options)


def assert_resolved(code, follow_advice, original_result):
    assert not any(
        finding.is_notable for finding in follow_advice().findings if finding.code == code
    )


def assert_passes(code, follow_advice, original_result):
    assert get_finding(follow_advice(), code)["status"] == "pass"


def assert_not_failed(code, follow_advice, original_result):
    assert get_finding(original_result, code)["status"] == "fail"
    assert all(
        finding.status != "fail" for finding in follow_advice().findings if finding.code == code
    )


def assert_cause_confirmed(code, follow_advice, original_result):
    assert original_result.causes[0].verdict == "possible"
    assert follow_advice().causes[0].verdict == "confirmed"


def assert_bad_cell_located(code, follow_advice, original_result):
    with pytest.raises(tabular.InputError, match=r"(line|row) \d"):
        follow_advice()


def assert_f1_improves(code, follow_advice, original_result):
    assert follow_advice().metrics["f1"] > original_result.metrics["f1"]


def assert_log_loss_improves(code, follow_advice, original_result):
    assert follow_advice().metrics["log_loss"] < original_result.metrics["log_loss"]


def assert_validation_loss_falls(code, follow_advice, original_result):
    original_loss = get_finding(original_result, code)["evidence"]["held_out_loss"]
    assert get_finding(follow_advice(), code)["evidence"]["held_out_loss"] < original_loss


def assert_validation_set_grows(code, follow_advice, original_result):
    assert follow_advice().training["held_out_rows"] > original_result.training["held_out_rows"]


@dataclass
class Scenario:
    code: str
    run_command: Callable[..., Result]  # takes Commands, and options as keywords
    options: dict[str, Any] = field(default_factory=dict)
    # The user's choice for each option that a suggestion names without the value to pass.
    values: dict[str, Any] = field(default_factory=dict)
    # By the first option of a suggestion. The default is `assert_resolved`.
    assertions: dict[str, Callable] = field(default_factory=dict)


def make_check_scenario(code, data, options=None, **fields):
    return Scenario(code, partial(Commands.check, data=data), options or {}, **fields)


def make_train_scenario(code, frame_name, options=None, **fields):
    run_command = partial(Commands.train, frame_name=frame_name)
    return Scenario(code, run_command, QUICK_OPTIONS | (options or {}), **fields)


SCENARIOS = [
    make_check_scenario(
        "label_single_class", FRAME.assign(label=1, y=FRAME.label), values={"label": "y"}
    ),
    make_check_scenario("label_continuous", FRAME, {"label": "x"}, values={"label": "label"}),
    make_check_scenario(
        "label_order", FRAMES["sorted"], SMALL_BUFFER, assertions={"input": assert_passes}
    ),
    make_check_scenario(
        "label_order",
        FRAME.assign(label=RNG.random(ROW_COUNT) < np.linspace(0.05, 0.45, ROW_COUNT)),
    ),
    make_check_scenario("label_leakage", FRAME.assign(copy=FRAME.label)),
    make_check_scenario("rows_dependent", GROUPED_FRAME.sort_values("shop")),
    make_check_scenario("rows_dependent", DRIFTING_FRAME),
    make_check_scenario("rows_dependent", DRIFTING_FRAME.assign(t=2000 + PERIODS)),
    make_check_scenario("repeated_key", GROUPED_FRAME),
    make_check_scenario("later_rows_differ", DRIFTING_FRAME.assign(t=PERIODS)),
    make_train_scenario("split_uneven", "sorted", {"split": "last"}),
    Scenario(
        "label_unseen",
        partial(
            Commands.evaluate,
            data=FRAMES["rare"]
            .astype({"label": str})
            .assign(label=lambda frame: ["other", *frame.label[1:]]),
        ),
    ),
    make_check_scenario("label_missing", FRAME.replace("no", "NA").to_csv(index=False)),
    make_check_scenario("no_features", FRAME[["label"]].assign(**IDENTIFIERS)),
    make_check_scenario("id_column", FRAME.assign(number=IDENTIFIERS["number"])),
    make_check_scenario("id_column", FRAME.assign(key=IDENTIFIERS["key"])),
    make_check_scenario(
        "duplicate_column", FRAME.assign(a=FRAME.x, b=FRAME.colour), {"numeric": ("a",)}
    ),
    make_check_scenario("extreme_values", FRAME.assign(x=[-99999.5, *FRAME.x[1:]])),
    make_check_scenario(
        "extreme_values", FRAME.assign(x=[99_999_999, *FRAME.x[1:]]), values={"na": ("99999999",)}
    ),
    make_check_scenario(
        "mixed_column",
        FRAME.assign(v=[str(n % 50) if n % 3 else f"A/{n % 40}" for n in range(ROW_COUNT)]),
        assertions={"numeric": assert_bad_cell_located},
    ),
    make_check_scenario(
        "date_ambiguous",
        FRAME.assign(
            v=[f"{a:02}/{b:02}/{c:02}" for a, b, c in RNG.integers(1, 13, (ROW_COUNT, 3))]
        ),
    ),
    make_check_scenario(
        "rows_skipped",
        FRAME.to_csv(index=False) + "1,2,red,yes,extra\n3,4,red,no\n",
        {"on_bad_row": "skip"},
        assertions={"on_bad_row": assert_bad_cell_located},
    ),
    make_train_scenario(
        "loss_collapse", "sorted", SMALL_BUFFER | {"force": True, "learning_rate": 0.1}
    ),
    make_train_scenario("loss_not_finite", "valid", {"optimizer": "sgd", "learning_rate": 1e9}),
    make_train_scenario("loss_diverged", "valid", HIGH_LEARNING_RATE),
    make_train_scenario("dead_units", "valid", HIGH_PENALTY),
    make_train_scenario("constant_predictions", "valid", HIGH_PENALTY),
    make_train_scenario(
        "no_better_than_baseline",
        "valid",
        HIGH_PENALTY,
        assertions={"eval_fraction": assert_validation_set_grows},
    ),
    make_train_scenario(
        "overfitting", "wide", FEW_ROWS, assertions={"dropout": assert_validation_loss_falls}
    ),
    make_train_scenario(
        "label_imbalance", "rare", PARTIAL_EPOCH, assertions={"tune_threshold": assert_f1_improves}
    ),
    make_train_scenario("partial_data", "rare", PARTIAL_EPOCH),
    make_train_scenario(
        "still_improving",
        "rare",
        PARTIAL_EPOCH,
        values={"epochs": 1, "max_steps": 90},
        assertions={"epochs": assert_log_loss_improves, "max_steps": assert_log_loss_improves},
    ),
    Scenario("metric_undefined", partial(Commands.evaluate, data=FRAMES["rare"].query("x < 1.5"))),
    Scenario(
        "broken_column",
        partial(Commands.evaluate, data=FRAMES["rare"].assign(x=np.nan)),
        assertions={"may_change": assert_not_failed},
    ),
    Scenario("run_failed", Commands.predict_with_failed_run),
    Scenario(
        "loss_collapse",
        Commands.diagnose_collapse,
        values={"data": FRAMES["sorted"], "label": "label"},
        assertions={"data": assert_cause_confirmed},
    ),
]


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    return Commands(tmp_path_factory.mktemp("advice"))


def list_option_sets(suggestion, values):
    """Return the options of `suggestion` as one set, or as several if they exclude each other."""
    options = {option.name: values.get(option.name, option.value) for option in suggestion.options}
    assert all(value is not None or name in values for name, value in options.items())
    if options.keys() in MUTUALLY_EXCLUSIVE_OPTIONS:
        return [{name: value} for name, value in options.items()]
    return [options] if options else []


def merge_options(options, suggested_options):
    """Return `options` with `suggested_options`, which replace the options that they exclude."""
    replaced_names = set(suggested_options)
    for names in MUTUALLY_EXCLUSIVE_OPTIONS:
        if names & replaced_names:
            replaced_names |= names
    kept_options = {name: value for name, value in options.items() if name not in replaced_names}
    return kept_options | suggested_options


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.code)
def test_suggested_options_have_promised_effect(scenario, commands):
    result = scenario.run_command(commands, **scenario.options)
    finding = next(finding for finding in result.findings if finding.code == scenario.code)
    option_sets = [
        options
        for suggestion in finding.suggestions
        for options in list_option_sets(suggestion, scenario.values)
    ]
    assert option_sets, finding
    for suggested_options in option_sets:
        options = merge_options(scenario.options, suggested_options)
        assert_effect = scenario.assertions.get(next(iter(suggested_options)), assert_resolved)
        assert_effect(scenario.code, partial(scenario.run_command, commands, **options), result)


def test_every_finding_that_suggests_an_option_has_a_scenario():
    scenario_codes = {scenario.code for scenario in SCENARIOS} | {DISK_CHECK.code}
    # The advice on drift is for another command, and has a test of its own.
    assert find_codes_with_options() - scenario_codes == {"drift"}


def test_drift_advice_trains_a_model_without_that_drift(commands):
    later_frame = FRAME.assign(x=FRAME.x / 5 + 5)
    result = commands.evaluate(later_frame, may_change="x")
    [finding] = (finding for finding in result.findings if finding.code == "drift")
    option_sets = [
        options for item in finding.suggestions for options in list_option_sets(item, {})
    ]
    assert option_sets == [{"drop": ("x",)}, {"time": "x"}]
    for options in option_sets:
        model = commands.load_model("valid", **options)
        assert get_finding(model.monitor(later_frame), "drift")["status"] == "pass"


def test_disk_advice_moves_the_cache(tmp_path):
    [option] = DISK_CHECK.to_finding(True, "").suggestions[-1].options
    tabular.scan(FRAME, "label", input="cache", **{option.name: tmp_path / "other"})
    assert any((tmp_path / "other").iterdir())


def test_imbalance_advice_omits_threshold_for_check_and_for_three_classes():
    findings = [
        *tabular.check(FRAMES["rare"], "label").findings,
        check_class_imbalance({"a": 600, "b": 380, "c": 20}),
    ]
    check_finding, multiclass_finding = (
        finding for finding in findings if finding.code == "label_imbalance"
    )
    for finding in (check_finding, multiclass_finding):
        assert finding.status == "warn"
        assert "PR AUC" in finding.advice
        assert not any(suggestion.options for suggestion in finding.suggestions)


def test_reports_lead_with_pr_auc_only_if_positives_are_rare(commands):
    model = commands.load_model("rare", **PARTIAL_EPOCH)
    frame = FRAMES["rare"]
    balanced_frame = frame.groupby("label").head(100)
    assert model.evaluate(balanced_frame).to_view().tables[0].rows[0][0] == "accuracy"
    result = model.evaluate(frame, by="colour")
    score_table, *_, slice_table = result.to_view().tables
    assert score_table.rows[0] == [
        "PR AUC",
        f"{result.metrics['pr_auc']:.4f}",
        "",
        f"{frame.label.mean():.4f}",
    ]
    assert slice_table.header[2] == "PR AUC"
    assert str(model.result).index("  PR AUC  ") < str(model.result).index("  accuracy  ")
    model.evaluate(frame)
    model.report("report.html")
    html = Path("report.html").read_text()
    assert html.index(f"PR AUC (class prior {frame.label.mean():.3f})") < html.index(">accuracy<")
    assert html.index("<td>PR AUC</td>") < html.index("<td>accuracy</td>")
    assert "PR AUC over time" in html
