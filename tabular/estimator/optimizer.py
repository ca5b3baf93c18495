"""The optimizer: an update rule, a learning rate schedule, regularization and weight averaging."""

from typing import Any, NamedTuple

import tensorflow as tf

from tabular.estimator import muon
from tabular.estimator.adapter import tf_keras
from tabular.model.hyperparameters import Hyperparameters

AVERAGE_SLOT = "average"
SLOTS_BY_UPDATE_RULE = {
    "muon": ("momentum",),
    "sparse": ("accumulator",),
    "adam": ("m", "v"),
    "adagrad": ("accumulator",),
    "proximal_adagrad": ("accumulator",),
    "ftrl": ("accumulator", "linear"),
    "sgd": (),
}
WARM_UP_STEPS = 30
LEARNING_RATE_HALVING_STEPS = 3_000
ADAM_BETA_1 = 0.9
ADAM_BETA_2 = 0.99
ADAM_EPSILON = 1e-7
FTRL_LEARNING_RATE_POWER = -0.5
INITIAL_ACCUMULATOR_VALUE = 0.1
GATE_LEARNING_RATE_MULTIPLIER = 5.0  # tuned for Adam's step size
# A sparse table gets a dense update so rarely that, on average, a step updates this many values.
DENSE_UPDATE_VALUES_PER_STEP = 50_000

# The next three refer to variables by kind, which is the last component of their name.
# The priors on the weights are Gaussian, and their effect decreases as the training set grows.
PRIOR_PRECISIONS = {"ramps": 12.0, "exact": 25.0, "categories": 10.0, "words": 0.03, "kernel": 0.3}
SPARSE_LEARNING_RATES = {"categories": 0.3, "words": 0.1}
NUMERIC_EMBEDDING_VARIABLES = ("linear", "ramps", "exact")


class _StepState(NamedTuple):
    """The scalars of one step, which every variable's update shares."""

    step: tf.Tensor  # int64, from 1
    float_step: tf.Tensor
    learning_rate: tf.Tensor | float
    beta_1_power: tf.Tensor
    beta_2_power: tf.Tensor
    averaging_rate: tf.Tensor  # the weight of the new value in the running average


def _get_step_state(variable: tf.Variable, apply_state: dict) -> _StepState:
    return apply_state[variable.device, variable.dtype.base_dtype]["step_state"]


def _get_variable_kind(variable: tf.Variable) -> str:
    return variable.name.split(":")[0].rsplit("/", 1)[-1]


def _is_in_logits_layer(variable: tf.Variable) -> bool:
    return "/logits/" in variable.name


def _compute_label_smoothing_loss() -> tf.Tensor:
    """Return the loss if each row's label were the batch's mean predicted class distribution.

    Adding it in the optimizer smooths the labels, and leaves unchanged the reported loss, which
    the checks read.
    """
    operations = tf.compat.v1.get_default_graph().get_operations()
    logits = next(op for op in operations if op.name.endswith("logits/BiasAdd")).outputs[0]
    padding = 1 if logits.shape[1] == 1 else 0  # a binary head omits the first logit, which is 0
    logits = tf.pad(logits, [[0, 0], [padding, 0]])
    class_fractions = tf.stop_gradient(tf.reduce_mean(tf.nn.softmax(logits), 0))
    return -tf.reduce_sum(class_fractions * tf.reduce_mean(tf.nn.log_softmax(logits), 0))


