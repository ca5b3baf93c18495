"""Measure optimism and leakage with a probe: a small gradient-boosted model on sampled rows."""
