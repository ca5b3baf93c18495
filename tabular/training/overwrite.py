"""Overwrite a run safely: the old model stays usable until a new one has finished and passed."""

from collections.abc import Iterator
from contextlib import contextmanager

from tabular.config import TrainOptions
from tabular.errors import InputError
from tabular.results import TrainResult
from tabular.run.directory import PASSED_MARKER_NAME, STAGING_DIRECTORY_NAME, Run
from tabular.training import resume
from tabular.util import disk
from tabular.util.progress import logger


@contextmanager
def open_staging_run(run: Run, options: TrainOptions) -> Iterator[Run]:
    """Yield the run to train: a locked staging run if `run` is overwritten, else `run` itself."""
    is_overwritten = options.overwrite and run.exists
    # A Run caches the files that it reads. A temporary one keeps the old schema out of memory.
    if not is_overwritten or resume.is_interrupted_overwrite(Run(run.path), options):
        yield run
        return
    staging_run = Run(run.path / STAGING_DIRECTORY_NAME)
    with staging_run.acquire_lock():
        yield staging_run


def promote_run(run: Run, trained_run: Run, result: TrainResult) -> TrainResult:
    """Replace `run` with `trained_run`, unless that failed and `run` has a usable model."""
    if trained_run.path == run.path:
        return result
    if not result.ok and _has_usable_model(run):
        logger.warning(f"{run.path} keeps its model. The run that failed is in {trained_run.path}.")
        return result
    disk.write_text(trained_run.path / PASSED_MARKER_NAME, "")
    run.complete_promotion()
    return result.model_copy(update={"model_dir": str(run.path)})


def _has_usable_model(run: Run) -> bool:
    try:
        return run.load_state().status != "failed" and bool(run.get_best_checkpoint())
    except InputError:
        return False
