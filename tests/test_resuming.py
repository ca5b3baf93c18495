"""Resuming, extending and overwriting runs, including after signals and I/O errors."""

import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import (
    QUICK_OPTIONS,
    SAMPLE,
    format_flags,
    make_frame,
    start_process,
    wait_for_process,
    wait_until,
    write_file,
)

import tabular
from tabular.data.store import cache
from tabular.run.directory import Run

OPTIONS = {
    "label": "churned",
    "input": "cache",
    "max_steps": 1_200,
    "eval_every": 300,
    "hidden_units": 16,
    "batch_size": 32,
    "patience": 0,
}
TRAIN_ARGUMENTS = ["train", SAMPLE, *format_flags(model_dir="run", **OPTIONS), "--json"]
MODEL_FIXTURE_OPTIONS = {"label": "churned", "max_steps": 200, "eval_every": 100}


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    model = tabular.train(SAMPLE, model_dir=tmp_path_factory.mktemp("uninterrupted"), **OPTIONS)
    return Run(model.model_dir)


def read_start_steps(run):
    """Return the step from which each training attempt in `run` started."""
    return [event["step"] for event in run.read_events("start")]


def read_checkpoint_losses(run):
    return [(record.step, record.log_loss) for record in run.list_stored_checkpoints()]


def assert_runs_equal(actual_run, expected_run):
    """Assert that the checkpoint losses and the final weights are identical."""
    assert read_checkpoint_losses(actual_run) == read_checkpoint_losses(expected_run)
    actual_weights = actual_run.load_weights(OPTIONS["max_steps"])
    for name, expected in expected_run.load_weights(OPTIONS["max_steps"]).items():
        assert np.array_equal(actual_weights[name], expected), name


def test_repeatedly_killed_run_matches_uninterrupted_run(uninterrupted_run, tmp_path):
    for pattern in ["cache/numbers.bin", "model.ckpt-600*", "models/step-1200.npz"]:
        process = start_process(*TRAIN_ARGUMENTS)
        wait_until(lambda pattern=pattern: any(tmp_path.glob(f"run/{pattern}")))
        process.kill()
        assert wait_for_process(process)[0] == -signal.SIGKILL
    model = tabular.train(SAMPLE, model_dir="run", **OPTIONS)
    assert model.metrics == uninterrupted_run.load_state().result.metrics
    assert_runs_equal(Run("run"), uninterrupted_run)
    assert max(read_start_steps(Run("run"))) >= 300
    assert not (tmp_path / "run" / "cache").exists()
    assert not list(tmp_path.glob("run/**/*.partial"))


def test_sigterm_saves_checkpoint_and_resume_skips_corrupt_checkpoint(uninterrupted_run, tmp_path):
    process = start_process(*TRAIN_ARGUMENTS)
    run = Run("run")
    wait_until(run.read_checkpoint_records)
    with pytest.raises(tabular.InputError, match="already training"):
        tabular.train(SAMPLE, model_dir="run", **OPTIONS)
    process.terminate()
    exit_code, output, _ = wait_for_process(process)
    saved_step = run.read_checkpoint_records()[-1].step
    assert exit_code == 143
    assert f"step {saved_step:,}" in output["error"]

    checkpoint_path = next(tmp_path.glob(f"run/model.ckpt-{saved_step}.data*"))
    write_file(checkpoint_path, checkpoint_path.read_bytes()[::-1])
    tabular.train(SAMPLE, model_dir="run", **OPTIONS)
    assert read_start_steps(run)[-1] < saved_step
    assert_runs_equal(run, uninterrupted_run)


def test_run_resumes_after_write_error(uninterrupted_run):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    process = start_process(*TRAIN_ARGUMENTS, preexec_fn=limit_file_size)
    exit_code, output, stderr = wait_for_process(process)
    assert exit_code == 2
    assert "File too large" in output["error"]
    assert "Traceback" not in stderr
    tabular.train(SAMPLE, model_dir="run", **OPTIONS)
    assert_runs_equal(Run("run"), uninterrupted_run)


