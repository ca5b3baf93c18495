"""The validation split gives unbiased estimates of the metrics on new data."""

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK_OPTIONS, get_finding, make_frame

import tabular
from tabular.commands.predict import InMemoryScorer
from tabular.config import PredictOptions
from tabular.data.split.assignment import TRAIN_ROLE, VALIDATION_ROLE
from tabular.history import select_best_checkpoint
from tabular.run.directory import Run
from tabular.run.predictor import Predictor

RNG = np.random.default_rng(0)
TRAIN_OPTIONS = QUICK_OPTIONS | {"max_steps": 300, "eval_every": 100}


def make_labeled_frame(values, labels, **extra_columns):
    return pd.DataFrame(values.round(3)).add_prefix("x").assign(**extra_columns, label=labels * 1)


PATIENT_INDICES = RNG.permutation(np.arange(200).repeat(10))
PATIENT_FRAME = make_labeled_frame(
    RNG.normal(size=(200, 6))[PATIENT_INDICES] + RNG.normal(0, 0.03, (2_000, 6)),
    (RNG.random(200) < 0.5)[PATIENT_INDICES],
    patient=[f"p{index}" for index in PATIENT_INDICES],
)
SMOOTHED_SERIES = pd.DataFrame(RNG.normal(size=(3_000, 5))).ewm(alpha=0.03).mean().to_numpy() * 8
SENSOR_FRAME = make_labeled_frame(SMOOTHED_SERIES[:, 1:], SMOOTHED_SERIES[:, 0] > 0)
DAY_INDICES = RNG.integers(100, size=6_000)
FEATURES = RNG.normal(size=(6_000, 2))
DATED_FRAME = make_labeled_frame(
    FEATURES,
    1.5 * FEATURES[:, 0] + 2 * RNG.normal(size=100)[DAY_INDICES] + RNG.logistic(size=6_000) > 0,
    date=pd.Timestamp("2024-01-01") + pd.to_timedelta(DAY_INDICES, "D"),
)
NOISE_FRAME = make_labeled_frame(RNG.normal(size=(1_500, 4)), RNG.random(1_500) < 0.2)
OVERSAMPLED_FRAME = pd.concat([NOISE_FRAME, *[NOISE_FRAME[NOISE_FRAME.label == 1]] * 4]).sample(
    frac=1, random_state=0
)


def assign_roles(frame, **options):
    """Return each row's role, and assert that the text and cache sources assign the same ones."""
    frame.to_csv("a.csv", index=False)
    tables = [
        tabular.scan("a.csv", "label", input=source, eval_fraction=0.2, force=True, **options)
        for source in ("text", "cache")
    ]
    text, cached = (table.assignment.read_roles(np.arange(len(frame))) for table in tables)
    assert np.array_equal(text, cached)
    return text


def find_shared_keys(keys, roles):
    """Return the `keys` that occur both inside and outside the validation set."""
    keys = np.asarray(keys)
    return set(keys[roles == VALIDATION_ROLE]) & set(keys[roles != VALIDATION_ROLE])


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        (PATIENT_FRAME, {"group": "PATIENT"}),
        (PATIENT_FRAME, {}),
        (PATIENT_FRAME.drop(columns="patient"), {}),
    ],
    ids=["explicit", "detected", "near-duplicates"],
)
def test_groups_do_not_span_training_and_validation_sets(frame, options):
    roles = assign_roles(frame, **options)
    assert not find_shared_keys(PATIENT_INDICES, roles)
    assert np.mean(roles == VALIDATION_ROLE) == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("options", [{"time": "date"}, {"time": "date", "drop": "date"}, {}])
def test_time_split_holds_out_latest_dates(options):
    roles = assign_roles(DATED_FRAME, **options)
    last_training_day = DAY_INDICES[roles != VALIDATION_ROLE].max()
    assert DAY_INDICES[roles == VALIDATION_ROLE].min() > last_training_day
    assert last_training_day == pytest.approx(79, abs=2)


