"""The join of a model to the optimized graph that Arm NN made of it."""

from nndump.capture.join.joining import contradictions, disagreements, join

__all__ = ["contradictions", "disagreements", "join"]
