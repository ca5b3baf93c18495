"""Helpers that time subprocesses, generate datasets and print Markdown tables."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
TABULAR_COMMAND = [Path(sys.executable).with_name("tabular")]
# The peers need a separate environment: YDF's protobuf version is too new for TensorFlow.
PEERS_PYTHON = os.environ.get("PEERS_PYTHON", sys.executable)


@dataclass
class TimedRun:
    """The wall time, peak RSS, exit code and stdout of a finished process."""

    seconds: float
    peak_gb: float
    exit_code: int
    stdout: str

    @property
    def result(self) -> dict:
        return json.loads(self.stdout.splitlines()[-1])


def run_timed(*command: object, env: dict[str, str] | None = None, check: bool = True) -> TimedRun:
    """Run `command` with `env` added to the environment. If `check`, exit when it fails."""
    with tempfile.TemporaryFile("w+") as stdout_file, tempfile.TemporaryFile("w+") as stderr_file:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=stdout_file,
            stderr=stderr_file,
            env=os.environ | (env or {}),
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout_file.seek(0)
        stderr_file.seek(0)
        if check and process.returncode:
            raise SystemExit(
                f"{command} failed:\n{stderr_file.read()[-2000:]}{stdout_file.read()[-2000:]}"
            )
        # A child's peak RSS is at least its parent's RSS, so benchmark scripts must stay small.
        return TimedRun(
            seconds, usage.ru_maxrss * 1024 / 1e9, process.returncode, stdout_file.read()
        )


def run_tabular(*arguments: object, **run_options) -> TimedRun:
    return run_timed(*TABULAR_COMMAND, *arguments, "--json", "--quiet", **run_options)


def make_checkout_env(checkout: Path) -> dict[str, str]:
    """Return environment variables that import tabular from `checkout` in any working directory."""
    return {"PYTHONPATH": str(checkout.absolute()), "PYTHONSAFEPATH": "1"}


def generate_dataset(directory: Path, shape: str, row_count: int, is_test: bool = False) -> Path:
    """Return the path of a data/generate.py file in `directory`, generating it if it is absent."""
    path = directory / f"{shape}-{'test' if is_test else row_count}.csv"
    if not path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".tmp")
        extra_arguments = ["--seed", 1, "--shuffled"] if is_test else []
        run_timed(
            sys.executable,
            ROOT / "data" / "generate.py",
            shape,
            temporary_path,
            "--rows",
            row_count,
            *extra_arguments,
        )
        temporary_path.rename(path)
    return path


def run_interleaved(*benchmarks, round_count: int = 3) -> list[TimedRun]:
    """Call `benchmarks` round-robin `round_count` times; return each one's median-time run."""
    rounds = [[run() for run in benchmarks] for _ in range(round_count)]
    return [
        sorted(runs, key=lambda run: run.seconds)[round_count // 2]
        for runs in zip(*rounds, strict=True)
    ]


def print_header(*column_names: str) -> None:
    print()
    print_row(*column_names)
    print("|" + "---|" * len(column_names), flush=True)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
