"""Arm NN's serialized networks."""
