"""Render results as terminal text and as HTML."""
