"""Run one baseline tool or input pipeline: python benchmarks/peers.py NAME TRAIN [TEST].

A trainer returns its predict function. Scoring TEST is excluded from its time and peak memory.
"""

import json
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from glob import glob

import numpy as np

CORE_COUNT = len(os.sched_getaffinity(0))


def read_column_names(path):
    with open(path) as file:
        return file.readline().strip().split(",")


def scan_float_csv(path):
    import polars as pl

    return pl.scan_csv(path, schema=dict.fromkeys(read_column_names(path), pl.Float32))


def to_feature_matrix(frame):
    return frame.drop("label").to_numpy(order="c", writable=True)


def train_lightgbm_two_round(path):
    import lightgbm

    params = {"two_round": True, "header": True, "label_column": "name:label", "verbose": -1}
    model = lightgbm.train(params | {"objective": "binary"}, lightgbm.Dataset(path, params=params))
    return lambda test_path: model.predict(to_feature_matrix(scan_float_csv(test_path).collect()))


def train_lightgbm_in_memory(path):
    """Train LightGBM on categories encoded by Polars, as its own loader cannot read strings.

    Each column keeps its 1,000 most frequent values: keeping all is slower and less accurate.
    """
    import lightgbm
    import polars as pl

    column_names = read_column_names(path)
    schema = {name: pl.String if name.startswith("k") else pl.Float32 for name in column_names}
    categorical_indices = [index for index, name in enumerate(column_names) if name.startswith("k")]
    frame = pl.read_csv(path, schema=schema)
    sample = frame.sample(min(len(frame), 500_000), seed=0)
    enum_types = {
        column_names[index]: pl.Enum(sample[column_names[index]].value_counts(sort=True)[:1_000, 0])
        for index in categorical_indices
    }

    def encode_categories(rows):
        return rows.cast(enum_types, strict=False).select(pl.all().to_physical().cast(pl.Float32))

    frame = encode_categories(frame)
    data = lightgbm.Dataset(
        to_feature_matrix(frame), frame["label"].to_numpy(), categorical_feature=categorical_indices
    )
    model = lightgbm.train({"objective": "binary", "verbose": -1}, data)
    return lambda test_path: model.predict(
        to_feature_matrix(encode_categories(pl.read_csv(test_path, schema=schema)))
    )


def train_xgboost_iterator(path):
    import xgboost

    class BatchIterator(xgboost.DataIter):
        def reset(self):
            self.batches = None

        def next(self, input_data):
            self.batches = self.batches or iter(
                scan_float_csv(path).collect_batches(chunk_size=50_000)
            )
            frame = next(self.batches, None)
            if frame is not None:
                input_data(data=to_feature_matrix(frame), label=frame["label"].to_numpy())
            return frame is not None

    batches = BatchIterator()
    batches.reset()
    model = xgboost.train({"objective": "binary:logistic"}, xgboost.QuantileDMatrix(batches), 100)
    return lambda test_path: model.inplace_predict(
        to_feature_matrix(scan_float_csv(test_path).collect())
    )


