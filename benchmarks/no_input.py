"""Run the CLI with one cached training batch: an upper bound on training throughput."""

from tabular import cli
from tabular.estimator import train


def repeat_first_batch(data, mode, *args, original_input_fn=train.input_fn, **options):
    batches = original_input_fn(data, mode, *args, **options)
    return batches.take(1).cache().repeat() if mode == "train" else batches


train.input_fn = repeat_first_batch
cli.main()
