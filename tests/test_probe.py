"""The probe finds dependent rows and leaks from the values alone, and leaves valid data alone."""

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK_OPTIONS, get_finding, make_frame
from sklearn.metrics import roc_auc_score

import tabular
from tabular.data.probe.optimism import compute_placements
from tabular.data.scan import summaries
from tabular.data.split.assignment import PURGED_ROLE, TRAIN_ROLE, VALIDATION_ROLE

ROW_COUNT = 2_000
FIRST_DAY = pd.Timestamp("2023-01-01")


def make_noise_frame(rng, column_count=3, row_count=ROW_COUNT):
    return pd.DataFrame(rng.normal(size=(row_count, column_count)).round(3)).add_prefix("x")


def draw_labels(rng, logits):
    return (logits + rng.logistic(size=len(logits)) > 0) * 1


def make_drifting_frame(rng, encode_day):
    """Shuffled rows in which the predictive feature changes halfway through two years."""
    frame = make_noise_frame(rng)
    days = pd.Series(rng.integers(730, size=ROW_COUNT))
    labels = draw_labels(rng, 3 * np.where(days < 365, frame.x0, frame.x1))
    return frame.assign(when=encode_day(FIRST_DAY + pd.to_timedelta(days, "D")), label=labels)


def make_keyed_frame(rng, keys):
    """Rows whose label depends on a string key, which no other feature identifies."""
    frame = make_noise_frame(rng)
    labels = draw_labels(rng, frame.x0 + 1.5 * rng.normal(size=keys.max() + 1)[keys])
    return frame.assign(shop=[f"s{key}" for key in keys], label=labels)


def make_oversampled_frame(rng, original_count=100):
    """Noise with SMOTE applied to class 1. The interpolated rows come last, with their parents."""
    frame = make_noise_frame(rng, 8, 900 + original_count)
    frame["label"] = (frame.index < original_count) * 1
    originals = frame.iloc[:original_count, :8].to_numpy()
    neighbors = np.linalg.norm(originals[:, None] - originals, axis=2).argsort(1)[:, 1:6]
    starts = rng.integers(original_count, size=800)
    ends = neighbors[starts, rng.integers(5, size=800)]
    points = originals[starts] + rng.random((800, 1)) * (originals[ends] - originals[starts])
    synthetic = pd.DataFrame(points.round(3)).add_prefix("x").assign(label=1)
    return pd.concat([frame, synthetic], ignore_index=True), starts, ends


def make_age_frame(rng):
    ages = rng.integers(18, 90, ROW_COUNT)
    return make_noise_frame(rng).assign(age=ages, label=draw_labels(rng, (ages - 50) / 8))


def make_leak_frames(rng):
    """Return (frame, leaking columns, classes) for each kind of leak, by name."""
    noise = make_noise_frame(rng)
    grades = rng.choice(list("abcde"), ROW_COUNT, p=[0.55, 0.15, 0.1, 0.1, 0.1])
    is_positive = rng.random(ROW_COUNT) < 0.3
    flags = pd.DataFrame(rng.random((ROW_COUNT, 5)) < 0.04).add_prefix("flag") * 1
    arrivals = pd.Series(FIRST_DAY + pd.to_timedelta(rng.integers(730, size=ROW_COUNT), "D"))
    offsets = pd.to_timedelta(rng.integers(1, 9, ROW_COUNT) * np.where(is_positive, -1, 1), "D")
    binary = noise.assign(label=is_positive * 1)
    words = rng.choice([f"w{index}" for index in range(500)], (ROW_COUNT, 6))
    return {
        "filled for the majority": (
            noise.assign(reason=noise.x0.where(grades == "a") * 2 + 9, label=grades).drop(
                columns="x0"
            ),
            ["reason"],
            ["a"],
        ),
        "filled for two classes": (
            noise.assign(
                fee=np.where(np.isin(grades, ["b", "c"]), rng.random(ROW_COUNT), np.nan),
                label=grades,
            ),
            ["fee"],
            ["b", "c"],
        ),
        "nonzero for most of a class": (
            binary.assign(refund=is_positive * (rng.random(ROW_COUNT) - 0.3).clip(0)),
            ["refund"],
            ["1"],
        ),
        "flags": (noise.join(flags).assign(label=flags.max(axis=1)), list(flags), ["1"]),
        "difference": (binary.assign(paid=noise.x0 - 0.2 * is_positive), ["paid"], ["1"]),
        "two dates": (binary.assign(start=arrivals, status=arrivals + offsets), ["status"], ["1"]),
        "date in three columns": (
            binary.assign(
                status=arrivals + offsets,
                a=arrivals.dt.year,
                b=arrivals.dt.month_name(),
                c=arrivals.dt.day,
            ),
            ["status"],
            ["1"],
        ),
        "word": (
            binary.assign(
                note=[
                    " ".join([*row, "refunded" * flag])
                    for row, flag in zip(words, is_positive.tolist(), strict=True)
                ]
            ),
            ["note"],
            ["1"],
        ),
    }


