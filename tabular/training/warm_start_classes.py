"""Carry a warm-start model's classes into new data, which may lack some and add others.

Training on data without a class would teach the network never to predict it. So such a class is
masked during training, only the logits layer is trained, and the class is restored afterwards.
"""

from dataclasses import replace

import numpy as np

from tabular.data.files.names import normalize_name
from tabular.data.scan.describe import DatasetProfile, infer_label_type
from tabular.data.store.training_data import TrainingData
from tabular.data.values import categories
from tabular.data.values.encode import Encoder
from tabular.model.embedding import Weights
from tabular.model.network import LOGITS_BIAS_NAME, LOGITS_KERNEL_NAME
from tabular.run.predictor import Predictor
from tabular.schema import Schema

MASKED_BIAS = -100.0  # gives a probability of 0, and therefore no gradient
MARGIN_SCALE_RANGE = (0.2, 4.0)


def has_same_label(model: Predictor, schema: Schema) -> bool:
    """Return whether `schema` has the label column of `model`, with any of its classes."""
    has_same_name = normalize_name(schema.label.name) == normalize_name(model.schema.label.name)
    return has_same_name and bool((model.encoder.encode_class_names(schema.classes) >= 0).any())


def merge_classes(model: Predictor, schema: Schema) -> tuple[str, ...]:
    """Return the classes of `schema`, and those of `model` if it has the same label."""
    if not has_same_label(model, schema):
        return schema.classes
    shared_indices = model.encoder.encode_class_names(schema.classes)
    absent_classes = [
        name for index, name in enumerate(model.schema.classes) if index not in shared_indices
    ]
    return categories.sort_classes([*schema.classes, *absent_classes])


def extend_classes(
    data: TrainingData, dataset: DatasetProfile, classes: tuple[str, ...]
) -> TrainingData:
    """Return `data`, which was built from `dataset`, with `classes`: a superset of its own."""
    if classes == data.classes:
        return data
    indices = np.array([classes.index(name) for name in data.classes], np.int32)

    def extend_last_axis(values: np.ndarray, fill_value: float) -> np.ndarray:
        extended = np.full((*values.shape[:-1], len(classes)), fill_value, values.dtype)
        extended[..., indices] = values
        return extended

    changes = {
        "label": data.schema.label.model_copy(update={"values": classes}),
        "label_type": infer_label_type(classes, dataset.statistics.label_arrow_type),
        "positive": None,
    }
    schema = data.schema.model_copy(update=changes)
    label_counts = dict.fromkeys(classes, 0) | data.profile.labels
    return replace(
        data,
        schema=schema,
        profile=data.profile.model_copy(update={"labels": label_counts}),
        encoder=Encoder(schema, dataset.statistics.decode_schema),
        sample=data.sample._replace(labels=indices[data.sample.labels]),
        file_class_counts=extend_last_axis(data.file_class_counts, 0),
        class_weights=extend_last_axis(data.class_weights, data.class_weights.mean()),
        class_weight_fractions=extend_last_axis(data.class_weight_fractions, 0),
    )


def _get_logits_layer(weights: Weights) -> np.ndarray:
    """Return the kernel with the bias as its last row, and one column for each class."""
    layer = np.vstack([weights[LOGITS_KERNEL_NAME], weights[LOGITS_BIAS_NAME]])
    return np.hstack([np.zeros_like(layer), layer]) if layer.shape[1] == 1 else layer


def _replace_logits_layer(weights: Weights, layer: np.ndarray) -> Weights:
    layer = (np.diff(layer) if layer.shape[1] == 2 else layer).astype(np.float32)
    return weights | {LOGITS_KERNEL_NAME: layer[:-1], LOGITS_BIAS_NAME: layer[-1]}


def adapt_weights(model: Predictor, schema: Schema) -> Weights:
    """Return the weights of `model` for the classes of `schema`.

    For another label with other classes, they lack the logits layer.
    """
    [network] = model.ensemble.members
    if schema.classes == model.schema.classes:
        return network.weights
    if not has_same_label(model, schema):
        return {name: value for name, value in network.weights.items() if "/logits/" not in name}
    layer = _get_logits_layer(network.weights)
    indices = model.encoder.encode_class_names(schema.classes)
    # An added class starts at the mean logit, so it is never the most probable.
    layer = np.where(indices >= 0, layer[:, indices.clip(0)], layer.mean(1, keepdims=True))
    return _replace_logits_layer(network.weights, layer)


def mask_absent_classes(weights: Weights, is_absent: np.ndarray) -> Weights:
    if not is_absent.any():
        return weights
    layer = _get_logits_layer(weights)
    layer[:, is_absent] = 0
    layer[-1, is_absent] = MASKED_BIAS
    return _replace_logits_layer(weights, layer)


def restore_absent_classes(weights: Weights, initial: Weights, is_absent: np.ndarray) -> Weights:
    """Give each absent class the margin over the other classes that it has in `initial`.

    The margins are scaled as training and calibration scaled those among the other classes.
    """
    layer = _get_logits_layer(weights)
    center = layer[:, ~is_absent].mean(1, keepdims=True)
    initial_margins = _get_logits_layer(initial)
    initial_margins -= initial_margins[:, ~is_absent].mean(1, keepdims=True)
    reference = initial_margins[:-1, ~is_absent]
    scale = np.vdot((layer - center)[:-1, ~is_absent], reference) / (
        np.vdot(reference, reference) or 1
    )
    layer[:, is_absent] = (center + scale.clip(*MARGIN_SCALE_RANGE) * initial_margins)[:, is_absent]
    return _replace_logits_layer(weights, layer)
