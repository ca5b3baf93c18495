"""Time the probe against a default training run.

    python benchmarks/probe_cost.py FILE LABEL [FILE LABEL ...]

The probe's time includes the import of XGBoost, so each file gets a new process.
"""

import multiprocessing
import sys
import tempfile
import time
from itertools import batched

import measure


def time_probe(path: str, label: str) -> float:
    from tabular.config import CheckOptions
    from tabular.data.probe.leaks import find_leaks
    from tabular.data.scan.describe import build_dataset_profile
    from tabular.data.scan.scan import scan_sources
    from tabular.data.split.selection import choose_split_plan
    from tabular.training.scanning import open_data
    from tabular.util import machine

    machine.configure_process()
    options = CheckOptions(label=label)
    dataset = build_dataset_profile(scan_sources(open_data(path, options), options), options)
    start_time = time.perf_counter()
    choose_split_plan(dataset, options, find_leaks(dataset) or [], False, dataset.profile.rows)
    return time.perf_counter() - start_time


if __name__ == "__main__":
    measure.print_header("data", "train: seconds", "peak GB", "probe: seconds", "fraction")
    for path, label in batched(sys.argv[1:], 2, strict=True):
        with tempfile.TemporaryDirectory() as directory:
            run = measure.run_tabular("train", path, "--label", label, "--model-dir", directory)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds = pool.apply(time_probe, (path, label))
        cells = f"{run.seconds:.1f}", f"{run.peak_gb:.2f}", f"{seconds:.2f}"
        measure.print_row(path, *cells, f"{seconds / run.seconds:.1%}")
