"""Training and exporting from a Python without TensorFlow. `.ci/run` runs these under 3.15."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import (
    QUICK_OPTIONS,
    SAMPLE,
    format_flags,
    make_frame,
    start_process,
    wait_for_process,
    wait_until,
)

import tabular
from tabular import delegation
from tabular.run.directory import Run

pytestmark = pytest.mark.skipif(not delegation.IS_NEEDED, reason="TensorFlow runs in process")
TRAIN_COMMAND = ["train", SAMPLE, "--label", "churned", "--json", "--model-dir"]
ENDLESS = {"max_steps": 10**6, "eval_every": 50, "patience": 0}
NOTICE = "Installing that environment"


@pytest.fixture(scope="module", autouse=True)
def first_uses(tmp_path_factory):
    """The results of two commands that start at once, with no environment yet."""
    from uv import find_uv_bin

    directory = tmp_path_factory.mktemp("delegation")
    uv_cache = subprocess.check_output([find_uv_bin(), "cache", "dir"], text=True).strip()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UV_CACHE_DIR", uv_cache)
        patch.setenv("XDG_CACHE_HOME", str(directory / "cache"))
        processes = [
            start_process(*TRAIN_COMMAND, directory / name, *format_flags(**QUICK_OPTIONS))
            for name in "ab"
        ]
        yield [wait_for_process(process, timeout=900) for process in processes]


def test_concurrent_first_uses_create_one_environment(first_uses):
    exit_codes, results, stderrs = zip(*first_uses, strict=True)
    assert exit_codes == (0, 0), stderrs
    assert results[0]["metrics"] == results[1]["metrics"]
    assert "".join(stderrs).count(NOTICE) == 1
    exit_code, _, stderr = wait_for_process(
        start_process("export", results[0]["model_dir"], "--output=a", "--json")
    )
    assert (exit_code, stderr) == (0, "")
    assert Path("a/1/saved_model.pb").exists()


def test_command_keeps_exit_codes():
    strict_process = start_process(*TRAIN_COMMAND, "run", "--eval-data", SAMPLE, "--strict")
    assert wait_for_process(strict_process)[0] == 3
    assert wait_for_process(start_process(*TRAIN_COMMAND, "run", "--drop", "absent"))[0] == 2
    process = start_process(*TRAIN_COMMAND, "run", *format_flags(**ENDLESS))
    wait_until(Run("run").read_checkpoint_records)
    process.terminate()
    exit_code, result, _ = wait_for_process(process)
    assert (exit_code, "The same command resumes" in result["error"]) == (143, True)


def test_python_calls_take_frames_and_relay_progress(capsys):
    frame = make_frame()
    model = tabular.train(
        frame, "label", "run", eval_data=frame.to_dict("records"), **QUICK_OPTIONS
    )
    assert "Training" in capsys.readouterr().err
    assert model.metrics["auc"] > 0.7
    assert model.export("exported", threshold=0.3, quiet=True).threshold == 0.3
    assert capsys.readouterr().err == ""
    assert "tensorflow" not in sys.modules


def test_python_calls_raise_same_errors():
    with pytest.raises(tabular.CheckFailed) as failure:
        tabular.train(make_frame().assign(label="no"), "label")
    assert failure.value.findings[0].code == "label_single_class"
    with pytest.raises(tabular.InputError, match="missing"):
        tabular.train(Path("missing.csv"), "label")


def start_python_caller():
    script = f"""
import signal, tabular
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    tabular.train({str(SAMPLE)!r}, "churned", "run", **{ENDLESS})
except KeyboardInterrupt:
    print('"interrupted"')
"""
    process = start_process(script, command=[sys.executable, "-c"], start_new_session=True)
    wait_until(Run("run").read_checkpoint_records)
    return process


def test_ctrl_c_saves_run_and_reaches_python_caller():
    process = start_python_caller()
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    assert wait_for_process(process)[:2] == (0, "interrupted")
    assert Path(f"run/model.ckpt-{Run('run').get_last_step()}.index").exists()


def test_child_exits_with_killed_caller():
    process = start_python_caller()
    (child,) = psutil.Process(process.pid).children()
    process.kill()
    wait_until(lambda: not Run("run").is_locked(), 10)
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, 10)


def test_failed_installation_prints_working_command(tmp_path):
    cache = {"XDG_CACHE_HOME": str(tmp_path / "cache with spaces")}
    no_packages = {"UV_OFFLINE": "1", "UV_CACHE_DIR": str(tmp_path / "empty")}
    arguments = [*TRAIN_COMMAND, "run", *format_flags(**QUICK_OPTIONS)]
    exit_code, result, _ = wait_for_process(start_process(*arguments, env=cache | no_packages))
    assert (exit_code, Path("run").exists()) == (2, False)
    subprocess.run(result["error"].splitlines()[-1], shell=True, check=True, capture_output=True)
    exit_code, _, stderr = wait_for_process(start_process(*arguments, env=cache | no_packages))
    assert (exit_code, NOTICE in stderr) == (0, False)
