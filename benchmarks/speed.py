"""Compare tabular's end-to-end process time, from CSV to trained model, with its peers'.

    python benchmarks/speed.py DIRECTORY SUITE [PART ...]

25 GB of generated data is written to DIRECTORY. SUITE contains the datasets of tables.py. Run on an
idle machine. The peers need 14 GB of memory.
"""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes.util import find_library
from functools import partial
from itertools import islice
from pathlib import Path

import measure
from measure import print_header, print_row, run_interleaved, run_tabular, run_timed
from tables import generate_click_log

BENCHMARKS_DIRECTORY = Path(__file__).parent
WORK_DIRECTORY, SUITE_DIRECTORY = map(Path, sys.argv[1:3]) if sys.argv[2:] else sys.exit(__doc__)
RUN_DIRECTORY = WORK_DIRECTORY / "run"
TRAIN_OPTIONS = ["--label", "label", "--model-dir", RUN_DIRECTORY, "--overwrite"]
WIDE_ROW_COUNT = 1_700_000
TALL_ROW_COUNT = 20_000_000
PROFILER_SAMPLES_PER_SECOND = 200
MIN_BASELINE_SECONDS = 20
MAX_TIME_LIMIT_SECONDS = 60
API_TRAIN_SCRIPT = (
    "import sys, tabular; tabular.train(sys.argv[1], 'label', sys.argv[2], overwrite=True)"
)


def prepare_train_data(shape, row_count):
    """Generate the dataset and read it once, so that every run starts with a warm page cache."""
    path = measure.generate_dataset(WORK_DIRECTORY, shape, row_count)
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass
    return path


def prepare_test_data(shape):
    return measure.generate_dataset(
        WORK_DIRECTORY, shape, 50_000 if shape == "wide" else 200_000, is_test=True
    )


def run_peer(name, *paths, python=measure.PEERS_PYTHON):
    return run_timed(python, BENCHMARKS_DIRECTORY / "peers.py", name, *paths)


def compare_with_peers(shape, row_count, peer_names):
    print_header(
        f"{shape}, {row_count:,} rows", "seconds", "peak GB", "test AUC", "time / tabular's"
    )
    (tabular_run,) = run_interleaved(
        partial(run_tabular, "train", prepare_train_data(shape, row_count), *TRAIN_OPTIONS)
    )
    auc = run_tabular("evaluate", RUN_DIRECTORY, prepare_test_data(shape)).result["metrics"]["auc"]
    print_row(
        "tabular", f"{tabular_run.seconds:.0f}", f"{tabular_run.peak_gb:.2f}", f"{auc:.3f}", 1
    )
    training = tabular_run.result["training"]
    training_seconds = training["steps"] * training["batch_size"] / training["rows_per_second"]
    run_bytes = sum(path.stat().st_size for path in RUN_DIRECTORY.rglob("*"))
    for name in peer_names:
        run = run_peer(name, prepare_train_data(shape, row_count), prepare_test_data(shape))
        seconds = run.seconds - run.result["scoring"]
        result = run.result
        cells = f"{seconds:.0f}", f"{result['peak_gb']:.2f}", f"{result['auc']:.3f}"
        print_row(name, *cells, f"{seconds / tabular_run.seconds:.2f}")
    print(f"\nThe first ensemble member trains for {training_seconds:.0f} s.", end=" ")
    print(f"The run holds {run_bytes / 1e6:.1f} MB.")


def benchmark_wide_table():
    compare_with_peers("wide", WIDE_ROW_COUNT, ["polars_pytorch", "vowpal_wabbit"])
    for name in ("arrow_parse", "polars_parse"):
        run = run_peer(name, prepare_train_data("wide", WIDE_ROW_COUNT))
        print(f"{name}, and no model: {run.seconds:.0f} s.")


def benchmark_tree_models():
    compare_with_peers("wide", WIDE_ROW_COUNT, ["lightgbm_two_round", "xgboost_iterator"])


def benchmark_short_table():
    compare_with_peers(
        "wide", 150_000, ["polars_pytorch", "lightgbm_two_round", "vowpal_wabbit", "ydf"]
    )


def benchmark_time_limits():
    """Measure AUC under --time-limit, on the dataset of `benchmark_short_table`."""
    print_header("wide, 150,000 rows: `--time-limit`", "seconds", "test AUC")
    train = partial(
        run_tabular, "train", prepare_train_data("wide", 150_000), *TRAIN_OPTIONS, "--time-limit"
    )
    for time_limit in ("15s", "25s"):
        (tabular_run,) = run_interleaved(partial(train, time_limit))
        evaluation = run_tabular("evaluate", RUN_DIRECTORY, prepare_test_data("wide"), check=False)
        auc = evaluation.result["metrics"]["auc"]
        print_row(time_limit, f"{tabular_run.seconds:.0f}", f"{auc:.3f}")


