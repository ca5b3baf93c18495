"""Each data check reports its defect, and all checks pass on valid data."""

import numpy as np
import pandas as pd
import pytest
from helpers import get_finding, make_frame, write_file

import tabular

RNG = np.random.default_rng(1)
ROW_COUNT = 3_000
VALID_FRAME = make_frame(ROW_COUNT)
IS_POSITIVE = (VALID_FRAME.label == "yes").to_numpy()
SORTED_FRAME = VALID_FRAME.sort_values("label", kind="stable")
DRIFTING_LABELS = np.random.default_rng(2).random(ROW_COUNT) < np.linspace(0.05, 0.5, ROW_COUNT)


def assign_columns(**columns):
    return VALID_FRAME.assign(**columns)


DEFECT_CASES = [
    ("label_single_class", "fail", assign_columns(label="yes")),
    ("label_continuous", "fail", assign_columns(label=RNG.normal(size=ROW_COUNT))),
    ("label_continuous", "fail", assign_columns(label=RNG.integers(40, size=ROW_COUNT) / 4)),
    ("label_imbalance", "warn", assign_columns(label=np.arange(ROW_COUNT) % 100 == 0)),
    ("label_rare_class", "warn", assign_columns(label=["maybe", *VALID_FRAME.label[1:]])),
    ("label_missing", "warn", assign_columns(label=VALID_FRAME.label.mask(VALID_FRAME.x > 2))),
    ("label_order", "pass", SORTED_FRAME),
    ("label_order", "warn", assign_columns(label=DRIFTING_LABELS)),
    ("id_column", "pass", assign_columns(v=np.arange(ROW_COUNT))),
    ("no_features", "fail", VALID_FRAME[["label"]]),
    ("constant_column", "pass", assign_columns(v=3)),
    ("constant_column", "pass", assign_columns(v=np.nan)),
    ("mostly_missing", "warn", assign_columns(v=VALID_FRAME.noise.where(VALID_FRAME.noise > 1700))),
    ("duplicate_column", "warn", assign_columns(v=VALID_FRAME.x)),
    ("extreme_values", "warn", assign_columns(x=[9999999, *VALID_FRAME.x[1:]])),
    (
        "mixed_column",
        "warn",
        assign_columns(v=[n % 50 if n % 3 else f"A/{n % 40}" for n in range(ROW_COUNT)]),
    ),
    ("duplicate_rows", "warn", pd.concat([VALID_FRAME, VALID_FRAME[:500]]).assign(id=range(3_500))),
    ("conflicting_labels", "warn", pd.concat([VALID_FRAME, assign_columns(label="no")[:200]])),
]


@pytest.mark.parametrize(
    ("code", "status", "frame"), DEFECT_CASES, ids=[case[0] for case in DEFECT_CASES]
)
def test_defect_is_reported_with_advice(code, status, frame):
    result = tabular.check(frame, "label")
    finding = get_finding(result, code)
    assert finding["status"] == status
    assert finding["advice"]
    assert f"{status.upper()} {code}" in str(result)
    assert code in result._repr_html_()


def test_valid_data_passes_all_checks():
    result = tabular.check(VALID_FRAME, "label", eval_data=make_frame(500, seed=5))
    assert {finding.status for finding in result.findings} == {"pass"}
    assert not any(finding.is_notable for finding in result.findings)
    assert {code for code, _, _ in DEFECT_CASES} <= {finding.code for finding in result.findings}


def test_inapplicable_checks_are_skipped():
    result = tabular.check(assign_columns(label="yes"), "label")
    for code in ("label_order", "label_leakage", "label_imbalance", "eval_overlap"):
        assert get_finding(result, code)["status"] == "skipped"


@pytest.mark.parametrize(
    ("mechanism", "values"),
    [
        ("category", np.where(IS_POSITIVE, RNG.choice(["a", "b"], ROW_COUNT), "c")),
        ("threshold", IS_POSITIVE * 10 + RNG.random(ROW_COUNT)),
        ("missingness", np.where(IS_POSITIVE, RNG.random(ROW_COUNT), np.nan)),
    ],
)
def test_label_leakage_reports_column_and_mechanism(mechanism, values):
    finding = get_finding(tabular.check(assign_columns(refund=values), "label"), "label_leakage")
    leaks = finding["evidence"]["leaks"]
    assert {name: leak["by"] for name, leak in leaks.items()} == {"refund": mechanism}