LEAK_FRAMES = make_leak_frames(np.random.default_rng(0))


def test_placements_average_to_auc():
    rng = np.random.default_rng(0)
    scores = rng.integers(10, size=300).astype(float)
    targets = rng.random(300) < scores / 20
    placements = compute_placements(scores, targets)
    assert placements[targets].mean() == pytest.approx(roc_auc_score(targets, scores))
    assert placements[~targets].mean() == pytest.approx(roc_auc_score(targets, scores))


@pytest.mark.parametrize(
    "encode_day",
    [
        lambda dates: dates,
        lambda dates: dates.dt.year,
        lambda dates: dates.dt.strftime("%Y%m%d").astype(int),
        lambda dates: dates.dt.as_unit("s").astype("int64"),
    ],
    ids=["date", "year", "yyyymmdd", "unix"],
)
def test_concept_drift_selects_time_split_in_any_notation(encode_day):
    result = tabular.check(make_drifting_frame(np.random.default_rng(0), encode_day), "label")
    assert result.split == {"way": "time", "column": "when", "found": True}


def test_early_period_with_another_class_rate_selects_time_split():
    rng = np.random.default_rng(0)
    days = rng.integers(1_000, size=ROW_COUNT)
    frame = make_noise_frame(rng).assign(when=FIRST_DAY + pd.to_timedelta(days, "D"))
    frame["label"] = draw_labels(rng, 0.5 * frame.x0 - 4 * (days < 200))
    assert tabular.check(frame, "label").split["way"] == "time"


def test_birth_date_and_year_are_not_times():
    frame = make_age_frame(np.random.default_rng(0))
    births = FIRST_DAY - pd.to_timedelta(frame.pop("age") * 365, "D")
    assert tabular.check(frame.assign(a=births, b=births.dt.year), "label").split["way"] == "random"


def test_sorted_integer_is_a_time_only_by_its_last_token():
    frame = make_drifting_frame(
        np.random.default_rng(0), lambda dates: (dates - FIRST_DAY).dt.days // 30
    )
    frame = frame.sort_values("when")
    result = tabular.check(frame, "label")
    assert result.split["way"] == "random"
    assert get_finding(result, "later_rows_differ")["evidence"]["auc_gap"] > 0.1
    assert tabular.check(frame.rename(columns={"when": "x_month"}), "label").split["way"] == "time"


def test_drift_without_time_column_selects_last_rows():
    frame = make_drifting_frame(np.random.default_rng(0), lambda dates: dates).sort_values("when")
    assert tabular.check(frame.drop(columns="when"), "label").split["way"] == "last"


