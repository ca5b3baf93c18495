"""Write the files that a run needs before training starts or resumes."""

import tomli_w

from tabular.config import TrainOptions
from tabular.data.files import reader
from tabular.data.scan.seen_rows import SeenRows
from tabular.data.store.text_files import TextFiles
from tabular.data.store.training_data import TrainingData
from tabular.errors import InputError
from tabular.messages import Option
from tabular.model.hyperparameters import Hyperparameters, resolve_hyperparameters
from tabular.model.scaling import fit_scaling
from tabular.results import TrainResult
from tabular.run.directory import RUN_FILE_PATTERNS, Run, RunState
from tabular.run.predictor import Predictor
from tabular.scores import ValidationDetails
from tabular.training.row_recording import record_rows
from tabular.training.scanning import ScanResult
from tabular.training.starting_point import StartingPoint
from tabular.training.warm_start import store_warm_start_model
from tabular.util import disk
from tabular.util.progress import logger

# These apply to one invocation, so config.toml leaves them to the command line.
INVOCATION_OPTIONS = {"model_dir", "overwrite", "cluster", "cluster_timeout"}


def initialize_run(
    run: Run,
    start: StartingPoint,
    scan: ScanResult,
    data: TrainingData,
    check_result: TrainResult,
    options: TrainOptions,
) -> None:
    """Create `run`, or update it if it is resumed. run.json, which marks a run, is written last."""
    dataset = scan.dataset
    state = start.resume_state
    if state is None:
        state = _create_run(run, data, options, start.warm_start_model)
        inherited = data.warm_start_overlap.seen_rows if data.warm_start_overlap else SeenRows()
        run.save_arrays("seen.npz", record_rows(dataset, data, inherited).to_arrays())
    _save_config(run, state, scan)
    # Saving replaces the copy that `run` has cached, so a resumed run holds only one profile.
    run.save_json("profile.json", data.profile)
    # A resumed run keeps its schema, which is saved again in case it was migrated.
    run.save_json("schema.json", run.load_schema() if run.exists else data.schema)
    changes = {
        "file_fingerprints": start.file_fingerprints,
        "digests": dataset.digests,
        "result": check_result,
        "details": ValidationDetails(),
    }
    run.save_json("run.json", state.model_copy(update=changes))


def _create_run(
    run: Run, data: TrainingData, options: TrainOptions, warm_start_model: Predictor | None
) -> RunState:
    """Remove any old files of `run`, save the feature scaling, and return the initial state."""
    is_binary = len(data.classes) == 2
    if options.tune_threshold and not is_binary:
        raise InputError(
            t"{Option('tune_threshold')} needs a label with two classes.",
            class_count=len(data.classes),
        )
    if warm_start_model:
        ensemble = warm_start_model.ensemble
        hyperparameters = resolve_hyperparameters(data, options, ensemble.hyperparameters)
        if data.is_class_absent.any():  # the hidden layers must keep recognizing those classes
            hyperparameters = hyperparameters.model_copy(update={"freeze": True})
        scaling = ensemble.scaling
    else:
        hyperparameters = resolve_hyperparameters(data, options, None)
        scaling = fit_scaling(data, hyperparameters)
    run.remove_files(*RUN_FILE_PATTERNS)
    run.save_arrays("scaling.npz", scaling._asdict())
    if warm_start_model and is_binary and not options.tune_threshold:
        hyperparameters = _inherit_threshold_metric(hyperparameters, warm_start_model)
    return RunState(
        options=options,
        input_source="text" if isinstance(data.store, TextFiles) else "cache",
        hyperparameters=hyperparameters,
        split=data.split,
        file_fingerprints=None,
        digests=[],
        columns_are_fixed=warm_start_model is not None,
        warm_start=warm_start_model and store_warm_start_model(run, warm_start_model, data),
        result=TrainResult(),
    )


def _inherit_threshold_metric(
    hyperparameters: Hyperparameters, warm_start_model: Predictor
) -> Hyperparameters:
    metric = warm_start_model.state.hyperparameters.tune_threshold
    if metric:
        logger.info(
            f"The threshold is tuned for {metric} again, as in {warm_start_model.run.path}."
        )
    return hyperparameters.model_copy(update={"tune_threshold": metric})


def _save_config(run: Run, state: RunState, scan: ScanResult) -> None:
    """Write config.toml, which reproduces the run."""
    config = state.resolved_options.model_dump(
        mode="json", exclude=INVOCATION_OPTIONS, exclude_none=True
    )
    evaluation = scan.dataset.evaluation
    sources_by_key = {"data": scan.sources, "eval_data": evaluation.sources if evaluation else []}
    for key, sources in sources_by_key.items():
        if files := reader.get_source_files(sources):
            config[key] = [file.absolute_path for file in files]
    disk.write_text(run.path / "config.toml", tomli_w.dumps(config))
