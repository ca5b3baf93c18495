"""The interface to a file or directory in any storage, and its local implementation."""

import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO, Literal

from tabular.errors import InputError
from tabular.util import disk

FileType = Literal["file", "directory", "broken_symlink", "special"]
FILE_TYPE_BY_MODE: dict[int, FileType] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "broken_symlink",  # a valid symlink has the mode of its target
}
_get_content_signature = attrgetter("st_ino", "st_size", "st_mtime_ns")


class Location(ABC):
    """A file or directory. Its metadata is read on first access and then cached."""

    display_path: str  # as the user would write it
    absolute_path: str
    is_remote = False

    def __str__(self) -> str:
        return self.display_path

    @property
    def name(self) -> str:
        return self.display_path.rpartition("/")[2]

    @cached_property
    def suffixes(self) -> list[str]:
        """The last two suffixes in lower case, padded on the left with empty strings."""
        suffixes = [f".{part}" for part in self.name.lower().split(".")[1:]]
        return ["", "", *suffixes][-2:]

    @property
    def canonical_path(self) -> str:
        """The absolute path with symlinks resolved."""
        return self.absolute_path

    def is_same_file(self, other: Location) -> bool:
        return self.canonical_path == other.canonical_path

    @property
    @abstractmethod
    def file_type(self) -> FileType | None:
        """The type of the entry, or None if the path does not exist."""

    @property
    @abstractmethod
    def size_bytes(self) -> int: ...

    @property
    @abstractmethod
    def change_time(self) -> float:
        """The time of the last change, in seconds since the epoch."""

    @property
    @abstractmethod
    def content_version(self) -> str:
        """A version key that, unlike `file_fingerprint`, ignores owner and permission changes."""

    @property
    @abstractmethod
    def file_fingerprint(self) -> str:
        """A key that changes whenever the file does, even if its size and mtime are restored."""

    @abstractmethod
    def iter_parents(self) -> Iterable[Location]:
        """Iterate over the ancestors of `canonical_path`, nearest first."""

    @abstractmethod
    def get_child(self, name: str) -> Location: ...

    @abstractmethod
    def list_children(self, recursive: bool = False) -> Iterable[Location]:
        """Return the direct children. `recursive` hints that descendants will be listed too."""

    @abstractmethod
    def is_run_directory(self) -> bool: ...

    @abstractmethod
    def open(self, prefetch: bool = False) -> BinaryIO:
        """Open the file for reading. `prefetch` hints that all of it will be read sequentially."""

    @abstractmethod
    def require_unchanged(self) -> None:
        """Raise InputError if the file was modified or deleted after its metadata was read."""

    @abstractmethod
    def open_atomic_writer(self) -> AbstractContextManager[BinaryIO]:
        """Open a writer whose output becomes visible only if the context exits without error."""

    def _make_changed_error(self, *, is_deleted: bool) -> InputError:
        change = "deleted" if is_deleted else "changed"
        return InputError(
            f"{self} was {change} while it was being read.",
            "Run again once no process is modifying it.",
        )


class LocalLocation(Location):
    """A local path, stored as a string because pathlib costs more than reading a small file."""

    def __init__(self, path: str | Path, parent: LocalLocation | None = None) -> None:
        self.display_path = str(path)
        self._parent = parent
        if parent:
            self.absolute_path = os.path.join(parent.absolute_path, self.name)
        else:
            self.absolute_path = str(Path(path).absolute())

    @cached_property
    def _stat_result(self) -> os.stat_result:
        with suppress(FileNotFoundError):
            return os.stat(self.absolute_path)
        return os.lstat(self.absolute_path)

    @cached_property
    def canonical_path(self) -> str:
        if self._parent and self.name not in (".", "..") and not os.path.islink(self.absolute_path):
            return os.path.join(self._parent.canonical_path, self.name)
        return os.path.realpath(self.absolute_path)

    def is_same_file(self, other: Location) -> bool:
        """Compare inodes, which also handles hard links and case-insensitive file systems."""
        return isinstance(other, LocalLocation) and os.path.samestat(
            self._stat_result, other._stat_result
        )

    @cached_property
    def file_type(self) -> FileType | None:
        try:
            return FILE_TYPE_BY_MODE.get(stat.S_IFMT(self._stat_result.st_mode), "special")
        except FileNotFoundError, NotADirectoryError:
            return None

    @property
    def size_bytes(self) -> int:
        return self._stat_result.st_size

    @property
    def change_time(self) -> float:
        return self._stat_result.st_ctime

    @property
    def content_version(self) -> str:
        if self.file_type == "broken_symlink":
            return f"{self.absolute_path}:{self._stat_result.st_ctime_ns}"
        return f"{self.canonical_path}:{self.size_bytes}:{self._stat_result.st_mtime_ns}"

    @property
    def file_fingerprint(self) -> str:
        return f"{self.content_version}:{self._stat_result.st_ctime_ns}"

    def iter_parents(self) -> Iterable[LocalLocation]:
        return map(LocalLocation, Path(self.canonical_path).parents)

    def get_child(self, name: str) -> LocalLocation:
        path = name if self.display_path == "." else os.path.join(self.display_path, name)
        return LocalLocation(path, self)

    def list_children(self, recursive: bool = False) -> Iterable[LocalLocation]:
        return map(self.get_child, os.listdir(self.absolute_path))

    def is_run_directory(self) -> bool:
        return disk.is_run_directory(Path(self.absolute_path))

    def open(self, prefetch: bool = False) -> BinaryIO:
        return open(self.absolute_path, "rb")

    def require_unchanged(self) -> None:
        try:
            reference = self._stat_result
            current = os.stat(self.absolute_path)
        except FileNotFoundError:
            raise self._make_changed_error(is_deleted=True) from None
        if _get_content_signature(reference) != _get_content_signature(current):
            raise self._make_changed_error(is_deleted=False)

    @contextmanager
    def open_atomic_writer(self) -> Iterator[BinaryIO]:
        with (
            disk.write_atomically(Path(self.display_path)) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            yield file