def benchmark_tall_table():
    compare_with_peers("tall", TALL_ROW_COUNT, ["lightgbm_in_memory"])


def benchmark_time_to_loss():
    """Measure the time that tabular needs to reach early-stopped LightGBM's log loss.

    The time limit starts at half of LightGBM's time, capped at MAX_TIME_LIMIT_SECONDS, and grows by
    a fifth of that until the loss is reached. If it grew, a one-step run measures the overhead.
    """
    print_header(
        "table", "LightGBM: seconds", "log loss", "tabular: seconds", "log loss", "time ratio"
    )
    for directory in (
        SUITE_DIRECTORY / "nba",
        SUITE_DIRECTORY / "flights",
        generate_click_log(SUITE_DIRECTORY),
        SUITE_DIRECTORY / "poker",
    ):
        baseline = run_timed(
            measure.PEERS_PYTHON,
            BENCHMARKS_DIRECTORY / "trees.py",
            "--one",
            "lightgbm_cut_short",
            directory,
        ).result
        if baseline["seconds"] <= MIN_BASELINE_SECONDS:
            print_row(directory.name, baseline["seconds"], baseline["log_loss"])
            continue
        for tenths in range(5, 11):
            time_limit = min(baseline["seconds"], 2 * MAX_TIME_LIMIT_SECONDS) * tenths / 10
            runs = [train_with_time_limit(f"{time_limit}s", directory) for _ in range(3)]
            seconds, loss = (sorted(values)[1] for values in zip(*runs, strict=True))
            cells = f"{seconds:.1f}", f"{loss:.5f}", f"{baseline['seconds'] / seconds:.1f}"
            print_row(directory.name, baseline["seconds"], baseline["log_loss"], *cells)
            if loss <= baseline["log_loss"]:
                break
        if tenths > 5:
            seconds = sorted(
                train_with_time_limit(f"{time_limit}s", directory, "--max-steps", 1)[0]
                for _ in range(3)
            )
            print_row(f"{directory.name}, one step", "", "", f"{seconds[1]:.1f}")


def train_with_time_limit(time_limit, directory, *extra_options):
    """Return (seconds, test log loss) for training with `time_limit`."""
    options = ["--label", (directory / "label").read_text(), "--split", "random", *extra_options]
    run = run_tabular(
        "train", directory / "train.csv", *TRAIN_OPTIONS, *options, "--time-limit", time_limit
    )
    evaluation = run_tabular("evaluate", RUN_DIRECTORY, directory / "test.csv")
    return run.seconds, evaluation.result["metrics"]["log_loss"]


def benchmark_serial_fraction():
    """Measure the scan's serial fraction: the main thread, plus workers while they hold the GIL."""
    print_header(
        "scan", "processor seconds", "main thread", "others, in the GIL", "8 cores / 1 core"
    )
    py_spy = Path(measure.PEERS_PYTHON).with_name("py-spy")
    samples_path = WORK_DIRECTORY / "samples.txt"
    record_command = [
        py_spy,
        "record",
        "--gil",
        "--nonblocking",
        "--rate",
        PROFILER_SAMPLES_PER_SECOND,
        "-f",
        "raw",
    ]
    tables = {"wide, 10 GB": (prepare_train_data("wide", WIDE_ROW_COUNT), "label")}
    for directory in (SUITE_DIRECTORY / "nba", generate_click_log(SUITE_DIRECTORY)):
        tables[directory.name] = directory / "train.csv", (directory / "label").read_text()
    for name, arguments in tables.items():
        scan_command = [
            sys.executable,
            BENCHMARKS_DIRECTORY / "scan_only.py",
            *arguments,
            WORK_DIRECTORY / "cache",
        ]
        output_lines = run_timed(
            *record_command, "-o", samples_path, "--", *scan_command, check=False
        ).stdout.splitlines()
        cpu_seconds = json.loads(next(line for line in output_lines if line.startswith("{")))
        stacks = (line.rpartition(" ") for line in samples_path.read_text().splitlines())
        gil_sample_count = sum(int(count) for stack, _, count in stacks if "_worker (" in stack)
        main_fraction = cpu_seconds["main"] / cpu_seconds["whole"]
        gil_fraction = gil_sample_count / PROFILER_SAMPLES_PER_SECOND / cpu_seconds["whole"]
        # Amdahl's law, for 8 cores.
        speedup = 1 / (main_fraction + gil_fraction + (1 - main_fraction - gil_fraction) / 8)
        print_row(
            name,
            f"{cpu_seconds['whole']:.1f}",
            f"{main_fraction:.1%}",
            f"{gil_fraction:.1%}",
            f"{speedup:.1f}",
        )
    shutil.rmtree(WORK_DIRECTORY / "cache")


