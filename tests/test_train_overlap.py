"""Rows that a model was trained on, in `evaluate` and in warm starts."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK_OPTIONS, STORED, copy_stored_run, get_finding, make_frame, write_file

import tabular
from tabular.commands.watch import Watcher
from tabular.config import TrainOptions, WatchOptions
from tabular.data.scan import seen_rows
from tabular.data.scan.seen_rows import Overlap, SeenRows
from tabular.data.store import cache
from tabular.data.values.decode import ReadPlan
from tabular.data.values.encode import Encoder
from tabular.data.values.stream import map_blocks
from tabular.run.directory import Run
from tabular.training import prepare, row_recording, scanning

OLD_FRAME = make_frame(1_000)
NEW_FRAME = make_frame(1_000, seed=1)
MIXED_FRAME = pd.concat([OLD_FRAME, NEW_FRAME], ignore_index=True)


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    """Trained on every row of OLD_FRAME."""
    directory = tmp_path_factory.mktemp("overlap") / "base"
    eval_data = make_frame(300, seed=2)
    return tabular.train(OLD_FRAME, "label", directory, eval_data=eval_data, **QUICK_OPTIONS)


def get_overlap(model, data):
    return get_finding(model.evaluate(data), "train_overlap")


def test_overlap_is_measured_in_any_format_and_column_order(base_model, tmp_path):
    frame = MIXED_FRAME.iloc[750:, ::-1]
    frame.to_parquet(tmp_path / "a.parquet")
    for data in (frame, write_file(tmp_path / "a.csv", frame), tmp_path / "a.parquet"):
        finding = get_overlap(base_model, data)
        assert (finding["status"], finding["evidence"]["fraction"]) == ("warn", 0.2)
    assert get_overlap(base_model, NEW_FRAME)["status"] == "pass"


def test_gate_is_decided_on_unseen_rows(base_model, cli, tmp_path):
    inverted_frame = NEW_FRAME[:100].assign(x=-NEW_FRAME.x)
    result = base_model.evaluate(pd.concat([OLD_FRAME, inverted_frame]), gate="auc>0.7")
    gate = get_finding(result, "gate")
    assert result.metrics["auc"] > 0.7
    assert gate["status"] == "fail"
    assert gate["evidence"]["value"] == base_model.evaluate(inverted_frame).metrics["auc"]

    path = write_file(tmp_path / "old.csv", OLD_FRAME)
    assert cli("evaluate", base_model.model_dir, path)[0] == 0
    assert cli("evaluate", base_model.model_dir, path, "--gate=rows>10")[0] == 0
    assert cli("evaluate", base_model.model_dir, path, "--gate=auc>0.5")[0] == 3


def test_overlap_is_skipped_if_run_of_pickled_model_is_missing(base_model):
    content = pickle.dumps(tabular.load(shutil.copytree(base_model.model_dir, "copy")))
    shutil.rmtree("copy")
    assert get_overlap(pickle.loads(content), OLD_FRAME)["status"] == "skipped"


@pytest.mark.parametrize(("version", "status"), [(1, "skipped"), (5, "warn")])
def test_overlap_of_stored_run(version, status, tmp_path):
    model = tabular.load(copy_stored_run(tmp_path, version))
    assert get_overlap(model, STORED / "rows.csv")["status"] == status


def test_warm_start_uses_only_unseen_validation_rows_and_inherits_seen_rows(base_model):
    options = QUICK_OPTIONS | {"warm_start": base_model.model_dir, "max_steps": 120}
    options["split"] = "random"
    inverted_frame = make_frame(3_000, seed=3).assign(x=lambda frame: -frame.x)
    model = tabular.train(pd.concat([OLD_FRAME[:500], inverted_frame]), "label", "warm", **options)
    fraction = get_finding(model.result, "train_overlap")["evidence"]["fraction"]
    comparison = get_finding(model.result, "warm_start_no_gain")
    assert comparison["status"] == "pass"
    assert comparison["evidence"]["rows"] == model.result.training["held_out_rows"]
    assert fraction == pytest.approx(1 / 7, abs=0.04)
    assert model.result.training["held_out_rows"] == pytest.approx(350 * (1 - fraction), abs=2)
    assert get_overlap(model, OLD_FRAME[500:])["evidence"]["fraction"] == 1

    # The baseline's own seen rows are left out too.
    frame = pd.concat([inverted_frame[:200], NEW_FRAME])
    result = base_model.evaluate(frame, baseline="warm")
    statuses = [item.status for item in result.findings if item.code == "train_overlap"]
    assert statuses == ["warn", "pass"]
    assert 1_000 <= result.baseline["compared_rows"] < 1_050
    assert result.ok
    assert not base_model.evaluate(OLD_FRAME, baseline="warm").ok


def test_warm_start_without_unseen_rows_keeps_model_and_has_no_metrics(base_model, tmp_path):
    model = tabular.train(OLD_FRAME, "label", "warm", warm_start=base_model.model_dir)
    assert model.result.training["steps"] == 0
    assert set(model.metrics.values()) == {None}
    assert "There are no metrics" in str(model.result)
    assert get_finding(model.result, "warm_start_no_gain")["status"] == "warn"
    assert model.predict(NEW_FRAME).equals(base_model.predict(NEW_FRAME))
    assert get_overlap(model, OLD_FRAME)["evidence"]["fraction"] == 1
    write_file(tmp_path / "day.csv", NEW_FRAME)
    [result] = Watcher(Run("warm"), ["day.csv"], WatchOptions(settle=0)).poll_results()
    assert result.ok


def test_warm_start_for_another_label_trains_on_seen_rows_with_warning(base_model):
    frame = OLD_FRAME.assign(size=np.where(OLD_FRAME.x > 0, "large", "small"))
    model = tabular.train(frame, "size", "warm", warm_start=base_model.model_dir, **QUICK_OPTIONS)
    assert model.classes == ["large", "small"]
    assert model.metrics["auc"] > 0.9
    assert get_finding(model.result, "train_overlap")["status"] == "warn"
    assert get_finding(model.result, "warm_start_no_gain")["status"] == "skipped"


def make_cluster_frame(classes, seed):
    """Each class is a Gaussian cluster."""
    rng = np.random.default_rng(seed)
    centers = {"a": (2, 0), "b": (0, 2), "c": (-2, 0), "d": (0, -2)}
    labels = rng.choice(list(classes), 900)
    points = np.array([centers[label] for label in labels]) + rng.normal(0, 0.6, (900, 2))
    return pd.DataFrame(points.round(4), columns=["u", "v"]).assign(label=labels)


def test_warm_start_keeps_absent_class_and_learns_added_class():
    options = QUICK_OPTIONS | {"learning_rate": 0.03, "max_steps": 120}
    tabular.train(make_cluster_frame("abd", seed=0), "label", "base", **options)
    frame = make_cluster_frame("abc", seed=1)
    tabular.train(frame, "label", "warm", warm_start="base", **options | {"max_steps": 60})
    shutil.rmtree("base")
    model = tabular.train(frame, "label", "warm", warm_start="base", **options)
    result = model.evaluate(make_cluster_frame("abcd", seed=2))
    assert model.classes == ["a", "b", "c", "d"]
    assert get_finding(model.result, "warm_start_absent_class")["evidence"]["classes"] == ["d"]
    assert get_finding(model.result, "warm_start_no_gain")["status"] == "pass"
    assert min(scores["recall"] for scores in result.per_class.values()) > 0.8


def record_rows(frame, **options):
    """Record `frame` without training, and return a function that measures an overlap with it."""
    options = TrainOptions.parse({"label": "label", "split": "random", **options})
    scan = scanning.Scanner(scanning.open_data(frame, options), options).scan_data(Path("cache"))
    Path("cache").mkdir(exist_ok=True)
    data = prepare.build_training_data(scan, options, Path("cache"))
    recorded_rows = row_recording.record_rows(scan.dataset, data, SeenRows())
    plan = ReadPlan(data.schema, options)

    def measure_overlap(rows):
        overlap = Overlap(recorded_rows.get_seen_rows(1, is_refitted=True))
        blocks = map_blocks(scanning.open_data(rows, options), plan, lambda item: item.decoded.rows)
        masks = [overlap.add_rows(Encoder(data.schema).encode_rows(block)) for block in blocks]
        return overlap, np.concatenate(masks)

    return measure_overlap


def test_bounded_sample_identifies_a_fraction_of_unseen_rows(monkeypatch):
    for module in (seen_rows, row_recording):
        monkeypatch.setattr(module, "MAX_STORED_HASHES", 200)
    measure_overlap = record_rows(OLD_FRAME)
    overlap, is_unseen = measure_overlap(MIXED_FRAME)
    assert len(overlap.seen_rows.hashes) == 200
    assert overlap.is_detected
    assert overlap.fraction == pytest.approx(0.5, abs=0.08)
    assert not is_unseen[:1_000].any()
    assert is_unseen[1_000:].mean() == pytest.approx(0.2, abs=0.05)
    assert measure_overlap(NEW_FRAME)[0].skip_reason is None
    assert "too few" in measure_overlap(NEW_FRAME[:30])[0].skip_reason


def test_overlap_is_detected_after_training_from_rounded_cache(monkeypatch):
    monkeypatch.setattr(cache, "BFLOAT16_THRESHOLD_BYTES", 0)
    monkeypatch.setattr(cache, "BFLOAT16_THRESHOLD_COLUMNS", 0)
    overlap, _ = record_rows(OLD_FRAME, input="cache")(MIXED_FRAME)
    assert Path("cache", cache.CENTER_FILENAME).exists()
    assert overlap.fraction == 0.5


@pytest.mark.parametrize("value_count", [2, 8, 20])
def test_chance_repeats_are_not_overlap(value_count):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(value_count, size=(2_000, 3)), columns=["a", "b", "c"])
    # Correlated columns make the rows repeat more often than independent ones would.
    frame = frame.assign(d=-frame.a, e=-frame.b, label=rng.choice(["no", "yes"], 2_000))
    measure_overlap = record_rows(frame[:1_000])
    assert not measure_overlap(frame[1_000:])[0].is_detected
    overlap, _ = measure_overlap(frame[:1_000])
    assert overlap.is_detected == (value_count > 2)
    assert (overlap.skip_reason is None) == (value_count > 2)


def test_copies_in_training_data_do_not_hide_overlap():
    overlap, _ = record_rows(pd.concat([OLD_FRAME, OLD_FRAME]))(MIXED_FRAME[900:])
    assert overlap.is_detected
