"""The REST protocol. These tests also run on the latest Python, without TensorFlow."""

import asyncio
import base64
import json
import re
import socket

import pandas as pd
import pytest
from helpers import STORED, Server, copy_stored_run

import tabular
from tabular.commands import rest
from tabular.commands.serve import RequestBatcher
from tabular.run.directory import Run
from tabular.run.predictor import Predictor

MODEL_PATH = "/v1/models/run"
ROWS = [
    {"x": 0.5, "noise": None, "colour": "red", "count": 1, "day": "2024-01-08"},
    {"x": -1, "noise": 3.5, "colour": "blue", "count": 2, "day": None},
]
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    return copy_stored_run(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def send_request(run_directory):
    with Server(run_directory, "--threshold", 0.99) as server:
        yield server.send_request


def test_row_and_columnar_requests_match_python_api(send_request, run_directory):
    expected = tabular.load(run_directory).predict(ROWS, threshold=0.99, explain=1)
    row_outputs = send_request({"instances": ROWS, "explain": 1})[1]["predictions"]
    request = {"inputs": COLUMNS, "explain": 1, "signature_name": "serving_default"}
    column_outputs = send_request(request, f"{MODEL_PATH}/versions/1:predict")[1]["outputs"]
    assert pd.DataFrame(row_outputs).to_dict("list") == column_outputs
    assert [row[1] for row in column_outputs["probabilities"]] == pytest.approx(
        expected.probability_yes
    )
    assert column_outputs["prediction"] == ["no", "no"]
    assert expected.probability_yes[0] > 0.5
    assert column_outputs["reason_1"] == expected.reason_1.tolist()
    assert column_outputs["effect_1"] == pytest.approx(expected.effect_1)


def test_request_accepts_saved_model_value_encodings(send_request):
    encoded_rows = [
        ROWS[0] | {"colour": {"b64": base64.b64encode(b"red").decode()}, "day": 1_704_672_000},
        ROWS[1] | {"day": float("nan")},
    ]
    assert send_request({"instances": encoded_rows}) == send_request({"instances": ROWS})


def test_model_status_matches_tensorflow_serving_format(send_request):
    expected_status = {"version": "1", "state": "AVAILABLE"}
    expected_status["status"] = {"error_code": "OK", "error_message": ""}
    for path in (MODEL_PATH, f"{MODEL_PATH}/versions/1", "/health"):
        assert send_request(None, path) == (200, {"model_version_status": [expected_status]})
    for path in ("/v1/models/other", f"{MODEL_PATH}/versions/2"):
        assert send_request(None, path)[0] == 404
        assert send_request({"instances": ROWS}, f"{path}:predict")[0] == 404


def make_body_with_second_row(**overrides):
    return {"instances": [ROWS[0], ROWS[1] | overrides]}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"{", "not valid JSON"),
        ({"rows": []}, '"instances" or "inputs"'),
        ({"instances": ROWS, "inputs": COLUMNS}, '"instances" or "inputs"'),
        ({"instances": ROWS, "signature_name": "classify"}, "serving_default"),
        ({"instances": ROWS, "explain": "all"}, '"explain"'),
        ({"instances": []}, "1 to 10,000 rows"),
        ({"instances": [3]}, "instances[0]"),
        ({"instances": [ROWS[0], {"noise": 1}]}, 'instances[1] has no column "x"'),
        ({"inputs": COLUMNS | {"x": [1]}}, "lists of one length"),
        ({"inputs": COLUMNS | {"x": [1, "a. b"]}}, 'inputs[1], column "x": "a. b" is not a number'),
        (make_body_with_second_row(colour=[1]), 'instances[1]: "colour" must be a single value'),
        (make_body_with_second_row(colour={"b64": "?"}), "Base64"),
        (make_body_with_second_row(colour="\ud800"), "not valid JSON"),
        (make_body_with_second_row(day=1e300), "seconds since 1970"),
        (make_body_with_second_row(day="01/02/2024"), "Write the dates as 2024-01-31"),
    ],
    ids=range(15),
)
def test_bad_request_error_names_field_and_no_cli_flag(send_request, body, message):
    status, response = send_request(body)
    assert status == 400
    assert message in response["error"]
    assert "--" not in response["error"]


def test_batched_requests_get_independent_responses_and_errors(run_directory):
    handler = rest.PredictHandler(Predictor(Run(run_directory)), False)
    valid_bodies = [
        {"inputs": COLUMNS},
        {"instances": ROWS[1:]},
        make_body_with_second_row(x="0,5"),
    ]

    async def submit_concurrently(bodies):
        requests = [handler.parse_request(json.dumps(body).encode()) for body in bodies]
        responses = await asyncio.gather(
            *map(RequestBatcher(handler).submit_request, requests), return_exceptions=True
        )
        return [re.sub(r"(0\.\d{4})\d+", r"\1", str(response)) for response in responses]

    for bodies in (valid_bodies, [*valid_bodies, make_body_with_second_row(x="one")]):
        assert asyncio.run(submit_concurrently(bodies)) == [
            asyncio.run(submit_concurrently([body]))[0] for body in bodies
        ]
    assert asyncio.run(submit_concurrently(bodies))[-1].startswith('instances[1], column "x"')


def test_request_and_response_sizes_are_limited(send_request, run_directory, monkeypatch):
    assert send_request(b" " * ((4 << 20) + 1))[0] == 413
    monkeypatch.setattr(rest, "MAX_RESPONSE_BYTES", 2_000)
    handler = rest.PredictHandler(Predictor(Run(run_directory)), False)
    rows = pd.read_csv(STORED / "rows.csv")

    def predict_rows(row_count):
        body = f'{{"instances": {rows[:row_count].to_json(orient="records")}}}'
        return handler.predict_batch([handler.parse_request(body.encode())])[0]

    with pytest.raises(tabular.InputError, match=r"1 to (\d+) rows, not 99") as error_info:
        predict_rows(99)
    max_row_count = int(str(error_info.value).split()[5])
    assert 1_000 < len(str(predict_rows(max_row_count))) <= 2_000


def test_incomplete_upload_does_not_block_sigterm_or_log_traceback(run_directory):
    partial_request = (
        f"POST {MODEL_PATH}:predict HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{{".encode()
    )
    with socket.socket() as stalled_socket, Server(run_directory) as server:
        with socket.create_connection(("127.0.0.1", server.port)) as closed_socket:
            closed_socket.sendall(partial_request)
        stalled_socket.connect(("127.0.0.1", server.port))
        stalled_socket.sendall(partial_request)
        assert server.send_request({"instances": ROWS})[0] == 200
    assert "Traceback" not in server.log
