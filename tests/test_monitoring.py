import json
import os

import numpy as np
import pandas as pd
import pytest
from helpers import (
    QUICK_OPTIONS,
    SAMPLE,
    STORED,
    copy_stored_run,
    get_finding,
    scan_dataset,
    write_file,
)
from sklearn import metrics as sklearn_metrics

import tabular
from tabular.commands.watch import Watcher
from tabular.config import MonitorWatchOptions, WatchOptions
from tabular.run.directory import Run
from tabular.run.migrations import READABLE_VERSIONS

CHURN_FRAME = pd.read_csv(SAMPLE)


def make_shop_frame(row_count=3_000, seed=0, first_day="2024-01-01", days=200):
    """Return rows sorted by date, with a trend in `batch` and `warmth`; `noise` is random."""
    rng = np.random.default_rng(seed)
    dates = pd.Timestamp(first_day) + pd.to_timedelta(np.arange(row_count) * days // row_count, "D")
    elapsed_days = (dates - pd.Timestamp("2024-01-01")).days.to_numpy()
    frame = pd.DataFrame(
        {
            "sold": dates.strftime("%Y-%m-%d"),
            "batch": elapsed_days // 20,
            "warmth": (elapsed_days / 10 + rng.normal(size=row_count)).round(1),
            "price": rng.lognormal(3, 0.5, row_count).round(2),
            "active": (rng.random(row_count) < 0.95).astype(int),
            "rush": (rng.random(row_count) < 0.06).astype(int),
            "city": rng.choice(["Oslo", "Lima", "Pune"], row_count),
            "noise": rng.normal(size=row_count).round(2),
        }
    )
    logits = 3 * np.log(frame.price / 20) + 3 * (frame.active - 1) + 4 * frame.rush
    logits += 2 * (frame.city == "Lima") + (frame.warmth.clip(0, 20) - 10) / 5
    return frame.assign(label=logits + rng.logistic(size=row_count) > 0.5)


NEW_FRAME = make_shop_frame(1_000, seed=1)


@pytest.fixture(scope="module")
def shop_model(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("runs") / "shop"
    return tabular.train(
        make_shop_frame(), "label", run_directory, split="random", drop="sold", max_steps=150
    )


def get_broken_symptoms(result):
    return {
        name: drift["symptom"]
        for name, drift in result.drifted.items()
        if drift["status"] == "broken"
    }


@pytest.mark.parametrize(
    ("column", "values", "symptom", "expected_message"),
    [
        ("price", NEW_FRAME.price * 100, "scale", "times larger: most values are now 1"),
        ("price", NEW_FRAME.price / 3.28, "scale", "times smaller"),
        ("price", NEW_FRAME.price.mask(NEW_FRAME.index % 3 == 0, 0), "constant", "is 0 in 33%"),
        ("active", NEW_FRAME.active + 1, "constant", "is 2 in 9"),
        ("active", NEW_FRAME.active / 10, "scale", "10 times smaller"),
        ("price", np.inf, "constant", "is inf in 100%"),
        ("price", -NEW_FRAME.price, "sign", "most values are now -3"),
        ("price", NEW_FRAME.price + 273, "range", "100% of the rows"),
        (
            "price",
            NEW_FRAME.price.mask(NEW_FRAME.index % 4 == 0, NEW_FRAME.price * 1e3),
            "range",
            "25% of the rows",
        ),
        (
            "price",
            NEW_FRAME.price.mask(NEW_FRAME.index % 5 == 0, -999),
            "constant",
            "is -999 in 20%",
        ),
        (
            "price",
            NEW_FRAME.price.mask(NEW_FRAME.index % 2 == 0),
            "blank",
            "missing in 50% of the rows",
        ),
        ("active", 0, "constant", "is 0 in 100% of the rows; in training, in 5%"),
        ("active", 1 - NEW_FRAME.active, "constant", "in training, in 5%"),
        ("rush", 0, "constant", "is 0 in 100% of the rows; in training, in 9"),
        ("city", None, "blank", "in training, in 0%"),
        ("city", "Oslo", "constant", 'is "Oslo" in 100%'),
        ("city", NEW_FRAME.city.replace("Lima", "LIM"), "unseen", 'such as "LIM"; it had'),
        ("warmth", NEW_FRAME.warmth * 10, "scale", "times larger"),
    ],
)
def test_broken_column_fails_with_name_and_symptom(
    shop_model, column, values, symptom, expected_message
):
    result = shop_model.monitor(NEW_FRAME.assign(**{column: values}).drop(columns="label"))
    assert not result.ok
    assert get_broken_symptoms(result) == {column: symptom}
    assert expected_message in get_finding(result, "broken_column")["message"]
    assert get_finding(result, "estimate_doubtful")["status"] == "warn"
    assert result.metrics["drift"] >= result.drifted[column]["effect"] > 0.05


def test_valid_data_has_no_drift_and_estimates_match_metrics(shop_model):
    rows = make_shop_frame(6_000, seed=2)
    result = shop_model.monitor(rows, strict=True)
    actual_metrics = shop_model.evaluate(rows).metrics
    assert result.ok
    assert result.drifted == {}
    assert result.metrics["drift"] == 0
    assert result.metrics["expected_auc"] == pytest.approx(actual_metrics["auc"], abs=0.03)
    assert result.metrics["expected_accuracy"] == pytest.approx(
        actual_metrics["accuracy"], abs=0.03
    )
    assert result.metrics.items() <= actual_metrics.items()
    probabilities = shop_model.predict(rows).probability_True
    expected_auc = sklearn_metrics.roc_auc_score(
        np.repeat([1, 0], len(rows)),
        [*probabilities] * 2,
        sample_weight=[*probabilities, *(1 - probabilities)],
    )
    assert result.metrics["expected_auc"] == pytest.approx(expected_auc, abs=1e-4)


def test_continued_trend_is_not_reported_as_scale_change(tmp_path):
    def make_decaying_frame(start, end, row_count):
        rng = np.random.default_rng(start)
        level = np.geomspace(start, end, row_count) * rng.lognormal(0, 0.2, row_count)
        return pd.DataFrame(
            {"level": level, "label": np.log(level / 30) > rng.logistic(size=row_count)}
        )

    model = tabular.train(
        make_decaying_frame(150, 8, 3_000), "label", tmp_path, split="random", max_steps=60
    )
    later_frame = make_decaying_frame(6, 4, 500)
    assert model.monitor(later_frame).ok
    assert get_broken_symptoms(
        model.monitor(later_frame.assign(level=later_frame.level / 100))
    ) == {"level": "scale"}


def test_new_key_range_is_broken_only_if_no_training_keys_remain():
    rng = np.random.default_rng(0)
    keys = rng.integers(10, 3_000, 3_000)
    rows = pd.DataFrame({"player_id": keys, "label": keys / 500 - 3 > rng.logistic(size=3_000)})
    model = tabular.train(
        rows, "label", "run", split="random", numeric="player_id", **QUICK_OPTIONS
    )
    mixed_result = model.monitor(rows.assign(player_id=keys + 200_000 * (rows.index % 3 > 0)))
    assert mixed_result.ok
    assert mixed_result.drifted["player_id"]["status"] == "shifted"
    assert list(get_broken_symptoms(model.monitor(rows.assign(player_id=keys + 200_000)))) == [
        "player_id"
    ]


def test_seasonal_or_category_frequency_shift_only_warns(shop_model):
    # `batch` has one unseen value, and `warmth` exceeds its training range.
    seasonal_result = shop_model.monitor(make_shop_frame(500, 3, "2024-09-17", days=15))
    assert seasonal_result.ok
    assert seasonal_result.drifted["warmth"]["status"] == "shifted"
    frequency_result = shop_model.monitor(
        NEW_FRAME[(NEW_FRAME.city == "Lima") | (NEW_FRAME.index % 5 == 0)]
    )
    assert frequency_result.ok
    assert list(frequency_result.drifted) == ["city"]
    assert get_finding(frequency_result, "drift")["status"] == "warn"
    unseen_category_result = shop_model.monitor(
        NEW_FRAME.assign(city=NEW_FRAME.city.mask(NEW_FRAME.index % 3 == 0, "Kyiv"))
    )
    assert unseen_category_result.ok
    assert unseen_category_result.drifted["city"]["status"] == "shifted"
    assert "Lima" in frequency_result.drifted["city"]["message"]


def test_seasonal_values_near_zero_pass_and_unit_offset_fails():
    rng = np.random.default_rng(0)
    days = np.arange(3_650) // 10
    degrees = (12 - 12 * np.cos(days / 58) + rng.normal(size=len(days))).round(1)
    year_frame = pd.DataFrame(
        {"air": degrees, "label": degrees + 4 * rng.logistic(size=len(days)) > 12}
    )
    model = tabular.train(year_frame, "label", "run", split="random", **QUICK_OPTIONS)
    assert all(model.monitor(week).ok for _, week in year_frame.groupby(days // 7))
    assert get_broken_symptoms(model.monitor(year_frame.assign(air=year_frame.air + 273))) == {
        "air": "range"
    }


def test_drifted_columns_are_sorted_by_effect_and_unused_column_is_harmless(shop_model):
    result = shop_model.monitor(NEW_FRAME.assign(noise=0, rush=0, price=NEW_FRAME.price * 100))
    statuses = [(name, drift["status"]) for name, drift in result.drifted.items()]
    assert statuses == [("price", "broken"), ("rush", "broken"), ("noise", "harmless")]
    assert shop_model.monitor(NEW_FRAME.assign(noise=0), strict=True).ok
    assert shop_model.monitor(NEW_FRAME.assign(city="Oslo"), may_change="CITY").ok
    assert get_finding(shop_model.monitor(NEW_FRAME[:10]), "drift")["status"] == "skipped"


def test_monitor_applies_gates_without_labels(shop_model, cli, tmp_path):
    def monitor_with_gates(frame, *gates):
        path = write_file(tmp_path / "a.csv", frame.drop(columns="label"))
        return cli("monitor", shop_model.model_dir, path, *(f"--gate={gate}" for gate in gates))

    higher_price_frame = NEW_FRAME.assign(price=NEW_FRAME.price * 1.3)
    assert (
        monitor_with_gates(
            NEW_FRAME, "drift<0.1", "expected_auc>0.8", "predicted[True]>0.3", "rows>=1000"
        )[0]
        == 0
    )
    assert monitor_with_gates(higher_price_frame, "drift[City]<0.1")[0] == 0
    exit_code, result = monitor_with_gates(higher_price_frame, "drift[price]<0.1")
    assert exit_code == 3
    assert '"price"' in get_finding(result, "gate")["advice"]
    exit_code, result = monitor_with_gates(NEW_FRAME, "auc>0.8")
    assert exit_code == 2
    assert "needs labels" in result["error"]
    assert monitor_with_gates(NEW_FRAME, "predicted[True]<30")[0] == 2


def test_gate_advice_distinguishes_broken_input_from_label_change(run_copy):
    def get_gate_advice(frame):
        return get_finding(model.evaluate(frame, gate="auc>0.99"), "gate")["advice"]

    model = tabular.load(run_copy)
    shuffled_labels = CHURN_FRAME.churned.sample(frac=1, random_state=0)
    assert "retraining does not correct" in get_gate_advice(
        CHURN_FRAME.assign(monthly_bill=CHURN_FRAME.monthly_bill * 100)
    )
    assert get_finding(model.monitor(CHURN_FRAME), "estimate_doubtful")["status"] == "pass"
    assert "Check the labels" in get_gate_advice(
        CHURN_FRAME.assign(churned=shuffled_labels.to_numpy())
    )
    assert (
        "last labelled rows"
        in get_finding(model.monitor(CHURN_FRAME), "estimate_doubtful")["message"]
    )


def test_predict_warns_on_broken_column_and_scores_all_rows(shop_model, capsys):
    rescaled_frame = NEW_FRAME.assign(price=NEW_FRAME.price * 100)
    result = shop_model.predict(rescaled_frame, "scores.csv")
    assert result.ok
    assert result.rows == 1_000
    assert get_finding(result, "broken_column")["status"] == "warn"
    assert shop_model.predict(NEW_FRAME, "scores.csv").findings == []
    capsys.readouterr()
    shop_model.predict(rescaled_frame)
    assert '"price" has become about' in capsys.readouterr().err


def test_empty_rows_do_not_count_as_missing_values(shop_model, tmp_path):
    padded_path = write_file(tmp_path / "a.csv", NEW_FRAME.to_csv(index=False) + ",,,,,,,,\n" * 900)
    assert shop_model.monitor(padded_path).metrics == shop_model.monitor(NEW_FRAME).metrics


def test_date_slices_group_by_day_week_or_month(shop_model, tmp_path):
    def get_slice_row_counts(result, key):
        return {name: slice_scores["rows"] for name, slice_scores in result.slices[key].items()}

    timestamps = pd.to_datetime(NEW_FRAME.sold) + pd.Timedelta("23:59:59")
    path = write_file(
        tmp_path / "a.csv", NEW_FRAME.assign(sold=timestamps.dt.strftime("%d.%m.%Y %H:%M:%S"))
    )
    result = shop_model.monitor(path, by=["sold", "Sold:week", "city"])
    assert (
        get_slice_row_counts(result, "sold")
        == NEW_FRAME.sold.str[:7].value_counts().sort_index().to_dict()
    )
    mondays = timestamps.dt.to_period("W").dt.start_time.dt.strftime("%Y-%m-%d")
    assert [*get_slice_row_counts(result, "sold:week").items()] == [
        *mondays.value_counts().sort_index().items()
    ]
    small_frame = NEW_FRAME[:50].assign(sold=NEW_FRAME.sold.mask(NEW_FRAME.index == 3))
    daily_row_counts = small_frame.sold.fillna("(missing)").value_counts().to_dict()
    assert (
        get_slice_row_counts(shop_model.evaluate(small_frame, by="sold"), "sold")
        == daily_row_counts
    )
    with pytest.raises(tabular.InputError, match="holds no dates"):
        shop_model.monitor(NEW_FRAME, by="city:week")


def test_report_header_shows_current_status(run_copy):
    def read_report_header():
        return (run_copy / "report.html").read_text().split("</header>")[0]

    model = tabular.load(run_copy)
    model.evaluate(CHURN_FRAME, gate="auc>0.99")
    model.monitor(CHURN_FRAME)
    assert "a gate has failed" in read_report_header()
    assert "auc&gt;0.99 does not hold" in read_report_header()
    model.monitor(CHURN_FRAME.assign(plan="<b>new</b>"))
    page = (run_copy / "report.html").read_text()
    assert "its input is broken" in read_report_header()
    assert all(part in page for part in ("plan: broken", "Drift over time", "AUC over time"))
    assert "<b>new" not in page
    model.monitor(write_file(run_copy.parent / os.fsdecode(b"\xff.csv"), CHURN_FRAME))
    model.evaluate(SAMPLE.with_name("test.csv"))
    assert "its last check passed" in read_report_header()


@pytest.mark.parametrize("version", READABLE_VERSIONS)
def test_stored_run_distinguishes_valid_from_broken_data(version, tmp_path):
    model = tabular.load(copy_stored_run(tmp_path, version))
    rows = pd.read_csv(STORED / "rows.csv")
    assert model.monitor(rows).drifted == {}
    assert get_broken_symptoms(model.monitor(rows.assign(x=rows.x * 100))) == {"x": "scale"}


def test_sorting_by_label_does_not_inflate_autocorrelation():
    frame = (
        make_shop_frame()
        .drop(columns="sold")
        .assign(price=lambda rows: rows.price + 50 * rows.label)
    )
    columns = scan_dataset(frame.sort_values("label", kind="stable")).profile.columns
    assert columns["price"].rows_of_one_level == 0
    assert columns["warmth"].rows_of_one_level > 300
    shuffled_columns = scan_dataset(
        make_shop_frame().sample(frac=1, random_state=0)
    ).profile.columns
    assert 100 < shuffled_columns["batch"].rows_of_one_value < 300


@pytest.mark.parametrize(
    ("column", "corrupt_values"),
    [
        ("price", lambda values: values / 10),
        ("price", lambda _: None),
        ("price", lambda values: values + 273),
        ("price", lambda _: 0),
        ("city", lambda values: "x" + values),
        ("city", lambda _: None),
        ("note", lambda _: None),
    ],
)
def test_check_identifies_inconsistent_file_or_row_range(column, corrupt_values, tmp_path):
    parts = [make_shop_frame(400, seed, "2024-01-01", 9) for seed in range(12)]
    parts = [part.assign(note=part.price.astype(str) + " paid in " + part.city) for part in parts]
    parts[7][column] = corrupt_values(parts[7][column])
    files = [write_file(tmp_path / f"part{index}.csv", part) for index, part in enumerate(parts)]
    file_finding = get_finding(tabular.check(files, "label"), "parts_differ")
    assert file_finding["evidence"]["columns"] == [column]
    assert "part7.csv" in file_finding["message"]
    row_range_finding = get_finding(tabular.check(pd.concat(parts), "label"), "parts_differ")
    assert row_range_finding["evidence"]["columns"] == [column]
    assert "rows 2," in row_range_finding["message"]


@pytest.mark.parametrize("order", ["sold", "price", "label", "city"])
def test_sorted_data_has_no_inconsistent_segment(order):
    result = tabular.check(make_shop_frame().sort_values(order, kind="stable"), "label")
    assert get_finding(result, "parts_differ")["status"] == "pass"


def poll_once(run_directory, options_class=MonitorWatchOptions):
    watcher = Watcher(Run(run_directory), ["in"], options_class(settle=0))
    return [(result.data[0], result.ok) for result in watcher.poll_results()]


def test_watch_reports_unreadable_files_and_continues(run_copy, tmp_path, capsys):
    (tmp_path / "in").mkdir()
    assert poll_once(run_copy) == []
    assert 'Waiting for a file in "in"' in capsys.readouterr().err
    (tmp_path / "in/a.csv").symlink_to("nowhere")
    os.mkfifo(tmp_path / "in/b.csv")
    write_file(tmp_path / "in/c.csv", CHURN_FRAME)
    expected = [("in/a.csv", False), ("in/b.csv", False), ("in/c.csv", True)]
    assert poll_once(run_copy) == poll_once(run_copy, WatchOptions) == expected
    assert poll_once(run_copy) == []
    write_file(tmp_path / "in/nowhere", CHURN_FRAME.drop(columns="churned"))
    assert poll_once(run_copy) == [("in/a.csv", True)]


def test_watch_raises_if_training_process_has_exited(run_copy, tmp_path):
    (tmp_path / "killed").mkdir()
    (tmp_path / "killed/.tabular.lock").touch()
    with pytest.raises(tabular.InputError, match="stopped during its scan"):
        next(tabular.watch("killed", SAMPLE))
    state = json.loads((run_copy / "run.json").read_text())
    write_file(run_copy / "run.json", json.dumps(state | {"status": "training"}))
    Run(run_copy).append_event("start", step=0)
    with Run(run_copy).acquire_lock():
        assert poll_once(run_copy) == []
    with pytest.raises(tabular.InputError, match="nothing is training it"):
        next(tabular.watch(run_copy, SAMPLE, labelled=False))
