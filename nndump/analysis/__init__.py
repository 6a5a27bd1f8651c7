"""Matching, metrics, locating, causes and timing: core objects in, frozen results out."""
