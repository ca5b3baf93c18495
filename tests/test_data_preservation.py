"""Row order and value types are preserved from input to output."""

import datetime
import json
import subprocess

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import (
    QUICK_OPTIONS,
    SAMPLE,
    TABULAR_COMMAND,
    decode_columns,
    format_flags,
    get_finding,
    make_frame,
    scan_dataset,
    write_file,
)

import tabular
from tabular.data.store import cache

FRAME = pd.read_csv(SAMPLE)[::100].reset_index(drop=True)
LINES = FRAME.to_csv(index=False).splitlines()


def test_predict_writes_one_output_row_per_input_row(model, tmp_path):
    empty_line = "," * 7
    invalid_line = "oops" + LINES[1][LINES[1].index(",") :]
    lines = [
        *LINES[:3],
        empty_line,
        "",
        "1,2",
        *LINES[3:6],
        invalid_line,
        *LINES[6:],
        empty_line,
        "Total: 5",
    ]
    path = write_file(tmp_path / "a.csv", "\n".join(lines))
    result = model.predict(path, "out.csv", on_bad_row="skip", keep="plan")
    output = pd.read_csv("out.csv")
    expected = model.predict(FRAME).probability_yes
    assert len(output) == 44
    assert result.skipped_rows == 2
    assert get_finding(result, "footer")["status"] == "warn"
    assert output.index[output.prediction.isna()].tolist() == [3, 7]
    assert output.plan[7] == FRAME.plan[0]
    assert np.allclose(output.probability_yes.drop([2, 3, 7, 43]), expected, atol=1e-6)
    all_missing_probability = model.predict([dict.fromkeys(FRAME)]).probability_yes[0]
    assert np.allclose(output.probability_yes[[2, 43]], all_missing_probability, atol=1e-6)

    frame = FRAME.astype({"age": object}).set_axis(range(100, 140))
    frame.loc[105, "age"] = "oops"
    predictions = model.predict(frame, on_bad_row="skip")
    assert predictions.index.equals(frame.index)
    assert predictions.index[predictions.prediction.isna()].tolist() == [105]


def test_blank_line_in_single_column_file_is_missing_value(tmp_path):
    model = tabular.train(make_frame()[["x", "label"]], "label", "run", **QUICK_OPTIONS)
    predictions = model.predict(write_file(tmp_path / "a.csv", 'x\n1.5\n\n""\n-2\n\n'))
    expected = model.predict(pd.DataFrame({"x": [1.5, None, None, -2]}))
    assert np.allclose(predictions.iloc[:, 1], expected.iloc[:, 1])


KEPT_COLUMNS = {
    "id": pd.array([2**53 + 1, None, 7], "Int64"),
    "time": pd.to_datetime(
        ["2024-03-01 10:00:00.123456", None, "2024-07-01"], format="ISO8601"
    ).tz_localize("Asia/Kolkata"),
    "tiny": [1.2345678901234567e-20, np.nan, 3.0],
    "tier": pd.Categorical([3, 1, 3]),
    "flag": pd.array([True, None, False], "boolean"),
}


def test_kept_columns_preserve_values_and_types(model, tmp_path):
    frame = FRAME[:3].assign(**KEPT_COLUMNS)
    names = list(KEPT_COLUMNS)
    pd.testing.assert_frame_equal(model.predict(frame, keep=names)[names], frame[names])
    frame.to_parquet("in.parquet")
    for name in ("out.parquet", "out.csv", "out.jsonl"):
        model.predict("in.parquet", name, keep=names)
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [records[1][name] for name in names] == [None, None, None, 1, None]
    assert records[0]["time"] == "2024-03-01T10:00:00.123456+05:30"
    output_frames = [pd.read_parquet("out.parquet"), model.predict("in.parquet", keep=names)]
    output_frames += [pd.read_csv("out.csv", dtype={"id": "Int64"}, float_precision="round_trip")]
    for row in [records[0], *(table.to_dict("records")[0] for table in output_frames)]:
        assert row["id"] == 2**53 + 1
        assert row["tiny"] == KEPT_COLUMNS["tiny"][0]
        assert row["tier"] == 3
        assert row["flag"] is True
        assert pd.Timestamp(row["time"]).isoformat() == KEPT_COLUMNS["time"][0].isoformat()


