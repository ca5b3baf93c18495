"""Run the unmodified tensorflow-estimator 2.15 package on current TensorFlow.

The package expects `tf.estimator`, Keras 2 under `tf.keras`, and one module that TensorFlow has
removed. Its modules get these through their own `__import__`, so the process's `tensorflow` keeps
Keras 3 until `install_globally` is called.
"""

import builtins
import sys
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import distribute_coordinator, distribute_coordinator_context
from tensorflow.python.util import tf_export

V2_NAMES = {
    "estimator": "tensorflow_estimator.python.estimator.api._v2.estimator",
    "keras": "tf_keras.api._v2.keras",
} | {
    name: f"tf_keras.api._v2.keras.{name}"
    for name in ("initializers", "losses", "metrics", "optimizers")
}
V1_NAMES = {
    "estimator": "tensorflow_estimator.python.estimator.api._v1.estimator",
    "keras": "tf_keras.api._v1.keras",
    "layers": "tf_keras.api._v1.keras.__internal__.legacy.layers",
    "nn.rnn_cell": "tf_keras.api._v1.keras.__internal__.legacy.rnn_cell",
}
# The module that each name meant in TensorFlow 2.15.
LEGACY_MODULES = {
    f"{namespace}.{name}": module_name
    for namespace, names in (
        ("tf", V2_NAMES),
        ("tf.compat.v2", V2_NAMES),
        ("tf.compat.v1", V1_NAMES),
    )
    for name, module_name in names.items()
}


class _LegacyView:
    """A view of the TensorFlow module at `path` in which LEGACY_MODULES take precedence."""

    def __init__(self, module: Any, path: str) -> None:
        self._module = module
        self._path = path

    def __getattr__(self, name: str) -> Any:
        path = f"{self._path}.{name}"
        if path in LEGACY_MODULES:
            return import_module(LEGACY_MODULES[path])
        value = getattr(self._module, name)
        if any(legacy_path.startswith(f"{path}.") for legacy_path in LEGACY_MODULES):
            value = _LegacyView(value, path)
        setattr(self, name, value)
        return value


def _init_run_config(config: Any, tf_config: dict[str, Any]) -> None:
    """Complete a RunConfig that has a distribution strategy."""
    cluster = tf_config.get("cluster", {})
    if config.train_distribute and cluster and "master" not in cluster:
        config._init_distributed_setting_from_environment_var({})  # `run_task` sets the rest
        config._cluster_spec = tf.train.ClusterSpec(cluster)
        config._distribute_coordinator_mode = "independent_worker"
    else:
        config._init_distributed_setting_from_environment_var(tf_config)
        config._maybe_overwrite_session_config_for_distributed_training()


def _train_in_cluster(estimator: Any, train_spec: Any, eval_spec: Any, executor_type: type) -> None:
    """Run this process's task of `train_and_evaluate` under the distribute coordinator."""
    config = estimator._config

    def run_task(strategy: Any) -> None:
        task = distribute_coordinator_context.get_current_worker_context()
        config._distribute_coordinator_mode = None
        config._task_type = task.task_type
        config._task_id = task.task_id
        config._is_chief = task.is_chief
        config._master = config._evaluation_master = task.master_target
        if task.task_type == "evaluator":
            estimator._eval_distribution = config._eval_distribute = strategy
            executor_type(estimator, train_spec, eval_spec).run_evaluator()
            return
        jobs = task.cluster_spec.as_dict()
        config._num_ps_replicas = len(jobs.get("ps", []))
        config._num_worker_replicas = task.num_workers
        chief_count = 0 if task.task_type == "chief" else len(jobs.get("chief", []))
        config._global_id_in_cluster = chief_count + (task.task_id or 0)
        estimator._train_distribution = config._train_distribute = strategy
        estimator.train(train_spec.input_fn, list(train_spec.hooks), max_steps=train_spec.max_steps)

    distribute_coordinator.run_distribute_coordinator(
        run_task,
        config.train_distribute,
        run_task,
        config.eval_distribute,
        mode=config._distribute_coordinator_mode,
        session_config=config.session_config,
    )


def _reject_direct_call(*_: Any) -> None:
    raise ValueError("With a distribution strategy in a cluster, call train_and_evaluate.")


legacy_tf: Any = _LegacyView(tf, "tf")
# What the package gets for `from ... import name`, in place of a module that no longer imports.
_REPLACEMENTS = {
    "tpu": ModuleType("tpu"),
    "estimator_training": SimpleNamespace(
        init_run_config=_init_run_config,
        should_run_distribute_coordinator=lambda config: bool(
            getattr(config, "_distribute_coordinator_mode", None)
        ),
        train_and_evaluate=_train_in_cluster,
        estimator_train=_reject_direct_call,
        estimator_evaluate=_reject_direct_call,
    ),
}


def _import_for_package(
    name: str, global_names: Any = None, local_names: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    if name == "tensorflow" and not fromlist:
        return legacy_tf
    if fromlist and fromlist[0] in _REPLACEMENTS:
        return SimpleNamespace(**_REPLACEMENTS)
    return builtins.__import__(name, global_names, local_names, fromlist, level)


class _PackageImporter(SourceFileLoader):
    """Finds and loads the modules of `tensorflow_estimator`."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "tensorflow_estimator":
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_for_package}
        super().exec_module(module)


@cache
def install_globally() -> None:
    """Give `tf.estimator` and `tf.keras` their TensorFlow 2.15 meaning in the whole process."""
    for path, module_name in LEGACY_MODULES.items():
        import_name = path.replace("tf", "tensorflow", 1)
        for stale_name in [name for name in sys.modules if name.startswith(f"{import_name}.")]:
            del sys.modules[stale_name]
        parent_name, _, attribute = import_name.rpartition(".")
        sys.modules[import_name] = import_module(module_name)
        setattr(import_module(parent_name), attribute, sys.modules[import_name])


tf_export.ESTIMATOR_API_NAME = "estimator"
for _attributes, _suffix in ((tf_export.API_ATTRS, ""), (tf_export.API_ATTRS_V1, "_v1")):
    _attributes["estimator"] = tf_export._Attributes(
        f"_estimator_api_names{_suffix}", f"_estimator_api_constants{_suffix}"
    )
sys.meta_path.insert(0, _PackageImporter)
tf_estimator = legacy_tf.estimator
tf_keras = legacy_tf.keras
