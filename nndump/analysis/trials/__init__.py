"""Holds observed tensors against a replay: which pieces can be judged, by what measure, and in what arithmetic."""
