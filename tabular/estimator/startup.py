"""The environment variables and the stderr filter under which TensorFlow is imported."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

STDERR_DESCRIPTOR = 2
FILTER_EXIT_TIMEOUT_SECONDS = 2
# TensorFlow prints these two notices while its libraries load, before it reads the log level.
FILTER_SCRIPT = """
import sys
for line in sys.stdin.buffer:
    if b"oneDNN custom operations are on" not in line and b"before absl::InitializeLog" not in line:
        sys.stderr.buffer.write(line)
        sys.stderr.buffer.flush()
"""
VARIABLES_SET_BY_TENSORFLOW = ("TF2_BEHAVIOR", "TPU_ML_PLATFORM")


def _get_default_variables() -> dict[str, str]:
    variables = {"TF_CPP_MIN_LOG_LEVEL": "3"}  # a lower level prints CUDA errors without a GPU
    if platform.machine() == "x86_64":
        # TensorFlow enables oneDNN only from Cascade Lake on, but it also doubles the speed of
        # wide layers on Skylake.
        variables["TF_ENABLE_ONEDNN_OPTS"] = "1"
    return variables


@contextmanager
def set_default_variables() -> Iterator[None]:
    """Set the variables that the user has not, and remove them and TensorFlow's own on exit."""
    defaults = _get_default_variables()
    added_names = {*defaults, *VARIABLES_SET_BY_TENSORFLOW} - os.environ.keys()
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    try:
        yield
    finally:
        for name in added_names:
            os.environ.pop(name, None)


@contextmanager
def filter_startup_notices() -> Iterator[None]:
    """Remove the notices of FILTER_SCRIPT from the stderr descriptor, and forward all other lines.

    The filter is a child process, so that the message of a native crash is still delivered.
    """
    if sys.__stderr__ is None or not sys.executable:  # stderr is closed, or Python is embedded
        yield
        return
    # In its own session, the filter does not receive the terminal's SIGINT.
    stderr_filter = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", FILTER_SCRIPT],
        stdin=subprocess.PIPE,
        start_new_session=True,
    )
    assert stderr_filter.stdin
    original_descriptor = os.dup(STDERR_DESCRIPTOR)
    with stderr_filter.stdin as pipe:
        os.dup2(pipe.fileno(), STDERR_DESCRIPTOR)
    try:
        yield
    finally:
        os.dup2(original_descriptor, STDERR_DESCRIPTOR)
        os.close(original_descriptor)
        # A process that another thread started meanwhile may hold the pipe open.
        with suppress(subprocess.TimeoutExpired):
            stderr_filter.wait(FILTER_EXIT_TIMEOUT_SECONDS)
