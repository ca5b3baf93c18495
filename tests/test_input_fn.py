"""The text and cache sources yield the same rows, once per epoch, without header or label leaks."""

import gzip
import itertools
import os
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import make_frame, write_file

import tabular
from tabular.data.files import table_source
from tabular.data.scan import scan
from tabular.data.store import cache, text_files
from tabular.data.store.text_files import TextFiles
from tabular.data.values.stream import map_blocks_with_progress
from tabular.data.write import shards

ROW_COUNT = 900
FRAME = make_frame(ROW_COUNT).assign(x=np.arange(ROW_COUNT) + 0.5)  # x is a unique row ID
SOURCES = ["text", "cache"]


def read_rows(table, mode, limit=None, **options):
    """Return up to `limit` rows from input_fn, with columns x, noise, colour code and label."""
    batches = tabular.input_fn(table, mode, 50, **options).as_numpy_iterator()
    arrays = [
        np.column_stack([features["numeric"], features["codes"], label])
        for features, label in itertools.islice(batches, limit and -(-limit // 50))
    ]
    return np.concatenate(arrays)[:limit]


def write_parts(tmp_path, frame, *boundaries):
    parts = itertools.pairwise([0, *boundaries, len(frame)])
    return [write_file(tmp_path / f"part{start}.csv", frame[start:end]) for start, end in parts]


@pytest.mark.parametrize("source", SOURCES)
def test_eval_and_predict_modes_read_all_rows_in_order(source, tmp_path):
    table = tabular.scan(write_parts(tmp_path, FRAME, 100, 101), "label", input=source)
    rows = read_rows(table, "eval")
    assert rows[:, 0].tolist() == FRAME.x.tolist()
    assert [table.classes[int(index)] for index in rows[:, -1]] == FRAME.label.tolist()
    predict_batches = list(tabular.input_fn(table, "infer", 64).as_numpy_iterator())
    row_ids = np.concatenate([features["numeric"][:, 0] for features in predict_batches])
    assert row_ids.tolist() == FRAME.x.tolist()


@pytest.mark.parametrize("source", SOURCES)
def test_features_are_independent_of_label(source):
    def read_features(frame):
        batch, _ = next(iter(tabular.input_fn(tabular.scan(frame, "label", input=source), "eval")))
        return {name: values.numpy().tolist() for name, values in batch.items()}

    assert read_features(FRAME) == read_features(FRAME.assign(label=FRAME.label[::-1].to_numpy()))


IRREGULAR_FRAME = FRAME.assign(
    colour=FRAME.colour.replace("red", 'dark\n"red"'),
    when=pd.date_range("2024-01-01", periods=ROW_COUNT, freq="7h").strftime("%d/%m/%Y %H:%M"),
    label=FRAME.label.mask(FRAME.index % 50 == 7),
)


@pytest.mark.parametrize(
    ("name", "content", "is_read_directly"),
    [
        ("a.csv", "Title\n" + FRAME.to_csv(index=False, lineterminator="\r\n") + "\r\n", True),
        ("a.csv.gz", gzip.compress(FRAME.to_csv(index=False, sep=";", decimal=",").encode()), True),
        ("a.csv", FRAME.to_csv(index=False, lineterminator="\r"), False),
        ("a.csv", FRAME.to_csv(index=False, lineterminator="\n\n"), False),
        ("a.csv", IRREGULAR_FRAME.to_csv(index=False, sep=";", decimal=","), False),
    ],
    ids=["title line", "gzip", "cr", "blank lines", "irregular"],
)
def test_text_and_cache_sources_yield_same_rows_and_split(
    name, content, is_read_directly, tmp_path
):
    path = write_file(tmp_path / name, content)
    text, cached = (
        tabular.scan(path, "label", input=source, eval_fraction=0.2) for source in SOURCES
    )
    assert (text.store.sources[0].file.absolute_path == str(path)) == is_read_directly
    validation_rows = read_rows(text, "eval")
    assert np.array_equal(validation_rows, read_rows(cached, "eval"))
    assert len(validation_rows) == pytest.approx(0.2 * text.rows, abs=3)
    training_rows = [
        read_rows(table, "train", text.rows - len(validation_rows)) for table in (text, cached)
    ]
    assert np.array_equal(*(rows[rows[:, 0].argsort()] for rows in training_rows))
    assert len({*training_rows[0][:, 0], *validation_rows[:, 0]}) == text.rows


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("boundaries", [(), (300, 600), (10, 20, 30), ("by label",)])
def test_worker_shards_are_disjoint_and_complete(source, boundaries, tmp_path):
    frame = FRAME
    if boundaries == ("by label",):
        frame = FRAME.sort_values("label")
        boundaries = [(FRAME.label == "no").sum()]
    table = tabular.scan(write_parts(tmp_path, frame, *boundaries), "label", input=source)
    epochs = []
    for worker in range(3):
        rows = read_rows(table, "train", 500, worker=worker, workers=3)
        if source == "cache":  # rows are reassigned to workers every epoch
            windows = table.store.iter_window_indices(np.random.default_rng([0, 0]), worker, 3)
            rows = rows[: len(next(windows))]
        epochs.append(set(rows[:, 0]))
        assert 0.3 < rows[:, -1].mean() < 0.7
        assert len(epochs[-1]) == pytest.approx(ROW_COUNT / 3, rel=0.05)
    assert sorted(x for epoch in epochs for x in epoch) == FRAME.x.tolist()


@pytest.mark.parametrize("source", SOURCES)
def test_train_mode_repeats_reshuffles_and_resumes(source):
    table = tabular.scan(FRAME, "label", input=source)
    first_epoch, second_epoch, third_epoch = read_rows(table, "train", 3 * ROW_COUNT, seed=3)[
        :, 0
    ].reshape(3, -1)
    assert sorted(first_epoch) == sorted(second_epoch) == FRAME.x.tolist()
    assert (first_epoch != second_epoch).mean() > 0.9
    assert np.array_equal(
        read_rows(table, "train", 500, seed=3, skip_batches=37)[:, 0], third_epoch[50:550]
    )
    assert (read_rows(table, "train", ROW_COUNT, seed=4)[:, 0] != first_epoch).mean() > 0.9


def test_cache_shuffles_sorted_data_larger_than_window(monkeypatch):
    monkeypatch.setattr(cache, "WINDOW_BYTES", 50_000)
    frame = make_frame(40_000).assign(x=np.arange(40_000) + 0.5).sort_values("label")
    table = tabular.scan(frame, "label", shuffle_buffer=100)
    assert table.store.rows_per_window < 2_500
    rows = read_rows(table, "train", 40_000)
    assert len(set(rows[:, 0])) == 40_000
    assert np.abs(rows[:, -1].reshape(-1, 500).mean(1) - rows[:, -1].mean()).max() < 0.1


@pytest.mark.parametrize("starts_with_sentinel", [False, True])
def test_wide_cache_uses_bfloat16_only_if_precision_suffices(starts_with_sentinel, monkeypatch):
    monkeypatch.setattr(cache, "BFLOAT16_THRESHOLD_BYTES", 0)
    monkeypatch.setattr(table_source, "CHUNK_CELLS", 1)
    values = np.random.default_rng(0).normal(50, 1, (ROW_COUNT, 300)).astype(np.float32)
    values[100, :3] = np.nan, np.inf, -np.inf
    if starts_with_sentinel:
        values[:64, 7] = -999
    table = tabular.scan(pd.DataFrame(values).assign(label=FRAME.label), "label", input="cache")
    size_bytes = (table.store.directory / "numbers.bin").stat().st_size
    assert size_bytes == values.nbytes // (1 if starts_with_sentinel else 2)
    assert np.allclose(read_rows(table, "eval")[:, :300], values, 0, 0.02, equal_nan=True)


def test_auto_input_selects_text_only_if_shuffle_buffer_fits_all_rows():
    assert isinstance(tabular.scan(FRAME, "label", shuffle_buffer=ROW_COUNT).store, TextFiles)
    assert isinstance(tabular.scan(FRAME, "label", shuffle_buffer=ROW_COUNT - 1).store, cache.Cache)


def test_persistent_cache_is_reused_until_data_or_cache_changes(tmp_path, monkeypatch):
    pass_count = 0
    run_scan_pass = scan.run_scan_pass

    def count_scan_pass(*args):
        nonlocal pass_count
        pass_count += 1
        return run_scan_pass(*args)

    monkeypatch.setattr(scan, "run_scan_pass", count_scan_pass)
    path = write_file(tmp_path / "a.csv", FRAME)

    def read_first_x():
        table = tabular.scan(path, "label", input="cache", cache_dir="kept")
        return next(table.iter_batches()).numeric[0, 0]

    assert read_first_x() == 0.5
    assert read_first_x() == 0.5
    assert pass_count == 1
    original_stat = path.stat()
    write_file(path, path.read_text().replace("\n0.5,", "\n0.7,", 1))
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert read_first_x() == np.float32(0.7)
    assert pass_count == 2
    os.truncate(next(tmp_path.glob("kept/*/numbers.bin")), 100)
    assert read_first_x() == np.float32(0.7)
    assert pass_count == 3


def test_shard_writes_all_rows_shuffled_with_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 5_000)
    frame = IRREGULAR_FRAME.dropna().sort_values("label")
    path = write_file(tmp_path / "a.csv", frame.to_csv(index=False, sep=";", decimal=","))
    assert tabular.shard(path, "out", shards=3).rows == len(frame)
    parts = [pd.read_csv(part) for part in (tmp_path / "out").iterdir()]
    assert len(parts) == 3
    assert all(0.3 < (part.label[:80] == "yes").mean() < 0.7 for part in parts)
    combined = pd.concat(parts).sort_values("x")
    assert combined.to_numpy().tolist() == frame.sort_values("x").to_numpy().tolist()
    with pytest.raises(tabular.InputError, match="not an empty directory"):
        tabular.shard(path, "out")


@pytest.mark.parametrize("source", SOURCES)
def test_consecutive_train_calls_resume_at_next_batch(source):
    from tabular.estimator import suppress_tensorflow_logs, tf

    table = tabular.scan(FRAME, "label", input=source)
    seen_row_ids = []

    def model_fn(features, labels, mode):
        record_op = tf.numpy_function(
            lambda x: seen_row_ids.extend(x[:, 0]), [features["numeric"]], []
        )
        with tf.control_dependencies([record_op]):
            step = tf.compat.v1.train.get_global_step().assign_add(1)
        return tf.estimator.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=step)

    with suppress_tensorflow_logs():
        estimator = tf.estimator.Estimator(model_fn, "estimator")
        for _ in range(3):
            estimator.train(lambda mode: tabular.input_fn(table, mode, 100), steps=3)
    assert sorted(seen_row_ids) == FRAME.x.tolist()


