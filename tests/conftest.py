import gc
import json
import shutil

import pytest
from helpers import SAMPLE

import tabular
from tabular import cli as command_line

gc.set_threshold(10_000)  # as on the command line


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Trained on the sample, which is sorted by label."""
    directory = tmp_path_factory.mktemp("runs") / "churn"
    return tabular.train(SAMPLE, "churned", directory, max_steps=200, eval_every=100)


@pytest.fixture
def run_copy(model, tmp_path):
    return shutil.copytree(model.model_dir, tmp_path / "copy")


@pytest.fixture
def cli(capsys):
    """Run a command with --json in this process; give its exit code and its object."""

    def run_command(*arguments):
        capsys.readouterr()
        code = command_line.run_cli([*map(str, arguments), "--json"])
        return code, json.loads(capsys.readouterr().out)

    return run_command