def train_polars_pytorch(path):
    import torch
    from torch import nn

    frame = scan_float_csv(path).collect()
    features = torch.from_numpy(to_feature_matrix(frame))
    labels = torch.tensor(frame["label"].to_numpy())
    del frame
    sample = features[torch.randperm(len(features))[:50_000]]
    mean = sample.mean(0)
    std = sample.std(0)
    features.sub_(mean).div_(std)
    layers = [nn.Linear(features.shape[1], 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(128, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3 * -(-len(features) // 1024))
    for _ in range(3):
        for rows in torch.randperm(len(features)).split(1024):
            logits = model(features.index_select(0, rows))[:, 0]
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits, labels[rows]).backward()
            optimizer.step()
            schedule.step()

    def predict(test_path):
        rows = torch.from_numpy(to_feature_matrix(scan_float_csv(test_path).collect()))
        return model((rows - mean) / std)[:, 0].detach().numpy()

    return predict


def train_ydf(path):
    """Train YDF's default boosted trees for at most 120 seconds, excluding reading the file."""
    import ydf

    ydf.verbose(0)
    learner = ydf.GradientBoostedTreesLearner("label", maximum_training_duration_seconds=120.0)
    model = learner.train(f"csv:{path}")
    if model.label_classes()[1] == "1":
        return lambda test_path: model.predict(f"csv:{test_path}")
    return lambda test_path: -model.predict(f"csv:{test_path}")


def train_vowpal_wabbit(path):
    """Train logistic regression for one epoch, in file order."""
    from vowpalwabbit import Workspace

    directory = tempfile.TemporaryDirectory()
    model_path = f"{directory.name}/model"
    scores_path = f"{directory.name}/scores"
    column_names = ",".join(read_column_names(path)).replace("label", "_label")
    common_arguments = [
        "--quiet",
        "--csv",
        "--csv_header",
        column_names,
        "--loss_function",
        "logistic",
    ]
    common_arguments += ["--logistic_min", "0"]
    Workspace(arg_list=[*common_arguments, "-d", path, "-f", model_path]).finish()

    def predict(test_path):
        with directory:
            Workspace(
                arg_list=[
                    *common_arguments,
                    "-d",
                    test_path,
                    "-t",
                    "-i",
                    model_path,
                    "-p",
                    scores_path,
                ]
            ).finish()
            return np.loadtxt(scores_path)

    return predict


def make_arrow_parser(column_names):
    import pyarrow as pa
    from pyarrow import csv

    read_options = csv.ReadOptions(
        column_names=column_names, use_threads=False, block_size=16 << 20
    )
    convert_options = csv.ConvertOptions(
        column_types=dict.fromkeys(column_names, pa.float32()), null_values=[""]
    )
    return lambda block: csv.read_csv(pa.BufferReader(block), read_options, None, convert_options)


def parse_blocks(path, parse_block):
    """Parse `path` on all cores and discard the result: a lower bound on the read time."""
    with open(path, "rb") as file, ThreadPoolExecutor(CORE_COUNT) as pool:
        file.readline()
        pending = []
        while block := file.read(4 << 20) + file.readline():
            pending.append(pool.submit(parse_block, block))
            if len(pending) > 2 * CORE_COUNT:
                pending.pop(0).result()


def parse_with_arrow(path):
    parse_blocks(path, make_arrow_parser(read_column_names(path)))


def parse_with_polars(path):
    import polars as pl

    schema = dict.fromkeys(read_column_names(path), pl.Float32)
    parse_blocks(path, partial(pl.read_csv, has_header=False, schema=schema, quote_char=None))


def make_tabular_text_input_fn(paths, batch_size):
    import tabular

    table = tabular.scan(paths, "label", input="text")
    return lambda mode: tabular.input_fn(table, mode, batch_size).map(
        lambda features, label: ({"x": features["numeric"]}, label)
    )


def measure_estimator_throughput(directory, pipeline):
    """Return the rows per second of `pipeline` on the CSV files in `directory`, after warmup.

    `line_by_line` and `batched_decode_csv` use TextLineDataset with decode_csv. `batched_arrow`
    parses with Arrow instead: an upper bound for tabular's text input. `own_lines` is tabular's
    text input, with the same DNNClassifier.
    """
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    import tensorflow as tf

    import tabular.compat  # noqa: F401

    paths = sorted(glob(f"{directory}/*.csv"))
    column_names = read_column_names(paths[0])
    is_batched = pipeline != "line_by_line"
    batch_size, warmup_steps, step_count = (1024, 10, 300) if is_batched else (200, 10, 70)

    parse_block = make_arrow_parser(column_names)

    def decode_with_arrow(lines):
        return parse_block(b"\n".join(lines)).to_batches()[0].to_tensor(null_to_nan=True).to_numpy()

    def parse_lines(lines):
        if pipeline == "batched_arrow":
            rows = tf.numpy_function(decode_with_arrow, [lines], tf.float32)
            rows = tf.ensure_shape(rows, [batch_size, len(column_names)])
            return {"x": rows[:, :-1]}, rows[:, -1]
        *values, label = tf.io.decode_csv(lines, [0.0] * len(column_names))
        return {"x": tf.stack(values, 1)} if is_batched else dict(
            zip(column_names, values, strict=False)
        ), label

    def text_line_input_fn():
        files = tf.data.Dataset.from_tensor_slices(paths)
        lines = files.interleave(lambda path: tf.data.TextLineDataset(path).skip(1))
        lines = lines.shuffle(10_000).repeat()
        if is_batched:
            return lines.batch(batch_size).map(parse_lines, tf.data.AUTOTUNE).prefetch(2)
        return lines.map(parse_lines).batch(batch_size)  # the conventional, unoptimized pipeline

    step_end_times = []

    class StepTimerHook(tf.estimator.SessionRunHook):
        def after_run(self, context, values):
            step_end_times.append(time.perf_counter())

    numeric_column = tf.feature_column.numeric_column
    columns = (
        [numeric_column("x", len(column_names) - 1)]
        if is_batched
        else list(map(numeric_column, column_names[:-1]))
    )
    with tempfile.TemporaryDirectory() as directory:
        input_fn = (
            make_tabular_text_input_fn(paths, batch_size)
            if pipeline == "own_lines"
            else text_line_input_fn
        )
        tf.estimator.DNNClassifier([64, 32], columns, directory).train(
            input_fn, [StepTimerHook()], step_count
        )
    return (
        batch_size
        * (step_count - 1 - warmup_steps)
        / (step_end_times[-1] - step_end_times[warmup_steps])
    )


# Keyed by NAME. The parsers train no model and return None.
PEERS = {
    "lightgbm_two_round": train_lightgbm_two_round,
    "lightgbm_in_memory": train_lightgbm_in_memory,
    "xgboost_iterator": train_xgboost_iterator,
    "polars_pytorch": train_polars_pytorch,
    "ydf": train_ydf,
    "vowpal_wabbit": train_vowpal_wabbit,
    "arrow_parse": parse_with_arrow,
    "polars_parse": parse_with_polars,
}
INPUT_PIPELINES = ("line_by_line", "batched_decode_csv", "batched_arrow", "own_lines")


def main(name, train_path, test_path=None):
    if name in INPUT_PIPELINES:
        return {"rows_per_second": measure_estimator_throughput(train_path, name)}
    predict = PEERS[name](train_path)
    if test_path is None:
        return {}
    train_end_time = time.perf_counter()
    peak_rss_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    import polars as pl
    from sklearn.metrics import roc_auc_score

    labels = pl.read_csv(test_path, columns=["label"])["label"]
    auc = roc_auc_score(labels, np.asarray(predict(test_path)))
    return {
        "auc": auc,
        "peak_gb": peak_rss_kib * 1024 / 1e9,
        "scoring": time.perf_counter() - train_end_time,
    }


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])), flush=True)