def test_feature_column_scaling_is_fitted_on_training_rows_only():
    table = tabular.scan(FRAME, "label", eval_fraction=0.4)
    center = tabular.feature_columns(table)[0].embedding.scaling.center[0]
    training_values = read_rows(table, "train", table.train_row_count)[:, 0]
    assert (
        center
        == np.sort(training_values)[len(training_values) // 2]
        != np.sort(FRAME.x)[ROW_COUNT // 2]
    )


def test_shuffle_buffer_and_block_sizes_are_limited_by_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_SHUFFLE_BUFFER_BYTES", 100_000)
    monkeypatch.setattr(text_files, "MAX_TEXT_INPUT_BYTES", 100_000)
    path = write_file(tmp_path / "a.csv", FRAME.assign(note="x" * 5_000))
    assert isinstance(tabular.scan(path, "label").store, cache.Cache)
    store = tabular.scan(path, "label", input="text").store
    assert store.shuffle_buffer == 20
    assert store.lines_per_block * 5_000 < 1.1 * text_files.BLOCK_BYTES
    plan = replace(store.decoder.plan, outputs_per_row=5_000)
    row_counts = map_blocks_with_progress(
        "", store.sources, plan, lambda block: len(block.kept_indices)
    )
    assert max(row_counts) <= 300


def test_shard_preserves_digits_of_decimal_comma_values(tmp_path):
    tabular.shard(write_file(tmp_path / "a.csv", "v;y\n1,5;1,1\n1.002,5;1,10\n"), "out")
    lines = (tmp_path / "out/part-00000.csv").read_text().split()
    assert sorted(lines) == ["1.5,1.1", "1002.5,1.10", "v,y"]


def test_validation_sample_is_padded_with_zero_weight_rows():
    from tabular.estimator.input_fn import validation_sample_input_fn

    table = tabular.scan(FRAME, "label", eval_fraction=0.1)
    batches = validation_sample_input_fn(table, 7)
    rows = table.validation_sample.numeric[:, 0]
    weighted_batches = [
        (features["numeric"][:, 0], features["weight"])
        for features, _ in batches.as_numpy_iterator()
    ]
    assert batches.element_spec[1].shape == [7]
    assert len(weighted_batches) * 7 > len(rows)
    assert (
        np.concatenate([x[weights > 0] for x, weights in weighted_batches]).tolist()
        == rows.tolist()
    )
