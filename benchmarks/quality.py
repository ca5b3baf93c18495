"""Compare the test log loss under default options with the best of three tree models.

    python benchmarks/quality.py SUITE [tables] [rows] [columns] [time] [clicks] [large]

SUITE contains the datasets of tables.py. `time` and `clicks` run LightGBM. `large` compares this
checkout with the one given by --earlier, on the 10 GB file.
"""

import argparse
import random
import shutil
import statistics
import tempfile
from itertools import islice
from pathlib import Path

import measure
import trees
from tables import TABLES, generate_click_log, list_split_directories

# The tree models are so poor on these that including them would bias the mean in tabular's favor.
EXCLUDED_FROM_MEAN = ("poker", "letter")
ROW_SWEEPS = {
    "flights": (11_000, 14_000, 50_000, 99_000, 101_000, 260_000),
    "poker": (50_000, 150_000, 330_000, 340_000),
}
COLUMN_COUNTS = (64, 65, 256, 257)
COLUMN_SWEEP_ROW_COUNT = 10_000


def train_and_evaluate(directory, run_directory, train_path=None, test_path=None):
    """Train tabular on the dataset in `directory`. Return (test metrics, timed training run)."""
    options = ["--label", (directory / "label").read_text(), "--split", "random", "--overwrite"]
    run = measure.run_tabular(
        "train", train_path or directory / "train.csv", *options, "--model-dir", run_directory
    )
    evaluation = measure.run_tabular("evaluate", run_directory, test_path or directory / "test.csv")
    return evaluation.result["metrics"], run


def run_tree_model(model_name, directory):
    return measure.run_timed(
        measure.PEERS_PYTHON, trees.__file__, "--one", model_name, directory
    ).result


def benchmark_tables(suite, temporary_directory):
    cached_losses = trees.load_results()
    ratios = {}
    for used_for_tuning in (False, True):
        measure.print_header(
            "tuned on" if used_for_tuning else "not tuned on",
            "tabular",
            *trees.BASELINE_MODELS,
            "tabular / best",
            "seconds",
        )
        for name in (
            name for name, table in TABLES.items() if table.used_for_tuning == used_for_tuning
        ):
            runs = [
                train_and_evaluate(directory, temporary_directory / "run")
                for directory in list_split_directories(suite, name)
            ]
            loss = statistics.mean(metrics["log_loss"] for metrics, _ in runs)
            split_losses = [
                [cached_losses[split.name][model] for split in list_split_directories(suite, name)]
                for model in trees.BASELINE_MODELS
            ]
            baseline_losses = [
                statistics.mean(losses) if all(losses) else None for losses in split_losses
            ]
            ratios[name] = loss / min(filter(None, baseline_losses))
            cells = [f"{value:#.4g}" if value else "too slow" for value in (loss, *baseline_losses)]
            seconds = statistics.mean(run.seconds for _, run in runs)
            measure.print_row(name, *cells, f"{ratios[name]:.3f}", f"{seconds:.0f}")
    measure.print_header("geometric mean, without poker and letter", "tabular / best")
    for title, tuning_flags in (
        ("not tuned on", {False}),
        ("tuned on", {True}),
        ("all", {False, True}),
    ):
        selected_ratios = [
            ratio
            for name, ratio in ratios.items()
            if TABLES[name].used_for_tuning in tuning_flags and name not in EXCLUDED_FROM_MEAN
        ]
        measure.print_row(title, f"{statistics.geometric_mean(selected_ratios):.3f}")


def benchmark_row_counts(suite, temporary_directory):
    for name, row_counts in ROW_SWEEPS.items():
        measure.print_header(f"{name}: rows", "log loss")
        header, *lines = (suite / name / "train.csv").read_text().splitlines(keepends=True)
        random.Random(0).shuffle(lines)
        for row_count in row_counts:
            (temporary_directory / "train.csv").write_text("".join([header, *lines[:row_count]]))
            metrics, _ = train_and_evaluate(
                suite / name, temporary_directory / "run", temporary_directory / "train.csv"
            )
            measure.print_row(f"{row_count:,}", f"{metrics['log_loss']:.4g}")


