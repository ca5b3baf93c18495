"""Atomic writes and other operations on local paths."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import rmtree

from tabular.errors import InputError
from tabular.messages import Option

PARTIAL_SUFFIX = ".partial"
LOCK_FILE_NAME = ".tabular.lock"
URL_PATTERN = re.compile(r"([a-zA-Z][\w+.-]+)://")
RUN_JSON_PREFIX_PATTERN = rb'\{\s*"format_version": \d+,\s*"status": "\w+",\s*"options"'
RUN_JSON_PREFIX_BYTES = 200


def is_run_directory(directory: Path) -> bool:
    """Return whether `directory` holds a run.json that tabular wrote.

    Other tools use that file name too, so the lock file or the leading keys must also be present.
    """
    state_path = directory / "run.json"
    if not state_path.is_file():
        return False
    with state_path.open("rb") as file:
        prefix = file.read(RUN_JSON_PREFIX_BYTES)
    return (directory / LOCK_FILE_NAME).exists() or bool(re.match(RUN_JSON_PREFIX_PATTERN, prefix))


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path for a file or directory, and rename it to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")
    try:
        yield temporary_path
        written_paths = temporary_path.rglob("*") if temporary_path.is_dir() else [temporary_path]
        for written_path in written_paths:
            fsync_path(written_path)
        temporary_path.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        remove_path(temporary_path)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def to_local_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~` in `path`. Reject URLs: pathlib would read s3://bucket as a directory `s3:`."""
    if URL_PATTERN.match(os.fspath(path)):
        raise InputError(
            t"Only the input data and the {Option('output')} of `predict` may be URLs.",
            "Give a local path.",
        )
    return Path(path).expanduser()