def benchmark_reading():
    run_tabular("train", prepare_train_data("wide", 150_000), *TRAIN_OPTIONS)
    path = prepare_train_data("wide", WIDE_ROW_COUNT)
    print_header("10 GB file", "seconds", "peak GB", "time / bare parse")
    parse_run = run_peer("arrow_parse", path)
    for name, run_command in {
        "bare Arrow parse": lambda: parse_run,
        "the scan without the checks": lambda: run_timed(
            sys.executable, BENCHMARKS_DIRECTORY / "scan_only.py", path
        ),
        "check": lambda: run_tabular("check", path, "--label", "label"),
        "evaluate": lambda: run_tabular("evaluate", RUN_DIRECTORY, path),
        "predict": lambda: run_tabular(
            "predict", RUN_DIRECTORY, path, "--output", WORK_DIRECTORY / "scores.csv"
        ),
        "train, from Python": lambda: run_timed(
            sys.executable, "-c", API_TRAIN_SCRIPT, path, RUN_DIRECTORY
        ),
    }.items():
        run = run_command()
        print_row(
            name,
            f"{run.seconds:.1f}",
            f"{run.peak_gb:.2f}",
            f"{run.seconds / parse_run.seconds:.2f}",
        )


def get_throughput(run):
    return run.result["training"]["rows_per_second"]


def benchmark_text_input():
    """Compare text input pipelines, on shuffled shards as `--input text` requires."""
    pipelines = ("batched_decode_csv", "own_lines", "batched_arrow")
    print_header("rows/s, and / decode_csv's", "`train --input text`", *pipelines)
    shard_directory = WORK_DIRECTORY / "shards"

    def measure_throughput(name):
        return run_peer(name, shard_directory, python=sys.executable).result["rows_per_second"]

    for name, shard_count in (("one file", 1), ("32 shards", 32)):
        shutil.rmtree(shard_directory, ignore_errors=True)
        run_tabular(
            "shard",
            prepare_train_data("wide", 150_000),
            "--output",
            shard_directory,
            "--shards",
            shard_count,
        )
        options = ["--input", "text", "--batch-size", 1024, "--max-steps", 300, "--patience", 0]
        rounds = [
            (
                get_throughput(
                    run_tabular(
                        "train",
                        shard_directory,
                        *TRAIN_OPTIONS,
                        *options,
                        "--hidden-units",
                        "64,32",
                    )
                ),
                *map(measure_throughput, pipelines),
            )
            for _ in range(3)
        ]
        rates = [sorted(values)[1] for values in zip(*rounds, strict=True)]
        print_row(
            name, *(f"{throughput:,.0f} ({throughput / rates[1]:.2f})" for throughput in rates)
        )
    print(f"\nLine by line, decode_csv gives {measure_throughput('line_by_line'):,.0f} rows/s.")
    shutil.rmtree(shard_directory)


def benchmark_input_settings():
    options = [
        "train",
        prepare_train_data("wide", WIDE_ROW_COUNT),
        *TRAIN_OPTIONS,
        "--cache-dir",
        WORK_DIRECTORY / "cache",
    ]
    no_input_run = run_timed(
        sys.executable, BENCHMARKS_DIRECTORY / "no_input.py", *options, "--json", check=False
    )
    print_header("setting", "rows/s", "peak GB")
    settings = {"default": {}, "oneDNN off": {"TF_ENABLE_ONEDNN_OPTS": "0"}}
    if library := find_library("tcmalloc_minimal"):
        settings["tcmalloc"] = {"LD_PRELOAD": library}
    for name, env in settings.items():
        run = run_tabular(*options, env=env)
        print_row(name, f"{get_throughput(run):,.0f}", f"{run.peak_gb:.2f}")
    print_row("no input at all", f"{get_throughput(no_input_run):,.0f}", "")
    long_run = run_tabular(*options, "--epochs", 8, "--patience", 0)
    decay_finding = next(
        finding for finding in long_run.result["findings"] if finding["code"] == "throughput_decay"
    )
    print_row("8 epochs", decay_finding["message"], f"{long_run.peak_gb:.2f}")
    shutil.rmtree(WORK_DIRECTORY / "cache")


