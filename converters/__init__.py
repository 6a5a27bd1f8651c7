"""Exports for other tools, found through the entry-point group `nndump.converters`."""
