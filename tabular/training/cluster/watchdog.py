"""Heartbeats: each task rewrites its status file in the run directory, and reads the others'."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tabular.errors import InputError
from tabular.messages import Option
from tabular.training.cluster.protocol import TaskStatus, serialize_model

HEARTBEAT_INTERVAL_SECONDS = 0.1
PROCESS_ID_BYTES = 6


class Watchdog:
    """Publishes `local_status` in `directory`, and detects tasks that have stopped doing so.

    A task is alive if its file is seen to change, so the machines' clocks need not agree.
    """

    def __init__(self, directory: Path, task_name: str, timeout_seconds: float) -> None:
        self.directory = directory
        self.task_name = task_name
        self.timeout_seconds = timeout_seconds
        self.local_status = TaskStatus(process_id=os.urandom(PROCESS_ID_BYTES).hex())
        self._status_path = directory / f"{task_name}.json"
        self._start_time = time.monotonic()
        self._statuses: dict[str, TaskStatus] = {}
        self._change_times: dict[str, float] = {}

    @contextmanager
    def send_heartbeats(self) -> Iterator[None]:
        """Exchange statuses in a background thread, and remove this task's file on exit."""
        stop_event = threading.Event()

        def exchange_until_stopped() -> None:
            while not stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
                with suppress(OSError, ValueError):  # the chief may not have created the directory
                    self._exchange_statuses()

        thread = threading.Thread(target=exchange_until_stopped, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()
            self._status_path.unlink(missing_ok=True)

    def read_heartbeat(self, task_name: str, since: float = 0.0) -> TaskStatus | None:
        """Return the task's status, or None unless it changed after `since` (`time.monotonic()`).

        Raises InputError if it has not changed for `timeout_seconds`.
        """
        change_time = self._change_times.get(task_name, 0.0)
        if time.monotonic() - (change_time or self._start_time) > self.timeout_seconds:
            failure = "was lost, and did not return" if change_time else "did not join"
            raise InputError(
                f"The task {task_name} {failure} within {self.timeout_seconds:g} s.",
                t"Start every task with the same command and a {Option('model_dir')} that all "
                t"can write to; the run then resumes.",
                task=task_name,
                timeout_seconds=self.timeout_seconds,
            )
        return self._statuses[task_name] if change_time > since else None

    def count_status_files(self) -> int:
        return len(list(self.directory.glob("*.json")))

    def _exchange_statuses(self) -> None:
        self.local_status.heartbeat_count += 1
        partial_path = self._status_path.with_suffix(".partial")
        partial_path.write_text(serialize_model(self.local_status))
        partial_path.replace(self._status_path)
        for path in self.directory.glob("*.json"):
            task_name = path.stem
            status = TaskStatus.model_validate_json(path.read_bytes())
            # The first read is not a change: a killed task may have left the file.
            previous_status = self._statuses.get(task_name, status)
            self._statuses[task_name] = status
            if status != previous_status:
                self._change_times[task_name] = time.monotonic()
