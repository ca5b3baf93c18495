"""Split the rows so that validation metrics are unbiased estimates for new data."""
