import json
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from helpers import QUICK_OPTIONS, SAMPLE, get_finding, start_process, wait_for_process, write_file
from sklearn import metrics as sklearn_metrics

import tabular
from tabular.commands.watch import Watcher
from tabular.config import WatchOptions
from tabular.findings import make_finding
from tabular.run.directory import Run

FRAME = pd.read_csv(SAMPLE)
NEW_FRAME = pd.read_csv(SAMPLE.with_name("test.csv"))


def test_metrics_and_slices_match_predictions_on_all_rows(model):
    result = model.evaluate(SAMPLE, by=["plan", "age", "PLAN"])
    predictions = model.predict(FRAME)
    is_positive = FRAME.churned == "yes"
    assert result.rows == 4_000
    assert result.metrics["auc"] == pytest.approx(
        sklearn_metrics.roc_auc_score(is_positive, predictions.probability_yes), abs=1e-6
    )
    assert (
        result.confusion_matrix
        == sklearn_metrics.confusion_matrix(FRAME.churned, predictions.prediction).tolist()
    )
    for plan, rows in FRAME.groupby("plan"):
        accuracy = (predictions.prediction[rows.index] == rows.churned).mean()
        assert result.slices["plan"][plan]["rows"] == len(rows)
        assert result.slices["plan"][plan]["metrics"]["accuracy"] == pytest.approx(accuracy)
    assert len(result.slices["age"]) == 6
    assert result.slices["age"]["(missing)"]["rows"] == FRAME.age.isna().sum()
    assert get_finding(result, "drift")["status"] == "pass"


def test_metrics_are_independent_of_file_formatting(model, tmp_path):
    frame = FRAME.assign(
        plan=FRAME.plan.str.upper(), churned=FRAME.churned.str.title() + ".", extra="?"
    )
    text = frame.rename(columns=str.upper).iloc[:, ::-1].to_csv(index=False, sep=";", decimal=",")
    assert (
        model.evaluate(write_file(tmp_path / "a.csv", text)).metrics
        == model.evaluate(SAMPLE).metrics
    )


def test_invalid_evaluation_data_error_names_column(model):
    with pytest.raises(tabular.InputError, match='no column "plan"'):
        model.evaluate(FRAME.drop(columns="plan"))


def test_unseen_label_counts_as_error(model, run_copy, cli, tmp_path):
    frame = NEW_FRAME.assign(churned=["yess"] * 3 + NEW_FRAME.churned[3:].tolist())
    path = write_file(tmp_path / "day1.csv", frame)
    exit_code, result = cli("evaluate", run_copy, path, "--baseline", model.model_dir, "--by=plan")
    finding = get_finding(result, "label_unseen")
    accuracy = (model.predict(frame).prediction == frame.churned).mean()
    assert (exit_code, finding["status"], result["rows"]) == (0, "warn", len(frame))
    assert finding["evidence"]["unseen"] == {"yess": 3}
    assert 'nearest known is "yes"' in finding["message"]
    assert result["metrics"]["accuracy"] == pytest.approx(accuracy)
    assert result["baseline"]["metrics"]["accuracy"] == pytest.approx(accuracy)
    assert result["per_class"]["(unseen)"]["recall"] == 0
    assert poll_once(run_copy) == [("day1.csv", model.result.step, True)]
    assert model.evaluate(path, on_bad_row="skip").skipped_rows == 3
    assert not model.evaluate(frame.assign(churned="gone")).ok


def get_suggested_options(result):
    suggestions = next(item for item in result.findings if item.code == "gate").suggestions
    return {option.name: option.value for item in suggestions for option in item.options}


@pytest.mark.parametrize(
    ("gates", "options"),
    [
        (["recall>=0.95"], {}),
        (["precision>0.9"], {}),
        (["recall[no]>=0.98"], {}),
        (["recall>=0.98"], {"positive": "no"}),
        (["f1>0.6"], {"threshold": "0.95"}),
        (["precision>0.6"], {"threshold": "1"}),
        (["recall>=0.9", "precision>=0.5"], {}),
    ],
)
def test_suggested_threshold_passes_failed_gate(model, gates, options):
    result = model.evaluate(NEW_FRAME, gate=gates, **options)
    suggested_options = get_suggested_options(result)
    assert not result.ok
    assert list(suggested_options) == ["threshold"]
    assert model.evaluate(NEW_FRAME, gate=gates, **options | suggested_options).ok


