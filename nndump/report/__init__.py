"""Results as terminal text, JSON, SVG and HTML."""
