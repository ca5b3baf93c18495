"""Checks: pure functions from measurements to findings.

`data` runs the checks of the training data (`labels`, `order`, `columns`, `rows`). `loss` checks a
training run, `training_log` the log of an external run, and `drift` the data seen after training.
"""
