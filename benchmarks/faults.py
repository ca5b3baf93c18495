"""Inject SIGKILL and full-disk faults into training; check that resuming gives the same model.

    python benchmarks/faults.py [KILLS]

The full-disk trial mounts a small tmpfs, so it runs only as root.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import measure

TRAIN_OPTIONS = [
    "--label",
    "churned",
    "--max-steps",
    600,
    "--eval-every",
    100,
    "--hidden-units",
    "64",
]
# Phase: (glob pattern, maximum delay in seconds). SIGKILL is sent a random delay after the pattern
# first matches in the run directory.
KILL_PHASES = {
    "any time": (".", 5.0),
    "scan": ("cache/numbers.bin", 0.15),
    "checkpoint": ("model.ckpt-[2-5]00*", 0.02),
    "final write": ("eval/events*", 0.3),
}


def run_train(data, run_directory, **run_options):
    return measure.run_tabular(
        "train", data, "--model-dir", run_directory, *TRAIN_OPTIONS, **run_options
    )


def kill_and_resume(data, run_directory, phase, rng):
    """Kill training in `phase` and resume it. Return (whether it was killed, final log loss)."""
    pattern, max_delay = KILL_PHASES[phase]
    command = [
        *measure.TABULAR_COMMAND,
        "train",
        data,
        "--model-dir",
        run_directory,
        *TRAIN_OPTIONS,
    ]
    process = subprocess.Popen(
        map(str, command), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while pattern != "." and process.poll() is None and not any(run_directory.glob(pattern)):
        time.sleep(0.001)
    time.sleep(rng.uniform(0, max_delay))
    process.kill()
    was_killed = process.wait() < 0
    loss = run_train(data, run_directory).result["metrics"]["log_loss"]
    assert not (run_directory / "cache").exists()
    return was_killed, loss


def benchmark_full_disk(data, directory, expected_loss):
    measure.print_header("disk fills", "exit", "message", "log loss difference after freeing space")
    mount_point = directory / "disk"
    mount_point.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100m", "tmpfs", mount_point], check=True)
    try:
        for phase, pattern in [("before the scan", None), ("in training", "models/step-200.npz")]:
            with ThreadPoolExecutor() as pool:
                future = (
                    pool.submit(run_train, data, mount_point / "run", check=False)
                    if pattern
                    else None
                )
                while future and not future.done() and not (mount_point / "run" / pattern).exists():
                    time.sleep(0.001)
                subprocess.run(
                    ["dd", "if=/dev/zero", f"of={mount_point}/filler", "bs=1M"], capture_output=True
                )
                failed_run = (
                    future.result() if future else run_train(data, mount_point / "run", check=False)
                )
            (mount_point / "filler").unlink()
            loss = run_train(data, mount_point / "run").result["metrics"]["log_loss"]
            measure.print_row(
                phase, failed_run.exit_code, failed_run.result["error"], abs(loss - expected_loss)
            )
            shutil.rmtree(mount_point / "run")
    finally:
        subprocess.run(["umount", mount_point], check=True)


def main(directory, kill_count):
    data = measure.generate_dataset(directory, "sample", 400_000)
    expected_loss = run_train(data, directory / "whole").result["metrics"]["log_loss"]
    kill_counts = Counter()
    max_differences = dict.fromkeys(KILL_PHASES, 0.0)

    def run_trial(trial_index):
        phase = list(KILL_PHASES)[trial_index % len(KILL_PHASES)]
        return phase, *kill_and_resume(
            data, directory / str(trial_index), phase, random.Random(trial_index)
        )

    started_count = 0
    with ThreadPoolExecutor(2) as pool:
        # Retry the trials whose process exited before SIGKILL.
        while remaining_count := kill_count - kill_counts.total():
            for phase, was_killed, loss in pool.map(
                run_trial, range(started_count, started_count + remaining_count)
            ):
                kill_counts[phase] += was_killed
                max_differences[phase] = max(max_differences[phase], abs(loss - expected_loss))
            started_count += remaining_count
    measure.print_header("killed during", "kills", "largest log loss difference")
    for phase in KILL_PHASES:
        measure.print_row(phase, kill_counts[phase], max_differences[phase])
    if os.geteuid() == 0:
        benchmark_full_disk(data, directory, expected_loss)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), int(sys.argv[1]) if sys.argv[1:] else 50)