@pytest.mark.parametrize("options", [{"split": "last"}, {}])
def test_last_split_holds_out_final_rows(options):
    validation_indices = np.flatnonzero(assign_roles(SENSOR_FRAME, **options) == VALIDATION_ROLE)
    assert validation_indices.tolist() == list(range(2_400, 3_000))
    assert find_shared_keys(np.arange(3_000) // 100, assign_roles(SENSOR_FRAME, split="random"))


@pytest.mark.parametrize("split", ["auto", "random", "last"])
def test_duplicates_share_split_unless_features_have_low_cardinality(split):
    assert not find_shared_keys(
        OVERSAMPLED_FRAME.index, assign_roles(OVERSAMPLED_FRAME, split=split)
    )
    low_cardinality_frame = make_labeled_frame(
        RNG.integers(3, size=(1_000, 2)), RNG.random(1_000) < 0.5
    )
    assert (
        len(
            find_shared_keys(
                low_cardinality_frame.x0 * 3 + low_cardinality_frame.x1,
                assign_roles(low_cardinality_frame, split=split),
            )
        )
        == 9
    )


@pytest.mark.parametrize(
    "options",
    [{"seed": seed} for seed in range(4)] + [{"split": "last"}, {"group": "g"}, {"time": "x"}],
)
def test_classes_with_two_rows_are_in_both_sets(options):
    frame = make_frame(500).assign(g=np.arange(500) // 5)
    frame.loc[[3, 40], "label"] = "early"
    frame.loc[[490, 499], "label"] = "late"
    frame.loc[498, "label"] = "once"
    roles = assign_roles(frame, **options)
    assert {"yes", "no", "early", "late"} <= set(frame.label[roles == VALIDATION_ROLE])
    assert {"yes", "no", "early", "late"} <= set(frame.label[roles == TRAIN_ROLE])


@pytest.mark.parametrize(
    "sort_columns", [[], ["label"], ["x"], ["colour"], ["label", "x"], ["date"]]
)
def test_independent_rows_use_random_split_in_any_order(sort_columns):
    frame = make_frame(5_000).assign(
        date=DATED_FRAME.date[:5_000], customer_id=RNG.integers(900, size=5_000)
    )
    result = tabular.check(frame.sort_values(sort_columns), "label")
    assert result.split["way"] == "random"
    assert get_finding(result, "rows_dependent")["status"] == "pass"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "colour"}, "must hold dates or numbers"),
        ({"group": "label"}, "both `label` and `group`"),
        ({"group": "x", "split": "last"}, "only one of"),
        ({"group": "nobody"}, 'no column "nobody"'),
    ],
)
def test_invalid_split_options_raise_input_error(options, message):
    with pytest.raises(tabular.InputError, match=message):
        tabular.check(make_frame(), "label", **options)


def test_reported_metrics_are_computed_on_unseen_groups():
    model = tabular.train(PATIENT_FRAME, "label", "run", **TRAIN_OPTIONS | {"hidden_units": 64})
    finding = get_finding(model.result, "rows_dependent")
    assert model.metrics["auc"] < min(0.7, model.result.random_metrics["auc"])
    assert f"{model.result.random_metrics['auc']:.3f}" in finding["message"]
    assert "--group patient" in finding["advice"]
    assert model.result.intervals["auc"][0] < 0.5
    assert len(model.predict(PATIENT_FRAME.drop(columns="patient"))) == 2_000
    warm_model = tabular.train(PATIENT_FRAME, "label", "warm", warm_start="run", max_steps=8)
    assert warm_model.result.split == {"way": "group", "column": "patient", "found": False}
    summary = repr(model)
    assert summary.startswith("Checks:")
    assert (
        summary.index("rows_dependent")
        < summary.index("Scores on")
        < summary.index("Permutation importance")
    )
    assert "Stopped because" in summary


def test_time_split_refits_on_all_rows_and_ignores_absolute_date():
    frame = DATED_FRAME.assign(
        shop=np.where((DAY_INDICES >= 90) & (FEATURES[:, 1] > 0), "new", "old")
    )
    frame.loc[frame.shop == "new", "label"] = 1
    model = tabular.train(frame, "label", "run", time="date", **TRAIN_OPTIONS)
    assert get_finding(model.result, "rows_dependent")["status"] == "pass"
    assert "every row" in model.result.metrics_note
    row = {"x0": -1.0, "x1": 1.0, "shop": "new"}
    days = pd.date_range("2024-01-01", periods=9, freq="7D").append(pd.to_datetime(["2030-01-07"]))
    probabilities = model.predict([row | {"date": day} for day in days]).probability_1
    predictor = Predictor(Run("run"), select_best_checkpoint(Run("run").read_checkpoint_records()))
    scorer = InMemoryScorer(predictor)
    before_refit = scorer.predict_frame(
        [row | {"date": days[0]}], PredictOptions(), check_data=False
    )
    assert probabilities.min() > before_refit.probability_1[0] + 0.1
    assert np.ptp(probabilities) < 1e-6
    assert tabular.train(frame, "label", "run", time="date", **TRAIN_OPTIONS).result == model.result