def benchmark_column_counts(suite, temporary_directory):
    """Measure log loss on growing random subsets of the fashion dataset's pixel columns."""
    measure.print_header("fashion: columns", "log loss")
    column_order = random.Random(0).sample(range(784), 784)
    for column_count in COLUMN_COUNTS:
        for part in ("train", "test"):
            with (suite / "fashion" / f"{part}.csv").open() as lines:
                table = [line.split(",") for line in islice(lines, COLUMN_SWEEP_ROW_COUNT + 1)]
            output_lines = [
                ",".join(cells[index] for index in [*column_order[:column_count], -1])
                for cells in table
            ]
            (temporary_directory / f"{part}.csv").write_text("".join(output_lines))
        files = temporary_directory / "train.csv", temporary_directory / "test.csv"
        metrics, _ = train_and_evaluate(suite / "fashion", temporary_directory / "run", *files)
        measure.print_row(column_count, f"{metrics['log_loss']:.4f}")


def benchmark_training_time(suite, temporary_directory):
    measure.print_header("nba, interleaved", "tabular, seconds", "early-stopped LightGBM, seconds")
    for round_number in range(1, 4):
        seconds = train_and_evaluate(suite / "nba", temporary_directory / "run")[1].seconds
        measure.print_row(
            round_number,
            f"{seconds:.1f}",
            run_tree_model("lightgbm_stopped", suite / "nba")["seconds"],
        )


def benchmark_large_file(suite, temporary_directory):
    """Compare time, AUC and peak memory on the 10 GB file with the --earlier checkout."""
    train_path, test_path = (
        measure.generate_dataset(suite, "wide", 1_700_000, is_test) for is_test in (False, True)
    )
    measure.print_header(
        "10 GB, interleaved", "seconds", "AUC", "peak GB", "baseline: seconds", "AUC", "GB"
    )
    for round_number in range(1, 4):
        cells = []
        for checkout in (measure.ROOT, args.baseline_checkout):
            env = measure.make_checkout_env(checkout)
            run_directory = temporary_directory / "run"
            train_run = measure.run_tabular(
                "train", train_path, "--label", "label", "--model-dir", run_directory, env=env
            )
            evaluation = measure.run_tabular("evaluate", run_directory, test_path, env=env)
            auc = evaluation.result["metrics"]["auc"]
            cells += [f"{train_run.seconds:.1f}", f"{auc:.4f}", f"{train_run.peak_gb:.2f}"]
            shutil.rmtree(run_directory)
        measure.print_row(round_number, *cells)


def benchmark_click_log(suite, temporary_directory):
    directory = generate_click_log(suite)
    measure.print_header("2 million clicks", "AUC", "seconds", "peak GB")
    metrics, run = train_and_evaluate(directory, temporary_directory / "run")
    measure.print_row(
        "tabular", f"{metrics['auc']:.4f}", f"{run.seconds:.0f}", f"{run.peak_gb:.2f}"
    )
    result = run_tree_model("lightgbm", directory)
    measure.print_row("LightGBM", f"{result['auc']:.4f}", f"{result['seconds']:.0f}", "")


if __name__ == "__main__":
    parts = {
        "tables": benchmark_tables,
        "time": benchmark_training_time,
        "clicks": benchmark_click_log,
        "rows": benchmark_row_counts,
        "columns": benchmark_column_counts,
        "large": benchmark_large_file,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suite", type=Path)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--earlier", dest="baseline_checkout", type=Path, default=measure.ROOT)
    args = parser.parse_args()
    for name in args.parts or parts:
        with tempfile.TemporaryDirectory() as temporary_directory:
            parts[name](args.suite, Path(temporary_directory))
