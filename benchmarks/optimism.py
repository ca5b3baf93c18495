"""Measure the optimistic bias of the metrics that `train` reports with default options.

    python benchmarks/optimism.py [--seeds N]

The data is generated; backtest.py does the same on real tables.
"""

import argparse
import multiprocessing
import tempfile

import dependent
import measure
import numpy as np

import tabular

SPLIT_FINDING_CODES = {
    "rows_dependent",
    "repeated_key",
    "split_uneven",
    "later_rows_differ",
    "label_leakage",
}


def train_model(data, label, run_directory):
    try:
        return tabular.train(data, label, run_directory, quiet=True).result
    except tabular.CheckFailed as error:  # random labels do not beat the class-prior baseline
        return error.result


def compare_metrics(train_data, test_data, label):
    """Return the split strategy, the reported AUCs and the metrics on `test_data`, as cells."""
    with tempfile.TemporaryDirectory() as run_directory:
        result = train_model(train_data, label, run_directory)
        test_metrics = tabular.load(run_directory).evaluate(test_data, quiet=True).metrics
    validation_auc = result.metrics["auc"]
    random_split_auc = (result.random_metrics or result.metrics)["auc"]
    metrics = (
        random_split_auc,
        validation_auc,
        test_metrics["auc"],
        test_metrics["log_loss"],
        test_metrics["baseline_log_loss"],
    )
    return result.split["way"], *(f"{value:.3f}" for value in metrics)


def compare_on_generated_data(name, seed):
    return name, *compare_metrics(
        *dependent.DEPENDENT_GENERATORS[name](np.random.default_rng(seed)), "label"
    )


def get_split_warnings(seed):
    """Return the split warnings (all false positives) for the independent dataset of `seed`."""
    with tempfile.TemporaryDirectory() as run_directory:
        result = train_model(
            dependent.generate_independent_rows(np.random.default_rng(seed)), "label", run_directory
        )
    return " ".join(
        finding.message
        for finding in result.findings
        if finding.code in SPLIT_FINDING_CODES and finding.status == "warn"
    )


def main(seed_count, first_seed):
    with multiprocessing.get_context("spawn").Pool() as pool:
        measure.print_header(
            "data",
            "split",
            "AUC on random rows",
            "printed",
            "on new data",
            "new log loss",
            "baseline log loss",
        )
        jobs = [
            (name, first_seed + seed)
            for name in dependent.DEPENDENT_GENERATORS
            for seed in range(seed_count)
        ]
        for row in pool.starmap(compare_on_generated_data, jobs, 1):
            measure.print_row(*row)
        warnings = pool.map(get_split_warnings, range(first_seed, first_seed + 50), 1)
    print(f"\n{warnings.count('')} of {len(warnings)} independent tables have no split warning.")
    print(
        *(f"{seed}: {message}" for seed, message in enumerate(warnings, first_seed) if message),
        sep="\n",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument(
        "--first-seed", type=int, default=3_000, help="lower seeds were used for tuning"
    )
    args = parser.parse_args()
    main(args.seeds, args.first_seed)
