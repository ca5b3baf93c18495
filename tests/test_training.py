"""Loss collapse and its prevention, failed runs, and the training options."""

import json
import re
import shutil
import socket
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from helpers import (
    QUICK_OPTIONS,
    SAMPLE,
    format_flags,
    get_finding,
    make_frame,
    start_process,
    wait_until,
    write_file,
)

import tabular
from tabular.run.directory import Run

FRAME = make_frame(2_000)


def make_options(step_count):
    """Return QUICK_OPTIONS for `step_count` steps, with one evaluation after the last."""
    return QUICK_OPTIONS | {"max_steps": step_count, "eval_every": step_count}


def test_sorted_text_input_is_rejected_collapses_if_forced_and_trains_from_cache(cli, tmp_path):
    path = write_file(tmp_path / "sorted.csv", make_frame(20_000).sort_values("label"))
    options = QUICK_OPTIONS | {"max_steps": 150}
    command = ["train", path, *format_flags(label="label", shuffle_buffer=200, **options)]

    exit_code, rejected = cli(*command, "--input", "text", "--model-dir", "run")
    assert exit_code == 3
    assert get_finding(rejected, "label_order")["status"] == "fail"
    assert "--input cache" in get_finding(rejected, "label_order")["advice"]
    assert not (tmp_path / "run").exists()

    exit_code, forced = cli(*command, "--input", "text", "--model-dir", "run", "--force")
    assert exit_code == 3
    assert get_finding(forced, "loss_collapse")["status"] == "fail"
    assert forced["training"]["steps"] < 100
    assert get_finding(forced, "loss_collapse")["evidence"]["held_out_log_loss"] > 0.69
    assert cli("diagnose", "run")[1]["causes"][0]["verdict"] == "confirmed"
    assert cli("predict", "run", path, "--output", "p.csv")[0] == 3
    assert cli("export", "run", "--output", "exported")[0] == 3
    assert cli("predict", "run", path, "--output", "p.csv", "--force")[0] == 0

    exit_code, shuffled = cli(*command, "--model-dir", "shuffled", "--eval-every", "150")
    assert exit_code == 0
    assert shuffled["training"]["input"] == "cache"
    assert shuffled["metrics"]["auc"] > 0.85
    assert not (tmp_path / "shuffled" / "cache").exists()


def test_run_directory_has_state_and_event_files_but_no_pickles(model):
    from tabular.estimator.events import read_event_files

    run = Run(model.model_dir)
    assert model.metrics["auc"] > 0.8
    assert "optimistic" in model.result.metrics_note
    assert json.loads((model.model_dir / "run.json").read_text())["format_version"] == 6
    assert model.result.step == run.get_best_checkpoint().step
    for path in filter(Path.is_file, model.model_dir.rglob("*")):
        assert not path.read_bytes().startswith(b"\x80\x04"), f"{path} is a pickle"
    event_log = read_event_files(model.model_dir)  # the data that TensorBoard displays
    assert event_log.losses[-1][0] == 200
    expected_loss = run.read_checkpoint_records()[-1].log_loss
    assert event_log.evaluations[-1]["average_loss"] == pytest.approx(expected_loss, abs=1e-5)


def test_separable_data_passes_loss_collapse_check():
    frame = FRAME.assign(label=FRAME.colour)
    model = tabular.train(frame, "label", "run", **make_options(200))
    assert model.metrics["log_loss"] < 0.01
    assert get_finding(model.result, "loss_collapse")["status"] == "pass"
    assert model.predict(frame).prediction.tolist() == frame.colour.tolist()


@pytest.mark.parametrize("optimizer", ["Adagrad", "ProximalAdagrad", "FTRL", "SGD"])
def test_optimizer_reaches_minimum_auc(optimizer):
    penalties = {"l1": 1e-4, "l2": 1e-4} if optimizer in ("ProximalAdagrad", "FTRL") else {}
    model = tabular.train(FRAME, "label", "run", optimizer=optimizer, **penalties, **QUICK_OPTIONS)
    assert model.metrics["auc"] > 0.8


def test_early_stopping_keeps_best_checkpoint():
    options = {"max_steps": 5_000, "eval_every": 50, "patience": 1, "dropout": 0, "batch_size": 64}
    model = tabular.train(make_frame(200), "label", "run", eval_data=FRAME, **options)
    losses = [record.log_loss for record in Run("run").read_checkpoint_records()]
    assert model.result.training["stopped_early"]
    assert model.metrics["log_loss"] == pytest.approx(min(losses), abs=1e-6)
    assert losses[-1] > min(losses)
    metrics = model.evaluate(FRAME).metrics
    assert {name: metrics[name] for name in model.metrics} == pytest.approx(model.metrics)


