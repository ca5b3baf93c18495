"""Restrict BLAS, which computes NumPy's matrix products, to the calling thread.

Blocks of rows are already scored in parallel, and a multithreaded product rounds differently.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from threadpoolctl import OpenBLASController, ThreadpoolController

_BLAS_LIBRARIES = ThreadpoolController().select(user_api="blas").lib_controllers
_LOCK = threading.Lock()  # guards the two variables below
_active_context_count = 0
_original_thread_counts: list[int] = []


def _set_thread_counts(thread_counts: list[int]) -> None:
    """Call each library directly: `threadpool_limits` takes as long as scoring a row."""
    for library, thread_count in zip(_BLAS_LIBRARIES, thread_counts, strict=True):
        library.set_num_threads(thread_count)
    # Otherwise, the settings that any other thread makes are ignored.
    OpenBLASController.clear_controlling_thread()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, and suppress NumPy's floating-point warnings.

    The thread count is process-wide, so the last context to exit restores it.
    """
    global _active_context_count
    with _LOCK:
        if _active_context_count == 0:
            _original_thread_counts[:] = (library.num_threads for library in _BLAS_LIBRARIES)
            _set_thread_counts([1] * len(_BLAS_LIBRARIES))
        _active_context_count += 1
    try:
        with np.errstate(all="ignore"):  # extreme inputs overflow before they are clipped
            yield
    finally:
        with _LOCK:
            _active_context_count -= 1
            if _active_context_count == 0:
                _set_thread_counts(_original_thread_counts)
