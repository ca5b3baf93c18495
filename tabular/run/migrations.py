"""Convert the files of a run in a released format (1 or 5) to the current one, as they are read.

A resumed run rewrites its files one at a time, so each step also accepts converted input.
"""

from typing import Any

import numpy as np

from tabular.data.scan.describe import is_flag
from tabular.data.scan.name_hints import has_key_suffix
from tabular.data.scan.seen_rows import UNRECORDED_ROWS, SeenRows
from tabular.model.embedding import Embedding
from tabular.model.packing import unpack_weights
from tabular.run.recorded_rows import RecordedRows
from tabular.run.stored_model import RANK_ARRAY_KEYS, StoredModel, read_validation_ranks
from tabular.schema import DATE_PARTS, ColumnProfile

type JsonFiles = dict[str, Any]  # the parsed content of each of MIGRATED_FILE_NAMES

FORMAT_VERSION = 6
READABLE_VERSIONS = (1, 5, FORMAT_VERSION)
MIGRATED_FILE_NAMES = ("run.json", "schema.json", "profile.json")
MAX_INTEGER_LABEL_LENGTH = 17

# Keys of format 5, and their names in format 6.
STATE_KEYS = {
    "recipe": "hyperparameters",
    "stamps": "file_fingerprints",
    "extended_at": "extension_step",
}
HYPERPARAMETER_KEYS = {
    "embedded": "embedded_indices",
    "coded": "integer_code_buckets",
    "number_width": "numeric_width",
    "bins": "bin_count",
    "waves": "frequency_count",
    "muon_share": "muon_rate_multiplier",
    "embedding_share": "embedding_rate_multiplier",
    "value_spread": "value_init_stddev",
    "smoothing": "label_smoothing",
    "averaged_share": "averaging_fraction",
    "first_gap": "initial_eval_interval",
    "least_gain": "min_relative_improvement",
    "refits": "refit_count",
    "train_rows": "train_row_count",
}
SPLIT_KEYS = {"way": "strategy", "keeps_copies": "groups_duplicates", "alike_rows": "design_effect"}
COLUMN_KEYS = {
    "thousands": "has_thousands_separator",
    "words": "max_words",
    "buckets": "bucket_count",
    "digits": "zero_pad_width",
}
SCALING_KEYS = {
    "ramp_starts": "bin_starts",
    "ramp_slopes": "bin_slopes",
    "ramp_means": "bin_means",
    "minus": "time_reference_indices",
}


def rename_keys[T](fields: dict[str, T], new_names: dict[str, str]) -> dict[str, T]:
    return {new_names.get(name, name): value for name, value in fields.items()}


def _infer_label_type(classes: list[str]) -> str:
    if classes == ["False", "True"]:
        return "bool"
    are_integers = all(
        name.removeprefix("-").isdecimal()
        and len(name) <= MAX_INTEGER_LABEL_LENGTH
        and str(int(name)) == name
        for name in classes
    )
    return "int" if are_integers else "text"


def _migrate_columns_from_1(files: JsonFiles) -> None:
    schema = files["schema.json"]
    profiles = files["profile.json"]["columns"]
    schema["label_type"] = _infer_label_type(schema["label"]["values"])
    for column in schema["columns"]:
        if is_flag(ColumnProfile(**profiles[column["name"]])):
            column["unit"] = "flag"
    for column in (*schema["columns"], *profiles.values()):
        if column["kind"] == "text":  # format 1 models do not read free text
            column["kind"] = "ignored"
    for profile in (*profiles.values(), *files["run.json"]["result"]["columns"].values()):
        if fractions := profile.pop("decile_shares", None):
            edges, first_indices = np.unique(profile["deciles"], return_index=True)
            profile["edges"] = edges.tolist()
            profile["shares"] = [fractions[index] for index in (*first_indices, -1)]


def _migrate_result_from_1(state: dict[str, Any]) -> None:
    result = state["result"]
    result["importance"] = state["details"].pop("importance", {})
    if training := result["training"]:
        if state["status"] == "failed":
            training["stop_reason"] = "a check failed"
        elif training["stopped_early"]:
            training["stop_reason"] = "the held-out loss stopped falling"
        else:
            training["stop_reason"] = "all the steps were taken"
    if result.get("curves"):
        for class_curves in result["curves"]["by_class"].values():
            class_curves["thresholds"] = []  # format 1 does not store the scores


