"""Decode cells into numeric features and categorical codes."""
