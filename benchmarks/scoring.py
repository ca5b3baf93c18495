"""Measure prediction speed, and compare single-row latency with LightGBM's.

    python benchmarks/scoring.py SUITE DIRECTORY [small] [row] [server] [large]

SUITE contains the datasets of tables.py. The generated files and the models, trained with default
options, are cached in DIRECTORY.
"""

import json
import statistics
import sys
import timeit
from functools import partial
from pathlib import Path

import measure

SUITE_DIRECTORY, WORK_DIRECTORY = (Path(argument).absolute() for argument in sys.argv[1:3])
CHECKOUT_ENV = measure.make_checkout_env(measure.ROOT)
ROUND_COUNT = 3
SMALL_FILE_ROUND_COUNT = 9


def get_datasets():
    """Return {dataset name: (training path, test path, label column)}."""
    datasets = {
        "churn": (measure.ROOT / "data/sample.csv", measure.ROOT / "data/test.csv", "churned")
    }
    for name in ("bank-0", "magic-0", "spambase-0"):
        directory = SUITE_DIRECTORY / name
        datasets[name[:-2]] = (
            directory / "train.csv",
            directory / "test.csv",
            (directory / "label").read_text(),
        )
    wide_paths = (
        measure.generate_dataset(WORK_DIRECTORY, "wide", 150_000, is_test)
        for is_test in (False, True)
    )
    return datasets | {"wide": (*wide_paths, "label")}


def get_or_train_model(name, data, label):
    run_directory = WORK_DIRECTORY / f"today-{name}"
    if not run_directory.exists():
        measure.run_tabular(
            "train", data, "--label", label, "--model-dir", run_directory, env=CHECKOUT_ENV
        )
    return run_directory


def benchmark_predict(title, name, train_path, label, data, round_count=ROUND_COUNT):
    """Print the median time and the maximum peak RSS of `predict` on `data`."""
    command = [
        "predict",
        get_or_train_model(name, train_path, label),
        data,
        "--output",
        WORK_DIRECTORY / "a.csv",
    ]
    runs = [measure.run_tabular(*command, env=CHECKOUT_ENV) for _ in range(round_count)]
    seconds = statistics.median(run.seconds for run in runs)
    peak_mb = max(run.peak_gb for run in runs) * 1e3
    measure.print_row(title, f"{seconds:.2f}", f"{peak_mb:.0f}")


def print_predict_header(title):
    measure.print_header(title, "seconds", "peak MB")


def benchmark_small_files():
    print_predict_header("`predict`, 1,000 rows")
    for name, (train_path, _, label) in get_datasets().items():
        with train_path.open() as lines:
            (WORK_DIRECTORY / "few.csv").write_text("".join(next(lines) for _ in range(1_001)))
        benchmark_predict(
            name, name, train_path, label, WORK_DIRECTORY / "few.csv", SMALL_FILE_ROUND_COUNT
        )


def benchmark_large_file():
    print_predict_header("`predict`")
    data = measure.generate_dataset(WORK_DIRECTORY, "wide", 1_700_000)
    benchmark_predict("the 10 GB file", "large", data, "label", data)


def benchmark_single_row():
    import lightgbm
    import pandas as pd

    import tabular

    measure.print_header(
        "one row, ms", "DataFrame", "list of dicts", "LightGBM", "LightGBM / DataFrame"
    )
    for name, (train_path, _, label) in get_datasets().items():
        model = tabular.load(get_or_train_model(name, train_path, label))
        frame = pd.read_csv(train_path)
        frame = frame.sample(min(len(frame), 5_000), random_state=0)
        labels = frame.pop(label)
        single_row = frame[:1].copy()
        frame = frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))
        baseline_model = lightgbm.LGBMClassifier(verbose=-1).fit(frame, labels)
        calls = (model.predict, single_row), (model.predict, single_row.to_dict("records"))
        calls += ((baseline_model.predict_proba, frame[:1].copy()),)
        rounds = [[timeit.timeit(partial(*call), number=20) for call in calls] for _ in range(25)]
        latencies_ms = [statistics.median(timings) * 50 for timings in zip(*rounds, strict=True)]
        title = f"{name}, {frame.shape[1]} columns"
        measure.print_row(
            title, *(f"{value:.2f}" for value in (*latencies_ms, latencies_ms[2] / latencies_ms[0]))
        )


def benchmark_server():
    import pandas as pd
    from serving import run_server, send_requests

    measure.print_header("one-row requests a second", "clients", "tabular")
    for name, (train_path, test_path, label) in get_datasets().items():
        records = json.loads(pd.read_csv(test_path, nrows=100).to_json(orient="records"))
        with run_server(get_or_train_model(name, train_path, label)) as address:
            for client_count in (1, 16):
                rates = [
                    send_requests(address, records, client_count, 800)[1]
                    for _ in range(ROUND_COUNT)
                ]
                measure.print_row(name, client_count, f"{statistics.median(rates):.0f}")


# Ordered by this process's memory use, since a child's peak RSS is at least its parent's RSS.
PARTS = {
    "small": benchmark_small_files,
    "large": benchmark_large_file,
    "row": benchmark_single_row,
    "server": benchmark_server,
}

if __name__ == "__main__":
    selected_parts = sys.argv[3:] or PARTS
    for name, run_benchmark in PARTS.items():
        if name in selected_parts:
            run_benchmark()
