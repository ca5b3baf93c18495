"""Read and write the files of a run."""

import fcntl
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, cast
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock, Timeout
from pydantic import BaseModel

from tabular.data.files.location import LocalLocation
from tabular.data.store import cache
from tabular.errors import InputError, Interrupted
from tabular.history import CheckpointRecord, select_best_checkpoint
from tabular.messages import Option
from tabular.model.embedding import Embedding, Weights
from tabular.model.scaling import Scaling
from tabular.results import TrainResult
from tabular.run import migrations
from tabular.run.recorded_rows import RecordedRows
from tabular.run.state import RunState
from tabular.run.stored_model import AVERAGING_WEIGHTS_KEY, StoredModel
from tabular.schema import Profile, Schema
from tabular.util import disk
from tabular.util.disk import LOCK_FILE_NAME

MAX_RECENT_MODELS = 10  # kept for `evaluate --watch`
MAX_BEST_MODELS = 2
WARM_START_STEP = 0  # the step under which a run stores its copy of the warm-start model
LOCK_TIMEOUT_SECONDS = 0.2  # `Run.is_locked` holds the lock briefly
FORMAT_VERSION_SEARCH_BYTES = 200  # format_version is the first key of run.json
# An overwrite trains in the staging directory, which is the active run once it holds the marker.
STAGING_DIRECTORY_NAME = "replacement"
PASSED_MARKER_NAME = ".passed"
PARTIAL_FILE_PATTERNS = tuple(
    f"{directory}.*{disk.PARTIAL_SUFFIX}" for directory in ("", "models/", "cache/")
)
MODEL_FILE_PATTERN = "models/step-*.npz"
CHECKPOINT_FILE_PATTERNS = ("checkpoint", "checkpoint.tmp*", "model.ckpt-*")
RUN_FILE_PATTERNS = (
    "run.json",
    "config.toml",
    "schema.json",
    "profile.json",
    "scaling.npz",
    "history.jsonl",
    "seen.npz",
    "report.html",
    MODEL_FILE_PATTERN,
    "events.out.tfevents.*",
    "eval/events.out.tfevents.*",
    *CHECKPOINT_FILE_PATTERNS,
)


class _ParsedFile(NamedTuple):
    fingerprint: str
    content: BaseModel


def _format_model_name(step: int) -> str:
    return f"models/step-{step}.npz"


