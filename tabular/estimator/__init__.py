"""All code that uses TensorFlow, which is imported here with its startup logs suppressed."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from tabular.estimator import startup
from tabular.util import machine, optional

optional.require_tensorflow()
with (
    startup.set_default_variables(),
    startup.filter_startup_notices(),
    machine.pause_garbage_collection(),
):
    import tensorflow as tf
    from tensorflow.python.util import _pywrap_util_port

    from tabular.estimator import adapter  # noqa: F401

    # The first call caches TF_ENABLE_ONEDNN_OPTS, so it must precede the variable's removal.
    IS_ONEDNN_ENABLED: bool = _pywrap_util_port.IsMklEnabled()

machine.release_library_pages(Path(tf.__file__).resolve().parent)

# None of our functions branches on a tensor, and AutoGraph takes half a second to rewrite them.
disable_autograph = tf.autograph.experimental.do_not_convert

_is_suppressed = ContextVar("is_suppressed", default=False)
tf.get_logger().addFilter(lambda record: not _is_suppressed.get())


@contextmanager
def suppress_tensorflow_logs() -> Iterator[None]:
    """Hide tf.estimator's deprecation notices, in the current thread only."""
    token = _is_suppressed.set(True)
    try:
        yield
    finally:
        _is_suppressed.reset(token)