def test_date_feature_is_not_extrapolated():
    frame = DATED_FRAME.assign(label=DAY_INDICES / 20 + RNG.logistic(size=6_000) > 2.5)
    model = tabular.train(frame, "label", "run", split="random", **QUICK_OPTIONS)
    # The weekday and the day of the year repeat exactly every 400 years.
    rows = [{"x0": 0.0, "x1": 0.0, "date": f"{year}-03-01"} for year in (1624, 1224, 2424, 2824)]
    probabilities = model.predict(rows).probability_True
    assert np.allclose(probabilities[::2], probabilities[1::2], atol=1e-4)
    assert 0.001 < probabilities[0] < probabilities[2] < 0.999


def test_warm_start_model_is_kept_unless_training_improves_it():
    initial_frame = make_frame(5_000)
    small_frame = make_frame(300, seed=1)
    test_frame = make_frame(5_000, seed=2)
    initial_model = tabular.train(initial_frame, "label", "first", **TRAIN_OPTIONS)
    options = {"warm_start": "first", "max_steps": 400, "eval_every": 400, "dropout": 0}
    warm_model = tabular.train(small_frame, "label", "warm", **options)
    assert get_finding(warm_model.result, "warm_start_no_gain")["status"] == "warn"
    assert (
        tabular.load("warm").evaluate(test_frame).metrics
        == initial_model.evaluate(test_frame).metrics
    )

    shifted_frame = make_frame(2_000, seed=3).assign(x=lambda frame: -frame.x)
    warm_model = tabular.train(
        pd.concat([initial_frame[:500], shifted_frame]),
        "label",
        "better",
        split="random",
        **options,
    )
    finding = get_finding(warm_model.result, "warm_start_no_gain")
    assert finding["status"] == "pass"
    assert finding["evidence"]["rows"] == warm_model.result.training["held_out_rows"] < 240


def test_advice_omits_options_already_set():
    frame = make_frame(3_000).assign(label=lambda frame: frame.x > 2)

    def get_imbalance_advice(model_directory, **options):
        model = tabular.train(frame, "label", model_directory, **QUICK_OPTIONS, **options)
        assert get_finding(model.result, "overfitting")["status"] == "pass"
        return get_finding(model.result, "label_imbalance")["advice"]

    assert "--tune-threshold" in get_imbalance_advice("a")
    assert "--tune-threshold" not in get_imbalance_advice("b", tune_threshold="f1")
    result = tabular.check(make_frame().sort_values("label"), "label")
    assert "0%" not in get_finding(result, "label_order")["message"]


def test_independent_groups_keep_narrow_intervals_and_uneven_split_is_reported():
    frame = make_frame(2_000).assign(g=PATIENT_INDICES % 30)
    model = tabular.train(frame, "label", "a", group="g", **QUICK_OPTIONS)
    low, high = model.result.intervals["auc"]
    assert high - low < 0.13
    assert get_finding(tabular.diagnose("a"), "split_uneven")["status"] == "pass"
    model = tabular.train(
        make_frame(2_000).sort_values("label"), "label", "b", split="last", **QUICK_OPTIONS
    )
    assert '"no"' in get_finding(model.result, "split_uneven")["message"]


def test_repeated_values_of_single_feature_are_not_duplicates():
    ages = np.random.default_rng(0).integers(18, 90, (3_000, 1))
    frame = make_labeled_frame(
        ages, ages[:, 0] + np.random.default_rng(1).normal(0, 20, 3_000) > 50
    )
    assert len(find_shared_keys(frame.x0, assign_roles(frame))) > 60
    assert get_finding(tabular.check(frame, "label"), "duplicate_rows")["status"] == "skipped"
