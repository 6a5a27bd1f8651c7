"""The public functions: open paths, run replay and analysis, return results."""
