"""Decorators for the functions and methods of the public API."""

import inspect
import signal
from collections.abc import Callable
from functools import wraps
from typing import Any, get_args

from tabular.errors import Interrupted, translate_os_errors
from tabular.util import progress


def expand_keyword_signature[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Replace `**options: Unpack[...]` in the signature with a keyword-only parameter per key.

    help(), notebooks and scikit-learn all read the signature.
    """
    signature: Any = inspect.signature(function)
    *named_parameters, options_parameter = signature.parameters.values()
    keywords_class = get_args(options_parameter.annotation)[0]
    keyword_parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in keywords_class.__annotations__.items()
    ]
    parameters = named_parameters + keyword_parameters
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    return function


def wrap_api_call[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Apply the `quiet` keyword, raise OSError as InputError, and re-raise a deferred signal."""

    @expand_keyword_signature
    @wraps(function)
    def call_function(*args: P.args, **options: P.kwargs) -> R:
        try:
            with progress.hide_output(bool(options.get("quiet"))), translate_os_errors():
                return function(*args, **options)
        except Interrupted as error:  # the run is saved, so the signal may now take effect
            signal.raise_signal(error.signal_number)
            raise

    return call_function
