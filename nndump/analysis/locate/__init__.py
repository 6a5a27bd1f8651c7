"""Measures a run, and finds at which layer and why it goes wrong."""
