"""Predictions are consistent across files, data frames, the server and the SavedModel."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import QUICK_OPTIONS, SAMPLE, Server, make_frame, write_file

import tabular
from tabular.estimator import tf


def make_edge_case_frame(row_count, seed):
    """Return rows with non-identifier column names, a sentinel value and formula-like labels."""
    frame = make_frame(row_count, seed).rename(columns={"x": "Age (yrs)", "colour": "größe"})
    frame["class"] = frame["Age _yrs_"] = frame.noise / 7
    frame["epoch"] = 1_700_000_000 + np.random.default_rng(seed).integers(50, size=row_count)
    frame["when"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.noise.abs().round(), "h")
    frame["noise"] = frame.noise.mask(frame.noise > 900, -999)
    return frame.assign(label=frame.label.replace({"yes": "=1+1", "no": "-1"}))


NEW_FRAME = make_edge_case_frame(40, seed=1).drop(columns="label")
NEW_FRAME.loc[:3, "größe"] = [None, "unseen", " RED ", "NA"]
NEW_FRAME.loc[2:4, ["Age (yrs)", "when"]] = None


@pytest.fixture(scope="module")
def trained_model(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("runs") / "edge_cases"
    return tabular.train(
        make_edge_case_frame(800, 0),
        "label",
        run_directory,
        na="-999",
        tune_threshold="f1",
        **QUICK_OPTIONS,
    )


@pytest.fixture(scope="module")
def expected(trained_model):
    return trained_model.predict(NEW_FRAME)


def test_predictions_match_across_input_and_output_formats(trained_model, expected, cli, tmp_path):
    assert list(expected) == ["prediction", "probability_-1", "probability_=1+1"]
    assert expected.iloc[:, 2].std() > 0.1
    per_row_predictions = pd.concat(
        [trained_model.predict(NEW_FRAME[index : index + 1]) for index in NEW_FRAME.index]
    )
    pd.testing.assert_frame_equal(per_row_predictions, expected, atol=1e-5)
    outputs = [
        trained_model.predict(pa.table(NEW_FRAME)),
        trained_model.predict(NEW_FRAME.to_dict("records")),
    ]
    path = write_file(tmp_path / "new.csv", NEW_FRAME)
    readers = {"csv": pd.read_csv, "parquet": pd.read_parquet}
    for suffix, read_output in (
        readers | {"jsonl": lambda name: pd.read_json(name, lines=True)}
    ).items():
        assert (
            cli("predict", trained_model.model_dir, path, "--output", f"out.{suffix}")[1]["rows"]
            == 40
        )
        outputs.append(read_output(f"out.{suffix}"))
    for output in outputs:
        assert np.allclose(output.iloc[:, 1:], expected.iloc[:, 1:], atol=1e-5)
    assert trained_model.predict(NEW_FRAME[:0]).empty


def test_formulas_are_escaped_only_in_csv_output(trained_model, tmp_path):
    notes = ["=SUM(A1)", "@cmd", "+x", "-2+3", "-2.5", "007", 'a,"b"\nc']
    path = write_file(tmp_path / "new.csv", NEW_FRAME[:7].assign(**{"=note": notes}))
    for name in ("out.csv", "out.parquet", "out.jsonl"):
        trained_model.predict(path, output=name, keep="=note")
    written = pd.read_csv("out.csv", dtype=str)
    assert written["'=note"].tolist() == ["'=SUM(A1)", "'@cmd", "'+x", "'-2+3", *notes[4:]]
    assert set(written.prediction) == {"-1", "'=1+1"}
    assert pd.read_parquet("out.parquet")["=note"].tolist() == notes
    assert [
        json.loads(line)["=note"] for line in (tmp_path / "out.jsonl").read_text().splitlines()
    ] == notes


def test_output_is_written_atomically_and_never_overwrites_input(trained_model, tmp_path):
    path = write_file(tmp_path / "new.csv", NEW_FRAME)
    output = write_file(tmp_path / "out.csv", "previous output")
    with pytest.raises(tabular.InputError, match="one of the inputs"):
        trained_model.predict(path, output="./new.csv")
    write_file(path, path.read_text() + "1,2\n")
    with pytest.raises(tabular.InputError, match="line 42"):
        trained_model.predict(path, output=output)
    assert output.read_text() == "previous output"
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["new.csv", "out.csv"]


def test_headerless_file_uses_training_column_order(model, tmp_path):
    frame = pd.read_csv(SAMPLE)[:50]
    path = write_file(
        tmp_path / "a.csv", frame.drop(columns="churned").to_csv(index=False, header=False)
    )
    pd.testing.assert_frame_equal(model.predict(path, no_header=True), model.predict(frame))


def test_exported_model_accepts_raw_columns(trained_model, expected, tmp_path):
    assert [trained_model.export("out").output for _ in range(2)] == ["out/1", "out/2"]
    signature = json.loads((tmp_path / "out/2/signature.json").read_text())
    assert [spec["column"] for spec in signature["inputs"] if spec["prepare"]] == ["when"]
    renamed = {
        spec["column"]: spec["name"]
        for spec in signature["inputs"]
        if spec["column"] != spec["name"]
    }
    assert renamed == {"class": "class_", "Age _yrs_": "Age _yrs__"}
    raw_frame = NEW_FRAME.assign(when=(NEW_FRAME.when - pd.Timestamp(0)).dt.total_seconds()).fillna(
        {"größe": ""}
    )
    inputs = {
        spec["name"]: tf.constant(raw_frame[spec["column"]].tolist(), spec["dtype"])
        for spec in signature["inputs"]
    }
    saved_model = tf.saved_model.load("out/2")
    outputs = saved_model.signatures["serving_default"](**inputs)
    assert np.allclose(outputs["probabilities"], expected.iloc[:, 1:], atol=1e-5)
    assert [
        label.decode() for label in outputs["prediction"].numpy()
    ] == expected.prediction.tolist()


@pytest.fixture(scope="module")
def send_request(trained_model):
    with Server(trained_model.model_dir) as server:
        yield server.send_request


INSTANCES = json.loads(NEW_FRAME.to_json(orient="records", date_format="iso"))


def test_concurrent_clients_receive_matching_responses(send_request, expected):
    row_indices = list(range(40)) * 5
    with ThreadPoolExecutor(8) as pool:
        responses = list(
            pool.map(lambda index: send_request({"instances": [INSTANCES[index]]}), row_indices)
        )
    for index, (status, body) in zip(row_indices, responses, strict=True):
        assert status == 200
        assert body["predictions"][0]["prediction"] == expected.prediction[index]
        assert body["predictions"][0]["probabilities"] == pytest.approx(
            list(expected.iloc[index, 1:]), abs=1e-5
        )


def test_server_accepts_exported_input_names(send_request):
    renamed = {"class": "class_", "Age _yrs_": "Age _yrs__"}
    row = {renamed.get(name, name): value for name, value in INSTANCES[9].items()}
    assert send_request({"instances": [row]}) == send_request({"instances": [INSTANCES[9]]})
