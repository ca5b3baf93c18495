"""Checks for optional dependencies."""

from importlib.util import find_spec

from tabular.errors import InputError, MissingTensorFlowError


def has_tensorflow() -> bool:
    return all(map(find_spec, ("tensorflow", "tensorflow_estimator", "tf_keras")))


def has_sklearn() -> bool:
    return find_spec("sklearn") is not None


def require_tensorflow() -> None:
    if not has_tensorflow():
        raise MissingTensorFlowError(
            "This needs TensorFlow, which has builds for Python 3.14 on Linux and on Apple "
            "silicon.",
            "Install tabular there: in its source directory, run `python3.14 -m pip install .`",
        )


def require_sklearn() -> None:
    if not has_sklearn():
        raise InputError("This needs scikit-learn.", "Run: pip install scikit-learn")