@pytest.mark.parametrize(
    ("finding_code", "frame", "options"),
    [
        ("loss_not_finite", FRAME, {"optimizer": "sgd", "learning_rate": 1e12}),
        ("loss_diverged", FRAME, {"learning_rate": 15}),
        ("constant_predictions", FRAME, {"optimizer": "ftrl", "l1": 1e3}),
        (
            "no_better_than_baseline",
            FRAME.assign(label=FRAME.label[::-1].to_numpy()),
            {"eval_fraction": 0.5},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_failed_run_raises_and_stores_its_findings(finding_code, frame, options, tmp_path):
    with pytest.raises(tabular.CheckFailed) as raised:
        tabular.train(frame, "label", "run", **QUICK_OPTIONS | options)
    assert get_finding(raised.value.result, finding_code)["status"] == "fail"
    assert get_finding(tabular.diagnose("run"), finding_code)["status"] == "fail"
    assert "this run failed" in (tmp_path / "run" / "report.html").read_text()


def test_wide_table_trains_with_missing_values_infinities_and_non_ascii_names():
    rng = np.random.default_rng(0)
    noise_columns = pd.DataFrame(rng.normal(size=(2_000, 300))).add_prefix("größe (cm) ")
    frame = pd.concat([noise_columns.mask(noise_columns > 2), FRAME], axis=1)
    frame.loc[:5, "noise"] = [np.inf, -np.inf, 1e39, np.nan, -1e300, 1e-300]
    model = tabular.train(frame, "label", "run", **make_options(150))
    assert model.metrics["auc"] > 0.75
    assert np.isfinite(model.predict(frame[:10]).probability_yes).all()


def test_class_weighted_model_is_calibrated_and_threshold_is_tuned():
    frame = make_frame(12_000)
    frame = frame[(frame.label == "no") | (frame.index % 10 == 0)]
    model = tabular.train(
        frame, "label", "run", class_weight="balanced", tune_threshold="f1", **make_options(200)
    )
    predictions = model.predict(frame)
    threshold = model.result.training["threshold"]
    positive_fraction = (frame.label == "yes").mean()
    assert predictions.probability_yes.mean() == pytest.approx(positive_fraction, abs=0.02)
    assert threshold < 0.5
    assert ((predictions.prediction == "yes") == (predictions.probability_yes >= threshold)).all()
    warm_started = tabular.train(
        frame, "label", "warm", warm_start="run", max_steps=20, learning_rate=1e-4
    )
    assert warm_started.result.training["threshold"] == pytest.approx(threshold, abs=0.1)


def test_row_weights_act_as_frequency_weights():
    frame = make_frame(4_000)
    frame["w"] = np.where(frame.label == "yes", 1_000, 4_000)
    model = tabular.train(frame, "label", "run", weight="w", **make_options(150))
    probabilities = model.predict(frame.drop(columns="w")).probability_yes
    expected = np.average(frame.label == "yes", weights=frame.w)
    assert np.average(probabilities, weights=frame.w) == pytest.approx(expected, abs=0.03)
    assert "w" not in model.result.columns


def test_frozen_warm_start_with_new_classes_updates_only_logits_layer(model):
    frame = pd.read_csv(SAMPLE).sample(frac=1, random_state=0)
    frame["outcome"] = np.where(frame.churned == "no", 0, np.where(frame.autopay == "yes", 1, 2))
    options = {"warm_start": model.model_dir, "max_steps": 100, "eval_every": 100}
    frozen = tabular.train(frame, "outcome", "frozen", freeze=True, **options)
    before = Run(model.model_dir).load_weights(model.result.step)
    after = Run(frozen.model_dir).load_weights(frozen.result.step)
    updated_names = [name for name in before if not np.array_equal(before[name], after[name])]
    assert sorted(updated_names) == ["dnn/logits/bias", "dnn/logits/kernel"]
    assert frozen.classes == [0, 1, 2]
    assert frozen.metrics["auc"] > 0.8


def test_warm_started_run_can_be_extended_after_source_run_is_deleted(model):
    frame = pd.read_csv(SAMPLE).sample(frac=1, random_state=0)
    source_directory = shutil.copytree(model.model_dir, "source")
    options = {"warm_start": source_directory, "eval_every": 100, "learning_rate": 1e-6}
    warm_started = tabular.train(frame, "churned", "continued", max_steps=1, **options)
    assert warm_started.metrics["auc"] > 0.8
    shutil.rmtree(source_directory)
    extended = tabular.train(frame, "churned", "continued", max_steps=10, **options)
    assert extended.result.training["steps"] == 10


def test_saved_config_reproduces_weights(model, cli):
    config_path = model.model_dir / "config.toml"
    assert cli("train", "--config", config_path, "--model-dir", "reproduced")[0] == 0
    expected = Run(model.model_dir).load_weights(model.result.step)
    actual = Run("reproduced").load_weights(model.result.step)
    assert all(np.array_equal(expected[name], actual[name]) for name in expected)


def test_inherited_tf_config_is_ignored(monkeypatch):
    # The sockets reserve the cluster's ports without listening on them.
    with socket.socket() as chief_socket, socket.socket() as ps_socket:
        cluster = {}
        for task_type, task_socket in {"chief": chief_socket, "ps": ps_socket}.items():
            task_socket.bind(("127.0.0.1", 0))
            cluster[task_type] = [f"127.0.0.1:{task_socket.getsockname()[1]}"]
        tf_config = {"cluster": cluster, "task": {"type": "ps", "index": 0}}
        monkeypatch.setenv("TF_CONFIG", json.dumps(tf_config))
        model = tabular.train(FRAME[:12], "label", "run", **QUICK_OPTIONS)
    assert model.result.training["steps"] == 60
    connections = psutil.Process().net_connections()
    assert not [connection for connection in connections if connection.status == "LISTEN"]


def test_tensorboard_lists_training_and_evaluation_metrics(model):
    flags = format_flags(logdir=model.model_dir, host="127.0.0.1", port=0)
    executable = Path(sys.executable).with_name("tensorboard")
    process = start_process(*flags, "--load_fast=false", command=[executable])
    try:
        base_url = next(
            match[0] for line in process.stderr if (match := re.search(r"http://127\S+/", line))
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def has_auc_tags():
            tags = json.load(opener.open(base_url + "data/plugin/scalars/tags", timeout=30))
            return "held_out/auc" in tags.get(".", ()) and "auc" in tags.get("eval", ())

        wait_until(has_auc_tags)
    finally:
        process.kill()
        process.communicate()
