"""Sparkline histograms of a column's training values."""

import numpy as np

from tabular.schema import ColumnProfile

BAR_COUNT = 20

# In SVG user units. The size must match the viewBox in templates/parts.html.
SVG_WIDTH = 100
SVG_HEIGHT = 20
MAX_BAR_SPACING = SVG_WIDTH / 8
BAR_GAP = 1
MIN_BAR_HEIGHT = 0.5


def _compute_frequencies(column: ColumnProfile) -> np.ndarray:
    """Return the unnormalized frequency of each bar."""
    if column.top:
        return np.array(list(column.top.values()), float)
    bin_edges = np.array(column.edges)
    bin_fractions = np.array(column.shares)
    if column.has_one_value_per_bin or len(bin_edges) < 2:
        return bin_fractions[bin_fractions > 0]
    # The bars span the 1st to the 99th percentile, so that an outlier does not compress them.
    upper_edges = np.linspace(bin_edges[0], bin_edges[-1], BAR_COUNT + 1)[1:]
    cumulative_fractions = np.interp(upper_edges, bin_edges, np.cumsum(bin_fractions[:-1]))
    return np.diff(cumulative_fractions, prepend=0)


def build_svg_path(column: ColumnProfile) -> str:
    """Return the SVG path data of the histogram, or "" if `column` has no distribution."""
    frequencies = _compute_frequencies(column)
    if not frequencies.any():
        return ""
    spacing = min(SVG_WIDTH / len(frequencies), MAX_BAR_SPACING)
    width = spacing - BAR_GAP
    heights = np.maximum(SVG_HEIGHT * frequencies / frequencies.max(), MIN_BAR_HEIGHT)
    return "".join(
        f"M{index * spacing:.3g} {SVG_HEIGHT}v-{height:.2g}h{width:.3g}V{SVG_HEIGHT}"
        for index, height in enumerate(heights)
    )
