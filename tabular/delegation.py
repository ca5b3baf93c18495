"""Run what needs TensorFlow in a cached Python 3.14 environment, from a Python that has no build.

Delete this module and its calls once TensorFlow supports the current Python.
"""

import codecs
import hashlib
import os
import pickle
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NoReturn, cast

from tabular.errors import (
    InputError,
    Interrupted,
    MissingTensorFlowError,
    TabularError,
    translate_os_errors,
)
from tabular.util import machine, progress, signals

TENSORFLOW_PYTHON = "3.14"
IS_NEEDED = sys.version_info[:2] > (3, 14)
PACKAGE_DIRECTORY = Path(__file__).resolve().parent
COMPLETE_MARKER = ".complete"


def _list_requirements() -> list[str]:
    """Return what this copy of the package requires under TENSORFLOW_PYTHON."""
    from importlib.metadata import PackageNotFoundError, requires

    from packaging.requirements import Requirement

    try:
        requirements = [Requirement(line) for line in requires("tabular-estimator") or []]
    except PackageNotFoundError:
        raise InputError(
            f"tabular is not installed. Run: pip install {PACKAGE_DIRECTORY.parent}"
        ) from None
    environment = {"python_version": TENSORFLOW_PYTHON, "extra": ""}
    return [
        str(requirement).partition(";")[0]
        for requirement in requirements
        if not requirement.marker or requirement.marker.evaluate(environment)
    ]


def _compute_digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def _ensure_environment(directory: Path, requirements: list[str]) -> None:
    """Create the environment unless it is complete. Concurrent callers wait for the first."""
    from filelock import FileLock
    from uv import find_uv_bin

    marker = directory / COMPLETE_MARKER

    def is_complete() -> bool:
        return marker.exists() and (directory / "bin" / "python").exists()

    if is_complete():
        return
    uv = find_uv_bin()
    commands = [
        [uv, "venv", "--clear", "--no-project", "--python", TENSORFLOW_PYTHON, str(directory)],
        [uv, "pip", "install", "--compile-bytecode", "--python", str(directory), *requirements],
        ["touch", str(marker)],
    ]
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{directory}.lock"):
            if is_complete():
                return
            progress.write_notice(
                f"TensorFlow has no build for this Python, so tabular trains and exports under "
                f"Python {TENSORFLOW_PYTHON}. Installing that environment, once, in {directory}."
            )
            marker.unlink(missing_ok=True)
            for command in commands:
                # Not in the working directory, whose project settings uv would apply.
                subprocess.run(
                    command, cwd=directory.parent, check=True, capture_output=True, text=True
                )
    except (OSError, subprocess.CalledProcessError) as error:
        cause = str(getattr(error, "stderr", error)).strip()
        raise InputError(
            f"The Python {TENSORFLOW_PYTHON} environment for TensorFlow cannot be created:\n"
            f"{cause}\nFix that, or set XDG_CACHE_HOME to use another directory. To install it by "
            f"hand, run:\n{' && '.join(map(shlex.join, commands))}"
        ) from None


def _prepare_interpreter() -> tuple[list[str], dict[str, str]]:
    """Return the command and environment variables that run this copy of the package."""
    from platformdirs import user_cache_path

    cache_directory = user_cache_path("tabular").absolute()
    requirements = _list_requirements()
    directory = cache_directory / f"python{TENSORFLOW_PYTHON}-{_compute_digest(str(requirements))}"
    _ensure_environment(directory, requirements)
    # A symlink exposes the package without its siblings, which are built for another Python.
    import_path = cache_directory / "packages" / _compute_digest(str(PACKAGE_DIRECTORY))
    import_path.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (import_path / "tabular").symlink_to(PACKAGE_DIRECTORY)
    variables = os.environ | {"PYTHONPATH": str(import_path)}
    variables.pop("PYTHONHOME", None)
    return [str(directory / "bin" / "python"), "-P"], variables


def exec_command(arguments: list[str]) -> NoReturn:
    """Replace this process with `tabular *arguments`, keeping its pid, streams and signals."""
    interpreter, variables = _prepare_interpreter()
    os.execve(interpreter[0], [*interpreter, "-m", "tabular", *arguments], variables)


def _make_portable(argument: Any) -> Any:
    """Convert frames and paths, whose own classes the environment may lack."""
    from tabular.data.files.frames import is_in_memory_data, to_arrow_table

    if is_in_memory_data(argument):
        return to_arrow_table(argument)
    if isinstance(argument, list | tuple):
        return [_make_portable(item) for item in argument]
    is_custom_path = isinstance(argument, os.PathLike) and not isinstance(argument, Path)
    return os.fspath(argument) if is_custom_path else argument


def call_with_tensorflow[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, from the environment if it raises MissingTensorFlow here."""
    try:
        return function(*arguments)
    except MissingTensorFlowError:
        if not IS_NEEDED:
            raise
    request = function, _make_portable(arguments), progress.is_output_hidden()
    with tempfile.TemporaryFile() as response_file:
        exit_code, received_signals = _run_child(request, response_file)
        response_file.seek(0)
        response = pickle.load(response_file) if exit_code == 0 else None
    if received_signals and not isinstance(response, Interrupted):
        raise Interrupted("Stopped by a signal.", received_signals[0])
    if exit_code:
        raise RuntimeError(f"The Python {TENSORFLOW_PYTHON} process ended with code {exit_code}.")
    if isinstance(response, TabularError):
        raise response
    return cast(T, response)


def _run_child(request: object, response_file: IO[bytes]) -> tuple[int, list[int]]:
    """Return the child's exit code, and the signals that were forwarded to it."""
    interpreter, variables = _prepare_interpreter()
    child = subprocess.Popen(
        [*interpreter, "-m", __name__, str(response_file.fileno())],
        env=variables,
        stdin=subprocess.PIPE,
        # A notebook or a log capture replaces sys.stderr, and then needs the text relayed.
        stderr=None if sys.stderr is sys.__stderr__ else subprocess.PIPE,
        pass_fds=[response_file.fileno()],
        start_new_session=True,  # or Ctrl-C would arrive twice, and the second aborts the save
    )
    assert child.stdin
    with (
        suppress(BrokenPipeError),
        child,
        signals.defer_signals(child.send_signal) as received_signals,
    ):
        try:
            with suppress(BrokenPipeError):  # the exit code reports a child that ended early
                pickle.dump(request, child.stdin, pickle.HIGHEST_PROTOCOL)
                child.stdin.flush()
            if child.stderr:
                descriptor = child.stderr.fileno()
                chunks = iter(lambda: os.read(descriptor, 1 << 16), b"")
                for text in codecs.iterdecode(chunks, "utf-8", "replace"):
                    progress.STDERR.write(text)
            child.wait()
        finally:
            child.kill()
    return child.returncode, received_signals


def _serve_request(response_descriptor: int) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signals.raise_interrupted)
    machine.configure_process()
    try:
        function, arguments, is_quiet = pickle.load(sys.stdin.buffer)
        signals.exit_with_parent()
        with progress.hide_output(is_quiet), translate_os_errors():
            response = function(*arguments)
    except TabularError as error:
        response = error
    with open(response_descriptor, "wb") as response_file:
        pickle.dump(response, response_file)
    machine.exit_process(0)


if __name__ == "__main__":
    _serve_request(int(sys.argv[1]))
