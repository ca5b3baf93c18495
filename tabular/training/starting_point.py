"""What an existing run or a warm start implies for a `train` command."""

from dataclasses import dataclass, replace
from typing import Self

from tabular.config import TrainOptions
from tabular.data.files import partitions, reader
from tabular.data.files.source import Source
from tabular.data.scan.describe import DatasetProfile
from tabular.data.split.plan import SplitPlan
from tabular.run.directory import Run, RunState
from tabular.run.predictor import Predictor
from tabular.schema import Schema
from tabular.training import resume, warm_start
from tabular.training.fit import TrainingJob
from tabular.training.scanning import get_file_fingerprints


@dataclass(frozen=True)
class StartingPoint:
    """The state, schema, split and model that training starts from. All are None in a new run."""

    scan_options: TrainOptions  # with any group column inherited from the warm-start model
    file_fingerprints: list[str] | None  # of the training and evaluation files, as they are now
    resume_state: RunState | None = None
    fixed_schema: Schema | None = None
    fixed_split: SplitPlan | None = None
    warm_start_model: Predictor | None = None
    is_data_verified: bool = False  # the data is known to be that of `resume_state`

    @property
    def is_resumed(self) -> bool:
        return self.resume_state is not None

    @property
    def finished_state(self) -> RunState | None:
        """The run's state, if it is known to have finished training on this data."""
        state = self.resume_state
        if state and state.status != "training" and self.is_data_verified:
            return state
        return None

    def verify_data(self, run: Run, dataset: DatasetProfile, options: TrainOptions) -> Self:
        """Return the starting point after comparing `dataset` with the data of `run`.

        If they differ, raises InputError, or with `options.overwrite` starts a new run.
        """
        if self.resume_state is None:
            return self
        difference = resume.describe_data_difference(run, self.resume_state, dataset)
        if difference is None:
            return replace(self, is_data_verified=True)
        if options.overwrite:
            return replace(self, resume_state=None)
        raise resume.make_mismatch_error(run, difference)


def resolve_starting_point(run: Run, job: TrainingJob, sources: list[Source]) -> StartingPoint:
    """Determine what `job` starts from, without scanning the data.

    If the run or the warm-start model has a schema, the partition columns of `sources` are
    changed in place to match it.
    """
    options = job.options
    eval_sources = [] if job.eval_data is None else reader.open_sources(job.eval_data, options)
    fingerprints = get_file_fingerprints(sources + eval_sources)
    state = resume.load_resume_state(run, options)
    start = StartingPoint(options, fingerprints, resume_state=state)
    has_same_files = state and fingerprints and fingerprints == state.file_fingerprints
    if state and state.status != "training" and has_same_files:
        return replace(start, is_data_verified=True)

    model = None
    if state and not options.overwrite:
        start = replace(start, fixed_split=state.split)
    else:  # a resumed run has its own copy of the warm-start model's schema
        model = warm_start.load_warm_start_model(options)

    if model:
        return replace(
            start,
            warm_start_model=model,
            fixed_schema=_adapt_schema(model.schema, sources, options),
            scan_options=warm_start.inherit_group_option(model, sources[0], options),
        )
    if state and state.columns_are_fixed:
        return replace(start, fixed_schema=_adapt_schema(run.load_schema(), sources, options))
    if state and not options.overwrite:
        _match_partitions(run.load_schema(), sources, options)
    return start


def _adapt_schema(schema: Schema, sources: list[Source], options: TrainOptions) -> Schema:
    _match_partitions(schema, sources, options)
    return warm_start.adapt_schema(schema, sources[0], options)


def _match_partitions(schema: Schema, sources: list[Source], options: TrainOptions) -> None:
    partitions.match_training_partitions([*schema.header, *options.referenced_columns], sources)
