"""CPU limits and memory management of the current process."""

import ctypes
import gc
import math
import mmap
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NoReturn

import proclimits

MAX_THREADS = 8  # each thread holds one or two blocks of rows in memory
MAX_ARENAS = 5  # each malloc arena retains some freed memory
# Below this size, freed blocks are reused instead of being unmapped and page-faulted in again.
MALLOC_THRESHOLD_BYTES = 32 << 20
# Imports and graph construction allocate many objects, but create almost no garbage.
GC_ALLOCATION_THRESHOLD = 10_000

# The parameters of mallopt(3), from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_ARENA_MAX = -8


@cache
def get_core_count() -> int:
    """Return the CPU count under the affinity mask and any quota, which os.cpu_count() ignores."""
    return math.ceil(min(os.process_cpu_count() or 1, proclimits.get_cpu_limit() or math.inf))


def get_thread_count() -> int:
    return min(get_core_count(), MAX_THREADS)


def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _tune_allocator() -> None:
    """Set glibc's malloc arena count and its thresholds for returning memory.

    With one arena per TensorFlow thread, the peak memory of identical runs varies by hundreds of
    megabytes. With a single arena, the parsing threads spend a quarter of their time on its lock.
    """
    if glibc := _load_glibc():
        glibc.mallopt(M_ARENA_MAX, min(get_thread_count() + 1, MAX_ARENAS))
        glibc.mallopt(M_MMAP_THRESHOLD, MALLOC_THRESHOLD_BYTES)
        glibc.mallopt(M_TRIM_THRESHOLD, MALLOC_THRESHOLD_BYTES)


def configure_process() -> None:
    """Apply the process-wide settings that must not be imposed on a caller's process."""
    _tune_allocator()
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    os.environ["TF_USE_LEGACY_KERAS"] = "1"  # otherwise TensorFlow also imports the unused Keras 3
    # XGBoost installs SciPy, which TensorFlow and Keras then import, although nothing uses it.
    sys.modules.setdefault("scipy", None)  # type: ignore[arg-type]


def exit_process(exit_code: int) -> NoReturn:
    gc.freeze()  # otherwise Python spends a second collecting TensorFlow's objects at exit
    sys.exit(exit_code)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the collector, which frees nothing in a large import but takes 1/6 of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            # Move all objects to the oldest generation, so that the next collections skip them.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def release_memory() -> None:
    """Return the free memory of Arrow and glibc to the OS, before the next stage allocates."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()
    if glibc := _load_glibc():
        glibc.malloc_trim(0)


def release_library_pages(directory: Path) -> None:
    """Unmap the unmodified pages of the shared libraries in `directory`. They reload on demand.

    Loading TensorFlow maps about 400 MB of its libraries, of which training uses a fifth.
    """
    import psutil

    glibc = _load_glibc()
    if not glibc:
        return
    for region in psutil.Process().memory_maps(grouped=False):
        is_unmodified = "w" not in region.perms and not (region.anonymous or region.swap)
        if is_unmodified and Path(region.path).is_relative_to(directory):
            address = ctypes.c_void_p(int(region.addr.partition("-")[0], 16))
            glibc.madvise(address, ctypes.c_size_t(region.size), mmap.MADV_DONTNEED)
