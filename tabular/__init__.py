"""A classifier for CSV files too big for memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tabular.util import optional

if TYPE_CHECKING:
    from tabular.api.classifier import Classifier
    from tabular.api.custom_estimator import feature_columns, input_fn, scan
    from tabular.api.functions import check, diagnose, load, shard, train, watch
    from tabular.api.model import Model
    from tabular.errors import InputError, TabularError
    from tabular.estimator.hooks import LossCheckHook
    from tabular.findings import Finding
    from tabular.results import CheckFailed, Result

__version__ = "0.1.0"
__all__ = [
    "CheckFailed",
    "Finding",
    "InputError",
    "Model",
    "Result",
    "TabularError",
    "check",
    "diagnose",
    "feature_columns",
    "input_fn",
    "load",
    "scan",
    "shard",
    "train",
    "watch",
]
if optional.has_tensorflow():
    __all__ += ["LossCheckHook"]
if optional.has_sklearn():
    __all__ += ["Classifier"]

# Public names are imported on first use, so that `import tabular` is fast. These modules are
# searched in order, from the cheapest to import.
_API_MODULES = ("errors", "findings", "results", "api.functions", "api.custom_estimator")
_MODULE_BY_OPTIONAL_NAME = {"LossCheckHook": "estimator.hooks", "Classifier": "api.classifier"}


def __getattr__(name: str) -> Any:
    if name == "validation":
        return import_module("tabular.validation")
    if name in _MODULE_BY_OPTIONAL_NAME:
        return getattr(import_module(f"tabular.{_MODULE_BY_OPTIONAL_NAME[name]}"), name)
    if name in __all__:
        for module_name in _API_MODULES:
            module = import_module(f"tabular.{module_name}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'tabular' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