class Run:
    """A run directory, which need not exist yet."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(disk.to_local_path(path)))
        self.cache_directory = self.path / "cache"
        self.cluster_directory = self.path / ".cluster"
        self._parsed_files: dict[str, _ParsedFile] = {}

    @property
    def exists(self) -> bool:
        return disk.is_run_directory(self.active_directory)

    @property
    def name(self) -> str:
        return self.path.parent.name if self.path.name == STAGING_DIRECTORY_NAME else self.path.name

    @property
    def active_directory(self) -> Path:
        """The directory to read: the staging directory while it awaits promotion, else `path`."""
        staging_directory = self.path / STAGING_DIRECTORY_NAME
        return staging_directory if (staging_directory / PASSED_MARKER_NAME).exists() else self.path

    @contextmanager
    def _translate_read_errors(self, name: str) -> Iterator[Path]:
        """Yield the path of the file `name`, and raise InputError if the block cannot read it."""
        if not self.exists:
            raise InputError(f"{self.path} is not a run directory: it has no run.json by tabular.")
        try:
            yield self.active_directory / name
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, EOFError, BadZipFile, FileNotFoundError) as error:
            raise InputError(
                f"{self.path / name} is missing or damaged.",
                t"Restore it, or train with {Option('overwrite', True)}.",
            ) from error

    def _read_json(self, name: str) -> Any:
        with self._translate_read_errors(name) as path:
            return json.loads(path.read_bytes())

    def _read_arrays(self, name: str) -> dict[str, np.ndarray]:
        with self._translate_read_errors(name) as path, np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)

    def _read_format_version(self) -> int:
        """Return the run's format version, or raise InputError if this release cannot read it."""
        with self._translate_read_errors("run.json") as path, path.open("rb") as file:
            match = re.search(rb'"format_version": *(\d+)', file.read(FORMAT_VERSION_SEARCH_BYTES))
            if not match:
                raise ValueError("format_version is missing")
        version = int(match[1])
        if version > migrations.FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {version}, and this release reads up to "
                f"{migrations.FORMAT_VERSION}.",
                "Upgrade tabular.",
            )
        if version not in migrations.READABLE_VERSIONS:
            raise InputError(
                f"{self.path} has format version {version}, which was never released.",
                "Train the model again.",
            )
        return version

    def _parse_file[Content: BaseModel](self, name: str, content_type: type[Content]) -> Content:
        if self._read_format_version() < migrations.FORMAT_VERSION:
            files = {key: self._read_json(key) for key in migrations.MIGRATED_FILE_NAMES}
            return content_type(**migrations.migrate_files(files)[name])
        return content_type.model_validate_json((self.active_directory / name).read_bytes())

    def _load_cached[Content: BaseModel](self, name: str, content_type: type[Content]) -> Content:
        """Parse the file `name` only if it changed: with thousands of columns, it is large."""
        with self._translate_read_errors(name) as path:
            fingerprint = LocalLocation(path).file_fingerprint
            parsed_file = self._parsed_files.get(name)
            if parsed_file is None or parsed_file.fingerprint != fingerprint:
                parsed_file = _ParsedFile(fingerprint, self._parse_file(name, content_type))
                self._parsed_files[name] = parsed_file
        return cast(Content, parsed_file.content)

    def load_state(self) -> RunState:
        return self._load_cached("run.json", RunState)

    def get_result(self, state: RunState) -> TrainResult:
        """Return `state.result` with the current path as `model_dir`, since a run can be moved."""
        return state.result.model_copy(update={"model_dir": str(self.path)})

    def load_schema(self) -> Schema:
        return self._load_cached("schema.json", Schema)

    def load_profile(self) -> Profile:
        return self._load_cached("profile.json", Profile)

    def load_scaling(self) -> Scaling:
        arrays = self._read_arrays("scaling.npz")
        return Scaling(**migrations.rename_keys(arrays, migrations.SCALING_KEYS))

    def load_recorded_rows(self) -> RecordedRows:
        if not (self.active_directory / "seen.npz").exists():  # format 1
            return RecordedRows()
        arrays = self._read_arrays("seen.npz")
        with self._translate_read_errors("seen.npz"):
            if "share" in arrays:
                is_warm_start = self.load_state().options.warm_start is not None
                return migrations.migrate_recorded_rows(arrays, is_warm_start)
            return RecordedRows.from_arrays(arrays)

    def load_weights(self, step: int) -> Weights:
        """Return the weights of the checkpoint at `step`. An ensemble needs `load_model`."""
        [weights] = self.load_model(step).member_weights
        return weights

    def load_model(self, step: int) -> StoredModel:
        name = _format_model_name(step)
        arrays = self._read_arrays(name)
        # A resumed run keeps its older model files, so the run's format version does not apply.
        if AVERAGING_WEIGHTS_KEY in arrays:
            return StoredModel.from_arrays(arrays)
        hyperparameters = self.load_state().hyperparameters
        embedding = Embedding(self.load_schema(), self.load_scaling(), hyperparameters)
        with self._translate_read_errors(name):
            return migrations.migrate_model(arrays, embedding)

    def save_model(self, step: int, model: StoredModel) -> None:
        self.save_arrays(_format_model_name(step), model.to_arrays())

    def save_json(self, name: str, content: BaseModel) -> None:
        path = self.path / name
        disk.write_text(path, content.model_dump_json(indent=1))
        self._parsed_files[name] = _ParsedFile(LocalLocation(path).file_fingerprint, content)

    def save_arrays(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        with disk.write_atomically(self.path / name) as partial, partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)

    def read_events(self, *event_types: str) -> Iterator[dict[str, Any]]:
        """Yield the history.jsonl entries whose "event" is in `event_types` (all, if empty)."""
        # A deployed model accumulates many lines, so they are filtered before they are parsed.
        pattern = re.compile(f'"event": *"({"|".join(event_types) or ".*"})"'.encode())
        path = self.active_directory / "history.jsonl"
        with suppress(FileNotFoundError), path.open("rb") as lines:
            for line in filter(pattern.search, lines):
                with suppress(ValueError):  # a kill or a full disk can truncate a line
                    yield json.loads(line)

    def append_event(self, event: str, **fields: Any) -> None:
        entry = {"event": event, "time": datetime.now(UTC).isoformat(timespec="seconds"), **fields}
        with (self.path / "history.jsonl").open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            size = file.seek(0, os.SEEK_END)
            is_truncated = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            separator = b"\n" if is_truncated else b""
            file.write(separator + json.dumps(entry).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def read_checkpoint_records(self) -> list[CheckpointRecord]:
        """Return the checkpoints that the history records. A restart discards any later ones."""
        records: list[CheckpointRecord] = []
        for entry in self.read_events("start", "checkpoint"):
            if entry["event"] == "start":
                records = [record for record in records if record.step <= entry["step"]]
            else:
                records.append(CheckpointRecord(**entry))
        return records

    def get_last_step(self) -> int:
        return max((record.step for record in self.read_checkpoint_records()), default=0)

    def has_reached_time_limit(self) -> bool:
        records = self.read_checkpoint_records()
        return bool(records) and records[-1].out_of_time

    def list_stored_checkpoints(self) -> list[CheckpointRecord]:
        """Return the checkpoints whose model file exists."""
        file_names = {path.name for path in self.active_directory.glob(MODEL_FILE_PATTERN)}
        records = self.read_checkpoint_records()
        return [record for record in records if f"step-{record.step}.npz" in file_names]

    def get_best_checkpoint(self) -> CheckpointRecord:
        """Return the final model's record or, during training, the one with the lowest loss."""
        state = self.load_state()
        best_record = select_best_checkpoint(self.read_checkpoint_records())
        # run.json names the final model even if history.jsonl has lost lines.
        if state.status != "training" and state.result.step is not None:
            threshold = state.result.training["threshold"] if state.result.training else None
            return CheckpointRecord(step=state.result.step, threshold=threshold)
        if best_record is None:
            raise InputError(f"{self.path} holds no model: training never reached an evaluation.")
        return best_record

    def prune_models(self, records: list[CheckpointRecord]) -> None:
        """Delete model files, except the warm-start model, and the latest and best `records`."""
        evaluated = [record for record in records if record.log_loss is not None]
        by_loss = sorted(evaluated, key=lambda record: record.log_loss or 0.0)
        retained = evaluated[-MAX_RECENT_MODELS:] + by_loss[:MAX_BEST_MODELS]
        retained_paths = {self.path / _format_model_name(record.step) for record in retained}
        retained_paths.add(self.path / _format_model_name(WARM_START_STEP))
        for path in self.path.glob(MODEL_FILE_PATTERN):
            if path not in retained_paths:
                path.unlink()

    def remove_files(self, *patterns: str) -> None:
        for pattern in patterns:
            for path in self.path.glob(pattern):
                disk.remove_path(path)

    def remove_cache(self) -> None:
        """Delete the cache files by name: the directory may hold a `cache_dir` or user files."""
        names = (*cache.CACHE_FILENAMES, "clean-*.csv", "roles.bin")
        self.remove_files(*(f"cache/{name}" for name in names))
        with suppress(OSError):
            self.cache_directory.rmdir()

    def complete_promotion(self) -> None:
        """Copy a staged run that passed its checks over this one, and delete the staged run.

        The staged run stays complete and active until the last step, so a kill loses nothing.
        """
        staging_directory = self.active_directory
        if staging_directory == self.path:
            return
        self.remove_files(*(pattern for pattern in RUN_FILE_PATTERNS if pattern != "run.json"))
        for pattern in RUN_FILE_PATTERNS:
            for source in staging_directory.glob(pattern):
                destination = self.path / source.relative_to(staging_directory)
                with disk.write_atomically(destination) as partial:
                    shutil.copyfile(source, partial)
        discarded_directory = self.path / f".{STAGING_DIRECTORY_NAME}{disk.PARTIAL_SUFFIX}"
        disk.remove_path(staging_directory.rename(discarded_directory))

    def is_locked(self) -> bool:
        """Return whether a process holds the lock. A killed trainer leaves only the lock file."""
        try:
            with (self.path / LOCK_FILE_NAME).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory for training. If no run is started, its files are removed on exit."""
        is_new = not self.path.exists()
        is_owned = is_new or self.exists or (self.path / LOCK_FILE_NAME).exists()
        if not is_owned and os.listdir(self.path):
            raise InputError(
                f"{self.path} holds other files and is not a run.",
                t"Pass another {Option('model_dir')}.",
            )
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK_FILE_NAME, timeout=LOCK_TIMEOUT_SECONDS)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"Another process is already training in {self.path}.") from None
        try:
            self.complete_promotion()
            self.remove_files(*PARTIAL_FILE_PATTERNS, "cache/clean-*", "cache/roles.bin")
            yield
        finally:
            # After a signal, the cache is kept for the next attempt.
            if not self.exists or not isinstance(sys.exception(), Interrupted | KeyboardInterrupt):
                self.remove_cache()
            if not self.exists:
                self._remove_unstarted_run(remove_directory=is_new)
            lock.release()

    def _remove_unstarted_run(self, remove_directory: bool) -> None:
        self.remove_files(*RUN_FILE_PATTERNS, *PARTIAL_FILE_PATTERNS)
        # If other files remain, so does the lock file: it marks the directory as tabular's.
        if os.listdir(self.path) == [LOCK_FILE_NAME]:
            self.remove_files(LOCK_FILE_NAME)
            if remove_directory:
                with suppress(OSError):
                    self.path.rmdir()