class AveragingOptimizer(tf_keras.optimizers.legacy.Optimizer):
    """Applies `hyperparameters.optimizer`, and keeps a running average of each variable.

    With "muon", Muon updates the hidden kernels, sparse Adagrad the category and word embeddings,
    and Adam the other variables.
    """

    def __init__(self, hyperparameters: Hyperparameters) -> None:
        super().__init__(hyperparameters.optimizer)
        self.hyperparameters = hyperparameters

    # The methods that Keras calls.

    def get_config(self) -> dict[str, Any]:
        return self.hyperparameters.model_dump()

    def get_updates(self, loss: tf.Tensor, params: list[tf.Variable]) -> list[tf.Operation]:
        if smoothing := self.hyperparameters.label_smoothing:
            loss += smoothing * tf.nn.scale_regularization_loss(_compute_label_smoothing_loss())
        return super().get_updates(loss, params)

    def _create_slots(self, var_list: list[tf.Variable]) -> None:
        for variable in var_list:
            for slot_name in (*SLOTS_BY_UPDATE_RULE[self._get_update_rule(variable)], AVERAGE_SLOT):
                initial_value = INITIAL_ACCUMULATOR_VALUE if slot_name == "accumulator" else 0.0
                self.add_slot(variable, slot_name, tf_keras.initializers.Constant(initial_value))

    def _prepare_local(self, device: str, dtype: tf.DType, apply_state: dict) -> None:
        hyperparameters = self.hyperparameters
        step = tf.cast(self.iterations + 1, tf.float32)
        # The schedule has no final step, so a run can stop at any step, or be extended.
        schedule = tf.minimum(1.0, step / WARM_UP_STEPS) / (1 + step / LEARNING_RATE_HALVING_STEPS)
        if hyperparameters.optimizer == "ftrl":  # its weights are proportional to the rate
            schedule = 1.0
        apply_state[device, dtype]["step_state"] = _StepState(
            step=self.iterations + 1,
            float_step=step,
            learning_rate=hyperparameters.learning_rate * schedule,
            beta_1_power=ADAM_BETA_1**step,
            beta_2_power=ADAM_BETA_2**step,
            averaging_rate=1 / tf.maximum(1.0, step * hyperparameters.averaging_fraction),
        )

    def _resource_apply_dense(
        self, gradient: tf.Tensor, variable: tf.Variable, apply_state: dict
    ) -> tf.Operation:
        state = _get_step_state(variable, apply_state)
        if self._is_frozen(variable):
            value = variable.read_value()
        else:
            value = self._update_dense_variable(gradient, variable, state)
        return self._update_average(variable, value, state.averaging_rate)

    def _resource_apply_sparse_duplicate_indices(
        self, gradient: tf.Tensor, variable: tf.Variable, indices: tf.Tensor, apply_state: dict
    ) -> tf.Operation:
        if self._get_update_rule(variable) != "sparse" or self._is_frozen(variable):
            dense_gradient = tf.math.unsorted_segment_sum(gradient, indices, variable.shape[0])
            return self._resource_apply_dense(dense_gradient, variable, apply_state)
        unique_indices, segment_ids = tf.unique(indices)
        gradient = tf.math.unsorted_segment_sum(gradient, segment_ids, tf.size(unique_indices))
        state = _get_step_state(variable, apply_state)
        return self._update_sparse_variable(gradient, variable, unique_indices, state)

    # The update rules.

    def _get_update_rule(self, variable: tf.Variable) -> str:
        if self.hyperparameters.optimizer != "muon":
            return self.hyperparameters.optimizer
        kind = _get_variable_kind(variable)
        if kind in SPARSE_LEARNING_RATES:
            return "sparse"
        return "muon" if kind == "kernel" and not _is_in_logits_layer(variable) else "adam"

    def _is_frozen(self, variable: tf.Variable) -> bool:
        return self.hyperparameters.freeze and not _is_in_logits_layer(variable)

    def _update_average(
        self, variable: tf.Variable, value: tf.Tensor, averaging_rate: tf.Tensor
    ) -> tf.Operation:
        average = self.get_slot(variable, AVERAGE_SLOT)
        return average.assign_sub((average - value) * averaging_rate, read_value=False)

    def _update_sparse_variable(
        self, gradient: tf.Tensor, variable: tf.Variable, indices: tf.Tensor, state: _StepState
    ) -> tf.Operation:
        """Apply Adagrad to the rows `indices`, and periodically the prior and averaging to all."""
        hyperparameters = self.hyperparameters
        kind = _get_variable_kind(variable)
        accumulator = self.get_slot(variable, "accumulator")
        learning_rate = SPARSE_LEARNING_RATES[kind]
        interval = 1 + variable.shape.num_elements() // DENSE_UPDATE_VALUES_PER_STEP
        weight_decay = (
            PRIOR_PRECISIONS[kind]
            * hyperparameters.prior_strength
            * hyperparameters.batch_size
            / hyperparameters.train_row_count
        )

        def update_all_rows() -> tf.Operation:
            decay = learning_rate * weight_decay * interval * tf.math.rsqrt(accumulator)
            value = variable.assign(variable / (1 + decay))
            averaging_rate = tf.minimum(1.0, state.averaging_rate * interval)
            return tf.group(self._update_average(variable, value, averaging_rate))

        sparse_update = tf.raw_ops.ResourceSparseApplyAdagrad(
            var=variable.handle,
            accum=accumulator.handle,
            lr=learning_rate,
            # The gradient of the summed loss, so that a row has the same effect in any batch size.
            grad=gradient * hyperparameters.batch_size,
            indices=indices,
        )
        with tf.control_dependencies([sparse_update]):
            return tf.cond(tf.equal((state.step - 1) % interval, 0), update_all_rows, tf.no_op)

    def _update_dense_variable(
        self, gradient: tf.Tensor, variable: tf.Variable, state: _StepState
    ) -> tf.Tensor:
        """Apply the prior and the update rule to `variable`, and return its new value."""
        hyperparameters = self.hyperparameters
        kind = _get_variable_kind(variable)
        rule = self._get_update_rule(variable)
        learning_rate = state.learning_rate
        if kind in PRIOR_PRECISIONS:
            precision = PRIOR_PRECISIONS[kind] * hyperparameters.prior_strength
            gradient += precision / hyperparameters.train_row_count * variable
        if rule == "muon":
            learning_rate *= hyperparameters.muon_rate_multiplier
            direction = muon.compute_update_direction(gradient, self.get_slot(variable, "momentum"))
            return variable.assign_sub(learning_rate * direction)

        is_adam_gate = rule == "adam" and kind == "gate"
        if is_adam_gate:
            learning_rate *= GATE_LEARNING_RATE_MULTIPLIER
        elif rule == "adam" and kind in NUMERIC_EMBEDDING_VARIABLES:
            learning_rate *= hyperparameters.embedding_rate_multiplier
        update = self._apply_builtin_rule(gradient, variable, learning_rate, state)
        with tf.control_dependencies([update]):
            value = variable.read_value()
        if not is_adam_gate:
            return value
        # Soft thresholding applies the gate's L1 penalty, which is also tuned for Adam.
        value = tf.sign(value) * tf.nn.relu(tf.abs(value) - learning_rate * hyperparameters.gate_l1)
        with tf.control_dependencies([variable.assign(value, read_value=False)]):
            return tf.identity(value)

    def _apply_builtin_rule(
        self,
        gradient: tf.Tensor,
        variable: tf.Variable,
        learning_rate: tf.Tensor | float,
        state: _StepState,
    ) -> tf.Operation:
        """Update `variable` with TensorFlow's fused op for its update rule."""
        rule = self._get_update_rule(variable)
        if rule == "sgd":
            return tf.raw_ops.ResourceApplyGradientDescent(
                var=variable.handle, alpha=learning_rate, delta=gradient
            )
        arguments = {"var": variable.handle, "lr": learning_rate, "grad": gradient}
        if rule == "adam":
            return tf.raw_ops.ResourceApplyAdam(
                m=self.get_slot(variable, "m").handle,
                v=self.get_slot(variable, "v").handle,
                beta1_power=state.beta_1_power,
                beta2_power=state.beta_2_power,
                beta1=ADAM_BETA_1,
                beta2=ADAM_BETA_2,
                epsilon=ADAM_EPSILON,
                **arguments,
            )
        arguments["accum"] = self.get_slot(variable, "accumulator").handle
        if rule == "adagrad":
            return tf.raw_ops.ResourceApplyAdagrad(**arguments)
        arguments |= {"l1": self.hyperparameters.l1, "l2": self.hyperparameters.l2}
        if rule == "proximal_adagrad":
            return tf.raw_ops.ResourceApplyProximalAdagrad(**arguments)

        # FTRL derives the weights from `linear`. Left at 0, it would erase their initialization.
        linear = self.get_slot(variable, "linear")
        first_step_mask = tf.cast(state.float_step < 1.5, tf.float32)
        offset = first_step_mask * variable * (INITIAL_ACCUMULATOR_VALUE**0.5 / learning_rate)
        with tf.control_dependencies([linear.assign_sub(offset, read_value=False)]):
            return tf.raw_ops.ResourceApplyFtrl(
                linear=linear.handle, lr_power=FTRL_LEARNING_RATE_POWER, **arguments
            )