@pytest.mark.parametrize(
    "classes", [("FALSE", "TRUE"), ("0.0", "1.0"), ("-1", "+1"), ("-", "+"), ("0.5", "2")]
)
def test_predictions_match_label_type_and_format(classes, tmp_path):
    frame = make_frame().replace({"no": classes[0], "yes": classes[1]})
    path = write_file(tmp_path / "a.csv", frame)
    model = tabular.train(path, "label", "run", **QUICK_OPTIONS)
    loaded = pd.read_csv(path)
    predicted_labels = model.predict(loaded).prediction
    assert predicted_labels.dtype == loaded.label.dtype
    assert (predicted_labels == loaded.label).mean() > 0.7
    model.predict(path, "out.csv")
    assert set(pd.read_csv("out.csv", dtype=str).prediction) == set(classes)


@pytest.mark.parametrize("labels", [["0", "1"], [0.0, 1.0], [False, True], [3, 4]])
def test_classes_preserve_dataframe_label_type(labels):
    typed_classes = scan_dataset(pd.DataFrame({"x": [1, 2], "label": labels})).schema.typed_classes
    assert list(typed_classes) == labels
    assert list(map(type, typed_classes)) == list(map(type, labels))


def test_baseline_model_accepts_different_label_case():
    frame = make_frame()
    new_frame = frame.replace({"no": "False", "yes": "True"})
    tabular.train(frame.replace({"no": "FALSE", "yes": "TRUE"}), "label", "old", **QUICK_OPTIONS)
    result = tabular.train(new_frame, "label", "new", **QUICK_OPTIONS).evaluate(
        new_frame, baseline="old"
    )
    assert result.baseline["log_loss_difference"] == pytest.approx(0, abs=1e-6)


def test_numerically_equal_labels_and_null_token_can_be_distinct_classes(tmp_path):
    path = write_file(tmp_path / "a.csv", "x,label\n" + "1,1.1\n2,1.10\n3,1.2\n4,NA\n" * 3)
    assert scan_dataset(path).schema.typed_classes == ["1.1", "1.10", "1.2"]
    result = tabular.check(path, "label")
    assert get_finding(result, "spelling_kept_apart")["status"] == "warn"
    assert "--not-na NA" in get_finding(result, "label_missing")["advice"]
    model = tabular.train(path, "label", "run", not_na="NA", force=True, **QUICK_OPTIONS)
    assert model.evaluate(path).labels == {"1.1": 3, "1.10": 3, "1.2": 3, "NA": 3}


def test_int96_timestamps_categoricals_and_string_views_are_decoded(tmp_path):
    max_date = datetime.datetime(9999, 12, 31)
    table = pa.table(
        {
            "until": pa.array([max_date, datetime.datetime(2024, 1, 1)], pa.timestamp("us")),
            "label": ["a", "b"],
        }
    )
    pq.write_table(table, "part-0", use_deprecated_int96_timestamps=True, store_schema=False)
    result = tabular.check("part-0", "label")
    assert result.columns["until"].maximum == pytest.approx(253402214400, rel=1e-6)
    assert "2024-01-01 to 9999-12-31" in repr(result)

    frame = pd.DataFrame({"code": pd.Categorical([10, 20, 10]), "label": list("aba")})
    frame.to_parquet("b.parquet")
    string_view_table = pa.table(
        {name: pa.array(frame[name].astype(str).tolist(), pa.string_view()) for name in frame}
    )
    for data in (frame, "b.parquet"):
        assert scan_dataset(data).schema.columns[0].kind == "categorical"
    assert decode_columns(string_view_table) == {"code": [10, 20, 10], "label": list("aba")}


def test_cache_keeps_float32_for_exact_value_embeddings(monkeypatch):
    monkeypatch.setattr(cache, "BFLOAT16_THRESHOLD_BYTES", 0)
    codes = np.random.default_rng(0).integers(5_000, size=600)
    frame = pd.DataFrame(np.ones((600, 300))).assign(code=codes, label=codes % 2)
    table = tabular.scan(frame, "label", input="cache")
    assert next(table.iter_batches()).numeric[:, 0].tolist() == codes.tolist()


@pytest.mark.parametrize(("redirection", "exit_code"), [("2>&1 | true", 0), ("> /dev/full", 2)])
def test_stdout_write_failure_preserves_run(redirection, exit_code):
    script = f'set -o pipefail; "$@" {redirection}'
    flags = format_flags(label="churned", model_dir="run", **QUICK_OPTIONS)
    process = subprocess.run(
        ["bash", "-c", script, "-", *TABULAR_COMMAND, "train", SAMPLE, *flags], capture_output=True
    )
    assert process.returncode == exit_code
    assert b"Traceback" not in process.stderr
    assert tabular.load("run").result.training["steps"] == 60
