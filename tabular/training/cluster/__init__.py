"""Training on a cluster.

Each task runs TensorFlow in a child process that it can replace, because TensorFlow waits forever
for a lost peer and cannot leave one cluster to join another.
"""
