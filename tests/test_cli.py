"""The command line: exit codes, output streams, and escaping of user-supplied text."""

import subprocess
import sys

import pytest
from helpers import (
    QUICK_OPTIONS,
    ROOT,
    SAMPLE,
    get_finding,
    make_frame,
    start_process,
    wait_for_process,
    write_file,
)

import tabular
from tabular import cli as command_line
from tabular.report.charts import Chart


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["check", SAMPLE], "--label: this option is required"),
        (["check", SAMPLE, "--label", "churn"], 'Did you mean "churned"'),
        (["check", SAMPLE, "--label", "churned", "--drop", "churned"], "both --label and --drop"),
        (["check", SAMPLE, "--label", "churned", "--encoding", "klingon"], "--encoding"),
        (["check", SAMPLE, "--lable", "churned"], "--label"),
        (["train", SAMPLE, "--label", "churned", "--hidden-units", "8,x"], "--hidden-units"),
        (["train", SAMPLE, "--label", "churned", "--learning-rate", "nan"], "--learning-rate"),
        (["train", SAMPLE, "--label", "churned", "--epochs", "1", "--max-steps", "1"], "not both"),
        (["train", SAMPLE, "--label", "churned", "--config", "none.toml"], "none.toml"),
        (["train", SAMPLE, "--label", "churned", "--cluster"], "needs TF_CONFIG"),
        (["train", "--label", "churned"], "Give data"),
        (["evaluate", "nonexistent", SAMPLE], "not a run directory"),
    ],
)
def test_usage_error_exits_with_code_2_and_json_error(cli, arguments, expected_message):
    exit_code, output = cli(*arguments)
    assert exit_code == 2
    assert expected_message in output["error"]


def test_check_prints_documented_json(cli):
    exit_code, output = cli("check", SAMPLE, "--label", "churned")
    assert exit_code == 0
    assert output["rows"] == 4_000
    assert sum(output["labels"].values()) == 4_000
    assert output["columns"]["plan"]["kind"] == "categorical"
    assert output["columns"]["plan"]["missing"] == 0
    expected_keys = {"code", "status", "message", "advice", "suggestions", "evidence"}
    assert set(get_finding(output, "label_order")) == expected_keys


@pytest.mark.parametrize("command", ["check", "train"])
def test_strict_exits_with_code_3_on_warnings(cli, command):
    exit_code, _ = cli(command, SAMPLE, "--label", "churned", "--eval-data", SAMPLE, "--strict")
    assert exit_code == 3


def test_eval_data_flag_accepts_multiple_paths(cli, tmp_path):
    train_path, *eval_paths = [
        write_file(tmp_path / f"{seed}.csv", make_frame(100, seed)) for seed in range(3)
    ]
    _, output = cli("check", train_path, "--eval-data", *eval_paths, "--label", "label")
    assert output["rows"] == 100


def test_check_does_not_import_tensorflow_or_modify_logging_or_environment():
    program = (
        "import logging, os, sys; original_environment = dict(os.environ); import tabular\n"
        f"tabular.check({str(SAMPLE)!r}, 'churned'); tabular.train, tabular.input_fn\n"
        "is_environment_unchanged = original_environment == os.environ\n"
        "print('tensorflow' in sys.modules, logging.root.handlers, is_environment_unchanged)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert output == "False [] True\n"


def test_user_text_is_escaped_in_html_and_terminal_output(capsys, tmp_path):
    markup = "<script>alert(1)</script>\x1b[31m{{7*7}}"
    frame = make_frame().replace({"red": markup + "r", "yes": markup}).rename(columns={"x": markup})
    model = tabular.train(frame, "label", "run", **QUICK_OPTIONS)
    report_html = (tmp_path / "run" / "report.html").read_text()
    for html in (report_html, model._repr_html_()):
        assert "&lt;script&gt;" in html
        assert "<script" not in html
    for title in ("Log loss", "ROC", "Calibration", "Permutation importance", "Encoded rows"):
        assert title in report_html
    assert "http" not in report_html.replace("http-equiv", "")
    path = write_file(tmp_path / "a.csv", frame)
    command_line.run_cli(["check", str(path), "--label", "nothing"])
    for text in (repr(model), capsys.readouterr().err):
        assert "\\x1b[31m" in text
        assert "\x1b" not in text


def test_bash_completion_lists_flags_and_prints_script():
    environment = {
        "COMP_WORDS": "tabular train --hid",
        "COMP_CWORD": "2",
        "_TABULAR_COMPLETE": "bash_complete",
    }
    assert "--hidden-units" in start_process(env=environment).communicate()[0]
    assert "_TABULAR_COMPLETE" in start_process("completion", "bash").communicate()[0]


def test_doctor_reports_tensorflow_version_and_core_count():
    exit_code, output, stderr = wait_for_process(start_process("doctor", "--json"))
    assert exit_code == 0
    assert stderr == ""
    assert output["environment"]["versions"]["tensorflow"].startswith("2.22.")
    assert output["environment"]["cores"] >= 1


@pytest.mark.parametrize("y_values", [[0.5, 1e35], [0.5, 0.5 + 1e-12], [0, 0], [1]])
def test_chart_renders_extreme_and_degenerate_ranges(y_values):
    assert "<text" in Chart("Loss", "step", {"loss": list(enumerate(y_values))}).to_svg()
