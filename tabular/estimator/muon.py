"""Muon (Jordan and others, 2024): step along the nearest orthogonal matrix to the momentum."""

import numpy as np
import tensorflow as tf

MOMENTUM = 0.95
NEWTON_SCHULZ_ITERATIONS = 2  # five iterations are no better here
# The coefficients of a polynomial that raises small singular values and keeps the others near 1.
NEWTON_SCHULZ_A = 3.4445
NEWTON_SCHULZ_B = -4.7750
NEWTON_SCHULZ_C = 2.0315
NORMALIZATION_EPSILON = 1e-30
SCALE_EPSILON = 1e-12


def compute_update_direction(gradient: tf.Tensor, momentum: tf.Variable) -> tf.Tensor:
    """Update `momentum`, and return the orthogonalized Nesterov step, with a root mean square of 1.

    `gradient`, `momentum` and the result are matrices of the same shape.
    """
    updated_momentum = momentum.assign(MOMENTUM * momentum + gradient)
    matrix = gradient + MOMENTUM * updated_momentum
    matrix = tf.math.l2_normalize(matrix, epsilon=NORMALIZATION_EPSILON)
    is_tall = gradient.shape[0] > gradient.shape[1]
    identity = np.eye(min(gradient.shape), dtype=np.float32)
    for iteration in range(NEWTON_SCHULZ_ITERATIONS):
        gram = tf.matmul(matrix, matrix, transpose_a=is_tall, transpose_b=not is_tall)
        gram_squared = gram @ gram
        # Its norm bounds the largest singular value tightly, which saves an iteration.
        scale = tf.math.rsqrt(tf.norm(gram_squared) + SCALE_EPSILON) if iteration == 0 else 1.0
        factor = (
            NEWTON_SCHULZ_B * scale**1.5 * gram
            + NEWTON_SCHULZ_C * scale**2.5 * gram_squared
            + NEWTON_SCHULZ_A * scale**0.5 * identity
        )
        matrix = matrix @ factor if is_tall else factor @ matrix
    return tf.math.l2_normalize(matrix) * gradient.shape.num_elements() ** 0.5
