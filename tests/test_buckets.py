"""Bucket input and output, against an S3 server on loopback. No test may reach another host."""

import io
import itertools
import os

import numpy as np
import pandas as pd
import pytest
from helpers import (
    QUICK_OPTIONS,
    SAMPLE,
    decode_columns,
    format_flags,
    make_frame,
    scan_dataset,
    write_file,
    write_partitioned,
)
from s3_server import KEY_ID, SECRET_KEY, S3Server

import tabular
from tabular.commands.watch import Watcher
from tabular.config import MonitorWatchOptions
from tabular.data.files import ranges
from tabular.errors import InputError
from tabular.run.directory import Run

FRAME = make_frame(600).assign(year=np.tile([2023, 2024], 300))
HEADER, BODY = SAMPLE.read_bytes().split(b"\n", 1)
LARGE_CSV = HEADER + b"\n" + BODY * 24


@pytest.fixture(autouse=True)
def s3(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    server = S3Server()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    server.create_bucket()
    monkeypatch.setattr(ranges, "PART_BYTES", 300_000)
    monkeypatch.setattr(ranges, "MAX_FULLY_CACHED_BYTES", 300_000)
    yield server
    server.stop_server()


def intercept_range_request(s3, request_number, handler):
    """Call `handler(start_response)` on range request `request_number`, counted from 1.

    If `handler` returns None, the server then responds normally.
    """
    counter = itertools.count(1)

    def intercept_request(environ, start_response):
        if "HTTP_RANGE" in environ and next(counter) == request_number:
            return handler(start_response)
        return None

    s3.intercept_request = intercept_request


def respond_unavailable(start_response):
    start_response("503 Service Unavailable", [])
    return [b"<Error><Code>SlowDown</Code></Error>"]


def respond_forbidden(environ, start_response):
    start_response("403 Forbidden", [])
    body = f"<Error><Code>AccessDenied</Code><Message>{KEY_ID}</Message></Error>"
    return [body.encode()]


def test_partitioned_gzip_data_gives_same_results_from_bucket_and_disk(s3, tmp_path, cli):
    write_partitioned(tmp_path / "in", FRAME, ["year", "label"], ".csv.gz")
    url = s3.upload_directory(tmp_path / "in")
    remote_model = tabular.train(url, "label", "remote", **QUICK_OPTIONS)
    assert s3.range_bytes_sent == sum(path.stat().st_size for path in tmp_path.glob("in/**/*.gz"))
    local_model = tabular.train("in", "label", "local", **QUICK_OPTIONS)
    assert decode_columns(url) == decode_columns(url + "/year=*/**/*.gz") == decode_columns("in")
    assert remote_model.schema == local_model.schema
    assert remote_model.predict(url + "/").equals(local_model.predict("in"))
    for name in ("a.csv", "a.parquet", "a.jsonl"):
        assert cli("predict", "remote", url, "--output", f"{s3.url}/out/{name}")[0] == 0
        local_model.predict("in", name)
        assert s3.get_object(f"out/{name}") == (tmp_path / name).read_bytes()
    _, evaluate_result = cli("evaluate", "remote", url)
    _, shard_result = cli("shard", url, "--output", "shards")
    assert evaluate_result["rows"] == shard_result["rows"]
    run_files = [path for path in (tmp_path / "remote").rglob("*") if path.is_file()]
    run_bytes = b"".join(path.read_bytes() for path in run_files)
    assert url.encode() in run_bytes
    assert SECRET_KEY.encode() not in run_bytes
    assert KEY_ID.encode() not in run_bytes


def test_large_object_is_downloaded_once(s3, tmp_path):
    remote = scan_dataset(s3.put_object("a.csv", LARGE_CSV), "churned")
    local = scan_dataset(write_file(tmp_path / "a", LARGE_CSV), "churned")
    assert remote.statistics.digest == local.statistics.digest
    assert s3.range_bytes_sent == len(LARGE_CSV) > 2 * ranges.HEAD_PART_END_OFFSETS[-1]


@pytest.mark.parametrize("buffer_bytes", [64 << 20, 1])
def test_remote_parquet_digest_is_independent_of_buffer_size(s3, monkeypatch, buffer_bytes):
    monkeypatch.setattr("tabular.data.files.table_source.REMOTE_BUFFER_BYTES", buffer_bytes)
    frame = make_frame(20_000).assign(
        **{f"n{index}": np.sin(np.arange(20_000) + index) for index in range(9)}
    )
    url = s3.put_object("a.parquet", frame.to_parquet(row_group_size=6_000))
    assert scan_dataset(url).statistics.digest == scan_dataset(frame).statistics.digest


def test_cache_is_invalidated_by_new_or_modified_objects(s3, capsys):
    def scan_bucket():
        """Return the row count, and whether the cache was reused."""
        data = tabular.scan(s3.url, "label", cache_dir="cache", input="cache")
        return data.rows, "Reusing" in capsys.readouterr().err

    text = FRAME.to_csv(index=False)
    s3.put_object("a.csv", text)
    assert scan_bucket() == (600, False)
    assert scan_bucket() == (600, True)
    s3.put_object("a.csv", text.replace("2023", "2022"))  # same size, possibly same mtime
    assert scan_bucket() == (600, False)
    s3.put_object("b.csv", text)
    assert scan_bucket() == (1_200, False)


def test_watcher_processes_new_and_modified_objects(s3, run_copy, monkeypatch):
    monkeypatch.setattr("tabular.commands.watch.time.time", lambda: 4e9)

    def poll_bucket():
        watcher = Watcher(Run(run_copy), [s3.url + "/in"], MonitorWatchOptions())
        return [
            (result.data[0].removeprefix(s3.url), result.rows) for result in watcher.poll_results()
        ]

    assert poll_bucket() == []
    s3.put_object("in/a.csv", SAMPLE.read_bytes())
    assert poll_bucket() == [("/in/a.csv", 4_000)]
    assert poll_bucket() == []
    s3.put_object("in/a.csv", HEADER + b"\n" + BODY * 2)
    s3.intercept_request = lambda environ, start_response: (
        respond_unavailable(start_response) if "HTTP_RANGE" in environ else None
    )
    assert poll_bucket() == []  # a 503 must not mark the object as processed
    s3.intercept_request = lambda *_: None
    assert poll_bucket() == [("/in/a.csv", 8_000)]


def test_bucket_errors_report_cause_without_credentials(s3, cli):
    def get_check_error(data, *arguments):
        exit_code, result = cli("check", data, "--label", "label", *arguments)
        assert exit_code == 2
        assert SECRET_KEY not in str(result)
        assert KEY_ID not in str(result)
        return str(result)

    assert "no such bucket" in get_check_error("s3://absent/in/a.csv")
    assert "no such file" in get_check_error(s3.url + "/in/*.csv")
    assert "BUCKET/KEY" in get_check_error(f"s3://{KEY_ID}:{SECRET_KEY}@{s3.bucket}/a.csv")
    assert "BUCKET/KEY" in get_check_error(f"{s3.url}/a.csv?X-Amz-Signature={SECRET_KEY}")
    s3.put_object("table/_delta_log/0.json", "{}")
    assert "Delta table" in get_check_error(
        s3.put_object("table/a/0.csv", "x").removesuffix("/0.csv")
    )
    s3.intercept_request = respond_forbidden
    assert "access was refused" in get_check_error(s3.url + "/table")


def test_bucket_url_is_rejected_for_run_and_shard_directories(s3, run_copy, cli, tmp_path):
    for command in (
        ["train", SAMPLE, *format_flags(label="churned", model_dir=s3.url)],
        ["shard", SAMPLE, "--output", s3.url],
        ["evaluate", s3.url, SAMPLE],
    ):
        exit_code, result = cli(*command)
        assert exit_code == 2
        assert "Give a local path" in str(result)
    assert not (tmp_path / "s3:").exists()


@pytest.mark.parametrize(
    "new_content",
    [LARGE_CSV.replace(b"1", b"2"), LARGE_CSV[:2_000_000]],
    ids=["same size", "truncated"],
)
def test_object_modified_during_read_raises_input_error(s3, new_content):
    url = s3.put_object("a.csv", LARGE_CSV)
    intercept_range_request(
        s3, 6, lambda start_response: s3.put_object("a.csv", new_content) and None
    )
    with pytest.raises(InputError, match="was changed while it was being read"):
        scan_dataset(url, "churned")


def test_truncated_response_is_retried(s3):
    def respond_truncated(start_response):
        start_response("206 Partial Content", [("Content-Length", "300000")])
        return [b"0,0\n" * 100]

    url = s3.put_object("a.csv", LARGE_CSV)
    intercept_range_request(s3, 6, respond_truncated)
    assert scan_dataset(url, "churned").profile.rows == 96_000


def test_empty_range_response_raises_input_error(s3):
    url = s3.put_object("a.csv", LARGE_CSV)
    intercept_range_request(
        s3,
        6,
        lambda start_response: (
            start_response("206 Partial Content", [("Content-Length", "0")]) and []
        ),
    )
    with pytest.raises(InputError, match="fewer bytes"):
        scan_dataset(url, "churned")


def test_server_shutdown_during_predict_leaves_no_output(s3, run_copy, cli, tmp_path):
    url = s3.put_object("a.csv", LARGE_CSV)
    intercept_range_request(s3, 8, lambda start_response: s3.stop_server())
    exit_code, result = cli("predict", run_copy, url, "--output", "out/scores.csv")
    assert exit_code == 2
    assert "the connection failed" in str(result)
    assert list(tmp_path.glob("out/*")) == []


def test_failed_prediction_leaves_bucket_unchanged(s3, run_copy, cli, tmp_path):
    url = s3.put_object("scores.csv", "original")
    malformed_path = write_file(tmp_path / "a.csv", LARGE_CSV + b"1\n" + BODY)
    assert cli("predict", run_copy, malformed_path, "--output", url)[0] == 2
    assert s3.list_keys() == ["scores.csv"]
    assert s3.get_object("scores.csv") == b"original"
    assert cli("predict", run_copy, SAMPLE, "--output", url)[0] == 0
    assert len(pd.read_csv(io.BytesIO(s3.get_object("scores.csv")))) == 4_000
    data = s3.put_object("a.csv", SAMPLE.read_bytes())
    assert "one of the inputs" in str(cli("predict", run_copy, data, "--output", data)[1])
