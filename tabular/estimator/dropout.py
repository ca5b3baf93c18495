"""Dropout as a function of the seed and the step, so that a resumed run repeats it exactly."""

import tensorflow as tf

# A graph collection that holds the seed, and one more copy of it for each dropout layer.
SEED_COLLECTION = "tabular_training"
LAYER_SEED_STRIDE = 1_000
BYTE_VALUE_COUNT = 256


def enable_dropout(seed: int) -> None:
    """Enable dropout in the default graph. Until then, `apply_dropout` returns its input."""
    tf.compat.v1.add_to_collection(SEED_COLLECTION, seed)


def apply_dropout(values: tf.Tensor, rate: float, drop_whole_embeddings: bool = False) -> tf.Tensor:
    """Zero a fraction `rate` of `values`, rounded to a multiple of 1/256, and rescale the rest.

    With `drop_whole_embeddings`, the values along the last axis are dropped together.
    """
    seeds = tf.compat.v1.get_collection(SEED_COLLECTION)
    if not rate or not seeds:
        return values
    layer_seed = seeds[0] * LAYER_SEED_STRIDE + len(seeds)
    tf.compat.v1.add_to_collection(SEED_COLLECTION, seeds[0])
    # The optimizer increments the step only after the gradients, which depend on this read.
    step = tf.compat.v1.train.get_global_step().read_value()
    seed = tf.stack([tf.constant(layer_seed, tf.int64), step])
    mask_shape = tf.shape(values)
    if drop_whole_embeddings:
        mask_shape = tf.concat([mask_shape[:-1], [1]], 0)

    threshold = min(round(BYTE_VALUE_COUNT * rate), BYTE_VALUE_COUNT - 1)
    is_kept = _draw_random_bytes(tf.reduce_prod(mask_shape), seed) >= threshold
    mask = tf.reshape(tf.cast(is_kept, values.dtype), mask_shape)
    return values * (mask * (BYTE_VALUE_COUNT / (BYTE_VALUE_COUNT - threshold)))


def _draw_random_bytes(count: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Return `count` uniform uint8 values, which is four times as fast as drawing floats."""
    integers = tf.random.stateless_uniform(
        [count // tf.int32.size + 1], seed, minval=None, maxval=None, dtype=tf.int32
    )
    return tf.reshape(tf.bitcast(integers, tf.uint8), [-1])[:count]
