"""Noise or fault, at which layer and why, by replaying the network."""