def _migrate_1_to_5(files: JsonFiles) -> None:
    state = files["run.json"]
    _migrate_columns_from_1(files)
    _migrate_result_from_1(state)
    # Column inference and row digests have changed, so neither can be repeated and compared.
    state["columns_are_fixed"] = True
    state["digests"] = []
    settings = state["recipe"]
    validation_fraction = state["resolved"]["eval_fraction"] or 0
    state["split"] = {"way": "position", "fraction": validation_fraction, "seed": settings["seed"]}
    slot_counts = {"numeric": 1, "date": len(DATE_PARTS)}
    slot_count = sum(
        slot_counts.get(column["kind"], 0) for column in files["schema.json"]["columns"]
    )
    settings["embedded"] = list(range(slot_count)) if settings["number_width"] else []
    settings["first_gap"] = settings["eval_every"]
    if state["options"]["optimizer"] == "adam":  # it was the default, so resuming need not name it
        state["options"]["optimizer"] = None


def _migrate_5_to_6(files: JsonFiles) -> None:
    state = files["run.json"] = rename_keys(files["run.json"], STATE_KEYS)
    resolved = state.pop("resolved")
    state["input_source"] = resolved["input"]
    state["options"]["time_limit"] = resolved.get("time_limit")
    state["hyperparameters"] = rename_keys(state["hyperparameters"], HYPERPARAMETER_KEYS)
    state["hyperparameters"]["tune_threshold"] = resolved.get("tune_threshold")
    state["split"] = rename_keys(state["split"], SPLIT_KEYS)
    schema = files["schema.json"]
    schema["columns"] = [rename_keys(column, COLUMN_KEYS) for column in schema["columns"]]
    schema["label"] = rename_keys(schema["label"], COLUMN_KEYS)
    reasons = {column["name"]: column.get("reason") for column in schema["columns"]}
    state["split"]["keeps_column"] = reasons.get(state["split"].get("column")) is None
    if any(
        reason == "identifier" and name.lower().startswith("id") and not has_key_suffix(name)
        for name, reason in reasons.items()
    ):  # format 5 also took "id" as a prefix, so its inference and digests cannot be repeated
        state["columns_are_fixed"] = True
        state["digests"] = []


def migrate_files(files: JsonFiles) -> JsonFiles:
    """Convert `files` from format 1 or 5 in place, and return them."""
    if files["run.json"]["format_version"] == 1:
        _migrate_1_to_5(files)
    _migrate_5_to_6(files)
    files["run.json"]["format_version"] = FORMAT_VERSION
    return files


def migrate_recorded_rows(arrays: dict[str, np.ndarray], is_warm_start: bool) -> RecordedRows:
    """Convert seen.npz of format 5: the hashes ("keys") of a fraction ("share") of the rows.

    It holds the rows of the final model, without those of a warm-start model.
    """
    if not len(arrays["keys"]):  # rows repeated by chance
        return RecordedRows(training=SeenRows(chance_rate=1.0))
    hashes, counts = np.unique(arrays["keys"], return_counts=True)
    weights = np.full(len(hashes), 1 / arrays["share"], np.float32)
    chance_rate = float(np.average(counts > 1, weights=counts))
    inherited = UNRECORDED_ROWS if is_warm_start else SeenRows()
    return RecordedRows(inherited, SeenRows(hashes, weights, chance_rate=chance_rate), SeenRows())


def migrate_model(arrays: dict[str, np.ndarray], embedding: Embedding) -> StoredModel:
    """Convert a model file of format 1 or 5, which holds one network: a packed ensemble, or not.

    `embedding` is built from the run's hyperparameters, which describe one member.
    """
    weights = {key: array for key, array in arrays.items() if key not in RANK_ARRAY_KEYS}
    member_weights = unpack_weights(weights, embedding)
    return StoredModel(member_weights, [1.0] * len(member_weights), read_validation_ranks(arrays))
