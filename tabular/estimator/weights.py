"""Copy weights between NumPy arrays and the variables of the default graph."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tabular.estimator.adapter import tf_estimator
from tabular.estimator.optimizer import AVERAGE_SLOT
from tabular.model.embedding import Weights


def get_model_variables() -> dict[str, tf.Variable]:
    variables = tf.compat.v1.trainable_variables()
    return {variable.name.split(":")[0]: variable for variable in variables}


def read_averaged_variables() -> dict[str, tf.Tensor]:
    """Return the optimizer's running average of each model variable, by the variable's name."""
    slots = [
        variable
        for variable in tf.compat.v1.global_variables()
        if variable.name.endswith(f"/{AVERAGE_SLOT}:0")
    ]
    return {
        name: next(slot for slot in slots if f"{name}/" in slot.name).read_value()
        for name in get_model_variables()
    }


class LoadWeightsHook(tf_estimator.SessionRunHook):
    """Assigns the result of `get_weights()` to the model's variables when a session is created.

    Variables that the result omits keep their values.
    """

    def __init__(self, get_weights: Callable[[], Weights]) -> None:
        self.get_weights = get_weights

    def begin(self) -> None:
        variables = get_model_variables()
        self._placeholders = {
            name: tf.compat.v1.placeholder(variable.dtype, variable.shape)
            for name, variable in variables.items()
        }
        self._assignments = {
            name: variable.assign(self._placeholders[name], read_value=False)
            for name, variable in variables.items()
        }

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any = None) -> None:
        weights = self.get_weights()
        feed_dict = {self._placeholders[name]: value for name, value in weights.items()}
        session.run([self._assignments[name] for name in weights], feed_dict)


class EnsembleTrainingHook(LoadWeightsHook):
    """Trains ensemble members in sequence in one graph, and collects their averaged weights.

    Member `index` starts from `get_initial_weights(index)` and trains for
    `member_step_counts[index]` steps. `should_continue` is called after every step; if it returns
    False, training stops and an unfinished member is discarded.
    """

    def __init__(
        self,
        get_initial_weights: Callable[[int], Weights],
        member_step_counts: list[int],
        should_continue: Callable[[], bool],
    ) -> None:
        super().__init__(lambda: get_initial_weights(len(self.member_weights)))
        self.member_step_counts = member_step_counts
        self.should_continue = should_continue
        self.member_step = 0
        self.member_weights: list[Weights] = []

    def begin(self) -> None:
        super().begin()
        self._averaged_variables = read_averaged_variables()
        self._initialize_variables = tf.compat.v1.global_variables_initializer()

    def after_run(self, run_context: Any, run_values: Any) -> None:
        session = run_context.session
        should_continue = self.should_continue()
        self.member_step += 1
        is_member_finished = self.member_step == self.member_step_counts[len(self.member_weights)]
        if is_member_finished:
            self.member_weights.append(session.run(self._averaged_variables))
            self.member_step = 0
        if not should_continue or len(self.member_weights) == len(self.member_step_counts):
            run_context.request_stop()
        elif is_member_finished:
            session.run(self._initialize_variables)
            self.after_create_session(session)
