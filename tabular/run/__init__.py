"""The run directory and the model stored in it. docs/run-directory.md describes its format."""
