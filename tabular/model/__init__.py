"""The model's architecture and forward pass, without TensorFlow."""
