"""Distributed training, with one process per task on loopback ports."""

import json
import signal
import socket
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
import psutil
import pytest
from helpers import (
    ROOT,
    SAMPLE,
    format_flags,
    get_finding,
    make_frame,
    start_process,
    wait_for_process,
    wait_until,
    write_file,
)

import tabular
from tabular.run.directory import Run


def make_task_launchers(roles=("chief", "worker")):
    """Return, by role, a function that starts that task with the given `train` arguments."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in roles]
        ports = [listener.getsockname()[1] for listener in listeners]
    cluster = {role: [f"127.0.0.1:{port}"] for role, port in zip(roles, ports, strict=True)}

    def start_task(role, *arguments, env=None):
        tf_config = json.dumps({"cluster": cluster, "task": {"type": role, "index": 0}})
        arguments = ["train", *arguments, "--cluster", "--model-dir", "run", "--json"]
        return start_process(*arguments, env={"TF_CONFIG": tf_config} | (env or {}))

    return {role: partial(start_task, role) for role in roles}


def start_cluster(arguments, env=None):
    """Start a chief and a worker with the same `arguments`, and return both processes."""
    return [start_task(*arguments, env=env) for start_task in make_task_launchers().values()]


def write_file_per_class(directory, frame):
    return [write_file(directory / f"{label}.csv", rows) for label, rows in frame.groupby("label")]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_job_resumes_after_worker_or_chief_is_killed_and_restarted(tmp_path):
    paths = write_file_per_class(tmp_path, make_frame(30_000))
    options = {"label": "label", "max_steps": 500, "eval_every": 100, "hidden_units": 16}
    arguments = [*paths, *format_flags(cluster_timeout=60, **options)]
    run = Run("run")
    launchers = make_task_launchers(("chief", "worker", "evaluator"))
    tasks = {role: start_task(*arguments) for role, start_task in launchers.items()}
    for role, kill_step in [("worker", 100), ("chief", 200)]:
        wait_until(lambda kill_step=kill_step: run.get_last_step() >= kill_step)
        trainers = psutil.Process(tasks[role].pid).children()
        tasks[role].kill()
        assert wait_for_process(tasks[role])[0] == -signal.SIGKILL
        wait_until(lambda trainers=trainers: not any(map(is_alive, trainers)))
        tasks[role] = launchers[role](*arguments)

    results = {role: wait_for_process(task) for role, task in tasks.items()}
    _, chief_output, chief_stderr = results["chief"]
    for exit_code, output, stderr in results.values():
        assert output.get("error") is None
        assert exit_code == 0
        assert output == chief_output
        assert "warning" not in stderr.lower()
    assert "unauthenticated" in chief_stderr
    start_steps = [event["step"] for event in run.read_events("start")]
    assert len(start_steps) == 3
    assert start_steps[0] == 0
    assert start_steps[1] >= 100
    assert start_steps[2] >= 200
    assert not run.cluster_directory.exists()

    local_model = tabular.train(paths, model_dir="local", **options)
    cluster_model = tabular.load("run")
    assert cluster_model.metrics["auc"] == pytest.approx(local_model.metrics["auc"], abs=0.01)
    assert cluster_model.schema == local_model.schema


def test_job_fails_if_killed_worker_is_not_restarted_within_cluster_timeout():
    flags = format_flags(label="churned", eval_every=20, hidden_units=16, cluster_timeout=5)
    chief, worker = start_cluster([SAMPLE, *flags])
    wait_until(Run("run").read_checkpoint_records)
    worker.kill()
    exit_code, output, _ = wait_for_process(chief)
    wait_for_process(worker)
    assert exit_code == 2
    assert "worker-0 was lost" in output["error"]


@pytest.mark.parametrize(
    ("transform_text", "worker_flags", "expected_message"),
    [
        (lambda text: text[: text.index("\n", 50_000)], [], "disagree on their data"),
        (lambda text: text.replace("59.56", "59.57", 1), [], "disagree on their data"),
        (str, ["--seed", "7"], "disagree on --seed: worker-0 has 7"),
    ],
    ids=["truncated file", "changed digit", "different option"],
)
def test_tasks_with_different_data_or_options_are_rejected(
    transform_text, worker_flags, expected_message, tmp_path
):
    worker_path = write_file(tmp_path / "copy.csv", transform_text(SAMPLE.read_text()))
    launchers = make_task_launchers()
    chief = launchers["chief"](SAMPLE, "--label", "churned")
    worker = launchers["worker"](worker_path, "--label", "churned", *worker_flags)
    for exit_code, output, _ in map(wait_for_process, [chief, worker]):
        assert exit_code == 2
        assert expected_message in output["error"]
    assert not Run("run").exists


# A sitecustomize module: each trainer process appends column `x` of every batch to a file.
BATCH_RECORDER_SOURCE = """
import sys

def build_recording_dataset(data, mode, batch_size, seed, worker_index, *arguments):
    def record_batch(features, label):
        stream = f"file://rows-{worker_index}.txt"
        print_op = tf.print(features["numeric"][:, 0], summarize=-1, output_stream=stream)
        with tf.control_dependencies([print_op]):
            return features, tf.identity(label)
    dataset = original_input_fn(data, mode, batch_size, seed, worker_index, *arguments)
    return dataset.map(record_batch)

if sys.orig_argv[-1].endswith(".trainer"):
    from tabular.estimator import tf, train
    original_input_fn = train.input_fn
    train.input_fn = build_recording_dataset
"""


def test_workers_train_on_disjoint_shards_that_cover_all_rows(tmp_path):
    """Each task passes its own `worker_index`. test_input_fn.py tests the sharding itself."""
    frame = make_frame(1_024).assign(x=np.arange(1_024) + 0.5).sort_values("label")
    paths = write_file_per_class(tmp_path, frame)
    eval_path = write_file(tmp_path / "eval.csv", make_frame(seed=1))
    flags = format_flags(
        label="label", input="text", epochs=1, batch_size=64, hidden_units=16, eval_data=eval_path
    )
    write_file(tmp_path / "sitecustomize.py", BATCH_RECORDER_SOURCE)
    tasks = start_cluster([*paths, *flags], env={"PYTHONPATH": f"{tmp_path}:{ROOT}"})
    assert [wait_for_process(task)[0] for task in tasks] == [0, 0]

    steps_per_epoch = 1_024 // 64
    recorded_values = []
    for worker_index in range(2):
        batch_lines = (tmp_path / f"rows-{worker_index}.txt").read_text().splitlines()
        for line in batch_lines[:steps_per_epoch]:
            recorded_values.extend(map(float, line.strip("[]").split()))
    assert sorted(recorded_values) == sorted(frame.x)


def test_every_task_exits_with_code_3_when_data_check_fails():
    arguments = [SAMPLE, *format_flags(label="churned", input="text", shuffle_buffer=10)]
    for exit_code, output, _ in map(wait_for_process, start_cluster(arguments)):
        assert exit_code == 3
        assert get_finding(output, "label_order")["status"] == "fail"


@pytest.mark.parametrize(("role", "missing_role"), [("worker", "chief"), ("chief", "worker")])
def test_task_fails_if_peer_does_not_join_within_cluster_timeout(role, missing_role):
    start_task = make_task_launchers()[role]
    task = start_task(SAMPLE, *format_flags(label="churned", cluster_timeout=1))
    exit_code, output, _ = wait_for_process(task)
    assert exit_code == 2
    assert f"{missing_role}-0 did not join" in output["error"]
