"""Locate data files and parse them, or in-memory tables, into Arrow record batches."""