def test_identifier_columns_are_ignored_unless_type_is_specified():
    frame = SORTED_FRAME.assign(
        n=np.arange(ROW_COUNT) + 500,
        shuffled=RNG.permutation(ROW_COUNT),
        userId=RNG.choice(10**9, ROW_COUNT, replace=False),
        code=[f"u{n:x}" for n in range(ROW_COUNT)],
        month=np.arange(ROW_COUNT) % 12 + 1,
        income=RNG.choice(10**6, ROW_COUNT, replace=False),
    )
    result = tabular.check(frame, "label")
    id_columns = get_finding(result, "id_column")["evidence"]["columns"]
    assert id_columns == ["n", "shuffled", "userId", "code"]
    assert result.columns["n"].kind == "ignored"
    assert result.columns["income"].kind == "numeric"
    numeric_result = tabular.check(frame, "label", numeric="n")
    assert get_finding(numeric_result, "label_leakage")["evidence"]["columns"] == ["n"]


@pytest.mark.parametrize(
    ("values", "shift"),
    [
        (
            pd.Timestamp("2024-01-01") + pd.to_timedelta(VALID_FRAME.noise // 10, "D"),
            pd.Timedelta(days=30),
        ),
        (VALID_FRAME.noise.round() + 1_700_000_000, 3_600),
        (VALID_FRAME.colour, "ish"),
    ],
    ids=["date", "numeric", "categorical"],
)
def test_columns_with_different_offset_or_vocabulary_are_not_duplicates(values, shift):
    frame = VALID_FRAME[["x", "label"]].assign(first=values, shifted=values + shift, copy=values)
    finding = get_finding(tabular.check(frame, "label", split="random"), "duplicate_column")
    assert finding["evidence"]["groups"] == [["first", "copy"]]


def check_label_order(data, **options):
    return get_finding(tabular.check(data, "label", **options), "label_order")


def test_label_order_pattern_is_classified():
    frames = {
        "sorted": SORTED_FRAME,
        "runs": assign_columns(label=np.arange(ROW_COUNT) // 100 % 2),
        "drift": assign_columns(label=DRIFTING_LABELS),
        "mixed": assign_columns(label=np.arange(ROW_COUNT) % 2),
    }
    for expected_pattern, frame in frames.items():
        assert check_label_order(frame)["evidence"]["pattern"] == expected_pattern


def test_label_order_fails_only_if_shuffle_buffer_is_too_small_for_text_input():
    finding = check_label_order(SORTED_FRAME, input="text", shuffle_buffer=20, batch_size=32)
    assert finding["status"] == "fail"
    assert 0.9 < finding["evidence"]["single_class_batches"] < 1
    assert (
        check_label_order(SORTED_FRAME, input="text", shuffle_buffer=ROW_COUNT)["status"] == "pass"
    )
    assert check_label_order(SORTED_FRAME, shuffle_buffer=20)["status"] == "pass"
    assert check_label_order(VALID_FRAME, input="text", shuffle_buffer=1)["status"] == "pass"


def test_single_class_files_fail_label_order_only_if_sizes_are_unbalanced(tmp_path):
    options = {"input": "text", "shuffle_buffer": 20, "batch_size": 32}
    files = [
        write_file(tmp_path / "no.csv", VALID_FRAME[~IS_POSITIVE]),
        write_file(tmp_path / "yes.csv", VALID_FRAME[IS_POSITIVE]),
    ]
    finding = check_label_order(files, **options)
    assert finding["status"] == "pass"
    assert finding["evidence"]["pattern"] == "per_file"
    write_file(files[1], VALID_FRAME[IS_POSITIVE][:200])
    finding = check_label_order(files, **options)
    assert finding["status"] == "fail"
    assert finding["evidence"]["pattern"] == "per_file"


def test_eval_data_is_checked_for_overlap_and_label_mismatch():
    eval_frame = pd.concat([VALID_FRAME[:100], make_frame(300, seed=9)])
    result = tabular.check(VALID_FRAME, "label", eval_frame)
    assert get_finding(result, "eval_overlap")["evidence"]["share"] == 0.25
    result = tabular.check(VALID_FRAME, "label", eval_frame.replace("yes", "yess"))
    finding = get_finding(result, "label_mismatch")
    assert finding["status"] == "fail"
    assert 'nearest known is "yes"' in finding["message"]
    result = tabular.check(VALID_FRAME, "label", VALID_FRAME[IS_POSITIVE])
    assert get_finding(result, "label_mismatch")["status"] == "warn"
