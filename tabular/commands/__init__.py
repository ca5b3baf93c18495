"""One module for each command. TensorFlow is imported only by the functions that need it."""
