"""Start training from another run's columns, scaling and weights. The label may differ."""

from contextlib import suppress

from tabular.config import DecisionOptions, TrainOptions
from tabular.data.files.source import Source
from tabular.data.scan.describe import DatasetProfile
from tabular.data.store.training_data import TrainingData
from tabular.errors import InputError, TabularError, quote_text
from tabular.messages import Option
from tabular.metrics.accumulator import select_positive_class_index
from tabular.model.embedding import Weights
from tabular.model.ensemble import Ensemble
from tabular.model.hyperparameters import ARCHITECTURE_FIELDS
from tabular.model.packing import pack_ensemble
from tabular.run.directory import WARM_START_STEP, Run
from tabular.run.predictor import Predictor
from tabular.run.state import WarmStartState
from tabular.run.stored_model import StoredModel
from tabular.schema import Column, Schema
from tabular.training import warm_start_classes
from tabular.training.warm_start_validation import exclude_seen_rows

COLUMN_OPTION_NAMES = ("drop", "categorical", "numeric", "text")


def load_warm_start_model(options: TrainOptions) -> Predictor | None:
    """Load the run at `options.warm_start`, if any, and check that `options` are compatible.

    Training continues a single DNNClassifier, so the ensemble is packed into one wide member.
    """
    if options.warm_start is None:
        return None
    if options.warm_start.resolve() == options.model_dir.resolve():
        raise InputError(t"{Option('warm_start')} must be another run than {Option('model_dir')}.")
    model = Predictor(Run(options.warm_start))
    model.raise_if_failed(options.force)
    member_units = model.ensemble.hyperparameters.hidden_units
    network = pack_ensemble(model.ensemble)
    model.ensemble = Ensemble([network], [1.0])
    model.state = model.state.model_copy(update={"hyperparameters": network.hyperparameters})

    if options.hidden_units not in (None, member_units, network.hyperparameters.hidden_units):
        sizes = ",".join(map(str, member_units))
        raise InputError(t"{Option('hidden_units')} must stay {sizes}, as in {model.run.path}.")
    for name in COLUMN_OPTION_NAMES:
        if not set(getattr(options, name)) <= set(getattr(model.state.options, name)):
            raise InputError(
                t"{Option(name)} cannot change the columns of the {Option('warm_start')} model."
            )
    return model


def reload_compatible_weights(run: Run) -> Weights:
    """Return the weights of the model that `run` names; none if that was removed or replaced."""
    state = run.load_state()
    schema = run.load_schema()
    with suppress(TabularError):
        model = load_warm_start_model(state.options.model_copy(update={"model_dir": run.path}))
        if model and model.schema.columns == schema.columns:
            architecture = model.ensemble.hyperparameters.model_dump(include=ARCHITECTURE_FIELDS)
            if architecture == state.hyperparameters.model_dump(include=ARCHITECTURE_FIELDS):
                return warm_start_classes.adapt_weights(model, schema)
    return {}


def inherit_group_option(
    warm_start_model: Predictor, source: Source, options: TrainOptions
) -> TrainOptions:
    """Return `options` with the warm-start model's group column, if they leave the split open.

    That column is not a feature, so the automatic split could not detect it again.
    """
    split_plan = warm_start_model.state.split
    is_automatic = options.split == "auto" and not (options.group or options.time)
    if (
        is_automatic
        and split_plan.strategy == "group"
        and source.header.find_column_index(split_plan.column or "") is not None
    ):
        return options.model_copy(update={"group": split_plan.column})
    return options


def adapt_schema(stored_schema: Schema, source: Source, options: TrainOptions) -> Schema:
    """Return the schema to decode `source` with: the stored features, and the new label."""
    header = source.header
    label = header.resolve_column_name(options.label, Option("label"))
    weight = None
    if options.weight:
        weight = header.resolve_column_name(options.weight, Option("weight"))
    feature_indices = {
        header.require_column_index(column.name) for column in stored_schema.features
    }
    for option, name in ((Option("label"), label), (Option("weight"), weight)):
        if name and header.require_column_index(name) in feature_indices:
            raise InputError(
                t"The {option} column {quote_text(name)} is an input of the "
                t"{Option('warm_start')} model."
            )
    return stored_schema.model_copy(
        update={
            "label": Column(name=label, kind="categorical"),
            "weight": weight,
            "na": tuple(dict.fromkeys(stored_schema.na + options.na)),
            "not_na": options.not_na or stored_schema.not_na,
            "header": tuple(header.names),
        }
    )


def adapt_data_to_model(
    data: TrainingData, dataset: DatasetProfile, model: Predictor
) -> TrainingData:
    """Return `data` with the classes of `model`, and a validation set that it has not seen."""
    has_same_label = warm_start_classes.has_same_label(model, data.schema)
    classes = warm_start_classes.merge_classes(model, data.schema)
    data = warm_start_classes.extend_classes(data, dataset, classes)
    return exclude_seen_rows(data, dataset, model.load_seen_rows(), has_same_label)


def adapt_data_to_run(data: TrainingData, dataset: DatasetProfile, run: Run) -> TrainingData:
    """Repeat `adapt_data_to_model` from what `run` has stored, if it was warm-started."""
    state = run.load_state().warm_start
    if state is None:
        return data
    data = warm_start_classes.extend_classes(data, dataset, run.load_schema().classes)
    seen_rows = run.load_recorded_rows().inherited
    return exclude_seen_rows(data, dataset, seen_rows, state.has_same_label)


def store_warm_start_model(run: Run, model: Predictor, data: TrainingData) -> WarmStartState:
    """Copy `model` into `run`, which then does not depend on the run that it started from."""
    classes = data.classes
    has_same_label = warm_start_classes.has_same_label(model, data.schema)
    class_indices = model.encoder.encode_class_names(classes)
    positive_index = select_positive_class_index(data.profile.labels, data.schema.positive)
    threshold = None
    ranks = None
    if has_same_label and positive_index is not None:  # both models are binary
        positive_class = model.schema.classes[class_indices[positive_index]]
        model = model.apply_decision_options(DecisionOptions(positive=positive_class))
        threshold = model.threshold
        ranks = model.validation_ranks
    weights = warm_start_classes.adapt_weights(model, data.schema)
    run.save_model(WARM_START_STEP, StoredModel([weights], [1.0], ranks))
    return WarmStartState(
        has_same_label=has_same_label,
        added_classes=[
            name for name, index in zip(classes, class_indices, strict=True) if index < 0
        ],
        threshold=threshold,
    )
