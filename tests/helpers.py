import json
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pandas as pd

from tabular.config import DataOptions
from tabular.data.files import reader
from tabular.data.scan import scan
from tabular.data.scan.describe import build_dataset_profile
from tabular.run.migrations import FORMAT_VERSION

ROOT = Path(__file__).parent.parent
SAMPLE = ROOT / "data" / "sample.csv"
STORED = ROOT / "tests" / "stored"
QUICK_OPTIONS = {"max_steps": 60, "eval_every": 60, "hidden_units": "16", "batch_size": 64}
TABULAR_COMMAND = [sys.executable, "-m", "tabular"]


def make_frame(rows=600, seed=0):
    """`x` and `colour` decide the label, with noise."""
    rng = np.random.default_rng(seed)
    x, colour = rng.normal(size=rows).round(3), rng.choice(["red", "green", "blue"], rows)
    logits = 2 * x + 1.5 * (colour == "red") - 0.5 + rng.logistic(size=rows)
    noise = (rng.normal(size=rows) * 1000).round(2)
    label = np.where(logits > 0, "yes", "no")
    return pd.DataFrame({"x": x, "noise": noise, "colour": colour, "label": label})


def write_file(path, content):
    if isinstance(content, pd.DataFrame):
        content = content.to_csv(index=False)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def scan_dataset(data, label="label", **options):
    """Return the DatasetProfile of `data`. Its sample holds every row of a small file."""
    parsed = DataOptions.parse({"label": label, **options})
    return build_dataset_profile(
        scan.scan_sources(reader.open_sources(data, parsed, [label]), parsed), parsed
    )


def decode_columns(data, label="label", **options):
    """Return the decoded values of `data`, by column."""
    dataset = scan_dataset(data, label, **options)
    schema, rows = dataset.schema, dataset.sample
    offsets = {column.name: column.offset for column in schema.select_columns("numeric")}
    table = {"label": [schema.classes[k] for k in rows.labels]}
    for (name, part), values in zip(schema.numeric_slots, rows.numeric.T, strict=True):
        exact = [float(f"{value:.7g}") + offsets.get(name, 0) for value in values]
        table[f"{name} {part}".strip()] = [None if np.isnan(v) else v for v in exact]
    for column, codes in zip(schema.select_columns("categorical"), rows.codes.T, strict=True):
        table[column.name] = [("(unseen)", None, *column.values)[code] for code in codes]
    return table


def get_finding(result, code):
    findings = result["findings"] if isinstance(result, dict) else result.to_dict()["findings"]
    return next(item for item in findings if item["code"] == code)


def format_flags(**options):
    return [part for k, v in options.items() for part in ("--" + k.replace("_", "-"), str(v))]


def start_process(*arguments, env=None, command=TABULAR_COMMAND, **settings):
    return subprocess.Popen(
        [*command, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | (env or {}),
        **settings,
    )


def wait_for_process(process, timeout=120):
    """Return the exit code, the JSON on stdout, and stderr."""
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return process.returncode, json.loads(out) if out else None, err


def copy_stored_run(directory, version=FORMAT_VERSION):
    return shutil.copytree(STORED / f"format-{version}", directory / "run")


class Server:
    """`tabular serve` on loopback, which must end cleanly on SIGTERM."""

    def __init__(self, run, *options):
        self.process = start_process("serve", run, "--port", "0", *options)
        address = re.search(r"http://127\.0\.0\.1:(\d+)(\S+)", self.process.stderr.readline())
        self.port, self.path = int(address[1]), address[2]

    def send_request(self, body, path=None):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        url = f"http://127.0.0.1:{self.port}{path or self.path}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(url, data, timeout=60) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        code, _, self.log = wait_for_process(self.process, timeout=30)
        assert code == 0, self.log


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.05)


def write_partitioned(directory, frame, keys, suffix=".csv"):
    """Write `frame` as Spark would. Return its rows in file order, with `keys` last."""
    parts = []
    for values, rows in frame.groupby(keys):
        partition_directory = directory.joinpath(
            *(f"{k}={v}" for k, v in zip(keys, values, strict=True))
        )
        partition_directory.mkdir(parents=True)
        own = rows.drop(columns=keys)
        save = own.to_parquet if suffix == ".parquet" else own.to_csv
        save(partition_directory / f"part-0{suffix}", index=False)
        parts.append(own.join(rows[keys]))
    (directory / "_SUCCESS").touch()
    return pd.concat(parts, ignore_index=True)
