"""Access objects in S3 and Google Cloud Storage through pyarrow's file systems."""

import io
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import Any, BinaryIO

from pyarrow import fs

from tabular.data.files.location import FileType, Location
from tabular.data.files.ranges import RangeCache, RangeReader
from tabular.errors import InputError, ServerUnreachableError
from tabular.util.disk import LOCK_FILE_NAME, PARTIAL_SUFFIX

DEFAULT_REGION = "us-east-1"
DEFAULT_MAX_ATTEMPTS = 5
CONNECT_TIMEOUT_SECONDS = 10
REQUEST_TIMEOUT_SECONDS = 30
MIN_SECRET_LENGTH = 4
SENTINEL_BYTES = 16
MIN_SENTINEL_BYTES = 5  # a shorter sentinel could match the data by chance
SECRET_ENV_VAR_PATTERN = re.compile(r"(AWS|GOOGLE)_\w*(KEY|TOKEN|SECRET)\w*")
CONNECTION_ERROR_PATTERN = re.compile("NETWORK_CONNECTION|curlCode|UNAVAILABLE|SLOW_DOWN")
MISSING_BUCKET_ERROR_PATTERN = re.compile(r"NO_SUCH_BUCKET|(?i:bucket does not exist)")
ACCESS_ERROR_PATTERN = re.compile(
    r"ACCESS_DENIED|ACCESS_KEY|SIGNATURE|ExpiredToken|InvalidToken|status 40[13]|PERMISSION_DENIED"
    r"|UNAUTHENTICATED"
)
FILE_TYPE_BY_ARROW_TYPE: dict[fs.FileType, FileType] = {
    fs.FileType.File: "file",
    fs.FileType.Directory: "directory",
}


@lru_cache(maxsize=4)
def _get_file_system(
    scheme: str, bucket: str, aws_variables: tuple[tuple[str, str], ...]
) -> fs.FileSystem:
    """Return a client for `bucket`. The client looks up its own credentials.

    `aws_variables` holds the AWS_* environment variables, so changing one creates a new client.
    """
    if scheme == "gs":
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=REQUEST_TIMEOUT_SECONDS))
    environment = dict(aws_variables)
    endpoint = environment.get("AWS_ENDPOINT_URL_S3") or environment.get("AWS_ENDPOINT_URL")
    if endpoint:
        region = (
            environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION") or DEFAULT_REGION
        )
    else:
        region = fs.resolve_s3_region(bucket)  # sends a request to AWS
    max_attempts = environment.get("AWS_MAX_ATTEMPTS", "")
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region,
        retry_strategy=fs.AwsStandardS3RetryStrategy(
            int(max_attempts) if max_attempts.isdecimal() else DEFAULT_MAX_ATTEMPTS
        ),
        connect_timeout=CONNECT_TIMEOUT_SECONDS,
        request_timeout=REQUEST_TIMEOUT_SECONDS,
        background_writes=False,  # they would queue without bound on a slow connection
    )


def _redact_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if SECRET_ENV_VAR_PATTERN.fullmatch(name) and len(value) >= MIN_SECRET_LENGTH:
            text = text.replace(value, "…")
    return re.sub(r"//[^/\s]*@", "//…@", text)


def _make_request_error(url: str, arrow_message: str) -> InputError:
    """Classify a failed request by pyarrow's error message."""
    if CONNECTION_ERROR_PATTERN.search(arrow_message):
        return ServerUnreachableError(
            f"{url}: the connection failed on every attempt.", "Run again once the server responds."
        )
    if MISSING_BUCKET_ERROR_PATTERN.search(arrow_message):
        return InputError(f"{url}: there is no such bucket.")
    if ACCESS_ERROR_PATTERN.search(arrow_message):
        return InputError(
            f"{url}: access was refused.", "Check the credentials and their permissions."
        )
    return InputError(f"{url}: {_redact_secrets(arrow_message)}.")


