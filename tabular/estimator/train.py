"""Build the DNNClassifier and train it."""

import math
from functools import partial
from pathlib import Path

import tensorflow as tf

from tabular.data.store.training_data import TrainingData
from tabular.estimator import disable_autograph, dropout, session
from tabular.estimator.adapter import tf_estimator
from tabular.estimator.checkpoint_hook import CheckpointHook, TrainingController
from tabular.estimator.error_recorder import ErrorRecorder
from tabular.estimator.feature_column import TableColumn
from tabular.estimator.input_fn import input_fn, validation_sample_input_fn
from tabular.estimator.optimizer import AveragingOptimizer
from tabular.estimator.weights import EnsembleTrainingHook, LoadWeightsHook
from tabular.model.embedding import Embedding, Weights
from tabular.model.hyperparameters import Hyperparameters
from tabular.model.scaling import Scaling
from tabular.run.directory import Run
from tabular.schema import Schema


def build_classifier(
    schema: Schema,
    scaling: Scaling,
    hyperparameters: Hyperparameters,
    config: tf_estimator.RunConfig,
) -> tf_estimator.DNNClassifier:
    def apply_silu_and_dropout(values: tf.Tensor) -> tf.Tensor:
        return dropout.apply_dropout(values * tf.sigmoid(values), hyperparameters.dropout)

    return tf_estimator.DNNClassifier(
        hidden_units=list(hyperparameters.hidden_units),
        feature_columns=[TableColumn(Embedding(schema, scaling, hyperparameters))],
        n_classes=len(schema.classes),
        weight_column="weight",
        optimizer=partial(AveragingOptimizer, hyperparameters),
        activation_fn=apply_silu_and_dropout,
        config=config,
    )


@disable_autograph
def train_classifier(
    run: Run,
    data: TrainingData,
    initial_weights: Weights,
    controller: TrainingController | None,
    worker_index: int = 0,
    worker_count: int = 1,
) -> None:
    """Train `run` under train_and_evaluate until `controller` stops it.

    In a cluster only the chief has a controller. The other workers train until they are stopped.
    """
    hyperparameters = run.load_state().hyperparameters
    seed = hyperparameters.seed
    worker_batch_size = math.ceil(hyperparameters.batch_size / worker_count)
    start_step = run.get_last_step()
    is_distributed = worker_count > 1
    recorder = ErrorRecorder()

    def read_training_rows(mode: str) -> tf.data.Dataset:
        return input_fn(
            data, mode, worker_batch_size, seed, worker_index, worker_count, start_step, recorder
        )

    def read_validation_rows() -> tf.data.Dataset:
        return validation_sample_input_fn(data, hyperparameters.batch_size, recorder)

    def load_calibrated_weights() -> Weights:
        """Return the last saved model, whose weights are averaged, unlike the checkpoint's."""
        return run.load_weights(run.get_last_step())

    with session.open_model_directory(run.path, recorder, is_distributed) as model_directory:
        config = session.build_run_config(model_directory, seed, is_distributed)
        classifier = build_classifier(data.schema, run.load_scaling(), hyperparameters, config)
        hooks = [LoadWeightsHook(lambda: initial_weights)]
        if controller:
            hooks.append(CheckpointHook(run, model_directory, controller))
        train_spec = tf_estimator.TrainSpec(
            read_training_rows,
            max_steps=None,  # CheckpointHook stops the run, and another hook would slow each step
            hooks=hooks,
        )
        eval_spec = tf_estimator.EvalSpec(
            read_validation_rows,
            steps=None,  # the default reads only the first 100 batches
            hooks=[LoadWeightsHook(load_calibrated_weights)],
            throttle_secs=0,
        )
        tf_estimator.train_and_evaluate(classifier, train_spec, eval_spec)


@disable_autograph
def train_without_evaluation(
    directory: Path,
    data: TrainingData,
    scaling: Scaling,
    hyperparameters: Hyperparameters,
    hook: EnsembleTrainingHook,
) -> list[Weights]:
    """Train the ensemble members of `hook` without checkpoints, and return their weights."""
    batch_size = hyperparameters.batch_size
    seed = hyperparameters.seed
    recorder = ErrorRecorder()

    def read_training_rows(mode: str) -> tf.data.Dataset:
        return input_fn(data, mode, batch_size, seed, skip_batches=0, error_recorder=recorder)

    with session.open_model_directory(directory, recorder) as model_directory:
        config = session.build_run_config(model_directory, seed)
        classifier = build_classifier(data.schema, scaling, hyperparameters, config)
        classifier.train(read_training_rows, hooks=[hook])
    return hook.member_weights