def test_disk_space_is_checked_before_cache_is_written(monkeypatch):
    monkeypatch.setattr(cache.shutil, "disk_usage", lambda _: SimpleNamespace(free=1_000))
    with pytest.raises(tabular.InputError, match=r"Not enough disk space.*`cache_dir`"):
        tabular.train(SAMPLE, model_dir="run", **OPTIONS)
    assert not Path("run").exists()


def test_finished_run_is_unchanged_unless_max_steps_increases(model, run_copy):
    history_path = run_copy / "history.jsonl"
    original_history = history_path.read_text()
    copied_path = shutil.copy(SAMPLE, "copy.csv")
    reloaded_model = tabular.train(copied_path, model_dir=run_copy, **MODEL_FIXTURE_OPTIONS)
    assert reloaded_model.metrics == model.metrics
    assert history_path.read_text() == original_history
    tabular.train(SAMPLE, model_dir=run_copy, **MODEL_FIXTURE_OPTIONS | {"max_steps": 250})
    assert [record.step for record in Run(run_copy).read_checkpoint_records()] == [100, 200, 250]


@pytest.mark.parametrize(
    ("transform_text", "options", "expected_pattern"),
    [
        (str, {"hidden_units": "8"}, r"`hidden_units` \d+,\d+, not 8"),
        (str, {"learning_rate": 0.5}, "`learning_rate`"),
        (lambda text: text.replace("plan", "tier", 1), {}, 'columns "plan", "tier" differ'),
        (lambda text: text.replace("59.56", "59.57", 1), {}, "different training data"),
        (lambda text: text[: text.rindex("\n", 0, -1)], {}, "4,000 rows, not 3,999"),
        (str, {"eval_data": SAMPLE}, "`eval_data`"),
    ],
)
def test_resume_rejects_different_options_or_data(
    run_copy, tmp_path, transform_text, options, expected_pattern
):
    path = write_file(tmp_path / "a.csv", transform_text(SAMPLE.read_text()))
    with pytest.raises(tabular.InputError, match=expected_pattern):
        tabular.train(path, model_dir=run_copy, **MODEL_FIXTURE_OPTIONS | options)


def test_overwrite_removes_only_run_files_and_only_after_data_checks_pass(run_copy, tmp_path):
    user_paths = [write_file(run_copy / name, "note") for name in ("notes.txt", "models/notes.txt")]
    with pytest.raises(tabular.CheckFailed):
        tabular.train(make_frame().assign(label="no"), "label", run_copy, overwrite=True)
    assert tabular.Model(run_copy).schema.label.name == "churned"
    tabular.train(make_frame(), "label", run_copy, overwrite=True, **QUICK_OPTIONS)
    assert [path.read_text() for path in user_paths] == ["note", "note"]
    assert [path.name for path in run_copy.glob("models/*.npz")] == ["step-60.npz"]

    with pytest.raises(tabular.InputError, match="is not a run"):
        tabular.train(SAMPLE, "churned", tmp_path, overwrite=True)


def test_load_rejects_corrupt_file_and_newer_format_version(run_copy):
    write_file(run_copy / "scaling.npz", "")
    with pytest.raises(tabular.InputError, match=r"scaling\.npz is missing or damaged"):
        tabular.load(run_copy)
    write_file(run_copy / "run.json", '{"format_version": 99}')
    with pytest.raises(tabular.InputError, match="Upgrade"):
        tabular.load(run_copy)


def test_loaded_model_is_usable_after_overwrite_and_chdir(tmp_path, monkeypatch):
    frame = make_frame()
    model = tabular.train(frame, "label", "run", **QUICK_OPTIONS)
    negated_frame = frame.assign(x=frame.x * -100)
    options = QUICK_OPTIONS | {"hidden_units": 8}
    tabular.train(negated_frame, "label", "run", overwrite=True, **options)
    monkeypatch.chdir(tmp_path.parent)
    assert model.evaluate(frame).metrics["auc"] > 0.8
    assert model.export(tmp_path / "exported").step == 60


def test_run_resumes_with_brackets_in_model_dir_and_nested_cache_dir(tmp_path):
    options = QUICK_OPTIONS | {
        "input": "cache",
        "cache_dir": "run [1]/cache",
        "drop": ["noise", "colour"],
    }
    with pytest.raises(tabular.CheckFailed):
        tabular.train(make_frame().assign(label="no"), "label", "run [1]", **options)
    tabular.train(make_frame(), "label", "run [1]", **options)
    options |= {"max_steps": 70, "drop": ["colour", "noise"]}
    tabular.train(make_frame(), "label", "run [1]", **options)
    assert read_start_steps(Run("run [1]")) == [0, 60]
    assert any((tmp_path / "run [1]").glob("cache/*/numbers.bin"))