class RemoteLocation(Location):
    """An object or prefix in a bucket. Pass `file_info` from a listing to save a request."""

    is_remote = True

    def __init__(
        self, url: str, range_cache: RangeCache | None = None, file_info: fs.FileInfo | None = None
    ) -> None:
        self.display_path = self.absolute_path = url.rstrip("/")
        self.scheme, _, self.object_path = self.display_path.partition("://")  # BUCKET/KEY
        self._range_cache = range_cache or RangeCache()
        self._children: dict[str, RemoteLocation] | None = None
        self._etag = ""  # from the first open; the modification time if the server sends no ETag
        self._idle_handles: list[Any] = []  # open handles that no thread is using
        if file_info is not None:
            self._file_info = file_info

    @property
    def _file_system(self) -> fs.FileSystem:
        aws_variables = tuple(
            (name, value) for name, value in os.environ.items() if name.startswith("AWS_")
        )
        bucket = self.object_path.partition("/")[0]
        return _get_file_system(self.scheme, bucket, aws_variables)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError) as error:
            has_file_info = "_file_info" in vars(self)
            if isinstance(error, FileNotFoundError) and has_file_info and self.file_type:
                raise self._make_changed_error(is_deleted=True) from None
            raise _make_request_error(self.display_path, str(error)) from None

    @cached_property
    def _file_info(self) -> fs.FileInfo:
        with self._translate_errors():
            return self._file_system.get_file_info(self.object_path)

    @property
    def file_type(self) -> FileType | None:
        file_type = FILE_TYPE_BY_ARROW_TYPE.get(self._file_info.type)
        if file_type is None and "/" not in self.object_path:
            raise InputError(f"{self}: there is no such bucket.")
        return file_type

    @property
    def size_bytes(self) -> int:
        return int(self._file_info.size)

    @property
    def change_time(self) -> float:
        """An upper bound, because two writes within one second get the same timestamp."""
        return self._file_info.mtime_ns // 10**9 + 1.0

    @property
    def content_version(self) -> str:
        return f"{self}:{self.size_bytes}:{self.change_time:.0f}"

    @property
    def file_fingerprint(self) -> str:
        if not self._etag:
            self._idle_handles.append(self._open_verified_handle())
        return f"{self}:{self.size_bytes}:{self._etag}"

    def _make_location(
        self, object_path: str, file_info: fs.FileInfo | None = None
    ) -> RemoteLocation:
        """Return the location of `object_path`, with the same scheme and range cache."""
        return RemoteLocation(f"{self.scheme}://{object_path}", self._range_cache, file_info)

    def iter_parents(self) -> Iterable[RemoteLocation]:
        parts = self.object_path.split("/")
        return (self._make_location("/".join(parts[:end])) for end in range(len(parts) - 1, 0, -1))

    def get_child(self, name: str) -> RemoteLocation:
        child_path = f"{self.object_path}/{name}"
        if self._children is None:
            return self._make_location(child_path)
        if name in self._children:
            return self._children[name]
        return self._make_location(child_path, fs.FileInfo(child_path, fs.FileType.NotFound))

    def list_children(self, recursive: bool = False) -> Iterable[RemoteLocation]:
        if self._children is None:
            self._children = self._fetch_children(recursive)
        return self._children.values()

    def _fetch_children(self, recursive: bool) -> dict[str, RemoteLocation]:
        """Return the children by name. If `recursive`, also cache those of every descendant."""
        with self._translate_errors():
            selector = fs.FileSelector(self.object_path, recursive=recursive)
            listing = self._file_system.get_file_info(selector)
        children_by_path: dict[str, dict[str, RemoteLocation]] = {}
        for file_info in listing:
            entry = self._make_location(file_info.path, file_info)
            parent_path, _, name = entry.object_path.rpartition("/")
            siblings = children_by_path.setdefault(parent_path, {})
            # Hadoop marks a directory with an empty object of the same name.
            if file_info.type == fs.FileType.Directory or name not in siblings:
                siblings[name] = entry
            if recursive:
                entry._children = children_by_path.setdefault(entry.object_path, {})
        return children_by_path.get(self.object_path, {})

    def is_run_directory(self) -> bool:
        return bool(self.get_child(LOCK_FILE_NAME).file_type)

    def _open_verified_handle(self) -> Any:
        """Open the object, and raise InputError if its size or ETag changed since first seen.

        The check is necessary because pyarrow cannot request a specific version of an object.
        """
        with self._translate_errors():
            handle = self._file_system.open_input_file(self.object_path)
            metadata = {name.lower(): value for name, value in handle.metadata().items()}
        etag = str(metadata.get("etag", metadata.get("last-modified")))
        self._etag = self._etag or etag
        if handle.size() != self.size_bytes or etag != self._etag:
            raise self._make_changed_error(is_deleted=False)
        return handle

    def _fetch_range(self, start: int, size: int) -> bytearray:
        """Download `size` bytes from the offset `start`, and verify the object afterwards."""
        try:
            handle = self._idle_handles.pop()
        except IndexError:
            handle = self._open_verified_handle()
        # pyarrow reports a full buffer even if the response was shorter. A random sentinel at the
        # end of the buffer detects that, because a short response does not overwrite it.
        data = bytearray(size)
        sentinel = os.urandom(SENTINEL_BYTES)[:size]
        data[-len(sentinel) :] = sentinel
        try:
            with self._translate_errors():
                handle.seek(start)
                bytes_read = handle.readinto(data)
        except InputError as error:
            if not isinstance(error, ServerUnreachableError):
                # If the range is invalid because the object shrank, report the change instead.
                self._open_verified_handle()
            raise
        self._idle_handles.append(self._open_verified_handle())
        if bytes_read < size or (size >= MIN_SENTINEL_BYTES and data.endswith(sentinel)):
            raise InputError(
                f"{self}: the server sent fewer bytes than the {size:,} requested.", "Run again."
            )
        return data

    def open(self, prefetch: bool = False) -> BinaryIO:
        range_reader = RangeReader(
            self.object_path, self.size_bytes, self._fetch_range, self._range_cache, prefetch
        )
        return io.BufferedReader(range_reader)

    def require_unchanged(self) -> None:
        """Do nothing, because `_fetch_range` verifies the object after every download."""

    @contextmanager
    def open_atomic_writer(self) -> Iterator[BinaryIO]:
        """Upload to a hidden name and rename: pyarrow completes an upload even after an error."""
        parent_path = self.object_path.rpartition("/")[0]
        temporary_path = f"{parent_path}/.{self.name}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}"
        with self._translate_errors():
            stream = self._file_system.open_output_stream(temporary_path, compression=None)
        try:
            yield _UploadWriter(stream, self)  # type: ignore[misc]
            with self._translate_errors():
                stream.close()
                self._file_system.move(temporary_path, self.object_path)
        except BaseException:
            with suppress(OSError):
                stream.close()
                self._file_system.delete_file(temporary_path)
            raise


class _UploadWriter(io.RawIOBase):
    """A wrapper of a pyarrow output stream that reports failed writes as InputError."""

    def __init__(self, stream: Any, destination: RemoteLocation) -> None:
        self.stream = stream
        self.destination = destination

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        with self.destination._translate_errors():
            return int(self.stream.write(data))