@pytest.mark.parametrize(
    ("arrangement", "name", "strategy", "kind"),
    [
        ("random", "shop", "random", "categorical"),
        ("random", "shop_id", "group", "categorical"),
        ("equal sizes", "shop", "group", "categorical"),
        ("contiguous", "shop", "group", "ignored"),
    ],
)
def test_key_is_dropped_only_if_it_cannot_recur(arrangement, name, strategy, kind):
    rng = np.random.default_rng(0)
    keys = {
        "random": rng.integers(100, size=ROW_COUNT),
        "equal sizes": rng.permutation(np.arange(ROW_COUNT) % 100),
        "contiguous": np.sort(rng.integers(100, size=ROW_COUNT)),
    }[arrangement]
    result = tabular.check(make_keyed_frame(rng, keys).rename(columns={"shop": name}), "label")
    assert result.split["way"] == strategy
    assert result.columns[name].kind == kind
    assert (get_finding(result, "repeated_key")["status"] == "warn") == (strategy == "random")


def test_key_that_may_recur_gets_both_scores():
    rng = np.random.default_rng(0)
    frame = make_keyed_frame(rng, rng.integers(100, size=ROW_COUNT))
    model = tabular.train(frame, "label", "run", **QUICK_OPTIONS | {"max_steps": 200})
    finding = get_finding(model.result, "repeated_key")
    estimate = model.metrics["auc"] - finding["evidence"]["auc_gap"]
    assert f"{model.metrics['auc']:.3f} falls to about {estimate:.2f}" in finding["message"]
    new_frame = make_keyed_frame(rng, rng.integers(100, 200, ROW_COUNT))
    assert model.evaluate(new_frame).metrics["auc"] == pytest.approx(estimate, abs=0.08)


def test_interpolated_rows_are_not_validated_or_derived_from_validation_rows():
    frame, starts, ends = make_oversampled_frame(np.random.default_rng(0))
    order = np.random.default_rng(1).permutation(len(frame))
    data = tabular.scan(frame.iloc[order], "label", eval_fraction=0.2)
    assert data.split.strategy == "originals"
    roles = data.assignment.read_roles(np.argsort(order))
    is_held_out = roles[:100] == VALIDATION_ROLE
    has_held_out_parent = is_held_out[starts] | is_held_out[ends]
    # A row at the very end of its segment may stand in for the original.
    assert np.sum(roles[1_000:] == VALIDATION_ROLE) <= 5 < is_held_out.sum()
    assert np.mean(roles[1_000:][has_held_out_parent] == PURGED_ROLE) > 0.95
    assert np.mean(roles[1_000:][~has_held_out_parent] == TRAIN_ROLE) > 0.7


def test_interpolated_rows_fail_if_the_sample_is_partial(monkeypatch):
    monkeypatch.setattr(summaries, "MAX_SAMPLE_ROWS", 1_500)
    frame = make_oversampled_frame(np.random.default_rng(0))[0].sample(frac=1, random_state=0)
    assert get_finding(tabular.check(frame, "label"), "interpolated_rows")["status"] == "fail"
    assert tabular.check(frame, "label", eval_data=frame.assign(x0=0.5)).ok


def test_unrepresentative_last_period_is_replaced_and_interval_covers_periods():
    rng = np.random.default_rng(0)
    frame = make_noise_frame(rng, row_count=5_000)
    days = np.arange(5_000) // 10
    labels = draw_labels(rng, np.where(days < 400, 3, 0.6) * frame.x0)
    frame = frame.assign(date=FIRST_DAY + pd.to_timedelta(days, "D"), label=labels)
    data = tabular.scan(frame, "label", eval_fraction=0.2)
    held_out_days = np.unique(days[data.assignment.read_roles(frame.index) == VALIDATION_ROLE])
    assert np.sum(np.diff(held_out_days) > 1) + 1 == data.split.period_count > 1
    assert (held_out_days[-1], len(held_out_days)) == (499, pytest.approx(100, abs=2))

    result = tabular.train(frame, "label", "run", time="date", **QUICK_OPTIONS).result
    assert result.metrics["auc"] < 0.7  # a declared split holds out the last period
    assert result.intervals["auc"][1] > 0.9


