"""The JSON that a cluster's processes exchange.

Errors are sent as Problems, not as text, so that each task renders them for its own interface.
"""

from typing import Any

import numpy as np
from pydantic import BaseModel

from tabular.errors import Problem
from tabular.messages import Message


class TaskConfiguration(BaseModel):
    """What must be the same in every task."""

    data_summary: Message  # the size and checksum of the data, or why it cannot be read
    options: dict[str, str]


class TrainingAttempt(BaseModel):
    """One attempt to train together. A restarted task has a new process ID, so a new attempt."""

    process_ids: dict[str, str]  # by task name
    run_subdirectory: str  # the run to train, relative to `model_dir`
    cache_directory_name: str | None  # None if the input is text


class TrainerFailure(BaseModel):
    """Why a trainer process exited, which it writes as the last line of its stdout."""

    problems: list[Problem]


class JobResult(BaseModel):
    """How the job ended. Both fields are empty if it succeeded."""

    problems: list[Problem] = []
    failed_result: dict[str, Any] | None = None  # the serialized result of CheckFailed


class TaskStatus(BaseModel):
    """The content of a task's status file."""

    process_id: str  # random, so that it is unique across machines and restarts
    heartbeat_count: int = 0
    configuration: TaskConfiguration | None = None  # None until the data has been read
    attempt: TrainingAttempt | None = None
    exit_problems: list[Problem] = []  # why this task's trainer left the attempt
    job_result: JobResult | None = None  # set only by the chief


def serialize_model(model: BaseModel) -> str:
    """Return `model` as one line of JSON, whatever the types in a Problem's evidence."""
    return model.model_dump_json(fallback=_convert_evidence_value)


def _convert_evidence_value(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)
