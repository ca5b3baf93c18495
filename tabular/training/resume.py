"""Decide whether a `train` command resumes, extends or conflicts with an existing run."""

import math
from collections import Counter
from typing import Any

from tabular.config import TrainOptions
from tabular.data.scan.describe import DatasetProfile
from tabular.errors import InputError, format_names
from tabular.messages import Option, Text, join_messages
from tabular.model.hyperparameters import resolve_early_stopping_evaluations, resolve_max_steps
from tabular.run.directory import Run, RunState
from tabular.schema import Profile, Schema

BUDGET_OPTIONS = {"epochs", "max_steps", "time_limit", "eval_every", "patience"}
# These set how long, where or how strictly to train, not what the model is.
MUTABLE_OPTIONS = BUDGET_OPTIONS | {
    "model_dir",
    "cache_dir",
    "overwrite",
    "force",
    "strict",
    "cluster",
    "cluster_timeout",
}


def load_resume_state(run: Run, options: TrainOptions) -> RunState | None:
    """Return the state to continue from, or None to start a new run.

    A finished run keeps its status, unless `options` extend it with a larger budget.
    """
    if not run.exists:
        return None
    try:
        state = run.load_state()
        _require_same_options(run, state, options)
    except InputError:
        if not options.overwrite:
            raise
        return None
    if not options.overwrite:
        return _apply_budget(run, state, options)
    # An overwriting command resumes only its own interrupted attempt.
    if state.status == "training" and _get_budget(options) == _get_budget(state.options):
        return state
    return None


def is_interrupted_overwrite(run: Run, options: TrainOptions) -> bool:
    """Return whether `run` is an interrupted attempt of this same overwriting command."""
    state = load_resume_state(run, options)
    return bool(state and state.options.overwrite and not state.extension_step)


def describe_data_difference(run: Run, state: RunState, dataset: DatasetProfile) -> Text | None:
    """Return how the data of `run` differs from `dataset`, or None if it is the same."""
    stored_profile = run.load_profile()
    stored_schema = run.load_schema()
    if names := _find_changed_columns(stored_schema, dataset.schema):
        return f"another schema: the columns {format_names(names)} differ"
    row_count = dataset.profile.rows
    if row_count != stored_profile.rows:
        return f"different training data ({stored_profile.rows:,} rows, not {row_count:,})"

    # A run migrated from format 1 has no digests. The first digest is of the training rows.
    has_digests = bool(state.digests)
    # Counters ignore a count of 0, which a class kept from a warm-start model has.
    if (
        Counter(stored_profile.labels) != Counter(dataset.profile.labels)
        or _get_ranges(stored_profile, dataset.schema)
        != _get_ranges(dataset.profile, dataset.schema)
        or stored_schema.columns != dataset.schema.columns
        or (has_digests and state.digests[0] != dataset.digests[0])
    ):
        return "different training data (other values)"
    had_eval_data = not state.split.fraction
    has_eval_data = dataset.evaluation is not None
    if had_eval_data != has_eval_data or (has_digests and state.digests != dataset.digests):
        return t"different {Option('eval_data')}"
    return None


def make_mismatch_error(run: Run, difference: Text) -> InputError:
    return InputError(
        t"{run.path} holds a run with {difference}.",
        t"Pass another {Option('model_dir')}, or {Option('overwrite', True)}.",
        model_dir=str(run.path),
    )


def _find_changed_columns(stored_schema: Schema, schema: Schema) -> list[str]:
    """Return the names of the columns that were added, removed or changed in kind."""
    stored_kinds = {column.name: column.kind for column in stored_schema.columns}
    kinds = {column.name: column.kind for column in schema.columns}
    return [name for name in stored_kinds | kinds if stored_kinds.get(name) != kinds.get(name)]


def _get_ranges(profile: Profile, schema: Schema) -> list[tuple[Any, Any]]:
    """Return the minimum and maximum in `profile` of each feature of `schema`."""
    columns = (profile.columns[feature.name] for feature in schema.features)
    return [(column.minimum, column.maximum) for column in columns]


def _require_same_options(run: Run, state: RunState, options: TrainOptions) -> None:
    """Raise InputError unless each option has the value that the run was given, or resolved."""
    given_options = state.options.model_dump(mode="json")
    resolved_options = state.resolved_options.model_dump(mode="json")
    differences = []
    for name, value in options.model_dump(mode="json", exclude=MUTABLE_OPTIONS).items():
        if value in (given_options[name], resolved_options[name]):
            continue
        is_unordered = isinstance(value, list) and name != "hidden_units"
        if is_unordered and set(value) == set(given_options[name]):
            continue
        stored_text = _format_value(resolved_options[name])
        new_text = "the default" if value is None else _format_value(value)
        differences.append(t"{Option(name)} {stored_text}, not {new_text}")
    if differences:
        raise make_mismatch_error(run, join_messages("; ", differences))


def _format_value(value: Any) -> str:
    if value in (None, []):
        return "none"
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _get_budget(options: TrainOptions) -> dict[str, Any]:
    return options.model_dump(mode="json", include=BUDGET_OPTIONS)


def _apply_budget(run: Run, state: RunState, options: TrainOptions) -> RunState:
    """Return `state` with the budget of `options`; unchanged if it is finished and not extended."""
    hyperparameters = state.hyperparameters
    max_steps = (
        resolve_max_steps(options, hyperparameters.train_row_count, hyperparameters.batch_size)
        or hyperparameters.max_steps
    )
    if run.has_reached_time_limit():
        is_extended = (options.time_limit or math.inf) > (state.options.time_limit or 0)
    else:
        is_extended = (max_steps or 0) > (hyperparameters.max_steps or run.get_last_step())
    if state.status != "training":
        if not is_extended:
            return state
        _require_complete_history(run, state)

    changes = options.model_dump(include={"eval_every", "patience"}, exclude_none=True)
    changes["max_steps"] = max_steps
    changes["patience"] = resolve_early_stopping_evaluations(
        changes.get("patience", hyperparameters.patience), max_steps, options
    )
    return state.model_copy(
        update={
            "status": "training",
            "hyperparameters": hyperparameters.model_copy(update=changes),
            "options": state.options.model_copy(update={"time_limit": options.time_limit}),
            "extension_step": run.get_last_step() if is_extended else state.extension_step,
        }
    )


def _require_complete_history(run: Run, state: RunState) -> None:
    summary = state.result.training
    if summary and run.get_last_step() < summary["steps"]:
        raise InputError(
            f"{run.path / 'history.jsonl'} is truncated, so the run cannot be extended.",
            t"Restore it, or train into another {Option('model_dir')} with "
            t"{Option('warm_start', str(run.path))}.",
        )