def test_directory_with_third_party_run_json_is_rejected_and_unchanged(tmp_path):
    directory = tmp_path / "third-party"
    (directory / "cluster").mkdir(parents=True)
    file_paths = [
        write_file(directory / name, '{"format_version": 1}') for name in ("run.json", "cluster/a")
    ]
    for overwrite in (False, True):
        with pytest.raises(tabular.InputError, match="is not a run"):
            tabular.train(SAMPLE, "churned", directory.name, overwrite=overwrite, **QUICK_OPTIONS)
    assert sorted(directory.rglob("*")) == sorted([*file_paths, directory / "cluster"])


def test_overwrite_keeps_previous_model_until_staging_run_passes(
    model, run_copy, uninterrupted_run
):
    with pytest.raises(tabular.CheckFailed) as exception_info:
        tabular.train(
            SAMPLE, "churned", run_copy, overwrite=True, learning_rate=15, **QUICK_OPTIONS
        )
    assert not tabular.diagnose(exception_info.value.result.model_dir).ok
    assert tabular.load(run_copy).metrics == model.metrics

    staging_run = Run(run_copy / "replacement")
    process = start_process(
        "train", SAMPLE, *format_flags(model_dir=run_copy, **OPTIONS), "--overwrite", "--json"
    )
    wait_until(lambda: staging_run.get_last_step() >= 300)
    process.kill()
    wait_for_process(process)
    assert tabular.load(run_copy).evaluate(SAMPLE).metrics == model.evaluate(SAMPLE).metrics
    tabular.train(SAMPLE, model_dir=run_copy, overwrite=True, **OPTIONS)
    assert read_start_steps(Run(run_copy))[-1] >= 300
    assert_runs_equal(Run(run_copy), uninterrupted_run)
    assert not staging_run.path.exists()


def test_interrupted_promotion_is_loadable_and_completed_by_next_train(run_copy, monkeypatch):
    def raise_interrupt(*paths):
        raise KeyboardInterrupt

    frame = make_frame()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "copyfile", raise_interrupt)
        tabular.train(frame, "label", run_copy, overwrite=True, **QUICK_OPTIONS)
    expected_metrics = tabular.load(run_copy).evaluate(frame).metrics
    promoted_model = tabular.train(frame, "label", run_copy, **QUICK_OPTIONS)
    assert promoted_model.evaluate(frame).metrics == expected_metrics
    assert not (run_copy / "replacement").exists()


def test_truncated_history_keeps_selected_checkpoint_and_prevents_extension(run_copy):
    options = MODEL_FIXTURE_OPTIONS | {"max_steps": 201}
    extended_model = tabular.train(SAMPLE, model_dir=run_copy, **options)
    history_path = run_copy / "history.jsonl"
    write_file(history_path, history_path.read_text().splitlines()[0])
    assert tabular.load(run_copy).evaluate(SAMPLE).step == extended_model.result.step
    with pytest.raises(tabular.InputError, match=r"history\.jsonl is truncated"):
        tabular.train(SAMPLE, model_dir=run_copy, **options | {"max_steps": 300})


@pytest.mark.parametrize("modification", ["replace", "truncate", "delete"])
def test_error_names_text_file_modified_during_training(modification, tmp_path):
    path = write_file(tmp_path / "a.csv", make_frame())

    def modify_file_after_first_checkpoint():
        wait_until(Run("run").read_checkpoint_records)
        if modification == "delete":
            path.unlink()
        else:
            write_file(path, make_frame(seed=1) if modification == "replace" else "")

    with (
        ThreadPoolExecutor() as pool,
        pytest.raises(tabular.InputError, match=r"a\.csv was (changed|deleted)"),
    ):
        pool.submit(modify_file_after_first_checkpoint)
        tabular.train(path, "label", "run", **QUICK_OPTIONS | {"max_steps": 10**5, "patience": 0})
