"""Utilities for files, processes and threads, independent of data and models."""
