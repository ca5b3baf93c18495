"""Compare the probabilities from the CLI, the server and the export with the Python API's.

    python benchmarks/serving.py PYTHON

PYTHON is the interpreter of an environment with the latest TensorFlow and without tabular.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import measure
import numpy as np
import pandas as pd

import tabular

LOAD_EXPORT_SCRIPT = """
import json, sys
import tensorflow as tf
export_directory = sys.argv[1]
rows = json.load(open(sys.argv[2]))
inputs = {}
for spec in json.load(open(export_directory + "/signature.json"))["inputs"]:
    missing_value = "" if spec["dtype"] == "string" else float("nan")
    values = [missing_value if row[spec["column"]] is None else row[spec["column"]] for row in rows]
    inputs[spec["name"]] = tf.constant(values, spec["dtype"])
model = tf.saved_model.load(export_directory)
outputs = model.signatures["serving_default"](**inputs)
probabilities = outputs["probabilities"].numpy().tolist()
print(json.dumps({"version": tf.__version__, "probabilities": probabilities}))
"""
CLIENT_COUNT = 16
REQUEST_COUNT = 3_000


@contextmanager
def run_server(run_directory):
    """Start `tabular serve` on `run_directory`, and yield its (port, URL path)."""
    command = [*measure.TABULAR_COMMAND, "serve", run_directory, "--port", "0"]
    server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        yield re.search(r"http://127\.0\.0\.1:(\d+)(\S+)", server.stderr.readline()).groups()
    finally:
        server.terminate()
        server.wait()


def send_requests(address, records, client_count=CLIENT_COUNT, request_count=REQUEST_COUNT):
    """Send single-row requests. Return (probabilities per request, requests per second)."""
    bodies = [json.dumps({"instances": [record]}).encode() for record in records]

    def run_client(request_indices):
        with closing(HTTPConnection("127.0.0.1", int(address[0]), timeout=60)) as connection:
            for index in request_indices:
                connection.request("POST", address[1], bodies[index % len(bodies)])
                responses[index] = connection.getresponse().read()

    responses = [b""] * request_count
    start_time = time.perf_counter()
    with ThreadPoolExecutor(client_count) as pool:
        list(pool.map(run_client, np.array_split(np.arange(request_count), client_count)))
    requests_per_second = request_count / (time.perf_counter() - start_time)
    return [
        json.loads(response)["predictions"][0]["probabilities"] for response in responses
    ], requests_per_second


def main(directory, python):
    frame = pd.read_csv(measure.ROOT / "data" / "sample.csv").rename(columns={"age": "Age (yrs)"})
    model = tabular.train(frame, "churned", directory / "run")
    test_frame = frame.sample(300, random_state=0).replace({"north": "unseen"})
    expected = model.predict(test_frame).iloc[:, 1:].to_numpy()
    test_frame.to_csv(directory / "new.csv", index=False)
    test_frame.to_json(directory / "new.json", orient="records")

    measure.run_tabular(
        "predict", directory / "run", directory / "new.csv", "--output", directory / "out.csv"
    )
    export_directory = model.export(directory / "export").output
    export_result = measure.run_timed(
        python, "-I", "-c", LOAD_EXPORT_SCRIPT, export_directory, directory / "new.json"
    ).result
    with run_server(directory / "run") as address:
        server_probabilities, _ = send_requests(
            address, json.loads((directory / "new.json").read_text())
        )
    measure.print_header("interface", "largest difference from the Python API")
    for name, probabilities in {
        "CLI": pd.read_csv(directory / "out.csv").iloc[:, 1:].to_numpy(),
        f"export, in TensorFlow {export_result['version']}": export_result["probabilities"],
        f"server: {REQUEST_COUNT:,} requests, {CLIENT_COUNT} clients": np.reshape(
            server_probabilities, (-1, len(test_frame), 2)
        ),
    }.items():
        measure.print_row(name, f"{np.abs(probabilities - expected).max():.1e}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), sys.argv[1])
