"""The Python API. Keywords are the options of the commands, with underscores."""
