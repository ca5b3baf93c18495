"""A hook that checks the loss during training, for any Estimator."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tabular.errors import InputError
from tabular.estimator.adapter import install_globally, tf_estimator
from tabular.findings import Finding, make_finding
from tabular.validation.loss import CollapseDetector, create_collapse_finding

ITERATOR_OPERATION_TYPES = ("IteratorGetNext", "MultiDeviceIteratorGetNextFromShard")


def get_loss_tensor() -> tf.Tensor:
    return tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.LOSSES)[-1]


def get_label_tensor() -> tf.Tensor:
    """Return the input iterator's last output, since an Estimator passes hooks no labels."""
    for operation in tf.compat.v1.get_default_graph().get_operations():
        if operation.type in ITERATOR_OPERATION_TYPES:
            return operation.outputs[-1]
    raise InputError("The loss check needs an input_fn that reads (features, label) from tf.data.")


class LossCheckHook(tf_estimator.SessionRunHook):
    """Stops training when the loss collapses or is not finite, and stores the reason in `finding`.

    `label_shares` is the fraction of the rows in each class. Pass it unless the classes are about
    balanced: with rare positives, consecutive batches of one class are normal. Set `summed_loss`
    if the loss is a sum over the batch, as in v1 estimators.
    """

    def __init__(self, label_shares: Sequence[float] = (0.5, 0.5), summed_loss: bool = False):
        install_globally()
        self.label_shares = label_shares
        self.summed_loss = summed_loss
        self.finding: Finding | None = None

    def begin(self) -> None:
        self.finding = None
        self._collapse_detector = CollapseDetector(self.label_shares)
        self._fetches = [
            tf.compat.v1.train.get_global_step(),
            get_loss_tensor(),
            get_label_tensor(),
        ]

    def before_run(self, run_context: Any) -> tf_estimator.SessionRunArgs:
        return tf_estimator.SessionRunArgs(self._fetches)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        step, loss, labels = run_values.results
        is_one_hot = labels.ndim > 1 and labels.shape[1:] != (1,)
        labels = labels.argmax(1) if is_one_hot else labels.ravel()
        mean_loss = float(loss) / len(labels) if self.summed_loss else float(loss)
        if collapse := self._collapse_detector.observe_step(int(step), mean_loss, labels):
            self.finding = create_collapse_finding(collapse)
        elif not np.isfinite(mean_loss):
            message = f"The loss became {mean_loss} at step {step:,}."
            advice = "Scale the inputs, fill missing values and lower the learning rate."
            self.finding = make_finding("loss_not_finite", "fail", message, advice, step=int(step))
        if self.finding:
            tf.get_logger().error("%s: %s", self.finding.code, self.finding.message)
            run_context.request_stop()
