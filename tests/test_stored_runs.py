"""Runs and pickles of every released format open in this release."""

import json
import pickle

import pandas as pd
import pytest
from helpers import STORED, copy_stored_run

import tabular
from tabular.run.directory import Run
from tabular.run.migrations import READABLE_VERSIONS

FRAME = pd.read_csv(STORED / "rows.csv")


@pytest.mark.parametrize("version", READABLE_VERSIONS)
def test_stored_run_evaluates_exports_and_resumes(version, tmp_path):
    run_path = copy_stored_run(tmp_path, version)
    recorded = json.loads((STORED / f"format-{version}.json").read_text())

    model = tabular.load(run_path)
    assert model.evaluate(FRAME).ok
    assert model.report().output == str(run_path / "report.html")
    assert model.export("exported").step == model.result.step

    tabular.train(FRAME, model_dir=run_path, **recorded["options"] | {"max_steps": 50})
    assert [event["step"] for event in Run(run_path).read_events("start")] == [0, 40]


def test_pickled_format_5_ensemble_predicts_recorded_values():
    """The release pickled a default model, whose members are packed, with its own output."""
    model, expected = pickle.loads((STORED / "format-5-ensemble.pickle").read_bytes())
    for loaded_model in (model, pickle.loads(pickle.dumps(model))):
        predictions = loaded_model.predict(FRAME[:8], explain=1)
        for name, values in expected.items():
            assert predictions[name].tolist() == pytest.approx(values, abs=1e-5)


def test_run_with_path_options_loads(tmp_path):
    state_path = copy_stored_run(tmp_path) / "run.json"
    state = json.loads(state_path.read_text())
    state["options"] |= {"warm_start": "/runs/first", "cache_dir": "/cache"}
    state_path.write_text(json.dumps(state))
    assert str(Run(state_path.parent).load_state().options.warm_start) == "/runs/first"


def test_unreleased_format_is_rejected(tmp_path):
    state_path = copy_stored_run(tmp_path, 5) / "run.json"
    state_path.write_text(json.dumps(json.loads(state_path.read_text()) | {"format_version": 3}))
    with pytest.raises(tabular.InputError, match="never released"):
        tabular.load(state_path.parent)