def test_threshold_is_not_suggested_if_it_is_not_the_cause(model):
    def get_advice(frame, *gates):
        result = model.evaluate(frame, gate=gates)
        assert "threshold" not in get_suggested_options(result)
        return get_finding(result, "gate")["advice"]

    shuffled_frame = NEW_FRAME.assign(
        churned=NEW_FRAME.churned.sample(frac=1, random_state=0).array
    )
    assert "newer rows" in get_advice(shuffled_frame, "recall>=0.95")
    assert "No threshold satisfies" in get_advice(NEW_FRAME, "recall>0.95", "precision>0.95")
    assert "has not degraded" in get_advice(NEW_FRAME, "auc>0.99")


def test_warm_start_is_not_suggested_for_time_or_leaking_column(model, run_copy):
    later_frame = NEW_FRAME.assign(months_active=NEW_FRAME.months_active / 5 + 80)
    options = {"gate": "drift<0.01", "may_change": "months_active"}
    assert get_suggested_options(model.evaluate(later_frame, **options)) == {
        "drop": ("months_active",),
        "time": "months_active",
    }
    shifted_frame = NEW_FRAME[NEW_FRAME.months_active < NEW_FRAME.months_active.median()]
    assert list(get_suggested_options(model.evaluate(shifted_frame, **options))) == ["warm_start"]

    run = Run(run_copy)
    state = run.load_state()
    state.result.findings.append(
        make_finding("label_leakage", "warn", "", columns=["months_active"])
    )
    run.save_json("run.json", state)
    result = tabular.load(run_copy).evaluate(shifted_frame, **options)
    assert get_suggested_options(result) == {"drop": ("months_active",)}


def test_gates_determine_exit_code(model, cli, tmp_path):
    def evaluate_with_gates(*gates, data=SAMPLE):
        return cli("evaluate", model.model_dir, data, *(f"--gate={gate}" for gate in gates))

    assert evaluate_with_gates("auc>=0.8", "log_loss < 0.6", "recall[yes]>0.5")[0] == 0
    assert evaluate_with_gates("auc>=0.8", "accuracy>0.99")[0] == 3
    assert evaluate_with_gates("awc>=0.8")[0] == evaluate_with_gates("auc")[0] == 2
    single_class_path = write_file(tmp_path / "a.csv", FRAME[:300])
    exit_code, result = evaluate_with_gates(data=single_class_path)
    assert exit_code == 0
    assert result["metrics"]["auc"] is None
    assert "one class" in get_finding(result, "metric_undefined")["message"]
    assert evaluate_with_gates("auc>=0.5", data=single_class_path)[0] == 3


def test_model_with_higher_loss_than_baseline_fails(model, cli):
    weak_model = tabular.train(
        FRAME[["age", "months_active", "churned"]], "churned", "weak", **QUICK_OPTIONS
    )
    exit_code, result = cli(
        "evaluate", "weak", SAMPLE.with_name("test.csv"), "--baseline", model.model_dir
    )
    losses = [
        candidate.evaluate(NEW_FRAME).metrics["log_loss"] for candidate in (weak_model, model)
    ]
    assert exit_code == 3
    assert result["baseline"]["log_loss_difference"] == pytest.approx(losses[0] - losses[1])
    assert model.evaluate(NEW_FRAME, baseline="weak").ok
    assert model.evaluate(SAMPLE, baseline=model.model_dir).ok


def test_history_tolerates_concurrent_writers_and_truncated_line(run_copy):
    def append_test_event(index):
        Run(run_copy).append_event("test", index=index, padding="x" * 20_000)

    with (run_copy / "history.jsonl").open("a") as file:
        file.write('{"event": "evalu')
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(append_test_event, range(80)))
    events = Run(run_copy).read_events()
    indices = [event["index"] for event in events if event["event"] == "test"]
    assert sorted(indices) == list(range(80))
    model = tabular.load(run_copy)
    model.evaluate(NEW_FRAME)
    assert list(Run(run_copy).read_events())[-1]["rows"] == 1_000
    model.report()
    assert "its last check passed" in (run_copy / "report.html").read_text()


