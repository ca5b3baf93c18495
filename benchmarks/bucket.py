"""Compare training from an S3 bucket with training from disk, and inject S3 faults.

    python benchmarks/bucket.py DIRECTORY MINIO

MINIO is the server executable (conda-forge's `minio-server`). It listens on loopback, and shares
the CPU cores with tabular.
"""

import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import measure
import psutil

WORK_DIRECTORY, MINIO_EXECUTABLE = map(Path, sys.argv[1:3]) if sys.argv[2:] else sys.exit(__doc__)
RUN_DIRECTORY = WORK_DIRECTORY / "run"
DATA_URL = "s3://data/wide.csv"
ACCESS_KEY_ID = "made-up-key-id"
SECRET_ACCESS_KEY = "made-up-secret"
UPLOAD_SCRIPT = """import boto3, sys
s3 = boto3.client("s3")
s3.create_bucket(Bucket="data")
s3.upload_file(sys.argv[1], "data", "wide.csv")"""


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def run_server():
    """Start MinIO, point the AWS environment variables at it, and yield its process."""
    address = find_free_address()
    storage_directory = WORK_DIRECTORY / "store"
    os.environ |= {
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET_ACCESS_KEY,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }
    server_env = {
        "MINIO_ROOT_USER": ACCESS_KEY_ID,
        "MINIO_ROOT_PASSWORD": SECRET_ACCESS_KEY,
        "HOME": str(storage_directory),
    }
    server_env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [
        MINIO_EXECUTABLE,
        "server",
        storage_directory / "objects",
        "--address",
        address,
        "--quiet",
    ]
    with subprocess.Popen(command, env=server_env, stderr=subprocess.DEVNULL) as process:
        try:
            time.sleep(3)
            yield process
        finally:
            process.kill()
    shutil.rmtree(storage_directory)


def run_train(data):
    return measure.run_tabular(
        "train", data, "--label", "label", "--model-dir", RUN_DIRECTORY, "--overwrite"
    )


def benchmark_training(path):
    runs = measure.run_interleaved(lambda: run_train(path), lambda: run_train(DATA_URL))
    measure.print_header(
        f"{path.stat().st_size / 1e9:.2f} GB", "seconds", "peak GB", "log loss", "ratio"
    )
    for name, run in zip(("disk", "bucket"), runs, strict=True):
        cells = f"{run.seconds:.1f}", f"{run.peak_gb:.2f}", run.result["metrics"]["log_loss"]
        measure.print_row(name, *cells, f"{run.seconds / runs[0].seconds:.2f}")


def run_predict(url=DATA_URL, **env):
    """Return the exit code, output file count, seconds and stdout of `predict` on `url`."""
    output_directory = WORK_DIRECTORY / "output"
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir()
    run = measure.run_tabular(
        "predict", RUN_DIRECTORY, url, "--output", output_directory / "a.csv", env=env, check=False
    )
    return (
        run.exit_code,
        len(os.listdir(output_directory)),
        f"{run.seconds:.0f}",
        run.stdout.strip(),
    )


def benchmark_faults(process, file_size):
    measure.print_header("fault", "exit code", "files left", "seconds", "output")
    measure.print_row("no such bucket", *run_predict("s3://other/wide.csv"))
    measure.print_row("wrong secret", *run_predict(AWS_SECRET_ACCESS_KEY="another-secret"))
    measure.print_row("unknown key", *run_predict(AWS_ACCESS_KEY_ID="another-key"))
    get_io_counters = psutil.Process(process.pid).io_counters
    with ThreadPoolExecutor() as pool:
        initial_write_chars = get_io_counters().write_chars
        prediction_future = pool.submit(run_predict)
        while (
            get_io_counters().write_chars - initial_write_chars < file_size / 2
            and not prediction_future.done()
        ):
            time.sleep(0.05)
        process.kill()
        measure.print_row("server killed halfway", *prediction_future.result())


if __name__ == "__main__":
    path = measure.generate_dataset(WORK_DIRECTORY, "wide", 175_000)
    with run_server() as process:
        measure.run_timed(sys.executable, "-c", UPLOAD_SCRIPT, path)
        benchmark_training(path)
        benchmark_faults(process, path.stat().st_size)