def test_column_that_misleads_on_later_rows_is_dropped_unless_declared():
    rng = np.random.default_rng(0)
    years = rng.integers(3, size=ROW_COUNT)
    shops = rng.integers(30, size=ROW_COUNT)
    frame = make_noise_frame(rng).assign(year=2020 + years, shop=[f"s{shop}" for shop in shops])
    frame["label"] = draw_labels(rng, 2 * frame.x0 + 3 * rng.normal(size=(3, 30))[years, shops])
    result = tabular.check(frame, "label")
    assert [name for name, column in result.columns.items() if column.reason] == ["shop"]
    assert '"shop" is not used' in get_finding(result, "rows_dependent")["message"]
    assert "--time year --drop shop" in get_finding(result, "rows_dependent")["advice"]
    result = tabular.check(frame, "label", categorical="shop")
    assert result.columns["shop"].kind == "categorical"
    assert "not used" not in get_finding(result, "rows_dependent")["message"]


def test_integer_key_is_found_among_chance_duplicates():
    rng = np.random.default_rng(0)
    schools = rng.permutation(np.arange(60).repeat(rng.integers(20, 80, 60)))
    frame = pd.DataFrame({"school": schools, "x": rng.integers(3, size=len(schools))})
    frame["label"] = draw_labels(rng, frame.x - 1 + rng.normal(size=60)[schools])
    assert tabular.check(frame, "label").split["column"] == "school"


@pytest.mark.parametrize("name", LEAK_FRAMES)
def test_leak_finding_names_columns_and_classes(name):
    frame, columns, classes = LEAK_FRAMES[name]
    result = tabular.check(frame, "label")
    finding = get_finding(result, "label_leakage")
    assert finding["status"] == "warn"
    assert finding["evidence"]["columns"] == columns
    assert all(sorted(leak["classes"]) == classes for leak in finding["evidence"]["leaks"].values())
    assert result.split["way"] == "random"
    assert (
        get_finding(tabular.check(frame, "label", drop=columns), "label_leakage")["status"]
        == "pass"
    )


def test_separable_or_strongly_predictable_data_has_no_leak():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=ROW_COUNT)
    separable = make_noise_frame(rng, 12) + rng.normal(0, 2.5, (3, 12))[labels]
    predictable = make_noise_frame(rng).assign(label=lambda frame: draw_labels(rng, 6 * frame.x0))
    for frame in (separable.assign(label=labels), predictable):
        assert get_finding(tabular.check(frame, "label"), "label_leakage")["status"] == "pass"


RENAMING_CASES = {
    "age": make_age_frame,
    "date": lambda rng: make_drifting_frame(rng, lambda dates: dates),
    "recurring key": lambda rng: make_keyed_frame(rng, rng.integers(100, size=ROW_COUNT)),
    "contiguous key": lambda rng: make_keyed_frame(rng, np.arange(ROW_COUNT) // 20),
    "amount": lambda rng: make_frame(500).assign(n=rng.choice(10**6, 500, replace=False)),
    "leak": lambda rng: LEAK_FRAMES["date in three columns"][0],
}
NAME_TOKENS = "patient subject person user customer session born birth dob id date year key".split()  # noqa: SIM905


@pytest.mark.parametrize("case", RENAMING_CASES)
def test_renaming_columns_changes_no_feature_split_or_verdict(case):
    rng = np.random.default_rng(0)
    frame = RENAMING_CASES[case](rng)

    def summarize_check(names):
        result = tabular.check(frame.rename(columns=names), "label")
        originals = {new: old for old, new in names.items()}
        return (
            [(column.kind, column.reason) for column in result.columns.values()],
            (result.split["way"], originals.get(result.split["column"])),
            {finding.code: finding.status for finding in result.findings},
        )

    features = frame.columns.drop("label")
    expected = summarize_check({name: name for name in features})
    for tokens in np.array_split(rng.permutation(NAME_TOKENS), 3):
        assert (
            summarize_check({name: "_".join([*rng.permutation(tokens), name]) for name in features})
            == expected
        )