def benchmark_row_scaling():
    print_header("one epoch, batch 4,096", "seconds", "peak GB")
    for row_count in (TALL_ROW_COUNT // 10, TALL_ROW_COUNT):
        run = run_tabular(
            "train",
            prepare_train_data("tall", row_count),
            *TRAIN_OPTIONS,
            "--epochs",
            1,
            "--batch-size",
            4096,
        )
        print_row(f"{row_count:,} rows", f"{run.seconds:.1f}", f"{run.peak_gb:.2f}")


def benchmark_small_tables():
    import_tensorflow = partial(run_timed, sys.executable, "-c", "import tensorflow")
    print_header(
        "5,000 rows", "import tensorflow", "train", "ratio", "with `--max-steps 1`", "ratio"
    )
    with (SUITE_DIRECTORY / "bank-0" / "train.csv").open() as lines:
        (WORK_DIRECTORY / "bank.csv").write_text("".join(islice(lines, 5_001)))
    tables = {
        "churn": (prepare_train_data("sample", 5_000), "churned"),
        "bank": (WORK_DIRECTORY / "bank.csv", "y"),
    }
    for name, (path, label) in tables.items():
        train = partial(run_tabular, "train", path, *TRAIN_OPTIONS, "--label", label)
        runs = run_interleaved(
            import_tensorflow, train, partial(train, "--max-steps", 1, check=False)
        )
        import_seconds, train_seconds, one_step_seconds = (run.seconds for run in runs)
        print_row(
            name,
            *(
                f"{value:.2f}"
                for value in (
                    import_seconds,
                    train_seconds,
                    train_seconds / import_seconds,
                    one_step_seconds,
                    one_step_seconds / import_seconds,
                )
            ),
        )


def benchmark_many_files():
    print_header("check, 5,000 files of", "seconds", "in one file", "ratio")
    for row_count in (20, 200):
        single_file = prepare_train_data("sample", 5_000 * row_count)
        directory = WORK_DIRECTORY / "files"
        directory.mkdir()
        with single_file.open() as lines:
            header_line = next(lines)
            for index in range(5_000):
                (directory / f"{index}.csv").write_text(
                    "".join([header_line, *islice(lines, row_count)])
                )
        checks = (
            partial(run_tabular, "check", path, "--label", "churned")
            for path in (directory, single_file)
        )
        many_files_seconds, single_file_seconds = (run.seconds for run in run_interleaved(*checks))
        print_row(
            f"{row_count} rows",
            f"{many_files_seconds:.2f}",
            f"{single_file_seconds:.2f}",
            f"{many_files_seconds / single_file_seconds:.2f}",
        )
        shutil.rmtree(directory)


def benchmark_cluster():
    """Measure the step times and gradient size behind the estimate in docs/cluster.md."""
    print_header("wide, 150,000 rows", "ms a step")
    options = [
        "train",
        prepare_train_data("wide", 150_000),
        *TRAIN_OPTIONS,
        "--max-steps",
        300,
        "--eval-every",
        100,
    ]
    for batch_size in (256, 1024, 8192):
        run = run_tabular(*options, "--batch-size", batch_size)
        print_row(
            f"one process, batch {batch_size:,}", f"{1e3 * batch_size / get_throughput(run):.1f}"
        )
    hosts = {"chief": ["127.0.0.1:23461"], "worker": ["127.0.0.1:23462"]}
    tasks = [json.dumps({"cluster": hosts, "task": {"type": role, "index": 0}}) for role in hosts]
    options += ["--batch-size", 256, "--cluster"]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda task: run_tabular(*options, env={"TF_CONFIG": task}), tasks))
    last_event = [
        json.loads(line) for line in (RUN_DIRECTORY / "history.jsonl").read_text().splitlines()
    ][-1]
    print_row(
        "two processes on loopback, batch 256", f"{1e3 * 256 / last_event['rows_per_second']:.1f}"
    )
    gradient_bytes = next(RUN_DIRECTORY.glob("models/*.npz")).stat().st_size
    print(f"\nThe gradient holds {gradient_bytes / 1e6:.2f} MB.")


PARTS = {
    "wide": benchmark_wide_table,
    "reach": benchmark_time_to_loss,
    "text": benchmark_text_input,
    "small": benchmark_small_tables,
    "files": benchmark_many_files,
    "serial": benchmark_serial_fraction,
    "short": benchmark_short_table,
    "limited": benchmark_time_limits,
    "trees": benchmark_tree_models,
    "tall": benchmark_tall_table,
    "reading": benchmark_reading,
    "inputs": benchmark_input_settings,
    "scaling": benchmark_row_scaling,
    "cluster": benchmark_cluster,
}
for name in sys.argv[3:] or PARTS:
    PARTS[name]()
