"""Runs a Graph in numpy, independent of any driver's kernels."""