def test_read_only_run_is_evaluated_without_modification(run_copy):
    def forbid_file_writes():  # RLIMIT_FSIZE applies to root, unlike file permissions
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    original_contents = {path: path.read_bytes() for path in run_copy.rglob("*") if path.is_file()}
    process = start_process("evaluate", run_copy, SAMPLE, "--json", preexec_fn=forbid_file_writes)
    exit_code, output, stderr = wait_for_process(process)
    assert exit_code == 0
    assert output["rows"] == 4_000
    assert "not in its history" in stderr
    assert original_contents == {
        path: path.read_bytes() for path in run_copy.rglob("*") if path.is_file()
    }


def poll_once(run_directory, settle=0):
    """Poll with a new Watcher, to simulate a process restart."""
    watcher = Watcher(Run(run_directory), ["day*.csv"], WatchOptions(settle=settle))
    return [(result.data[0], result.step, result.ok) for result in watcher.poll_results()]


def test_watch_evaluates_completed_files_once(model, run_copy, tmp_path):
    step = model.result.step
    assert poll_once(run_copy) == []
    write_file(tmp_path / "day1.csv", "not,the,columns\n1,2,3\n")
    write_file(tmp_path / "day2.csv", FRAME)
    assert poll_once(run_copy, settle=60) == []
    with write_file(tmp_path / "day3.csv", FRAME).open("a"):
        assert poll_once(run_copy) == [("day1.csv", step, False), ("day2.csv", step, True)]
    assert poll_once(run_copy) == [("day3.csv", step, True)]
    assert poll_once(run_copy) == []
    os.replace(write_file(tmp_path / "fixed", FRAME), tmp_path / "day1.csv")
    assert poll_once(run_copy) == [("day1.csv", step, True)]


def test_watch_evaluates_checkpoints_of_active_run_once(run_copy, tmp_path):
    state = json.loads((run_copy / "run.json").read_text())
    run = Run(run_copy)
    last_record = run.read_checkpoint_records()[-1]
    write_file(run_copy / "run.json", json.dumps(state | {"status": "training"}))
    run.append_event("start", step=100)
    write_file(tmp_path / "day1.csv", FRAME)
    assert poll_once(run_copy) == [("day1.csv", 100, True)]
    run.append_event("checkpoint", **last_record.model_dump(mode="json"))
    write_file(run_copy / "run.json", json.dumps(state))
    assert poll_once(run_copy) == [("day1.csv", 200, True)]
    assert poll_once(run_copy) == []


def test_metrics_and_threshold_use_specified_positive_class():
    model = tabular.train(
        FRAME, "churned", "run", positive="NO", tune_threshold="f1", **QUICK_OPTIONS
    )
    result = model.evaluate(FRAME, by="plan")
    predictions = model.predict(FRAME)
    assert model.result.positive_class == result.positive_class == "no"
    assert result.metrics["recall"] == sklearn_metrics.recall_score(
        FRAME.churned, predictions.prediction, pos_label="no"
    )
    threshold = model.result.training["threshold"]
    assert ((predictions.prediction == "no") == (predictions.probability_no >= threshold)).all()
    with pytest.raises(tabular.InputError, match=r'positive="maybe" must be one of .*"no", "yes"'):
        tabular.check(FRAME, "churned", positive="maybe")


def test_model_worse_than_class_prior_baseline_fails(model, cli, tmp_path):
    assert get_finding(model.evaluate(FRAME), "worse_than_guessing")["status"] == "pass"
    shuffled_frame = FRAME.assign(churned=FRAME.churned.sample(frac=1, random_state=0).to_numpy())
    exit_code, result = cli(
        "evaluate", model.model_dir, write_file(tmp_path / "a.csv", shuffled_frame)
    )
    assert exit_code == 3
    assert get_finding(result, "worse_than_guessing")["status"] == "fail"
