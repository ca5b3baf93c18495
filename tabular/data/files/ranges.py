"""Read a remote object as a seekable file, with range requests, caching and prefetching."""

import io
import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import IO, Any, NamedTuple

from tabular.data.files.records import Bytes

PART_BYTES = 8 << 20
PREFETCH_PART_COUNT = 3
# The first parts are small and cached, because the header and first rows are read from them.
HEAD_PART_END_OFFSETS = (512 << 10, 1_280 << 10)
MAX_CACHE_BYTES = 512 << 20
MAX_FULLY_CACHED_BYTES = 16 << 20  # small datasets are read as text, more than once


class _CacheEntry(NamedTuple):
    offset: int  # in the cache file
    size_bytes: int


class RangeCache:
    """A cache of byte ranges in a temporary file. It accepts no more beyond MAX_CACHE_BYTES."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._entries: dict[tuple[str, int], _CacheEntry] = {}
        self._lock = threading.Lock()
        self._size_bytes = 0

    def get_or_fetch(self, name: str, start: int, fetch: Callable[[], Bytes]) -> Bytes:
        """Return the range at the offset `start` of the object `name`; call `fetch` on a miss."""
        if self._file and (entry := self._entries.get((name, start))):
            return os.pread(self._file.fileno(), entry.size_bytes, entry.offset)
        data = fetch()
        with self._lock:
            if self._size_bytes + len(data) <= MAX_CACHE_BYTES:
                if self._file is None:
                    self._file = tempfile.TemporaryFile()  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                self._file.write(data)
                self._file.flush()
                self._entries[name, start] = _CacheEntry(self._size_bytes, len(data))
                self._size_bytes += len(data)
        return data


class RangeReader(io.RawIOBase):
    """A seekable file that reads through `fetch_range(start, size)`.

    With `prefetch`, background threads download the parts that follow the current one.
    """

    def __init__(
        self,
        name: str,
        size_bytes: int,
        fetch_range: Callable[[int, int], Bytes],
        range_cache: RangeCache,
        prefetch: bool,
    ) -> None:
        self.name = name
        self.size_bytes = size_bytes
        self.fetch_range = fetch_range
        self.range_cache = range_cache
        self._executor = ThreadPoolExecutor(PREFETCH_PART_COUNT) if prefetch else None
        self._prefetched_parts: dict[int, Future[Bytes]] = {}  # by start offset
        self._position = 0
        self._buffer_start = 0
        self._buffer: Bytes = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size_bytes}
        self._position = max(origins[whence] + offset, 0)
        return self._position

    def _is_cacheable(self, position: int) -> bool:
        return position < HEAD_PART_END_OFFSETS[-1] or self.size_bytes <= MAX_FULLY_CACHED_BYTES

    def _get_part_bounds(self, position: int) -> tuple[int, int]:
        """Return the start and end offsets of the part that contains `position`."""
        for start, end in pairwise((0, *HEAD_PART_END_OFFSETS)):
            if position < end:
                return start, min(end, self.size_bytes)
        start = position - (position - HEAD_PART_END_OFFSETS[-1]) % PART_BYTES
        return start, min(start + PART_BYTES, self.size_bytes)

    def _read_part(self, start: int) -> Bytes:
        _, end = self._get_part_bounds(start)

        def fetch_part() -> Bytes:
            return self.fetch_range(start, end - start)

        if self._is_cacheable(start):
            return self.range_cache.get_or_fetch(self.name, start, fetch_part)
        return fetch_part()

    def _prefetch_parts(self, executor: ThreadPoolExecutor, start: int) -> None:
        """Schedule the parts from the offset `start` onward, and drop all other pending parts."""
        previous_parts = self._prefetched_parts
        self._prefetched_parts = {}
        while start < self.size_bytes and len(self._prefetched_parts) < PREFETCH_PART_COUNT:
            future = previous_parts.get(start) or executor.submit(self._read_part, start)
            self._prefetched_parts[start] = future
            _, start = self._get_part_bounds(start)

    def _read_range(self, position: int, requested_bytes: int) -> tuple[int, Bytes]:
        """Return the start offset and the data of a range that contains `position`."""
        start, end = self._get_part_bounds(position)
        if self._executor is not None:
            future = self._prefetched_parts.get(start)
            self._prefetch_parts(self._executor, end)
            return start, future.result() if future else self._read_part(start)
        if self._is_cacheable(position):
            return start, self._read_part(start)
        size = min(requested_bytes, self.size_bytes - position)
        return position, self.fetch_range(position, size)

    def readinto(self, buffer: Any) -> int:
        if self._position >= self.size_bytes:
            return 0
        if not 0 <= self._position - self._buffer_start < len(self._buffer):
            self._buffer_start, self._buffer = self._read_range(self._position, len(buffer))
        offset = self._position - self._buffer_start
        data = memoryview(self._buffer)[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown(wait=False, cancel_futures=True)
        super().close()
