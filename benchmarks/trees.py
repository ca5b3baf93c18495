"""Train the three baseline tree models. Results are cached in trees.json, as they take an hour.

    python benchmarks/trees.py SUITE [TABLE ...]        # computes results absent from trees.json
    python benchmarks/trees.py --one MODEL DIRECTORY    # prints one result

Times include reading the CSV files. The limit applies to CPU time, so that other load on the
machine does not affect which models time out.
"""

import json
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

from tables import TABLES, Table, list_split_directories

RESULTS_PATH = Path(__file__).with_suffix(".json")
MAX_CPU_SECONDS = 1_200  # ten minutes of two cores
TIME_LIMIT_SECONDS = 400


def load_dataset(directory):
    """Return train features, test features, train labels, test labels and categorical columns."""
    import pandas as pd
    from sklearn.feature_extraction.text import CountVectorizer

    table = TABLES.get(directory.name.split("-")[0], Table(False))
    frames = [
        pd.read_csv(directory / f"{part}.csv", engine="pyarrow") for part in ("train", "test")
    ]
    labels = [frame.pop((directory / "label").read_text()) for frame in frames]
    texts = {name: [frame.pop(name).fillna("") for frame in frames] for name in table.text_columns}
    categorical_columns = [*frames[0].select_dtypes(exclude="number"), *table.categorical_columns]
    # Code 0 is a missing or unseen value, since CatBoost rejects NaN categories.
    for name in categorical_columns:
        vocabulary = pd.Index(frames[0][name].dropna().unique())
        for frame in frames:
            frame[name] = vocabulary.get_indexer(frame[name]) + 1
    for name, split_texts in texts.items():
        vectorizer = CountVectorizer(min_df=3, max_features=10_000, dtype="uint8").fit(
            split_texts[0]
        )
        frames = [
            frame.join(pd.DataFrame(vectorizer.transform(documents).toarray()).add_prefix(name))
            for frame, documents in zip(frames, split_texts, strict=True)
        ]
    return *frames, *labels, categorical_columns


def train_lightgbm(features, labels, categorical_columns):
    from lightgbm import LGBMClassifier

    return LGBMClassifier(random_state=0, verbose=-1).fit(
        features, labels, categorical_feature=categorical_columns
    )


def train_lightgbm_early_stopping(features, labels, categorical_columns, extra_callbacks=()):
    from lightgbm import LGBMClassifier, early_stopping
    from sklearn.model_selection import train_test_split

    is_large = len(features) >= 200_000
    features, validation_features, labels, validation_labels = train_test_split(
        features,
        labels,
        test_size=min(len(features) // 10, 100_000),
        random_state=0,
        stratify=labels,
    )
    model = LGBMClassifier(
        n_estimators=1_500,
        learning_rate=0.1 if is_large else 0.05,
        num_leaves=127 if is_large else 63,
        colsample_bytree=0.7,
        subsample=0.8,
        subsample_freq=1,
        min_child_weight=1,
        reg_lambda=1,
        random_state=0,
        verbose=-1,
    )
    callbacks = [early_stopping(30, verbose=False), *extra_callbacks]
    return model.fit(
        features,
        labels,
        eval_set=[(validation_features, validation_labels)],
        categorical_feature=categorical_columns,
        callbacks=callbacks,
    )


def train_lightgbm_time_limited(features, labels, categorical_columns):
    """Train with early stopping, for at most TIME_LIMIT_SECONDS."""
    from lightgbm.callback import EarlyStopException

    deadline = time.perf_counter() + TIME_LIMIT_SECONDS

    def check_deadline(state):
        if time.perf_counter() > deadline:
            raise EarlyStopException(state.iteration, state.evaluation_result_list)

    return train_lightgbm_early_stopping(features, labels, categorical_columns, [check_deadline])


class ProjectedTimeoutCallback:
    """Raise TimeoutError if 1,000 CatBoost iterations are projected to exceed MAX_CPU_SECONDS."""

    def __init__(self):
        self.start_time = None

    def after_iteration(self, info):
        self.start_time = self.start_time or time.process_time()
        elapsed_seconds = time.process_time() - self.start_time
        if (
            elapsed_seconds > 40
            and elapsed_seconds * 1_000 / info.iteration > 1.25 * MAX_CPU_SECONDS
        ):
            raise TimeoutError
        return True


def train_catboost(features, labels, categorical_columns):
    from catboost import CatBoostClassifier

    model = CatBoostClassifier(random_seed=0, verbose=0, allow_writing_files=False)
    return model.fit(
        features, labels, cat_features=categorical_columns, callbacks=[ProjectedTimeoutCallback()]
    )


# Keyed by the names used on the command line and in trees.json.
TRAINERS = {
    "lightgbm": train_lightgbm,
    "lightgbm_stopped": train_lightgbm_early_stopping,
    "lightgbm_cut_short": train_lightgbm_time_limited,
    "catboost": train_catboost,
}
BASELINE_MODELS = ("lightgbm", "lightgbm_stopped", "catboost")


def evaluate_model(model_name, directory):
    from sklearn.metrics import log_loss, roc_auc_score

    if model_name in BASELINE_MODELS:
        resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
    start_time = time.perf_counter()
    features, test_features, labels, test_labels, categorical_columns = load_dataset(directory)
    model = TRAINERS[model_name](features, labels, categorical_columns)
    seconds = time.perf_counter() - start_time
    probabilities = model.predict_proba(test_features)
    return {
        "log_loss": round(log_loss(test_labels, probabilities, labels=model.classes_), 5),
        "auc": round(roc_auc_score(test_labels, probabilities[:, 1]), 5)
        if probabilities.shape[1] == 2
        else None,
        "seconds": round(seconds, 1),
    }


def evaluate_in_subprocess(model_name, directory):
    """Return the test log loss, or None if training exceeds MAX_CPU_SECONDS."""
    command = [sys.executable, __file__, "--one", model_name, directory]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode == -signal.SIGKILL or "TimeoutError" in process.stderr:
        return None
    if process.returncode:
        raise SystemExit(process.stderr)
    return json.loads(process.stdout.splitlines()[-1])["log_loss"]


def load_results():
    """Return the cached log losses, keyed by split directory name and then by model name."""
    return json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}


def main(suite, table_names):
    results = load_results()
    for directory in (
        directory
        for name in table_names or TABLES
        for directory in list_split_directories(suite, name)
    ):
        for model_name in BASELINE_MODELS:
            if model_name not in results.setdefault(directory.name, {}):
                results[directory.name][model_name] = result = evaluate_in_subprocess(
                    model_name, directory
                )
                print(directory.name, model_name, result, flush=True)
                lines = [
                    f" {json.dumps(key)}: {json.dumps(losses)}" for key, losses in results.items()
                ]
                RESULTS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if sys.argv[1] == "--one":
        print(json.dumps(evaluate_model(sys.argv[2], Path(sys.argv[3]))))
    else:
        main(Path(sys.argv[1]), sys.argv[2:])
