"""Import this module first to run a TensorFlow 2.15 Estimator script on current TensorFlow.

It restores `tf.estimator`, and makes `tf.keras` Keras 2, for the whole process.
"""

from tabular.estimator.adapter import install_globally

install_globally()
