"""The Python API: keywords, result types, and side effects on the calling process."""

import doctest
import inspect
import logging
import os
import pickle
import platform
import runpy
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import QUICK_OPTIONS, ROOT, SAMPLE, make_frame, start_process, wait_until

import tabular
from tabular import config, results
from tabular.api import functions
from tabular.errors import Interrupted
from tabular.run.directory import Run


def test_keywords_match_option_fields():
    script = runpy.run_path(ROOT / "scripts" / "write_keywords.py")
    assert script["TARGET"].read_text() == script["generate_source"](), (
        "run scripts/write_keywords.py"
    )
    expected_names = {*config.TrainOptions.model_fields, "data", "eval_data", "config", "quiet"}
    assert set(inspect.signature(tabular.train).parameters) == expected_names
    with pytest.raises(tabular.InputError, match=r"Did you mean `dropout`\?"):
        tabular.train(SAMPLE, "churned", dropuot=0.1)


def test_function_doctests_pass():
    doctest_results = doctest.testmod(functions)
    assert doctest_results.failed == 0
    assert doctest_results.attempted > 3


def test_each_command_returns_its_own_result_type(model):
    result_by_type = {
        results.CheckResult: tabular.check(SAMPLE, "churned"),
        results.TrainResult: model.result,
        results.EvaluateResult: model.evaluate(SAMPLE),
        results.PredictResult: model.predict(SAMPLE, "out.csv"),
        results.DiagnoseResult: tabular.diagnose(model.model_dir),
        results.ShardResult: tabular.shard(SAMPLE, "shards"),
        results.OutputResult: model.report("report.html"),
    }
    for expected_type, result in result_by_type.items():
        assert type(result) is expected_type
        assert isinstance(result, tabular.Result)
        assert all(hasattr(result, key) for key in result.to_dict())
        assert repr(result).split()[0] in result._repr_html_()


def test_quiet_suppresses_stderr_and_strict_fails_on_warnings(model, capsys):
    tabular.train(make_frame(), "label", "run", quiet=True, **QUICK_OPTIONS)
    assert capsys.readouterr().err == ""
    tabular.train(make_frame(), "label", "run", **QUICK_OPTIONS)
    assert "already trained" in capsys.readouterr().err

    sorted_frame = make_frame().sort_values("label")
    assert tabular.check(sorted_frame, "label", strict=True).ok
    duplicate_frame = sorted_frame.assign(copy=sorted_frame.x)
    assert tabular.check(duplicate_frame, "label", strict=False).ok
    assert not tabular.check(duplicate_frame, "label", strict=True).ok
    assert tabular.diagnose(model.model_dir, duplicate_frame, "label", strict=False).ok
    assert not tabular.diagnose(model.model_dir, duplicate_frame, "label", strict=True).ok
    loaded_model = tabular.load("run")
    single_class_frame = sorted_frame[:99]
    assert loaded_model.evaluate(single_class_frame, strict=False, quiet=True).ok
    assert not loaded_model.evaluate(single_class_frame, strict=True, quiet=True).ok


def test_errors_round_trip_through_pickle():
    check_error = tabular.CheckFailed(tabular.check(make_frame().assign(label="no"), "label"))
    for error in (check_error, Interrupted("Stopped.", 15), tabular.InputError("Invalid.")):
        unpickled_error = pickle.loads(pickle.dumps(error))
        assert type(unpickled_error) is type(error)
        assert str(unpickled_error) == str(error)
        assert vars(unpickled_error) == vars(error)


def test_concurrent_training_is_deterministic_and_preserves_process_state(monkeypatch, caplog):
    from tabular.estimator import tf

    monkeypatch.setenv("TF_CONFIG", '{"cluster": {}}')
    caplog.set_level(logging.INFO, "tensorflow")
    with tf.Graph().as_default():
        writer = tf.compat.v1.summary.FileWriterCache.get("caller-summaries")
    original_environment = dict(os.environ)
    frame = make_frame()
    caplog.clear()

    def train_model(model_dir):
        return tabular.train(frame, "label", model_dir, **QUICK_OPTIONS)

    with ThreadPoolExecutor(2) as pool:
        first_model, second_model = pool.map(train_model, ["first", "second"])
    assert first_model.metrics == second_model.metrics
    assert dict(os.environ) == original_environment
    assert tf.get_logger().level == logging.INFO
    tf.get_logger().info("logged after training")
    assert caplog.messages == ["logged after training"]
    with tf.Graph().as_default():
        assert tf.compat.v1.summary.FileWriterCache.get("caller-summaries") is writer


# Trains until interrupted, once per model_dir in sys.argv, so TensorFlow is imported only once.
# Then prints whether oneDNN runs a matrix product, in which case TensorFlow renames the operation.
CALLER_SOURCE = f"""
import os, signal, sys, tabular
from tabular.run.directory import Run
os.environ.pop("TF_ENABLE_ONEDNN_OPTS", None)
original_environment = dict(os.environ)

def handle_sigterm(signal_number, frame):
    raise SystemExit(f"handled at step {{Run(model_dir).get_last_step()}}")

signal.signal(signal.SIGTERM, handle_sigterm)
signal.signal(signal.SIGINT, signal.default_int_handler)
options = dict(max_steps=10**6, eval_every=50, patience=0, hidden_units=16, quiet=True)
for model_dir in sys.argv[1:]:
    try:
        tabular.train({str(SAMPLE)!r}, "churned", model_dir, **options)
    except (KeyboardInterrupt, SystemExit) as error:
        is_handler_restored = signal.getsignal(signal.SIGTERM) is handle_sigterm
        print(repr(error), original_environment == os.environ, is_handler_restored)

from tabular.estimator import session, tf
with tf.Graph().as_default():
    values = tf.random.normal((64, 64))
    metadata = tf.compat.v1.RunMetadata()
    run_options = tf.compat.v1.RunOptions(output_partition_graphs=True)
    config = session.build_session_config()
    tf.compat.v1.Session(config=config).run(values @ values, None, run_options, metadata)
print("_MklMatMul" in str(metadata))
"""


def test_caller_gets_signals_after_checkpoint_and_onednn_without_stderr_output():
    runs = {signal.SIGINT: Run("sigint"), signal.SIGTERM: Run("sigterm")}
    model_directories = [run.path for run in runs.values()]
    process = start_process(*model_directories, command=[sys.executable, "-c", CALLER_SOURCE])
    try:
        for signal_number, run in runs.items():
            wait_until(run.read_checkpoint_records)
            process.send_signal(signal_number)
        stdout, stderr = process.communicate(timeout=60)
    finally:
        process.kill()
    *signal_lines, uses_onednn = stdout.splitlines()
    assert uses_onednn == "True" or platform.machine() != "x86_64"
    assert stderr == ""
    assert signal_lines == [
        "KeyboardInterrupt() True True",
        f"SystemExit('handled at step {runs[signal.SIGTERM].get_last_step()}') True True",
    ]
    for run in runs.values():
        assert (run.path / f"model.ckpt-{run.get_last_step()}.index").exists()
