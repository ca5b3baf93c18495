"""The environment and the stderr filter under which TensorFlow is imported."""

import os

import pytest

from tabular.estimator import startup


def test_variable_set_by_user_is_kept(monkeypatch):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    with startup.set_default_variables():
        assert os.environ["TF_ENABLE_ONEDNN_OPTS"] == "0"
    assert os.environ["TF_ENABLE_ONEDNN_OPTS"] == "0"


def test_filter_removes_only_startup_notices_when_import_fails(capfd):
    with pytest.raises(ImportError), startup.filter_startup_notices():
        os.write(2, b"I0000 port.cc:153] oneDNN custom operations are on.\nlibfoo.so is missing\n")
        raise ImportError
    os.write(2, b"restored\n")
    assert capfd.readouterr().err == "libfoo.so is missing\nrestored\n"
