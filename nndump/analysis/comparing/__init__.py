"""Compares two sides by tolerance, whatever each holds."""
