"""Compare the AUC that default training prints with the AUC on new data.

    python benchmarks/backtest.py DIRECTORY RESULTS [--reference RESULTS] [--jobs N]

DIRECTORY is one of those that backtest_tables.py writes. RESULTS is a JSON Lines file; tables that
it already holds are not trained again. To make a reference, set PYTHONPATH to another checkout.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import measure
import numpy as np
import pandas as pd

import tabular

MAX_OPTIMISM = 0.05


def backtest_table(directory: Path) -> dict:
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as run_directory:
        label = (directory / "label").read_text()
        try:
            result = tabular.train(directory / "train.csv", label, run_directory, quiet=True).result
        except tabular.CheckFailed as error:  # no better than the class-prior baseline
            result = error.result
        seconds = time.perf_counter() - start_time
        metrics = tabular.load(run_directory).evaluate(directory / "test.csv", quiet=True).metrics
    return {
        "table": directory.name,
        "split": f"{result.split['way']} {result.split['column'] or ''}".strip(),
        "printed": result.metrics["auc"],
        "low": result.intervals["auc"][0],
        "high": result.intervals["auc"][1],
        "new": metrics["auc"],
        "log_loss": metrics["log_loss"],
        "leak": any("leak" in item.code and item.status == "warn" for item in result.findings),
        "seconds": seconds,
    }


def read_results(path: Path) -> pd.DataFrame:
    return pd.read_json(path, lines=True).set_index("table").sort_index()


def print_summary(name: str, results: pd.DataFrame, reference: pd.DataFrame) -> None:
    errors = results.printed - results.new
    measure.print_row(
        name,
        f"{(errors <= MAX_OPTIMISM).sum()} of {len(results)}",
        f"{errors.abs().mean():.3f}",
        results.new.between(results.low, results.high).sum(),
        f"{np.exp(np.log(results.log_loss / reference.log_loss).mean()):.3f}",
        ((results.split == "random") & ~results.leak).sum(),
    )


def main(directory: Path, results_path: Path, reference_path: Path | None, job_count: int) -> None:
    finished = read_results(results_path).index if results_path.exists() else []
    pending = [path for path in sorted(directory.iterdir()) if path.name not in finished]
    with multiprocessing.get_context("spawn").Pool(job_count) as pool:
        for row in pool.imap_unordered(backtest_table, pending):
            pd.DataFrame([row]).to_json(results_path, orient="records", lines=True, mode="a")

    results = read_results(results_path)
    reference = read_results(reference_path or results_path).loc[results.index]
    print(
        results.join(reference[["split", "printed", "log_loss"]].add_suffix("_ref"))
        .round(3)
        .to_string()
    )
    measure.print_header(
        "results",
        f"at most {MAX_OPTIMISM} too high",
        "mean absolute error",
        "inside the interval",
        "log loss / reference",
        "random split, no leak",
    )
    print_summary("reference", reference, reference)
    print_summary("current", results, reference)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--reference", type=Path)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    main(args.directory, args.results, args.reference, args.jobs)
