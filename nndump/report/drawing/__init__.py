"""A Graph as a picture."""

from nndump.report.drawing.building import backend_keys, to_dot
from nndump.report.drawing.labels import Key, Mark
from nndump.report.drawing.rendering import FORMATS, TIMEOUT, render
from nndump.report.drawing.selection import RADIUS, drawn_layers, find_layer

__all__ = [
    "FORMATS",
    "RADIUS",
    "TIMEOUT",
    "Key",
    "Mark",
    "backend_keys",
    "drawn_layers",
    "find_layer",
    "render",
    "to_dot",
]
