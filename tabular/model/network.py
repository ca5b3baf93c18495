"""The forward pass of a trained DNNClassifier, in NumPy."""

from collections.abc import Callable

import numpy as np

from tabular.data.values.encode import Batch
from tabular.metrics.calibration import softmax
from tabular.model.embedding import ArrayOps, Embedding, Weights
from tabular.model.hyperparameters import Hyperparameters
from tabular.model.preprocessing import PreprocessedFeatures
from tabular.model.scaling import Scaling
from tabular.schema import Schema
from tabular.util import blas

LOGITS_KERNEL_NAME = "dnn/logits/kernel"
LOGITS_BIAS_NAME = "dnn/logits/bias"
EMBEDDING_PREFIX = "dnn/input_from_feature_columns/input_layer/table/"
GATE_NAME = EMBEDDING_PREFIX + "gate"
NUMPY_OPS = ArrayOps()
MAX_VALUES_PER_CHUNK = 200_000  # in the widest array, so that it stays in the CPU cache
MIN_ROWS_PER_CHUNK = 32


def get_hidden_variable_name(layer_index: int, suffix: str) -> str:
    """Return the estimator's name for a hidden layer's "kernel" or "bias"."""
    return f"dnn/hiddenlayer_{layer_index}/{suffix}"


def silu(values: np.ndarray) -> np.ndarray:
    return values / (1 + np.exp(-values))


def to_logits_bias(class_logits: np.ndarray) -> np.ndarray:
    """Convert one value for each class to a bias. Two classes share one logit: the difference."""
    bias = np.diff(class_logits) if len(class_logits) == 2 else class_logits
    return bias.astype(np.float32)


class Network:
    """An embedding and a multilayer perceptron. It is thread-safe.

    `weights` is keyed by the estimator's variable names.
    """

    def __init__(
        self, schema: Schema, scaling: Scaling, hyperparameters: Hyperparameters, weights: Weights
    ) -> None:
        self.schema = schema
        self.scaling = scaling
        self.hyperparameters = hyperparameters
        self.weights = weights
        self.embedding = Embedding(schema, scaling, hyperparameters)
        self._embedding_weights = {
            name.removeprefix(EMBEDDING_PREFIX): value for name, value in weights.items()
        }
        # Both lists hold the hidden layers, then the logits layer.
        layers = range(len(hyperparameters.hidden_units))
        self.kernels = [weights[get_hidden_variable_name(layer, "kernel")] for layer in layers]
        self.kernels.append(weights[LOGITS_KERNEL_NAME])
        self.biases = [weights[get_hidden_variable_name(layer, "bias")] for layer in layers]
        self.biases.append(weights[LOGITS_BIAS_NAME])

        bin_values = len(hyperparameters.embedded_indices) * hyperparameters.bin_count
        token_values = 2 * len(schema.word_slots) * hyperparameters.word_width  # with bigrams
        width = max(self.embedding.width, bin_values, token_values, *hyperparameters.hidden_units)
        self.rows_per_chunk = max(MAX_VALUES_PER_CHUNK // width, MIN_ROWS_PER_CHUNK)

    def preprocess_rows(self, rows: Batch) -> PreprocessedFeatures:
        """Encode `rows`. The result does not depend on the values of the weights."""
        return self.embedding.preprocessor.preprocess_features(
            NUMPY_OPS, self._embedding_weights, rows.numeric, rows.codes, rows.words
        )

    def embed_features(self, features: PreprocessedFeatures) -> np.ndarray:
        """Return the first layer's input, of shape [row, embedding.width]."""
        return self.embedding.embed_preprocessed(NUMPY_OPS, self._embedding_weights, features)

    def compute_preactivations(self, first_products: np.ndarray) -> list[np.ndarray]:
        """Return the preactivations of each hidden layer, then the logits.

        `first_products` is the first layer's input times its kernel. The logits have one column
        for each class; with two classes, the first column is 0.
        """
        preactivations = [first_products + self.biases[0]]
        for layer in range(1, len(self.kernels)):
            activations = silu(preactivations[-1])
            preactivations.append(activations @ self.kernels[layer] + self.biases[layer])
        outputs = preactivations.pop()
        logits = np.zeros((len(outputs), len(self.schema.classes)), np.float32)
        logits[:, -outputs.shape[1] :] = outputs
        return [*preactivations, logits]

    def run_forward_pass(self, features: PreprocessedFeatures) -> list[np.ndarray]:
        """Return the preactivations of each hidden layer, then the logits."""
        return self.compute_preactivations(self.embed_features(features) @ self.kernels[0])

    def compute_hidden_activations(self, rows: Batch) -> list[np.ndarray]:
        """Return the output of each hidden layer."""
        with blas.limit_blas_threads():
            *preactivations, _ = self.run_forward_pass(self.preprocess_rows(rows))
            return [silu(values) for values in preactivations]

    def compute_logits_in_chunks(
        self, rows: Batch, compute_chunk: Callable[[PreprocessedFeatures], np.ndarray]
    ) -> np.ndarray:
        """Preprocess `rows` in cache-sized chunks, and concatenate `compute_chunk`'s logits."""
        if not rows.row_count:
            return np.zeros((0, len(self.schema.classes)), np.float32)
        with blas.limit_blas_threads():
            logits = [
                compute_chunk(self.preprocess_rows(chunk))
                for chunk in rows.split(self.rows_per_chunk)
            ]
        return np.concatenate(logits) if len(logits) > 1 else logits[0]

    def compute_logits(self, rows: Batch) -> np.ndarray:
        """Return logits of shape [row, class]."""
        return self.compute_logits_in_chunks(
            rows, lambda features: self.run_forward_pass(features)[-1]
        )

    def predict_probabilities(self, rows: Batch) -> np.ndarray:
        return softmax(self.compute_logits(rows))

    def fold_gates(self) -> Weights:
        """Return equivalent weights in which the gates are multiplied into the first kernel."""
        if GATE_NAME not in self.weights:
            return self.weights
        gates = self.weights[GATE_NAME]
        input_gates = np.concatenate(
            [
                np.ones(segment.size, gates.dtype)
                if segment.gate_indices is None
                else gates[segment.gate_indices].repeat(segment.width)
                for segment in self.embedding.segments
            ]
        )
        return self.weights | {
            get_hidden_variable_name(0, "kernel"): self.kernels[0] * input_gates[:, None],
            GATE_NAME: np.ones_like(gates),
        }
